"""Controllers that release 0.5.0 stored, 200 steps into a run with a loss of 1 and a steady gradient."""

import json
from pathlib import Path

import pytest

from hf_emonavi.control import controller, migration
from hf_emonavi.control.controller import Control
from hf_emonavi.control.options import Options
from hf_emonavi.control.rate import Rate, Sums

STORED = json.loads((Path(__file__).parents[1] / "fixtures" / "controllers-format-5.json").read_bytes())
NORMS = {"language model": {"body": (100.0, 1.0)}, "classifier": {"body": (100.0, 1.0), "head": (2.0, 0.1)}}


def go_on(control, kind, sizes):
    for size in sizes:
        sums = Sums({name: (size * l1, size * l2) for name, (l1, l2) in NORMS[kind].items()}, size, 0.0)
        control = controller.learn(controller.decide(control, Options()), 1.0, sums, True, Options())
    return control


@pytest.mark.parametrize("kind", NORMS)
def test_it_goes_on_at_the_rates_of_a_run_that_had_this_rule_all_along(kind):
    converted = migration.read(migration.from_format_5(STORED[kind]))
    native = go_on(Control(rate=Rate(classes=10)), kind, [1.0] * 200)
    ours, expected = (go_on(control, kind, [0.01] + [1.0] * 9) for control in (converted, native))  # an easy batch
    assert ours.steps == expected.steps
    for name, group in expected.rate.groups.items():
        assert ours.rate.groups[name].value == pytest.approx(group.value, rel=0.02)
