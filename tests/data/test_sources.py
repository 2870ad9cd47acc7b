"""Several files, folders, labels, and what the user is told."""

import json
import logging
import sys
from collections import Counter

import pytest

from benchmarks.templates import CHATS, said, shipped
from hf_emonavi import cli
from hf_emonavi.data.corpus import read_sources
from hf_emonavi.data.examples import column
from hf_emonavi.data.labels import classes, keep_numbering
from hf_emonavi.data.options import DataOptions
from hf_emonavi.errors import UserError
from hf_emonavi.tasks.classification import Classification
from hf_emonavi.training.options import parse
from tests.support import tiny
from tests.support.corpora import corpus_of


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content, encoding="utf-8")
    return folder


def texts(*names, **options):
    sources = read_sources(DataOptions(train_file=list(map(str, names)), **options))
    return [[row["text"] for row in source.each()] for source in sources if source]


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("hf_emonavi.data"), "propagate", True)
    return caplog


def test_every_file_of_a_folder_of_texts_is_a_whole_document(tmp_path, log):
    names = ["billing.txt", "dev-setup.txt", "faq.txt", "more/test.md", "training-guide.txt"]
    write(tmp_path, {name: f"{name}\n\nline two" for name in names} | {"scan.pdf": "x", ".git/a.txt": "x"})
    assert texts(tmp_path) == [[f"{name}\n\nline two" for name in names]]
    assert "not reading 'scan.pdf'" in log.text


def test_a_folder_of_tables_keeps_its_splits_and_names_every_file_that_is_not_read(tmp_path, log):
    write(tmp_path, {f"{name}.csv": f"text\n{name}\n" for name in ("train-1", "train-2", "dev", "test", "extra")})
    assert texts(tmp_path) == [["train-1", "train-2"], ["dev"]]
    assert "'extra.csv'" in log.text
    assert "'test.csv'" in log.text


def test_files_whose_topics_look_like_splits_are_not_skipped(tmp_path):
    write(tmp_path, {f"{name}.csv": "text\na\n" for name in ("billing", "blood_test", "train_tickets")})
    with pytest.raises(UserError, match="only some are named like splits"):
        texts(tmp_path)


def test_files_and_patterns_add_up_and_each_file_counts_once(tmp_path):
    write(tmp_path, {"a.csv": "text\na", "b1.jsonl": '{"sentence": "b1"}', "b2.txt": "b2", "c[1].txt": "c"})
    a, pattern, c = (str(tmp_path / name) for name in ("a.csv", "b*", "c[1].txt"))
    names = parse("lora", ["--train_file", a, "--train_file", pattern, c, a])["train_file"]
    assert texts(*names) == [["a", "b1", "b2", "c"]]


@pytest.mark.parametrize(
    ("names", "options", "cause"),
    [
        (["a.txt", "z*.txt"], {}, "no file matches"),
        (["a.txt", "chat.csv"], {}, r"chat.csv, line 2 is a chat, but .*a.txt, line 1 is plain text"),
        (["a.txt"], {"dataset_eval_split": "dev"}, "no split 'dev'"),
        (["a.txt"], {"dataset_config": "en"}, "is for a dataset"),
        (["chat.csv"], {"prompt_column": "ask"}, "no column 'ask'"),
    ],
)
def test_a_name_that_matches_nothing_and_files_for_two_tasks_are_refused(tmp_path, names, options, cause):
    write(tmp_path, {"a.txt": "a", "chat.csv": "prompt,response\na,b"})
    with pytest.raises(UserError, match=cause):
        texts(*(tmp_path / name for name in names), **options)


def test_an_ignored_field_is_named_in_whichever_row_and_on_every_run(tmp_path, log):
    plain = {"messages": [said("user", "a"), said("assistant", "b")]}
    odd = {"messages": [said("user", "a", mood="glad"), said("assistant", "b"), said("user", "c")], "rejected": "d"}
    path = tiny.write_rows(tmp_path / "a.jsonl", [plain] * 1500 + [odd] * 2)
    for _ in range(2):
        log.clear()
        texts(path)
        for what in ("'mood' of user messages is ignored", "'rejected' is ignored", "after a chat's last reply"):
            assert log.text.count(what) == 1
        assert log.text.count("line 1501") == 3


def test_rows_without_tools_keep_the_digest_that_released_runs_recorded(tmp_path):
    path = write(tmp_path, {"a.csv": "system,prompt,response\nBe brief.,é?,1.50\n,a,\n"}) / "a.csv"
    assert read_sources(DataOptions(train_file=[path]))[0].identity() == "2 rows with digest 3de318939286b501"


def test_spellings_of_a_label_are_one_class_and_a_trained_head_keeps_its_numbers(tmp_path):
    assert classes({"Spam": 1, "spam": 2, "1.0": 3, "1": 1, "1.00E+01": 1, "１": 1, "10": 1, "007": 1}, "a") == [
        "spam",
        "1",
        "10",
        "007",
    ]
    labels = keep_numbering(["negative", "positive"], ["POSITIVE", "NEGATIVE"])
    path = write(tmp_path, {"a.csv": "text,label\nred,positive\ncat,Negative\n"}) / "a.csv"
    corpus = corpus_of(tiny.make_tokenizer(), Classification(tuple(labels)), train_file=[path], eval_file=[path])
    assert (labels, corpus.train["target"][:]) == (["POSITIVE", "NEGATIVE"], [[0], [1]])


def test_quantities_are_not_classes(log):
    log.set_level(logging.INFO, "hf_emonavi.data")
    for counts in ({f"{n / 7:.3f}": 50 for n in range(30)}, {str(100 * n): 1 for n in range(30)}):
        with pytest.raises(UserError, match="30 different numbers"):
            classes(counts, "a")
    assert len(classes({str(n): 50 for n in range(77)}, "a")) == 77
    assert len(classes({"0.5": 9, "1.5": 9}, "a")) == 2
    assert "are classes, in no order" in log.text


def test_rows_that_share_their_opening_stay_on_one_side_of_the_split(tmp_path):
    def chat(tree, depth):
        turns = [[said("user", f"ask {tree} {turn}"), said("assistant", f"{depth}")] for turn in range(depth)]
        return {"messages": [said("system", f"rule {depth}"), *(message for turn in turns for message in turn)]}

    path = tiny.write_rows(tmp_path / "a.jsonl", [chat(tree, depth) for depth in (1, 2, 3) for tree in range(40)])
    tokenizer = tiny.make_tokenizer(shipped()["qwen3"])  # It makes a sequence of each reply.
    corpus = corpus_of(tokenizer, train_file=[path])
    train, held = (
        {text.split("ask ")[1].split()[0] for text in tokenizer.decode(part["input_ids"][:])}
        for part in (corpus.train, corpus.held_out)
    )
    assert held
    assert not held & train
    assert len(column(corpus.held_out, "group")) == 6 * len(held)


def test_weights_repeat_or_thin_each_files_rows_after_some_are_held_out(tmp_path):
    write(tmp_path, {f"{word}.txt": "".join(f"{word} {n}\n" for n in range(100)) for word in ("red", "cat")})
    names, tokenizer = [tmp_path / "red.txt", tmp_path / "cat.txt"], tiny.make_tokenizer()
    plain, mixed = (corpus_of(tokenizer, train_file=names, train_weights=weights) for weights in (None, [3, 0.5]))
    assert mixed.held_out["input_ids"][:] == plain.held_out["input_ids"][:]
    before, after = (Counter(tokenizer.decode(corpus.train["input_ids"][:])) for corpus in (plain, mixed))
    assert {after[text] for text in before if text.startswith("red")} == {3}
    assert [after[text] for text in before if text.startswith("cat")][:4] == [1, 0, 1, 0]
    assert after.keys() <= before.keys()
    with pytest.raises(UserError, match="one number for each"):
        DataOptions(train_file=names, train_weights=[1])


def test_the_data_command_shows_the_trained_text_without_weights(tmp_path, capsys, monkeypatch):
    model = tiny.save_model(tmp_path / "model")
    (model / "model.safetensors").unlink()
    template = write(tmp_path, {"a.jinja": tiny.CHAT_TEMPLATE}) / "a.jinja"
    long = {"messages": [said("user", "\x1b[2J"), said("assistant", "red " * 200)]}
    path = tiny.write_rows(tmp_path / "a.jsonl", [CHATS["Multi-turn"], long])
    argv = ["data", str(path), "--model_name_or_path", str(model), "--chat_template", str(template), "--last_turn_only"]
    capsys.readouterr()  # Saving a model imports DeepSpeed, which prints.
    assert cli.main(argv) == 0
    printed = capsys.readouterr()
    prompt = "<start>user\nQuestion one?<end>\n<start>assistant\nAnswer one.<end>\n<start>user\nQuestion two?<end>\n"
    assert json.loads(printed.out.splitlines()[0]) == {
        "pieces": [
            {"text": f"{prompt}<start>assistant\n", "trained": False},
            {"text": "Answer two.<end><eos>", "trained": True},
        ]
    }
    assert "2 rows; 1 cut at --max_length 128" in printed.err
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert cli.main(argv) == 0
    coloured = capsys.readouterr().out
    assert "assistant\n\x1b[32mAnswer two.<end><eos>\x1b[0m" in coloured
    assert "\x1b[2J" not in coloured
    assert cli.main([*argv, "--chat_template", "smollm2"]) == 0
    assert "<|im_end|>, which is no token" in capsys.readouterr().err
    assert "no token" not in printed.err
    labelled = tiny.write_rows(tmp_path / "b.jsonl", [{"text": "red", "label": "a"}, {"text": "cat", "label": "b"}])
    assert cli.main(["data", str(labelled), "--model_name_or_path", str(model)]) == 0
    assert "cat\nlabel: \x1b[32mb\x1b[0m" in capsys.readouterr().out
