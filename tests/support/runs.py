"""What tests ask of a run's folder."""

import contextlib
import re
from pathlib import Path

import torch
import yaml
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from torch.nn import functional
from transformers import AutoModelForCausalLM

from hf_emonavi.runs import checkpoints
from tests.support import tiny

ROOT = Path(__file__).parents[2]


def history(run, key):
    return [entry[key] for entry in tiny.read_json(run / "trainer_state.json")["log_history"] if key in entry]


def steps_kept(run):
    return [checkpoint.step for checkpoint in checkpoints.find_all(run) if not checkpoint.faults]


def same_weights(one, other):
    ours, theirs = (load_file(next(run.glob("*.safetensors"))) for run in (one, other))
    # FSDP saves a tied tensor under both its names.
    torch.testing.assert_close({name: ours[name] for name in theirs}, theirs, atol=1e-4, rtol=0)


def run_the_cards_example(run):
    names = {}
    with contextlib.chdir(run):
        exec(re.search(r"```python\n(.*)```", (run / "README.md").read_text(), re.S)[1], names)
    return names


def scores_by_the_cards_own_example(run):
    names = run_the_cards_example(run)
    model, tokenizer, rows = names["model"].eval(), names["tokenizer"], tiny.labelled(13, seed=1)
    with torch.no_grad():
        logits = torch.cat([model(torch.tensor([tokenizer(row["text"])["input_ids"]])).logits for row in rows])
    numbers = {name: number for number, name in model.config.id2label.items()}
    labels = torch.tensor([numbers[row["label"]] for row in rows])
    return functional.cross_entropy(logits, labels).item(), (logits.argmax(1) == labels).float().mean().item()


def foreign(base, folder, seed=0, **config):
    """A random adapter, as stock PEFT saves it."""
    torch.manual_seed(seed)
    config = LoraConfig(**{"task_type": "CAUSAL_LM", "init_lora_weights": False, **config})
    get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).save_pretrained(folder)
    return folder


def stage_flags(recipes, stages, out="run", **shared):
    config = recipes.root / f"{out}.yaml"
    config.write_text(yaml.safe_dump({"max_steps": 4, "lora_r": 4, **shared, "stages": stages}))
    return {"recipe": "layered", "out": out, "config": config, "train_file": None}
