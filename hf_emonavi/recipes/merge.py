"""`emonavi merge`: combine runs that knew nothing of each other."""

import argparse
import dataclasses
import functools
import html
import logging
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import yaml
from accelerate.utils.memory import clear_device_cache
from huggingface_hub import ModelCard
from safetensors import SafetensorError
from transformers import GenerationConfig

from hf_emonavi.errors import UserError
from hf_emonavi.models import adapted, adapters, stopping, system_prompt, vision, whole_models
from hf_emonavi.models.base import BaseModel, folder_digest, locate, same_model
from hf_emonavi.models.units import Units
from hf_emonavi.runs import card, check, checkpoints, hub, ownership
from hf_emonavi.runs.folder import RunFolder
from hf_emonavi.runs.records import CARD, EXAMPLES, LABELS, Identity, Record, record_of
from hf_emonavi.runs.trained import Trained, open_trained, require_base
from hf_emonavi.tasks.causal import Causal
from hf_emonavi.tasks.registry import TASKS, task_of_model
from hf_emonavi.tasks.task import Task

logger = logging.getLogger(__name__)

COMPANIONS = (*ownership.TOKENIZER, "generation_config.json", LABELS, EXAMPLES, *vision.PROCESSOR_FILES)
CHECKED_TOKENS = 1024  # A fold is checked on a CPU.


def merge(args: argparse.Namespace) -> None:
    records = [record_of(run, standalone=True) for run in args.runs]
    record = _merged_record(args.runs, records)
    folder = RunFolder(args.output_dir)
    folder.lock()
    try:
        folder.claim(args.overwrite_output_dir)
        destination = hub.connect(folder.path, vars(args)) if args.push_to_hub else None
        copy_companions(
            [run for run, weight in zip(args.runs, args.weights, strict=True) if weight] or args.runs, folder.staging
        )
        _merged_units(args).write(folder.staging)
        if adapters.is_adapter(args.runs[0]):
            base, remark, mismatch = _merge_adapters(args, records, folder.staging)
        else:
            base, remark, mismatch = None, _merge_models(args, folder.staging), None
        (folder.staging / EXAMPLES).unlink(missing_ok=True)  # They served the check, and a merge is for passing on.
        system_prompt.save_default(folder.staging, record.system, args.trust_remote_code)
        terms = (f"{weight:.4g} × {card.last_part(run)}" for run, weight in zip(args.runs, args.weights, strict=True))
        summary = f"The weighted sum of {', '.join(terms)}{remark}."
        if args.weights == [1]:
            summary = f"The run {card.last_part(args.runs[0])}{remark}."
        line = f"Merge {card.last_part(args.output_dir)}: {summary[0].lower()}{summary[1:]}"
        record = dataclasses.replace(record, history=[*record.history, line])
        if base and args.fold:
            record = dataclasses.replace(record, base_name=base)
        text = _card(args, record, summary, base, folder.staging)
        (folder.staging / "README.md").write_text(text, encoding="utf-8")
        folder.begin(record, overwrite=True)
        folder.publish(record, {"merged": len(args.runs)})
        if mismatch:
            raise UserError(f"The fold in {args.output_dir} is not the adapter's model: {mismatch}. All is kept.")
        logger.info("%s Saved in %s.", summary, args.output_dir)
        if destination:
            hub.upload(folder.path, destination)
    except SafetensorError as error:
        raise UserError(f"Could not write {args.output_dir}: {error}") from None
    finally:
        folder.unlock()


def _card(args: argparse.Namespace, record: Record, summary: str, base: str | None, result: Path) -> str:
    """It keeps the licence of the first run; and of a run that is only folded, also the title and the results."""
    first = args.runs[0] / CARD
    try:
        earlier = ModelCard.load(first, ignore_metadata_errors=True) if first.is_file() else ModelCard("---\n{}\n---\n")
    except (ValueError, yaml.YAMLError):
        earlier = ModelCard("---\n{}\n---\n")
    title, sections = card.last_part(args.output_dir), []
    if record.task and args.weights == [1] and not args.rank:
        title = html.unescape(next(iter(re.findall(r"^# (.*)", earlier.text, re.MULTILINE)), title))
        sections = re.findall(
            r"^## (?:Result|Data and settings)\n.*?(?=^## |\Z)", earlier.text, re.MULTILINE | re.DOTALL
        )
    if record.task:
        task = TASKS[record.task](tuple(record.labels))
    else:
        kind = adapters.read_config(args.runs[0]).get("task_type") if base else None
        task = next((one() for one in reversed(TASKS.values()) if one.peft_type == kind), Causal())
        task = (
            task
            if base
            else task_of_model(BaseModel(str(args.runs[0]), trust_remote_code=args.trust_remote_code).config)
        )
    return card.render(
        title,
        card.as_text(summary + (f" The base model is {card.shown_name(base)}." if base else "")),
        sections,
        record,
        task.saved_in(result),
        adapter=adapters.is_adapter(result),
        tags=["emonavi", "merge"],
        base_model=base if card.is_hub_name(base) else None,
        **{key: earlier.data.get(key) for key in ("license", "license_name", "license_link")},
    )


def _merged_record(runs: Sequence[Path], records: Sequence[Record]) -> Record:
    known = [record for record in records if record.task] or [Record()]
    shared = "base" if adapters.is_adapter(runs[0]) else "origin"
    starts = {one.identity.adapter or one.identity.frozen_adapter for one in known}
    began_alike = len(starts) == 1
    record = Record(
        Identity("merge", adapter=starts.pop() if began_alike else None),
        settings={
            key: value
            for key, value in known[0].settings.items()
            if all(one.settings.get(key) == value for one in known)
        },
        began_from=known[0].began_from if began_alike else None,
        task=known[0].task,
        labels=_agreed(runs, records, "labels") or [],
        chat=known[0].chat,
        system=known[0].system if all(one.system == known[0].system for one in known) else None,
        base=known[0].base,
        base_name=known[0].base_name,
        origin=known[0].origin,
        history=[*dict.fromkeys(line for one in records for line in one.history)],
    )
    return dataclasses.replace(record, **{shared: _agreed(runs, records, shared)})


def copy_companions(runs: Sequence[Path], destination: Path) -> None:
    paths = [path for run in runs for path in run.glob("chat_template.jinja")]
    templates = {path: system_prompt.without_default(path.read_text(encoding="utf-8")) for path in paths}
    if len(set(templates.values())) > 1:
        one, other = list({text: path.parent for path, text in templates.items()}.values())[:2]
        raise UserError(f"{one} and {other} were trained with different chat templates, and a model has one.")
    source = next(
        (run for run in [*(path.parent for path in templates), *runs] if any(run.glob("tokenizer*"))), runs[0]
    )
    for path in ownership.matching(source, COMPANIONS):
        shutil.copyfile(path, destination / path.name)
    if template := templates.get(source / "chat_template.jinja"):
        (destination / "chat_template.jinja").write_text(template, encoding="utf-8")


def _merged_units(args: argparse.Namespace) -> Units:
    """Of regressions. A checkpoint's head is still standardised, so it can only be added to others like it."""
    units = [Units.of(run) for run in args.runs]
    if len({one.scale for one in units}) > 1:
        raise UserError("These regressions answer in different units. Merge finished runs, not their checkpoints.")
    return Units(sum(weight * one.offset for weight, one in zip(args.weights, units, strict=True)), units[0].scale)


def _agreed(runs: Sequence[Path], records: Sequence[Record], key: str) -> Any:
    """The value that all runs which know one have."""
    known = [(run, getattr(record, key)) for run, record in zip(runs, records, strict=True) if getattr(record, key)]
    for run, value in known:
        if not (value == known[0][1] if key == "labels" else same_model(value, known[0][1])):
            what = "labels" if key == "labels" else f"base models: {known[0][1]} and {value}"
            raise UserError(f"{known[0][0]} and {run} have unlike {what}.")
    return known[0][1] if known else None


def _require_sum_of_one(weights: Sequence[float], why: str) -> list[float]:
    """Weights typed as 0.333 are accepted, and scaled to sum to 1 exactly."""
    if abs(sum(weights) - 1) > 2e-3:
        raise UserError(f"--weights must sum to 1 {why}, and these sum to {sum(weights):g}.")
    return [weight / sum(weights) for weight in weights]


def _merge_models(args: argparse.Namespace, destination: Path) -> str:
    if given := [flag for flag in ("fold", "rank", "model_name_or_path") if getattr(args, flag)]:
        raise UserError(f"--{given[0]} is for adapters, and {args.runs[0]} is a whole model already.")
    whole_models.add(args.runs, _require_sum_of_one(args.weights, "for whole models"), destination)
    return ""


def _merge_adapters(args: argparse.Namespace, records: list[Record], staging: Path) -> tuple[str, str, str | None]:
    """Returns the base model's name, what else the summary has to say, and how a fold differs from its adapter."""
    configs = [adapters.read_config(run) for run in args.runs]
    for run, config, own in zip(args.runs, configs, records, strict=True):
        if not (own.base and records[0].base) and not _same_base(configs[0], config):
            both = " and ".join(repr(one.get("base_model_name_or_path")) for one in (configs[0], config))
            raise UserError(f"{args.runs[0]} and {run} have unlike base models: {both}.")
    names = [config.get("base_model_name_or_path") or "" for config in configs]
    name = locate(args.model_name_or_path or next((name for name in names if name and Path(name).is_dir()), names[0]))
    for base in filter(os.path.isdir, (name, *names)):
        if Path(base).resolve().is_relative_to(args.output_dir.resolve()):
            raise UserError(f"--output_dir {args.output_dir} holds the adapters' base model. Choose another.")
    described = next((run for run, own in zip(args.runs, records, strict=True) if own.base), args.runs[0])
    opened = functools.cache(lambda: open_trained(described, name, args.trust_remote_code))
    if args.fold or args.model_name_or_path:
        require_base(described, opened().base)
    if args.fold and args.weights == [1] and not args.rank:  # PEFT folds any kind of LoRA, also those we cannot add.
        return name, ", folded into its base", fold(opened(), args.runs[0], args.dtype, staging)

    parts = [adapters.read(run, lambda: opened().base.skeleton(opened().task)) for run in args.runs]
    layers, remark = adapters.add(parts, args.weights), ""
    if args.rank:
        layers, error = adapters.cut(layers, args.rank)
        remark = f", cut to rank {args.rank} with a relative error of {error:.3g}"
    config = parts[0].config | {"base_model_name_or_path": name}
    adapters.write(adapters.Adapter(config, layers, _whole_tensors(args, parts)), staging)
    if args.fold:
        return name, f"{remark}, folded into its base", fold(opened(), staging, args.dtype, staging)
    return name, remark, None


def _whole_tensors(args: argparse.Namespace, parts: list[adapters.Adapter]) -> dict[str, torch.Tensor]:
    """The mean of the tensors that replace the base's."""
    first, whole = parts[0], dict[str, torch.Tensor]()
    for run, part in zip(args.runs, parts, strict=True):
        shapes = [{(key, tensor.shape) for key, tensor in adapters.replacements(one).items()} for one in (first, part)]
        if odd := sorted(shapes[0] ^ shapes[1]):
            raise UserError(f"{args.runs[0]} and {run} do not replace {odd[0][0]} alike (modules_to_save).")
        if part.config.get("trainable_token_indices") != first.config.get("trainable_token_indices"):
            raise UserError(f"{args.runs[0]} and {run} train the embeddings of different tokens.")
        for key in part.whole.keys() - adapters.replacements(part).keys():  # It may have rows for added tokens.
            known, own = whole.setdefault(key, part.whole[key]), part.whole[key]
            if known.shape != own.shape or not torch.allclose(known.float(), own.float(), rtol=0.01, atol=1e-6):
                raise UserError(f"{run} and an earlier run have different base weights in {key}.")
    for key in adapters.replacements(first):
        shares = _require_sum_of_one(args.weights, "for adapters that replace whole tensors (modules_to_save)")
        terms = [share * part.whole[key].float() for part, share in zip(parts, shares, strict=True)]
        whole[key] = torch.stack(terms).sum(0).to(first.whole[key].dtype)
    return whole


def fold(trained: Trained, adapter: Path, dtype: str | None, staging: Path) -> str | None:
    """Write the whole model beside the adapter's companions, load it again, and return how it differs, if it does."""
    if dtype not in (None, "float32") and trained.needs_fp32:
        raise UserError(f"In {dtype}, a regression's answers would be rounded to a few digits. Leave out --dtype.")
    precision, trust = getattr(torch, dtype or "float32"), trained.base.trust_remote_code
    task = Causal() if trained.task.needs_reference else trained.task.saved_in(staging)
    expected = _write_fold(trained, task, adapter, precision, staging)
    clear_device_cache(garbage_collection=True)  # So that two models are never held at once.
    model, _ = BaseModel(str(staging), trust_remote_code=trust).load(task, dtype=precision)
    return expected.mismatch(staging, model, task, "no", trust)


def _write_fold(trained: Trained, task: Task, adapter: Path, dtype: torch.dtype, staging: Path) -> check.Expected:
    base, tokenizer = trained.base, trained.tokenizer
    model = trained.load_base("cpu", dtype, whole=True)
    if getattr(model, "hf_quantizer", None):  # The adapter was trained on the rounded weights, so it is added to those.
        model = adapted.dequantized(model, dtype, base.name)
    loaded = adapted.load_adapter(model, adapter)
    examples = check.kept_examples(staging, task, tokenizer, CHECKED_TOKENS)
    losses = check.row_losses(loaded, task, tokenizer, examples)
    model = adapted.fold(model, loaded)
    for name in (adapters.CONFIG, adapters.WEIGHTS):
        (staging / name).unlink(missing_ok=True)
    if (staging / "generation_config.json").is_file():
        model.generation_config = GenerationConfig.from_pretrained(staging)
    stopping.settle_generation(model, trained.task.stop_ids(tokenizer, bool(trained.record.chat)))
    with checkpoints.writing(staging):
        model.save_pretrained(staging)
        if not (staging / "tokenizer_config.json").is_file():
            tokenizer.save_pretrained(staging)
    if vision.sees_images(base.config):
        vision.copy_processor(base.name, base.revision, staging)
    return check.Expected(tokenizer, examples, losses, dtype == torch.float32)


def _same_base(one: dict[str, Any], other: dict[str, Any]) -> bool:
    names = [config.get("base_model_name_or_path") or "" for config in (one, other)]
    if names[0] == names[1]:
        return one.get("revision") == other.get("revision")
    return all(name and Path(name).is_dir() for name in names) and len({folder_digest(Path(n)) for n in names}) == 1
