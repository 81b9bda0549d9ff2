# Every target sets up the virtual environment it needs.
PYTHON ?= python3
VENV ?= .venv
TEST_FLAGS ?= -n auto -m "not slow"
BIN = $(VENV)/bin

.PHONY: example test lint docs benchmark card

example: $(VENV)/plot.installed
	$(BIN)/python examples/expected_error.py

test: $(VENV)/test.installed
	$(BIN)/python -m pytest -q $(TEST_FLAGS)

lint: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/dev.installed
	$(BIN)/mkdocs build --quiet

benchmark: $(VENV)/peers.installed
	for job in wide simulate minimize many methods scale; do $(BIN)/python -m benchmarks.$$job || exit 1; done

# The tests and the tables on an NVIDIA GPU. JAX_PLATFORMS makes a missing card an error.
card: export JAX_PLATFORMS = cuda,cpu
card: $(VENV)/cuda.installed $(VENV)/test.installed $(VENV)/peers.installed
	$(BIN)/python -m benchmarks.simulate
	$(BIN)/python -m benchmarks.many solves sweeps
	$(BIN)/python -m pytest -q

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --quiet --no-compile --editable ".[$*]"
	touch $@
