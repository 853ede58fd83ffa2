PYTHON ?= python3
BIN = .venv/bin
PYTEST = $(BIN)/pytest -q -n 2 --dist loadfile

.PHONY: verify test test-slow lint wheel notebooks bench

verify: .venv/installed
	$(BIN)/jaxgamma verify
	$(BIN)/jaxgamma verify cliff slippery_cliff

test: .venv/installed
	$(PYTEST) -m "not slow"

test-slow: .venv/installed
	$(PYTEST) -m slow

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Installed outside the checkout, with only the dependencies that it declares.
wheel: .venv/installed
	rm -rf dist
	$(BIN)/python -m build --quiet --wheel
	elsewhere=$$(mktemp -d) && trap 'rm -rf "$$elsewhere"' EXIT && cd "$$elsewhere" && \
	"$(CURDIR)/$(BIN)/python" -m venv env && \
	env/bin/pip install --quiet --no-compile "$(CURDIR)"/dist/*.whl && \
	env/bin/python -c "from jaxgamma import *" && \
	env/bin/jaxgamma verify --instances 2000 --states 3 --actions 2

notebooks: .venv/installed
	$(BIN)/jupyter execute --inplace --NotebookClient.record_timing=False notebooks/*.ipynb

bench: .venv/installed
	$(BIN)/python -m benchmarks

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
