"""All tasks. The rows and the model choose among them."""

from typing import Any

from hf_emonavi.tasks.causal import Causal
from hf_emonavi.tasks.classification import Classification
from hf_emonavi.tasks.task import Task

TASKS: dict[str, type[Task]] = {task.name: task for task in (Classification, Causal)}  # The first that suits is taken.


def choose(kind: str, config: Any) -> type[Task]:
    return next(task for task in TASKS.values() if task.suits(kind, config))


def task_of_model(config: Any) -> Task:
    """The task of a model that no run describes."""
    if any(name.endswith("ForSequenceClassification") for name in config.architectures or []):
        return Classification(tuple(name for _, name in sorted(config.id2label.items())))
    return choose("chat", config)()
