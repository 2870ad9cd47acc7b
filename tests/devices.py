"""Where the tests run. Those marked `gpu` take a CUDA device, or with EMONAVI_SIMULATE=1 a simulated one."""

import contextlib
import os
from unittest import mock

import pytest
import torch

from hf_emonavi.optim.backends import batched

SIMULATED = os.environ.get("EMONAVI_SIMULATE") == "1"
DEVICE = "sim" if SIMULATED else "cuda"
if SIMULATED:
    from tests import simulated

    simulated.install()

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
needs_gpu = pytest.mark.skipif(not (SIMULATED or torch.cuda.is_available()), reason="no CUDA device")
_ON_GPU = [pytest.mark.gpu, needs_gpu]
on_gpu = pytest.mark.parametrize("device", [pytest.param(DEVICE, marks=_ON_GPU)])
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param(DEVICE, marks=_ON_GPU)])
each_path = pytest.mark.parametrize("path", ["auto", "fused", "reference"])
on_each_fast_path = pytest.mark.parametrize(
    ("path", "device"),
    [("auto", "cpu"), ("fused", "cpu"), *(pytest.param(path, DEVICE, marks=_ON_GPU) for path in ("fused", "triton"))],
)


@contextlib.contextmanager
def refusing_waits():
    """Fails if the host waits for the device to finish its work."""
    if SIMULATED:
        simulated.WAITS.clear()
        yield
        assert not simulated.WAITS
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def batches_of(elements):
    return mock.patch.multiple(batched, CPU_BATCH=elements, DEVICE_BATCH=elements)
