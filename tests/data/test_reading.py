import csv
import datetime
import gzip
import io
import json

import datasets
import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.templates import said
from hf_emonavi import cli
from hf_emonavi.data import files
from hf_emonavi.data.layouts import Columns
from hf_emonavi.data.paths import File, dataset_splits
from hf_emonavi.data.reading import read_rows
from hf_emonavi.data.records import MAX_NESTING, MAX_ROW_CHARS
from hf_emonavi.data.sources import load_source
from hf_emonavi.data.tables import SEPARATORS
from hf_emonavi.errors import UserError

AWKWARD = [
    ["NA", "007"],
    ["null", "1.50"],
    ["None", "1e3"],
    [" padded ", 'a, b; "c" | d\te\nsecond line'],
    ["é", "TRUE"],
]


def read(path, content, columns=None, separator=None, note=print):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [row for _, row in read_rows([File(path)], columns or Columns(), separator, note)]


def pairs(rows):
    return [[message["content"] for message in row["messages"]] for row in rows]


def table(cells, separator=",", header=("prompt", "response")):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows([header, *cells])
    return text.getvalue()


def objects(cells):
    return [{"prompt": prompt, "response": response} for prompt, response in cells]


FORMATS = {
    "a.jsonl": lambda cells: "".join(json.dumps(row) + "\n" for row in objects(cells)),
    "a.json": lambda cells: json.dumps(objects(cells), indent=1, ensure_ascii=False),
    "lines.json": lambda cells: "".join(json.dumps(row) + "\n" for row in objects(cells)),
    "list.jsonl": lambda cells: json.dumps(objects(cells), indent=1),
    "key.json": lambda cells: json.dumps({"version": 2, "data": objects(cells)}),
    "indented.json": lambda cells: json.dumps({"tags": [{"a": 1}], "data": objects(cells)}, indent=1),
    "excel.txt": lambda cells: table(cells, "\t"),
    "a.tsv": lambda cells: table(cells, "\t"),
    **{f"{n}.csv": lambda cells, by=by: table(cells, by) for n, by in enumerate(SEPARATORS)},
}


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_cells_arrive_as_typed_however_the_file_was_saved(tmp_path, name, encoding, line_end):
    content = FORMATS[name](AWKWARD).replace("\n", line_end).encode(encoding)
    assert pairs(read(tmp_path / name, content)) == AWKWARD
    assert pairs(read(tmp_path / f"{name}.gz", gzip.compress(content))) == AWKWARD


def workbook(**sheets):
    book, saved = openpyxl.Workbook(), io.BytesIO()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(saved)
    return saved.getvalue()


def test_a_workbook_gives_its_first_sheet_of_rows_and_names_the_others(tmp_path):
    typed = [[7, 0.1 + 0.2], [datetime.datetime(2024, 2, 1), True]]
    header = ["Prompt", "Response"]
    content = workbook(
        about=[["Notes"]], train=[["Title"], [], header, *AWKWARD, [], *typed], test=[header, ["a", "b"]]
    )
    notes = []
    assert pairs(read(tmp_path / "a.xlsx", content, note=notes.append)) == [
        *AWKWARD,
        ["7", "0.3"],
        ["2024-02-01", "TRUE"],
    ]
    assert "reading the sheet 'train'; not 'about', 'test'" in notes[0]


def test_an_error_in_a_workbook_is_no_answer(tmp_path):
    notes = []
    content = workbook(rows=[["prompt", "response"], ["a", "#N/A"], ["b", "c"]])
    assert pairs(read(tmp_path / "a.xlsx", content, note=notes.append)) == [[], ["b", "c"]]
    assert "#N/A in B2" in notes[0]
    assert "is left out (first at" in notes[1]


def test_limits_apply_after_decompression(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_PARSED_CHARS", 1000)
    with pytest.raises(UserError, match="1,000 characters at most"):
        read(tmp_path / "a.json.gz", gzip.compress(json.dumps(objects([["a", "b"]] * 100)).encode()))
    monkeypatch.setattr("hf_emonavi.data.tables.MAX_SHEET_BYTES", 1000)
    with pytest.raises(UserError, match="unpacks to more than 1,000 bytes"):
        read(tmp_path / "a.xlsx", workbook(train=[["text"]] * 100))


cell = st.text(st.characters(codec="utf-8", exclude_characters="\r\0"), min_size=1).filter(str.strip)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.lists(cell, min_size=2, max_size=2), min_size=1, max_size=5), st.sampled_from(sorted(FORMATS)))
def test_any_cells_survive_any_format(tmp_path_factory, cells, name):
    assert pairs(read(tmp_path_factory.getbasetemp() / name, FORMATS[name](cells))) == cells


def test_json_numbers_and_booleans_are_read_as_their_text(tmp_path):
    lines = '{"prompt": 1.50, "response": "four"}\n{"prompt": true, "response": 4}\n{"prompt": 1E3, "response": -0}'
    assert pairs(read(tmp_path / "a.jsonl", lines)) == [["1.50", "four"], ["true", "4"], ["1E3", "-0"]]


def test_a_title_empty_rows_and_empty_columns_change_nothing(tmp_path):
    content = "Export, March;;\n;;\n\n Question ;ANSWER;\na;b;\n;;\n\nc;d;\n"
    assert pairs(read(tmp_path / "a.csv", content)) == [["a", "b"], ["c", "d"]]


def test_spaces_after_the_separator_are_layout_if_the_header_has_them(tmp_path):
    assert pairs(read(tmp_path / "a.csv", 'prompt, response\na, "b, c"\n')) == [["a", "b, c"]]


def test_named_columns_and_separator(tmp_path):
    assert pairs(read(tmp_path / "a.csv", "ref:mr:text\nb:a:c\n", Columns("mr", "ref"), ":")) == [["a", "b"]]
    assert read(tmp_path / "a.csv", table([["a", "b"]]), Columns(text="response")) == [
        {"messages": [], "text": "b", "label": ""}
    ]


def test_plain_text_is_one_row_per_line(tmp_path):
    assert [row["text"] for row in read(tmp_path / "a.txt", "one, 1\r\n\r\n two")] == ["one, 1", " two"]


def test_a_chat_is_the_same_in_json_and_in_a_cell_and_ends_with_its_last_reply(tmp_path):
    chat = [{"role": role, "content": role * 2} for role in ("system", "user", "assistant", "user")]
    expected = [{"messages": chat[:3], "text": "", "label": ""}]
    assert read(tmp_path / "a.jsonl", json.dumps({"messages": chat})) == expected
    assert read(tmp_path / "a.csv", table([[json.dumps(chat)]], header=["messages"])) == expected


def nested(depth):
    return '{"prompt": "a", "response": "b", "extra": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"


def test_nesting_up_to_the_limit_is_read(tmp_path):
    assert pairs(read(tmp_path / "a.jsonl", nested(MAX_NESTING))) == [["a", "b"]]


GOOD = '{"prompt": "a", "response": "b"}\n'
REFUSED = {
    "empty": ("a.jsonl", "\n", "has no rows"),
    "header only": ("a.csv", "prompt,response\n", "has no rows"),
    "other kind": ("a.docx", "x", "must end in one of"),
    "not a workbook": ("a.xlsx", "x", "not a readable Excel workbook"),
    "cut gzip": ("a.jsonl.gz", gzip.compress(GOOD.encode())[:-9], "not a whole gzip file"),
    "long packed line": ("a.txt.gz", gzip.compress(b"b" * (MAX_ROW_CHARS + 1)), "line 1: longer than the limit"),
    "two lists": ("a.json", '{"train": [{"text": "a"}], "test": [{"text": "b"}]}', "'train', 'test' could each"),
    "stray quotes": (
        "a.tsv",
        'text\tlabel\na\tx\n"Great, I said\ty\nb\tx\nthe 27"\ty\nc\tx\n',
        "line 3: a quote opens here and closes on line 5",
    ),
    "not Parquet": ("a.parquet", "x", "not a readable Parquet file"),
    "mixed": (
        "a.jsonl",
        '{"text": "a"}\n{"text": "b", "label": "c"}',
        "line 2: its fields 'text', 'label' are another",
    ),
    "not UTF-8": ("a.csv", "prompt,response\né,b".encode("cp1252"), "not UTF-8"),
    "unknown layout": ("a.csv", "mr;ref\ntext;b\n", "columns are 'mr', 'ref'. Expected 'messages'"),
    "half a layout": ("a.csv", "question,text\na,b\n", "no response column to go with 'question'"),
    "two prompts": ("a.csv", "question,prompt,output\na,b,c\n", "'question', 'prompt' could each be the prompt"),
    "repeated column": ("a.csv", "prompt,response,prompt\na,b,c\n", "'prompt' more than once"),
    "extra cell": ("a.csv", "prompt,response\na,b\nc,d,e\n", "line 3: 3 cells"),
    "missing cell": ("a.csv", "prompt,response\na,b\nrest of b\n", "line 3: 1 cells"),
    "open quote": ("a.csv", 'prompt,response\na,"b\nc,d\n', "line 2: not a valid table row"),
    "broken JSON": ("a.jsonl", GOOD + '{"prompt": ', "line 2: not valid JSON"),
    "no object": ("a.json", "[1]", "item 1: expected an object"),
    "missing field": ("a.jsonl", GOOD + '{"prompt": "a"}', "line 2: no field 'response'"),
    "not text": ("a.jsonl", GOOD + '{"prompt": "a", "response": [1]}', "line 2, field 'response': expected text"),
    "surrogate": ("a.jsonl", '{"text": "\\ud800"}', "field 'text': character 1"),
    "role": ("a.jsonl", '{"messages": [{"role": "cat", "content": "a"}]}', "message 1: unknown role 'cat'"),
    "tool call": (
        "a.jsonl",
        '{"messages": [{"role": "assistant", "tool_calls": [1]}]}',
        "'tool_calls': expected a call",
    ),
    "arguments": (
        "a.jsonl",
        '{"messages": [{"role": "assistant", "function_call": {"name": "f", "arguments": "{a"}}]}',
        "the arguments of 'f': not valid JSON",
    ),
    "image": ("a.jsonl", '{"prompt": [{"type": "image_url"}], "response": "b"}', "a part of type 'image_url'"),
    "weight": ("a.jsonl", '{"messages": [{"role": "assistant", "content": "a", "weight": 0.5}]}', "must be 0 or 1"),
    "deep": ("a.jsonl", nested(MAX_NESTING + 1), "nested more than 32"),
    "very deep": ("a.jsonl", nested(100_000), "nested more than 32"),
    "long line": ("a.txt", "a\n" + "b" * (MAX_ROW_CHARS + 1), "line 2: longer than the limit"),
    "long value": ("a.json", json.dumps([{"text": "b" * (MAX_ROW_CHARS + 1)}]), "field 'text': longer than the limit"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(tmp_path, case):
    name, content, cause = REFUSED[case]
    with pytest.raises(UserError) as refusal:
        read(tmp_path / name, content)
    assert cause in str(refusal.value)
    assert name in str(refusal.value)


def test_the_cache_follows_the_content_and_the_columns(tmp_path):
    path = tmp_path / "a.csv"
    for cells in ([["a", "b"]], [["a", "c"]]):
        path.write_text(table(cells))
        assert pairs(load_source([File(path)], Columns()).each()) == cells
    assert pairs(load_source([File(path)], Columns("response", "prompt")).each()) == [["c", "a"]]


def test_a_dataset_of_tables_keeps_its_cells_as_typed(tmp_path):
    (tmp_path / "train.csv").write_text(table(AWKWARD[:3]))
    assert pairs(load_source(dataset_splits(str(tmp_path), None)["train"], Columns()).each()) == AWKWARD[:3]


SYSTEM, ASK, REPLY = "Be brief.", "Translate.\n\nchat", "cat"


@pytest.mark.parametrize(
    "record",
    [
        {"system": SYSTEM, "Instruction": "Translate.", "Input": "chat", "Output": REPLY},
        {"SYSTEM": SYSTEM, "instruction": ASK, "input": "", "output": REPLY},
        {"system": SYSTEM, "input": ASK, "output": REPLY},
        {"system": SYSTEM, "conversations": [{"from": "human", "value": ASK}, {"from": "gpt", "value": REPLY}]},
        {"prompt": [said("system", SYSTEM), said("user", ASK)], "completion": [said("assistant", REPLY)]},
        {"system": SYSTEM, "prompt": [said("user", ASK)], "completion": REPLY, "label": True},
        {
            "messages": [
                said("system", SYSTEM),
                said("user", [{"type": "text", "text": ASK[:4]}, {"type": "text", "text": ASK[4:]}]),
                said("assistant", REPLY, weight=1, tool_calls=None),
            ]
        },
    ],
)
def test_one_exchange_is_the_same_in_every_layout(tmp_path, record):
    turns = zip(("system", "user", "assistant"), (SYSTEM, ASK, REPLY), strict=True)
    messages = [{"role": role, "content": content} for role, content in turns]
    assert read(tmp_path / "a.jsonl", json.dumps(record)) == [{"messages": messages, "text": "", "label": ""}]


def test_an_alpaca_input_is_read_even_if_the_first_row_has_none(tmp_path):
    lines = '{"instruction": "a", "output": "b"}\n{"instruction": "a", "input": "c", "output": "b"}'
    assert pairs(read(tmp_path / "a.jsonl", lines)) == [["a", "b"], ["a\n\nc", "b"]]


def shown(capsys, *argv):
    assert cli.main(["data", *map(str, argv)]) == 0
    printed = capsys.readouterr()
    return [json.loads(line) for line in printed.out.splitlines()], printed.err


def test_the_data_command_prints_rows_and_a_summary(tmp_path, capsys):
    path = tmp_path / "a.csv"
    path.write_text("Text,Category\nNA,007\nno label,\nb, x \n")
    rows, summary = shown(capsys, path)
    assert rows == [{"text": "NA", "label": "007"}, {"text": "b", "label": "x"}]
    assert "2 rows, with 2 labels ('x', '007'); 1 more left out" in summary
    assert shown(capsys, path, "--text_column", "text")[0] == [{"text": text} for text in ("NA", "no label", "b")]


def test_parquet_and_saved_datasets_give_the_names_of_their_classes(tmp_path, capsys):
    rows = datasets.Dataset.from_dict({"text": ["NA", "007", "c"], "label": [1, 0, -1]})
    rows = rows.cast_column("label", datasets.ClassLabel(names=["no", "yes"]))
    rows.to_parquet(tmp_path / "a.parquet")
    rows.save_to_disk(tmp_path / "one")
    datasets.DatasetDict(train=rows).save_to_disk(tmp_path / "splits")
    for name in ("a.parquet", "one", "splits"):
        assert shown(capsys, tmp_path / name)[0] == [{"text": "NA", "label": "yes"}, {"text": "007", "label": "no"}]
    assert cli.main(["data", str(tmp_path / "splits"), "--dataset_train_split", "dev"]) == 1
    assert "no split 'dev'. It has train" in capsys.readouterr().err
