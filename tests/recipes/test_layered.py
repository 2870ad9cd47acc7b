import dataclasses
import itertools
import runpy
import signal
import sys
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from hf_emonavi.data.corpus import with_replay
from hf_emonavi.models import adapters
from hf_emonavi.training.job import Stage, prepare
from tests import launch
from tests.support import forks, stock, tiny
from tests.support.forks import kill_before
from tests.support.runs import ROOT, history, scores_by_the_cards_own_example, stage_flags


@pytest.fixture
def tasks(tmp_path):
    """Two tasks that contradict nothing in each other."""
    backwards = [{"prompt": row["prompt"][4:] + "?", "response": "tree moon sun six"} for row in tiny.counting(40, 2)]
    files = {}
    for name, rows in (("a", tiny.counting(40)), ("b", backwards)):
        held_out = tiny.write_rows(tmp_path / f"{name}-held.jsonl", rows[::5])
        train = tiny.write_rows(tmp_path / f"{name}.jsonl", [row for row in rows if row not in rows[::5]])
        files[name] = {"train_file": str(train), "eval_file": str(held_out)}
    return files


def every_kind(tasks):
    return [
        {"name": "first", **tasks["a"]},
        {"name": "same", "method": "continue", "blocks": "top 1", **tasks["a"]},
        {"name": "over", "lora_r": 2, **tasks["b"]},
        {"name": "top", "method": "full", "blocks": "top 1", **tasks["b"]},
        {"name": "all", "method": "continue", **tasks["a"]},
        {"name": "last", **tasks["b"]},
    ]


def assert_stages_load_by_themselves(run, stages):
    for number, stage in enumerate(stages):
        results = tiny.read_json(run / stage["name"] / "all_results.json")
        reported = [*results.get("earlier_stages", {}).values(), results["eval_loss"]]
        for at in {0, number}:
            held_out = run / stages[at]["eval_file"]
            assert stock.held_out_loss(run / stage["name"], held_out) == pytest.approx(reported[at], abs=1e-4)


def test_each_stage_starts_from_the_last_and_loads_by_itself(recipes, tasks):
    stages = every_kind(tasks)
    run = recipes(**stage_flags(recipes, stages, eval_on_start=True))
    assert_stages_load_by_themselves(run, stages)
    for before, stage in itertools.pairwise(stages):
        expected = stock.held_out_loss(run / before["name"], run / stage["eval_file"])
        assert history(run / stage["name"], "eval_loss")[0] == pytest.approx(expected, abs=1e-4)
    assert (
        f"after last      {tiny.read_json(run / 'last/all_results.json')['earlier_stages']['first']:.4f}"
        in recipes.printed
    )

    same, over = (adapters.read(run / name).layers for name in ("same", "over"))
    for name, layer in same.items():
        assert torch.equal(over[name].a[:4], layer.a), name
        assert torch.equal(over[name].b[:, :4], layer.b), name
    for earlier, later in (("first", "same"), ("top", "all")):
        one, other = (load_file(next((run / name).glob("*.safetensors"))) for name in (earlier, later))
        assert {name for name in one if not torch.equal(one[name], other[name])} == {
            name for name in one if later == "all" or "layers.1." in name
        }
    assert (run / "last/README.md").read_text().count(". Stage ") == 6


def test_the_controller_starts_afresh_in_each_stage(recipes, tasks):
    stages = [{"name": "a", **tasks["a"]}, {"name": "b", "max_steps": 1, **tasks["b"]}]
    run = recipes(**stage_flags(recipes, stages, method="full", logging_steps=1))
    assert history(run / "b", "emo/ema_long") == pytest.approx(history(run / "b", "loss"))


def test_a_finished_stage_stays_so_if_a_later_release_would_replay_more_rows(recipes, tasks):
    stages = [{"name": "a", **tasks["a"]}, {"name": "b", "num_train_epochs": 1, **tasks["b"]}]
    with mock.patch("hf_emonavi.training.job.with_replay", lambda corpus, *_: corpus):
        run = recipes(**stage_flags(recipes, stages, replay=1))
    before = tiny.snapshot(run / "b")
    recipes(**stage_flags(recipes, [*stages, {"name": "c", **tasks["a"]}], replay=1))
    assert (tiny.snapshot(run / "b"), tiny.outcome(run / "c")["steps"]) == (before, 4)
    stages[1]["num_train_epochs"] = 2
    assert "epochs was 1.0 and is now 2.0" in recipes.error(**stage_flags(recipes, stages, replay=1))


def test_a_new_stage_trains_alone_and_a_changed_one_is_named(recipes, tasks):
    first, second = {"name": "a", **tasks["a"]}, {"name": "b", **tasks["b"]}
    run = recipes(**stage_flags(recipes, [first]))
    finished = tiny.snapshot(run / "a")
    recipes(**stage_flags(recipes, [first, second]))
    assert tiny.snapshot(run / "a") == finished
    assert tiny.outcome(run / "b") == tiny.outcome(recipes(**stage_flags(recipes, [first, second], "at-once")) / "b")

    everything = tiny.snapshot(run)
    for stages, name, change in [
        ([first | tasks["b"], second], "a", "the training data was"),
        ([first | {"max_steps": 9}, second], "a", "max_steps was 4 and is now 9"),
        ([first, second | {"replay": 0}], "b", "replay was 0.25 and is now 0"),
        ([second], "b", "the list of earlier stages was ['a']"),
    ]:
        message = recipes.error(**stage_flags(recipes, stages))
        assert message.startswith(f"Stage {name!r}")
        assert change in message
    assert tiny.snapshot(run) == everything
    assert recipes.other("generate", run, "--prompt", "a") == recipes.other("generate", run / "b", "--prompt", "a")
    recipes.other("generate", run / "b/checkpoint-4", "--prompt", "a", status=1)


@pytest.mark.parametrize(
    ("stage", "cause"),
    [
        ({"name": "../b"}, "a stage's name is its folder's"),
        ({"name": "A"}, "unlike the others"),
        ({"name": None, "nmae": "b"}, "unknown key 'nmae'"),
        ({"block": "all"}, "stage 'b': unknown key 'block'. Did you mean blocks?"),
        ({"train_file": "absent.csv"}, "Stage 'b': absent.csv: no such file"),
        ({"method": "full", "lora_r": 2}, "takes no lora_r"),
        ({"adapter": "x"}, "belongs at the top"),
    ],
)
def test_a_mistake_in_a_later_stage_is_found_before_the_first_trains(recipes, tasks, stage, cause):
    assert cause in recipes.error(
        **stage_flags(recipes, [{"name": "a", **tasks["a"]}, {"name": "b", **tasks["b"], **stage}])
    )
    assert not (recipes.root / "run").exists()


@pytest.mark.processes
@pytest.mark.parametrize("name", ["same", "over", "all"])
def test_a_kill_in_any_stage_resumes_there(recipes, tasks, name):
    stages = every_kind(tasks)
    stages = stages[3:5] if name == "all" else stages[: 2 + (name == "over")]
    command = stage_flags(recipes, stages, save_steps=2)
    killed = forks.run(recipes.command(**command), kill_before, "open", f"{name}/checkpoint-4/trainer_state.json")
    assert killed == -signal.SIGKILL
    run = recipes(**command)
    assert f"Continuing from {run / name}/checkpoint-2" in recipes.messages
    assert tiny.outcome(run / name) == tiny.outcome(recipes(**stage_flags(recipes, stages, "straight")) / name)


def test_replay_protects_the_first_task(recipes, tasks):
    stages = [{"name": name, **files} for name, files in tasks.items()]
    losses = []
    for out, replay in (("with", {}), ("without", {"replay": 0})):
        run = recipes(**stage_flags(recipes, stages, out, method="full", max_steps=30, **tiny.BOLD, **replay))
        losses.append(tiny.read_json(run / "b/all_results.json")["earlier_stages"]["a"])
    assert losses[0] < 0.8 * losses[1]


def test_replay_brings_no_held_out_prompt_and_no_duplicate(recipes, llama, tmp_path):
    def corpus(name, rows):
        values = {"model_name_or_path": str(llama), "train_file": [str(tiny.write_rows(tmp_path / name, rows))]}
        return prepare("lora", values | {"use_cpu": True}, Stage()).corpus

    earlier, later = corpus("a.jsonl", tiny.counting(60)), corpus("b.jsonl", tiny.counting(60)[:20])
    mixed = with_replay(later, [earlier, earlier], 100)
    replayed = mixed.train["group"][len(later.train) :]
    assert 0 < len(replayed) == len(set(replayed)) == mixed.replayed
    assert not set(replayed) & {*later.train["group"], *later.held_out["group"], *earlier.held_out["group"]}

    # An evaluation file may ask what the training file asks, and those are the prompts that must not be forgotten.
    asked_again = dataclasses.replace(earlier, held_out=earlier.train)
    new = dataclasses.replace(later, held_out=later.train)
    assert (
        with_replay(new, [asked_again], 100).replayed == len(set(earlier.train["group"]) - set(new.train["group"])) > 0
    )


def test_a_classifier_is_layered_with_its_head(recipes, tmp_path):
    held_out = tiny.write_rows(tmp_path / "held.jsonl", tiny.labelled(13, seed=1))
    data = {"train_file": str(tiny.write_rows(tmp_path / "a.jsonl", tiny.labelled(30))), "eval_file": str(held_out)}
    stages = [{"name": "a"}, {"name": "b", "blocks": "top 1"}, {"name": "c", "method": "full"}]
    model = tiny.save_model(tmp_path / "model", "distilbert")
    run = recipes(**stage_flags(recipes, stages, eval_on_start=True, **data), model_name_or_path=model)
    for earlier, later in ("ab", "bc"):
        assert history(run / later, "eval_loss")[0] == pytest.approx(tiny.outcome(run / earlier)["eval_loss"], abs=1e-5)
        assert scores_by_the_cards_own_example(run / later)[0] == pytest.approx(
            tiny.outcome(run / later)["eval_loss"], abs=1e-5
        )


@pytest.mark.processes
@pytest.mark.parametrize("engine", [launch.ENGINES[0], launch.ENGINES[1], launch.ENGINES[-1]])
def test_stages_on_two_processes(recipes, tasks, engine):
    stages = [stage for stage in every_kind(tasks)[:5] if stage["name"] != "same"]
    argv = recipes.command(**stage_flags(recipes, stages, max_steps=2), use_cpu=None, bf16=False)
    assert launch.launch(engine, forks.command, argv) == [0] * launch.WORLD, (recipes.root / "run.log0").read_text()
    assert_stages_load_by_themselves(recipes.root / "run", stages)
    assert f"| Processes | {launch.WORLD} |" in (recipes.root / "run/all/README.md").read_text()


def test_the_shipped_script_runs_the_shipped_yaml(recipes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["first", "second"]):
        tiny.write_rows(tmp_path / f"{name}.jsonl", tiny.counting(20, seed))
    command = recipes.command("layered", config=ROOT / "recipes/layered.yaml", train_file=None, max_steps=2)
    monkeypatch.setattr(sys, "argv", command)
    with pytest.raises(SystemExit, match=r"^0$"):
        runpy.run_path(str(ROOT / "recipes/layered.py"), run_name="__main__")
    assert list(tiny.read_json(tmp_path / "run/top/all_results.json")["earlier_stages"]) == ["first", "second"]
