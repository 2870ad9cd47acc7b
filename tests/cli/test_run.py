import os
import subprocess
import sys

import pytest

from tests.support import tiny
from tests.support.runs import history

pytestmark = pytest.mark.processes


def emonavi_run(*argv, **options):
    command = [sys.executable, "-m", "hf_emonavi", "run", *map(str, argv)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)


@pytest.mark.parametrize("target", [["script.py"], ["-m", "script"]])
def test_a_script_runs_as_under_python(tmp_path, target):
    (tmp_path / "sitecustomize.py").write_text("print('their own')")
    (tmp_path / "script.py").write_text(
        "import sys\nprint(__name__, sys.argv[1:], 'hf_emonavi' in sys.modules)\nsys.exit(3)"
    )
    done = emonavi_run(*target, "--help", "a b", cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert done.returncode == 3
    assert done.stdout.splitlines() == ["their own", "their own", "__main__ ['--help', 'a b'] True"]


def test_a_missing_script_is_named():
    assert "absent.py: no such script or command" in emonavi_run("absent.py").stderr


def test_trl_sft_trains_with_emonavi_in_the_process_that_it_starts(llama, tmp_path):
    (tmp_path / "data").mkdir()
    tiny.write_rows(tmp_path / "data/train.jsonl", [{"text": row["response"]} for row in tiny.counting(16)])
    flags = ["--model_name_or_path", llama, "--dataset_name", tmp_path / "data", "--output_dir", tmp_path / "run"]
    flags += ["--optim", "emonavi", "--max_steps", 2, "--logging_steps", 1, "--use_cpu", "--bf16", "false"]
    done = emonavi_run("trl", "sft", *flags, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert len(history(tmp_path / "run/checkpoint-2", "emo/sigma")) == 2
