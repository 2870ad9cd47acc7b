import importlib.util
import os

# Set before any library reads them, and inherited by every process that a test starts.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
if os.environ.get("EMONAVI_SIMULATE") == "1":  # Importing Transformers imports Triton, maybe before `tests.devices`.
    os.environ["TRITON_INTERPRET"] = "1"

from hypothesis import Phase, settings

# No shrinking: with training runs as examples it takes minutes.
PHASES = [Phase.explicit, Phase.generate]
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40, phases=PHASES)
settings.load_profile("seeded")

# The GPU tests of the optimizer also run where `datasets`, and so the recipes, cannot be installed.
pytest_plugins = ["tests.support.fixtures"] if importlib.util.find_spec("datasets") else []
