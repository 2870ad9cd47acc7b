"""Chats and texts, learned by a causal language model. `chat.py` settles their template."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from accelerate.utils import extract_model_from_parallel, is_compiled_module
from datasets import Dataset
from jinja2 import TemplateError
from torch import Tensor
from transformers import PreTrainedTokenizerBase
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING

from hf_emonavi.data.batches import Collator, trained_tokens
from hf_emonavi.data.chat import ChatFormat
from hf_emonavi.data.corpus import Corpus, build_corpus
from hf_emonavi.data.options import DataOptions
from hf_emonavi.data.sources import Source
from hf_emonavi.data.tokens import IGNORED, Encoder, take, tokenize
from hf_emonavi.errors import UserError
from hf_emonavi.models.generation import Exchange, complete, decoded, judge_replies, spread
from hf_emonavi.tasks.chat import settle_template
from hf_emonavi.tasks.task import BATCH_TOKENS, Answer, Decoding, Example, Findings, Prompt, Task
from hf_emonavi.training.forward import Passes
from hf_emonavi.training.losses import Scorer, Targets
from hf_emonavi.training.packing import send

logger = logging.getLogger(__name__)

OPENING = 32  # The most tokens of a plain text that serve as its prompt.
PLANNED_ROWS = 64  # To be scored, this many at a time are shared among passes.
ASK = """inputs = tokenizer.apply_chat_template(
    [{"role": "user", "content": "Hello!"}], add_generation_prompt=True, return_tensors="pt"
)"""
CONTINUE = 'inputs = tokenizer("Once upon a time", return_tensors="pt")'
GENERATE = """output = model.generate(input_ids=inputs["input_ids"], max_new_tokens=64)
print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))"""


class Causal(Task):
    name = "causal"
    title = "text generation"
    auto = "CausalLM"
    peft_type = "CAUSAL_LM"
    pipeline_tag = "text-generation"
    unit = "token"
    plain_loss = True

    @classmethod
    def suits(cls, train: Source, config: Any, options: DataOptions) -> bool:
        return train.kind() in ("chat", "text")

    def examples(
        self, source: Source, tokenizer: PreTrainedTokenizerBase, max_length: int, options: DataOptions
    ) -> Dataset:
        settle_template(options, source, tokenizer, chat=False)
        examples = tokenize(source.rows, Encoder(tokenizer, max_length, (), options.last_turn_only), source.name)
        logger.info("%s: %s.", source.name, examples.summary)
        return examples.dataset

    def corpus(
        self,
        options: DataOptions,
        train: Source,
        held_out: Source | None,
        tokenizer: PreTrainedTokenizerBase,
        max_length: int,
        chat: bool,
    ) -> Corpus:
        """Give the tokenizer the template that is saved with the result, and encode."""
        settle_template(options, train, tokenizer, chat or (held_out is not None and held_out.kind() == "chat"))
        shard = options.shard_of()
        return build_corpus(train, held_out, tokenizer, max_length, shard=shard, last_turn_only=options.last_turn_only)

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

    def count(self, example: Example) -> int:
        return trained_tokens(example)

    def score(self, model: Any, examples: Sequence[Example], pad: int) -> tuple[Tensor, Tensor | None]:
        return reply_losses(
            model, [one["input_ids"] for one in examples], [one["labels"] for one in examples], pad
        ), None

    def scored(self, model: Any, examples: Dataset, pad: int) -> tuple[Tensor, Tensor | None]:
        """The plain loss is taken as in training: of packed rows, in chunks."""
        if not self.plain_loss:
            return super().scored(model, examples, pad)
        passes, parts = Passes(model, Collator(pad), model.device), []
        passes.try_out(model, may_use_flash=False, sharded=False)
        for start in range(0, len(examples), PLANNED_ROWS):
            rows = [examples[at] for at in range(start, min(start + PLANNED_ROWS, len(examples)))]
            groups = passes.plan(rows, BATCH_TOKENS)
            losses = torch.cat([passes.score(model, [rows[at] for at in group]) for group in groups])[:, 0].cpu()
            parts.append(losses[torch.tensor(list(itertools.chain(*groups))).argsort()])
        return torch.cat(parts), None

    def findings(
        self, model: Any, tokenizer: PreTrainedTokenizerBase, examples: Dataset, pad: int, answers: int
    ) -> Findings:
        chosen = take(examples, spread(range(len(examples)), max(1, 4 * answers)))
        exchanges = [exchange for example in chosen for exchange in _exchanges(example)]
        if texts := all(len(exchange.prompt) == 1 for exchange in exchanges):
            cuts = [(prompt + reply, min(OPENING, len(reply) // 2 + 1)) for prompt, reply in exchanges]
            exchanges = [Exchange(tokens[:cut], tokens[cut:]) for tokens, cut in cuts]
        return judge_replies(model, tokenizer, exchanges, answers, exact=not texts)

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

        replies = complete(model, tokenizer, list(map(tokens, prompts)), decoding)
        return [Answer(decoded(tokenizer, reply)) for reply in replies]

    def usage(self, chat: bool) -> str:
        return f"{ASK if chat else CONTINUE}\n{GENERATE}"


def reply_losses(model: Any, ids: Sequence[list[int]], labels: Sequence[list[int]], pad: int) -> Tensor:
    """For each sequence, minus the log of the probability of its labelled tokens."""
    batch = Collator(pad)([{"input_ids": row, "labels": own} for row, own in zip(ids, labels, strict=True)])
    head = None if is_compiled_module(model) else extract_model_from_parallel(model).get_output_embeddings()
    device = next(model.parameters()).device
    targets, scorer = Targets.of(batch["labels"], device), Scorer(head)
    with scorer.sparing(targets):  # No token attends to the padding after it, so there is no mask.
        logits = model(input_ids=send(batch["input_ids"], device), use_cache=False).logits
    each = scorer.losses(logits, targets)[1]
    return each.new_zeros(batch["labels"].numel()).index_copy(0, targets.places, each).view(targets.shape).sum(1)


def _exchanges(example: Example) -> Iterator[Exchange]:
    ids, start = example["input_ids"], 0
    for trained, stretch in itertools.groupby(label != IGNORED for label in example["labels"]):
        end = start + len(list(stretch))
        if trained:
            yield Exchange(ids[:start], ids[start:end])
        start = end
