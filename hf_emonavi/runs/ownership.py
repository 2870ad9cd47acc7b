"""Which files in a run's folder may be replaced or deleted: those that a run wrote, and nobody has changed."""

from pathlib import Path

from hf_emonavi.data.digests import digest_files
from hf_emonavi.runs.records import CARD, EVALUATION, LABELS, MOMENTS, RECORD, REPORT, RESULTS, UNITS, Record

WEIGHTS = ("adapter_model.*", "model.safetensors*", "model-[0-9]*.safetensors", "pytorch_model*.bin*")
# A stranger's file of one of these names would be read as a part of the result.
MODEL_FILES = (
    *WEIGHTS,
    *("adapter_config.json", "config.json", "generation_config.json", LABELS, UNITS, MOMENTS, EVALUATION),
    *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "trainer_state.json", RESULTS),
)
# What `from_pretrained` reads, as against the rest of a checkpoint.
TOKENIZER = (
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "chat_template.jinja",
)
LOADED = (
    *(*WEIGHTS[:3], "adapter_config.json", "config.json", "generation_config.json"),
    *(*TOKENIZER, "*.model", "additional_chat_templates/*", "*.py"),
)
RUN_FILES = ("checkpoint-[0-9]*", *MODEL_FILES, REPORT, CARD, RECORD)


def matching(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return list(dict.fromkeys(path for pattern in patterns for path in sorted(folder.glob(pattern))))


def digests(folder: Path) -> dict[str, str | None]:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): digest_files([path]) for path in files}


def untouched(folder: Path, record: Record | None) -> dict[str, str | None]:
    """The record's files that are still as they were written, with their digests."""
    found: dict[str, str | None] = {}
    for name, digest in [*record.files.items(), *record.outgoing.items()] if record else []:
        path = folder / name
        if name in found or not path.is_file() or not path.resolve().is_relative_to(folder.resolve()):
            continue
        now = digest_files([path])
        # With no digest, only its time tells. A copy can change that, so it is asked only where a mistake is harmless.
        edited = name == CARD and path.stat().st_mtime > (folder / RECORD).stat().st_mtime
        if now == digest or (digest is None and not edited):
            found[name] = now
    return found


def beside(name: str) -> str:
    """The name for our file where the user's has its place: README.new.md."""
    path = Path(name)
    return path.with_name(f"{path.stem}.new{path.suffix}").as_posix()
