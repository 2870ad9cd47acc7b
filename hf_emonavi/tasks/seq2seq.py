"""Prompts and responses, learned by an encoder-decoder such as T5 or BART."""

from collections.abc import Sequence
from typing import Any

from datasets import Dataset
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedTokenizerBase

from hf_emonavi.data.examples import encode_rows, group_of, tokens_within
from hf_emonavi.data.options import DataOptions
from hf_emonavi.data.rows import Row
from hf_emonavi.data.sources import Source
from hf_emonavi.data.tokens import IGNORED, take, tokenizer_digest
from hf_emonavi.errors import UserError
from hf_emonavi.models.generation import Exchange, complete, decoded, judge_replies, spread
from hf_emonavi.tasks.task import Answer, Decoding, Example, Findings, Prompt, Task, inputs_of, padded


class Seq2Seq(Task):
    name = "seq2seq"
    title = "sequence to sequence"
    auto = "Seq2SeqLM"
    peft_type = "SEQ_2_SEQ_LM"
    pipeline_tag = "text-generation"
    unit = "token"

    @classmethod
    def suits(cls, train: Source, config: Any, options: DataOptions) -> bool:
        return train.kind() == "chat" and bool(config.is_encoder_decoder)

    def examples(
        self, source: Source, tokenizer: PreTrainedTokenizerBase, max_length: int, options: DataOptions
    ) -> Dataset:
        if options.chat_template:
            raise UserError("An encoder-decoder reads its prompt as it is, so it takes no --chat_template.")

        def encode(row: Row) -> dict[str, Any]:
            *context, reply = row["messages"]
            plain = all(message.keys() <= {"role", "content"} for message in row["messages"]) and "tools" not in row
            if not plain or any(message["role"] not in ("system", "user") for message in context):
                raise UserError("an encoder-decoder learns one response to one prompt, with no tools or reasoning.")
            prompt = _joined(context)
            source, cut = tokens_within(tokenizer, max_length, text=prompt)
            target, cut_too = tokens_within(tokenizer, max_length, text_target=reply["content"])
            ids, labels = source["input_ids"], target["input_ids"]
            if tokenizer.eos_token_id not in labels[-2:]:
                labels = [*labels[: max_length - 1], tokenizer.eos_token_id]
            remark = f"cut at --max_length {max_length}" if cut or cut_too else ""
            if tokenizer.unk_token_id in labels:
                remark = f"with characters in the response that this model can write only as {tokenizer.unk_token}"
            return {"input_ids": ids, "labels": labels, "length": len(ids) + len(labels)} | {
                "group": group_of(prompt),
                "remark": remark,
            }

        return encode_rows(source, encode, {}, [self.name, tokenizer_digest(tokenizer), max_length])

    def sequences(self, example: Example) -> list[tuple[list[int], list[int], dict[str, str]]]:
        ids, labels = example["input_ids"], example["labels"]
        return [(ids + labels, [IGNORED] * len(ids) + labels, {})]

    def check(self, config: Any, tokenizer: PreTrainedTokenizerBase, name: str) -> None:
        if not self.has_model_for(config) or tokenizer.eos_token is None:
            raise UserError(f"{name} is a {config.model_type} model, which does not turn text into text.")

    def count(self, example: Example) -> int:
        return len(example["labels"])

    def score(self, model: Any, examples: Sequence[Example], pad: int) -> tuple[Tensor, Tensor | None]:
        labels = padded([one["labels"] for one in examples], IGNORED, model)
        inputs = inputs_of([one["input_ids"] for one in examples], pad, model)
        logits = model(**inputs, labels=labels, use_cache=False).logits  # The model shifts the labels for its decoder.
        each = functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="none")
        return each.view_as(labels).sum(1), None

    def findings(
        self, model: Any, tokenizer: PreTrainedTokenizerBase, examples: Dataset, pad: int, answers: int
    ) -> Findings:
        chosen = take(examples, spread(range(len(examples)), max(1, 4 * answers)))
        return judge_replies(model, tokenizer, [Exchange(one["input_ids"], one["labels"]) for one in chosen], answers)

    def respond(
        self, model: Any, tokenizer: PreTrainedTokenizerBase, prompts: Sequence[Prompt], decoding: Decoding
    ) -> list[Answer]:
        texts = [
            _joined([*(one for one in prompt.history if one["role"] == "system"), {"content": prompt.text}])
            for prompt in prompts
        ]
        replies = complete(model, tokenizer, tokenizer(texts, verbose=False)["input_ids"], decoding)
        return [Answer(decoded(tokenizer, reply)) for reply in replies]

    def usage(self, chat: bool) -> str:
        return (
            'inputs = tokenizer("Hello!", return_tensors="pt")\n'
            'output = model.generate(input_ids=inputs["input_ids"], max_new_tokens=64)\n'
            "print(tokenizer.decode(output[0], skip_special_tokens=True))"
        )


def _joined(messages: Sequence[Any]) -> str:
    return "\n".join(message["content"] for message in messages)
