"""The held-out loss of a run, computed with stock libraries only: `python stock.py HELD_OUT RUN...`."""

import json
import sys
from pathlib import Path

import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer


def load(run):
    adapter = (run / "adapter_config.json").exists()
    return (AutoPeftModelForCausalLM if adapter else AutoModelForCausalLM).from_pretrained(run).eval()


def held_out_loss(run, held_out):
    model, tokenizer = load(run), AutoTokenizer.from_pretrained(run)
    total = count = 0
    for row in map(json.loads, held_out.read_text().splitlines()):
        prompt = tokenizer(row["prompt"] + "\n")["input_ids"]
        response = [*tokenizer(row["response"])["input_ids"], tokenizer.eos_token_id]
        with torch.no_grad():
            output = model(torch.tensor([prompt + response]), labels=torch.tensor([[-100] * len(prompt) + response]))
        total, count = total + output.loss.item() * len(response), count + len(response)
    return total / count


if __name__ == "__main__":
    sys.modules["hf_emonavi"] = None  # Importing it now fails.
    print(json.dumps([held_out_loss(Path(run), Path(sys.argv[1])) for run in sys.argv[2:]]))
