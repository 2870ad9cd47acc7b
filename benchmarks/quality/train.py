"""One run: a whole model, trained by Trainer and then scored."""

from __future__ import annotations

import functools
import math
import tempfile
from typing import Any

import torch
import transformers
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainerState, TrainingArguments

from benchmarks.quality import parts
from benchmarks.quality.bench import DEVICE, DPO_BETA, HAS_BF16, Bench, Folders
from benchmarks.quality.cases import Case
from benchmarks.quality.corruption import Bursts
from benchmarks.quality.results import Job, Result, Score
from hf_emonavi.control.rate import MEAN_WEIGHT, OUTLIER
from hf_emonavi.trainer import TrainingFailed

WARMUP = 0.1  # of AdamW's run
EARLIER = (1 / 2, 3 / 4)  # of our run, at which it is scored on the way

_bench = functools.lru_cache(maxsize=1)(Bench)


def hardware() -> str:
    device = torch.cuda.get_device_name() if DEVICE.type == "cuda" else "CPU"
    device += "" if HAS_BF16 else " without bf16"
    return f"{device}, torch {torch.__version__.partition('+')[0]}, transformers {transformers.__version__}"


def _trained(model: Any) -> dict[str, torch.Tensor]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


class Watch(TrainerCallback):
    """Scores what a run stopped at each of some steps would leave, and notes the course of a run of `parts.PLOTTED`."""

    def __init__(self, bench: Bench, shares: tuple[float, ...], plotted: bool) -> None:
        self.plotted = plotted
        self.bench, self.steps = bench, {round(share * bench.case.steps) for share in shares}
        self.losses: dict[str, float] = {}
        self.course: list[list[float]] = []

    def on_step_end(self, args: Any, state: TrainerState, control: Any, model: Any, optimizer: Any, **_: Any) -> None:
        if self.plotted and (state.global_step < 10 or state.global_step % 5 == 0):
            found = optimizer.optimizer.control.rate.loss, optimizer.optimizer.telemetry()["step_size"]
            self.course.append([state.global_step, *(float(f"{value:.3g}") for value in found)])
        if state.global_step in self.steps:
            optimizer.eval()
            self.losses[str(state.global_step)] = self.bench.score(model, self.bench.test).loss


class OutlierClip(TrainerCallback):
    """For AdamW beside a head: the clipping that EmoNAVI has there, at 10 times the usual norm and at least at 1."""

    def __init__(self) -> None:
        self.usual = 0.0

    def on_pre_optimizer_step(self, args: Any, state: TrainerState, control: Any, model: Any, **_: Any) -> None:
        limit = max(1.0, OUTLIER * self.usual)
        norm = float(torch.nn.utils.clip_grad_norm_(_trained(model).values(), limit, foreach=True))
        weight = max(2 / (state.global_step + 2), MEAN_WEIGHT)
        self.usual = math.sqrt((1 - weight) * self.usual**2 + weight * (min(norm, limit) if self.usual else norm) ** 2)


def _adamw(model: Any, job: Job) -> torch.optim.Optimizer:
    weights = _trained(model)
    head = [weight for name, weight in weights.items() if job.head_rate and "classifier" in name]
    body = [weight for name, weight in weights.items() if not (job.head_rate and "classifier" in name)]
    groups = [{"params": body, "lr": job.rate}, {"params": head, "lr": job.head_rate or job.rate}]
    return torch.optim.AdamW(groups, betas=(job.beta1, 0.999), weight_decay=0, fused=True)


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

    classes = len(bench.names or bench.vocabulary or bench.tokenizer)
    collate = Bursts(bench.collate, classes, job.seed) if case.bursts else bench.collate
    arguments = TrainingArguments(folder, **settings)
    return LabelledOnly(model, arguments, collate, bench.train, bench.validation, optimizers=optimizers)


def run(case: Case, job: Job, folders: Folders) -> Result:
    bench = _bench(case, folders)
    transformers.set_seed(job.seed)
    model = bench.fresh_model()
    on_the_way = job.method == "flag" and case.is_language_model and case.lora_rank
    watch = Watch(bench, EARLIER if on_the_way else (), job in parts.PLOTTED.values())
    callbacks: list[TrainerCallback] = [watch]
    part = parts.WITHOUT.get(job.method, parts.Part())
    settings: dict[str, Any] = {"optim": "emonavi", "optim_args": part.optim_args}
    if job.method == "adamw":
        settings = {"warmup_steps": WARMUP, "max_grad_norm": float(case.is_language_model)}
        callbacks += [] if case.is_language_model else [OutlierClip()]
    if job.method != "start":
        with tempfile.TemporaryDirectory() as folder, part.patched():
            trainer = build_trainer(bench, model, job, folder, **settings)
            trainer.remove_callback(PrinterCallback)
            for callback in callbacks:
                trainer.add_callback(callback)
            try:
                trainer.train()
            except TrainingFailed:
                return Result(Score(math.inf), math.inf, hardware=hardware())
    validation = bench.score(model, bench.validation).loss if job.method == "adamw" else None
    unrelated = bench.score(model, bench.unrelated).loss if bench.unrelated else None
    return Result(bench.score(model, bench.test), validation, unrelated, watch.losses, hardware(), watch.course)
