import csv
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_emonavi.data.errors import UserError
from hf_emonavi.data.files import MAX_NESTING, MAX_ROW_CHARS, SEPARATORS, read_records
from hf_emonavi.data.rows import Columns, to_rows
from hf_emonavi.data.sources import load_file, load_split, load_splits

AWKWARD = [
    ["NA", "007"],
    ["null", "1.50"],
    ["None", "1e3"],
    [" padded ", 'a, b; "c" | d\te\nsecond line'],
    ["é", "TRUE"],
]


def read(path, content, columns=None, separator=None):
    columns = columns or Columns()
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(to_rows(read_records(path, columns.accepts, separator), columns, str(path)))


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
    "a.tsv": lambda cells: table(cells, "\t"),
    **{f"{n}.csv": lambda cells, by=by: table(cells, by) for n, by in enumerate(SEPARATORS)},
}


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_cells_arrive_as_typed_however_the_file_was_saved(tmp_path, name, mark, line_end):
    assert pairs(read(tmp_path / name, mark + FORMATS[name](AWKWARD).replace("\n", line_end))) == AWKWARD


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
    assert read(tmp_path / "a.csv", table([["a", "b"]]), Columns(text="response")) == [{"messages": [], "text": "b"}]


def test_plain_text_is_one_row_per_line(tmp_path):
    assert [row["text"] for row in read(tmp_path / "a.txt", "one, 1\r\n\r\n two")] == ["one, 1", " two"]


def test_a_chat_is_the_same_in_json_and_in_a_cell_and_ends_with_its_last_reply(tmp_path):
    chat = [{"role": role, "content": role * 2} for role in ("system", "user", "assistant", "user")]
    expected = [{"messages": chat[:3], "text": ""}]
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
    "other kind": ("a.xlsx", "x", "must end in one of"),
    "not UTF-8": ("a.csv", "prompt,response\né,b".encode("cp1252"), "not UTF-8"),
    "UTF-16": ("a.csv", "prompt,response\na,b".encode("utf-16"), "not UTF-8"),
    "unknown layout": ("a.csv", "mr;ref\ntext;b\n", "columns are 'mr', 'ref'. Expected 'messages'"),
    "half a layout": ("a.csv", "question,text\na,b\n", "no response column to go with 'question'"),
    "two prompts": ("a.csv", "instruction,input,output\na,b,c\n", "'instruction', 'input' could each be the prompt"),
    "repeated column": ("a.csv", "prompt,response,prompt\na,b,c\n", "'prompt' more than once"),
    "extra cell": ("a.csv", "prompt,response\na,b\nc,d,e\n", "line 3: 3 cells"),
    "missing cell": ("a.csv", "prompt,response\na,b\nrest of b\n", "line 3: 1 cells"),
    "open quote": ("a.csv", 'prompt,response\na,"b\nc,d\n', "line 2: not a valid table row"),
    "broken JSON": ("a.jsonl", GOOD + '{"prompt": ', "line 2: not valid JSON"),
    "no object": ("a.json", "[1]", "item 1: expected an object"),
    "missing field": ("a.jsonl", GOOD + '{"prompt": "a"}', "line 2: no field 'response'"),
    "not text": ("a.jsonl", GOOD + '{"prompt": "a", "response": [1]}', "line 2, field 'response': expected text"),
    "surrogate": ("a.jsonl", '{"text": "\\ud800"}', "field 'text': character 1"),
    "role": ("a.jsonl", '{"messages": [{"role": "gpt", "content": "a"}]}', "message 1: unknown role 'gpt'"),
    "tool call": ("a.jsonl", '{"messages": [{"role": "assistant", "tool_calls": [1]}]}', "'tool_calls'"),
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
        assert pairs(load_file(path, Columns())) == cells
    assert pairs(load_file(path, Columns("response", "prompt"))) == [["c", "a"]]


def test_a_dataset_of_tables_keeps_its_cells_as_typed(tmp_path):
    (tmp_path / "train.csv").write_text(table(AWKWARD[:3]))
    splits = load_splits(str(tmp_path), None)
    assert pairs(load_split(splits, "train", "name", Columns())) == AWKWARD[:3]
    with pytest.raises(UserError, match=r"no split 'dev'\. It has train"):
        load_split(splits, "dev", "name", Columns())
