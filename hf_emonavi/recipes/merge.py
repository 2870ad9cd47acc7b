"""`emonavi merge`: combine runs that knew nothing of each other."""

import argparse
import logging
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from hf_emonavi.errors import UserError
from hf_emonavi.models import adapters, whole_models
from hf_emonavi.models.base import folder_digest, locate
from hf_emonavi.recipes.trained import load_model
from hf_emonavi.runs import card
from hf_emonavi.runs.folder import RunFolder
from hf_emonavi.runs.records import LABELS, record_of

logger = logging.getLogger(__name__)

COMPANIONS = ("tokenizer*", "special_tokens_map.json", "vocab.*", "merges.txt", "chat_template.jinja", LABELS)


def merge(args: argparse.Namespace) -> None:
    records = [record_of(run, standalone=True) for run in args.runs]
    of_adapters = adapters.is_adapter(args.runs[0])
    shared = {key: _agreed(args.runs, records, key) for key in ("labels", "base" if of_adapters else "origin")}
    terms = ", ".join(
        f"{weight:.4g} × {card.last_part(run)}" for run, weight in zip(args.runs, args.weights, strict=True)
    )
    record: dict[str, Any] = {"chat": None, "origin": None, "base": None} | next(filter(None, records), {}) | shared
    record = {key: record[key] for key in ("chat", "origin", "base", "labels")}
    record |= {"identity": {"the recipe": "merge"}, "stages": []}
    history = [*dict.fromkeys(line for one in records for line in one.get("history", []))]

    folder = RunFolder(args.output_dir)
    folder.lock()
    try:
        folder.claim(args.overwrite_output_dir)
        if of_adapters:
            base, remark = _merge_adapters(args, records, folder.staging)
        else:
            base, remark = None, _merge_models(args, folder.staging)
        for pattern in COMPANIONS:
            source = next((run for run in args.runs if any(run.glob("tokenizer*"))), args.runs[0])
            for path in source.glob(pattern):
                shutil.copyfile(path, folder.staging / path.name)
        summary = f"The weighted sum of {terms}{remark}."
        record["history"] = [*history, f"Merge {card.last_part(args.output_dir)}: {summary[0].lower()}{summary[1:]}"]
        text = card.render(
            args.output_dir,
            card.as_text(summary + (f" The base model is {card.shown_name(base)}." if base else "")),
            [],
            record,
            adapter=of_adapters and not args.fold,
            tags=["emonavi", "merge"],
            base_model=base if card.is_hub_name(base) else None,
        )
        (folder.staging / "README.md").write_text(text, encoding="utf-8")
        folder.begin(record, overwrite=True)
        folder.publish(record, {"merged": len(args.runs)})
    except SafetensorError as error:
        raise UserError(f"Could not write {args.output_dir}: {error}") from None
    finally:
        shutil.rmtree(folder.staging, ignore_errors=True)
        folder.unlock()
    logger.info("%s Saved in %s.", summary, args.output_dir)


def _agreed(runs: Sequence[Path], records: Sequence[dict[str, Any]], key: str) -> Any:
    """The value that all runs which know one have."""
    known = [(run, record[key]) for run, record in zip(runs, records, strict=True) if record.get(key) is not None]
    for run, value in known:
        if value != known[0][1]:
            what = "labels" if key == "labels" else f"base models: {known[0][1]} and {value}"
            raise UserError(f"{known[0][0]} and {run} have unlike {what}.")
    return known[0][1] if known else None


def _require_sum_of_one(weights: Sequence[float], why: str) -> list[float]:
    """Weights typed as 0.333 are accepted, and scaled to sum to 1 exactly."""
    if abs(sum(weights) - 1) > 2e-3:
        raise UserError(f"--weights must sum to 1 {why}, and these sum to {sum(weights):g}.")
    return [weight / sum(weights) for weight in weights]


def _merge_models(args: argparse.Namespace, destination: Path) -> str:
    if args.rank or args.fold or args.model_name_or_path:
        raise UserError("--rank, --fold and --model_name_or_path are for adapters, and these are whole models.")
    whole_models.add(args.runs, _require_sum_of_one(args.weights, "for whole models"), destination)
    return ""


def _merge_adapters(args: argparse.Namespace, records: list[dict[str, Any]], destination: Path) -> tuple[str, str]:
    """Returns the base model's name, and what else the summary has to say."""
    parts = [adapters.read(run) for run in args.runs]
    first = parts[0]
    for run, part, record in zip(args.runs, parts, records, strict=True):
        if not (record.get("base") and records[0].get("base")) and not _same_base(first.config, part.config):
            both = " and ".join(repr(one.config.get("base_model_name_or_path")) for one in (first, part))
            raise UserError(f"{args.runs[0]} and {run} have unlike base models: {both}.")
        shapes = [{(key, tensor.shape) for key, tensor in _replacements(one).items()} for one in (first, part)]
        if odd := sorted(shapes[0] ^ shapes[1]):
            raise UserError(f"{args.runs[0]} and {run} do not replace {odd[0][0]} alike (modules_to_save).")
    whole = {}
    for key in _replacements(first):
        shares = _require_sum_of_one(args.weights, "for adapters that replace whole tensors (modules_to_save)")
        terms = [share * part.whole[key].float() for part, share in zip(parts, shares, strict=True)]
        whole[key] = torch.stack(terms).sum(0).to(first.whole[key].dtype)

    layers, remark = adapters.add(parts, args.weights), ""
    if args.rank:
        layers, error = adapters.cut(layers, args.rank)
        remark = f", cut to rank {args.rank} with a relative error of {error:.3g}"
    names = [part.config.get("base_model_name_or_path") or "" for part in parts]
    base = locate(args.model_name_or_path or next((name for name in names if name and Path(name).is_dir()), names[0]))
    adapters.write(adapters.Adapter(first.config | {"base_model_name_or_path": base}, layers, whole), destination)
    if args.fold:
        labels: list[str] = next((record["labels"] for record in records if record.get("labels")), [])
        model = load_model(destination, labels, torch.float32).merge_and_unload()
        for name in (adapters.CONFIG, adapters.WEIGHTS):
            (destination / name).unlink()
        model.save_pretrained(destination)
        remark += ", folded into its base"
    return base, remark


def _replacements(adapter: adapters.Adapter) -> dict[str, torch.Tensor]:
    """Beside an adapted embedding, PEFT saves a copy of the base's, which replaces nothing."""
    return {key: tensor for key, tensor in adapter.whole.items() if ".base_layer." not in key}


def _same_base(one: dict[str, Any], other: dict[str, Any]) -> bool:
    names = [config.get("base_model_name_or_path") or "" for config in (one, other)]
    if names[0] == names[1]:
        return one.get("revision") == other.get("revision")
    return all(name and Path(name).is_dir() for name in names) and len({folder_digest(Path(n)) for n in names}) == 1
