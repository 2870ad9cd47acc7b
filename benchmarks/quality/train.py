"""One run: a whole model, trained by Trainer and then scored."""

from __future__ import annotations

import functools
import math
import tempfile
from dataclasses import replace
from typing import Any

import torch
import transformers
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainerState, TrainingArguments

from benchmarks.quality import recipe
from benchmarks.quality.bench import DEVICE, DPO_BETA, HAS_BF16, Bench, Folders
from benchmarks.quality.cases import Case
from benchmarks.quality.corruption import Bursts
from benchmarks.quality.results import Job, Result, Score
from hf_emonavi.trainer import TrainingFailed, guide

WARMUP = 0.1  # of AdamW's run
CHECKPOINTS = (1 / 8, 1 / 4, 1 / 2, 3 / 4, 1)  # of AdamW's run, among which validation rows pick the best
EARLIER = (1 / 4, 1 / 2, 3 / 4)  # of our run, at which it is scored on the way

_bench = functools.lru_cache(maxsize=1)(Bench)


def hardware() -> str:
    device = torch.cuda.get_device_name() if DEVICE.type == "cuda" else "CPU"
    device += "" if HAS_BF16 else " without bf16"
    return f"{device}, torch {torch.__version__.partition('+')[0]}, transformers {transformers.__version__}"


def _trained(model: Any) -> dict[str, torch.Tensor]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


class Watch(TrainerCallback):
    """Scores what a run stopped at each of some steps would leave, and keeps the best of those before the last."""

    def __init__(self, bench: Bench, examples: list[Any], shares: tuple[float, ...]) -> None:
        self.bench, self.examples = bench, examples
        self.steps = {round(share * bench.case.steps) for share in shares}
        self.losses: dict[str, float] = {}
        self.best: dict[str, torch.Tensor] = {}

    def on_step_end(self, args: Any, state: TrainerState, control: Any, model: Any, optimizer: Any, **_: Any) -> None:
        if state.global_step in self.steps:
            optimizer.eval()
            loss = self.bench.score(model, self.examples).loss
            if loss < min(self.losses.values(), default=math.inf):
                kept = _trained(model) if state.global_step < state.max_steps else {}
                self.best = {name: weight.detach().clone() for name, weight in kept.items()}
            self.losses[str(state.global_step)] = loss


class Guiding(TrainerCallback):
    """The recipes' guide, for tasks that are trained here under a stock Trainer."""

    def __init__(self, bench: Bench) -> None:
        self.bench, rows = bench, guide.rows_to_watch(bench.case.batch)
        self.examples = bench.validation[: rows * len(bench.validation) // len(bench.rows.validation)]

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any, optimizer: Any, **_: Any) -> None:
        def measure() -> torch.Tensor:
            optimizer.eval()
            return self.bench.row_losses(model, self.examples)

        self.guide = guide.Guide(optimizer.optimizer, measure, guide.BATCHES)

    def on_step_begin(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        if state.global_step == 0:
            self.guide.after(0)

    def on_step_end(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        self.guide.after(state.global_step)

    def on_train_end(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        self.guide.finish(state.global_step, lowest=False)


def _adamw(model: Any, job: Job) -> torch.optim.Optimizer:
    weights = _trained(model)
    head = [weight for name, weight in weights.items() if job.head_rate and "classifier" in name]
    body = [weight for name, weight in weights.items() if not (job.head_rate and "classifier" in name)]
    groups = [{"params": body, "lr": job.rate}, {"params": head, "lr": job.head_rate or job.rate}]
    return torch.optim.AdamW(groups, betas=(0.9 if job.beta1 is None else job.beta1, 0.999), weight_decay=0, fused=True)


def build_trainer(bench: Bench, model: Any, job: Job, folder: str, **settings: Any) -> Any:
    case = bench.case
    settings |= {
        "max_steps": case.steps,
        "per_device_train_batch_size": case.batch,
        "seed": job.seed,
        "bf16": bench.bf16,
        "use_cpu": DEVICE.type == "cpu",
        "gradient_checkpointing": False,
        "save_strategy": "no",
        "logging_strategy": "no",
        "logging_nan_inf_filter": False,
        "dataloader_pin_memory": False,
        "report_to": "none",
        "disable_tqdm": True,
    }
    optimizers = (_adamw(model, job) if job.method == "adamw" else None, None)
    if case.task == "preference":
        from datasets import Dataset, disable_progress_bars
        from trl import DPOConfig, DPOTrainer

        disable_progress_bars()
        train, validation = (
            Dataset.from_list([{"prompt": f"{text}\n", "chosen": good, "rejected": bad} for text, good, bad in rows])
            for rows in bench.rows[:2]
        )
        config = DPOConfig(folder, beta=DPO_BETA, max_length=case.max_length, **settings)
        data = {"train_dataset": train, "eval_dataset": validation, "processing_class": bench.tokenizer}
        return DPOTrainer(model, args=config, optimizers=optimizers, **data)

    class LabelledOnly(Trainer):
        def compute_loss(self, model: Any, inputs: Any, return_outputs: bool = False, **_: Any) -> Any:
            loss = bench.losses(model, inputs)[0].mean()
            return (loss, {}) if return_outputs else loss

    classes = len(bench.names) or len(bench.tokenizer)
    collate = Bursts(bench.collate, classes, job.seed) if job.bursts else bench.collate
    arguments = TrainingArguments(folder, **settings)
    return LabelledOnly(model, arguments, collate, bench.train, bench.validation, optimizers=optimizers)


def run(case: Case, job: Job, folders: Folders) -> Result:
    bench = _bench(case, folders)
    if job.method == "recipe" and case.task in recipe.TASKS:
        return _scored(bench, recipe.train(bench, job.seed))
    transformers.set_seed(job.seed)
    model = bench.fresh_model()
    if job.method == "adamw":
        watch, settings = Watch(bench, bench.validation, CHECKPOINTS), {"warmup_steps": WARMUP}
    else:
        on_the_way = job == Job(case.name, "flag", seed=job.seed) and case.is_language_model and case.lora_rank
        watch = Watch(bench, bench.test, EARLIER if on_the_way else ())
        settings = {"optim": "emonavi", "optim_args": "" if job.method in ("flag", "recipe") else job.method}
    if job.method != "start":
        with tempfile.TemporaryDirectory() as folder:
            trainer = build_trainer(bench, model, job, folder, **settings)
            trainer.remove_callback(PrinterCallback)
            trainer.add_callback(Guiding(bench) if job.method == "recipe" else watch)
            try:
                trainer.train()
            except TrainingFailed:
                return Result(Score(math.inf), Score(math.inf), math.inf, hardware=hardware())
    result = _scored(bench, model)
    if job.method != "adamw":
        return replace(result, earlier=watch.losses)
    if watch.best:
        model.load_state_dict(watch.best, strict=False)
        result = replace(result, best=bench.score(model, bench.test))
    return replace(result, validation=watch.losses)


def _scored(bench: Bench, model: Any) -> Result:
    score = bench.score(model, bench.test)
    unrelated = bench.score(model, bench.unrelated).loss if bench.unrelated else None
    return Result(score, score, unrelated, hardware=hardware())
