# Every target sets up the virtual environment it needs.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: example test lint benchmark

example: $(VENV)/plot.installed
	$(BIN)/python examples/expected_error.py

test: $(VENV)/dev.installed
	$(BIN)/python -m pytest -q -n auto

lint: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(VENV)/peers.installed
	for job in simulate minimize many methods; do $(BIN)/python -m benchmarks.$$job || exit 1; done

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
