"""All tasks. The rows and the model choose among them."""

from typing import Any

from hf_emonavi.data.options import DataOptions
from hf_emonavi.data.sources import Source
from hf_emonavi.errors import UserError
from hf_emonavi.tasks.causal import Causal
from hf_emonavi.tasks.classification import Classification, PairClassification
from hf_emonavi.tasks.heads import labels_of
from hf_emonavi.tasks.multilabel import MultiLabel
from hf_emonavi.tasks.preference import Preference
from hf_emonavi.tasks.regression import Regression
from hf_emonavi.tasks.reranking import Reranking
from hf_emonavi.tasks.seq2seq import Seq2Seq
from hf_emonavi.tasks.task import Task
from hf_emonavi.tasks.token_classification import TokenClassification

# The first that suits is taken.
_ALL: tuple[type[Task], ...] = (
    TokenClassification,
    Preference,
    MultiLabel,
    Reranking,
    Regression,
    PairClassification,
    Classification,
    Seq2Seq,
    Causal,
)
TASKS = {task.name: task for task in _ALL}
_FLAGS = {"regression": Regression, "dpo_beta": Preference, "src_lang": Seq2Seq, "tgt_lang": Seq2Seq}


def choose(train: Source, config: Any, options: DataOptions, strict: bool = True) -> type[Task]:
    """`strict` refuses a flag that is for another task."""
    task = next(task for task in _ALL if task.suits(train, config, options))
    for flag, owner in _FLAGS.items():
        if strict and getattr(options, flag) and task is not owner:
            raise UserError(f"--{flag} does not apply to {train.name}, whose rows are for {task.title}.")
    return task


def task_of_model(config: Any) -> Task:
    """The task of a model that no run describes."""
    head, labels = (config.architectures or [""])[0].rpartition("For")[2], tuple(labels_of(config))
    if head == TokenClassification.auto:
        return TokenClassification(labels)
    if head != Classification.auto:
        return Seq2Seq() if config.is_encoder_decoder else Causal()
    several = config.problem_type == MultiLabel.problem_type
    return MultiLabel(labels) if several else Regression(labels) if len(labels) == 1 else Classification(labels)
