"""The units in which a regression trains."""

import dataclasses
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset
from peft.utils.integrations import gather_params_ctx
from torch import Tensor

from hf_emonavi.models.base import BaseModel
from hf_emonavi.models.units import Units, convert, head_tensors, takes_offset
from hf_emonavi.runs.records import Record
from hf_emonavi.tasks.regression import Regression
from hf_emonavi.tasks.task import Task

logger = logging.getLogger(__name__)

LEARNABLE_OFFSET = 5  # In standard deviations. A head with no bias learns a smaller one by itself.
LARGEST_WEIGHT = 10  # In a head that gives standardised labels.


def standardised(task: Task, train: Dataset, base: BaseModel, adapter: str | Path | None, begun: Record) -> Task:
    """A run keeps the units that it began with. Up to 0.5.0 those were the data's own."""
    if not isinstance(task, Regression):
        return task
    if begun.task:
        return dataclasses.replace(task, units=Units(**begun.units))
    labels = np.array(train["target"][:])
    mean = float(labels.mean())
    scale = float(labels.std()) if np.ptp(labels) else 1.0
    if not takes_offset(base.skeleton(task)):
        mean = _stored(base, adapter).offset or (mean if abs(mean) > LEARNABLE_OFFSET * scale else 0.0)
        if mean:
            logger.warning(
                "This model has no bias to hold the labels' mean, so it learns their distance from %.6g. "
                "The commands and the card's example add that back, and any other tool must too.",
                mean,
            )
    return dataclasses.replace(task, units=Units(mean, scale))


def convert_head(model: Any, task: Task, base: BaseModel, adapter: Path | None) -> None:
    """Have a head that is trained already give its answers in the units of this run."""
    if not isinstance(task, Regression):
        return
    trained = {
        name.removeprefix("base_model.model.").replace("modules_to_save.default.", ""): weight
        for name, weight in model.named_parameters()
        if weight.requires_grad
    }
    head = {role: trained[name] for role, name in head_tensors(base.skeleton(task)).items() if name in trained}
    if "weight" not in head:
        return
    with gather_params_ctx(list(head.values())):
        converted = convert({role: weight.data for role, weight in head.items()}, _stored(base, adapter), task.units)
        if _largest(converted.values()) > max(LARGEST_WEIGHT, 2 * _largest(head.values())):
            logger.info("The trained head answers in other units than the labels, so it is moved to theirs.")
            return
        for role, weight in head.items():
            weight.data.copy_(converted[role])


def _stored(base: BaseModel, adapter: str | Path | None) -> Units:
    return Units.of(adapter) if adapter else Units.of(base.name, base.revision)


def _largest(tensors: Iterable[Tensor]) -> float:
    return max(float(tensor.detach().abs().max()) for tensor in tensors)
