"""Open what a run has saved, or any other model or adapter, from its own files."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer, GenerationConfig, PreTrainedTokenizerBase
from transformers.utils import cached_file

from hf_emonavi.errors import UserError
from hf_emonavi.models import adapted, adapters, vision
from hf_emonavi.models.base import AT_REVISION, BaseModel, commit_of, loading, locate, same_model
from hf_emonavi.runs.card import is_hub_name
from hf_emonavi.runs.records import LABELS, Record, last_stage, record_of
from hf_emonavi.tasks.registry import TASKS, task_of_model
from hf_emonavi.tasks.task import Task


@dataclass(frozen=True)
class Trained:
    """`base` is the model itself, unless there is an `adapter`."""

    base: BaseModel
    adapter: Path | None
    record: Record
    task: Task
    tokenizer: PreTrainedTokenizerBase

    def load(self) -> Any:
        """The model, ready to use."""
        if self.adapter:
            require_base(self.adapter, self.base)
        device, dtype = best_device()
        whole = vision.sees_images(self.base.config) and bool(self.adapter and adapted.is_for_whole_model(self.adapter))
        model, _ = self.base.load(self.task, whole, dtype=dtype)
        if self.adapter:
            if (self.adapter / "generation_config.json").is_file():
                model.generation_config = GenerationConfig.from_pretrained(self.adapter)
            model = adapted.load_adapter(model, self.adapter)
        return model.to(device).eval()


def best_device() -> tuple[Any, Any]:
    """Where to run a model, and in which type."""
    return (
        (torch.accelerator.current_accelerator(), "auto")
        if torch.accelerator.is_available()
        else ("cpu", torch.float32)
    )


def open_trained(name: str | Path, base_name: str | None = None, trust_remote_code: bool = False) -> Trained:
    """`name` is a run, a checkpoint, or another folder or Hub name. `base_name` is where an adapter's base is now."""
    folder = _folder(os.path.expanduser(name))
    record = record_of(folder, standalone=True)
    if folder and adapters.is_adapter(folder):
        base = base_of(folder, base_name, trust_remote_code)
        task = _task_of_adapter(folder, record, base)
        if (folder / "tokenizer_config.json").is_file():
            with loading(str(folder)):
                base.tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        return Trained(base, folder, record, task, base.tokenizer)
    if folder and not (folder / "config.json").is_file():
        unfinished = " Finish the run, or name one of its checkpoints." if record.task else ""
        raise UserError(f"{name} is not a folder with a model or an adapter.{unfinished}")
    base = BaseModel(str(folder or name), trust_remote_code=trust_remote_code)
    task = TASKS[record.task](tuple(record.labels)) if record.task else task_of_model(base.config)
    return Trained(base, None, record, task, base.tokenizer)


def _folder(name: str) -> Path | None:
    """A local folder, or the download of an adapter on the Hub."""
    if os.path.isdir(name):
        return last_stage(Path(name))
    if not is_hub_name(name) or os.path.isdir(name.partition("/")[0]):
        raise UserError(f"{name} is not a folder with a model or an adapter.")
    quietly = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    with loading(name):
        return Path(snapshot_download(name)) if cached_file(name, adapters.CONFIG, **quietly) else None


def base_of(adapter: Path, name: str | None = None, trust_remote_code: bool = False) -> BaseModel:
    """An adapter's base: for a Hub model, the commit that it was trained on."""
    config = adapters.read_config(adapter)
    named = config.get("base_model_name_or_path")
    if not (name := name or named):
        raise UserError(f"{adapter} names no base model. Give it as --model_name_or_path.")
    revision = commit_of(record_of(adapter).base, name) or (config.get("revision") if name == named else None)
    return BaseModel(name, revision, trust_remote_code=trust_remote_code)


def require_base(adapter: Path, base: BaseModel) -> None:
    """Refuse a model that is known not to be the adapter's base. For a folder, this reads all its weights."""
    wanted, named = (
        record_of(adapter, standalone=True).base,
        adapters.read_config(adapter).get("base_model_name_or_path"),
    )
    if wanted is None:
        # A stranger's adapter has only a name for its base, which tells nothing if it is a folder on another machine.
        if not named or locate(named) == base.name or not (os.path.isdir(named) or is_hub_name(named)):
            return
        if base.is_local and not os.path.isdir(named):  # The user's copy of a Hub model.
            return
        wanted = BaseModel(named).identity() if os.path.isdir(named) else named
    if not same_model(wanted, found := base.identity()):
        why = f"it was trained on {wanted if AT_REVISION in wanted else named}, and {base.name} is {found}"
        if base.is_local:
            why = f"{base.name} does not have the weights that it was trained on"
            why += " any more" if locate(named or "") == base.name else f", those of {named}"
        raise UserError(f"The adapter {adapter} is for another model: {why}.")


def _task_of_adapter(folder: Path, record: Record, base: BaseModel) -> Task:
    if record.task:
        return TASKS[record.task](tuple(record.labels))
    kind = adapters.read_config(folder).get("task_type")
    if kind == "SEQ_CLS" and (folder / LABELS).is_file():
        return TASKS["classification"](tuple(json.loads((folder / LABELS).read_bytes())))
    task = task_of_model(base.config)
    if kind not in (None, task.peft_type):
        raise UserError(f"{folder} is a {kind} adapter that the recipes did not train. Load it with PEFT.")
    return task
