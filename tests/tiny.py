"""A tiny model of a real architecture, data that it can learn, and a Trainer over both."""

import torch
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    LlamaForSequenceClassification,
    T5Config,
    T5ForConditionalGeneration,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

import hf_emonavi  # noqa: F401

VOCAB = 32
LENGTH = 12


def model(lora=False, dtype=torch.float32, dropout=0.0, adapter=True):
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCAB,
        hidden_size=16,
        intermediate_size=22,
        num_hidden_layers=2,
        num_attention_heads=2,
        attention_dropout=dropout,
        initializer_range=0.2 if lora else 0.02,  # or the frozen head leaves an adapter nothing to gain
    )
    built = LlamaForCausalLM(config).to(dtype)
    if not (lora and adapter):
        return built
    from peft import LoraConfig, get_peft_model

    return get_peft_model(
        built, LoraConfig(r=3, target_modules=["q_proj", "v_proj", "down_proj"], task_type="CAUSAL_LM")
    )


def classifier(lora=False):
    """Its task, in `labelled`, is to tell from a row's first token which third of the vocabulary it starts in."""
    config = model().config
    config.num_labels, config.pad_token_id = 3, VOCAB - 1
    built = LlamaForSequenceClassification(config)
    if not lora:
        return built
    from peft import LoraConfig, get_peft_model

    return get_peft_model(built, LoraConfig(r=3, target_modules="all-linear", task_type="SEQ_CLS"))


def t5(cls=T5ForConditionalGeneration):
    torch.manual_seed(0)
    shape = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
    return cls(T5Config(vocab_size=VOCAB, dropout_rate=0.0, decoder_start_token_id=0, **shape))


def labelled(data):
    return [{"input_ids": row["input_ids"], "labels": row["input_ids"][0] * 3 // VOCAB} for row in data]


def rows(count=64, seed=0):
    """Counting sequences with some noise, and answers of unequal length."""
    generator = torch.Generator().manual_seed(seed)
    made = []
    for _ in range(count):
        start, unlabelled = (int(torch.randint(1, high, (), generator=generator)) for high in (VOCAB, LENGTH - 2))
        ids = (start + torch.arange(LENGTH) + (torch.rand(LENGTH, generator=generator) < 0.2)) % VOCAB
        made.append({"input_ids": ids, "labels": ids.masked_fill(torch.arange(LENGTH) < unlabelled, -100)})
    return made


QUIET = {"report_to": "none", "disable_tqdm": True, "logging_steps": 1, "save_strategy": "no", "use_cpu": True}


def arguments(folder, **given):
    defaults = {
        "optim": "emonavi",
        "data_seed": 42,
        "max_steps": 6,
        "per_device_train_batch_size": 8,
        "per_device_eval_batch_size": 8,
    }
    return TrainingArguments(str(folder), **{**QUIET, **defaults, **given})


def trainer(folder, net=None, data=None, cls=Trainer, callbacks=None, optimizers=(None, None), **given):
    return cls(
        model() if net is None else net,
        arguments(folder, **given),
        train_dataset=rows() if data is None else data,
        eval_dataset=rows(16, seed=1),
        callbacks=callbacks,
        optimizers=optimizers,
    )


def trained(folder, **given):
    made = trainer(folder, **given)
    made.train()
    return made


def logged(made, key):
    """One value for each training log."""
    return [entry[key] for entry in made.state.log_history if "loss" in entry]


def weights(net):
    return torch.cat([param.detach().flatten().cpu() for param in net.parameters() if param.requires_grad])


def held_out_loss(net):
    """What Trainer reports for the held-out rows, computed without it."""
    data, losses = rows(16, seed=1), []
    with torch.no_grad():
        for batch in (data[:8], data[8:]):
            losses.append(net.eval()(**torch.utils.data.default_collate(batch)).loss.item())
    return sum(losses) / 2


def at(event, action):
    """A callback that calls action(state, control, **objects) at one of Trainer's events."""
    return type(
        "At", (TrainerCallback,), {event: lambda self, args, state, control, **k: action(state, control, **k) and None}
    )()
