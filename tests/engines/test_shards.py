"""Sharded runs that go on with another number of processes, and sharded 4-bit weights."""

import hashlib
import itertools
import signal
from unittest import mock

import pytest
import torch

from hf_emonavi.engines import resharding
from tests import launch
from tests.support import stock, tiny
from tests.support.forks import on_each_rank, on_engine
from tests.support.runs import history, same_weights

ZERO = launch.ENGINES[-1].marks
ADAMW = {"optim": "adamw_torch", "learning_rate": 0.01}


def test_a_window_is_a_slice_of_the_concatenation():
    whole = torch.arange(9)
    for sizes, start, length in itertools.product(([9], [4, 0, 3, 2], [5, 4, 0]), range(12), range(12)):
        assert torch.equal(resharding.window(whole.split(sizes), start, length), whole[start : start + length])


@pytest.mark.processes
@pytest.mark.parametrize(
    ("engine", "recipe", "counts", "own"),
    [
        pytest.param("zero2", "full", (2, 3), {}, marks=ZERO),
        pytest.param("zero3", "full", (3, 2), {}, marks=ZERO),
        pytest.param("zero1", "lora", (2, 1), ADAMW, marks=ZERO),
    ],
)
def test_a_zero_run_continues_on_another_number_of_processes(recipes, monkeypatch, engine, recipe, counts, own):
    data = tiny.write_rows(recipes.root / "a.jsonl", tiny.counting(24))
    flags = {"train_file": data, "eval_file": data, "max_steps": 6, "logging_steps": 1, "bf16": False, **own}
    for count, stop in zip(counts, (3, None), strict=True):
        monkeypatch.setattr(launch, "WORLD", count)
        run = on_engine(recipes, engine, recipe, "run", stop, per_device_train_batch_size=6 // counts[0], **flags)
    alone = recipes(recipe, "alone", per_device_train_batch_size=6, **flags)
    assert history(run, "loss") == pytest.approx(history(alone, "loss"), abs=1e-4)
    same_weights(run, alone)


@pytest.mark.processes
@pytest.mark.parametrize(
    ("engine", "later", "own"),
    [("fsdp2", 3, {}), pytest.param("zero3", 1, {}, marks=ZERO), pytest.param("zero2", 1, tiny.BOLD, marks=ZERO)],
)
def test_the_best_weights_outlive_a_change_of_the_number(recipes, monkeypatch, engine, later, own):
    """Training undoes what the base knows, so the best weights are those of the first evaluation."""
    data = tiny.write_rows(recipes.root / "a.jsonl", [row | {"response": "red red red"} for row in tiny.noise(12)])
    held = tiny.write_rows(recipes.root / "b.jsonl", [row | {"response": "owl " * 20} for row in tiny.noise(6, 1)])
    base = recipes("full", "base", train_file=held, eval_file=held, max_steps=10, **tiny.BOLD)
    flags = {"model_name_or_path": base, "train_file": data, "eval_file": held}
    flags |= {"max_steps": 5, "load_best_model_at_end": True, "bf16": False}
    flags |= {"per_device_train_batch_size": 3, "eval_steps": 2, **own}
    for count, stop in ((2, 3), (later, None)):
        monkeypatch.setattr(launch, "WORLD", count)
        run = on_engine(recipes, engine, "full", "run", stop, **flags)
    result, losses = tiny.outcome(run), history(run, "eval_loss")
    assert result["result_step"] == 2
    assert [result["eval_loss"], stock.held_out_loss(run, held)] == pytest.approx([losses[1]] * 2, abs=1e-4)


def in_four_bits(argv, signal_at):
    """The codes that each product was taken with, where copies treat a 16-bit NaN as CUDA's do."""
    from bitsandbytes.nn import Linear4bit

    codes, forward, copy = set(), Linear4bit.forward, torch._foreach_copy_

    def seen(self, inputs):
        codes.add(hashlib.sha256(self.weight.data.clone().cpu().numpy().tobytes()).hexdigest())
        return forward(self, inputs)

    def through_float32(targets, sources):
        copy(targets, [one.where(~one.isnan(), torch.nan) if one.itemsize == 2 else one for one in sources])

    mock.patch("transformers.training_args.is_torch_bf16_gpu_available", return_value=True).start()
    Linear4bit.forward, torch._foreach_copy_ = seen, through_float32
    return on_each_rank(argv, signal_at)[0], codes


@pytest.mark.processes
def test_fsdp2_shards_4bit_weights_bit_for_bit_and_resumes(recipes):
    pytest.importorskip("bitsandbytes")
    data = tiny.write_rows(recipes.root / "a.jsonl", tiny.counting(24))
    flags = {"train_file": data, "eval_file": data, "max_steps": 4, "logging_steps": 1, "use_cpu": None, **tiny.BOLD}
    flags |= {"load_in_4bit": True, "bf16": True, "gradient_checkpointing": True}
    ((status, codes),) = launch.launch("single", in_four_bits, recipes.command("lora", "alone", **flags), None)
    assert (status, len(codes)) == (0, 14)
    argv = recipes.command("lora", "run", per_device_train_batch_size=8 // launch.WORLD, **flags)
    for stop, status in ((2, 128 + signal.SIGTERM), (None, 0)):
        found = launch.agreed(launch.launch("fsdp2", in_four_bits, argv, stop))
        assert found == (status, codes), (recipes.root / "run.log0").read_text()
    for key in ("loss", "eval_loss"):
        assert history(recipes.root / "run", key) == pytest.approx(history(recipes.root / "alone", key), rel=5e-3)
