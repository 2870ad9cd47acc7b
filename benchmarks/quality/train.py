"""One run: a whole model, trained by the stock Trainer and then measured."""

from __future__ import annotations

import copy
import functools
import math
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import LoraConfig, get_peft_model
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainerState, TrainingArguments

from benchmarks.quality import corpora, measure, methods, plan
from benchmarks.quality.cases import Case
from benchmarks.quality.corruption import Bursts
from benchmarks.quality.results import Job, Result
from hf_emonavi.trainer import TrainingFailed

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")

_PRETRAINED = {
    "causal": transformers.AutoModelForCausalLM,
    "seq2seq": transformers.AutoModelForSeq2SeqLM,
    "classifier": transformers.AutoModelForMaskedLM,
}


@dataclass(frozen=True)
class Folders:
    data: Path
    models: Path | None = None  # local copies, each under the last part of its Hub name

    def model(self, name: str) -> str:
        return str(self.models / Path(name).name) if self.models else name


def hardware() -> str:
    device = torch.cuda.get_device_name() if DEVICE.type == "cuda" else "CPU"
    return f"{device}, torch {torch.__version__.partition('+')[0]}, transformers {transformers.__version__}"


class Bench:
    """What all runs of a case share: the pretrained model, the rows, and how a trained model is measured."""

    def __init__(self, case: Case, folders: Folders) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        torch.backends.cuda.matmul.allow_tf32 = True
        self.case, self.source = case, folders.model(case.model)
        tokenizer = self.tokenizer = transformers.AutoTokenizer.from_pretrained(self.source)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        self.corpus = corpora.load(folders.data, case, tokenizer)
        per_token = transformers.DataCollatorForSeq2Seq(tokenizer)
        self.collate = transformers.DataCollatorWithPadding(tokenizer) if case.kind == "classifier" else per_token
        self.held_out = measure.batches(self.corpus.held_out, self.collate, DEVICE)
        self.unrelated = measure.batches(self.corpus.unrelated, per_token, DEVICE)
        self.pretrained = _PRETRAINED[case.kind].from_pretrained(self.source, dtype=torch.float32).to(DEVICE)
        self.pretrained.config.use_cache = False
        self.unrelated_before = _figure(self.score(self.pretrained, self.unrelated)[0]) if self.unrelated else None

    def score(self, model: Any, data: list[Any]) -> tuple[float, float]:
        return measure.score(model, data, shifted=self.case.kind == "causal")

    def fresh_model(self) -> Any:
        if self.case.kind == "classifier":
            model = transformers.AutoModelForSequenceClassification.from_pretrained(
                self.source, num_labels=self.corpus.classes, dtype=torch.float32
            )
        else:
            model = copy.deepcopy(self.pretrained)
        if rank := self.case.lora_rank:
            task = {"causal": "CAUSAL_LM", "seq2seq": "SEQ_2_SEQ_LM", "classifier": "SEQ_CLS"}[self.case.kind]
            config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type=task)
            model = get_peft_model(model, config)
        return model.to(DEVICE)

    def unrelated_loss(self, model: Any) -> float | None:
        if not self.unrelated:
            return None
        if self.case.kind == "classifier":  # the trained encoder, under the head it was pretrained with
            encoder = (model.merge_and_unload() if self.case.lora_rank else model).base_model.state_dict()
            model = copy.deepcopy(self.pretrained)
            model.base_model.load_state_dict({name: encoder[name] for name in model.base_model.state_dict()})
        return _figure(self.score(model, self.unrelated)[0])


class Earlier(TrainerCallback):
    """Measures the model that a run stopped at each of `steps` would leave."""

    def __init__(self, bench: Bench, steps: tuple[int, ...]) -> None:
        self.bench, self.steps = bench, steps
        self.losses: dict[str, float] = {}

    def on_step_end(self, args: Any, state: TrainerState, control: Any, model: Any, optimizer: Any, **_: Any) -> None:
        if state.global_step in self.steps:
            optimizer.eval()
            self.losses[str(state.global_step)] = _figure(self.bench.score(model, self.bench.held_out)[0])


_bench = functools.lru_cache(maxsize=2)(Bench)


def _figure(value: float) -> float:
    return round(value, 5) if math.isfinite(value) else math.inf


def run(case: Case, job: Job, folders: Folders) -> Result:
    bench = _bench(case, folders)
    transformers.set_seed(job.seed)
    model = bench.fresh_model()
    earlier = Earlier(bench, plan.early_steps(case) if job.method == "emonavi" else ())
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=job.steps,
            per_device_train_batch_size=case.batch,
            seed=job.seed,
            save_strategy="no",
            logging_strategy="no",
            logging_nan_inf_filter=False,
            dataloader_pin_memory=False,
            report_to="none",
            disable_tqdm=True,
            **methods.training_arguments(job.method, job.rate),
        )
        trainer = Trainer(
            model,
            arguments,
            data_collator=Bursts(bench.collate, bench.corpus.classes, job.seed) if job.bursts else bench.collate,
            train_dataset=bench.corpus.train,
            callbacks=[earlier],
            optimizers=(methods.peer_optimizer(job.method, job.rate, job.steps, model), None),
        )
        trainer.remove_callback(PrinterCallback)
        try:
            trainer.train()
        except TrainingFailed:
            return Result(math.inf, 0.0, bench.unrelated_before, math.inf, earlier.losses, hardware())
    if job.method.startswith("schedulefree"):
        trainer.optimizer.eval()
    loss, accuracy = map(_figure, bench.score(model, bench.held_out))
    return Result(loss, accuracy, bench.unrelated_before, bench.unrelated_loss(model), earlier.losses, hardware())
