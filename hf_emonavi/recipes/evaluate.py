"""Evaluate any run or model on any rows, beside what it began from."""

import logging
from dataclasses import dataclass, replace
from typing import Any

from datasets import Dataset
from transformers import set_seed

from hf_emonavi.data.corpus import read_sources, with_fields
from hf_emonavi.data.options import COLUMNS, DataOptions, remembered
from hf_emonavi.data.sources import Source
from hf_emonavi.data.tokens import Encoder
from hf_emonavi.errors import UserError
from hf_emonavi.models import stopping
from hf_emonavi.runs.evaluation import Evaluation, Verdict, judge
from hf_emonavi.runs.trained import Trained, open_trained
from hf_emonavi.tasks.registry import choose
from hf_emonavi.tasks.task import Task
from hf_emonavi.training.judges import judge_for
from hf_emonavi.training.scoring import Scorer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Comparison:
    result: Evaluation
    base: Evaluation | None
    verdict: Verdict


def compare(
    trained: Trained, flags: dict[str, Any], base_name: str | None, answers: int, metric: str | None
) -> Comparison:
    """`flags` name the rows as their training data. The two models are loaded one after the other."""
    rows, task, encoder = read_as_trained(trained, flags)
    examples = with_fields(task.examples(rows, encoder), rows)
    marker = judge_for(metric or trained.record.settings.get("metric"))
    base = _other(trained, base_name, task) if base_name else trained.start()
    before = None
    if base:
        set_seed(0)  # A classifier's base has a new head.
        scorer = Scorer.of(model := base.load(), replace(base, task=task).task, trained.tokenizer, marker)
        stopping.settle_generation(model, task.stop_ids(trained.tokenizer, rows.kind() != "text"))
        examples = _with_reference(examples, scorer)
        before = scorer.evaluate(examples, answers, samples=False)
        del model, scorer
    scorer = Scorer.of(trained.load(), task, trained.tokenizer, marker)
    after = scorer.evaluate(examples if base else _with_reference(examples, scorer), answers, samples=False)
    return Comparison(after, before, judge(after, before, task.trivial(examples), task.measure))


def read_as_trained(trained: Trained, flags: dict[str, Any]) -> tuple[Source, Task, Encoder]:
    """The rows that `flags` name, read as the run read its own unless `flags` say otherwise."""
    values = remembered(trained.record.settings, flags)
    try:
        rows, _ = read_sources(options := DataOptions(**values))
    except UserError as error:
        if not (own := [key for key in COLUMNS if key in values and key not in flags]):
            raise
        try:  # A file for testing may have the usual columns.
            rows, _ = read_sources(options := DataOptions(**{key: values[key] for key in values.keys() - own}))
        except UserError:
            raise error from None
        logger.warning("%s lacks the columns that the run read, so it is read by the usual names.", rows.name)
    task, base = _task(trained, rows, options), trained.base
    task.check(base.config, base.tokenizer, base.name)
    return rows, task, task.encoder(base.config, base.tokenizer, options, rows, False)


def _task(trained: Trained, rows: Source, options: DataOptions) -> Task:
    """A model with a head has one task. A language model can be asked about chats, texts or preferences."""
    own, config = trained.task, trained.base.config
    if own.labels and rows.kind() in own.kinds:
        return own
    wanted = choose(rows, config, options, strict=False)
    if own.labels or wanted.auto != own.auto:
        raise UserError(f"{trained.base.name} is for {own.title}, and {rows.name} has rows for {wanted.title}.")
    return wanted.for_rows(rows, config, options, ())


def _other(trained: Trained, name: str, task: Task) -> Trained:
    """Both models are given the same tokens and classes, so they must mean the same by them."""
    other = open_trained(name, trust_remote_code=trained.base.trust_remote_code)
    if other.tokenizer.get_vocab() != trained.tokenizer.get_vocab():
        raise UserError(f"{name} has another tokenizer, so its losses cannot be compared. Evaluate it by itself.")
    if other.task.labels and other.task.labels != task.labels:
        raise UserError(f"{name} has other labels, so it cannot be compared. Evaluate it by itself.")
    other.base.tokenizer = trained.tokenizer
    return Trained(other.base, other.adapter, other.record, task, other.four_bits)


def _with_reference(examples: Dataset, scorer: Scorer) -> Dataset:
    return examples.add_column("reference", scorer.predictions(examples)) if scorer.task.needs_reference else examples
