"""Two launchers, each in a network namespace of its own, as two machines with a shared disk would run them."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.launch import CONFIGS
from tests.support import tiny
from tests.support.runs import same_weights, steps_kept

pytestmark = [
    pytest.mark.processes,
    pytest.mark.skipif("EMONAVI_TEST_MACHINES" not in os.environ, reason="set EMONAVI_TEST_MACHINES=1; needs root"),
]

ADDRESSES = ("10.77.0.1", "10.77.0.2")  # They exist only inside the namespaces.


@contextlib.contextmanager
def two_machines():
    """For each, the words that run a command on it. A cable joins them, and nothing else can be reached."""
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        pytest.skip("needs unshare, nsenter and ip")
    hold = ["unshare", "--net", "sh", "-c", "echo ready; exec cat"]  # Lives until its input is closed.
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(hold, **pipes) as first, subprocess.Popen(hold, **pipes) as second:
        if not (first.stdout.readline() and second.stdout.readline()):
            pytest.skip("this user may not create network namespaces")
        machines = [["nsenter", "--target", str(holder.pid), "--net"] for holder in (first, second)]
        cable = f"ip link add name cable type veth peer name cable netns {second.pid}"
        if subprocess.run([*machines[0], *cable.split()]).returncode:
            pytest.skip("this kernel has no veth")
        for machine, address in zip(machines, ADDRESSES, strict=True):
            setup = f"ip address add {address}/24 dev cable && ip link set cable up && ip link set lo up"
            subprocess.run([*machine, "sh", "-c", setup], check=True)
        yield machines


def kill(launcher):
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in [*psutil.Process(launcher.pid).children(recursive=True), launcher]:
            process.send_signal(signal.SIGKILL)


@contextlib.contextmanager
def launched(machines, argv, logs):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "cable", "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
    launchers = []
    try:
        for rank, machine in enumerate(machines):
            flags = f"--num_processes 2 --machine_rank {rank} --main_process_ip {ADDRESSES[0]} -m hf_emonavi".split()
            command = [sys.executable, "-m", "accelerate.commands.launch", "--config_file", CONFIGS / "multi_node.yaml"]
            with (logs / f"machine{rank}.log").open("w") as log:
                launchers.append(
                    subprocess.Popen([*machine, *command, *flags, *argv], env=environment, stdout=log, stderr=log)
                )
        yield launchers
    finally:
        for launcher in launchers:
            if launcher.poll() is None:
                kill(launcher)
            launcher.wait()


def test_a_run_on_two_machines_survives_the_loss_of_one(recipes, tmp_path):
    data = tiny.write_rows(tmp_path / "a.jsonl", tiny.counting(24))
    flags = {"train_file": data, "eval_file": data, "save_steps": 5}
    flags |= {"per_device_train_batch_size": 4}
    run, log = recipes.root / "run", tmp_path / "machine0.log"
    with two_machines() as machines:
        with launched(machines, recipes.command(max_steps=100_000, **flags), tmp_path) as (first, second):
            while first.poll() is None and second.poll() is None and not any(run.glob("checkpoint-1?")):
                time.sleep(0.05)
            assert first.poll() is second.poll() is None, log.read_text()
            kill(second)
            assert first.wait(timeout=120) != 0  # The other machine ends, and does not hang.
        steps = steps_kept(run)[0] + 3
        with launched(machines, recipes.command(max_steps=steps, **flags), tmp_path) as launchers:
            assert [launcher.wait(timeout=300) for launcher in launchers] == [0, 0], log.read_text()
    assert "Continuing from" in log.read_text()
    same_weights(run, recipes("lora", "alone", max_steps=steps, **flags | {"per_device_train_batch_size": 8}))
