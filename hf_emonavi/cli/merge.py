"""`emonavi merge`."""

import argparse
import math
from collections.abc import Sequence
from pathlib import Path

from hf_emonavi import console
from hf_emonavi.errors import UserError, require_at_least
from hf_emonavi.models import adapters
from hf_emonavi.recipes.merge import merge
from hf_emonavi.runs.records import last_stage


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="emonavi merge", description="Combine LoRA adapters, or whole models.")
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN")
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--weights", nargs="+", type=float, help="one for each RUN; the default is 1/n each")
    parser.add_argument("--rank", type=int, help="cut the merged adapter to this rank, and report the error")
    parser.add_argument("--fold", action="store_true", help="add the merged adapter to its base: a whole model")
    parser.add_argument("--model_name_or_path", help="where the adapters' base model is on this machine")
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), help="of a fold; float32 by default")
    parser.add_argument("--trust_remote_code", action="store_true", help="run the code that the base brings with it")
    parser.add_argument("--overwrite_output_dir", action="store_true")
    parser.add_argument("--push_to_hub", action="store_true")
    parser.add_argument("--hub_private_repo", action="store_true", default=None)
    for name in ("model_id", "revision", "token"):
        parser.add_argument(f"--hub_{name}")
    args = parser.parse_args(argv)
    args.runs = [last_stage(run) for run in args.runs]
    args.weights = args.weights or [1 / len(args.runs)] * len(args.runs)
    require_at_least(1, rank=args.rank)
    if len(args.weights) != len(args.runs) or not all(map(math.isfinite, args.weights)):
        raise UserError(f"--weights needs one finite number for each of the {len(args.runs)} runs.")
    if args.dtype and not args.fold:
        raise UserError("--dtype is the type of a folded model, so it needs --fold.")
    for run in args.runs:
        if not adapters.is_adapter(run) and not (run / "config.json").is_file():
            raise UserError(f"{run} is not a folder with a model or an adapter.")
        if adapters.is_adapter(run) != adapters.is_adapter(args.runs[0]):
            raise UserError(
                f"Of {args.runs[0]} and {run}, only one is an adapter. Merge that alone first, with --fold."
            )
        if run.resolve().is_relative_to(args.output_dir.resolve()):
            raise UserError(f"--output_dir {args.output_dir} holds {run}, which is to be merged. Choose another.")
    return args


def main(argv: Sequence[str]) -> int:
    args = _parse(argv)
    with console.quiet_libraries():
        merge(args)
    return 0
