"""Load what a run has saved."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from hf_emonavi.errors import UserError
from hf_emonavi.models import adapters
from hf_emonavi.models.base import load_weights, loading
from hf_emonavi.runs.records import record_of


def load_model(run: Path, labels: Sequence[str], dtype: Any) -> Any:
    """The model, or the adapter on its base, that a folder holds."""
    if not adapters.is_adapter(run):
        return load_weights(str(run), None, labels, dtype=dtype)[0]
    config = adapters.read_config(run)
    if config.get("task_type") not in (None, "SEQ_CLS" if labels else "CAUSAL_LM"):
        raise UserError(f"{run} is a {config['task_type']} adapter that the recipes did not train. Load it with PEFT.")
    model, _ = load_weights(config["base_model_name_or_path"], config.get("revision"), labels, dtype=dtype)
    with loading(str(run)):
        return PeftModel.from_pretrained(model, str(run))


def load_result(run: Path) -> tuple[Any, PreTrainedTokenizerBase]:
    """The model of a run's folder or of one of its checkpoints, ready to use, with its tokenizer."""
    record = record_of(run, standalone=True)
    if not adapters.is_adapter(run) and not (run / "config.json").is_file():
        unfinished = " Finish the run, or name one of its checkpoints." if record else ""
        raise UserError(f"{run} is not a folder with a model or an adapter.{unfinished}")
    device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    model = load_model(run, record.get("labels") or [], "auto" if device else torch.float32)
    source = str(run) if (run / "tokenizer_config.json").is_file() else model.name_or_path
    with loading(source):
        return model.to(device or "cpu").eval(), AutoTokenizer.from_pretrained(source)
