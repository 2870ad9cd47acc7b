"""Prompts and responses, learned by an encoder-decoder such as T5 or BART."""

from collections.abc import Sequence
from difflib import get_close_matches
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from hf_emonavi.data.layouts import listed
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

    def encoder(
        self, config: Any, tokenizer: PreTrainedTokenizerBase, options: DataOptions, source: Source, chat: bool
    ) -> Encoder:
        """Gives the tokenizer the languages that are saved with the result."""
        for flag in ("src_lang", "tgt_lang"):
            if _marks_languages(tokenizer):
                _set_language(tokenizer, flag, getattr(options, flag))
            elif getattr(options, flag):
                raise UserError(f"This model's tokenizer marks no languages, so it takes no --{flag}.")
        return super().encoder(config, tokenizer, options, source, chat)

    def cache_key(self, encoder: Encoder) -> Any:
        return encoder.tokenizer(text_target="")["input_ids"]  # These have the target's language.

    def prepare(self, model: Any, tokenizer: PreTrainedTokenizerBase) -> None:
        """An answer begins as the labels do: with the target's language, or as the model likes."""
        config, frame = model.generation_config, tokenizer(text_target="")["input_ids"]
        if _marks_languages(tokenizer) and tokenizer.tgt_lang:
            language = tokenizer.convert_tokens_to_ids(tokenizer.tgt_lang)
            # The first mBART has it after the text, and moves it to the front for its decoder.
            setattr(config, "forced_bos_token_id" if frame[0] == language else "decoder_start_token_id", language)
            config._from_model_config = False
        if config.forced_bos_token_id not in frame[:1]:
            config.forced_bos_token_id = None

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


def _marks_languages(tokenizer: PreTrainedTokenizerBase) -> bool:
    return hasattr(type(tokenizer), "src_lang")


def _set_language(tokenizer: PreTrainedTokenizerBase, flag: str, given: str | None) -> None:
    """Left alone, such a tokenizer marks both sides as English. One that was saved with a target knows both."""
    code = given or (tokenizer.init_kwargs.get("tgt_lang") and tokenizer.init_kwargs.get(flag))
    codes = [token for token in tokenizer.get_added_vocab() if not token.startswith("<")]
    if not code:
        raise UserError(f"This model marks languages. Give --src_lang and --tgt_lang, from {listed(codes)}.")
    if code not in codes:
        near = get_close_matches(code, codes, cutoff=0.3) or codes
        raise UserError(f"--{flag} {code} is no language of this model, which has for example {listed(near)}.")
    setattr(tokenizer, flag, code)
    tokenizer.init_kwargs[flag] = code


def _joined(messages: Sequence[Any]) -> str:
    return "\n".join(message["content"] for message in messages)
