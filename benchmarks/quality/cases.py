"""What is trained. The rule's constants are chosen on `DEVELOPMENT`, and never on `REPORTED`."""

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
    first_rate: float  # where the sweep starts; it moves on until its best rate has a neighbour on each side
    lora_rank: int = 0  # 0 trains every weight
    max_length: int = 128
    validation_rows: int = 48
    test_rows: int = 96
    bf16: bool = True
    bursts: bool = False  # also train with bursts of wrong labels

    @property
    def epochs(self) -> float:
        return self.steps * self.batch / self.rows

    @property
    def is_language_model(self) -> bool:
        return self.task in ("chat", "seq2seq", "preference")


SMOL = "HuggingFaceTB/SmolLM2-135M"
SMOL_CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_360 = "HuggingFaceTB/SmolLM2-360M-Instruct"
DISTILGPT2 = "distilbert/distilgpt2"
PYTHIA_14, PYTHIA_31 = "EleutherAI/pythia-14m", "EleutherAI/pythia-31m"
T5, FLAN_T5 = "google-t5/t5-small", "google/flan-t5-small"
MINILM_6 = "sentence-transformers/all-MiniLM-L6-v2"
MINILM_3 = "sentence-transformers/paraphrase-MiniLM-L3-v2"
DISTILBERT = "distilbert/distilbert-base-uncased"
BERT_TINY = "google/bert_uncased_L-2_H-128_A-2"

_FEW = {"validation_rows": 12, "test_rows": 24}
_SOME = {"validation_rows": 24, "test_rows": 64}
_MANY = {"validation_rows": 192, "test_rows": 512}

# fmt: off
REPORTED = (
    Case("instruct", SMOL_CHAT, "chat", "e2e", 40, 1, 40, 1.6e-3, 16, validation_rows=16, test_rows=40),
    Case("tools", SMOL, "chat", "taskmaster", 100, 2, 50, 1.6e-3, 16, **_SOME),
    Case("360m", SMOL_360, "chat", "banking77-questions", 60, 2, 30, 8e-4, 16, validation_rows=24, test_rows=48),
    Case("related-chats", DISTILGPT2, "chat", "oasst-paths", 120, 2, 60, 8e-4, 8, **_FEW),
    Case("related-rows", DISTILGPT2, "chat", "e2e-related", 200, 4, 50, 1.6e-3, 8, **_SOME),
    Case("batch-32", DISTILGPT2, "chat", "banking77-questions", 960, 32, 30, 3.2e-3, 16, max_length=24),
    Case("long", PYTHIA_14, "chat", "banking77-questions", 2000, 1, 2000, 2e-4, 8, bf16=False, test_rows=192),
    Case("ten-epochs", PYTHIA_31, "chat", "taskmaster", 40, 2, 200, 8e-4, 8, bf16=False, bursts=True, **_SOME),
    Case("full", SMOL, "chat", "banking77-questions", 240, 8, 30, 2e-4, max_length=32),
    Case("full-epochs", PYTHIA_31, "chat", "e2e", 100, 4, 75, 1e-4, bf16=False, bursts=True, **_SOME),
    Case("t5", FLAN_T5, "seq2seq", "taskmaster", 160, 4, 40, 8e-4, **_SOME),
    Case("dpo", DISTILGPT2, "preference", "banking77-pairs", 200, 4, 50, 8e-4, 8, max_length=32, test_rows=128),
    Case("many-classes", MINILM_6, "classes", "banking77", 1280, 16, 80, 2e-4, max_length=24, bursts=True, **_MANY),
    Case("few-classes", MINILM_6, "classes", "e2e-area", 160, 4, 120, 8e-4, 8, max_length=40, **_MANY),
    Case("rare-class", MINILM_3, "classes", "banking77-transfers", 800, 4, 200, 1e-4, max_length=24, **_MANY),
    Case("entities", MINILM_3, "entities", "wnut17", 960, 8, 120, 2e-4, max_length=48, **_MANY),
    Case("regression", MINILM_3, "regression", "gsm8k-steps", 800, 8, 100, 1e-4, max_length=80, validation_rows=150,
         test_rows=350),
)

DEVELOPMENT = (
    Case("dev-chat", SMOL_CHAT, "chat", "oasst-paths", 276, 4, 69, 4e-4, 16, max_length=256, **_FEW),
    Case("dev-instruct", SMOL_CHAT, "chat", "gsm8k", 30, 1, 30, 4e-4, 16, max_length=256, **_FEW),
    Case("dev-maths", PYTHIA_14, "chat", "gsm8k", 200, 2, 100, 1.6e-3, 16, bf16=False, **_FEW),
    Case("dev-epochs", DISTILGPT2, "chat", "e2e", 48, 4, 144, 4e-4, 16, **_SOME),
    Case("dev-full", PYTHIA_14, "chat", "banking77-questions", 300, 4, 225, 1e-4, bf16=False),
    Case("dev-t5", T5, "seq2seq", "banking77", 400, 4, 100, 1.6e-3, max_length=32),
    Case("dev-dpo", PYTHIA_14, "preference", "e2e-pairs", 400, 4, 100, 4e-4, 8, max_length=72, bf16=False),
    Case("dev-classes", BERT_TINY, "classes", "banking77", 1000, 16, 188, 4e-4, max_length=24, **_MANY),
    Case("dev-lora-classes", MINILM_3, "classes", "banking77", 1000, 8, 125, 8e-4, 8, max_length=24, **_MANY),
    Case("dev-few", MINILM_3, "classes", "e2e-family", 400, 8, 150, 8e-4, 8, max_length=48, **_MANY),
    Case("dev-rare", BERT_TINY, "classes", "banking77-cards", 1000, 2, 500, 1e-4, max_length=24, **_MANY),
    Case("dev-rare-minilm", MINILM_3, "classes", "banking77-cash", 800, 4, 200, 1e-4, max_length=24, **_MANY),
    Case("dev-many", MINILM_3, "classes", "banking77", 1600, 16, 100, 2e-4, max_length=24, **_MANY),
    Case("dev-distilbert", DISTILBERT, "classes", "banking77", 800, 16, 50, 1e-4, max_length=24, **_MANY),
    Case("dev-entities", BERT_TINY, "entities", "wnut17", 1600, 8, 200, 4e-4, max_length=48, **_MANY),
    Case("dev-regression", BERT_TINY, "regression", "e2e-facts", 800, 8, 200, 4e-4, max_length=48, **_MANY),
)
# fmt: on

SUITES = {"reported": REPORTED, "development": DEVELOPMENT}
