"""Evaluate any run or model on any rows, beside its base."""

import logging
from dataclasses import dataclass
from typing import Any

from datasets import Dataset
from transformers import set_seed

from hf_emonavi.data.corpus import read_sources
from hf_emonavi.data.options import DataOptions
from hf_emonavi.data.sources import Source
from hf_emonavi.errors import UserError
from hf_emonavi.models import stopping
from hf_emonavi.models.base import LONGEST_CHAT, BaseModel, commit_of, same_model
from hf_emonavi.runs.evaluation import Evaluation, margin
from hf_emonavi.runs.trained import Trained, best_device, require_base
from hf_emonavi.tasks.classification import Classifier
from hf_emonavi.tasks.registry import choose
from hf_emonavi.tasks.task import Task, with_notes

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Comparison:
    result: Evaluation
    base: Evaluation | None
    change_margin: float | None  # Of the difference of the losses. The same rows make it narrower than either's own.


def compare(trained: Trained, options: DataOptions, base_name: str | None, answers: int) -> Comparison:
    """`options` names the rows as its training data. The two models are loaded one after the other."""
    rows, _ = read_sources(options)
    task, base = _task(trained, rows, options), _base(trained, base_name)
    task.check(trained.base.config, trained.tokenizer, trained.base.name)
    flags = trained.record.identity.flags
    options.last_turn_only |= bool(flags.get("--last_turn_only"))
    options.dpo_beta = options.dpo_beta or flags.get("--dpo_beta")
    if rows.kind() == "chat":
        trained.base.default_length = LONGEST_CHAT
    length = trained.base.max_length(options.max_length or flags.get("--max_length"))
    examples, pad = task.examples(rows, trained.tokenizer, length, options), trained.base.pad_token_id()
    counts = list(map(task.count, examples))

    def measure(model: Any, examples: Dataset) -> tuple[Evaluation, Any]:
        sums = task.scored(model, examples, pad)[0].double().numpy()
        findings = task.findings(model, trained.tokenizer, examples, pad, answers)
        return Evaluation(float(sums.sum() / sum(counts)), margin(sums, counts), len(examples), findings), sums

    if base is None:
        model = trained.load()
        return Comparison(measure(model, with_notes(examples, task.notes(model, examples, pad)))[0], None, None)
    if trained.adapter:
        require_base(trained.adapter, trained.base)
    set_seed(0)  # A classifier's base has a new head.
    base.tokenizer, (device, dtype) = trained.tokenizer, best_device()
    model = base.load(task, dtype=dtype)[0].to(device).eval()
    stopping.settle_generation(model, task.stop_ids(trained.tokenizer, rows.kind() != "text"))
    examples = with_notes(examples, task.notes(model, examples, pad))
    before, before_sums = measure(model, examples)
    del model
    after, after_sums = measure(trained.load(), examples)
    return Comparison(after, before, margin(after_sums - before_sums, counts))


def _task(trained: Trained, rows: Source, options: DataOptions) -> Task:
    """A classifier has one task. A language model can be asked about chats, texts or preferences."""
    own = trained.task
    if isinstance(own, Classifier) and rows.kind() == ("tagged" if own.name == "multi_label" else "labelled"):
        return own
    wanted = choose(rows, trained.base.config, options)
    if isinstance(own, Classifier) or wanted.auto != own.auto:
        raise UserError(f"{trained.base.name} is for {own.title}, and {rows.name} has rows for {wanted.title}.")
    return wanted()


def _base(trained: Trained, name: str | None) -> BaseModel | None:
    record, trust = trained.record, trained.base.trust_remote_code
    if name:
        return BaseModel(name, trust_remote_code=trust)
    if trained.adapter or not record.base_name:
        return trained.base if trained.adapter else None
    try:
        base = BaseModel(record.base_name, commit_of(record.base, record.base_name), trust_remote_code=trust)
        if same_model(base.identity(), record.base or ""):
            return base
    except UserError:
        pass
    logger.warning("The base is no longer at %s. To compare with it, name it with --base.", record.base_name)
    return None
