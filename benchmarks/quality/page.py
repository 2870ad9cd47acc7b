"""Rewrite the generated parts of a Markdown page, and leave its prose alone."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path


def fill(page: Path, parts: Mapping[str, str]) -> None:
    """Put each part between its `<!-- name -->` and `<!-- /name -->` lines, which are added if they are missing."""
    text = page.read_text(encoding="utf-8") if page.exists() else ""
    for name, part in parts.items():
        block = f"<!-- {name} -->\n{part}\n<!-- /{name} -->"
        found = re.search(f"<!-- {name} -->.*?<!-- /{name} -->", text, re.DOTALL)
        text = text[: found.start()] + block + text[found.end() :] if found else f"{text}\n{block}\n"
    page.parent.mkdir(parents=True, exist_ok=True)
    page.write_text(text, encoding="utf-8")
