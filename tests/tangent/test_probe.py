"""`emonavi probe` on tiny models."""

import math

import pytest

from hf_emonavi.tangent import probe
from hf_emonavi.tangent.short_run import Probed, Sweep
from hf_emonavi.training.options import parse
from tests.support import tiny


@pytest.mark.parametrize(("model", "flags"), [("llama", {"learning_rate": 0.003}), ("gpt2", {})])
def test_the_slope_is_that_of_real_runs(recipes, request, model, flags):
    command = recipes.command(model_name_or_path=request.getfixturevalue(model), max_steps=8, **flags)
    run, options = probe.set_up(parse("lora", command[1:]))
    probed = run.probe(lambda: None, **options)
    below, same, above = (run.train(multiplier=multiplier, **options) for multiplier in (0.98, 1, 1.02))
    assert probed.held_out_loss == pytest.approx(same, rel=1e-5)
    assert probed.held_out_slope == pytest.approx((above - below) / 0.04, rel=0.05)


def test_a_classifier_is_probed_with_the_rates_of_its_few_classes(recipes, tmp_path):
    data = tiny.write_rows(tmp_path / "a.jsonl", tiny.labelled(30))
    model = tiny.save_model(tmp_path / "model", "distilbert")
    run, options = probe.set_up(
        parse("lora", recipes.command(model_name_or_path=model, train_file=data, max_steps=9)[1:])
    )
    probed = run.probe(lambda: None, **options).held_out_loss
    assert (probed, run.classes) == (pytest.approx(run.train(**options), rel=1e-6), len(run.job.task.labels))
    run.classes = 100
    assert probed != pytest.approx(run.train(**options), rel=1e-6)


def test_it_says_which_way_to_go_and_keeps_an_earlier_plot(recipes):
    plot = recipes("probe", max_steps=8, learning_rate=0.001) / "probe.png"
    assert "The run is stable" in recipes.printed
    assert "a larger rate would do better" in recipes.printed
    assert (first := plot.read_bytes()).startswith(b"\x89PNG")
    assert recipes.status("probe", max_steps=8, learning_rate=0.5) == 1
    assert plot.read_bytes() == first
    recipes("probe", max_steps=12, learning_rate=0.5, overwrite_output_dir=True)
    assert "use a smaller rate" in recipes.printed


def test_a_run_that_is_unstable_at_too_low_a_rate_is_not_told_to_lower_it(recipes, monkeypatch):
    monkeypatch.setattr(probe, "UNSTABLE", 0.0)
    recipes("probe", max_steps=8, learning_rate=0.001)
    assert "The run is unstable" in recipes.printed
    assert "a larger rate would do better" in recipes.printed


@pytest.mark.parametrize(
    ("sweep", "advice"),
    [
        ((4.0, 3.9, 3.5, 2.5), "up"),
        ((4.0, 3.9, 3.5, 3.0), "down"),
        ((4.0, 3.9, 3.5, math.nan), "down"),
        ((4.0, 3.9, 2.8, 2.5), "down"),
        ((4.0, 2.0, 3.5, 2.5), "down"),
        ((2.0, 3.9, 3.5, 2.5), "down"),  # Every rate wrecks the model.
    ],
)
def test_an_unstable_run_is_judged_by_its_sweep_and_not_by_its_slope(sweep, advice):
    assert probe.direction(Probed(None, None, 3.0, -1e9, Sweep(*sweep))) == advice
    assert probe.direction(Probed(None, None, math.nan, math.nan, Sweep(*sweep))) == "down"


@pytest.mark.parametrize(
    ("flags", "message"), [({"optim": "adamw_torch"}, "emonavi"), ({"warmup_steps": 3}, "--warmup_steps")]
)
def test_what_it_cannot_do_is_refused(recipes, flags, message):
    assert recipes.status("probe", **flags) == 1
    assert message in recipes.messages
