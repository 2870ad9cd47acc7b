"""Everything that needs a GPU, in one command that uses no network and no pip. Only the race with TRL needs `datasets`.

    python -m benchmarks.gpu --results FILE      the tests, the step on 1B and 8B shapes, and a random 1B model
    python -m benchmarks.gpu --docs FILE         writes those results into docs/results/step.md

Each stage is a process with a time limit, and the file is written after each, so one failure loses nothing else.
With EMONAVI_SIMULATE=1 it rehearses on the simulated device, with a tiny model.
"""

from __future__ import annotations

import argparse
import functools
import gc
import importlib.metadata
import importlib.util
import itertools
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks import race, step
from benchmarks.recipe_speed import RIVALS
from benchmarks.shapes import llama
from hf_emonavi.optim.backends import gpu

ROOT = Path(__file__).parents[1]
SIMULATED = os.environ.get("EMONAVI_SIMULATE") == "1"
DEVICE = "sim" if SIMULATED else "cuda"
MARKS = ("<!-- python -m benchmarks.gpu --docs -->\n", "<!-- end -->\n")

_PYTEST = [
    sys.executable,
    "-m",
    "pytest",
    "-q",
    "-p",
    "no:cacheprovider",
    "-p",
    "xdist",
    "--tb=short",
    "-n",
    "0" if SIMULATED else "6",
]
# Too slow for Triton's interpreter.
_SPARED = "not (small_updates or learns_with or each_path or resume_is_exact or golden or test_family)"
# Each stage's arguments, and its limit in seconds. The limits add up to 9.5 minutes.
STAGES = {
    "step, 1B shapes": (["--stage", "1B"], 60),
    "step, 8B shapes": (["--stage", "8B"], 50),
    "Trainer": (["--stage", "trainer"], 110),
    "tests": (["-m", "gpu", "-k", _SPARED if SIMULATED else "", "tests/optim", "tests/trainer/test_gpu.py"], 140),
    "tests on NCCL": (
        [
            "-k",
            "agrees and LoRA and not zero",
            "tests/distributed/test_engines.py",
        ],
        90,
    ),
    "LoRA recipe beside TRL": (["--stage", "trl"], 120),
}


def train(model: str, optim: str, lora: bool) -> dict[str, float]:
    """A random Llama learns to count, on 8 rows of 1,024 tokens a step, under bf16 autocast."""
    import transformers

    length, steps = (16, 6) if SIMULATED else (1024, 30)
    transformers.set_seed(0)
    with torch.device(DEVICE):
        net = llama(model, lora)
    rows = [dict.fromkeys(("input_ids", "labels"), (first + torch.arange(length)) % 96) for first in range(8 * steps)]
    ends: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            if state.global_step % (steps // 6) == 0:  # seldom, since reading the clock waits for the device
                ends.append(step.clock(DEVICE))

    with tempfile.TemporaryDirectory() as folder:
        quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "logging_steps": steps // 6}
        # A micro-batch of 4 keeps the logits, which are float32, within 80 GB.
        batch = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "bf16": not SIMULATED}
        arguments = transformers.TrainingArguments(folder, optim=optim, max_steps=steps, **quiet, **batch)
        trainer = transformers.Trainer(net, arguments, train_dataset=rows, callbacks=[Clock()])
        trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    seconds = statistics.median(later - earlier for earlier, later in itertools.pairwise(ends)) / (steps // 6)
    peak = 0 if SIMULATED else torch.cuda.max_memory_allocated()
    return {"Step, ms": 1e3 * seconds, "Peak, GB": peak / 1e9, "First loss": losses[0], "Last loss": losses[-1]}


def beside_trl() -> step.Table | str:
    """A random Llama on rows of 20 to 1,000 random words, 8 a step. A rehearsal runs on the CPU."""
    if missing := [name for name in ("trl", "datasets") if importlib.util.find_spec(name) is None]:
        return f"not run, as {' and '.join(missing)} cannot be imported here"
    import tokenizers
    import transformers

    size, steps, typical = ("tiny", 2, 20) if SIMULATED else ("1B", 30, 250)
    words, draw = [f"w{number}" for number in range(95)], random.Random(0)
    lengths = [min(1000, max(20, int(typical * draw.lognormvariate(0, 0.8)))) for _ in range(8 * (steps + 3))]
    rows = [(" ".join(draw.choices(words, k=n // 4)), " ".join(draw.choices(words, k=n - n // 4))) for n in lengths]
    # A step of packed sequences has about as many tokens as 8 rows.
    packed = {"packing": True, "per_device_train_batch_size": max(1, round(8 * statistics.mean(lengths) / 1024))}
    rivals = {"TRL, packing": packed} | ({} if SIMULATED else {"TRL, padding_free": RIVALS["padding_free"]})
    with tempfile.TemporaryDirectory() as folder:
        known = tokenizers.models.WordLevel({word: at for at, word in enumerate(["<eos>", *words])}, "<eos>")
        backend = tokenizers.Tokenizer(known)
        backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>").save_pretrained(folder)
        with torch.device("cpu" if SIMULATED else DEVICE):
            llama(size, lora=False).bfloat16().save_pretrained(folder)
        torch.cuda.empty_cache()
        contenders = {name: functools.partial(race.trl, **settings) for name, settings in rivals.items()}
        course = race.Course(folder, rows[8:], rows[:8], batch=8)
        return race.speeds(race.race({"The recipe": race.recipe, **contenders}, course))


def stage(name: str) -> step.Table | str:
    if name == "trl":
        return beside_trl()
    if SIMULATED:
        importlib.import_module("tests.devices")
        gpu.CHUNK = 2**15  # the interpreter is slow with many programs
    if (paths := step.EmoNavi([torch.ones(8, device=DEVICE, requires_grad=True)]).paths()) != ["triton"]:
        raise SystemExit(f"The default path here is {paths[0]}.")
    if name != "trainer":
        return step.measure(step.OURS, "tiny" if SIMULATED else name, DEVICE, rounds=1 if SIMULATED else 11)
    table = {}
    for lora in (True, False):
        for optim in ("adamw_torch_fused", "emonavi"):
            if not SIMULATED:
                gc.collect()
                torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats()
            table[f"{'LoRA' if lora else 'Full'}, {optim}"] = train("tiny" if SIMULATED else "1B", optim, lora)
    return table


def run(arguments: list[str], limit: float) -> dict[str, Any]:
    measures, start = arguments[0] == "--stage", time.monotonic()
    command = [sys.executable, "-m", "benchmarks.gpu", *arguments] if measures else [*_PYTEST, *arguments]
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    if any("distributed" in argument for argument in arguments):  # a rehearsal has them on gloo
        environment |= {"EMONAVI_SIMULATE": "0", "EMONAVI_TEST_PROCESSES": str(min(2, torch.cuda.device_count() or 2))}
    if "trl" in arguments:  # Trainer would spread TRL's batches over all GPUs.
        environment["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    with tempfile.TemporaryFile("w+") as log:
        try:
            status = subprocess.run(
                command, cwd=ROOT, env=environment, stdout=log, stderr=log, timeout=limit
            ).returncode
        except subprocess.TimeoutExpired:
            status = None
        log.seek(0)
        printed = log.read()
    found: dict[str, Any] = {"passed": status == 0, "seconds": round(time.monotonic() - start)}
    if status != 0:
        return found | {"summary": "ran out of time" if status is None else "failed", "output": printed[-8000:]}
    if measures:
        result = json.loads(re.findall(r"^RESULT (.*)", printed, re.MULTILINE)[0])
        return found | {"summary" if isinstance(result, str) else "table": result}
    return found | {"summary": re.findall(r"\d+ passed[^\n]*?(?= in )", printed)[-1]}


def as_markdown(results: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    parts = [f"On {results['device']}, with {versions}."]
    for name, found in results["stages"].items():
        corner = "Time over the baseline's, " + name.partition(", ")[2] if name.startswith("step") else name
        parts.append(step.markdown(corner, found["table"]) if "table" in found else f"The {name}: {found['summary']}.")
    return "\n\n".join(parts) + "\n"


def write_docs(results: dict[str, Any], page: Path) -> None:
    if results["simulated"]:
        raise SystemExit("These results are of a rehearsal, and say nothing about a GPU.")
    before, _, rest = page.read_text(encoding="utf-8").partition(MARKS[0])
    page.write_text(before + MARKS[0] + as_markdown(results) + rest[rest.index(MARKS[1]) :], encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    job = parser.add_mutually_exclusive_group(required=True)
    job.add_argument("--results", type=Path)
    job.add_argument("--docs", type=Path)
    job.add_argument("--stage", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.stage:
        print("\nRESULT", json.dumps(stage(args.stage)))
        return
    if args.docs:
        write_docs(json.loads(args.docs.read_bytes()), ROOT / "docs/results/step.md")
        return
    if not (SIMULATED or torch.cuda.is_available()):
        raise SystemExit("There is no CUDA device. EMONAVI_SIMULATE=1 rehearses without one.")
    results: dict[str, Any] = {
        "device": "the simulated device" if SIMULATED else torch.cuda.get_device_name(),
        "simulated": SIMULATED,
        "versions": {name: importlib.metadata.version(name) for name in ("torch", "triton", "transformers")},
        "stages": {},
    }
    args.results.parent.mkdir(parents=True, exist_ok=True)
    for name, (arguments, limit) in STAGES.items():
        found = results["stages"][name] = run(arguments, limit * (10 if SIMULATED else 1))
        args.results.write_text(json.dumps(results, indent=1), encoding="utf-8")
        print(
            f"{name}: {found.get('summary', 'measured')} ({found['seconds']} s)\n{found.get('output', '')}", flush=True
        )
    print(as_markdown(results))
    raise SystemExit(not all(found["passed"] for found in results["stages"].values()))


if __name__ == "__main__":
    main()
