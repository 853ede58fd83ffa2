"""Settings for the tests, and for the examples in docstrings."""

import gc
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest

import jaxgamma as jg
from jaxgamma.runtime.compiling import OLDER_EMITTERS

for option, value in {
    "jax_compilation_cache_dir": str(Path(__file__).parent / ".jax_cache"),
    "jax_persistent_cache_min_compile_time_secs": 0.1,
    "jax_traceback_in_locations_limit": 0,
}.items():
    jax.config.update(option, value)
    os.environ[option.upper()] = str(value)  # For the command and the notebooks.
jax.config.update("jax_num_cpu_devices", 2)
plt.switch_backend("agg")
gc.set_threshold(200_000)  # Tracing makes millions of objects that live on.


def pytest_addoption(parser):
    parser.addoption("--optimised", action="store_true", help="leave XLA's optimiser on")


def pytest_configure(config):
    """Nearly all of the suite's time is compilation, so XLA's optimiser is off unless asked for.

    `verify` sets its own level of optimisation, so its tests cover the kernels as users get them.
    """
    if not config.getoption("--optimised"):
        flags = {"xla_backend_optimization_level": 0, "xla_cpu_parallel_codegen_split_count": 1}
        flags |= OLDER_EMITTERS if jax.__version_info__ < (0, 11) else {}
        os.environ["XLA_FLAGS"] = " ".join(f"--{k}={v}".lower() for k, v in flags.items())


@pytest.fixture(autouse=True)
def _surroundings(doctest_namespace, tmp_path, monkeypatch):
    doctest_namespace.update(jax=jax, jnp=jnp, np=np, jg=jg)
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")
