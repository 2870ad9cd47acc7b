"""SIGKILL the recipes at random moments, run the same command again, and compare with a run left in peace.

    python -m benchmarks.kills

The model is tiny and saves every third step, so that many kills fall inside a save or the final write.
"""

import argparse
import multiprocessing
import random
import signal
import tempfile
import time
from collections import Counter
from pathlib import Path

from hf_emonavi.runs import checkpoints
from tests import launch
from tests.support import forks, tiny

COMMANDS = {
    "lora": ["lora", "--max_steps", "12", "--lora_dropout", "0.1"],
    "full": ["full", "--max_steps", "12", "--dtype", "bfloat16", "--save_total_limit", "1"],
    "automatic stop": ["full", "--eval_steps", "2", "--save_total_limit", "1", "--learning_rate", "0.01"],
}


def moment_of(folder: Path) -> str:
    """What a killed run was doing, going by what it left."""
    if (folder / ".result.partial").exists():
        return "writing the result"
    found = checkpoints.find_all(folder)
    if any(checkpoint.faults for checkpoint in found):
        return "writing or deleting a checkpoint"
    return "between checkpoints" if found else "before the first checkpoint"


def run_for(command: list[str], folder: Path, seconds: float = 300) -> tuple[int, float]:
    """SIGKILL the run `seconds` after it has claimed its folder. Returns its exit status and the time it lasted."""
    with launch.started("single", forks.command, [*command, "--output_dir", str(folder)]) as ((process,), finish):
        while process.is_alive() and not folder.exists():
            time.sleep(0.001)
        began = time.monotonic()
        (status,) = finish(seconds)
        lasted = time.monotonic() - began
    return status if isinstance(status, int) else process.exitcode or 1, lasted


def survive_kills(root: Path, kills: int, seed: int, commands: dict[str, list[str]]) -> tuple[int, Counter[str]]:
    """How many of `kills` killed runs end with the right weights, and where the kills fell."""
    common = ["--model_name_or_path", str(tiny.save_model(root / "model")), "--save_steps", "3"]
    common += ["--train_file", str(tiny.write_rows(root / "rows.jsonl", tiny.noise(40)))]
    references = []
    for number, command in enumerate(commands.values()):
        folder = root / f"reference-{number}"
        status, lasted = run_for(command + common, folder)
        if status != 0:
            raise SystemExit(f"The reference run {command} failed.")
        references.append((command + common, tiny.outcome(folder), lasted))

    draw = random.Random(seed)
    right, moments = 0, Counter[str]()
    while moments.total() < kills:
        command, expected, lasted = references[moments.total() % len(references)]
        with tempfile.TemporaryDirectory(dir=root) as scratch:
            folder = Path(scratch) / "run"
            status, _ = run_for(command, folder, draw.uniform(0, lasted))
            if status == 0:
                continue  # It ended first, which is no kill.
            if status != -signal.SIGKILL:
                raise SystemExit(f"{command} failed before it was killed:\n{folder.with_suffix('.log').read_text()}")
            moments[moment_of(folder)] += 1
            right += run_for(command, folder)[0] == 0 and tiny.outcome(folder) == expected
    return right, moments


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    slow = [
        "hf_emonavi.recipes.finetune",
        "transformers.models.llama.modeling_llama",
        "matplotlib.backends.backend_svg",
    ]
    multiprocessing.set_forkserver_preload(["tests.support.forks", "matplotlib.figure", *slow])
    with tempfile.TemporaryDirectory() as root:
        right, moments = survive_kills(Path(root), args.kills, args.seed, COMMANDS)
    for moment, count in moments.most_common():
        print(f"{count:3} kills {moment}")
    print(f"{right} of {args.kills} killed runs ended with the right weights, bit for bit.")
    raise SystemExit(right != args.kills)


if __name__ == "__main__":
    main()
