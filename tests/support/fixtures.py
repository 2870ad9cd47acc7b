"""The fixtures that all folders share. `tests/conftest.py` registers them."""

import datasets
import pytest
from accelerate.state import AcceleratorState

from hf_emonavi import cli
from hf_emonavi.cli.train import LEARNT_NOTHING
from hf_emonavi.runs import report
from tests.support import tiny


@pytest.fixture(autouse=True)
def private_datasets_cache(tmp_path_factory, monkeypatch):
    cache = tmp_path_factory.getbasetemp() / "datasets"
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", cache)
    monkeypatch.setenv("HF_DATASETS_CACHE", str(cache))


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("models") / "tiny-llama")


@pytest.fixture(scope="session")
def gpt2(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("models") / "tiny-gpt2", "gpt2")


@pytest.fixture(scope="session")
def rows(tmp_path_factory):
    return tiny.write_rows(tmp_path_factory.mktemp("data") / "rows.jsonl", tiny.counting(50))


@pytest.fixture(scope="session")
def noise(tmp_path_factory):
    return tiny.write_rows(tmp_path_factory.mktemp("data") / "noise.jsonl", tiny.noise(40))


def words(value):
    return [str(word) for word in (value if isinstance(value, list) else [value])]


class Recipes:
    """Runs a recipe in this process, by default on the tiny Llama and the counting rows, and keeps its messages."""

    def __init__(self, root, model, data, capsys):
        self.root, self.model, self.data, self.capsys = root, model, data, capsys
        self.printed = self.messages = ""

    def command(self, recipe="lora", out="run", **flags):
        flags = {"model_name_or_path": self.model, "train_file": self.data, "use_cpu": True, "eval_answers": 0, **flags}
        flags["output_dir"] = self.root / out
        return [
            recipe,
            *(word for key, value in flags.items() if value is not None for word in (f"--{key}", *words(value))),
        ]

    def status(self, *args, **flags):
        self.capsys.readouterr()
        AcceleratorState._reset_state(reset_partial_state=True)
        status = cli.main(self.command(*args, **flags))
        self.printed, self.messages = self.capsys.readouterr()
        return status

    def __call__(self, recipe="lora", out="run", **flags):
        assert self.status(recipe, out, **flags) in (0, LEARNT_NOTHING), self.messages  # Many tests train on noise.
        return self.root / out

    def other(self, *argv, status=0):
        """Run any other command, and return what it printed."""
        self.capsys.readouterr()
        code = cli.main([str(word) for word in argv])
        printed, self.messages = self.capsys.readouterr()
        assert code == status, self.messages
        return printed

    def error(self, *args, **flags):
        """The one message of a command that must be refused."""
        assert self.status(*args, **flags) == 1, self.messages
        _, message = self.messages.split(": error: ")
        return message


@pytest.fixture
def recipes(tmp_path, llama, rows, capsys, monkeypatch):
    monkeypatch.setattr(report, "_plot", lambda *_: "")  # Drawing takes longer than these runs train.
    yield Recipes(tmp_path, llama, rows, capsys)
    AcceleratorState._reset_state(reset_partial_state=True)
