PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt
BUILT_FROM := pyproject.toml constraints.txt $(wildcard hf_emonavi/optim/*.[ch])

.PHONY: demo test gpu

demo: $(VENV)/.demo
	$(BIN)/python demo/run.py

# On the PATH, DeepSpeed finds ninja and the tests find the commands.
test: $(VENV)/.test
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m pytest $(PYTEST_ARGS)

# On a machine with CUDA: every test that can use it, then the benchmarks of the step.
gpu: $(VENV)/.test
	$(MAKE) test PYTEST_ARGS='-m "gpu or processes"'
	$(BIN)/python -m benchmarks.step --device cuda
	$(BIN)/python -m benchmarks.memory --device cuda

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: $(BUILT_FROM) | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

$(VENV)/.test: $(BUILT_FROM) | $(BIN)/python
	DS_BUILD_OPS=0 $(INSTALL) --editable '.[dev,bench,deepspeed]'
	touch $@
