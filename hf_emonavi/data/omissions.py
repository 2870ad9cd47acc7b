"""Account for whatever is in the data and is not trained as it stands."""

from collections import Counter

from hf_emonavi.data.layouts import listed
from hf_emonavi.data.records import Note
from hf_emonavi.errors import UserError

MAX_NOTES = 50
MOST_BROKEN = 0.05  # Of a file's rows. Public sets have a few broken rows; more mean that the layout is misread.


class BrokenRowError(UserError):
    """A row that is left out, as long as there are few. The message is the same for all rows with that fault."""

    def __init__(self, reason: str, example: str) -> None:
        super().__init__(reason)
        self.example = example


class Omissions:
    """Names each kind of thing once, with the first place where it stands."""

    def __init__(self, note: Note) -> None:
        self._note = note
        self._said: set[str] = set()
        self._counts = Counter[str]()
        self._firsts: dict[str, str] = {}
        self._broken = 0

    def say(self, sentence: str, where: str) -> None:
        if sentence not in self._said and len(self._said) <= MAX_NOTES:
            self._said.add(sentence)
            self._note(f"{sentence} (first at {where})." if len(self._said) <= MAX_NOTES else "More is ignored.")

    def field(self, name: str, where: str) -> None:
        self.say(f"The field {listed([name])} is ignored in training", where)

    def count(self, predicate: str, where: str, example: str = "", broken: bool = False) -> None:
        """`predicate` goes on from "3 of 100 rows"."""
        self._counts[predicate] += 1
        self._firsts.setdefault(predicate, f"{where}: {example[:100]!r}" if example else where)
        self._broken += broken

    def end_file(self, name: str, rows: int) -> None:
        counts = [f"{n:,} of {rows:,} rows {what} (first at {self._firsts[what]})." for what, n in self._counts.items()]
        if self._broken > MOST_BROKEN * rows:
            raise UserError(f"{name}: over {MOST_BROKEN:.0%} of the rows cannot be trained. {' '.join(counts)}")
        for sentence in counts:
            self._note(sentence)
        self._counts, self._firsts, self._broken = Counter(), {}, 0
