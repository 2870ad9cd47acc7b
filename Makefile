PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt
BUILT_FROM := pyproject.toml constraints.txt $(wildcard hf_emonavi/optim/backends/*.c)

.PHONY: demo test gpu rehearse

demo: $(VENV)/.demo
	$(BIN)/python demo/run.py

# On the PATH, DeepSpeed finds ninja and the tests find the commands.
test: $(VENV)/.test
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m pytest $(PYTEST_ARGS)

# On a machine with CUDA, with whatever Python it has: this installs nothing.
gpu:
	$(PYTHON) -m benchmarks.gpu --results benchmarks/results/gpu.json
	$(PYTHON) -m benchmarks.gpu --docs benchmarks/results/gpu.json

# The same command on a simulated device.
rehearse: $(VENV)/.test $(VENV)/triton
	EMONAVI_SIMULATE=1 PYTHONPATH="$(abspath $(VENV)/triton)" $(BIN)/python -m benchmarks.gpu --results runs/rehearsal.json

# Triton stays out of the environment, where DeepSpeed would try to use it.
$(VENV)/triton: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --target $@ triton==3.6.0

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: $(BUILT_FROM) | $(BIN)/python
	$(INSTALL) --editable . 'transformers[serving]'
	touch $@

$(VENV)/.test: $(BUILT_FROM) | $(BIN)/python
	DS_BUILD_OPS=0 $(INSTALL) --editable '.[dev,bench,deepspeed]'
	touch $@
