"""Try a result: `emonavi generate RUN --prompt TEXT`."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase, set_seed

from hf_emonavi.errors import UserError, require_at_least
from hf_emonavi.recipes.trained import open_trained


def classify(model: Any, tokenizer: PreTrainedTokenizerBase, text: str) -> str:
    """The likeliest label."""
    limit = min(getattr(model.config, "max_position_embeddings", 1 << 20), tokenizer.model_max_length)
    ids = tokenizer(text, truncation=True, max_length=limit, return_tensors="pt")["input_ids"]
    if not ids.numel():
        raise UserError("The prompt is empty.")
    with torch.no_grad():
        return str(model.config.id2label[int(model(input_ids=ids.to(model.device)).logits.argmax())])


def answer(
    model: Any,
    tokenizer: PreTrainedTokenizerBase,
    prompt: str,
    *,
    chat: bool = True,
    system: str | None = None,
    max_new_tokens: int = 256,
    temperature: float = 0.0,
) -> str:
    """The reply to a prompt as training formats it, or with `chat=False` the continuation of a text."""
    if chat:
        messages = [{"role": "system", "content": system}] if system else []
        messages += [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    else:
        inputs = tokenizer(prompt, return_tensors="pt")
    length = inputs["input_ids"].shape[1]
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None) or length + max_new_tokens
    if not 0 < length < limit:
        raise UserError(f"The prompt has {length} tokens, and this model takes 1 to {limit - 1}.")
    output = model.generate(
        input_ids=inputs["input_ids"].to(model.device),
        attention_mask=inputs["attention_mask"].to(model.device),
        max_new_tokens=min(max_new_tokens, limit - length),
        pad_token_id=tokenizer.eos_token_id,
        use_cache=True,
        **({"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}),
    )
    return str(tokenizer.decode(output[0, length:], skip_special_tokens=True))


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="emonavi generate", description="Try the result of a run.")
    parser.add_argument("run", type=Path, help="a run's --output_dir, or one of its checkpoints")
    parser.add_argument("--prompt", required=True)
    parser.add_argument("--system")
    parser.add_argument("--max_new_tokens", type=int, default=256)
    parser.add_argument("--temperature", type=float, default=0.0, help="0, the default, takes the likeliest token")
    parser.add_argument("--seed", type=int, help="for a temperature above 0")
    args = parser.parse_args(argv)
    require_at_least(1, max_new_tokens=args.max_new_tokens)
    require_at_least(0, temperature=args.temperature)
    if args.seed is not None:
        set_seed(args.seed)
    trained = open_trained(args.run)
    model, tokenizer, record = trained.load(), trained.tokenizer, trained.record
    if trained.task.labels:
        print(classify(model, tokenizer, args.prompt))
        return 0
    chat = bool(tokenizer.chat_template) and record.chat is not False
    print(
        answer(
            model,
            tokenizer,
            args.prompt,
            chat=chat,
            system=record.system if args.system is None else args.system,
            max_new_tokens=args.max_new_tokens,
            temperature=args.temperature,
        )
    )
    return 0
