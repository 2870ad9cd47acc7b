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
MOMENTS = "moments.pt"
LABELS = "labels.json"
CARD = "README.md"
REPORT = "report.html"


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
    notes_unset: bool = False  # Before format 3, those in `_FILLED_IN` stood for a flag that was left out too.

    def changes(self, now: "Identity") -> list[str]:
        """One phrase for each entry that differs. A flag that is newer than this record was off."""
        if self.recipe != now.recipe:
            return differences({"the recipe": self.recipe}, {"the recipe": now.recipe})
        newer = {flag: None for flag, value in now.flags.items() if value}
        unset = {
            flag: None
            for flag, value in _FILLED_IN.items()
            if not self.notes_unset and self.flags.get(flag) == value and now.flags.get(flag) is None
        }
        before, after = ({phrase: getattr(one, name) for phrase, name in _PHRASES.items()} for one in (self, now))
        return differences(before | newer | self.flags | unset, after | now.flags)


_FILLED_IN = {"--adam_beta1": 0.9, "--adam_beta2": 0.999, "--max_grad_norm": 1.0}
_PHRASES = {entry.metadata["phrase"]: entry.name for entry in dataclasses.fields(Identity) if entry.metadata}


@dataclass(frozen=True)
class Record:
    """Stored with a run, a merge and each checkpoint. It is never uploaded. The default is a stranger's folder."""

    identity: Identity = field(default_factory=Identity)
    task: str | None = None
    labels: list[str] = field(default_factory=list)
    chat: bool | None = None
    system: str | None = None  # The system prompt, if all rows had the same.
    base: str | None = None  # The model that this run trained, or that its adapter needs.
    base_name: str | None = None  # Where that was.
    origin: str | None = None  # The model at the start of all stages and merges.
    stages: list[str] = field(default_factory=list)
    history: list[str] = field(default_factory=list)
    engine: str | None = None
    batch: dict[str, int] = field(default_factory=dict)
    teaches_eos: bool = False  # Whether the base's EOS follows the end of turn in training.
    replays_seen: bool = False  # Whether replay takes a prompt that its own stage both trained on and held out.
    result_is_best: bool = False  # The folder's result was chosen by its held-out loss.
    finished: dict[str, Any] | None = None  # The goal that was reached.
    # The digest of each file of the result, as it was written. Format 1 had none.
    files: dict[str, str | None] = field(default_factory=dict)
    outgoing: dict[str, str | None] = field(default_factory=dict)  # Those of a result that is being replaced.

    def stored(self) -> dict[str, Any]:
        return {"run": dataclasses.asdict(self)}

    @classmethod
    def read(cls, stored: dict[str, Any]) -> "Record":
        values = stored["run"] if "run" in stored else _from_format_1(stored)
        return cls(**values | {"identity": Identity(**values["identity"])})


def _from_format_1(stored: dict[str, Any]) -> dict[str, Any]:
    kept = ("chat", "base", "origin", "labels", "stages", "history", "engine", "batch", "finished")
    identity = stored["identity"]
    if str(stored.get("engine")).startswith("FSDP on"):
        stored = stored | {"engine": "FSDP"}
    return {key: stored[key] for key in kept if stored.get(key) is not None} | {
        "identity": {name: identity.get(phrase) for phrase, name in _PHRASES.items()}
        | {"flags": {key: value for key, value in identity.items() if key not in _PHRASES}},
        "task": "classification" if stored.get("labels") else "causal",
        "result_is_best": bool((stored.get("finished") or {}).get("keep_best")),
        "files": {} if "step" in stored else dict.fromkeys(stored.get("files", [])),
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
    record = Record.read(marker) if (marker := read_record(folder / MARKER)) else Record()
    if standalone and record.identity.frozen_adapter:
        raise UserError(f"{folder} lacks the adapters of the earlier stages. Name a finished stage's folder.")
    return record


def last_stage(folder: Path) -> Path:
    """The folder itself, or for a layered run that of its last finished stage."""
    if (folder / RECORD).exists():
        return folder
    records = {path.parent: record_of(path.parent) for path in folder.glob(f"*/{RECORD}")}
    stages = {path: record.stages for path, record in records.items() if record.finished and record.stages}
    return max(stages, key=lambda path: len(stages[path]), default=folder)


def differences(saved: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """One phrase for each entry that both have and that differs."""

    def shown(value: Any) -> str:
        return "not set" if value is None else str(value)

    keys = [key for key in saved if key in now and saved[key] != now[key]]
    return [f"{key} was {shown(saved[key])} and is now {shown(now[key])}" for key in keys]
