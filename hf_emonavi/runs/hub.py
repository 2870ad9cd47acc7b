"""Upload a finished run for `--push_to_hub`."""

import logging
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi

from hf_emonavi.runs.records import MOMENTS, record_of

logger = logging.getLogger(__name__)


def upload(folder: Path, given: dict[str, Any]) -> None:
    """Send the result only: no checkpoint, no file of the user's, and no trainer state, which holds local paths."""
    files = [name for name in record_of(folder)["files"] if name not in ("trainer_state.json", MOMENTS)]
    api = HfApi(token=given.get("hub_token"))
    name = given.get("hub_model_id") or folder.absolute().name
    repo = api.create_repo(name, private=given.get("hub_private_repo"), exist_ok=True)
    patterns = [f"{name}/*" if (folder / name).is_dir() else name for name in files]
    api.upload_folder(
        repo_id=repo.repo_id, folder_path=folder, allow_patterns=patterns, revision=given.get("hub_revision")
    )
    logger.info("Uploaded to %s.", repo.repo_id)
