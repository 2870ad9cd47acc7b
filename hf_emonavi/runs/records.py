"""What a result's folder says of its own origin."""

from pathlib import Path
from typing import Any

from hf_emonavi.errors import UserError
from hf_emonavi.runs.checkpoints import MARKER
from hf_emonavi.runs.storage import read_record

RECORD = "emonavi_run.json"
RESULTS = "all_results.json"
MOMENTS = "moments.pt"
LABELS = "labels.json"


def record_of(folder: Path | None, standalone: bool = False) -> dict[str, Any]:
    """The record of a run, a merge or a checkpoint; empty for a folder that this package did not write.

    `standalone` refuses a checkpoint that holds only the newest of several layered adapters.
    """
    if folder is None or not folder.is_dir():
        return {}
    record = read_record(folder / RECORD) or read_record(folder / MARKER) or {}
    if standalone and "step" in record and record["identity"].get("the frozen adapter"):
        raise UserError(f"{folder} lacks the adapters of the earlier stages. Name a finished stage's folder.")
    return record


def last_stage(folder: Path) -> Path:
    """The folder itself, or for a layered run that of its last finished stage."""
    records = (
        {}
        if (folder / RECORD).exists()
        else {path.parent: record_of(path.parent) for path in folder.glob(f"*/{RECORD}")}
    )
    stages = {path: record["stages"] for path, record in records.items() if record.get("finished") and record["stages"]}
    return max(stages, key=lambda path: len(stages[path]), default=folder)


def differences(saved: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """One phrase for each entry that differs."""

    def shown(value: Any) -> str:
        return "not set" if value is None else str(value)

    keys = [key for key in saved if key in now and saved[key] != now[key]]
    return [f"{key} was {shown(saved[key])} and is now {shown(now[key])}" for key in keys]


