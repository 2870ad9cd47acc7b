"""What is trained. The rule is designed on `DEVELOPMENT`, and never on `REPORTED` or `LARGE`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Task = Literal["chat", "seq2seq", "preference", "classes", "entities", "regression"]


@dataclass(frozen=True)
class Case:
    name: str
    model: str
    task: Task
    data: str  # a key of `corpora.READERS`
    rows: int
    batch: int
    steps: int
    first_rate: float  # where AdamW's sweep starts: the usual rate times a power of 2
    lora_rank: int = 0  # 0 trains every weight
    max_length: int = 128
    validation_rows: int = 48
    test_rows: int = 96
    bf16: bool = False  # autocast, where the hardware has it
    bf16_weights: bool = False  # the trained weights themselves are bf16
    cut: bool = False  # the vocabulary is cut to the case's tokens, which makes a small model's step far shorter
    exact: bool = False  # a prompt has one right reply, so the loss nears 0
    bursts: bool = False  # some batches have wrong labels
    first_head_rate: float = 9.6e-3

    @property
    def epochs(self) -> float:
        return self.steps * self.batch / self.rows

    @property
    def is_language_model(self) -> bool:
        return self.task in ("chat", "seq2seq", "preference")


SMOL_CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_1_7B = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DISTILGPT2 = "distilbert/distilgpt2"
PYTHIA_14, PYTHIA_31 = "EleutherAI/pythia-14m", "EleutherAI/pythia-31m"
MINILM_3 = "sentence-transformers/paraphrase-MiniLM-L3-v2"
BERT_TINY = "google/bert_uncased_L-2_H-128_A-2"

_FEW = {"validation_rows": 32, "test_rows": 64, "cut": True}
_SOME = {"validation_rows": 64, "test_rows": 128, "cut": True}
_MANY = {"validation_rows": 192, "test_rows": 512, "cut": True}

# fmt: off
REPORTED = (
    Case("tool-calls", PYTHIA_31, "chat", "taskmaster", 200, 4, 100, 6e-4, 8, 64, exact=True, **_SOME),
    Case("extraction", PYTHIA_14, "chat", "e2e-extraction", 400, 4, 200, 1.5e-4, 0, 64, exact=True, **_SOME),
    Case("instructions", DISTILGPT2, "chat", "dolly", 96, 4, 24, 1.2e-3, 16, 40, **_FEW),
    Case("maths", PYTHIA_31, "chat", "gsm8k", 120, 2, 60, 7.5e-5, 0, 112, **_FEW),
    Case("preferences", PYTHIA_14, "preference", "pandalm", 160, 4, 40, 3e-4, 8, 80, 40, 96),
    Case("intents", MINILM_3, "classes", "banking77", 640, 16, 80, 1.5e-4, 0, 16, first_head_rate=3.84e-2, **_MANY),
    Case("food", MINILM_3, "classes", "e2e-food", 160, 4, 80, 6e-4, 8, 32, **_MANY),
    Case("regression", MINILM_3, "regression", "e2e-facts", 320, 4, 80, 1.5e-4, 0, 40, **_MANY),
    Case("entities", MINILM_3, "entities", "wnut17", 640, 8, 80, 3e-4, 0, 24, **_MANY),
)

# These need a GPU.
LARGE = (
    Case("1.7b", SMOL_1_7B, "chat", "dolly", 2400, 8, 300, 3e-4, 16, 384, 192, 512, bf16=True),
    Case("1000-steps", SMOL_CHAT, "chat", "e2e-extraction", 4000, 8, 1000, 6e-4, 16, 160, 192, 384, exact=True),
    Case("8000-tokens", SMOL_CHAT, "chat", "gsm8k", 2880, 40, 144, 1.2e-3, 16, 384, 160, 320, bf16=True),
    Case("bf16-weights", SMOL_CHAT, "chat", "dolly", 4800, 16, 300, 1.5e-4, 0, 384, 192, 512, bf16_weights=True),
)

DEVELOPMENT = (
    Case("labels", PYTHIA_14, "chat", "banking77", 480, 6, 500, 6e-4, 8, 32, exact=True, **_MANY),
    Case("labels-full", PYTHIA_14, "chat", "banking77", 480, 6, 500, 1.5e-4, 0, 32, exact=True, **_MANY),
    Case("chat", PYTHIA_14, "chat", "dolly", 400, 4, 100, 3e-4, 16, 40, **_SOME),
    Case("eight-epochs", PYTHIA_14, "chat", "banking77-questions", 128, 4, 256, 3.75e-5, 0, 24, **_SOME),
    Case("bursts", PYTHIA_14, "chat", "e2e", 400, 4, 100, 1.5e-4, 0, 64, bursts=True, **_SOME),
    Case("many-classes", BERT_TINY, "classes", "banking77", 1280, 16, 160, 3e-4, 0, 24, **_MANY),
    Case("few-classes", BERT_TINY, "classes", "e2e-area", 400, 8, 150, 3e-4, 0, 40, **_MANY),
    Case("rare-class", BERT_TINY, "classes", "banking77-transfers", 1200, 4, 300, 1.5e-4, 0, 24, 192, 1536, cut=True),
)
# fmt: on

SUITES = {"reported": REPORTED, "large": LARGE, "development": DEVELOPMENT}
