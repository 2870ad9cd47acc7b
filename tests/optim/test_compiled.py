"""The Triton kernels, compiled ahead of time for GPUs that need not be present."""

import re
import subprocess

import pytest

from hf_emonavi.optim.backends import gpu
from tests.devices import SIMULATED

if SIMULATED:
    pytest.skip("the interpreter compiles nothing", allow_module_level=True)
triton = pytest.importorskip("triton")

POINTERS = {"table": "*i64", "chunks": "*i32", "sums": "*fp32", "slopes": "*fp32", "divisor_at": "*fp64"}


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("aligned", [True, False])
@pytest.mark.parametrize("narrow", [False, True])
@pytest.mark.parametrize("name", ["measure", "update"])
def test_no_spills_and_whole_vectors(tmp_path, name, narrow, aligned, capability):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    kernel, constants = gpu._kernel(name), {"NARROW": narrow, "ALIGNED": aligned, "CHUNK": gpu.CHUNK}
    types = {arg: "i32" if arg.startswith(("rows", "phase")) else POINTERS.get(arg, "fp32") for arg in kernel.arg_names}
    source = ASTSource(kernel, types | dict.fromkeys(constants, "constexpr"), constants)
    built = triton.compile(source, target=GPUTarget("cuda", capability, 32))
    (tmp_path / "kernel.cubin").write_bytes(built.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", tmp_path / "kernel.cubin"]
    usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert re.findall(r"(?:STACK|LOCAL):(\d+)", usage) == ["0", "0"]
    streams, vectors = 5 if name == "update" else 1, gpu.CHUNK // 128 // (8 if narrow else 4)
    assert built.asm["ptx"].count("ld.global.v4.b32") == (streams * vectors if aligned else 0)
