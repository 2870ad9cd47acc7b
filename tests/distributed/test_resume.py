"""A restart in new processes changes nothing."""

import pytest
import torch

from tests import launch
from tests.distributed import worker

pytestmark = pytest.mark.processes
SAVING = {"save_strategy": "steps", "save_steps": 100, "eval_strategy": "steps", "eval_steps": 5}


@pytest.mark.parametrize("engine", ["single", *launch.ENGINES])
# At the end of an epoch, and within one. tests/engines/test_engines.py resumes LoRA on each engine.
@pytest.mark.parametrize(("bf16", "first"), [(False, 8), (True, 5)], ids=["fp32", "bf16"])
def test_a_finished_run_extends_to_the_longer_one_bit_for_bit(tmp_path, engine, bf16, first):
    given = {"dropout": 0.1, **SAVING, **({"dtype": torch.bfloat16, "bf16": True} if bf16 else {})}
    given["eval_steps"] = first  # Trainer evaluates at the end of a run, and the stop signal remembers it
    straight = worker.run(engine, tmp_path / "straight", max_steps=11, **given)
    worker.run(engine, tmp_path / "parts", max_steps=first, **given)
    resumed = worker.run(
        engine, tmp_path / "parts", max_steps=11, resume=tmp_path / f"parts/checkpoint-{first}", **given
    )
    assert resumed.control == straight.control
    torch.testing.assert_close(
        *(worker.saved_weights(tmp_path / name) for name in ("parts", "straight")), rtol=0, atol=0
    )


def test_fsdp2_resumes_from_a_sharded_checkpoint(tmp_path):
    def run(folder, **given):
        return worker.run("fsdp2", folder, flags=["--fsdp_state_dict_type", "SHARDED_STATE_DICT"], **SAVING, **given)

    straight = run(tmp_path / "straight", max_steps=9)
    run(tmp_path, max_steps=5)
    resumed = run(tmp_path, max_steps=9, resume=tmp_path / "checkpoint-5")
    assert (tmp_path / "checkpoint-5" / "optimizer_0").is_dir()
    assert (resumed.control, resumed.eval_loss) == (straight.control, straight.eval_loss)


@pytest.mark.parametrize(("first", "then"), [("ddp", "single"), ("single", "ddp")])
def test_a_ddp_checkpoint_resumes_on_another_number_of_processes(tmp_path, first, then):
    straight = worker.run(first, tmp_path / "straight", max_steps=11, **{**SAVING, "save_steps": 5})
    resumed = worker.run(then, tmp_path, max_steps=11, resume=tmp_path / "straight/checkpoint-5", **SAVING)
    assert resumed.logged("emo/step_size") == pytest.approx(straight.logged("emo/step_size"), rel=1e-5)
    torch.testing.assert_close(
        worker.saved_weights(tmp_path), worker.saved_weights(tmp_path / "straight"), rtol=0, atol=1e-4
    )


@pytest.mark.parametrize("kind", ["FULL_STATE_DICT", "SHARDED_STATE_DICT"])
def test_fsdp2_goes_on_with_the_buffers_that_its_checkpoint_has(tmp_path, kind):
    """As one of format 1 or 2 has both of Adam's moments, where a new optimizer would have the matrix direction's."""

    def run(folder, **given):
        flags, saving = ["--fsdp_state_dict_type", kind], {"save_strategy": "steps", "save_steps": 3}
        return worker.run("fsdp2", folder, flags=flags, lora=True, max_steps=6, **saving, **given)

    straight = run(tmp_path / "straight", optim_args="direction=adam, betas=(0.9, 0.999)")
    resumed = run(tmp_path, resume=tmp_path / "straight" / "checkpoint-3")
    assert (resumed.control, resumed.replica) == (straight.control, straight.replica)
