"""`--push_to_hub`: upload a result, with no local path and nothing of the user's data."""

import json
import logging
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from huggingface_hub import HfApi

from hf_emonavi.errors import UserError
from hf_emonavi.runs.card import HERE
from hf_emonavi.runs.records import CARD, PRIVATE, record_of

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Destination:
    api: HfApi
    repo_id: str
    revision: str | None


def connect(folder: Path, given: dict[str, Any]) -> Destination:
    """Create the repository and the branch before the work, so that a bad name or token costs nothing."""
    api, revision = HfApi(token=given.get("hub_token")), given.get("hub_revision")
    name = given.get("hub_model_id") or folder.absolute().name
    try:
        repo_id = api.create_repo(name, private=given.get("hub_private_repo"), exist_ok=True).repo_id
        if revision:
            api.create_branch(repo_id, branch=revision, exist_ok=True)
    except Exception as error:  # The Hub's client raises its HTTP library's errors, which share no base with its own.
        raise UserError(f"Cannot push to {name!r} on the Hub: {error}") from None
    return Destination(api, repo_id, revision)


def upload(folder: Path, to: Destination) -> None:
    """Send the result only: no checkpoint, and no other file of the user's. An edited card is sent as it is now."""
    names = sorted({name.replace(".new.", ".") for name in record_of(folder).files}.difference(PRIVATE))
    with tempfile.TemporaryDirectory(prefix=".upload", dir=folder) as temporary:
        for name in names:
            _stage(folder / name, Path(temporary, name), to.repo_id)
        try:
            to.api.upload_folder(repo_id=to.repo_id, folder_path=temporary, allow_patterns=names, revision=to.revision)
        except Exception as error:
            raise UserError(f"The result is in {folder}, but could not be uploaded: {error}") from None
    logger.info("Uploaded to %s.", to.repo_id)


def _stage(source: Path, copy: Path, repo_id: str) -> None:
    copy.parent.mkdir(exist_ok=True)
    if source.name.endswith("config.json"):
        settings = json.loads(source.read_bytes())
        if _is_path(settings.get("base_model_name_or_path")):
            logger.warning("The base is a local folder, so the uploaded adapter names none. Publish that too, or fold.")
        copy.write_text(json.dumps(_without_paths(settings), indent=2) + "\n", encoding="utf-8")
    elif source.name == CARD:
        copy.write_bytes(source.read_bytes().replace(HERE.encode(), f"name = {json.dumps(repo_id)}".encode()))
    elif source.is_dir():
        shutil.copytree(source, copy)
    else:
        try:
            copy.hardlink_to(source)
        except OSError:  # A file system with no links.
            shutil.copyfile(source, copy)


def _is_path(value: Any) -> bool:
    if not isinstance(value, str):
        return False
    return PurePosixPath(value).is_absolute() or PureWindowsPath(value).is_absolute() or value.startswith((".", "~"))


def _without_paths(settings: dict[str, Any]) -> dict[str, Any]:
    """Libraries note where they found a model or a file under keys such as `_name_or_path` and `vocab_file`."""

    def cleaned(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return _without_paths(value)
        return None if key.endswith(("path", "_file", "_dir")) and _is_path(value) else value

    return {key: cleaned(key, value) for key, value in settings.items()}
