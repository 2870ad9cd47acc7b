"""The time and memory of the LoRA recipe at ten times the steps, and at ten times the tensors.

    python -m benchmarks.scaling

The model is a random Llama so narrow that our own costs are not hidden behind its arithmetic. Each run has its own
process. The memory is that process's peak, over what it held before the run. Linux only.
"""

import json
import multiprocessing
import random
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from hf_emonavi import cli

WORDS = [f"w{number}" for number in range(100)]
RUNS = {"The base": (3, 100), "Ten times the steps": (3, 1000), "Ten times the tensors": (30, 100)}


def measure(blocks: int, steps: int, folder: Path) -> tuple[float, float]:
    """Seconds of training, and megabytes."""
    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(["<eos>", *WORDS])}, "<eos>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>").save_pretrained(folder)
    sizes = {"vocab_size": len(WORDS) + 1, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(num_hidden_layers=blocks, **sizes)).save_pretrained(folder)
    draw, rows = random.Random(0), folder / "rows.txt"
    rows.write_text("".join(" ".join(draw.choices(WORDS, k=8)) + "\n" for _ in range(9000)), encoding="utf-8")

    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    flags = ["--model_name_or_path", folder, "--train_file", rows, "--output_dir", folder / "run", "--max_steps", steps]
    if cli.main(["lora", *map(str, flags), "--disable_tqdm", "true"]):
        raise SystemExit(1)
    history = json.loads((folder / "run/trainer_state.json").read_bytes())["log_history"]
    seconds = next(entry["train_runtime"] for entry in history if "train_runtime" in entry)
    return seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1000


def main() -> None:
    results = {}
    for name, run in RUNS.items():
        with (
            tempfile.TemporaryDirectory() as folder,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
        ):
            results[name] = pool.submit(measure, *run, Path(folder)).result()
    base = results["The base"]
    print("| | Time | Memory |\n|---|---|---|")
    for name, (seconds, megabytes) in results.items():
        print(
            f"| {name} | {seconds:.1f} s ({seconds / base[0]:.1f}×) | {megabytes:.0f} MB ({megabytes / base[1]:.1f}×) |"
        )


if __name__ == "__main__":
    main()
