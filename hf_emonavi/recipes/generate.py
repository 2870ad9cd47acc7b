"""Try a result: `emonavi generate RUN --prompt TEXT`."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase, set_seed

from hf_emonavi.data.chat import ChatFormat
from hf_emonavi.data.errors import UserError
from hf_emonavi.recipes.checkpoints import MARKER
from hf_emonavi.recipes.folder import RECORD
from hf_emonavi.recipes.models import loading
from hf_emonavi.recipes.options import require_at_least
from hf_emonavi.recipes.storage import read_record


def load_result(run: Path) -> tuple[Any, PreTrainedTokenizerBase]:
    """The model or adapter in a run's folder or in one of its checkpoints, with its tokenizer."""
    adapter = (run / "adapter_config.json").is_file()
    if not adapter and not (run / "config.json").is_file():
        unfinished = " Finish the run, or name one of its checkpoints." if (run / RECORD).is_file() else ""
        raise UserError(f"{run} is not a folder with a model or an adapter.{unfinished}")
    device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    config = PeftConfig.from_pretrained(str(run)) if adapter else None
    name, revision = (config.base_model_name_or_path, config.revision) if config else (str(run), None)
    with loading(name):
        model = AutoModelForCausalLM.from_pretrained(name, revision=revision, dtype="auto" if device else torch.float32)
        model = PeftModel.from_pretrained(model, str(run)) if adapter else model
        return model.to(device or "cpu").eval(), AutoTokenizer.from_pretrained(str(run))


def answer(
    model: Any,
    tokenizer: PreTrainedTokenizerBase,
    prompt: str,
    *,
    chat: bool = True,
    max_new_tokens: int = 256,
    temperature: float = 0.0,
) -> str:
    """The reply to a prompt as training formats it, or with `chat=False` the continuation of a text."""
    usual = model.generation_config.eos_token_id
    stops = {tokenizer.eos_token_id, *(usual if isinstance(usual, list) else [usual])}
    if chat:
        messages = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        stops.add(ChatFormat(tokenizer).closing_token_id())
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
        eos_token_id=sorted(stops - {None}),
        pad_token_id=tokenizer.eos_token_id,
        use_cache=True,
        **({"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}),
    )
    return str(tokenizer.decode(output[0, length:], skip_special_tokens=True))


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="emonavi generate", description="Try the result of a run.")
    parser.add_argument("run", type=Path, help="a run's --output_dir, or one of its checkpoints")
    parser.add_argument("--prompt", required=True)
    parser.add_argument("--max_new_tokens", type=int, default=256)
    parser.add_argument("--temperature", type=float, default=0.0, help="0, the default, takes the likeliest token")
    parser.add_argument("--seed", type=int, help="for a temperature above 0")
    args = parser.parse_args(argv)
    require_at_least(1, max_new_tokens=args.max_new_tokens)
    require_at_least(0, temperature=args.temperature)
    if args.seed is not None:
        set_seed(args.seed)
    model, tokenizer = load_result(args.run)
    record = read_record(args.run / RECORD) or read_record(args.run / MARKER)
    chat = record["chat"] if record else bool(tokenizer.chat_template)
    print(
        answer(
            model, tokenizer, args.prompt, chat=chat, max_new_tokens=args.max_new_tokens, temperature=args.temperature
        )
    )
    return 0
