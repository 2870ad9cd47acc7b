"""A row: what is to be learnt from one record, whatever its layout was."""

from typing import Any, TypedDict

from hf_emonavi.data.messages import Message

Values = dict[str, tuple[Any, str]]
"""Each part of a row, and where it stands."""


class _Parts(TypedDict):
    messages: list[Message]
    text: str
    label: str


class Row(_Parts, total=False):
    """Either `messages` or `text` is filled, and `label` only with `text`. None is, if there is nothing to learn."""

    tools: list[dict[str, Any]]
    chat_template_kwargs: dict[str, Any]
    rejected: list[Message]  # The chat of `messages`, ending with a worse reply.
    pair: str  # A second text.
    labels: list[str]  # Any number of them, in place of `label`.
    classes: list[str]  # Those marked 0, in a file's first rows, so that a class that no text has is known.
    words: list[str]  # In place of `text`, with a tag for each.
    tags: list[str]
    skipped: str  # Why an empty row was left out, if not for an empty cell.


def kind_of_row(row: Row) -> str | None:
    """One of "preference", "tagged", "tokens", "chat", "labelled" and "text", unless the row is empty."""
    if "words" in row:
        return "tokens"
    if "rejected" in row or "labels" in row:
        return "preference" if "rejected" in row else "tagged"
    return "chat" if row["messages"] else "labelled" if row["label"] else "text" if row["text"] else None
