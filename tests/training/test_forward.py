"""However a batch is packed, split or chunked, its loss and gradients are the model's own on the padded batch."""

import itertools
import json
import random

import pytest
import torch
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, DefaultFlowCallback, LlamaForCausalLM

from hf_emonavi.data import batches
from hf_emonavi.data.tokens import IGNORED
from hf_emonavi.engines import memory
from hf_emonavi.models.fused_lora import streamline_adapters
from hf_emonavi.tasks import causal
from hf_emonavi.training import chunks, packing, scoring
from hf_emonavi.training import forward as forwards
from hf_emonavi.training.job import Stage, prepare
from hf_emonavi.training.losses import Targets
from tests.support import stock, tiny
from tests.support.corpora import padded
from tests.support.runs import history

CPU = torch.device("cpu")
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 400, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.1}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
# Each model's type and settings, and whether its rows can be packed.
MODELS = {
    "llama": ("llama", {}, True),
    "no rotary positions": ("gpt2", {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}, True),
    "capped logits": ("gemma2", {"final_logit_softcapping": 0.1, "attn_logit_softcapping": None}, False),
    "scaled logits": ("granite", {"logits_scaling": 3.0}, True),
    "window": ("mistral", {"sliding_window": 12}, True),
    "experts": ("qwen3_moe", EXPERTS, True),
    "balancing loss": ("qwen3_moe", EXPERTS | {"output_router_logits": True, "router_aux_loss_coef": 0.5}, False),
    "convolutions": ("lfm2", {"layer_types": ["conv", "full_attention"]}, False),
    "alibi": ("bloom", {}, False),
}


def make_model(name):
    kind, own, _ = MODELS[name]
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES, **own))


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    def switch():
        monkeypatch.setattr(forwards, "rounds_shapes", lambda device: True)
        monkeypatch.setattr(packing, "LONGEST_IN_BLOCKS", 0)

    return switch


@pytest.fixture
def gradients(monkeypatch):
    kept = {}

    def keep(self, *_, model, **__):
        kept.update({name: param.grad.clone() for name, param in model.named_parameters()})

    monkeypatch.setattr(DefaultFlowCallback, "on_pre_optimizer_step", keep)
    return kept


def one_step(tmp_path, name):
    """Flags for a step on eight rows with one system prompt, and the model after its own backward pass on them."""
    folder = tiny.save_model(tmp_path / "model")
    (model := make_model(name)).save_pretrained(folder)
    data = tiny.write_rows(tmp_path / "a.jsonl", [row | {"system": "red cat"} for row in tiny.counting(8)])
    values = {"model_name_or_path": str(folder), "train_file": [str(data)], "eval_file": [str(data)], "use_cpu": True}
    loss = model(**padded(prepare("full", values, Stage()).corpus.train)).loss
    loss.backward()
    return values | {"max_steps": 1, "logging_steps": 1}, model, loss.item()


@pytest.mark.parametrize(("name", "gpu"), [*itertools.product(MODELS, [False]), ("llama", True), ("alibi", True)])
def test_a_step_is_the_models_own_on_the_padded_batch(
    recipes, tmp_path, monkeypatch, gradients, as_on_a_gpu, name, gpu
):
    monkeypatch.setitem(chunks.MOST_LOGITS, "cpu", 10**9 if gpu else 1000)
    monkeypatch.setattr(packing, "BLOCK", 4)
    if gpu:
        as_on_a_gpu()
    flags, model, loss = one_step(tmp_path, name)
    run = recipes("full", tokens_per_pass=None if name == "balancing loss" else 50, **flags)
    assert ("Rows are packed" in recipes.messages) == MODELS[name][2]
    assert history(run, "loss") == pytest.approx([loss], abs=1e-5)
    torch.testing.assert_close(gradients, {name: param.grad for name, param in model.named_parameters()})


@pytest.mark.parametrize("name", MODELS)
def test_an_evaluation_gives_each_row_the_loss_that_it_has_alone(monkeypatch, name):
    monkeypatch.setattr(scoring, "PLANNED_ROWS", 5)
    draw, model, widths = random.Random(0), make_model(name).eval(), []
    ids = [[7, 8, 9, *draw.choices(range(400), k=length)] for length in (2, 9, 3, 8, 1, 5, 14, 4)]
    rows = Dataset.from_list([example(row[:3], row[3:]) | {"asked": ["a"]} for row in ids])
    alone = [model(torch.tensor([row])).logits[0, 2:-1].log_softmax(-1)[range(len(row) - 3), row[3:]] for row in ids]
    scorer = scoring.Scorer.of(model, causal.Causal(), tiny.make_tokenizer(), None)
    scorer.batches.tokens = 30
    model.get_input_embeddings().register_forward_pre_hook(lambda _, given: widths.append(given[0].shape[1]))
    torch.testing.assert_close(
        torch.tensor([row.loss for row in scorer.rows(rows)]), -torch.stack([*map(torch.sum, alone)])
    )
    if name == "llama":  # The shortest three rows, with the two tokens that predict no label once.
        assert widths[-1] == 2 + 4 + 3 + 2


def test_the_held_out_loss_is_that_of_stock_transformers(recipes, rows):
    run = recipes("lora", eval_file=rows, max_steps=2, tokens_per_pass=30)
    assert tiny.outcome(run)["eval_loss"] == pytest.approx(stock.held_out_loss(run, rows), abs=1e-5)


@pytest.mark.parametrize("when", ["forward", "backward"])
def test_a_step_that_runs_out_of_memory_goes_on_with_less(recipes, tmp_path, monkeypatch, gradients, when):
    flags, model, loss = one_step(tmp_path, "llama")
    forward, calls = LlamaForCausalLM.forward, itertools.count()

    def fail(*_):
        raise torch.OutOfMemoryError

    def tight(self, input_ids, **kwargs):
        if self.training and next(calls) and not self.is_gradient_checkpointing:  # The first pass fits.
            if when == "forward":
                fail()
            kwargs["inputs_embeds"] = self.model.embed_tokens(input_ids)
            kwargs["inputs_embeds"].register_hook(fail)  # By then, the other weights have their gradients.
            return forward(self, **kwargs)
        return forward(self, input_ids, **kwargs)

    monkeypatch.setattr(LlamaForCausalLM, "forward", tight)
    split = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    run = recipes("full", **split, **flags)
    assert "in a micro-batch, with gradient checkpointing" in recipes.messages
    assert history(run, "loss") == history(run, "emo/ema_short") == pytest.approx([loss], abs=1e-5)
    torch.testing.assert_close(gradients, {name: param.grad for name, param in model.named_parameters()})


def test_a_row_that_never_fits_is_an_error_that_says_what_to_do(recipes, monkeypatch):
    def never(*_, **__):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(forwards.Forward, "next_tokens", never)
    assert "even with one row at a time" in recipes.error("lora", max_steps=1)


@pytest.mark.parametrize("flags", [{"label_smoothing_factor": 0.2}, {"gradient_checkpointing": True, "bf16": True}])
def test_no_more_logits_than_a_chunk_exist_at_once_and_the_run_is_the_same(recipes, rows, monkeypatch, flags):
    flags = {**flags, "eval_file": rows, "max_steps": 3, "logging_steps": 1}
    whole = recipes("lora", "whole", attn_implementation="eager", **flags)
    assert "Rows are grouped by length" in recipes.messages
    sizes, stock_loss = [], chunks._cross_entropy
    monkeypatch.setitem(chunks.MOST_LOGITS, "cpu", 2000)
    monkeypatch.setattr(chunks, "CACHED_LOGITS", 700)
    monkeypatch.setattr(chunks, "_cross_entropy", lambda x, *rest: sizes.append(x.numel()) or stock_loss(x, *rest))
    chunked = recipes("lora", "chunked", **flags)
    assert "Rows are packed" in recipes.messages
    assert 1000 < max(sizes) <= 2000
    for key in ("loss", "grad_norm", "eval_loss"):
        assert history(chunked, key) == pytest.approx(history(whole, key), rel=1e-2 if "bf16" in flags else 1e-5)


@pytest.mark.parametrize("name", ["llama", "no rotary positions"])
def test_a_fused_adapter_computes_what_pefts_does(name):
    results = []
    for fuse in (False, True):
        config = LoraConfig(target_modules="all-linear", lora_alpha=20, lora_dropout=0.1, init_lora_weights=False)
        model = get_peft_model(make_model(name), config).train()
        streamline_adapters(model, autocast=False, fuse=fuse)
        ids = torch.arange(1, 13).view(2, 6)
        model(ids, labels=ids).loss.backward()
        with model.disable_adapter():
            results.append([model(ids).logits, *(weight.grad for weight in model.parameters() if weight.requires_grad)])
    torch.testing.assert_close(*results)


def planner(name="llama"):
    model = make_model(name)
    made = forwards.Forward(model, 0, CPU)
    made.try_out(may_use_flash=False, sharded=False)
    return made


def example(prompt, reply):
    return {"input_ids": [*prompt, *reply], "labels": [IGNORED] * len(prompt) + reply, "length": len(prompt + reply)}


def test_a_model_whose_rows_would_mix_is_not_packed_whatever_it_declares(monkeypatch):
    monkeypatch.setattr(forwards.Forward, "_attentions", lambda *_: [packing.PACKED])
    assert [planner(name).attention for name in ("llama", "convolutions")] == [packing.PACKED, None]


def test_no_padding_no_repeated_opening_and_no_unsupervised_logit_is_computed():
    inputs, labels = planner().inputs([example([5, 6, 7, 8], [9, 9]), example([5, 6, 7, 1, 2], [3])], packing.PACKED)
    targets = Targets.of(labels, [2, 1], CPU)
    assert inputs["input_ids"].tolist() == [[5, 6, 7, 8, 9, 9, 1, 2, 3]]
    assert inputs["position_ids"].tolist() == [[0, 1, 2, 3, 4, 5, 3, 4, 5]]
    assert (targets.places.tolist(), targets.ids.tolist()) == ([3, 4, 7], [9, 9, 3])


def test_a_variable_length_kernel_is_told_where_each_row_and_the_padding_end(as_on_a_gpu):
    as_on_a_gpu()
    inputs, _ = planner().inputs([example([5, 6], [9, 9]), example([5, 6], [3])], "flash_attention_2")
    assert inputs["cu_seq_lens_q"].tolist() == inputs["cu_seq_lens_k"].tolist() == [0, 4, 7, 8]
    assert (inputs["position_ids"].tolist(), inputs["max_length_q"]) == ([[0, 1, 2, 3, 0, 1, 2, 0]], 4)


def test_a_gpu_meets_few_shapes_and_little_padding(as_on_a_gpu):
    as_on_a_gpu()
    plans, draw = planner(), random.Random(0)
    steps = [[example([row], [1] * draw.randint(20, 600)) for row in range(8)] for _ in range(200)]
    sizes = [plans.inputs(rows, packing.PACKED)[0]["input_ids"].numel() for rows in steps]
    assert len(set(sizes)) <= 16
    assert sum(sizes) <= 1.1 * sum(len(row["input_ids"]) for rows in steps for row in rows)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.integers(1, 300), min_size=1, max_size=12), st.integers(1, 900))
def test_every_row_is_in_one_pass_and_no_pass_is_over_its_budget(lengths, budget):
    packed, padded = batches.deal_within(lengths, budget), batches.group_by_length(lengths, 50, budget)
    for groups, size in ((packed, sum), (padded, lambda sizes: len(sizes) * max(sizes))):
        assert sorted(itertools.chain(*groups)) == list(range(len(lengths)))
        assert all(len(group) == 1 or size([lengths[row] for row in group]) <= budget for group in groups)


def test_checkpointing_is_chosen_only_for_want_of_room():
    llama_8b = AutoConfig.for_model("llama", intermediate_size=14336, num_key_value_heads=8, vocab_size=128256)
    plans = [
        memory.choose(llama_8b, free * memory.GB, torch.device("cuda"), 2, 1024, True, asked)
        for free, asked in ((60, None), (6, None), (6, False))
    ]
    assert plans == [memory.Plan(4096, False), memory.Plan(4096, True), memory.Plan(512, False)]


def test_a_cpu_with_bf16_uses_it_for_a_model_that_gains(recipes, tmp_path, monkeypatch):
    monkeypatch.setattr("hf_emonavi.engines.hardware.cpu_has_bf16", lambda: True)
    folder = tiny.save_model(tmp_path / "wide")
    (folder / "config.json").write_text(json.dumps(tiny.read_json(folder / "config.json") | {"hidden_size": 256}))
    values = {"model_name_or_path": str(folder), "train_file": [str(recipes.data)], "use_cpu": True}
    cases = [{}, {"bf16": False}, {"dtype": "float32"}, {"model_name_or_path": str(recipes.model)}]
    assert [prepare("lora", values | case, Stage()).args.mixed_precision for case in cases] == [
        "bf16",
        "no",
        "no",
        "no",
    ]
