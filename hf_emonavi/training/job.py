"""Resolve all that a run is given into one frozen `Job`. No weights are loaded, and nothing is written."""

import dataclasses
import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from transformers import TrainingArguments

from hf_emonavi.control.options import Options as OptimizerOptions
from hf_emonavi.data.corpus import Corpus, read_sources, split_corpus, with_replay
from hf_emonavi.data.examples import column
from hf_emonavi.data.layouts import listed
from hf_emonavi.data.options import remembered
from hf_emonavi.data.sources import Source
from hf_emonavi.data.split import Split
from hf_emonavi.data.tokens import Encoder
from hf_emonavi.engines.choice import engine_for
from hf_emonavi.engines.engine import Engine
from hf_emonavi.engines.hardware import settle_precision
from hf_emonavi.errors import UserError
from hf_emonavi.models import adapted, adapters, blocks, stopping, vision
from hf_emonavi.models.base import BaseModel, commit_of, locate
from hf_emonavi.runs.folder import begun_record
from hf_emonavi.runs.records import Record, record_of
from hf_emonavi.tasks.registry import choose
from hf_emonavi.tasks.reranking import Reranking
from hf_emonavi.tasks.task import Task
from hf_emonavi.trainer import is_emonavi, resolve
from hf_emonavi.training.arguments import build_arguments
from hf_emonavi.training.judges import JUDGES, Judge, judge_for
from hf_emonavi.training.options import LORA_DEFAULTS, LoraOptions, Options, default_output_dir, split
from hf_emonavi.training.schedule import Schedule, plan_schedule, settle_batch
from hf_emonavi.training.standardising import standardised

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Stage:
    """What a stage of a layered run takes over from those before it. The default is a run by itself."""

    names: tuple[str, ...] = ()  # The earlier stages, then this one.
    weights: Path | None = None  # Whole weights, in place of the model's.
    under: Path | None = None  # An adapter that stays frozen under the new one.
    earlier: dict[str, Corpus] = field(default_factory=dict)
    labels: tuple[str, ...] = ()
    chat: bool = False
    replay: float | None = None


@dataclass(frozen=True)
class Job:
    recipe: str
    options: Options
    given: dict[str, Any]  # The training arguments that the user gave.
    args: TrainingArguments
    engine: Engine
    base: BaseModel
    task: Task
    judge: Judge | None
    train: Source
    held_out: Source | None
    encoder: Encoder
    split: Split
    corpus: Corpus
    batch: dict[str, int]  # As the run began.
    schedule: Schedule
    stage: Stage

    @property
    def optimizer(self) -> OptimizerOptions | None:
        """EmoNAVI's options, unless another optimizer was asked for."""
        return resolve(self.args).options if is_emonavi(self.args.optim) else None

    @property
    def four_bits(self) -> bool:
        return isinstance(self.options, LoraOptions) and self.options.load_in_4bit

    @property
    def earlier_adapter(self) -> Path | None:
        """The one that the run goes on from, or trains over."""
        return Path(self.options.adapter) if self.options.adapter else self.stage.under

    def is_chat(self) -> bool:
        return self.stage.chat or self.train.kind() in ("chat", "preference")

    def stop_ids(self) -> list[int]:
        return self.task.stop_ids(self.base.tokenizer, self.is_chat())

    def skeleton(self) -> Any:
        """The model that an adapter is trained on, with no weights."""
        earlier = self.earlier_adapter if vision.sees_images(self.base.config) else None
        return self.base.skeleton(self.task, earlier is not None and adapted.is_for_whole_model(earlier))


def prepare(recipe: str, values: dict[str, Any], stage: Stage) -> Job:
    """What `values` leave open comes from the run that they continue, then from its adapter, then from the data."""
    begun = begun_record(recipe, values, default_output_dir(recipe))
    options, given = split(recipe, remembered(begun.settings, values, ("chat_template", "load_in_4bit")))
    options, args = _settle_adapter(options), build_arguments(recipe, given)
    engine, judge = engine_for(args), judge_for(options.metric)
    engine.adjust_arguments()
    if isinstance(options, LoraOptions):
        engine.check_lora(options.load_in_4bit, options.blocks == "all")
    with args.main_process_first(desc="reading the data"):
        train, held_out = read_sources(options)
        base = BaseModel(options.model_name_or_path, options.model_revision, stage.weights, options.trust_remote_code)
        task = _choose_task(train, base, options, stage, begun)
        task.check(base.config, base.tokenizer, base.origin)
        blocks.choose(options.blocks, base.block_count())
        chat = stage.chat or (held_out is not None and held_out.kind() == "chat")
        encoder, rule = task.encoder(base.config, base.tokenizer, options, train, chat), Split(**begun.split)
        corpus = split_corpus(train, held_out, lambda rows: task.examples(rows, encoder), rule, options.shard_of())
        corpus = with_replay(corpus, list(stage.earlier.values()), stage.replay or 0)
        if isinstance(options, LoraOptions):
            chats = stage.chat or train.kind() == "chat"
            corpus = dataclasses.replace(corpus, train=stopping.teach_eos(corpus.train, base, task, encoder, chats))
    task = standardised(task, corpus.train, base, options.adapter or stage.under, begun)
    _name_unseen_classes(corpus, task)
    generates = task.generates and judge not in (None, JUDGES["exact"])
    if generates and engine.sharded:
        raise UserError(
            f"Under {engine.name} no answers are generated, so --metric can only be exact. `emonavi eval` takes any."
        )
    if args.label_smoothing_factor and not task.smooths_labels:
        raise UserError(f"--label_smoothing_factor does not apply to {task.title}.")
    _check_folder(args.output_dir, base, options, stage)

    settle_precision(args, given, base.config, options.dtype)
    batch = settle_batch(args, given, begun.batch, corpus.train, packs=task.auto == "CausalLM")
    schedule = plan_schedule(
        args,
        # Training for longer must not replace a result that was chosen as the best with a worse one.
        ({"load_best_model_at_end": True} if begun.result_is_best else {}) | given,
        corpus,
        rule,
        batch_rows=batch["rows_per_step"],
        validation_size=begun.validation_size,
        own_held_out=held_out is not None,
        generates=generates,
    )
    return Job(
        recipe,
        options,
        given,
        args,
        engine,
        base,
        task,
        judge,
        train,
        held_out,
        encoder,
        rule,
        corpus,
        batch,
        schedule,
        stage,
    )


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


def _choose_task(train: Source, base: BaseModel, options: Options, stage: Stage, begun: Record) -> Task:
    kind, adapter = choose(train, base.config, options), options.adapter
    if adapter and (trained := adapters.read_config(Path(adapter)).get("task_type")) not in (None, kind.peft_type):
        raise UserError(f"The adapter {adapter} is for {trained}, and the data {train.name} for {kind.peft_type}.")
    labels = stage.labels or (record_of(Path(adapter)) if adapter else Record()).labels
    labels = labels or (begun.labels if kind is Reranking else ())
    return kind.for_rows(train, base.config, options, labels)


def _name_unseen_classes(corpus: Corpus, task: Task) -> None:
    unseen = np.setdiff1d(column(corpus.train, "stratum"), column(corpus.held_out, "stratum"))
    if len(unseen):
        names = listed([task.labels[number] for number in unseen])
        logger.warning("No held-out row has the class %s, so the scores say nothing of those.", names)


def _check_folder(output_dir: str, base: BaseModel, options: Options, stage: Stage) -> None:
    for role, name in (("model", base.name), ("adapter", options.adapter), ("adapter", stage.under)):
        if name and Path(name).is_dir() and Path(name).resolve().is_relative_to(Path(output_dir).resolve()):
            raise UserError(f"--output_dir {output_dir} holds the {role} to be trained. Choose another.")
