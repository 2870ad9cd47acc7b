"""What importing the package does, in new interpreters."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.processes

CHECK = """
from transformers import Trainer, TrainingArguments
assert Trainer.get_optimizer_cls_and_kwargs(TrainingArguments("unused", optim="emonavi"))[0] is hf_emonavi.EmoNavi
"""


def run(code, cwd):
    subprocess.run([sys.executable, "-c", code], check=True, cwd=cwd)


@pytest.mark.parametrize(
    "imports",
    [
        "import hf_emonavi",
        "from transformers import Trainer; import hf_emonavi",
        "from transformers import TrainingArguments; import hf_emonavi",
        "import sys; sys.modules['datasets'] = sys.modules['trl'] = None; import hf_emonavi; hf_emonavi.EmoNaviTrainer",
    ],
)
def test_the_flag_works_in_any_order_and_without_datasets_or_trl(imports, tmp_path):
    run(imports + CHECK, tmp_path)


def test_slow_libraries_are_imported_only_when_needed(tmp_path):
    code = """
import sys, hf_emonavi.cli
assert "torch" not in sys.modules
hf_emonavi.EmoNavi
assert "transformers" not in sys.modules
"""
    run(code, tmp_path)
