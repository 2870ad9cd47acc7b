"""The memory that preparing a file for training takes, as the file grows.

    python -m benchmarks.data_memory

The files are generated texts of 4,000 characters, and the tokenizer knows their long words, so that a large file takes
minutes. Each is read, tokenized and split in its own process. The figure is the most memory that the process held, less
the pages of the memory-mapped cache, which the system can drop. Linux only.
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

WORDS = [f"{number:0>39}" for number in range(1000)]


def held_megabytes() -> float:
    (line,) = (line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("RssAnon"))
    return int(line.split()[1]) / 1000


def prepare(path: Path) -> tuple[int, float, float]:
    """The examples, and the memory before and at its peak."""
    os.environ["HF_DATASETS_CACHE"] = str(path.parent / "cache")
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    from hf_emonavi.data.corpus import build_corpus, read_sources
    from hf_emonavi.recipes.options import Options

    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(["<eos>", *WORDS])}, "<eos>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>")
    samples = [held_megabytes()]

    def watch() -> None:
        while True:
            samples.append(held_megabytes())
            time.sleep(0.02)

    threading.Thread(target=watch, daemon=True).start()
    train, _ = read_sources(Options("unused", train_file=str(path)))
    train.identity()
    return len(build_corpus(train, None, tokenizer, 1024).train), samples[0], max(samples)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    draw = random.Random(0)
    for megabytes in parser.parse_args().megabytes:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "rows.jsonl")
            with path.open("w", encoding="utf-8") as file:
                file.writelines(
                    json.dumps({"text": " ".join(draw.choices(WORDS, k=100))}) + "\n" for _ in range(250 * megabytes)
                )
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                examples, before, peak = process.submit(prepare, path).result()
        print(f"{megabytes} MB, {examples:,} examples: {peak - before:.0f} MB above the {before:.0f} MB of the imports")


if __name__ == "__main__":
    main()
