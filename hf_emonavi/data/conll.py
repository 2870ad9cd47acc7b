"""Read a CoNLL file: a word and its tag on each line, and an empty line after each sentence."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from hf_emonavi.data.records import Note, Record, check_length
from hf_emonavi.errors import UserError

_NO_WORD = re.compile(r"-DOCSTART-|# (id\s|\w+ = )|(?i:(token|word)s?\s+(ner_)?(tag|label)s?\s*$)")


def is_conll(lines: Sequence[str]) -> bool:
    """Whether these first lines of a file end in entity tags. Such files are mostly named train.txt or train.tsv."""
    table = [cells for cells in map(_cells, lines) if cells]
    tagged = (len(cells) > 1 and re.fullmatch(r"O|[BIES]-\S+", cells[-1]) for cells in table)
    return len(table) > 1 and all(tagged)


def conll_records(path: Path, lines: Iterable[str], note: Note) -> Iterator[Record]:
    width = 0
    numbered = ((f"{path}, line {number}", _cells(line)) for number, line in enumerate(lines, 1))
    for filled, sentence in itertools.groupby(numbered, lambda line: bool(line[1])):
        start, words, tags, length = "", [], [], 0
        for where, cells in sentence if filled else ():
            if not width and len(cells) > 2:
                note(f"{path}: of {len(cells)} columns, the first is read as the word and the last as its tag.")
            start, width = start or where, width or max(len(cells), 2)
            if len(cells) != width:
                raise UserError(f"{where}: expected {width} columns, from a word to its tag; found {len(cells)}.")
            check_length(length := length + len(cells[0]) + len(cells[-1]), f"{start}, the sentence")
            words.append(cells[0])
            tags.append(cells[-1])
        if width > 2 and len(words) > 3 and words == [str(number + 1) for number in range(len(words))]:
            raise UserError(f"{start}: the first column numbers the words. Remove it, so that the word comes first.")
        if words:
            yield start, {"tokens": words, "tags": tags}


def _cells(line: str) -> list[str]:
    """Where tabs part the columns, a word may hold a space."""
    if not line.strip() or _NO_WORD.match(line):
        return []
    line = line.rstrip()
    return line.split("\t") if "\t" in line else re.split(" +", line.lstrip(" "))
