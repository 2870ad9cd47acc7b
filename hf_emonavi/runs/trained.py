"""Open what a run has saved, or any other model or adapter, from its own files."""

import contextlib
import json
import logging
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer, GenerationConfig, PreTrainedTokenizerBase
from transformers.utils import cached_file

from hf_emonavi.errors import UserError
from hf_emonavi.models import adapted, adapters, vision
from hf_emonavi.models.base import (
    AT_REVISION,
    BaseModel,
    commit_of,
    folder_digest,
    in_four_bits,
    loading,
    locate,
    same_model,
)
from hf_emonavi.models.system_prompt import without_default
from hf_emonavi.models.units import takes_offset
from hf_emonavi.runs import checkpoints
from hf_emonavi.runs.card import is_hub_name
from hf_emonavi.runs.records import BEST, LABELS, Record, last_stage, record_of
from hf_emonavi.tasks.registry import TASKS, task_of_model
from hf_emonavi.tasks.regression import Regression
from hf_emonavi.tasks.task import Task

logger = logging.getLogger(__name__)

GONE = "The %s is no longer at %s. To compare with it, name it with --base."


@dataclass(frozen=True)
class Trained:
    """`base` is the model itself, unless there is an `adapter`. Its tokenizer is the one that was trained with."""

    base: BaseModel
    adapter: Path | None
    record: Record
    task: Task
    four_bits: bool = False  # The adapter was trained on its base in 4 bits.

    def __post_init__(self) -> None:
        weights = (self.adapter,) if self.adapter else (self.base.name, self.base.revision)
        object.__setattr__(self, "task", self.task.saved_in(*weights))

    @property
    def needs_fp32(self) -> bool:
        return needs_fp32(self.base, self.task)

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self.base.tokenizer

    def load(self, device: Any = None, dtype: Any = None) -> Any:
        """The model, ready to use: by default on the best device, and on a CPU in fp32."""
        if self.adapter:
            require_base(self.adapter, self.base)
        if device is None:
            gpu = torch.accelerator.is_available()
            device, dtype = (torch.accelerator.current_accelerator(), "auto") if gpu else ("cpu", torch.float32)
        dtype = torch.float32 if self.needs_fp32 else dtype
        whole = vision.sees_images(self.base.config) and bool(self.adapter and adapted.is_for_whole_model(self.adapter))
        model = self.load_base(device, dtype, whole)
        if self.adapter:
            if (self.adapter / "generation_config.json").is_file():
                model.generation_config = GenerationConfig.from_pretrained(self.adapter)
            model = adapted.load_adapter(model, self.adapter)
        return model.to(device).eval()

    def load_base(self, device: Any, dtype: Any, whole: bool) -> Any:
        """With the weights that training saw."""
        computes = (self.base.config.dtype or torch.float32) if dtype == "auto" else dtype
        return self.base.load(
            self.task, whole, dtype=dtype, **in_four_bits(computes, device) if self.four_bits else {}
        )[0]

    def start(self) -> "Trained | None":
        """What its run began from, if that is known and is still there."""
        record, base = self.record, self.base if self.adapter else self._whole_base()
        earlier = Path(record.began_from) if record.began_from else None
        digest = record.identity.adapter or record.identity.frozen_adapter
        if digest and not (earlier and folder_digest(earlier) == digest):
            logger.warning(GONE, "adapter that the run began from", earlier or "a known place")
            return None
        return replace(self, base=base, adapter=earlier) if base else None

    def _whole_base(self) -> BaseModel | None:
        identity, name = self.record.base, self.record.base_name
        if not (identity and name):
            return None
        with contextlib.suppress(UserError):
            base = BaseModel(name, commit_of(identity, name), trust_remote_code=self.base.trust_remote_code)
            if same_model(base.identity(), identity):
                base.tokenizer = self.tokenizer
                return base
        logger.warning(GONE, "base", name)
        return None


def needs_fp32(base: BaseModel, task: Task) -> bool:
    """A regression's trained head may add an offset so large that 16 bits would round away the answer."""
    return isinstance(task, Regression) and takes_offset(base.skeleton(task))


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
        return _as_trained(Trained(base, folder, record, task, bool(record.settings.get("load_in_4bit"))))
    if folder and not (folder / "config.json").is_file():
        unfinished = " Its run has no checkpoint yet." if record.task else ""
        raise UserError(f"{name} is not a folder with a model or an adapter.{unfinished}")
    base = BaseModel(str(folder or name), trust_remote_code=trust_remote_code)
    task = TASKS[record.task](tuple(record.labels)) if record.task else task_of_model(base.config)
    return _as_trained(Trained(base, None, record, task))


def _as_trained(trained: Trained) -> Trained:
    """The commands send a run's system prompt themselves, unless they are told to send none."""
    if trained.record.system:
        trained.tokenizer.chat_template = without_default(trained.tokenizer.chat_template)
    return trained


def _folder(name: str) -> Path | None:
    """A local folder, the best weights so far of an unfinished run, or the download of an adapter on the Hub."""
    if os.path.isdir(name):
        folder = last_stage(Path(name))
        record = record_of(folder)
        if record.finished or not record.task or (latest := checkpoints.latest(folder)) is None:
            return folder
        weights = latest.path / BEST if (latest.path / BEST).is_dir() else latest.path
        logger.info("The run is not finished. Using its best weights so far, in %s.", weights)
        return weights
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
