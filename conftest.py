"""Settings for the tests, and for the examples in docstrings."""

import os

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest

import jaxgamma as jg
from jaxgamma.devices import unoptimised

# Nearly all of the suite's time is compilation. `verify` sets its own level of optimisation, so
# its tests also cover the kernels as users get them.
os.environ["XLA_FLAGS"] = " ".join(f"--{k}={v}".lower() for k, v in unoptimised().items())
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 2)
plt.switch_backend("agg")


@pytest.fixture(autouse=True)
def _surroundings(doctest_namespace, tmp_path, monkeypatch):
    doctest_namespace.update(jax=jax, jnp=jnp, np=np, jg=jg)
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")
