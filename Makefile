PYTHON ?= python3
VENV ?= .venv
DATA ?= ../shared/data
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt
BUILT_FROM := pyproject.toml constraints.txt $(wildcard hf_emonavi/optim/backends/*.c)

.PHONY: demo test gpu

demo: $(VENV)/.demo
	$(BIN)/python demo/run.py

# On the PATH, DeepSpeed finds ninja and the tests find the commands.
test: $(VENV)/.test
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m pytest $(PYTEST_ARGS)

# On a machine with CUDA: every test that can use it, then the benchmarks. docs/quality.md says what DATA holds.
gpu: $(VENV)/.test
	$(MAKE) test PYTEST_ARGS='-m "gpu or processes"'
	$(BIN)/python -m benchmarks.step --device cuda --model 1B
	$(BIN)/python -m benchmarks.step --device cuda --model 8B
	$(BIN)/python -m benchmarks.memory --device cuda
	$(BIN)/python -m benchmarks.recipe_speed --data $(DATA)/gsm8k --steps 200
	$(BIN)/python -m benchmarks.narrow --data $(DATA)
	$(BIN)/python -m benchmarks.quality gpu --data $(DATA) --results runs/quality

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: $(BUILT_FROM) | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

$(VENV)/.test: $(BUILT_FROM) | $(BIN)/python
	DS_BUILD_OPS=0 $(INSTALL) --editable '.[dev,bench,deepspeed]'
	touch $@
