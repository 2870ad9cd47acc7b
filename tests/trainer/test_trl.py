"""TRL's trainers, with nothing but the flag."""

import math

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from hf_emonavi.trainer import TrainingFailed, find_optimizer
from tests import tiny

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")

WORDS = ["<pad>", "<eos>", *(f"w{number}" for number in range(tiny.VOCAB - 2))]
COMMON = {**tiny.QUIET, "optim": "emonavi", "bf16": False, "gradient_checkpointing": False}


@pytest.fixture
def tokenizer():
    inner = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, unk_token="<pad>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="<pad>", eos_token="<eos>")


def data(**columns):
    """Each column is a run of words, given as (offset from the row's number, length)."""

    def words(row, offset, length):
        return "".join(f" w{(row + offset + index) % 30}" for index in range(length + row % 3))

    return datasets.Dataset.from_list([{name: words(row, *run) for name, run in columns.items()} for row in range(96)])


def assert_saw_the_logged_loss(trainer):
    losses = tiny.logged(trainer, "loss")
    assert tiny.logged(trainer, "emo/ema_short")[:3] == pytest.approx(
        [sum(losses[:n]) / n for n in (1, 2, 3)], rel=1e-5
    )
    assert find_optimizer(trainer).automatic
    assert find_optimizer(trainer).control.steps == len(losses)


def test_sft_with_lora(tmp_path, tokenizer):
    args = trl.SFTConfig(str(tmp_path), max_steps=20, gradient_accumulation_steps=2, **COMMON)
    rows = data(prompt=(0, 2), completion=(4, 3))
    trainer = trl.SFTTrainer(tiny.model(lora=True), args, train_dataset=rows, processing_class=tokenizer)
    trainer.train()
    assert_saw_the_logged_loss(trainer)
    assert tiny.logged(trainer, "loss")[-1] < tiny.logged(trainer, "loss")[0] - 0.03
    trainer.create_model_card()
    trainer.save_model()
    assert (tmp_path / "README.md").read_text().count("## Optimizer: EmoNAVI") == 1


@pytest.mark.filterwarnings("ignore:EmoNAVI left out")
def test_sft_fails_when_its_loss_of_zero_means_no_supervised_token(tmp_path, tokenizer):
    args = trl.SFTConfig(str(tmp_path), max_steps=40, **COMMON)
    trainer = trl.SFTTrainer(tiny.model(), args, train_dataset=data(text=(0, 5)), processing_class=tokenizer)
    collate = trainer.data_collator

    def lose_labels(rows):
        batch = collate(rows)
        return {**batch, "labels": torch.full_like(batch["labels"], -100)} if trainer.state.global_step > 2 else batch

    trainer.data_collator = lose_labels
    with pytest.raises(TrainingFailed, match="no supervised token"):
        trainer.train()
    assert tiny.logged(trainer, "emo/ema_short")[-1] > 3


def test_dpo(tmp_path, tokenizer):
    args = trl.DPOConfig(
        str(tmp_path), max_steps=30, gradient_accumulation_steps=2, per_device_train_batch_size=4, **COMMON
    )
    rows = data(prompt=(0, 2), chosen=(4, 2), rejected=(15, 2))
    trainer = trl.DPOTrainer(tiny.model(), tiny.model(), args, train_dataset=rows, processing_class=tokenizer)
    trainer.train()
    assert_saw_the_logged_loss(trainer)
    losses = tiny.logged(trainer, "loss")
    assert losses[0] == pytest.approx(math.log(2), abs=1e-4)
    assert sum(losses[-5:]) / 5 < 0.6


def test_grpo_uses_the_configured_rate_with_a_gain_of_one(tmp_path, tokenizer, caplog):
    args = trl.GRPOConfig(str(tmp_path), max_steps=4, num_generations=4, max_completion_length=4, **COMMON)
    trainer = trl.GRPOTrainer(
        tiny.model(),
        lambda completions, **_: [float(text.count("1")) for text in completions],
        args,
        train_dataset=data(prompt=(0, 2)),
        processing_class=tokenizer,
    )
    trainer.train()
    assert tiny.logged(trainer, "emo/step_size") == [args.learning_rate] * 4
    assert tiny.logged(trainer, "emo/skipped") == [0] * 4
    assert "with a gain of 1" in caplog.text
    assert not torch.equal(tiny.weights(trainer.model), tiny.weights(tiny.model()))
