"""Layered training with replay, and a merge of two shards, each beside one joint run on the same rows.

python -m benchmarks.joint --data FOLDER
"""

import argparse
import tempfile
from pathlib import Path
from statistics import fmean

from peft import PeftModel

import hf_emonavi
from benchmarks.quality import tables, tokens
from benchmarks.quality.bench import Bench, Folders
from benchmarks.quality.cases import PYTHIA_14, Case
from hf_emonavi import cli

TASKS = ("banking77-questions", "e2e")
REPLAYS = (0.25, 1)


def train(benches: list[Bench], epochs: int, seed: int, folder: Path) -> dict[str, Path]:
    """The results. Each way trains on every row `epochs` times; replayed rows come on top."""
    rows, held_out = (
        [[{"messages": tokens.messages(row)} for row in bench.rows[part]] for bench in benches] for part in (0, 1)
    )
    flags = {"num_train_epochs": epochs, "seed": seed, "bf16": False, "eval_answers": 0, "save_strategy": "no"}

    def run(name: str, **more: object) -> Path:
        data = {"data": [*rows[0], *rows[1]], "eval_file": [*held_out[0], *held_out[1]]} | more
        return hf_emonavi.finetune(benches[0].source, output_dir=folder / name, **flags, **data).path

    stages = [{"name": name, "train_file": rows[at], "eval_file": held_out[at]} for at, name in enumerate(TASKS)]
    layered = {}
    for replay in REPLAYS:
        more = {"stages": stages, "replay": replay, "output_dir": folder / f"layered-{replay}"}
        layered[f"Layered, `replay: {replay}`"] = hf_emonavi.finetune(
            benches[0].source, None, "layered", **more, **flags
        ).path
    shards = [str(run(f"shard-{part}", shard=f"{part}/2")) for part in (1, 2)]
    if cli.main(["merge", *shards, "--output_dir", str(folder / "merged")]):
        raise SystemExit(1)
    return {"One joint run": run("joint"), **layered, "Merged": folder / "merged"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default=PYTHIA_14)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--rows", type=int, default=500, help="of each of the two tasks")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--seeds", type=int, default=2)
    args = parser.parse_args()
    cases = [Case(name, args.model, "chat", name, args.rows, 8, 1, 0, test_rows=200, bf16=False) for name in TASKS]
    benches = [Bench(case, Folders(args.data)) for case in cases]

    losses: dict[str, list[list[float]]] = {}
    for seed in range(args.seeds):
        with tempfile.TemporaryDirectory() as folder:
            for name, path in train(benches, args.epochs, seed, Path(folder)).items():
                model = PeftModel.from_pretrained(benches[0].load(benches[0].source), path)
                losses.setdefault(name, []).append([bench.score(model, bench.test).loss for bench in benches])
    means = {name: list(map(fmean, zip(*found, strict=True))) for name, found in losses.items()}
    joint = fmean(means["One joint run"])
    lines = [[name, *(f"{x:.3f}" for x in (*found, fmean(found) / joint))] for name, found in means.items()]
    print(tables.markdown(["", *TASKS, "Their mean, over the joint run's"], lines))


if __name__ == "__main__":
    main()
