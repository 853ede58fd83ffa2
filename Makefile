PYTHON ?= python3
BIN = .venv/bin
PYTEST = $(BIN)/pytest -q -n 2 --dist worksteal

# The tests start the command many times, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

# The CUDA plugin must be of JAX's own release, and the budgets of launches belong to this one.
GPU_JAX = 0.10.2
# JAX's newest release needs a newer Python than the oldest one that is supported here.
NEWEST_PYTHON ?= python3.12

# CI gives the path of uv, which installs in a fifth of pip's time.
ifdef UV
install_in = "$(UV)" venv -q --allow-existing -p $(PYTHON) $(1) && "$(UV)" pip install -q -p $(1)
else
install_in = $(PYTHON) -m venv $(1) && $(1)/bin/pip install --quiet
endif

.PHONY: verify test test-all test-optimised lint wheel docs outputs bench newest gpu-check

verify: .venv/installed
	$(BIN)/jaxgamma verify
	$(BIN)/jaxgamma verify cliff slippery_cliff

test: .venv/installed
	$(PYTEST) -m "not exhaustive$(if $(SLOW),, and not slow)"

test-all: .venv/installed
	$(PYTEST)

test-optimised: .venv/installed
	$(BIN)/pytest -q --optimised tests/solvers/test_contract.py tests/test_reference.py \
		-k "(test_solve and plain-4-float64 and not gpu) or formulas"

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Built and installed outside the checkout, with only the dependencies that it declares.
wheel:
	elsewhere=$$(mktemp -d) && trap 'rm -rf "$$elsewhere"' EXIT && cd "$$elsewhere" && \
	$(call install_in,env) "$(CURDIR)" && \
	env/bin/python -c "from jaxgamma import *" && \
	env/bin/jaxgamma verify --instances 2000 --states 3 --actions 2

docs: .venv/installed
	$(BIN)/mkdocs build --quiet

outputs: .venv/installed
	$(BIN)/python tests/test_docs.py
	$(BIN)/python tests/test_notebooks.py

bench: .venv/installed
	$(BIN)/python -m benchmarks

newest:
	$(NEWEST_PYTHON) -m venv .venv-newest
	.venv-newest/bin/pip install --quiet --upgrade jax jaxlib --editable ".[dev]"
	.venv-newest/bin/pytest -q -n 2 --dist worksteal -m "not slow and not exhaustive"
	.venv-newest/bin/python -m benchmarks --task solve

gpu-check: .venv-cuda/installed
	env -u JAX_PLATFORMS .venv-cuda/bin/python -m benchmarks.gpu_check

.venv-cuda/installed: pyproject.toml
	$(call install_in,.venv-cuda) --editable . nvidia-cuda-nvcc \
		$(foreach name,jax jaxlib jax-cuda13-plugin jax-cuda13-pjrt,$(name)==$(GPU_JAX))
	touch $@

.venv/installed: pyproject.toml
	$(call install_in,.venv) --editable ".[dev]"
	touch $@
