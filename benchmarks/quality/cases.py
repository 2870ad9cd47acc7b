"""What is trained: the cases, and the suites that group them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Case:
    name: str
    title: str
    model: str
    kind: Literal["causal", "seq2seq", "classifier"]
    data: Literal["gsm8k", "e2e", "banking77", "banking77-reversed", "e2e-family"]
    rows: int
    batch: int
    steps: int
    first_rate: float  # where the sweep starts; it moves on until its best rate has a neighbour on each side
    lora_rank: int = 0  # 0 trains every weight
    max_length: int = 192
    held_out_rows: int = 512
    unrelated_rows: int = 128  # 0 for a model published without its pre-training head
    ablated: bool = True  # without σ, the average and κ in turn
    any_time: bool = False
    bad_batches: bool = False

    @property
    def epochs(self) -> float:
        return self.steps * self.batch / self.rows


SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
DISTILGPT2 = "distilbert/distilgpt2"
DISTILBERT = "distilbert/distilbert-base-uncased"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
PYTHIA = "EleutherAI/pythia-14m"
T5 = "google-t5/t5-small"

# fmt: off
CPU = (
    Case("ten-epochs", "distilgpt2, LoRA 8, Banking77 questions", DISTILGPT2, "causal", "banking77-reversed",
         rows=100, batch=4, steps=250, first_rate=3e-4, lora_rank=8, max_length=32, held_out_rows=200,
         unrelated_rows=16, ablated=False),
    Case("few-labels", "DistilBERT, full, Banking77", DISTILBERT, "classifier", "banking77",
         rows=400, batch=8, steps=150, first_rate=3e-4, max_length=24, held_out_rows=600,
         unrelated_rows=32, ablated=False),
    Case("long", "Pythia-14M, LoRA 16, Banking77 questions", PYTHIA, "causal", "banking77-reversed",
         rows=2000, batch=2, steps=1000, first_rate=3e-4, lora_rank=16, max_length=32, held_out_rows=400,
         unrelated_rows=32, any_time=True, bad_batches=True),
    Case("seq2seq", "t5-small, full, E2E", T5, "seq2seq", "e2e",
         rows=400, batch=4, steps=100, first_rate=3e-4, held_out_rows=128, unrelated_rows=32,
         ablated=False, bad_batches=True),
    Case("batch-32", "MiniLM-L6, full, Banking77", MINILM, "classifier", "banking77",
         rows=2560, batch=32, steps=80, first_rate=1e-3, max_length=24, held_out_rows=1000,
         unrelated_rows=0, any_time=True),
    Case("few-classes", "MiniLM-L6, LoRA 8, E2E in three classes", MINILM, "classifier",
         "e2e-family", rows=400, batch=8, steps=150, first_rate=1e-3, lora_rank=8, max_length=48, held_out_rows=600,
         unrelated_rows=0, ablated=False),
    Case("smollm2", "SmolLM2-135M, LoRA 16, E2E", SMOLLM2, "causal", "e2e",
         rows=120, batch=2, steps=60, first_rate=1e-3, lora_rank=16, held_out_rows=64, unrelated_rows=16,
         ablated=False),
)

GPU = (
    Case("smollm2-lora", "SmolLM2-135M, LoRA 16, GSM8K", SMOLLM2, "causal", "gsm8k",
         rows=800, batch=8, steps=100, first_rate=1e-3, lora_rank=16, held_out_rows=256),
    Case("smollm2-full", "SmolLM2-135M, full, E2E", SMOLLM2, "causal", "e2e",
         rows=1920, batch=16, steps=120, first_rate=3e-4),
    Case("distilgpt2-long", "distilgpt2, LoRA 8, E2E", DISTILGPT2, "causal", "e2e",
         rows=4000, batch=4, steps=1000, first_rate=1e-3, lora_rank=8, any_time=True),
    Case("distilgpt2-small", "distilgpt2, full, GSM8K", DISTILGPT2, "causal", "gsm8k",
         rows=128, batch=8, steps=160, first_rate=3e-5, held_out_rows=256),
    Case("t5-full", "t5-small, full, E2E", T5, "seq2seq", "e2e",
         rows=3200, batch=16, steps=200, first_rate=1e-3, any_time=True, bad_batches=True),
    Case("distilbert-full", "DistilBERT, full, Banking77", DISTILBERT, "classifier", "banking77",
         rows=8000, batch=32, steps=250, first_rate=3e-4, max_length=48, held_out_rows=3080, bad_batches=True),
    Case("distilbert-small", "DistilBERT, full, Banking77", DISTILBERT, "classifier", "banking77",
         rows=800, batch=16, steps=200, first_rate=3e-4, max_length=48, held_out_rows=3080),
)
# fmt: on

SUITES = {"cpu": CPU, "gpu": GPU}
