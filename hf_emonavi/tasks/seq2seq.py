"""Prompts and responses, learned by an encoder-decoder such as T5 or BART."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from hf_emonavi.data.options import DataOptions
from hf_emonavi.data.rows import Row
from hf_emonavi.data.sources import Source
from hf_emonavi.data.tokens import IGNORED, Encoder, Example, group_of, shown
from hf_emonavi.errors import UserError
from hf_emonavi.models.generation import Decoding, complete
from hf_emonavi.tasks.causal import reply_to
from hf_emonavi.tasks.task import Answer, Exchange, Prompt, Task
from hf_emonavi.training.forward import Forward


class Seq2Seq(Task):
    name = "seq2seq"
    title = "sequence to sequence"
    kinds = ("chat",)
    auto = "Seq2SeqLM"
    peft_type = "SEQ_2_SEQ_LM"
    pipeline_tag = "text-generation"
    unit = "token"
    measure = "exact_match"
    generates = True

    @classmethod
    def suits(cls, train: Source, config: Any, options: DataOptions) -> bool:
        return super().suits(train, config, options) and bool(config.is_encoder_decoder)

    def encode(self, row: Row, encoder: Encoder) -> list[Example]:
        *context, reply = row["messages"]
        plain = all(message.keys() <= {"role", "content"} for message in row["messages"]) and "tools" not in row
        if not plain or any(message["role"] not in ("system", "user") for message in context):
            raise UserError("an encoder-decoder learns one response to one prompt, with no tools or reasoning.")
        prompt, tokenizer = _joined(context), encoder.tokenizer
        (source, needs), (target, needs_too) = encoder.within(text=prompt), encoder.within(text_target=reply["content"])
        ids, labels = source["input_ids"], target["input_ids"]
        if tokenizer.eos_token_id not in labels[-2:]:
            labels = [*labels[: encoder.max_length - 1], tokenizer.eos_token_id]
        example = {"input_ids": ids, "labels": labels, "length": len(ids) + len(labels), "group": group_of(prompt)}
        unknown = (ids + labels).count(tokenizer.unk_token_id)
        return [example | {"asked": [shown(prompt)], "needs": max(needs, needs_too), "unknown": unknown}]

    def shown(self, example: Example) -> list[tuple[list[int], list[int], dict[str, str]]]:
        ids, labels = example["input_ids"], example["labels"]
        return [(ids + labels, [IGNORED] * len(ids) + labels, {})]

    def check(self, config: Any, tokenizer: PreTrainedTokenizerBase, name: str) -> None:
        if not self.has_model_for(config) or tokenizer.eos_token is None:
            raise UserError(f"{name} is a {config.model_type} model, which does not turn text into text.")

    def score(self, forward: Forward, examples: Sequence[Example]) -> tuple[Tensor, list[Any]]:
        batch = forward.send(self.collate(examples, forward.pad))
        logits = forward.logits(batch | {"use_cache": False})  # The model shifts the labels for its decoder.
        predictions = [] if torch.is_grad_enabled() else self.predict(logits, batch["labels"])
        return self.loss(logits, batch["labels"], forward.smoothing), predictions

    def right(self, example: Example, prediction: Any) -> tuple[float, float]:
        return prediction == example["labels"], 1

    def exchanges(self, example: Example, prediction: Any, tokenizer: PreTrainedTokenizerBase) -> list[Exchange]:
        ids, labels = example["input_ids"], example["labels"]
        return [reply_to(example["asked"][0], ids, labels, prediction == labels, tokenizer)]

    def respond(
        self, model: Any, tokenizer: PreTrainedTokenizerBase, prompts: Sequence[Prompt], decoding: Decoding
    ) -> list[Answer]:
        texts = [
            _joined([*(one for one in prompt.history if one["role"] == "system"), {"content": prompt.text}])
            for prompt in prompts
        ]
        return list(map(Answer, complete(model, tokenizer, tokenizer(texts, verbose=False)["input_ids"], decoding)))

    def usage(self, chat: bool) -> str:
        return (
            'inputs = tokenizer("Hello!", return_tensors="pt")\n'
            'output = model.generate(input_ids=inputs["input_ids"], max_new_tokens=64)\n'
            "print(tokenizer.decode(output[0], skip_special_tokens=True))"
        )


def _joined(messages: Sequence[Any]) -> str:
    return "\n".join(message["content"] for message in messages)
