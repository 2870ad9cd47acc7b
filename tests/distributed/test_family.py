"""Under each engine, a member equals its result on one process or is refused by name."""

import functools

import pytest

from hf_emonavi.control.members import MEMBERS
from hf_emonavi.registration import NAMES
from tests import launch
from tests.distributed import worker

pytestmark = pytest.mark.processes


def each_member(folder):
    results = {}
    for name in NAMES:
        try:
            outcome = worker.train(folder, optim=name, max_steps=8)
            results[name] = outcome.engine[0], [outcome.eval_loss, *outcome.logged("emo/step_size")], outcome.replica
        except ValueError as error:
            results[name] = str(error)
    return results


@functools.cache
def alone(folder):
    return launch.launch("single", each_member, folder)[0]


@pytest.mark.parametrize("engine", [entry for entry in launch.ENGINES if "zero1" not in str(entry)])
def test_equals_one_process_or_is_refused(tmp_path, tmp_path_factory, engine):
    expected = alone(tmp_path_factory.getbasetemp() / "family")
    for name, result in launch.agreed(launch.launch(engine, each_member, tmp_path)).items():
        if engine == "ddp" or MEMBERS[NAMES[name]].elementwise:
            assert result[:2] == (engine, pytest.approx(expected[name][1], rel=1e-4))
        else:
            assert result.startswith(f"{name} cannot run under FSDP2 or ZeRO")
