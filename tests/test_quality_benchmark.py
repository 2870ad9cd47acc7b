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
from benchmarks.quality import bench, cases, corpora, corruption, parts, plan, results, tables, train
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
    monkeypatch.setattr(plan, "RATES", (6e-3, 1.5e-2))
    page, saved, name = tmp_path / "page.md", tmp_path / "tiny.jsonl", "tiny: language models"
    page.write_text(f"Before.\n<!-- {name} -->\nstale\n<!-- /{name} -->\nAfter.\n")
    flags = ["tiny", f"--data={folders.data}", f"--models={folders.data}", f"--results={tmp_path}", f"--page={page}"]
    command.main(flags)
    first, text = results.read(saved), page.read_text()
    table = tables.losses([CHAT], first)
    assert f"Before.\n<!-- {name} -->\n{table}\n<!-- /{name} -->\nAfter.\n" in text
    assert tables.MISSING not in table
    assert first[Job("lm", "flag")].test.loss < first[Job("lm", "start")].test.loss

    lines = saved.read_text().splitlines()
    saved.write_text(saved.read_text()[:-20])
    command.main(flags)
    assert len(saved.read_text().splitlines()) == len(lines) + 1
    assert results.read(saved) == first
    assert page.read_text() == text


def test_scoring_on_the_way_equals_stopping_there(folders):
    whole, half = (train.run(replace(CHAT, steps=steps), Job("lm", "flag"), folders) for steps in (8, 4))
    assert whole.earlier["4"] == half.test.loss != whole.test.loss


def test_a_cut_vocabulary_keeps_the_logits_of_its_tokens(folders):
    whole, cut = (bench.Bench(replace(CHAT, cut=on), folders) for on in (False, True))
    theirs, ours = (made.fresh_model().eval()(**made.collate(made.test[:1])).logits for made in (whole, cut))
    assert ours.shape[-1] < theirs.shape[-1]
    torch.testing.assert_close(ours, theirs[..., cut.vocabulary])


def test_every_part_names_development_cases_and_can_be_taken_out_and_put_back(folders):
    for part in parts.WITHOUT.values():
        assert set(part.cases) <= {case.name for case in cases.DEVELOPMENT}
        with part.patched():
            pass
    before, without, after = (train.run(CHAT, Job("lm", way), folders).test for way in ("flag", "The average", "flag"))
    assert before == after != without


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
    assert trained.test.loss < start.test.loss


@pytest.mark.parametrize("best", [(1e-2 / 64, 9.6e-3 * 4, 0.9), (1e-2, 9.6e-3, 0.5), (8e-2, 9.6e-3 / 16, 0.5)])
def test_the_sweep_finds_both_rates_and_beta1_by_the_mean_validation_loss_of_the_seeds(best):
    done = {}
    while jobs := plan.pending([CLASSES], done, ["adamw"]):
        job = jobs[0]
        settings = job.rate or 1, job.head_rate or 1, job.beta1
        loss = sum(abs(math.log(value / wanted)) for value, wanted in zip(settings, best, strict=True))
        loss *= 3 if job.seed else -1  # the first seed alone would mislead
        done[job] = Result(Score(-loss), validation=loss)
    winner = plan.winner(CLASSES, done)
    assert (winner.rate, winner.head_rate, winner.beta1) == best


def test_bursts_spoil_only_their_batches_and_only_real_labels():
    clean = torch.tensor([-100, 1, 2, 3])
    bursts = corruption.Bursts(lambda _: {"labels": clean}, classes=1000, seed=0)
    made = [bursts([])["labels"] for _ in range(corruption.PERIOD)]
    assert [at for at, labels in enumerate(made) if not labels.equal(clean)] == list(corruption.BURST)
    assert all(labels[0] == -100 for labels in made)
