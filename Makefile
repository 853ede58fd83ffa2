PYTHON ?= python3
BIN = .venv/bin

.PHONY: verify test lint bench

verify: .venv/installed
	$(BIN)/jaxgamma verify
	$(BIN)/jaxgamma verify cliff slippery_cliff

test: .venv/installed
	$(BIN)/pytest -q -n 2 --dist loadfile

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/installed
	$(BIN)/python -m benchmarks

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
