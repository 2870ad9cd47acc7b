"""What the recipes would ask of a GPU, counted without one: padding, shapes, and the memory of an 8B LoRA.

    python -m benchmarks.passes --data FOLDER

FOLDER holds gsm8k/, oasst/ and taskmaster/. The memory is counted on tensors that have shapes and no values, so it
leaves out the CUDA context, the libraries' workspaces and fragments.
"""

import argparse
import json
import random
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from peft import LoraConfig, get_peft_model
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from benchmarks.templates import as_row, shipped
from hf_emonavi.data.tokens import IGNORED, Encoder
from hf_emonavi.engines import fit, memory
from hf_emonavi.models.fused_lora import streamline_adapters
from hf_emonavi.training import chunks, forward, packing
from hf_emonavi.training.losses import NextTokenLoss, Targets

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
LLAMA_8B = LlamaConfig(intermediate_size=14336, num_key_value_heads=8, vocab_size=128256, max_position_embeddings=8192)
BATCH, STEPS, CONTEXT = 8, 200, 0.5e9


def as_on_a_gpu() -> None:
    mock.patch.object(forward, "rounds_shapes", lambda _: True).start()
    mock.patch.object(packing, "LONGEST_IN_BLOCKS", 0).start()
    mock.patch.object(chunks, "CACHED_LOGITS", chunks.MOST_LOGITS["cuda"]).start()
    chunks.MOST_LOGITS["cpu"] = chunks.MOST_LOGITS["cuda"]


def planner(model: Any) -> forward.Forward:
    """What the trial on real weights finds for a Llama."""
    made = forward.Forward(model, 0, CPU)
    made.attention, made.transform = packing.PACKED, chunks.LogitTransform(LLAMA_8B.vocab_size)
    return made


def paths(message: dict[str, Any], before: tuple[dict[str, str], ...] = ()) -> Iterator[dict[str, Any]]:
    """The conversations of one of OASST's trees."""
    messages = (*before, {"role": message["role"], "content": message["text"]})
    if not message["replies"]:
        yield {"messages": list(messages)}
    for reply in message["replies"]:
        yield from paths(reply, messages)


def padding(folder: Path, skeleton: Any) -> None:
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    own, plans = tokenizer.chat_template, planner(skeleton)
    print("| Rows | Padded batches | Ours | Shapes |\n|---|---|---|---|")
    for name in ("gsm8k/train", "oasst/en_100_tree", "taskmaster/train"):
        records = list(map(json.loads, (folder / f"{name}.jsonl").read_bytes().splitlines()))
        if "oasst" in name:
            records = [path for tree in records for path in paths(tree["prompt"])]
        tokenizer.chat_template = shipped()["qwen2_5"] if "taskmaster" in name else own
        encoder = Encoder(tokenizer, 8192)
        rows = [row for record in records for row in encoder.chat(as_row(record))]
        rows = [row | {"length": len(row["input_ids"])} for row in rows if "input_ids" in row]
        draw = random.Random(0)
        steps = [draw.sample(rows, BATCH) for _ in range(STEPS)]
        sizes = [
            plans.inputs([step[row] for row in group], packing.PACKED)[0]["input_ids"].numel()
            for step in steps
            for group in plans.plan(step, 8192)
        ]
        real = sum(row["length"] for step in steps for row in step)
        padded = sum(BATCH * max(row["length"] for row in step) for step in steps)
        print(f"| {name.split('/')[0]} | {padded / real:.2f} | {sum(sizes) / real:.2f} | {len(set(sizes))} |")


class Peak(TorchDispatchMode):
    """The most bytes that tensors made inside it held at once."""

    def __init__(self, existing: list[torch.Tensor]) -> None:
        super().__init__()
        self.peak, self._live, self._seen = 0, 0, weakref.WeakSet(t.untyped_storage() for t in existing)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if torch.is_tensor(leaf)):
            if storage not in self._seen:
                self._seen.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self._live += size
        self.peak = max(self.peak, self._live)


def activations(plan: memory.Plan) -> float:
    """The peak of the first micro-batch of 8 rows of 1,024 tokens, all trained, apart from the weights."""
    rows = [{"input_ids": [row] * 1024, "labels": [IGNORED] + [row] * 1023, "length": 1024} for row in range(BATCH)]
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(LLAMA_8B, dtype=torch.bfloat16)
        model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear")).train()
    streamline_adapters(model, autocast=True, fuse=True)
    if plan.checkpointing:
        model.activation_checkpointing_enable({"use_reentrant": False})
    plans = planner(model)
    first = [rows[row] for row in plans.plan(rows, plan.tokens)[0]]
    inputs, labels = plans.inputs(first, packing.PACKED)
    assert inputs["packing"].grid
    loss = NextTokenLoss(
        model.get_output_embeddings(), plans.transform, Targets.of(labels, [1023] * len(first), CPU), 0
    )
    with FakeTensorMode(allow_non_fake_inputs=True):
        for module in model.modules():
            for tensors in (module._parameters, module._buffers):
                for name, old in tensors.items():
                    if old is not None:
                        tensors[name] = torch.empty(old.shape, dtype=old.dtype, requires_grad=old.requires_grad)
        with Peak(list(model.parameters())) as counted, packing.attending(model.config, packing.PACKED):
            with torch.autocast("cpu", torch.bfloat16), loss.sparing():
                logits = model(**inputs).logits
            loss(logits)[0].sum().backward()
    return counted.peak


def fitting(skeleton: Any) -> None:
    print("| GPU | Base | Chosen | Weights and state | Activations | Together |\n|---|---|---|---|---|---|")
    for gigabytes, four_bits in ((80, False), (24, False), (12, True)):
        held = fit.Need(skeleton, "auto", "bf16", 16, four_bits).for_weights()
        plan = memory.choose(LLAMA_8B, gigabytes * 1e9 - CONTEXT - held, CUDA, 2, 1024, True, None)
        # One 4-bit matrix at a time is unpacked.
        peak = activations(plan) + four_bits * 2 * LLAMA_8B.hidden_size * LLAMA_8B.intermediate_size
        chosen = f"{plan.tokens:,} tokens a micro-batch{', checkpointing' * plan.checkpointing}"
        sizes = " | ".join(f"{size / 1e9:.1f} GB" for size in (held, peak, held + peak))
        print(f"| {gigabytes} GB | {'4 bits' if four_bits else 'bf16'} | {chosen} | {sizes} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    folder = parser.parse_args().data
    as_on_a_gpu()
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(LLAMA_8B)
    padding(folder, skeleton)
    print()
    fitting(skeleton)


if __name__ == "__main__":
    main()
