"""The quality benchmark, on tiny models and made-up data."""

import csv
import json
import math
import random

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

pytest.importorskip("prodigyopt")
pytest.importorskip("schedulefree")
pytest.importorskip("matplotlib")

from prodigyopt import Prodigy

from benchmarks.quality import __main__ as command
from benchmarks.quality import cases, corruption, methods, plan, results, tables, train
from benchmarks.quality.cases import Case
from benchmarks.quality.results import Job, Result

WORDS = list("abcdefgh")
SHAPE = {"rows": 16, "batch": 4, "steps": 8, "first_rate": 1e-2, "held_out_rows": 8}
CAUSAL = Case("lm", "A tiny LM", "gpt2", "causal", "e2e", lora_rank=2, any_time=True, **SHAPE)
SEQ2SEQ = Case("t5", "A tiny T5", "t5", "seq2seq", "e2e", **SHAPE)
CLASSIFIER = Case("bert", "A tiny classifier", "bert", "classifier", "banking77", bad_batches=True, **SHAPE)


def write_data(folder):
    choose = random.Random(0).choices
    texts = [" ".join(choose(WORDS, k=3 + row % 3)) for row in range(16)]
    for name, files, header, target in (
        ("e2e", ("train", "eval"), ("mr", "ref"), lambda text: f"a b {text[0]}"),
        ("banking77", ("train", "test"), ("text", "category"), lambda text: str(text[0] < "e")),
    ):
        (folder / name).mkdir()
        for file in files:
            with (folder / name / f"{file}.csv").open("w", newline="") as lines:
                csv.writer(lines).writerows([header, *((text, target(text)) for text in texts)])
    (folder / "oasst").mkdir()
    tree = {"prompt": {"text": " ".join(choose(WORDS, k=30)), "replies": []}}
    (folder / "oasst" / "en_100_tree.jsonl").write_text(json.dumps(tree))


def write_models(folder):
    tokens = ["<pad>", "<eos>", "<mask>", *WORDS, *(f"<extra_id_{number}>" for number in range(5))]
    words = Tokenizer(models.WordLevel({token: at for at, token in enumerate(tokens)}, unk_token="<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "<eos>", "mask_token": "<mask>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)
    size = {"vocab_size": len(tokens), "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    t5 = transformers.T5Config(**size, d_kv=4, d_ff=8, num_decoder_layers=1, decoder_start_token_id=0)
    for name, model in {
        "gpt2": transformers.GPT2LMHeadModel(transformers.GPT2Config(**size)),
        "t5": transformers.T5ForConditionalGeneration(t5),
        "bert": transformers.BertForMaskedLM(transformers.BertConfig(intermediate_size=8, **size)),
    }.items():
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quality")
    write_data(folder)
    write_models(folder)
    return train.Folders(folder, folder)


def test_the_command_fills_the_page_and_repeats_only_an_unfinished_run(folders, tmp_path, monkeypatch):
    monkeypatch.setitem(cases.SUITES, "tiny", (CAUSAL,))
    monkeypatch.setattr(plan, "SEEDS", (0,))
    page, saved = tmp_path / "page.md", tmp_path / "tiny.jsonl"
    page.write_text("Before.\n<!-- headline -->\nstale\n<!-- /headline -->\nAfter.\n")
    flags = ["tiny", *(f"--{flag}={folders.data}" for flag in ("data", "models")), f"--results={tmp_path}"]
    command.main([*flags, f"--page={page}"])
    first, text = results.read(saved), page.read_text()
    assert not plan.pending([CAUSAL], first)
    assert f"Before.\n<!-- headline -->\n{tables.headline([CAUSAL], first)}\n<!-- /headline -->\nAfter.\n" in text
    assert tables.MISSING not in tables.headline([CAUSAL], first) + tables.any_time([CAUSAL], first)
    assert page.with_suffix(".png").read_bytes().startswith(b"\x89PNG")

    lines = saved.read_text().splitlines()
    saved.write_text(saved.read_text()[:-20])
    command.main([*flags, f"--page={page}"])
    assert len(saved.read_text().splitlines()) == len(lines) + 1
    assert results.read(saved) == first
    assert page.read_text() == text


def test_measuring_on_the_way_equals_stopping_there(folders):
    whole, half = (train.run(CAUSAL, Job("lm", "emonavi", steps), folders) for steps in (8, 4))
    assert whole.earlier["4"] == half.loss != whole.loss


@pytest.mark.parametrize("case", [SEQ2SEQ, CLASSIFIER], ids=lambda case: case.kind)
def test_training_lowers_the_loss_and_moves_that_on_unrelated_text(folders, case):
    still, trained = (train.run(case, Job(case.name, "adamw", 24, rate), folders) for rate in (1e-12, 1e-2))
    assert trained.loss < still.loss
    assert still.unrelated_after == pytest.approx(still.unrelated_before, abs=1e-4)
    assert trained.unrelated_after != pytest.approx(trained.unrelated_before, abs=1e-3)


@pytest.mark.parametrize("best", [1e-5, 1e-2, 1e-1])
def test_the_sweep_goes_on_until_its_best_rate_is_inside(best):
    done = {}
    while jobs := plan.pending([SEQ2SEQ], done):
        done[jobs[0]] = Result(1 + abs(math.log((jobs[0].rate or 1) / best)), 0, 1, 1, {}, "")
    tried = plan.swept(SEQ2SEQ, SEQ2SEQ.steps, done)
    assert plan.best_rate(SEQ2SEQ, SEQ2SEQ.steps, done) == best
    assert min(tried) < best < max(tried)


def test_bursts_spoil_only_their_batches_and_only_real_labels():
    clean = torch.tensor([-100, 1, 2, 3])
    bursts = corruption.Bursts(lambda _: {"labels": clean}, classes=1000, seed=0)
    made = [bursts([])["labels"] for _ in range(corruption.PERIOD)]
    assert [at for at, labels in enumerate(made) if not labels.equal(clean)] == list(corruption.BURST)
    assert all(labels[0] == -100 for labels in made)


def test_prodigy_on_one_buffer_is_prodigy():
    def trained(build):
        torch.manual_seed(0)
        net, inputs = torch.nn.Linear(4, 3), torch.randn(8, 4)
        optimizer = build(net.parameters())
        for _ in range(60):
            net.zero_grad()
            net(inputs).square().mean().backward()
            optimizer.step()
        return net.state_dict()

    plain = trained(lambda weights: Prodigy(weights, use_bias_correction=True, safeguard_warmup=True))
    torch.testing.assert_close(trained(methods.FlatProdigy), plain)
