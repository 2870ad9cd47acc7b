"""Chats and texts, learned by a causal language model. `chat.py` turns them into tokens."""

from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING

from hf_emonavi.data.chat import ChatFormat
from hf_emonavi.data.corpus import Corpus
from hf_emonavi.errors import UserError
from hf_emonavi.tasks.chat import chat_corpus
from hf_emonavi.tasks.task import Task


class Causal(Task):
    name = "causal"
    auto = "CausalLM"
    peft_type = "CAUSAL_LM"
    pipeline_tag = "text-generation"
    unit = "token"

    @classmethod
    def suits(cls, kind: str, config: Any) -> bool:
        return kind in ("chat", "text")

    def check(self, config: Any, tokenizer: PreTrainedTokenizerBase, name: str) -> None:
        # An encoder such as BERT loads as a causal model too, and would then see the tokens it is to predict.
        encoder = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
        if not self.has_model_for(config) or config.is_encoder_decoder or encoder:
            raise UserError(
                f"{name} is a {config.model_type} model. On chats and texts, the recipes train causal language models "
                "only. To classify, name the labels with --label_column."
            )
        if tokenizer.eos_token is None:
            raise UserError(f"The tokenizer of {name} has no EOS token.")

    def corpus(self, *args: Any, **kwargs: Any) -> Corpus:
        return chat_corpus(*args, **kwargs)

    def stop_ids(self, tokenizer: PreTrainedTokenizerBase, chat: bool) -> list[int]:
        return list(ChatFormat(tokenizer).stop_token_ids()) if chat else [tokenizer.eos_token_id]
