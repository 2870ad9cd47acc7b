"""Rows of our own, in the layouts of common public sets."""

import json

import datasets
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_emonavi.errors import UserError
from tests.data.rows import rows_of, source_of

SHARED = {"user": "human", "assistant": "gpt"}


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def shared(*messages):
    return [{"from": SHARED.get(one["role"], one["role"]), "value": one["content"]} for one in messages]


def in_every_format(folder, record, **columns):
    """The one row that the record gives as JSON, as Parquet, and as pandas and `datasets` write it to CSV."""
    dataset = datasets.Dataset.from_list([record])
    dataset.to_parquet(folder / "a.parquet")
    dataset.to_csv(folder / "numpy.csv")
    pandas.DataFrame([record]).to_csv(folder / "python.csv", index=False)
    (row,) = rows_of(folder / "a.jsonl", [record], **columns)
    for name in ("a.parquet", "numpy.csv", "python.csv"):
        assert rows_of(folder / name, **columns) == [row], name
    return row


OPENING = [said("user", "Tea?"), said("assistant", "Which?"), said("user", "Pick one.\n\ngreen, black")]
GOOD, BAD = said("assistant", "Green."), said("assistant", "It's late.")
TYPED = "\n\nHuman: Tea?\n\nAssistant: Which?\n\nHuman: Pick one.\n\ngreen, black\n\nAssistant: "
PAIRS = {
    "UltraFeedback": {
        "prompt": "Tea?",
        "prompt_id": "9f",
        "chosen": [*OPENING, GOOD],
        "rejected": [*OPENING, BAD],
        "messages": [*OPENING, GOOD],
        "score_chosen": 8.0,
        "score_rejected": 3.5,
    },
    "HH-RLHF": {"chosen": TYPED + "Green.", "rejected": TYPED + "It's late."},
    "LLaMA-Factory's ShareGPT": {
        "conversations": shared(*OPENING),
        "chosen": shared(GOOD)[0],
        "rejected": shared(BAD)[0],
    },
    "LLaMA-Factory's Alpaca": {
        "instruction": "Pick one.",
        "input": "green, black",
        "history": [["Tea?", "Which?"]],
        "chosen": "Green.",
        "rejected": "It's late.",
    },
    "TRL": {"prompt": OPENING, "chosen": [GOOD], "rejected": [BAD]},
    "whole chats": {"chosen": [*OPENING, GOOD], "rejected": [*OPENING, BAD]},
    "whole chats beside messages": {
        "messages": [*OPENING, GOOD],
        "chosen": [*OPENING, GOOD],
        "rejected": [*OPENING, BAD],
    },
}


@pytest.mark.parametrize("layout", PAIRS)
def test_pairs_give_the_same_chats_whichever_column_is_trained(tmp_path, layout):
    context = [OPENING[0], OPENING[1] | {"weight": 0}, OPENING[2]]
    record = PAIRS[layout]
    if "history" in record:  # NumPy prints a list of lists as code.
        record = record | {"history": json.dumps(record["history"])}
    row = in_every_format(tmp_path, record)
    assert (row["messages"], row["rejected"]) == ([*context, GOOD], [*context, BAD])
    for column, reply in (("chosen", GOOD), ("rejected", BAD)):
        assert rows_of(tmp_path / "a.jsonl", [PAIRS[layout]], response=column)[0]["messages"] == [*context, reply]


def test_naming_the_column_of_a_pairs_chat_changes_nothing(tmp_path):
    path, record = tmp_path / "a.jsonl", PAIRS["LLaMA-Factory's ShareGPT"]
    assert rows_of(path, [record], prompt="conversations") == rows_of(path)


words = st.text("ab :\n'\"{[", min_size=1).map(str.strip).filter(bool)


@given(st.lists(st.tuples(words, words), min_size=1, max_size=4))
def test_any_transcript_gives_back_its_turns(tmp_path_factory, turns):
    for form in ("\n\nHuman: {}\n\nAssistant: {}", "USER: {}\n\n\nASSISTANT: {} <|endoftext|>\n\n\n"):
        record = {"chat": "".join(form.format(*turn) for turn in turns)}
        (row,) = rows_of(tmp_path_factory.getbasetemp() / "chat.jsonl", [record])
        assert [message["content"] for message in row["messages"]] == [text for turn in turns for text in turn]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"id": "t0.1", "system_prompt": "Be brief.", "question": "Tea?", "response": "No."}, ["Be brief.", "Tea?"]),
        ({"id": "t0.2", "system_prompt": "", "question": "Tea?", "response": "No."}, ["Tea?"]),
        (
            {"instruction": "Tea?", "context": "It is late.", "response": "No.", "category": "qa"},
            ["Tea?\n\nIt is late."],
        ),
        ({"instruction": "Tea?", "context": "", "response": "No.", "category": "qa"}, ["Tea?"]),
        ({"prompt": [{"type": "text", "text": "Tea?"}], "response": said("assistant", "No.")}, ["Tea?"]),
    ],
)
def test_open_orca_dolly_and_parts(tmp_path, record, expected):
    assert [message["content"] for message in in_every_format(tmp_path, record)["messages"]] == [*expected, "No."]


PARAMETERS = {"type": "object", "properties": {"town": {"type": "string"}}, "required": ["town"]}
SCHEMA = {"name": "tide", "description": "The tide. In metres.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": SCHEMA}]
CALL = {"name": "tide", "arguments": {"town": "St John's"}}
ASK, RESULT, ANSWER = said("user", "Can I sail?"), '{"height": 2}', said("assistant", "Yes.")
WITH_A_CALL = [
    said("system", "You help sailors."),
    ASK,
    said("assistant", "", tool_calls=[CALL | {"id": "call00000"}]),
    said("tool", RESULT, tool_call_id="call00000", name="tide"),
    ANSWER,
]


def hermes(spell, results=1, call=None):
    system = (
        f"You help sailors. Signatures are within <tools> </tools> XML tags.\n<tools>\n{spell(TOOLS)}\n</tools>\n"
        "Put each call within <tool_call></tool_call> tags:\n<tool_call>\n{'name': <function-name>}\n</tool_call>"
    )
    calls = said("assistant", f"<tool_call>\n{call or spell(CALL)}\n</tool_call>\n" * results)
    result = said("tool", f"<tool_response>\n{RESULT}\n</tool_response>\n" * results)
    return {
        "id": "1",
        "conversations": shared(said("system", system), ASK, calls, result, ANSWER),
        "tools": json.dumps(TOOLS),
    }


GLAIVE = {
    "system": f"SYSTEM: You help sailors.\n{json.dumps(SCHEMA, indent=4)}\n\n",
    "chat": """USER: Can I sail?\n\n\nASSISTANT: """
    """<functioncall> {"name": "tide", "arguments": '{"town": "St John's"}'} """
    f"<|endoftext|>\n\n\nFUNCTION RESPONSE: {RESULT}\n\n\nASSISTANT: Yes. <|endoftext|>\n\n\n",
}
MISQUOTED = hermes(lambda value: repr(value).replace("The", "The'"))
PASTED = {
    "messages": [said("system", f"You help sailors.\n{json.dumps(TOOLS)}"), *hermes(json.dumps)["conversations"][1:]],
    "tools": TOOLS,
}


@pytest.mark.parametrize("record", [hermes(json.dumps), hermes(repr), MISQUOTED, GLAIVE, PASTED])
def test_schemas_calls_and_results_in_text_are_each_there_once(tmp_path, record):
    (row,) = rows_of(tmp_path / "a.jsonl", [record])
    assert (row["messages"], row["tools"]) == (WITH_A_CALL, TOOLS)


def test_several_results_in_one_turn_each_answer_their_call(tmp_path):
    messages = in_every_format(tmp_path, hermes(json.dumps, results=2))["messages"]
    assert [call["id"] for call in messages[2]["tool_calls"]] == [one["tool_call_id"] for one in messages[3:5]]
    assert [one["content"] for one in messages[3:]] == [RESULT, RESULT, "Yes."]


def test_a_chat_that_spells_out_its_tools_alone_stays_as_it_is(tmp_path):
    turns = hermes(json.dumps)["conversations"][:3]
    (row,) = rows_of(tmp_path / "a.jsonl", [{"conversations": turns}])
    assert shared(*row["messages"]) == turns


def test_xlam_gives_calls_and_json_schemas(tmp_path):
    parameters = {"town": {"type": "str", "description": "Where."}, "days": {"type": "List[int], optional"}}
    tools = json.dumps([SCHEMA | {"parameters": parameters}])
    row = in_every_format(tmp_path, {"id": 0, "query": "Can I sail?", "answers": json.dumps([CALL]), "tools": tools})
    assert row["messages"] == WITH_A_CALL[1:3]
    assert row["tools"][0]["function"]["parameters"] == PARAMETERS | {
        "properties": {
            "town": {"type": "string", "description": "Where."},
            "days": {"type": "array", "items": {"type": "integer"}},
        }
    }
    with pytest.raises(UserError, match="no response column"):
        rows_of(tmp_path / "a.jsonl", [{"question": "Where?", "answers": {"text": ["Here"]}}])


PLAIN = {"messages": [ASK, ANSWER]}


@pytest.mark.parametrize(
    ("good", "broken", "example"),
    [
        (PAIRS["HH-RLHF"], PAIRS["HH-RLHF"] | {"rejected": f"{TYPED}No.\n\nHuman: Why?\n\nAssistant: So."}, "Why"),
        (hermes(json.dumps), hermes(json.dumps, call='{"name": "tide", '), "tide"),
        (PLAIN, {"messages": [ASK, said("assistant", repr([ANSWER]))]}, "role"),
        ({"text": "a"}, {"text": json.dumps([ASK, ANSWER])}, "role"),
    ],
)
def test_a_few_broken_rows_are_counted_and_shown_and_more_are_refused(tmp_path, good, broken, example):
    source = source_of(tmp_path / "a.jsonl", [good] * 19 + [broken])
    assert ["skipped" in row for row in source.each()] == [False] * 19 + [True]
    note = source.rows["notes"][-1]
    assert "1 of 20 rows are left out" in note
    assert example in note.partition("a.jsonl, line 20: ")[2]
    with pytest.raises(UserError, match=r"over 5% of the rows.*2 of 20 rows"):
        rows_of(tmp_path / "a.jsonl", [good] * 18 + [broken] * 2)


@pytest.mark.parametrize("reply", ['{"role": "cook", "content": "soup"}', '{"from": "user", "to": "a"}', "['a', 'b']"])
def test_a_reply_that_is_meant_as_json_or_python_is_trained_as_typed(tmp_path, reply):
    notes = []
    (row,) = rows_of(tmp_path / "a.jsonl", [{"prompt": "a", "response": reply}], notes.append)
    assert row["messages"][1]["content"] == reply
    assert any("1 of 1 rows have a reply in Python's notation" in note for note in notes) == ("'" in reply)


def test_replies_marked_false_are_counted_as_that(tmp_path):
    records = [{"prompt": "a", "completion": "b", "label": label} for label in (True, False, False)]
    source = source_of(tmp_path / "a.jsonl", records)
    assert [row.get("skipped") for row in source.each()] == [None, *["their 'label' is false"] * 2]
    assert "2 of 3 rows are left out, as their 'label' is false" in source.rows["notes"][-1]
    assert source.identity() == source_of(tmp_path / "a.csv", "prompt,completion\na,b\na,\na,\n").identity()
    with pytest.raises(UserError, match="nothing to train on, as their 'label' is false"):
        source_of(tmp_path / "a.jsonl", records[1:]).kind()


@pytest.mark.parametrize(
    ("record", "name"),
    [
        ({"Image": "a.png", "question": "a", "answer": "b"}, "Image"),
        (PLAIN | {"images": ["a.png"]}, "images"),
        ({"messages": [ASK | {"images": ["a.png"]}, ANSWER]}, "images"),
        ({"audio": {"path": "a.wav"}, "text": "a"}, "audio"),
    ],
)
def test_images_and_sounds_are_refused_by_name(tmp_path, record, name):
    with pytest.raises(UserError, match=f"line 1.*only text can be trained, not '{name}'"):
        rows_of(tmp_path / "a.jsonl", [record])
