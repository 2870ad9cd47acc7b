"""A tiny model, a tokenizer and rows for the recipes, all generated here."""

import hashlib
import json
import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    BertConfig,
    DistilBertConfig,
    GPT2Config,
    LlamaConfig,
    PreTrainedTokenizerFast,
    T5Config,
)

WORDS = ["red", "green", "blue", "cat", "dog", "owl", "one", "two", "six", "sun", "moon", "tree"]
EOS, END_OF_TURN = "<eos>", "<end>"
# For the tests that need a model to learn, or to overfit, within a few steps whatever the automatic rate would do.
BOLD = {"learning_rate": 0.01, "lr_scheduler_type": "constant"}
CHAT_TEMPLATE = (
    "{% for m in messages %}<start>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant\n{% endif %}"
)


def make_tokenizer(chat_template=None):
    """Byte-level, so that it encodes any text. EOS doubles as the pad token."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=[EOS, "<start>", END_OF_TURN],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([*WORDS, *(f" {word}" for word in WORDS), "say", "user", "assistant"], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=EOS, pad_token=EOS, chat_template=chat_template)


def save_model(path, kind="llama", chat_template=None, seed=0):
    """A Llama; a GPT-2, which has dropout and tied weights; a DistilBERT, with a two-layer head; a BERT; or a T5."""
    tokenizer = make_tokenizer(chat_template)
    shared = {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    shared |= {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 128}
    shared |= {"initializer_range": 0.1}
    config = LlamaConfig(intermediate_size=64, **shared) if kind == "llama" else GPT2Config(**shared)
    torch.manual_seed(seed)
    if kind == "t5":
        sizes = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 1}
        config = T5Config(vocab_size=len(tokenizer), eos_token_id=0, pad_token_id=1, **sizes)
        AutoModelForSeq2SeqLM.from_config(config).save_pretrained(path)
    elif kind == "bert":
        marks = [("<start>", 1), (END_OF_TURN, 2)]
        pair = "<start> $A <end> $B:1 <end>:1"
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<start> $A <end>", pair, marks)
        tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = [
            *tokenizer.model_input_names,
            "token_type_ids",
        ]
        AutoModel.from_config(BertConfig(intermediate_size=64, **shared)).save_pretrained(path)
    elif kind == "distilbert":
        AutoModel.from_config(DistilBertConfig(hidden_dim=64, **shared)).save_pretrained(path)
    else:
        AutoModelForCausalLM.from_config(config).save_pretrained(path)
    tokenizer.save_pretrained(path)
    return path


def _pairs(count, seed, respond):
    draw = random.Random(seed)
    prompts = set()
    while len(prompts) < count:
        prompts.add("say " + " ".join(draw.choices(WORDS, k=draw.randint(2, 4))))
    return [{"prompt": prompt, "response": respond(draw)} for prompt in sorted(prompts)]


def counting(count, seed=0):
    """Rows to learn from: each response is a run of unequal length from one list."""
    return _pairs(count, seed, lambda draw: " ".join(WORDS[: draw.randint(1, 9)]))


def noise(count, seed=0):
    """Rows to overfit on: the responses are random."""
    return _pairs(count, seed, lambda draw: " ".join(draw.choices(WORDS, k=draw.randint(2, 8))))


def labelled(count, seed=0):
    """Rows to classify: all the words of a text are of one kind."""
    draw = random.Random(seed)
    kinds = {"colour": WORDS[:3], "NA": WORDS[3:6], "007": WORDS[6:9]}
    labels = [list(kinds)[number % 3] for number in range(count)]
    return [{"text": " ".join(draw.choices(kinds[label], k=draw.randint(2, 6))), "label": label} for label in labels]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def outcome(run):
    """All that two runs must share to count as the same: the weights' bits, the loss, and where and why they ended."""
    (weights,) = run.glob("*.safetensors")
    results = read_json(run / "all_results.json")
    keys = ("eval_loss", "steps", "result_step", "stop_reason")
    return {"weights": hashlib.sha256(weights.read_bytes()).hexdigest(), **{key: results[key] for key in keys}}


def snapshot(folder):
    """Every file's bytes, to show that nothing changed."""
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
