"""Does `emonavi probe` point the way that a sweep confirms, and what does it cost?

python -m benchmarks.probe [--data ../shared/data] [--model HuggingFaceTB/SmolLM2-135M]
"""

from __future__ import annotations

import argparse
import dataclasses
import time
from pathlib import Path

from hf_emonavi.tangent import probe
from hf_emonavi.training.options import parse

# With the steps of each. κ has something to track only after the warm-up.
RATES = {"low": ("lr=1e-4", "16"), "high": ("lr=3e-2", "16"), "automatic": ("lr=auto", "48")}
HELD_OUT_ROWS = 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--rates", nargs="+", choices=RATES, default=list(RATES))
    args = parser.parse_args()
    flags = ["--model_name_or_path", args.model, "--train_file", str(args.data / "e2e" / "train.csv")]
    flags += ["--prompt_column", "mr", "--response_column", "ref", "--per_device_train_batch_size", "2"]
    columns = [
        "Rate",
        "Sensitivity",
        "Says",
        "Slope",
        "Loss at half",
        "Loss",
        "Loss at twice",
        "Cost",
        "κ's correlation",
    ]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for name in args.rates:
        rate, steps = RATES[name]
        run, options = probe.set_up(parse("lora", [*flags, "--max_steps", steps, "--optim_args", rate]))
        held_out = run.job.corpus.held_out.shuffle(seed=0).select(range(HELD_OUT_ROWS))
        run.job = dataclasses.replace(run.job, corpus=dataclasses.replace(run.job.corpus, held_out=held_out))
        start = time.process_time()
        probed = probe.examine(run, lambda: None, **options)
        middle = time.process_time()
        half, twice = (run.train(multiplier=multiplier, **options) for multiplier in (0.5, 2))
        cost = (middle - start) / ((time.process_time() - middle) / 2)
        print(
            f"| {name}, `{rate}` | {probed.course.sensitivities[-1]:.3g} | {probe.direction(probed)} "
            f"| {probed.held_out_slope:.3g} | {half:.3f} | {probed.held_out_loss:.3f} | {twice:.3f} "
            f"| {cost:.1f} | {probe.kappa_correlation(probed.course) or float('nan'):.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
