"""`emonavi run`: run an unchanged script or module, and any process that it starts, with the names registered."""

import os
import shutil
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from hf_emonavi.errors import UserError

USAGE = "usage: emonavi run SCRIPT [ARGUMENT ...]\n       emonavi run -m MODULE [ARGUMENT ...]"


def main(argv: Sequence[str]) -> int:
    if argv[:1] in (["-h"], ["--help"]):
        print(f"{USAGE}\n\nSCRIPT is a Python file, or a command such as trl.")
        return 0
    if not argv or list(argv) == ["-m"]:
        raise UserError(f"Name a script or a module.\n{USAGE}")
    if argv[0] == "-m" or Path(argv[0]).is_file():
        command = [sys.executable, *argv]
    elif program := shutil.which(argv[0], path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])):
        command = [program, *argv[1:]]
    else:
        raise UserError(f"{argv[0]}: no such script or command.")
    path = [str(Path(__file__).parents[1] / "_startup"), os.environ.get("PYTHONPATH", "")]
    os.execve(command[0], command, os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, path))})
