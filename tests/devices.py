import os

import pytest
import torch

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_gpu])])
each_path = pytest.mark.parametrize("path", ["auto", "fused", "reference"])

# Triton reads the variable when the kernels are defined, so its interpreter needs a run of its own.
_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
_interpreted = pytest.mark.skipif(not _INTERPRETED, reason="needs TRITON_INTERPRET=1")
on_triton = pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=_interpreted), pytest.param("cuda", marks=[pytest.mark.gpu, needs_gpu])]
)
on_each_fast_path = pytest.mark.parametrize(
    ("path", "device"),
    [
        ("auto", "cpu"),
        ("fused", "cpu"),
        pytest.param("triton", "cpu", marks=_interpreted),
        *(pytest.param(path, "cuda", marks=[pytest.mark.gpu, needs_gpu]) for path in ("fused", "triton")),
    ],
)
