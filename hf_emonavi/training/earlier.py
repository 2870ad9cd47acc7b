"""What a run takes over from the checkpoint that it goes on from, whichever release wrote that.

Up to 0.5.0 a checkpoint had no `validation.json`. Its best weights were another checkpoint, or a snapshot of tensors.
"""

import json
import logging
from pathlib import Path
from typing import Any

import torch

from hf_emonavi.engines.ranks import on_first
from hf_emonavi.optim.state import swap
from hf_emonavi.runs import checkpoints
from hf_emonavi.runs.checkpoints import Checkpoint
from hf_emonavi.runs.evaluation import Evaluation
from hf_emonavi.runs.records import BEFORE, BEST, MOMENTS, RESULTS, STATE, VALIDATION
from hf_emonavi.runs.storage import read_record
from hf_emonavi.trainer import find_optimizer
from hf_emonavi.training.scores import Ratio, Scores
from hf_emonavi.training.validator import Validation, Weights

logger = logging.getLogger(__name__)


def validation_of(start: Checkpoint, work: Path) -> Validation:
    """Also puts its best weights where the validator has them."""
    if (start.path / VALIDATION).is_file():
        state, source = Validation.read(start.path), start.path / BEST
    else:
        best, source = _best_checkpoint(start)
        state = Validation(Evaluation.read(read_record(start.path.parent / BEFORE)), best=best)
    if kept := state.best:
        on_first(lambda: checkpoints.link_model(source, work / str(kept.step)))
    return state


def _best_checkpoint(start: Checkpoint) -> tuple[Weights | None, Path]:
    """If that has been deleted, the folder's result may still be of its step."""
    state, folder = json.loads((start.path / STATE).read_bytes()), start.path.parent
    if not (step := state.get("best_global_step")):
        return None, folder
    best, path = Weights(step, Scores(Ratio([state["best_metric"]], [1]))), checkpoints.checkpoint_path(folder, step)
    if checkpoints.has_model(path) and not checkpoints.inspect(path).faults:
        return best, path
    if (folder / RESULTS).is_file() and json.loads((folder / RESULTS).read_bytes())["result_step"] == step:
        return best, folder
    logger.warning("%s held the best model, and is not whole. Choosing among later ones.", path)
    return None, folder


def carry_best(trainer: Any, start: Checkpoint) -> None:
    """Have the validator score the weights of an earlier release's snapshot, and those of its checkpoint."""
    if (start.path / VALIDATION).is_file() or trainer.job.schedule.keeps == "last":
        return
    files = [start.path / f"best-average-{at}.pt" for at in range(start.marker.get("guide", {}).get("shards", 0))]
    saved = [torch.load(path, weights_only=True, mmap=True)["best"] for path in files]
    if optimizer := find_optimizer(trainer):
        optimizer.eval()
    if optimizer and saved and saved[0] and 0 < saved[0]["step"] < start.step and not trainer.validator.state.best:
        own = trainer.job.engine.own_share([one["weights"] for one in saved], trainer, start.path)
        params = optimizer.engine.pieces or [param for group in optimizer.param_groups for param in group["params"]]
        held = [{"best": tensor.clone()} for tensor in own]

        @torch.no_grad()
        def trade() -> None:
            with optimizer.engine.editing():
                for param, tensors in zip(params, held, strict=True):
                    swap(param, tensors, "best")

        trade()
        trainer.validator.evaluate(saved[0]["step"])
        trade()
    if getattr(trainer.validator.state.best, "step", None) != start.step:
        trainer.validator.evaluate(start.step)


def regroup(trainer: Any, start: Checkpoint) -> None:
    """A stage of 0.5.0 whose engine held the optimizer had a group for each age of the moments that it took over."""
    if not start.marker.get("by_age") or (optimizer := find_optimizer(trainer)) is None:
        return
    saved = torch.load(start.path.parents[1] / start.record.stages[-2] / MOMENTS, weights_only=True, mmap=True)
    tensors = saved["tensors"] if saved["member"] == optimizer.member else {}
    ages = {param: tensors[name]["step"] for name, param in trainer.model.named_parameters() if name in tensors}
    optimizer.param_groups[:] = [
        {**group, "params": [param for param in group["params"] if ages.get(param, -1) == age]}
        for group in optimizer.param_groups
        for age in sorted({ages.get(param, -1) for param in group["params"]})
    ]
