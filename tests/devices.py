"""Where the tests run. Those marked `gpu` take a CUDA device, or with EMONAVI_SIMULATE=1 a simulated one."""

import os
from unittest import mock

import pytest
import torch

from hf_emonavi.optim.backends import batched

SIMULATED = os.environ.get("EMONAVI_SIMULATE") == "1"
DEVICE = "sim" if SIMULATED else "cuda"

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


def batches_of(elements):
    return mock.patch.multiple(batched, CPU_BATCH=elements, DEVICE_BATCH=elements)
