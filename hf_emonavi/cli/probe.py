"""`emonavi probe`: whether a short LoRA run is stable, and which way its rate should go."""

from collections.abc import Sequence
from pathlib import Path

from tqdm import tqdm  # type: ignore[import-untyped]

from hf_emonavi.errors import UserError
from hf_emonavi.tangent.probe import DEFAULTS, PLOT, describe, examine, plot, set_up
from hf_emonavi.training.options import parse


def main(argv: Sequence[str]) -> int:
    values = parse("lora", argv)
    path = Path(values.get("output_dir", DEFAULTS["output_dir"]), PLOT).expanduser()
    if path.exists() and not values.get("overwrite_output_dir"):
        raise UserError(f"{path} exists. Choose another --output_dir, or add --overwrite_output_dir to replace it.")
    run, options = set_up(values)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tqdm(total=run.steps, desc="Probing") as bar:
        probed = examine(run, bar.update, **options)
    print(describe(probed))
    plot(probed, path)
    print(f"Plot: {path}")
    return 0
