"""A run's output folder: whose it is, where to continue, and how the result enters it. First process only."""

import logging
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from hf_emonavi.errors import UserError
from hf_emonavi.runs import checkpoints
from hf_emonavi.runs.checkpoints import Checkpoint
from hf_emonavi.runs.records import differences
from hf_emonavi.runs.records import LABELS, RECORD, RESULTS
from hf_emonavi.runs.storage import flush, read_record, write_record

logger = logging.getLogger(__name__)

# The names that a run writes, ours or a stock Trainer's. Any other file in the folder is left alone.
RUN_FILES = (
    "checkpoint-[0-9]*",
    "adapter_config.json",
    "adapter_model.*",
    "config.json",
    "generation_config.json",
    "model.safetensors*",
    "model-[0-9]*.safetensors",
    "pytorch_model*.bin*",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "trainer_state.json",
    "moments.pt",
    "report.html",
    LABELS,
    RESULTS,
    "README.md",
    RECORD,
)
CHOICES = "Choose another --output_dir, or add --overwrite_output_dir to delete that run."


@dataclass(frozen=True)
class Past:
    """What an earlier command left."""

    record: dict[str, Any] | None = None
    checkpoint: Checkpoint | None = None


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.staging = path / ".result.partial"
        self._lock = FileLock(path / ".lock")

    def lock(self) -> None:
        """Hold the folder until `unlock`, or until this process dies."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"--output_dir {self.path} is a file.")
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire(timeout=0)
        except Timeout:
            raise UserError(f"Another run is using {self.path}. Stop it, or choose another --output_dir.") from None
        shutil.rmtree(self.staging, ignore_errors=True)

    def unlock(self) -> None:
        self._lock.release()

    def survey(self, identity: dict[str, Any], named: Path | None, overwrite: bool) -> Past:
        """Find where to continue, changing nothing. Refuses whatever would destroy or mix with another run."""
        past = Past() if overwrite else self._own_past(identity)
        if named is not None:
            chosen = self._named(named, identity, overwrite)
            if past.checkpoint and past.checkpoint.path.resolve() != named.resolve():
                raise UserError(
                    f"{self.path} already holds {past.checkpoint.path.name}. Leave out --resume_from_checkpoint to "
                    f"continue from there, or choose another --output_dir to branch off from {named}."
                )
            past = Past(past.record, chosen)
        return past

    def begin(self, record: dict[str, Any], overwrite: bool) -> None:
        """Mark the folder as holding an unfinished run."""
        if overwrite:
            for checkpoint_dir in self.path.glob(RUN_FILES[0]):
                (checkpoint_dir / checkpoints.MARKER).unlink(missing_ok=True)
            for path in self._run_files():
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink()
        write_record(self.path / RECORD, {**record, "finished": None})

    def publish(self, record: dict[str, Any], goal: dict[str, Any]) -> None:
        """Move the staged result into place, and only then mark the run as finished."""
        names = sorted((path.name for path in self.staging.iterdir()), key=lambda name: name == RESULTS)
        for path in self.staging.rglob("*"):
            flush(path)
        for name in names:
            if (self.path / name).is_dir():
                shutil.rmtree(self.path / name)
            (self.staging / name).replace(self.path / name)
        self.staging.rmdir()
        write_record(self.path / RECORD, {**record, "finished": goal, "files": names})

    def claim(self, overwrite: bool) -> None:
        """Make an empty staging folder for a result that continues nothing."""
        if not overwrite:
            self._require_no_run()
        self.staging.mkdir()

    def _require_no_run(self) -> None:
        if files := self._run_files():
            raise UserError(f"{self.path} already holds {files[0].name}, which would be replaced. {CHOICES}")

    def _run_files(self) -> list[Path]:
        return list(dict.fromkeys(path for pattern in RUN_FILES for path in sorted(self.path.glob(pattern))))

    def _own_past(self, identity: dict[str, Any]) -> Past:
        record = read_record(self.path / RECORD)
        found = checkpoints.find_all(self.path)
        latest = next((checkpoint for checkpoint in found if not checkpoint.faults), None)
        owner = record or (latest and latest.marker)
        if not owner:
            self._require_no_run()
            return Past()
        if record and not record["finished"] and self._run_files() == [self.path / RECORD]:
            return Past()  # That run saved nothing, so a corrected command may take its place.
        if changes := differences(owner["identity"], identity):
            raise UserError(f"{self.path} holds another run: {'; '.join(changes)}. {CHOICES}")
        for broken in found[: found.index(latest)] if latest else found:
            logger.warning("Skipping %s, which is not whole: %s.", broken.path, ", ".join(broken.faults))
        return Past(record, latest)

    def _named(self, path: Path, identity: dict[str, Any], overwrite: bool) -> Checkpoint:
        if not path.is_dir():
            raise UserError(f"--resume_from_checkpoint {path}: no such folder.")
        if overwrite and self.path.resolve() in path.resolve().parents:
            raise UserError(f"--overwrite_output_dir would delete {path}. Choose another --output_dir.")
        checkpoint = checkpoints.inspect(path)
        if checkpoint.faults:
            raise UserError(f"{path} is not a whole checkpoint: {', '.join(checkpoint.faults)}.")
        if changes := differences(checkpoint.marker["identity"], identity):
            raise UserError(f"{path} belongs to another run: {'; '.join(changes)}.")
        return checkpoint
