"""The time and memory that preparing a file for training takes, at ten times the rows.

    python -m benchmarks.data_memory

The rows are generated: texts of 4,000 characters, and chats with a tool call under Qwen 2.5's template. Each file is
read, tokenized and split in its own process. The time is processor time. The memory is the most that the process held
above its imports, less the pages of the memory-mapped cache, which the system can drop. Linux only.
"""

import argparse
import json
import multiprocessing
import os
import random
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.templates import TOOLS, calls, said, shipped

WORDS = [f"{number:0>39}" for number in range(1000)]


def text(draw: random.Random) -> dict[str, Any]:
    return {"text": " ".join(draw.choices(WORDS, k=100))}


def chat(draw: random.Random) -> dict[str, Any]:
    question, answer = (" ".join(draw.choices(WORDS, k=40)) for _ in range(2))
    return {"messages": [said("user", question), *calls(draw.choice(WORDS)), said("assistant", answer)], "tools": TOOLS}


def held_megabytes() -> float:
    (line,) = (line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("RssAnon"))
    return int(line.split()[1]) / 1000


def prepare(path: Path) -> tuple[float, float]:
    """Seconds and megabytes."""
    os.environ["HF_DATASETS_CACHE"] = str(path.parent / "cache")
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    from hf_emonavi.data.corpus import read_sources, split_corpus
    from hf_emonavi.data.options import DataOptions
    from hf_emonavi.data.split import Split
    from hf_emonavi.data.tokens import Encoder
    from hf_emonavi.tasks.causal import Causal

    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(["?", *WORDS])}, "?"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>")
    tokenizer.chat_template = shipped()["qwen2_5"]
    samples, start = [held_megabytes()], time.process_time()

    def watch() -> None:
        while True:
            samples.append(held_megabytes())
            time.sleep(0.1)

    threading.Thread(target=watch, daemon=True).start()
    train, _ = read_sources(DataOptions(train_file=[str(path)]))
    train.identity()
    split_corpus(train, None, lambda rows: Causal().examples(rows, Encoder(tokenizer, 1024)), Split(), (1, 1))
    return time.process_time() - start, max(samples) - samples[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=5000)
    fewer, draw = parser.parse_args().rows, random.Random(0)
    print("| Rows | Size | Time | Memory |\n|---|---|---|---|")
    for make, count in ((make, count) for make in (text, chat) for count in (fewer, 10 * fewer)):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "rows.jsonl")
            with path.open("w", encoding="utf-8") as file:
                file.writelines(json.dumps(make(draw)) + "\n" for _ in range(count))
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                seconds, megabytes = process.submit(prepare, path).result()
            size = path.stat().st_size / 1e6
        print(f"| {count:,} {make.__name__}s | {size:.0f} MB | {seconds:.1f} s | {megabytes:.0f} MB |", flush=True)


if __name__ == "__main__":
    main()
