"""The shipped accelerate files, and settings that are refused."""

import pytest
from accelerate import ParallelismConfig

from tests import launch, tiny
from tests.distributed import worker

pytestmark = pytest.mark.processes

# File: engine, machines, processes.
LAYOUTS = {
    "cpu": ("use_cpu", 1, 1),
    "one_gpu": (None, 1, 1),
    "ddp": ("multi_gpu", 1, 2),
    "fsdp2": ("use_fsdp", 1, 2),
    "zero2": ("use_deepspeed", 1, 2),
    "zero3": ("use_deepspeed", 1, 2),
    "multi_node": ("multi_gpu", 2, 16),
}


@pytest.mark.parametrize("name", sorted(path.stem for path in launch.CONFIGS.iterdir()))
def test_accelerate_reads_each_file(name):
    args = launch.launcher_arguments(name)
    engine = next((flag for flag in ("use_cpu", "multi_gpu", "use_fsdp", "use_deepspeed") if getattr(args, flag)), None)
    assert (engine, args.num_machines, args.num_processes) == LAYOUTS[name]


def refusals(folder, configs):
    messages = []
    for config in configs:
        base = dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto")
        made = tiny.trainer(folder, use_cpu=False, deepspeed={"zero_optimization": {"stage": 2}, **base, **config})
        with pytest.raises(ValueError, match=r"EmoNAVI|DeepSpeed") as caught:
            made.train()
        assert made.state.global_step == 0
        messages.append(str(caught.value))
    return messages


@pytest.mark.skipif(not launch.HAS_DEEPSPEED, reason="the deepspeed extra is not installed")
def test_deepspeed_settings_are_refused_by_name(tmp_path):
    configs = {
        "'optimizer'": {"optimizer": {"type": "AdamW"}},
        "'scheduler'": {"scheduler": {"type": "WarmupLR"}},
        "zero_optimization.stage": {"zero_optimization": {"stage": 0}},
        "offload_optimizer.device": {"zero_optimization": {"stage": 3, "offload_optimizer": {"device": "nvme"}}},
        "offload_optimizer.ratio": {
            "zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu", "ratio": 0.5}}
        },
        "autotp_size": {"tensor_parallel": {"autotp_size": 2}},
    }
    messages = launch.agreed(launch.launch("zero2", refusals, tmp_path, list(configs.values())))
    assert [name for name, message in zip(configs, messages, strict=True) if name not in message] == []


def test_fsdp1_is_refused_by_name(tmp_path):
    flags = ["--fsdp_version", "1", "--fsdp_reshard_after_forward", "FULL_SHARD", "--fsdp_sync_module_states", "false"]
    with pytest.raises(launch.Failed, match="Set fsdp_version to 2"):
        worker.run("fsdp2", tmp_path, flags=flags)


@pytest.mark.parametrize("size", ["tp_size", "cp_size"])
def test_other_kinds_of_parallelism_are_refused_by_name(tmp_path, monkeypatch, size):
    made = tiny.trainer(tmp_path)
    monkeypatch.setattr(made.accelerator.state, "parallelism_config", ParallelismConfig(**{size: 2}))
    with pytest.raises(ValueError, match=size):
        made.train()
