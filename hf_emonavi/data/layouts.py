"""Tell from a record's column names which part of a row each holds."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from hf_emonavi.errors import UserError

USUAL_NAMES = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt", "question", "instruction", "input"),
    "response": ("response", "completion", "answer", "output"),
    "text": ("text", "sentence"),
    "label": ("label", "labels", "category", "intent", "class"),
    "first": ("sentence1", "premise", "question1", "text1", "text_a"),  # Of a pair of texts.
    "pair": ("text_pair", "sentence2", "hypothesis", "question2", "text2", "text_b"),
    "score": ("score",),  # A label, where there is no other.
    "words": ("tokens", "words"),
    "tags": ("ner_tags", "tags"),
    "chosen": ("chosen",),
    "rejected": ("rejected",),
    "input": ("input", "context"),  # What an instruction is to be applied to, as in Alpaca.
    "system": ("system", "system_prompt"),
    "tools": ("tools", "functions"),
    "chat_template_kwargs": ("chat_template_kwargs",),
    "reasoning": ("reasoning", "reasoning_content", "thinking"),
    "history": ("history",),  # Earlier prompts and responses, in pairs.
    "verdict": ("label", "kto_tag"),  # Whether a reply is a good one.
    "weight": ("weight",),
}
# These mean other things too, so they count only where the usual names give no layout.
RARE_NAMES = {"messages": ("chat",), "prompt": ("query",), "response": ("answers",)}
BESIDE_A_PAIR = ("system", "tools", "chat_template_kwargs")
BESIDE_A_CHAT = (*BESIDE_A_PAIR, "verdict", "weight")
OPTIONAL = {*BESIDE_A_CHAT, "input", "reasoning", "history"}
ACCEPTED = (
    "'messages'; 'conversations' (ShareGPT); 'instruction', 'input' and 'output' (Alpaca); 'prompt' and 'response'; "
    "'prompt', 'chosen' and 'rejected'; 'text'; 'text' and 'label'; 'text', 'text_pair' and 'label'; or 'tokens' and "
    "'tags'"
)

Aligned = Callable[[str, str], bool]
"""Whether two columns hold lists of one length."""


def plain(name: str) -> str:
    return name.strip().casefold()


def listed(names: Sequence[str]) -> str:
    """Names for a message, however many or long they are."""
    shown = [repr(name if len(name) <= 40 else name[:40] + "…") for name in names[:20]]
    return ", ".join(shown) + (", …" if len(names) > 20 else "") or "none"


@dataclass(frozen=True)
class Columns:
    """The columns that the user named. The others are recognised by their usual names."""

    prompt: str | None = None
    response: str | None = None
    text: str | None = None
    label: str | None = None
    pair: str | None = None
    label_separator: str | None = None

    def __post_init__(self) -> None:
        if (self.prompt, self.response) != (None, None) and (self.text, self.label, self.pair) != (None, None, None):
            raise UserError("Give either --prompt_column and --response_column, or --text_column and --label_column.")
        named = [name for name in self._named().values() if name is not None]
        if len(set(named)) < len(named):
            raise UserError(f"Two flags name the column {named[0]!r}.")
        if self.label_separator == "":
            raise UserError("--label_separator is empty. Give what parts the labels, such as '|'.")

    def layout(self, names: Sequence[str], where: str, aligned: Aligned = lambda *_: False) -> dict[str, str]:
        """Map each part of a row to one of `names`."""
        try:
            return self._layout(names, where, aligned, {})
        except UserError:
            with contextlib.suppress(UserError):
                layout = self._layout(names, where, aligned, RARE_NAMES)
                # Without tools, `answers` holds several answers to choose from, and no calls.
                if "tools" in layout or self.response or plain(layout.get("response", "")) != "answers":
                    return layout
            raise

    def _named(self) -> dict[str, str | None]:
        return {part: name for part, name in vars(self).items() if part in USUAL_NAMES}

    def _layout(
        self, names: Sequence[str], where: str, aligned: Aligned, rare: Mapping[str, tuple[str, ...]]
    ) -> dict[str, str]:
        found = f"Its columns are {listed(names)}."

        def pick(part: str, spoken_for: str | None = None) -> dict[str, str]:
            chosen = getattr(self, part, None)
            if chosen is not None and chosen in names:
                return {part: chosen}
            wanted = USUAL_NAMES[part] + rare.get(part, ()) if chosen is None else (plain(chosen),)
            taken = [plain(name) for name in (spoken_for, *self._named().values()) if name and name != chosen]
            matches = [name for name in names if plain(name) in wanted and plain(name) not in taken]
            if chosen is not None and not matches:
                several = set(map(plain, chosen.split(","))) if part == "label" else {chosen}
                if len(several) > 1 and several <= set(map(plain, names)):
                    return {f"label {name}": name for name in names if plain(name) in several}
                raise UserError(f"{where}: no column {chosen!r} (--{part}_column). {found}")
            if len(matches) > 1:
                fix = f"Name one with --{part}_column" if hasattr(self, part) else "Keep one"
                raise UserError(f"{where}: {listed(matches)} could each be the {part}. {fix}.")
            return {part: matches[0]} if matches else {}

        def pick_each(*parts: str) -> dict[str, str]:
            return {part: name for each in parts for part, name in pick(each).items()}

        def pick_as(part: str, other: str) -> dict[str, str]:
            return {part: picked[other]} if (picked := pick(other)) else {}

        def usual(*parts: str) -> list[str]:
            return [name for part in parts for wanted in USUAL_NAMES[part] for name in names if plain(name) == wanted]

        if self.text is None and self.label is None and self.pair is None:
            sides = pick_each("chosen", "rejected") if self.response is None else {}
            if len(sides) < 2 and self.prompt is None and self.response is None and (chat := pick("messages")):
                return chat | pick_each(*BESIDE_A_CHAT)
            instruction = self.prompt is None and "instruction" in map(plain, names)
            extra = pick("input") if instruction or plain(self.prompt or "") == "instruction" else {}
            prompt = pick("prompt", extra.get("input"))
            if not prompt and (len(sides) == 2 or self.response):
                prompt = pick_as("prompt", "messages")
            if len(sides) == 2:
                return sides | prompt | extra | pick_each("history", *BESIDE_A_PAIR)
            pair = prompt | pick("response")
            if len(pair) == 2 or pair.get("response") in usual("chosen", "rejected"):  # Which may be a whole chat.
                return pair | extra | pick_each("history", "reasoning", *BESIDE_A_CHAT)
            if pair:
                missing = "response" if "prompt" in pair else "prompt"
                raise UserError(
                    f"{where}: no {missing} column to go with {next(iter(pair.values()))!r}. {found} Name it with "
                    f"--{missing}_column, or use --text_column for plain text, with --label_column to classify it."
                )
        if self.text is None or self.label is not None or self.pair is not None:
            words = [*pick("text").values()] if self.text else usual("words")
            tags = [pick("label").get("label", "")] if self.label else usual("tags", "label")
            # Beside a text, `tokens` may be a count and `tags` its topics; and a text's own label comes first.
            other = self.text or usual("text", "first")
            labelled = other and not self.label and usual("tags") and usual("label")
            if words and any(tags) and not labelled and (not other or aligned(words[0], tags[0])):
                return {"words": words[0], "tags": tags[0]}
            first, second = [*pick("text").values(), *pick("first").values()], pick("pair")
            if first and second:
                if not (label := pick("label") or pick_as("label", "score")):
                    raise UserError(f"{where}: a pair of texts needs a label. {found} Name it with --label_column.")
                return {"text": first[0], **second, **label}
        if text := pick("text"):
            # Naming the text but no label asks for plain text, whatever other columns there are.
            return text if self.text is not None and self.label is None else text | pick("label")
        raise UserError(
            f"{where}: no known layout. {found} Expected {ACCEPTED}. Name other columns with --prompt_column and "
            "--response_column, or --text_column and --label_column (a,b,c if each label has a column)."
        )

    def accepts(self, names: Sequence[str]) -> bool:
        """Whether these column names give a layout."""
        try:
            self.layout(names, "")
        except UserError:
            return False
        return True
