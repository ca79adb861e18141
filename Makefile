PYTHON ?= python3
VENV ?= .venv
# pip is quicker if it leaves compiling to the first import.
unexport PYTHONDONTWRITEBYTECODE
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable
PYTEST := $(BIN)/pytest --numprocesses 2 --dist worksteal

.PHONY: demo test test-slow test-scverse lint docs bench gpu-check wheel conda

demo: $(VENV)/.demo
	$(BIN)/python -m examples.demo $(if $(DATA),"$(DATA)") $(if $(LABELS),--labels "$(LABELS)")

test: $(VENV)/.dev
	$(PYTEST) -m "not slow" $(ARGS)

# Whatever compiles for the rarer types or the stand-in GPU, starts a process, or trains a model.
test-slow: $(VENV)/.dev
	$(PYTEST) -m slow $(ARGS)

# The tests that need scanpy and scvi-tools. Without those packages they skip.
test-scverse: $(VENV)/.dev $(VENV)/.scverse
	$(PYTEST) -m scverse $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.dev
	$(BIN)/sphinx-build --quiet --fail-on-warning docs build/docs

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(ARGS)

# On the interpreter at hand, since a virtual environment would need the network.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(OUT) $(ARGS)

wheel: $(VENV)/.dev
	$(BIN)/python -m build --outdir dist

conda:
	conda-build conda-recipe --override-channels --channel conda-forge --output-folder dist/conda

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra that a target needs.
$(VENV)/.demo $(VENV)/.dev $(VENV)/.scverse: $(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[$*]"
	touch $@
