"""Sparing the padding and the logits that carry no loss changes neither the loss nor the gradients."""

import pytest
import torch
from transformers import AutoModelForCausalLM, DefaultFlowCallback, Gemma2Config, LlamaForCausalLM

from hf_emonavi.data.batches import Collator
from hf_emonavi.recipes import loss_trainer
from hf_emonavi.recipes.job import Stage, prepare
from hf_emonavi.tasks import chunks
from tests.recipes import stock, tiny
from tests.recipes.test_training import history


@pytest.mark.parametrize("kind", ["llama", "gemma2"])  # Gemma 2 caps its logits after the output layer.
@pytest.mark.parametrize("most_logits", [10**9, 1000])
def test_loss_and_gradients_equal_the_models_own_on_the_padded_batch(recipes, tmp_path, monkeypatch, most_logits, kind):
    monkeypatch.setitem(chunks.MOST_LOGITS, "cpu", most_logits)
    folder = tiny.save_model(tmp_path / "model")
    if kind == "gemma2":
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "head_dim": 8, "vocab_size": 400}
        AutoModelForCausalLM.from_config(Gemma2Config(final_logit_softcapping=0.1, **sizes)).save_pretrained(folder)
    data = tiny.write_rows(tmp_path / "a.jsonl", tiny.counting(8))
    values = {"model_name_or_path": str(folder), "train_file": str(data), "eval_file": str(data), "use_cpu": True}
    model = AutoModelForCausalLM.from_pretrained(folder)
    expected = model(**Collator(0)(list(prepare("full", values, Stage()).corpus.train))).loss
    expected.backward()

    gradients = {}

    def keep_gradients(self, *_, model, **__):
        gradients.update({name: param.grad.clone() for name, param in model.named_parameters()})

    monkeypatch.setattr(DefaultFlowCallback, "on_pre_optimizer_step", keep_gradients)
    monkeypatch.setattr(loss_trainer, "SMALLEST_SPLIT_MODEL", 0)
    monkeypatch.setattr(loss_trainer, "CPU_PASS_TOKENS", 2)
    run = recipes("full", max_steps=1, logging_steps=1, **values)
    assert history(run, "loss") == pytest.approx([expected.item()], abs=1e-5)
    assert history(run, "emo/ema_short") == pytest.approx([expected.item()], abs=1e-5)
    torch.testing.assert_close(gradients, {name: param.grad for name, param in model.named_parameters()})
    assert tiny.outcome(run)["eval_loss"] == pytest.approx(stock.held_out_loss(run, data), abs=1e-5)


@pytest.mark.parametrize("flags", [{"label_smoothing_factor": 0.2}, {"gradient_checkpointing": True, "bf16": True}])
def test_no_more_logits_than_a_chunk_exist_at_once_and_the_run_is_the_same(recipes, rows, monkeypatch, flags):
    flags = {**flags, "eval_file": rows, "max_steps": 3, "logging_steps": 1}
    whole = recipes("lora", "whole", **flags)
    sizes, cross_entropy = [], torch.nn.functional.cross_entropy
    monkeypatch.setitem(chunks.MOST_LOGITS, "cpu", 2000)
    monkeypatch.setattr(
        torch.nn.functional, "cross_entropy", lambda x, *a, **k: sizes.append(x.numel()) or cross_entropy(x, *a, **k)
    )
    chunked = recipes("lora", "chunked", **flags)
    assert 1000 < max(sizes) <= 2000
    for key in ("loss", "grad_norm", "eval_loss"):
        assert history(chunked, key) == pytest.approx(history(whole, key), rel=1e-2 if "bf16" in flags else 1e-5)


def test_no_padding_and_no_unsupervised_logit_is_computed(recipes, tmp_path, monkeypatch):
    rows, counts, forward = tiny.counting(8), [], LlamaForCausalLM.forward

    def counting_forward(self, input_ids, attention_mask, **kwargs):
        output = forward(self, input_ids, attention_mask, **kwargs)
        counts.append((int((attention_mask == 0).sum()), output.logits.shape[:2].numel()) if self.training else (0, 0))
        return output

    monkeypatch.setattr(LlamaForCausalLM, "forward", counting_forward)
    monkeypatch.setattr(loss_trainer, "SMALLEST_SPLIT_MODEL", 0)
    monkeypatch.setattr(loss_trainer, "CPU_PASS_TOKENS", 0.5)
    data = tiny.write_rows(tmp_path / "a.jsonl", rows)
    recipes("full", train_file=data, eval_file=data, max_steps=1, remove_unused_columns=False)
    padding, logits = map(sum, zip(*counts, strict=True))
    assert (padding, logits) == (0, sum(len(row["response"].split()) + 1 for row in rows))
