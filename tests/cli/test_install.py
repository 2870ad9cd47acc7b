import os
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support import tiny

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.processes


def call(*command, cwd):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_recipe_runs_outside_the_checkout(recipes, tmp_path, origin):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "hf_emonavi", source / "hf_emonavi", ignore=shutil.ignore_patterns("__pycache__", "*.so"))
    for name in ("pyproject.toml", "README.md", "LICENSE", "setup.py"):
        shutil.copy(ROOT / name, source)
    if origin == "wheel":
        call(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, cwd=source)
        (package,) = tmp_path.glob("*.whl")
    else:
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
        for step in (["init"], ["add", "."], ["commit", "-m", "Test"]):
            call(*git, *step, cwd=source)
        package = f"git+{source.as_uri()}"

    # The new environment borrows the dependencies, but not the editable install, which is a .pth file among them.
    home = tmp_path / "env"
    venv.create(home, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": home}))
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    python = home / "bin/python"
    flags = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
    call(python, "-m", "pip", "install", *flags, package, cwd=tmp_path)
    shutil.rmtree(source)
    assert (packages / "hf_emonavi/py.typed").is_file()
    files = packages / "hf_emonavi/launch_files"
    assert sorted(os.listdir(files)) == sorted(os.listdir(ROOT / "hf_emonavi/launch_files"))

    launch = [python, "-m", "accelerate.commands.launch", "--config_file", files / "cpu.yaml", "-m", "hf_emonavi"]
    call(*([home / "bin/emonavi"] if origin == "wheel" else launch), *recipes.command(max_steps=2), cwd=tmp_path)
    assert tiny.outcome(tmp_path / "run") == tiny.outcome(recipes(out="here", max_steps=2))
