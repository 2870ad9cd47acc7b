"""What a result's folder says of its own origin."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hf_emonavi.errors import UserError
from hf_emonavi.runs.storage import read_record

RECORD = "emonavi_run.json"
MARKER = "emonavi_checkpoint.json"
RESULTS = "all_results.json"
EVALUATION = "evaluation.json"
EXAMPLES = "emonavi_examples.json"
LABELS = "labels.json"
UNITS = "units.json"  # Beside a regression's weights, if those do not give the data's units by themselves.
CARD = "README.md"
REPORT = "report.html"
STATE = "trainer_state.json"
VALIDATION, BEST = "validation.json", "best"  # In a checkpoint.
BEFORE, MOMENTS = ".before.json", "moments.pt"  # Only releases up to 0.5.0 wrote these.
PRIVATE = (RECORD, STATE, REPORT, EVALUATION, EXAMPLES, BEFORE, MOMENTS)  # With local paths, or rows of the data.


@dataclass(frozen=True)
class Identity:
    """All that must stay the same for a run to be continued. Models and data are named by their content."""

    recipe: str | None = field(default=None, metadata={"phrase": "the recipe"})
    model: str | None = field(default=None, metadata={"phrase": "the model"})
    adapter: str | None = field(default=None, metadata={"phrase": "the adapter"})
    tokenizer: str | None = field(default=None, metadata={"phrase": "the tokenizer or its chat template"})
    train_data: str | None = field(default=None, metadata={"phrase": "the training data"})
    held_out_data: str | None = field(default=None, metadata={"phrase": "the held-out data"})
    earlier_stages: list[str] | None = field(default=None, metadata={"phrase": "the list of earlier stages"})
    frozen_adapter: str | None = field(default=None, metadata={"phrase": "the frozen adapter"})
    replay: float | None = field(default=None, metadata={"phrase": "replay"})
    flags: dict[str, Any] = field(default_factory=dict)
    unknown: list[str] = field(default_factory=list)  # The flags of which an earlier format did not say enough.

    def changes(self, now: "Identity") -> list[str]:
        """One phrase for each entry that differs. A flag that is newer than this record was off."""
        if self.recipe != now.recipe:
            return differences({"the recipe": self.recipe}, {"the recipe": now.recipe})
        newer = {flag: None for flag, value in now.flags.items() if value}
        known = {flag: value for flag, value in (newer | self.flags).items() if flag not in self.unknown}
        before, after = ({phrase: getattr(one, name) for phrase, name in _PHRASES.items()} for one in (self, now))
        return differences(before | known, after | now.flags)


_PHRASES = {entry.metadata["phrase"]: entry.name for entry in dataclasses.fields(Identity) if entry.metadata}


@dataclass(frozen=True)
class Record:
    """Stored with a run, a merge and each checkpoint. It is never uploaded. The default is a stranger's folder."""

    identity: Identity = field(default_factory=Identity)
    settings: dict[str, Any] = field(default_factory=dict)  # The flags that make the job, by their names.
    task: str | None = None
    labels: list[str] = field(default_factory=list)
    units: dict[str, float] = field(default_factory=dict)  # In which a regression trains, as its checkpoints have it.
    chat: bool | None = None
    system: str | None = None  # The system prompt, if all rows had the same.
    base: str | None = None  # The model that this run trained, or that its adapter needs.
    base_name: str | None = None  # Where that was.
    began_from: str | None = None  # Where the adapter was that it went on from, or trained over.
    origin: str | None = None  # The model at the start of all stages and merges.
    stages: list[str] = field(default_factory=list)
    history: list[str] = field(default_factory=list)
    engine: str | None = None
    batch: dict[str, int] = field(default_factory=dict)
    split: dict[str, Any] = field(default_factory=dict)
    validation_size: int | None = None
    result_is_best: bool = False  # The folder's result was chosen as the best of the run.
    finished: dict[str, Any] | None = None  # The goal that was reached.
    # The digest of each file of the result, as it was written. Format 1 had none.
    files: dict[str, str | None] = field(default_factory=dict)
    outgoing: dict[str, str | None] = field(default_factory=dict)  # Those of a result that is being replaced.

    def stored(self) -> dict[str, Any]:
        return {"run": dataclasses.asdict(self)}

    @classmethod
    def read(cls, stored: dict[str, Any]) -> "Record":
        values = stored["run"] if "run" in stored else _from_format_1(stored)
        values = values if "settings" in values else _from_format_3(values, stored.get("watched"))
        return cls(**values | {"identity": Identity(**values["identity"])})


def _from_format_1(stored: dict[str, Any]) -> dict[str, Any]:
    kept = ("chat", "base", "origin", "labels", "stages", "history", "engine", "batch", "finished")
    identity = stored["identity"]
    return {key: stored[key] for key in kept if stored.get(key) is not None} | {
        "identity": {name: identity.get(phrase) for phrase, name in _PHRASES.items()}
        | {"flags": {key: value for key, value in identity.items() if key not in _PHRASES}},
        "task": "classification" if stored.get("labels") else "causal",
        "result_is_best": bool((stored.get("finished") or {}).get("keep_best")),
        "files": {} if "step" in stored else dict.fromkeys(stored.get("files", [])),
    }


def _from_format_3(values: dict[str, Any], validation_size: int | None) -> dict[str, Any]:
    """Format 2 is the same, but wrote Trainer's default for some flags that were left out."""
    identity = dict(values["identity"])
    flags, unknown = dict(identity["flags"]), ["--bf16", "--fp16", "--neftune_noise_alpha"]
    if not identity.pop("notes_unset", False):
        defaults = {"--adam_beta1": 0.9, "--adam_beta2": 0.999, "--max_grad_norm": 1.0}
        unknown += [flag for flag, value in defaults.items() if flags.get(flag) == value]
    if flags:
        flags["--regression"] = values.get("task") == "regression"
    kept = ("max_length", "last_turn_only", "regression", "dpo_beta", "load_in_4bit")
    return {key: value for key, value in values.items() if key not in ("teaches_eos", "replays_seen")} | {
        "identity": identity | {"flags": flags, "unknown": unknown},
        "settings": {key: flags[f"--{key}"] for key in kept if flags.get(f"--{key}") is not None},
        "engine": values.get("engine") and values["engine"].partition(" on ")[0],
        "split": {"most": 256, "stratified": False},
        "validation_size": validation_size,
    }


def own_record(folder: Path) -> Record | None:
    """The record of a run's or a merge's folder, if it has a readable one."""
    stored = read_record(folder / RECORD)
    return Record.read(stored) if stored else None


def record_of(folder: Path | None, standalone: bool = False) -> Record:
    """The record of a run, a merge or a checkpoint.

    `standalone` refuses a checkpoint that holds only the newest of several layered adapters.
    """
    if folder is None or not folder.is_dir():
        return Record()
    if record := own_record(folder):
        return record
    marker = read_record((folder.parent if folder.name == BEST else folder) / MARKER)
    record = Record.read(marker) if marker else Record()
    if standalone and record.identity.frozen_adapter:
        raise UserError(
            f"{folder} lacks the adapters of the earlier stages. Name a finished stage, or run `emonavi finish`."
        )
    return record


def last_stage(folder: Path, finished: bool = True) -> Path:
    """The folder itself, or for a layered run that of its last finished stage. Or of the last that has begun."""
    if (folder / RECORD).exists():
        return folder
    records = {path.parent: record_of(path.parent) for path in folder.glob(f"*/{RECORD}")}
    stages = {
        path: record.stages for path, record in records.items() if record.stages and (record.finished or not finished)
    }
    return max(stages, key=lambda path: len(stages[path]), default=folder)


def differences(saved: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """One phrase for each entry that both have and that differs."""

    def shown(value: Any) -> str:
        return "not set" if value is None else str(value)

    keys = [key for key in saved if key in now and saved[key] != now[key]]
    return [f"{key} was {shown(saved[key])} and is now {shown(now[key])}" for key in keys]
