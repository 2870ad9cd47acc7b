"""A run's output folder: whose it is, where to continue, and how the result enters it. First process only."""

import contextlib
import logging
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from hf_emonavi.errors import UserError
from hf_emonavi.runs import checkpoints, ownership
from hf_emonavi.runs.checkpoints import Checkpoint
from hf_emonavi.runs.records import MARKER, PRIVATE, RECORD, RESULTS, Identity, Record, own_record, record_of
from hf_emonavi.runs.storage import flush, follow_umask, write_record

logger = logging.getLogger(__name__)

CHOICES = "Choose another --output_dir, or add --overwrite_output_dir to delete that run."
NOT_UPLOADED = "# These hold rows of your data, or local paths. Git and `hf upload` leave them out.\n" + "".join(
    f"{name}\n" for name in (*PRIVATE, "*.new.*", "checkpoint-*", "runs/", ".*.partial", ".lock")
)


@dataclass(frozen=True)
class Past:
    """What an earlier command left."""

    record: Record | None = None
    checkpoint: Checkpoint | None = None


def begun_record(recipe: str, values: dict[str, Any], default_output_dir: str) -> Record:
    """That of the run which these flags continue; the default one if they start afresh."""
    folder = Path(values.get("output_dir", default_output_dir)).expanduser()
    afresh = values.get("overwrite_output_dir")
    own = None if afresh else own_record(folder)
    record = own if own and own.files else None
    if named := values.get("resume_from_checkpoint"):
        record = record_of(Path(named).expanduser())
    elif not afresh and (latest := checkpoints.latest(folder)):
        record = latest.record
    if record is None or record.identity.recipe != recipe:
        return Record()
    return replace(record, result_is_best=bool(own and own.result_is_best))


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.staging = path / ".result.partial"
        self.work = path / ".weights.partial"  # The best weights so far, until a checkpoint or the result has them.
        self._lock = FileLock(path / ".lock")
        self._created = False

    def lock(self) -> None:
        """Hold the folder until `unlock`, or until this process dies."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"--output_dir {self.path} is a file.")
        self._created = not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire(timeout=0)
        except Timeout:
            raise UserError(f"Another run is using {self.path}. Stop it, or choose another --output_dir.") from None
        self._clear()

    def _clear(self) -> None:
        for scratch in (self.staging, self.work):
            shutil.rmtree(scratch, ignore_errors=True)

    def unlock(self) -> None:
        if not self._lock.is_locked:
            return
        self._clear()
        # While it is held: filelock tries again if the file that it has locked is gone. On Windows it deletes it.
        with contextlib.suppress(OSError):
            Path(self._lock.lock_file).unlink()
        self._lock.release()
        if self._created:
            with contextlib.suppress(OSError):
                self.path.rmdir()  # It is empty only if the command was refused.

    def survey(self, identity: Identity, named: Path | None, overwrite: bool) -> Past:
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

    def require_room(self, continuing: bool) -> None:
        """Refuse now if a file that must not be replaced would spoil the result. A run keeps edits to its settings."""
        record = own_record(self.path)
        ours = ownership.untouched(self.path, record)
        for path in ownership.matching(self.path, ownership.WEIGHTS if continuing else ownership.MODEL_FILES):
            if path.name not in ours:
                why = (
                    "was changed after a run wrote it" if record and path.name in record.files else "is not from a run"
                )
                raise UserError(
                    f"{path} {why}, so it is not replaced, and it would be read as a part of the result. "
                    "Move it away, or choose another --output_dir."
                )

    def begin(self, record: Record, overwrite: bool) -> None:
        """Mark the folder as holding an unfinished run."""
        earlier = own_record(self.path) or Record()
        if (ignored := self.path / ".gitignore").exists() and RECORD.encode() not in ignored.read_bytes():
            logger.warning("%s is yours. Before you upload this folder by hand, add to it:\n%s", ignored, NOT_UPLOADED)
        if overwrite:
            for checkpoint in checkpoints.find_all(self.path):
                if checkpoint.is_ours():
                    checkpoints.remove(checkpoint.path)
                elif not checkpoint.faults:  # With the user's files in it. It must not be taken for the new run's.
                    (checkpoint.path / MARKER).unlink()
            for name in ownership.untouched(self.path, earlier):
                (self.path / name).unlink()
            earlier = Record()
        ours = ownership.untouched(self.path, earlier) if None in earlier.files.values() else {}
        files = {name: ours.get(name, digest or "changed") for name, digest in earlier.files.items()}
        self._write(replace(record, finished=None, files=files, outgoing=earlier.outgoing))

    def publish(self, record: Record, goal: dict[str, Any]) -> None:
        """Move the staged result into place, and only then mark the run as finished."""
        earlier = own_record(self.path) or Record()
        ours = ownership.untouched(self.path, earlier)
        files, moves = {}, {}
        follow_umask(self.staging)
        for name, digest in ownership.digests(self.staging).items():
            flush(self.staging / name)
            place = name
            while (self.path / place).exists() and place not in ours and earlier.files.get(place) != digest:
                place = ownership.beside(place)
            files[place] = digest
            if place in ours or not (self.path / place).exists():  # Or else the user has edited this very content.
                moves[name] = place
            if place != name:
                logger.warning("%s is yours, so the new one is %s.", self.path / name, place)
        self._write(replace(record, finished=None, files=files, outgoing=ours))
        for name in ours.keys() - files.keys():
            (self.path / name).unlink()
        for name in sorted(moves, key=lambda name: name == RESULTS):
            (self.path / moves[name]).parent.mkdir(exist_ok=True)
            (self.staging / name).replace(self.path / moves[name])
        shutil.rmtree(self.staging)
        self._write(replace(record, finished=goal, files=files))

    def claim(self, overwrite: bool) -> None:
        """Make an empty staging folder for a result that continues nothing."""
        if not overwrite:
            self._require_no_run()
        self.require_room(continuing=False)
        self.staging.mkdir()

    def _write(self, record: Record) -> None:
        if not (ignored := self.path / ".gitignore").exists():
            ignored.write_text(NOT_UPLOADED, encoding="utf-8")
        write_record(self.path / RECORD, record.stored())

    def _require_no_run(self) -> None:
        if (self.path / RECORD).exists():
            raise UserError(f"{self.path} already holds a run. {CHOICES}")
        if files := self._run_files():
            raise UserError(
                f"{self.path} already holds {files[0].name}, which no run wrote. Choose another --output_dir."
            )

    def _run_files(self) -> list[Path]:
        return ownership.matching(self.path, ownership.RUN_FILES)

    def _own_past(self, identity: Identity) -> Past:
        record = own_record(self.path)
        found = checkpoints.find_all(self.path)
        latest = next((checkpoint for checkpoint in found if not checkpoint.faults), None)
        owner = record or (latest and latest.record)
        if not owner:
            self._require_no_run()
            return Past()
        if record and not record.finished and self._run_files() == [self.path / RECORD]:
            return Past()  # That run saved nothing, so a corrected command may take its place.
        if changes := owner.identity.changes(identity):
            raise UserError(f"{self.path} holds another run: {'; '.join(changes)}. {CHOICES}")
        for broken in found[: found.index(latest)] if latest else found:
            logger.warning("Skipping %s, which is not whole: %s.", broken.path, ", ".join(broken.faults))
        return Past(record, latest)

    def _named(self, path: Path, identity: Identity, overwrite: bool) -> Checkpoint:
        if not path.is_dir():
            raise UserError(f"--resume_from_checkpoint {path}: no such folder.")
        if overwrite and self.path.resolve() in path.resolve().parents:
            raise UserError(f"--overwrite_output_dir would delete {path}. Choose another --output_dir.")
        checkpoint = checkpoints.inspect(path)
        if checkpoint.faults:
            raise UserError(f"{path} is not a whole checkpoint: {', '.join(checkpoint.faults)}.")
        if changes := checkpoint.record.identity.changes(identity):
            raise UserError(f"{path} belongs to another run: {'; '.join(changes)}.")
        return checkpoint
