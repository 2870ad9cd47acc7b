"""DPO on SmolLM2 through TRL: does a run with no rate learn the preference, and what does it cost the model?"""

from __future__ import annotations

import argparse
import json
import random
import tempfile
from typing import Any

from datasets import Dataset
from transformers import PrinterCallback, set_seed
from trl import DPOConfig, DPOTrainer

from benchmarks.quality import corpora, page, tables, train
from benchmarks.quality.__main__ import add_folder_flags
from benchmarks.quality.cases import SMOLLM2, Case

SHAPE: dict[str, Any] = {
    "rows": 160,
    "batch": 4,
    "steps": 40,
    "first_rate": 0.0,
    "held_out_rows": 48,
    "unrelated_rows": 16,
}
CASES = {
    "lora": Case("lora", "LoRA 16", SMOLLM2, "causal", "banking77-reversed", lora_rank=16, **SHAPE),
    "full": Case("full", "full", SMOLLM2, "causal", "banking77-reversed", **SHAPE),
}
RUNS = {
    "lora": ("lora", None),
    "lora-1e-5": ("lora", 1e-5),
    "lora-1e-4": ("lora", 1e-4),
    "full": ("full", None),
    "full-1e-6": ("full", 1e-6),
    "full-1e-5": ("full", 1e-5),
}


def preferences(pairs: list[corpora.Pair]) -> Dataset:
    """Given an intent, a question that has it is preferred to one that has another. The loss can go to 0."""
    chance, rows = random.Random(0), []
    for intent, question in pairs:
        others = [text for other, text in pairs if other != intent]
        rows.append({"prompt": f"{intent}\n", "chosen": question, "rejected": chance.choice(others)})
    return Dataset.from_list(rows)


def run(case: Case, rate: float | None, folders: train.Folders) -> dict[str, Any]:
    bench = train.Bench(case, folders)
    pairs, held_out = corpora.read_pairs(folders.data, case.data)
    set_seed(0)
    model = bench.fresh_model()
    optimizer = {"learning_rate": rate, "warmup_steps": 0.1} if rate else {"optim": "emonavi"}
    with tempfile.TemporaryDirectory() as folder:
        config = DPOConfig(
            folder,
            max_steps=case.steps,
            per_device_train_batch_size=case.batch,
            max_length=32,
            bf16=False,
            use_cpu=train.DEVICE.type == "cpu",
            gradient_checkpointing=False,
            seed=0,
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **optimizer,
        )
        trainer = DPOTrainer(
            model,
            ref_model=None if case.lora_rank else bench.pretrained,
            args=config,
            train_dataset=preferences(pairs[: case.rows]),
            eval_dataset=preferences(held_out[: case.held_out_rows]),
            processing_class=bench.tokenizer,
        )
        trainer.remove_callback(PrinterCallback)
        answers_before = bench.score(bench.pretrained, bench.held_out)[0]
        trainer.train()
        trainer.evaluate()
    logged = trainer.state.log_history[-1]
    return {
        "loss": logged["eval_loss"],
        "accuracy": logged["eval_rewards/accuracies"],
        "answers": [answers_before, bench.score(model, bench.held_out)[0]],
        "unrelated": [bench.unrelated_before, bench.unrelated_loss(model)],
        "hardware": train.hardware(),
    }


def table(done: dict[str, dict[str, Any]]) -> str:
    rows = []
    for name, result in done.items():
        case, rate = RUNS[name]
        optimizer = f"AdamW, {tables.rate_text(rate)}" if rate else "EmoNAVI"
        changes = ["{:.3f} → {:.3f}".format(*result[key]) for key in ("answers", "unrelated")]
        rows.append([CASES[case].title, optimizer, f"{result['loss']:.3f}", f"{result['accuracy']:.0%}", *changes])
    header = ["Weights", "Optimizer", "DPO loss", "Pairs ranked right", "Loss on preferred texts", "On unrelated text"]
    hardware = "; ".join(sorted({result["hardware"] for result in done.values()}))
    return f"{tables.markdown(header, rows)}\n\nMeasured on: {hardware}."


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.quality.dpo", description=__doc__)
    parser.add_argument("--runs", nargs="*", choices=RUNS, default=list(RUNS), help="finished ones are not repeated")
    add_folder_flags(parser)
    args = parser.parse_args()
    paths = {name: args.results / f"dpo-{name}.json" for name in RUNS}
    args.results.mkdir(parents=True, exist_ok=True)
    for name in args.runs:
        if not paths[name].exists():
            case, rate = RUNS[name]
            result = run(CASES[case], rate, train.Folders(args.data, args.models))
            paths[name].write_text(json.dumps(result) + "\n", encoding="utf-8")
    text = table({name: json.loads(path.read_bytes()) for name, path in paths.items() if path.exists()})
    page.fill(args.page, {"dpo": text})
    print(text)


if __name__ == "__main__":
    main()
