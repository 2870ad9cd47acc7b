"""The one thing that pyproject.toml cannot yet say in a stable way: an optional C extension."""

from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension(
            "hf_emonavi.optim.backends._native",
            ["hf_emonavi/optim/backends/_native.c"],
            # With no contraction into FMA, every CPU computes the same bits, and replicas on unlike ones stay equal.
            extra_compile_args=["-O3", "-fopenmp", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=off"],
            extra_link_args=["-fopenmp"],
            py_limited_api=True,
            optional=True,  # with no compiler, or no OpenMP, the step runs on torch's fused operations
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
