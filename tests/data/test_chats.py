"""Tools, reasoning and weights, under the chat templates of real models."""

import itertools
import json
from pathlib import Path

import datasets
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import templates
from benchmarks.templates import CHATS, FIRST, SECOND, TOOLS, as_row, calls, said, tokenizer_for
from hf_emonavi.data.chat import ChatFormat
from hf_emonavi.data.layouts import Columns
from hf_emonavi.data.paths import Split
from hf_emonavi.data.rows import kind_of_row
from hf_emonavi.data.sources import load_source
from hf_emonavi.data.template import Dialect, read_template
from hf_emonavi.data.tokens import IGNORED, Encoder
from hf_emonavi.errors import UserError

SHIPPED = templates.shipped()


def encoder(name, **options):
    return Encoder(tokenizer_for(SHIPPED[name]), 100_000, **options)


def trained(encoding, record):
    """Each stretch of labelled tokens, with all the text before it."""
    pairs = []
    row = as_row(record)
    for example in encoding.chat(row) if kind_of_row(row) else []:
        ids, at = example["input_ids"], 0
        for learned, stretch in itertools.groupby(example["labels"], lambda label: label != IGNORED):
            start, at = at, at + len(list(stretch))
            if learned:
                pairs.append((encoding.tokenizer.decode(ids[:start]), encoding.tokenizer.decode(ids[start:at])))
    return pairs


def replies(name, record, **options):
    return [reply for _, reply in trained(encoder(name, **options), record)]


def test_every_shipped_template_trains_each_reply_after_its_own_prompt_or_refuses():
    results = {}
    for name in SHIPPED:
        encoding, results[name] = encoder(name), ()
        for kind, record in CHATS.items():
            try:
                pairs = trained(encoding, record)
            except UserError:
                results[name] += ("refused",)
                continue
            results[name] += ("yes",)
            messages = record["messages"]
            places = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
            for at, (prompt, reply) in zip(places, pairs, strict=True):
                said_here = json.dumps(messages[at])
                for word in ("Answer one.", "Answer two.", "Thought one.", "Thought two.", "Oslo", "Lima"):
                    assert reply.count(word) == (word in said_here), (name, kind, word, reply)
                assert not {"Question", "degrees"} & set(reply.split()), (name, kind)
                if kind in ("Plain", "Multi-turn", "System") and not encoding._format.template.takes_parts:
                    stock = encoding.tokenizer.apply_chat_template
                    assert prompt == stock(messages[:at], tokenize=False, add_generation_prompt=True), (name, kind)
    assert all(result[:2] == ("yes", "yes") for result in results.values())
    assert templates.table(results) in (Path(__file__).parents[2] / "docs/reference/templates.md").read_text(
        encoding="utf-8"
    )


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning", "thinking", None])
@pytest.mark.parametrize(
    ("name", "prompt_end", "form"),
    [
        ("qwen3", "assistant\n", "<think>\nWhy {0}.\n</think>\n\nSo {0}.<|im_end|>"),
        ("deepseek_r1_distill", "<think>\n", "Why {0}.\n</think>\n\nSo {0}.<｜end▁of▁sentence｜>"),
        ("smollm2", "assistant\n", "<think>\nWhy {0}.\n</think>\n\nSo {0}.<|im_end|>"),
        (
            "gptoss",
            "<|start|>assistant",
            "<|channel|>analysis<|message|>Why {0}.<|end|>"
            "<|start|>assistant<|channel|>final<|message|>So {0}.<|return|>",
        ),
    ],
)
def test_reasoning_is_trained_in_every_turn(name, prompt_end, form, field):
    def reply(n):
        if field:
            return said("assistant", f"So {n}.", **{field: f"Why {n}."})
        return said("assistant", f"<think>\nWhy {n}.\n</think>\n\nSo {n}.")

    pairs = trained(encoder(name), {"messages": [FIRST[0], reply(1), SECOND[0], reply(2)]})
    assert [reply for _, reply in pairs] == [form.format(1), form.format(2)]
    assert all(prompt.endswith(prompt_end) for prompt, _ in pairs)
    assert ("Why 1." in pairs[1][0]) == (name == "smollm2")  # The others drop it from history, as at inference.


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "smollm2"])
def test_a_reply_that_mentions_the_tag_has_no_reasoning(name):
    (reply,) = replies(name, {"prompt": "How?", "response": "Use the </think> tag."})
    assert "Use the </think> tag.<|" in reply
    assert "analysis" not in reply


def test_results_stand_in_the_order_of_their_calls():
    asks, oslo, lima = calls("Oslo", "Lima")
    assert as_row({"messages": [FIRST[0], asks, lima, oslo, FIRST[1]], "tools": TOOLS}) == as_row(
        CHATS["Parallel calls"]
    )


def test_a_template_is_found_by_its_name_in_trl_and_a_missing_file_is_called_that():
    assert read_template("qwen2_5") == SHIPPED["qwen2_5"]
    for flag in ("qwen25", "chatml.jinj", "mine/chatml.jinja"):
        with pytest.raises(UserError, match="no such file"):
            read_template(flag)


def test_a_system_prompt_that_moves_to_the_last_question_is_before_every_reply():
    assert trained(encoder("mistral_7b_v0_3"), CHATS["System"]) == [
        ("<s>[INST] House rules.\n\nQuestion one?[/INST]", " Answer one.</s>"),
        (
            "<s>[INST] Question one?[/INST] Answer one.</s>[INST] House rules.\n\nQuestion two?[/INST]",
            " Answer two.</s>",
        ),
    ]


def test_turns_share_a_sequence_where_history_stays_as_it_was():
    encoding = encoder("qwen2_5")
    (example,) = encoding.chat(row := as_row(CHATS["Tools"]))
    spelt = encoding._format.template.spell(row["messages"], Dialect())
    assert example["input_ids"] == encoding.tokenizer.apply_chat_template(spelt, tools=TOOLS)["input_ids"][:-1]


def test_replies_that_are_only_context_carry_no_loss():
    bad = {"messages": [FIRST[0], said("assistant", "Answer one.", weight=0), *SECOND]}
    as_lists = {"prompt": [*FIRST, SECOND[0]], "completion": SECOND[1:]}
    expected = trained(encoder("smollm2"), CHATS["Multi-turn"])[1:]
    assert trained(encoder("smollm2"), bad) == trained(encoder("smollm2"), as_lists) == expected
    assert trained(encoder("smollm2", last_turn_only=True), CHATS["Multi-turn"]) == expected
    assert len(replies("qwen2_5", CHATS["Parallel calls"], last_turn_only=True)) == 2  # The calls are part of the turn.
    assert replies("smollm2", {"prompt": "a", "completion": "b", "label": False}) == []
    assert replies("smollm2", {"messages": FIRST, "weight": 0}) == []
    assert replies("smollm2", {"prompt": "a", "completion": {"b": 1}, "weight": 1}) == ['{"b": 1}<|im_end|>']


ARGUMENTS = {"city": "Oslo", "days": 3, "exact": 1.5, "hourly": True}
CALL = {"name": "get_weather", "arguments": ARGUMENTS}
AS_TEXT = {"name": "get_weather", "arguments": json.dumps(ARGUMENTS)}
RESULT = '{"degrees": 17}'
FORMS = {
    "object": ([said("assistant", "", tool_calls=[{"function": CALL}]), said("tool", {"degrees": 17})], "tools"),
    "text": ([{"role": "assistant", "tool_calls": [{"function": AS_TEXT}]}, said("tool", RESULT)], "tools"),
    "function_call": ([said("assistant", None, function_call=AS_TEXT), said("function", RESULT)], "functions"),
    "ShareGPT": (
        [{"from": "function_call", "value": json.dumps(CALL)}, {"from": "observation", "value": RESULT}],
        "functions",
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_calls_are_trained_results_are_context_and_schemas_are_in_the_prompt(form):
    messages, column = FORMS[form]
    tools = TOOLS if column == "tools" else json.dumps([TOOLS[0]["function"]])
    record = {"messages": json.dumps([FIRST[0], *messages, FIRST[1]]), column: tools}
    (first_prompt, call), (second_prompt, answer) = trained(encoder("qwen2_5"), record)
    assert json.dumps(TOOLS[0]) in first_prompt
    assert call == f"<tool_call>\n{json.dumps(CALL)}\n</tool_call><|im_end|>"
    assert f"<tool_response>\n{RESULT}\n</tool_response>" in second_prompt
    assert answer == "Answer one.<|im_end|>"


@pytest.mark.parametrize("printed", ["{{ c.function.arguments }}", "{{ c.function.arguments + '' }}"])
def test_a_template_that_wants_arguments_as_text_gets_json(printed):
    template = (
        "{{ tools }}{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}"
        f"{printed}{{% endfor %}}<|end|>{{% endfor %}}"
    )
    pairs = trained(Encoder(tokenizer_for(template), 1000), CHATS["Tools"])
    assert pairs[0][1] == 'get_weather{"city": "Oslo"}<|end|>'


@pytest.mark.parametrize(
    ("name", "chat", "cause"),
    [
        ("smollm2", "Tools", "loses the tool 'get_weather'.*--chat_template"),
        ("gptoss", "Parallel calls", "loses the call of 'get_weather' in message 2"),
        ("gemma", "System", "System role not supported"),
    ],
)
def test_what_a_template_cannot_hold_is_refused(name, chat, cause):
    with pytest.raises(UserError, match=cause):
        replies(name, CHATS[chat])


def test_generation_is_to_stop_after_a_reply_and_after_a_call():
    for name, stops in {
        "gptoss": "<|return|><|call|>",
        "glm4moe": "<|user|><|observation|>",
        "phi3": "<|end|>",
    }.items():
        tokenizer = tokenizer_for(SHIPPED[name])
        assert tokenizer.decode(ChatFormat(tokenizer).stop_token_ids()) == stops


def test_a_dataset_gives_no_call_the_arguments_of_another():
    records = [
        {"messages": [FIRST[0], said("assistant", None, tool_calls=[{"name": "f", "arguments": arguments}])]}
        for arguments in ({"a": 1}, {"b": "x"})
    ]
    source = load_source([Split("name", datasets.Dataset.from_list(records))], Columns())
    assert list(source.each()) == list(map(as_row, records))


OSLO = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n</tool_call><|im_end|>'
QWEN = encoder("qwen2_5")
word = st.text("ab \n'\"\\é{", min_size=1).filter(lambda text: text == text.strip())


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.tuples(word, st.booleans(), word, st.booleans()), min_size=1, max_size=4))
def test_exactly_the_weighted_replies_and_calls_are_trained(turns):
    messages, expected = [], []
    for question, asks_tool, answer, weight in turns:
        messages += [said("user", question), *(calls("Oslo") * asks_tool), said("assistant", answer, weight=weight)]
        expected += [OSLO] * asks_tool + [f"{answer}<|im_end|>"] * weight
    assert [reply for _, reply in trained(QWEN, {"messages": messages, "tools": TOOLS})] == expected
