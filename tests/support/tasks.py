"""A tiny model, rows and a stock loss for each task but chats, texts and plain classes."""

import json
import random

import torch
from torch.nn import functional

from tests.support import tiny


def texts(count, seed):
    draw = random.Random(seed)
    return [draw.choices(tiny.WORDS[:6], k=draw.randint(2, 5)) for _ in range(count)]


def preferences(count, seed=0):
    return [
        {"prompt": row["prompt"], "chosen": row["response"], "rejected": "moon tree"}
        for row in tiny.counting(count, seed)
    ]


def pairs(count, seed=0):
    rows = zip(texts(count, seed), tiny.labelled(count, seed), strict=True)
    return [{"premise": " ".join(words), "hypothesis": row["text"], "label": row["label"]} for words, row in rows]


def tagged(count, seed=0):
    tags = {"colour": ["a"], "NA": ["a", "b"], "007": []}
    return [{"text": row["text"], "labels": tags[row["label"]]} for row in tiny.labelled(count, seed)]


def scored(count, seed=0):
    rows = enumerate(texts(count, seed))
    return [{"text": " ".join(words), "label": 5 + words.count("red") + at / 1000} for at, words in rows]


def tagged_words(count, seed=0):
    tags = {"red": "B-COLOUR", tiny.WORDS[1]: "B-OTHER"}
    return [{"tokens": words, "tags": [tags.get(word, "O") for word in words]} for words in texts(count, seed)]


def preference_loss(model, tokenizer, row):
    def log_probability(reply):
        prompt, reply = (tokenizer(text)["input_ids"] for text in (row["prompt"] + "\n", reply + tiny.EOS))
        labels = torch.tensor([[-100] * len(prompt) + reply])
        return -len(reply) * model(input_ids=torch.tensor([prompt + reply]), labels=labels).loss

    tuned = log_probability(row["chosen"]) - log_probability(row["rejected"])
    with model.disable_adapter():
        return -functional.logsigmoid(
            0.1 * (tuned - log_probability(row["chosen"]) + log_probability(row["rejected"]))
        ), 1


def seq2seq_loss(model, tokenizer, row):
    labels = tokenizer(row["response"] + tiny.EOS, return_tensors="pt")["input_ids"]
    return model(**tokenizer(row["prompt"], return_tensors="pt"), labels=labels).loss * labels.numel(), labels.numel()


def pair_loss(model, tokenizer, row):
    inputs = tokenizer(row["premise"], row["hypothesis"], return_tensors="pt")
    assert inputs["token_type_ids"].any()
    return model(**inputs, labels=torch.tensor([[*model.config.id2label.values()].index(row["label"])])).loss, 1


def tagged_loss(model, tokenizer, row):
    labels = torch.tensor([[float(label in row["labels"]) for label in model.config.id2label.values()]])
    return model(**tokenizer(row["text"], return_tensors="pt"), labels=labels).loss, 1


def scored_loss(model, tokenizer, row):
    return model(**tokenizer(row["text"], return_tensors="pt"), labels=torch.tensor([row["label"]])).loss, 1


def words_loss(model, tokenizer, row):
    """As the token classification example of Transformers aligns its labels."""
    spaced = [" " * (at > 0) + word for at, word in enumerate(row["tokens"])]  # This tokenizer adds no space.
    inputs = tokenizer(spaced, is_split_into_words=True, return_tensors="pt")
    words, tags = inputs.word_ids(), list(model.config.id2label.values())
    labels = [
        -100 if word is None or word == before else tags.index(row["tags"][word])
        for word, before in zip(words, [None, *words], strict=False)
    ]
    return model(**inputs, labels=torch.tensor([labels])).loss * len(row["tags"]), len(row["tags"])


CASES = {
    "preference": ("llama", preferences, preference_loss, "preference_accuracy"),
    "seq2seq": ("t5", tiny.counting, seq2seq_loss, "loss"),
    "pair_classification": ("bert", pairs, pair_loss, "macro_f1"),
    "multi_label": ("distilbert", tagged, tagged_loss, "exact_match"),
    "regression": ("distilbert", scored, scored_loss, "correlation"),
    "token_classification": ("bert", tagged_words, words_loss, "entity_f1"),
}


def files(tmp_path, task):
    kind, rows = CASES[task][:2]
    return {
        "model_name_or_path": tiny.save_model(tmp_path / "model", kind),
        "train_file": tiny.write_rows(tmp_path / "train.jsonl", rows(48)),
        "eval_file": tiny.write_rows(tmp_path / "held.jsonl", rows(7, seed=1)),
    }


def without_dropout(flags):
    config = flags["model_name_or_path"] / "config.json"
    settings = {key: 0.0 if "dropout" in key else value for key, value in tiny.read_json(config).items()}
    config.write_text(json.dumps(settings))
    return flags
