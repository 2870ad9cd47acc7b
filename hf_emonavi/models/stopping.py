"""Make a saved language model stop where its training did."""

import logging
import re
from collections.abc import Sequence
from typing import Any

import torch
from datasets import Dataset
from peft.utils.integrations import gather_params_ctx
from transformers import GenerationConfig, PreTrainedTokenizerBase

from hf_emonavi.data.examples import column, take
from hf_emonavi.data.tokens import Encoder
from hf_emonavi.models.base import BaseModel
from hf_emonavi.tasks.task import Task

logger = logging.getLogger(__name__)

TWINS = 0.99  # The cosine above which two tokens' rows are too alike for an adapter to tell them apart.
BLANK = 0.003  # Of the median row's length: a shorter row is blank, and two that are nearer are copies.
SAMPLED_EXAMPLES = 200
# A base's settings that overrule the likeliest token, and so can keep a model from writing what it was taught.
OVERRULING = (
    *("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "repetition_penalty", "encoder_repetition_penalty"),
    *("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias", "stop_strings"),
    *("min_length", "min_new_tokens", "exponential_decay_length_penalty"),
    *("num_beams", "length_penalty", "early_stopping"),
)


def eos_ids(config: Any) -> list[int]:
    ids = config.eos_token_id
    return [] if ids is None else list(ids) if isinstance(ids, list | tuple) else [ids]


def settle_generation(model: Any, stops: Sequence[int], longest: int = 0) -> None:
    """Add the stops, and allow answers of `longest` tokens. Drop the settings that overrule training or are idle."""
    if not model.can_generate():
        return
    config: GenerationConfig = model.generation_config
    for name in OVERRULING:
        setattr(config, name, None)
    for name in ("max_length", "max_new_tokens"):
        if limit := getattr(config, name):
            setattr(config, name, max(limit, longest + 1))
    if not set(stops) <= set(eos_ids(config)):
        config.eos_token_id = list(dict.fromkeys([*stops, *eos_ids(config)]))
        config._from_model_config = False
    try:
        config.validate(strict=True)
    except ValueError as error:
        idle = re.findall(r"^- `(\w+)`", str(error), re.MULTILINE)
        logger.info("Leaving out of generation_config.json, as they have no effect there: %s.", ", ".join(idle))
        for name in idle:
            setattr(config, name, None)


def teach_eos(examples: Dataset, base: BaseModel, task: Task, encoder: Encoder, chat: bool) -> Dataset:
    """For an adapter: follow an example's last end of turn with the base's EOS, if the base would go on after it.

    PEFT and Transformers take an adapter's generation settings from its base, so it stops only at the base's EOS.
    """
    stops = [] if task.needs_reference else task.stop_ids(base.tokenizer, chat)
    usual = eos_ids(base.generation_config()) if stops else []
    if not usual or stops[0] in usual:
        return examples
    logger.info("The base stops only at %s, so each example ends with it.", base.tokenizer.decode(usual[:1]))
    eos, max_length = usual[0], encoder.max_length

    def extend(ids: list[int], labels: list[int]) -> dict[str, Any]:
        more = [eos] if labels[-1] in stops and len(ids) < max_length else []
        return {"input_ids": ids + more, "labels": labels + more, "length": len(ids) + len(more)}

    return examples.map(extend, input_columns=["input_ids", "labels"], features=examples.features, desc="Adding EOS")


def untrained_tokens(
    model: Any, tokenizer: PreTrainedTokenizerBase, examples: Dataset, eos: Sequence[int]
) -> list[int]:
    """The special tokens in the examples whose rows are blank or have a twin, as a base model's spare ones do.

    A tuned model's own `eos` can be as near to a spare row and still work, so that counts only if it has a copy.
    """
    layers = [model.get_input_embeddings(), model.get_output_embeddings()]
    if layers[1] is None:
        return []
    sample = take(examples, column(examples, "group").argsort(kind="stable")[:SAMPLED_EXAMPLES])
    used = sorted(tokenizer.added_tokens_decoder.keys() & {token for ids in sample["input_ids"] for token in ids})
    found = torch.zeros(len(used), dtype=torch.bool)
    for weight in {layer.weight for layer in layers} if used else ():
        with gather_params_ctx(weight, modifier_rank=None), torch.no_grad():
            rows = weight[used].float()
            parts = ((part.float() @ rows.T, part.float().norm(dim=1)) for part in weight.split(8192))
            dots, norms = (torch.cat(side) for side in zip(*parts, strict=True))
            own, tiny = norms[used], BLANK * norms.median()
            copied = (norms[:, None] ** 2 + own**2 - 2 * dots < tiny**2).sum(0) > 1
            spare = ((dots > TWINS * norms[:, None] * own).sum(0) > 1) | (own < tiny)
            found |= copied.cpu() | (spare.cpu() & torch.tensor([token not in eos for token in used]))
    return [token for token, untrained in zip(used, found.tolist(), strict=True) if untrained]
