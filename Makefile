PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
DEMO := build/demo

.PHONY: demo test test-slow lint docs refresh-docs bench

demo: $(VENV)/installed
	@mkdir -p $(DEMO)
	$(BIN)/jbayes show configs/fish.toml
	$(BIN)/jbayes sample configs/fish.toml -n 1e7 --seed 1 --float32 -o $(DEMO)/fish.parquet --overwrite
	$(BIN)/jbayes score configs/fish.toml $(DEMO)/fish.parquet -o $(DEMO)/scores.parquet --overwrite
	$(BIN)/jbayes evaluate configs/fish.toml $(DEMO)/fish.parquet --label label
	$(BIN)/jbayes error configs/fish.toml -n 1e8 --seed 1

test: $(VENV)/installed-test
	$(BIN)/python -m pytest -q -n auto --dist worksteal -m "not slow"

test-slow: $(VENV)/installed-test
	$(BIN)/python -m pytest -q -n auto --dist worksteal -m slow

lint: $(VENV)/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(VENV)/installed-docs
	$(BIN)/mkdocs build --strict

# Rewrites the outputs that the manual shows, and the guides' pictures.
refresh-docs: $(VENV)/installed-test
	REFRESH_DOCS=1 $(BIN)/python -m pytest -q tests/test_docs.py::test_python_examples

bench: $(VENV)/installed-bench
	$(BIN)/python -m bench

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	@touch $@

$(VENV)/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[$*]"
	@touch $@
