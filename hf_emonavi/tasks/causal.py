"""Chats and texts, learned by a causal language model."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from jinja2 import TemplateError
from torch import Tensor
from transformers import PreTrainedTokenizerBase
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING

from hf_emonavi.data.chat import ChatFormat, has_reasoning
from hf_emonavi.data.options import DataOptions
from hf_emonavi.data.rows import Row
from hf_emonavi.data.sources import Source
from hf_emonavi.data.template import Template, ensure_template, read_template
from hf_emonavi.data.tokens import IGNORED, Encoder, Example, length_limit
from hf_emonavi.errors import UserError
from hf_emonavi.models.generation import Decoding, complete, decoded
from hf_emonavi.tasks.task import MAX_LENGTH, Answer, Exchange, Prompt, Task
from hf_emonavi.training.forward import Forward

logger = logging.getLogger(__name__)

LONGEST_CHAT = 8192  # A chat that is cut loses its last replies.
OPENING = 32  # The most tokens of a plain text that serve as its prompt.
ASK = """inputs = tokenizer.apply_chat_template(
    [{"role": "user", "content": "Hello!"}], add_generation_prompt=True, return_tensors="pt"
)"""
CONTINUE = 'inputs = tokenizer("Once upon a time", return_tensors="pt")'
GENERATE = """output = model.generate(input_ids=inputs["input_ids"], max_new_tokens=64)
print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))"""


class Causal(Task):
    """A prediction says for each reply whether all its tokens are the likeliest. A greedy answer then equals it."""

    name = "causal"
    title = "text generation"
    kinds: ClassVar[tuple[str, ...]] = ("chat", "text")
    auto = "CausalLM"
    peft_type = "CAUSAL_LM"
    pipeline_tag = "text-generation"
    unit = "token"
    measure = "exact_match"
    generates = True

    def encoder(
        self, config: Any, tokenizer: PreTrainedTokenizerBase, options: DataOptions, source: Source, chat: bool
    ) -> Encoder:
        """Gives the tokenizer the template that is saved with the result."""
        if options.chat_template:
            tokenizer.chat_template = read_template(options.chat_template)
            if source.kind() == "chat" and (unknown := Template(tokenizer).unknown_markers()):
                logger.warning(
                    "The template ends a reply with %s, which is no token of this model. It will spell it out.",
                    unknown[0],
                )
        if chat or source.kind() != "text":
            ensure_template(tokenizer)
        if (
            any(map(has_reasoning, itertools.islice(source.each(), 1000)))
            and Template(tokenizer).thinks_only_if_asked()
        ):
            logger.info("Chats with reasoning are rendered with enable_thinking=True. Pass that at inference too.")
        default = LONGEST_CHAT if source.kind() == "chat" else MAX_LENGTH
        limit = length_limit(config, tokenizer, options.max_length, default)
        return Encoder(tokenizer, limit, options.last_turn_only or source.kind() == "preference")

    def encode(self, row: Row, encoder: Encoder) -> list[Example]:
        return encoder.chat(row) if row["messages"] else encoder.text(row["text"])

    def check(self, config: Any, tokenizer: PreTrainedTokenizerBase, name: str) -> None:
        # An encoder such as BERT loads as a causal model too, and would then see the tokens it is to predict.
        encoder = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
        if not self.has_model_for(config) or config.is_encoder_decoder or encoder:
            raise UserError(
                f"{name} is a {config.model_type} model. On these rows, the recipes train causal language models "
                "only. To classify, name the labels with --label_column."
            )
        if tokenizer.eos_token is None:
            raise UserError(f"The tokenizer of {name} has no EOS token.")

    def stop_ids(self, tokenizer: PreTrainedTokenizerBase, chat: bool) -> list[int]:
        return list(ChatFormat(tokenizer).stop_token_ids()) if chat else [tokenizer.eos_token_id]

    def score(self, forward: Forward, examples: Sequence[Example]) -> tuple[Tensor, list[Any]]:
        losses, likeliest = forward.next_tokens(examples, only_summed=True)
        return losses, [
            [bool(reply.all()) for reply in hits.split([end - start for start, end in _replies(example)])]
            for example, hits in zip(examples, likeliest, strict=False)
        ]

    def right(self, example: Example, prediction: Any) -> tuple[float, float]:
        return (sum(prediction), len(prediction)) if example["asked"] else (0, 0)

    def exchanges(self, example: Example, prediction: Any, tokenizer: PreTrainedTokenizerBase) -> list[Exchange]:
        ids = example["input_ids"]
        if not example["asked"]:  # A plain text, whose opening is continued.
            cut = min(OPENING, (len(ids) + 1) // 2)
            return [reply_to(decoded(tokenizer, ids[:cut]), ids[:cut], ids[cut:], None, tokenizer)]
        replies = zip(example["asked"], _replies(example), prediction, strict=False)
        return [
            reply_to(asked, ids[:start], ids[start:end], right, tokenizer) for asked, (start, end), right in replies
        ]

    def respond(
        self, model: Any, tokenizer: PreTrainedTokenizerBase, prompts: Sequence[Prompt], decoding: Decoding
    ) -> list[Answer]:
        def tokens(prompt: Prompt) -> list[int]:
            if not decoding.chat:
                return list(tokenizer(prompt.text, verbose=False)["input_ids"])
            messages = [*prompt.history, {"role": "user", "content": prompt.text}]
            try:
                return list(tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"])
            except TemplateError as error:
                raise UserError(f"The model's chat template refuses this chat: {error}") from None

        return list(map(Answer, complete(model, tokenizer, list(map(tokens, prompts)), decoding)))

    def usage(self, chat: bool) -> str:
        return f"{ASK if chat else CONTINUE}\n{GENERATE}"


def reply_to(
    prompt: str, prompt_ids: list[int], reply_ids: list[int], right: bool | None, tokenizer: PreTrainedTokenizerBase
) -> Exchange:
    """A right answer is the reply itself, so it need not be generated."""
    wanted = decoded(tokenizer, reply_ids).strip()
    return Exchange(
        prompt, wanted, wanted if right else None, None if right is None else float(right), prompt_ids, reply_ids
    )


def _replies(example: Example) -> Iterator[tuple[int, int]]:
    """Where each stretch of trained tokens starts and ends."""
    start = 0
    for trained, stretch in itertools.groupby(label != IGNORED for label in example["labels"]):
        end = start + len(list(stretch))
        if trained:
            yield start, end
        start = end
