import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import processors

from hf_emonavi.data.batches import group_by_length
from hf_emonavi.data.chat import ChatFormat
from hf_emonavi.data.layouts import Columns
from hf_emonavi.data.paths import File
from hf_emonavi.data.sources import load_source
from hf_emonavi.data.split import Split
from hf_emonavi.data.template import ensure_template
from hf_emonavi.data.tokens import IGNORED, Encoder
from hf_emonavi.errors import UserError
from hf_emonavi.tasks.causal import Causal
from tests.support import tiny
from tests.support.corpora import padded

hold_out = Split().hold_out

EACH = "{% for m in messages %}"
REASONING = (
    EACH + "<start>{{ m.role }}\n{% if m.role == 'assistant' and loop.last %}<think>"
    "{{ m.content.split('|')[0] if '|' in m.content }}</think>{% endif %}{{ m.content.split('|')[-1] }}<end>\n"
    "{% endfor %}{% if add_generation_prompt %}<start>assistant\n{% endif %}"
)
# Each template, none with {% generation %} markers, and how it has a reply trained.
TEMPLATES = {
    "turn tokens": (tiny.CHAT_TEMPLATE, "{}<end>"),
    "none": (None, "{}<eos>"),
    "brackets": (
        EACH + "{{ '[INST] ' ~ m.content ~ ' [/INST]' if m.role == 'user' else m.content ~ ' <eos>' }}{% endfor %}",
        "{} <eos>",
    ),
    "no closing token": (
        EACH + "{{ m.role }}:\n{{ m.content }}\n{% endfor %}{{ 'assistant:\n' if add_generation_prompt }}",
        "{}<eos>",
    ),
    "another last token": (
        EACH + "<start>{{ m.content }}{{ '<eos>' if loop.last and m.role != 'user' else '<end>' }}{% endfor %}"
        "{{ '<start>' if add_generation_prompt }}",
        "{}<eos>",
    ),
    "last turn differs": (REASONING, "<think></think>{}<end>"),
}


def encoder(template=None, max_length=512):
    tokenizer = tiny.make_tokenizer(template)
    ensure_template(tokenizer)
    return Encoder(tokenizer, max_length)


def chat(*contents):
    roles = itertools.cycle(["user", "assistant"])
    return {"messages": [{"role": next(roles), "content": content} for content in contents], "text": ""}


def labelled(encoding, row):
    """The text of each stretch of labelled tokens."""
    texts = []
    for example in encoding.chat(row):
        ids, labels = example["input_ids"], example["labels"]
        assert all(label in (token, IGNORED) for token, label in zip(ids, labels, strict=True))
        stretches = itertools.groupby(labels, lambda label: label != IGNORED)
        texts += [encoding.tokenizer.decode(list(stretch)) for supervised, stretch in stretches if supervised]
    return texts


@pytest.mark.parametrize("name", TEMPLATES)
def test_labels_are_exactly_the_replies_and_their_ends_of_turn(name):
    template, form = TEMPLATES[name]
    encoding = encoder(template)
    # The replies also occur in the prompts and the role names, where searching for them would go wrong.
    row = chat("say red", "red", "say assistant", "assistant")
    assert labelled(encoding, row) == [form.format("red"), form.format("assistant")]
    assert form.endswith(encoding.tokenizer.decode(ChatFormat(encoding.tokenizer).stop_token_ids()[0]))


def test_a_prompt_keeps_the_tokens_that_it_has_alone():
    encoding = encoder(EACH + "{{ m.content }}{{ ' ' if m.role == 'user' else '<end>' }}{% endfor %}")
    tokens = encoding.tokenizer
    assert len(tokens(" red")["input_ids"]) == 1
    first, second = encoding.chat(chat("say", "red", "say", "blue"))
    assert first["input_ids"] == tokens("say ")["input_ids"] + tokens("red<end>")["input_ids"]
    assert second["input_ids"] == tokens("say red<end>say ")["input_ids"] + tokens("blue<end>")["input_ids"]


TURN_TOKENS = encoder(tiny.CHAT_TEMPLATE)
content = st.text(st.characters(codec="utf-8"), min_size=1).filter(lambda text: text == text.strip())


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.tuples(content, content), min_size=1, max_size=4))
def test_any_replies_are_labelled_exactly(turns):
    assert labelled(TURN_TOKENS, chat(*itertools.chain(*turns))) == [f"{reply}<end>" for _, reply in turns]


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (EACH + "{{ m.content if m.role == 'user' }}{% endfor %}", "line 1: .*loses the text of message 2"),
        (EACH + "{{ m.content if m.role != 'user' else 'say' }}{% endfor %}", "line 1: .*loses the text of message 1"),
        (EACH + "{{ m.content.replace('red', 'blue') }}{% endfor %}", "line 1: .*loses the text of message 2"),
        ("{{ raise_exception('Roles must alternate') }}", "line 1: .*Roles must alternate"),
    ],
)
def test_text_that_a_template_loses_is_an_error(tmp_path, template, cause):
    with pytest.raises(UserError, match=cause):
        tokenized(tmp_path, [("say", "red")], encoder(template))


def test_the_plain_template_starts_with_bos_once_if_the_tokenizer_does():
    tokenizer = tiny.make_tokenizer()
    tokenizer.bos_token = "<start>"
    special = [("<start>", tokenizer.bos_token_id)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<start> $A", special_tokens=special)
    ensure_template(tokenizer)
    (example,) = Encoder(tokenizer, 32).chat(chat("say", "red"))
    assert tokenizer.decode(example["input_ids"]) == "<start>say\nred<eos>"


def test_eos_keeps_its_label_when_it_is_also_the_pad_token():
    encoding = encoder()
    eos = encoding.tokenizer.eos_token_id
    assert encoding.tokenizer.pad_token_id == eos
    short, long = (encoding.text(text)[0] for text in ("red cat", "red cat dog owl"))
    batch = padded([short, long], eos)
    assert batch["labels"].tolist() == [
        [IGNORED, short["input_ids"][1], eos, IGNORED, IGNORED],
        [IGNORED, *long["input_ids"][1:4], eos],
    ]
    assert batch["attention_mask"].tolist() == [[1, 1, 1, 0, 0], [1] * 5]


def tokenized(folder, pairs, encoding):
    path = tiny.write_rows(folder / "a.jsonl", [{"prompt": prompt, "response": reply} for prompt, reply in pairs])
    return Causal().examples(load_source([File(path)], Columns()), encoding)


def words(count):
    return " ".join(["red"] * count)


def test_cut_rows_are_counted_and_those_without_an_answer_left_out(tmp_path, caplog):
    caplog.set_level("INFO", "hf_emonavi")
    pairs = [(words(40), words(5)), (words(29), words(5)), (words(3), words(5)), (words(3), " "), ("", "red")]
    examples = tokenized(tmp_path, pairs, encoder(max_length=32))
    assert examples["length"][:] == [32, 10]
    assert caplog.messages[-1].partition(": ")[2] == (
        "5 rows; 1 cut at --max_length 32; 1 left out, as --max_length 32 cuts off the whole response; "
        "2 left out, as the prompt, response, text or label is empty; --max_length 47 would keep every row whole."
    )


def test_if_no_answer_fits_the_error_names_the_limit_and_one_that_would_do(tmp_path):
    pairs = [(words(40), words(5))]
    with pytest.raises(UserError, match=r"--max_length 32 cuts off the whole response; --max_length 47 would"):
        tokenized(tmp_path, pairs, encoder(max_length=32))
    assert tokenized(tmp_path, pairs, encoder(max_length=47))["length"][:] == [47]


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.integers(1, 40), st.integers(2, 12))
def test_a_long_text_is_split_and_each_token_learned_once(count, max_length):
    text = " ".join(itertools.islice(itertools.cycle(tiny.WORDS), count))
    pieces = Encoder(TURN_TOKENS.tokenizer, max_length).text(text)
    labels = [label for piece in pieces for label in piece["labels"] if label != IGNORED]
    assert TURN_TOKENS.tokenizer.decode([pieces[0]["input_ids"][0], *labels]) == text + "<eos>"
    assert max(len(piece["input_ids"]) for piece in pieces) <= max_length


def test_prompts_that_differ_in_case_or_spacing_are_one_group():
    rows = [chat("say red", "a"), chat(" Say  RED", "b", "more", "c"), chat("say blue", "a")]
    first, second, third = (TURN_TOKENS.chat(row)[0]["group"] for row in rows)
    assert first == second != third


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.integers(0, 30), max_size=300).filter(lambda groups: len(set(groups)) > 1))
def test_holding_out_keeps_groups_together_whatever_the_order(groups):
    kept, held = hold_out(groups)
    assert sorted([*kept, *held]) == list(range(len(groups)))
    assert 0 < len(held) <= len(kept)
    assert not {groups[at] for at in kept} & {groups[at] for at in held}
    ordered = sorted(groups)
    assert {ordered[at] for at in hold_out(ordered)[1]} == {groups[at] for at in held}


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.integers(1, 300), min_size=1, max_size=5), st.integers(0, 200))
def test_no_grouping_of_a_batch_costs_less(lengths, pass_cost):
    def cost(groups):
        return sum(pass_cost + len(rows) * max(lengths[row] for row in rows) for rows in groups if rows)

    rows = range(len(lengths))
    groups = group_by_length(lengths, pass_cost)
    assert sorted(itertools.chain(*groups)) == list(rows)
    homes = itertools.product(rows, repeat=len(lengths))
    assert cost(groups) == min(cost([[row for row in rows if home[row] == n] for n in set(home)]) for home in homes)


def test_how_much_is_held_out():
    assert [Split().size(count) for count in (2, 50, 128, 1000, 100_000)] == [1, 10, 16, 50, 512]
    assert len(hold_out(range(1000))[1]) == 50
    with pytest.raises(UserError, match="--eval_file"):
        hold_out([7, 7, 7])


@given(st.lists(st.integers(5, 150), min_size=2, max_size=10))
def test_each_class_is_held_out_in_proportion(sizes):
    classes = np.repeat(np.arange(len(sizes)), sizes)
    held = classes[hold_out(np.random.RandomState(0).permutation(len(classes)), classes)[1]]
    counts = np.bincount(held, minlength=len(sizes))
    assert counts.min() > 0
    assert counts.sum() == Split().size(len(classes))
    # What rare classes get beyond their share, the others lack.
    assert all(count <= size * len(held) / len(classes) + 1.5 for count, size in zip(counts, sizes, strict=True))
