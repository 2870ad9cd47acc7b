"""Check all that a run is given, and prepare its data. No weights are loaded, and nothing is written."""

import dataclasses
import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object, is_torch_version
from datasets import Dataset
from transformers import TrainingArguments

from hf_emonavi.data.corpus import Corpus, read_sources
from hf_emonavi.data.sources import Source
from hf_emonavi.engines.hardware import HALF, settle_precision
from hf_emonavi.errors import UserError
from hf_emonavi.models import adapted, adapters, blocks, stopping, vision
from hf_emonavi.models.base import LONGEST_CHAT, BaseModel, commit_of, locate
from hf_emonavi.runs.records import own_record, record_of
from hf_emonavi.tasks.registry import choose
from hf_emonavi.tasks.task import Task, with_notes
from hf_emonavi.training.arguments import build_arguments, sharding_requested
from hf_emonavi.training.options import LORA_DEFAULTS, LoraOptions, Options, split

logger = logging.getLogger(__name__)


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
    replay: float | None = None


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
    task: Task

    def is_chat(self) -> bool:
        return self.stage.chat or self.train.kind() in ("chat", "preference")

    def stop_ids(self) -> list[int]:
        return self.task.stop_ids(self.base.tokenizer, self.is_chat())

    def missing_eos(self) -> int | None:
        """The base's EOS, if an adapter would otherwise end its replies with a token at which the base goes on."""
        if not isinstance(self.options, LoraOptions) or not self.task.plain_loss or not (stops := self.stop_ids()):
            return None
        return stopping.missing_eos(self.base.generation_config(), stops)

    def teaching_eos(self) -> "Job":
        if (eos := self.missing_eos()) is None:
            return self
        logger.info("The base stops only at %s, so each example ends with it.", self.base.tokenizer.decode([eos]))
        with self.args.main_process_first(desc="adding EOS"):
            train = stopping.with_eos(self.corpus.train, self.stop_ids(), eos, self.base.max_length())
        return dataclasses.replace(self, corpus=dataclasses.replace(self.corpus, train=train))

    def with_start(self, model: Any) -> "Job":
        """Let the task note what its loss needs of the model before training. The processes share that work."""
        if not self.task.needs_whole_model:
            return self
        model.to(self.args.device).eval()
        half = getattr(torch, HALF.get(self.args.mixed_precision, "bfloat16"))

        def noted(examples: Dataset) -> Dataset:
            count = min(self.args.world_size, len(examples))
            shards = [examples.shard(count, number, contiguous=True) for number in range(count)]
            own = shards[self.args.process_index : self.args.process_index + 1]
            with torch.autocast(self.args.device.type, half, enabled=self.args.mixed_precision in HALF):
                notes = gather_object([self.task.notes(model, shard, self.base.pad_token_id()) for shard in own])
            return with_notes(examples, {name: [value for part in notes for value in part[name]] for name in notes[0]})

        logger.info("Scoring the examples with the model as it starts.")
        corpus = dataclasses.replace(self.corpus, train=noted(self.corpus.train), held_out=noted(self.corpus.held_out))
        return dataclasses.replace(self, corpus=corpus)

    def skeleton(self) -> Any:
        """The model that an adapter is trained on, with no weights."""
        earlier = self.options.adapter or self.stage.under
        whole = (
            vision.sees_images(self.base.config) and bool(earlier) and adapted.is_for_whole_model(Path(str(earlier)))
        )
        return self.base.skeleton(self.task, whole)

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
        base = BaseModel(
            options.model_name_or_path,
            options.model_revision,
            stage.weights,
            options.max_length,
            options.trust_remote_code,
        )
        task = _choose_task(train, base, options, stage)
        if task.needs_whole_model and sharding_requested(given):
            raise UserError(
                f"Training for {task.title} works on one process or under DDP, not under FSDP or DeepSpeed."
            )
        task.check(base.config, base.tokenizer, base.origin)
        settle_precision(args, given, base.config, options.dtype)
        if options.max_length is None and train.kind() == "chat" and not base.config.is_encoder_decoder:
            # A chat that is cut loses its last replies. A run that exists keeps the limit that it began with.
            begun = None if options.overwrite_output_dir else own_record(Path(args.output_dir))
            base.default_length = (begun and begun.identity.flags.get("--max_length")) or LONGEST_CHAT
        blocks.choose(options.blocks, base.block_count())
        corpus = task.corpus(options, train, held_out, base.tokenizer, base.max_length(), stage.chat)
    folder = Path(args.output_dir).resolve()
    for role, name in (("model", base.name), ("adapter", options.adapter), ("adapter", stage.under)):
        if name and Path(name).is_dir() and Path(name).resolve().is_relative_to(folder):
            raise UserError(f"--output_dir {args.output_dir} holds the {role} to be trained. Choose another.")
    return Job(recipe, options, given, args, base, train, held_out, corpus, stage, task)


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
            "modules_to_save": config.get("modules_to_save") or [],
            **{key: bool(config.get(key)) for key in ("use_dora", "use_rslora")},
        }
        for key, value in own.items():
            asked = getattr(options, key, None)
            if asked is not None and not _same_setting(asked, value):
                raise UserError(f"--{key} {asked} conflicts with the adapter, which has {value}. Leave it out.")
        settled = {"adapter": folder}
        if not options.model_name_or_path:
            name = config.get("base_model_name_or_path") or ""
            revision = commit_of(record_of(Path(folder)).base, name) or config.get("revision")
            if not name:
                raise UserError(f"The adapter {folder} names no base model. Give it as --model_name_or_path.")
            settled |= {"model_name_or_path": name, "model_revision": revision}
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
    if sharding_requested(given) and args.deepspeed_plugin is None and is_torch_version("<", "2.8"):
        raise UserError(
            "LoRA under FSDP2 needs torch 2.8 or newer, which can shard a base and an adapter of two types."
        )
    if options.load_in_4bit and args.deepspeed_plugin is not None:
        raise UserError("--load_in_4bit does not work under DeepSpeed. To shard 4-bit weights, use --engine fsdp2.")
    if options.blocks != "all" and args.deepspeed_plugin is not None and args.deepspeed_plugin.zero_stage == 3:
        raise UserError("ZeRO-3 does not save an adapter's frozen layers, so LoRA there needs --blocks all.")


def _choose_task(train: Source, base: BaseModel, options: Options, stage: Stage) -> Task:
    kind, adapter = choose(train, base.config, options), options.adapter
    if adapter and (trained := adapters.read_config(Path(adapter)).get("task_type")) not in (None, kind.peft_type):
        raise UserError(f"The adapter {adapter} is for {trained}, and the data {train.name} for {kind.peft_type}.")
    return kind.for_rows(train, base.config, stage.labels or (record_of(Path(adapter)).labels if adapter else ()))
