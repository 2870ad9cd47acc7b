"""Find the data behind what the user named: files, patterns, folders and datasets."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hf_emonavi.data.files import DOCUMENTS, check_file, kind_of
from hf_emonavi.data.layouts import listed
from hf_emonavi.data.options import DataOptions
from hf_emonavi.data.records import Note
from hf_emonavi.errors import UserError

# The words by which `datasets` takes a file or a folder for a split.
SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "dev", "val"),
    "test": ("test", "testing", "eval", "evaluation"),
}


@dataclass(frozen=True)
class File:
    path: Path
    whole: bool = False  # It is one document.

    @property
    def name(self) -> str:
        return _shown(self.path)


@dataclass(frozen=True)
class Split:
    name: str
    dataset: Any


Part = File | Split
Splits = dict[str, list[Part]]


def find_parts(options: DataOptions, note: Note) -> tuple[list[Part], list[Part]]:
    """What to train on, and what the user has given to hold out."""
    config, wanted = options.dataset_config, options.dataset_eval_split
    if options.dataset_name is not None:
        found = {options.dataset_name: dataset_splits(options.dataset_name, config)}
    else:
        found = {_shown(path): _path_splits(path, config, note) for path in _expand(options.train_file or [])}
    held_out: list[Part] = []
    for path in _expand(options.eval_file or []):
        held_out += _choose(_path_splits(path, None, note), (path.is_dir() and wanted) or "train", _shown(path))
    train: list[Part] = []
    for name, splits in found.items():
        used = [options.dataset_train_split]
        train += _choose(splits, used[0], name)
        if not options.eval_file and (wanted or "validation" in splits.keys() - used):
            used.append(wanted or "validation")
            held_out += _choose(splits, used[1], name)
        for split in sorted(splits.keys() - used):
            files = [part.path.name for part in splits[split] if isinstance(part, File)]
            note(f"{name}: not using the split {split!r}{f' ({listed(files)})' if files else ''}.")
    if config and not any(isinstance(part, Split) for part in train):
        raise UserError(f"--dataset_config {config} is for a dataset, and --train_file names none.")
    if wanted and options.eval_file and not any(map(os.path.isdir, options.eval_file)):
        raise UserError("Name the held-out rows with either --eval_file or --dataset_eval_split.")
    return train, held_out


def _shown(path: Path) -> str:
    """Data that was given in memory is read from a file in the cache, of which the user knows nothing."""
    cached = re.search(r"/emonavi/((data|held-out)(\.jsonl)?)-[0-9a-f]{16}/\1$", path.as_posix())
    return str(path) if not cached else "the data" if cached[2] == "data" else "the held-out data"


def _choose(splits: Splits, split: str, name: str) -> list[Part]:
    if split not in splits:
        flags = "--dataset_train_split and --dataset_eval_split"
        hint = " To read a folder's files whatever their names, give a pattern such as FOLDER/*." * os.path.isdir(name)
        raise UserError(f"{name} has no split {split!r}. It has {', '.join(splits)}. Choose with {flags}.{hint}")
    return splits[split]


def _expand(names: Sequence[str]) -> Iterator[Path]:
    """The files and folders that these names and patterns mean, each once."""
    seen: set[Path] = set()
    for name in map(os.path.expanduser, names):
        if os.path.exists(name) or not re.search(r"[*?[]", name):
            found = [name]
        elif not (found := sorted(glob.glob(name, recursive=True))):
            raise UserError(f"{name}: no file matches this pattern.")
        for path in map(Path, filter(os.path.isfile, found) if "**" in name else found):
            if path.resolve() not in seen:
                seen.add(path.resolve())
                yield path


def dataset_splits(name: str, config: str | None) -> Splits:
    from hf_emonavi.data.arrow import load_splits  # Slow to import.

    splits, name = load_splits(name, config), _shown(Path(name)) if os.path.isdir(name) else name
    return {key: [Split(name if len(splits) == 1 else f"{name} ({key})", split)] for key, split in splits.items()}


def _path_splits(path: Path, config: str | None, note: Note) -> Splits:
    """A file, or all documents of a folder, is the split "train". A folder of tables may have other splits too."""
    if not path.is_dir():
        check_file(path)
        return {"train": [File(path)]}
    if config or _is_dataset(path):
        return dataset_splits(str(path), config)
    names = sorted(glob.glob("**", root_dir=path, recursive=True))  # This leaves out hidden files.
    kinds = {name: kind_of(Path(name)) for name in names if (path / name).is_file() and "~$" not in name}
    documents = [name for name, kind in kinds.items() if kind in DOCUMENTS]
    tables = [name for name, kind in kinds.items() if kind and kind not in DOCUMENTS]
    if not tables and "train.txt" in documents:
        tables = [name for name in documents if kinds[name] == ".txt"]
    if not tables and not documents:
        if any(name.endswith(".arrow") for name in kinds):
            return dataset_splits(str(path), config)
        raise UserError(f"{path}: this folder has no data file that can be read. It has {listed(list(kinds))}.")
    splits = _by_split(path, tables) if tables else {"train": documents}
    if unread := sorted(kinds.keys() - {name for files in splits.values() for name in files}):
        note(f"{path}: not reading {listed(unread)}. To train on other files, name them.")
    return {split: [File(path / name, whole=not tables) for name in files] for split, files in splits.items()}


def _is_dataset(folder: Path) -> bool:
    """Whether `save_to_disk` wrote the folder, or its card says which files make each split."""
    card = folder / "README.md"
    if card.is_file() and re.match(rb"---\s.*?^configs:", card.read_bytes(), re.DOTALL | re.MULTILINE):
        return True
    return any((folder / marker).is_file() for marker in ("state.json", "dataset_dict.json"))


def _by_split(folder: Path, names: list[str]) -> dict[str, list[str]]:
    splits: dict[str, list[str]] = {}
    for name in names:
        words = re.split(r"[-._ 0-9/\\]", name.lower())
        shard = re.search(r"(\w+)-\d{5}-of-\d{5}", name)
        named = [split for word in words for split, known in SPLIT_WORDS.items() if word in known]
        if named or shard:
            splits.setdefault(shard[1] if shard else named[0], []).append(name)
    # A word in a name may be its topic, as in train_tickets.csv.
    plainly = any(re.search(r"(^|[/\\])train(ing)?([-_]?\d.*|\..*|[/\\].*)$", name) for name in splits.get("train", []))
    if "train" in splits and not plainly and sum(map(len, splits.values())) < len(names):
        raise UserError(
            f"{folder}: of {listed(names)}, only some are named like splits. To train on all, give a pattern such as "
            "FOLDER/*; or else name the files."
        )
    return splits or {"train": names}
