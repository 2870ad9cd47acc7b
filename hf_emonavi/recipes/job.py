"""Check all that a run is given, and prepare its data. No weights are loaded, and nothing is written."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers import TrainingArguments

from hf_emonavi.data.corpus import Corpus, build_corpus, read_sources
from hf_emonavi.data.labels import keep_numbering
from hf_emonavi.data.sources import Source
from hf_emonavi.errors import UserError
from hf_emonavi.models import adapters, blocks
from hf_emonavi.models.base import BaseModel, locate
from hf_emonavi.recipes.arguments import build_arguments, sharding_requested
from hf_emonavi.recipes.options import LORA_DEFAULTS, LoraOptions, Options, split
from hf_emonavi.runs.records import record_of
from hf_emonavi.tasks.chat import chat_corpus


@dataclass(frozen=True)
class Stage:
    """What a stage of a layered run takes over from those before it. The default is a run by itself."""

    names: tuple[str, ...] = ()  # The earlier stages, then this one.
    weights: Path | None = None  # Whole weights, in place of the model's.
    under: Path | None = None  # An adapter that stays frozen under the new one.
    moments: Path | None = None  # The stage whose tensors go on training.
    held_out: dict[str, Dataset] = field(default_factory=dict)
    labels: tuple[str, ...] = ()
    chat: bool = False
    identity: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Job:
    recipe: str
    options: Options
    given: dict[str, Any]  # The training arguments that the user gave.
    args: TrainingArguments
    base: BaseModel
    train: Source
    held_out: Source | None
    corpus: Corpus
    stage: Stage

    def parent(self) -> Path | None:
        """The folder of the weights that this run starts from, if they are in one."""
        folder = self.options.adapter or self.stage.under or (self.base.name if self.base.is_local else None)
        return Path(folder) if folder else None


def prepare(recipe: str, values: dict[str, Any], stage: Stage) -> Job:
    options, given = split(recipe, values)
    options = _settle_adapter(options)
    args = build_arguments(recipe, given)
    _check_engine(options, args, given)
    with args.main_process_first(desc="reading the data"):
        train, held_out = read_sources(options)
        found = train.labels()
        base = BaseModel(
            options.model_name_or_path, options.model_revision, bool(found), stage.weights, options.max_length
        )
        blocks.choose(options.blocks, base.block_count())
        labels = list(stage.labels) or _order_labels(found, base, options.adapter, train.name)
        if labels:
            corpus = build_corpus(train, held_out, base.tokenizer, base.max_length(), labels, options.shard_of())
        else:
            corpus = chat_corpus(options, train, held_out, base.tokenizer, base.max_length(), stage.chat)
    folder = Path(args.output_dir).resolve()
    for role, name in (("model", base.name), ("adapter", options.adapter), ("adapter", stage.under)):
        if name and Path(name).is_dir() and Path(name).resolve().is_relative_to(folder):
            raise UserError(f"--output_dir {args.output_dir} holds the {role} to be trained. Choose another.")
    return Job(recipe, options, given, args, base, train, held_out, corpus, stage)


def _settle_adapter(options: Options) -> Options:
    """Fill in what was left out, from the adapter to continue or else from the defaults."""
    settled: dict[str, Any] = {}
    own = LORA_DEFAULTS | {"lora_alpha": 2.0 * (getattr(options, "lora_r", None) or LORA_DEFAULTS["lora_r"])}
    if options.adapter:
        folder = locate(options.adapter)
        config = adapters.read_config(Path(folder))
        targets = config.get("target_modules") or []
        own = {
            "lora_r": config["r"],
            "lora_alpha": config["lora_alpha"],
            "lora_dropout": config.get("lora_dropout", 0.0),
            "lora_target_modules": [targets] if isinstance(targets, str) else sorted(targets),
        }
        for key, value in own.items():
            asked = getattr(options, key, None)
            if asked is not None and not _same_setting(asked, value):
                raise UserError(f"--{key} {asked} conflicts with the adapter, which has {value}. Leave it out.")
        settled = {"adapter": folder}
        if not options.model_name_or_path:
            settled |= {
                "model_name_or_path": config["base_model_name_or_path"],
                "model_revision": config.get("revision"),
            }
    if isinstance(options, LoraOptions):
        settled |= {key: value for key, value in own.items() if getattr(options, key) is None}
    return dataclasses.replace(options, **settled)


def _same_setting(asked: Any, value: Any) -> bool:
    if not isinstance(asked, list):
        return bool(asked == value)
    # PEFT stores "all-linear" as the names that it found.
    return asked == ["all-linear"] or {name.split(".")[-1] for name in asked} == {name.split(".")[-1] for name in value}


def _check_engine(options: Options, args: TrainingArguments, given: dict[str, Any]) -> None:
    if not isinstance(options, LoraOptions):
        return
    if options.load_in_4bit and sharding_requested(given):
        raise UserError("--load_in_4bit works on one process or under DDP, not under FSDP or DeepSpeed.")
    if options.blocks != "all" and args.deepspeed_plugin is not None and args.deepspeed_plugin.zero_stage == 3:
        raise UserError("ZeRO-3 does not save an adapter's frozen layers, so LoRA there needs --blocks all.")


def _order_labels(found: list[str], base: BaseModel, adapter: str | None, source: str) -> list[str]:
    """Keep the numbering of a classifier that goes on training."""
    if adapter and bool(found) != (adapters.read_config(Path(adapter)).get("task_type") == "SEQ_CLS"):
        raise UserError(f"Of the adapter {adapter} and the data {source}, only one is for classification.")
    if not found:
        return []
    if adapter and (known := record_of(Path(adapter)).get("labels")):
        return list(known)
    known = [name for _, name in sorted(base.config.id2label.items())]
    if keep_numbering(found, known) == known:
        return known
    if len(found) < 2:
        raise UserError(f"{source}: every row has the label {found[0]!r}. For plain text, give --text_column alone.")
    return found
