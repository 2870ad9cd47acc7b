"""The quality benchmark, on tiny models and made-up data."""

import csv
import json
import math
import random
from dataclasses import replace

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from benchmarks.quality import __main__ as command
from benchmarks.quality import bench, cases, corpora, corruption, plan, results, tables, train
from benchmarks.quality.cases import Case
from benchmarks.quality.results import Job, Result, Score

WORDS = list("abcdefgh")
SHAPE = {"rows": 16, "batch": 4, "steps": 8, "first_rate": 1e-2, "bf16": False}
CHAT = Case("lm", "tiny/gpt2", "chat", "e2e", lora_rank=2, **SHAPE)
SEQ2SEQ = Case("t5", "tiny/t5", "seq2seq", "e2e", **SHAPE)
CLASSES = Case("bert", "tiny/bert", "classes", "banking77", **SHAPE)


def write_data(folder):
    choose = random.Random(0).choices
    for name, files, header, target in (
        ("e2e", ("train", "eval"), ("mr", "ref"), lambda text: f"a b {text[0]}"),
        ("banking77", ("train", "test"), ("text", "category"), lambda text: str(text[0] < "b")),
    ):
        (folder / name).mkdir()
        for file in files:
            texts = [" ".join(choose(WORDS, k=4 + row % 3)) for row in range(18)] * 2
            with (folder / name / f"{file}.csv").open("w", newline="") as lines:
                csv.writer(lines).writerows([header, *((text, target(text)) for text in texts)])
    (folder / "oasst").mkdir()
    tree = {"prompt": {"text": "a", "replies": [{"text": " ".join(choose(WORDS, k=50)), "replies": []}]}}
    (folder / "oasst" / "en_100_tree.jsonl").write_text(json.dumps(tree))


def write_models(folder):
    tokens = ["<pad>", "<eos>", "<mask>", *WORDS, *(f"<extra_id_{number}>" for number in range(8))]
    words = Tokenizer(models.WordLevel({token: at for at, token in enumerate(tokens)}, unk_token="<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "<eos>", "mask_token": "<mask>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)
    size = {"vocab_size": len(tokens), "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    t5 = transformers.T5Config(**size, d_kv=4, d_ff=8, num_decoder_layers=1, decoder_start_token_id=0)
    for name, model in {
        "gpt2": transformers.GPT2LMHeadModel(transformers.GPT2Config(**size, bos_token_id=1, eos_token_id=1)),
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
    return bench.Folders(folder, folder)


def test_the_command_fills_the_page_and_repeats_only_an_unfinished_run(folders, tmp_path, monkeypatch):
    monkeypatch.setitem(cases.SUITES, "tiny", (CHAT,))
    monkeypatch.setattr(plan, "RATES", (6e-3, 3e-2))
    page, saved = tmp_path / "page.md", tmp_path / "tiny.jsonl"
    page.write_text("Before.\n<!-- language models -->\nstale\n<!-- /language models -->\nAfter.\n")
    flags = ["tiny", f"--data={folders.data}", f"--models={folders.data}", f"--results={tmp_path}", f"--page={page}"]
    command.main([*flags, "--stages", "sweep", "ours"])
    first, text = results.read(saved), page.read_text()
    table = tables.language_models([CHAT], first)
    assert f"Before.\n<!-- language models -->\n{table}\n<!-- /language models -->\nAfter.\n" in text
    assert tables.MISSING not in table
    assert first[Job("lm", "recipe")].last.loss < first[Job("lm", "start")].last.loss

    lines = saved.read_text().splitlines()
    saved.write_text(saved.read_text()[:-20])
    command.main([*flags, "--stages", "sweep", "ours"])
    assert len(saved.read_text().splitlines()) == len(lines) + 1
    assert results.read(saved) == first
    assert page.read_text() == text


def test_scoring_on_the_way_equals_stopping_there(folders):
    whole, half = (train.run(replace(CHAT, steps=steps), Job("lm", "flag"), folders) for steps in (8, 4))
    assert whole.earlier["4"] == half.last.loss != whole.last.loss


def test_the_score_is_the_models_own_loss(folders):
    made = bench.Bench(CHAT, folders)
    model = made.fresh_model().eval()
    assert made.score(model, made.test).loss == pytest.approx(model(**made.collate(made.test)).loss.item(), abs=1e-5)


def test_rows_with_one_input_are_never_both_chosen_by_and_scored(folders):
    _, validation, test = corpora.e2e_related(folders.data)
    assert (len(validation), len(test)) == (12, 24)
    assert not dict(validation).keys() & dict(test).keys()


@pytest.mark.parametrize("case", [SEQ2SEQ, CLASSES], ids=lambda case: case.task)
def test_adamw_lowers_the_loss(folders, case):
    start, trained = (train.run(case, Job(case.name, method, 1e-2, 1e-2), folders) for method in ("start", "adamw"))
    assert trained.best.loss < start.last.loss


@pytest.mark.parametrize("best", [(1e-2 / 64, 0.0128 * 4), (1e-2, 0.0128), (8e-2, 0.0128 / 16)])
def test_the_sweep_brackets_both_rates_by_the_validation_loss_alone(best):
    done = {}
    while jobs := plan.pending([CLASSES], done, ["sweep"]):
        rates = jobs[0].rate or 1, jobs[0].head_rate or 1
        loss = sum(abs(math.log(rate / wanted)) for rate, wanted in zip(rates, best, strict=True))
        done[jobs[0]] = Result(Score(-loss), Score(-loss), validation={"8": loss})
    winner = plan.winner(CLASSES, done, plan.last)
    assert (winner.rate, winner.head_rate) == best
    assert {replace(winner, rate=winner.rate * 2), replace(winner, head_rate=winner.head_rate / 4)} <= done.keys()


def test_bursts_spoil_only_their_batches_and_only_real_labels():
    clean = torch.tensor([-100, 1, 2, 3])
    bursts = corruption.Bursts(lambda _: {"labels": clean}, classes=1000, seed=0)
    made = [bursts([])["labels"] for _ in range(corruption.PERIOD)]
    assert [at for at, labels in enumerate(made) if not labels.equal(clean)] == list(corruption.BURST)
    assert all(labels[0] == -100 for labels in made)
