"""Sentences with a tag for each word, as for named entities."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

from datasets import Dataset, List, Value

from hf_emonavi.data.rows import Row
from hf_emonavi.data.tokens import IGNORED, Encoder, Example, group_of, shown
from hf_emonavi.models.generation import Decoding
from hf_emonavi.tasks.heads import Labelling
from hf_emonavi.tasks.task import Answer, Exchange, Prompt
from hf_emonavi.training.scores import Metrics, Ratio, class_table

OUTSIDE = "O"
TAG = re.compile(r"(?:([BIELSU])-)?(.+)", re.DOTALL)  # The schemes IOB, IOBES and BILOU.
# In a prompt: a Chinese or Japanese character, a word without the punctuation around it, or any other sign.
WORD = re.compile(r"[\u3040-\u9fff]|[@#]?\w(?:[^\s\u3040-\u9fff]*[^\W\u3040-\u9fff])?|\S")


class Entity(NamedTuple):
    kind: str
    start: int
    end: int


def entities(tags: Sequence[str]) -> list[Entity]:
    """As the CoNLL script counts them, so an I- that continues nothing begins one. A tag with no prefix is one word."""
    found, unfinished = list[Entity](), None
    for at, tag in enumerate(tags):
        prefix, kind = TAG.findall(tag)[0]
        if prefix in ("I", "E", "L") and kind == unfinished:
            found[-1] = found[-1]._replace(end=at + 1)
        elif tag != OUTSIDE:
            found.append(Entity(kind, at, at + 1))
        unfinished = kind if prefix in ("B", "I") else None
    return found


class TokenClassification(Labelling):
    """A word's tag is learnt and read at its first token. A prediction is the number of each word's tag."""

    name = "token_classification"
    title = "token classification"
    kinds = ("tokens",)
    auto = "TokenClassification"
    peft_type = "TOKEN_CLS"
    pipeline_tag = "token-classification"
    unit = "word"
    measure = "entity_f1"
    columns: ClassVar = {"words": List(Value("string"))}

    def encode(self, row: Row, encoder: Encoder) -> list[Example]:
        words, numbers = row["words"], list(map(self.number, row["tags"]))
        pieces, group = list(_pieces(words, range(len(words)), encoder)), group_of(*words)
        return [
            {
                "input_ids": ids,
                "labels": [numbers[firsts[at]] if at in firsts else IGNORED for at in range(len(ids))],
                "words": [words[word] for word in firsts.values()],
                "asked": [shown(" ".join(words[word] for word in firsts.values()))],
                "group": group,
                "remark": f"split into pieces of {encoder.limit}" * (len(pieces) > 1),
            }
            for ids, firsts in pieces
        ]

    def shown(self, example: Example) -> list[tuple[list[int], list[int], dict[str, str]]]:
        ids = example["input_ids"]
        return [(ids, [IGNORED] * len(ids), {"entities": _listed(example["words"], self._wanted(example))})]

    def right(self, example: Example, prediction: Any) -> tuple[float, float]:
        """F1 is twice the right entities, over those that are wanted plus those that are given."""
        wanted, given = set(self._wanted(example)), set(self._entities(prediction))
        return 2 * len(wanted & given), len(wanted) + len(given)

    def metrics(self, examples: Dataset, predictions: Sequence[Any]) -> Metrics:
        wanted, given, right = Counter[str](), Counter[str](), Counter[str]()
        for example, prediction in zip(examples, predictions, strict=True):
            own, found = set(self._wanted(example)), set(self._entities(prediction))
            for counter, counted in ((wanted, own), (given, found), (right, own & found)):
                counter.update(entity.kind for entity in counted)
        scores = {"precision": right.total() / (given.total() or 1), "recall": right.total() / (wanted.total() or 1)}
        return Metrics(
            scores, {"precision": given.total(), "recall": wanted.total()}, classes=class_table(wanted, given, right)
        )

    def trivial(self, examples: Dataset) -> tuple[str, float] | None:
        tags = Counter(number for labels in examples["labels"][:] for number in labels if number != IGNORED)
        scored = [self.right(one, [max(tags, key=tags.__getitem__)] * len(one["words"])) for one in examples]
        return "giving every word the commonest tag", Ratio(*map(list, zip(*scored, strict=True))).mean

    def exchanges(self, example: Example, prediction: Any, tokenizer: Any) -> list[Exchange]:
        wanted, given = (_listed(example["words"], one) for one in (self._wanted(example), self._entities(prediction)))
        return [Exchange(example["asked"][0], wanted, given, float(wanted == given))]

    def respond(self, model: Any, tokenizer: Any, prompts: Sequence[Prompt], decoding: Decoding) -> list[Answer]:
        encoder, matches = self.prompt_encoder(model, tokenizer, decoding), [[*WORD.finditer(p.text)] for p in prompts]
        pieces = [list(_pieces([word[0] for word in words], range(len(words)), encoder)) for words in matches]
        logits = iter(self.logits_of(model, [{"input_ids": ids} for ids, _ in itertools.chain(*pieces)]))
        answers = []
        for prompt, words, own in zip(prompts, matches, pieces, strict=True):
            outputs = [
                (words[word], piece[at])
                for (_, firsts), piece in zip(own, itertools.islice(logits, len(own)), strict=True)
                for at, word in firsts.items()
            ]
            found = [
                f"{prompt.text[outputs[start][0].start() : outputs[end - 1][0].end()]} [{kind}]"
                for kind, start, end in self._entities([int(output.argmax()) for _, output in outputs])
            ]
            least_sure = min((float(output.softmax(-1).max()) for _, output in outputs), default=None)
            answers.append(Answer("; ".join(found), least_sure))
        return answers

    def usage(self, chat: bool) -> str:
        return (
            'words = ["Ada", "left", "Oslo"]\n'
            'inputs = tokenizer(" ".join(words), return_tensors="pt")\n'
            "numbers = model(**inputs).logits[0].argmax(-1)\n"
            "for at, word in enumerate(words):  # A word's tag is that of its first token.\n"
            "    first = inputs.char_to_token(sum(len(earlier) + 1 for earlier in words[:at]))\n"
            "    print(word, model.config.id2label[int(numbers[first])])"
        )

    def _entities(self, numbers: Sequence[int]) -> list[Entity]:
        return entities([self.labels[number] for number in numbers])

    def _wanted(self, example: Example) -> list[Entity]:
        return self._entities([number for number in example["labels"] if number != IGNORED])


def _pieces(words: Sequence[str], part: range, encoder: Encoder) -> Iterator[tuple[list[int], dict[int, int]]]:
    """The tokens of this part of the words, in halves if it is too long, and the word that begins at each token.

    The words are joined with spaces, so that any tokenizer gives what it will give for running text.
    """
    encoded, needs = encoder.within(text=" ".join(words[at] for at in part))
    if needs > encoder.max_length and len(part) > 1:
        yield from _pieces(words, part[: len(part) // 2], encoder)
        yield from _pieces(words, part[len(part) // 2 :], encoder)
        return
    firsts, start = dict[int, int](), 0
    for word in part:
        tokens = map(encoded.char_to_token, range(start, start + len(words[word])))
        if (first := next((token for token in tokens if token is not None), None)) is not None:
            firsts.setdefault(first, word)  # A word may have no token, as one of invisible characters has not.
        start += len(words[word]) + 1
    if firsts:
        yield encoded["input_ids"], firsts


def _listed(words: Sequence[str], found: Sequence[Entity]) -> str:
    return "; ".join(f"{' '.join(words[start:end])} [{kind}]" for kind, start, end in found)
