"""Settings for the tests, and for the examples in docstrings."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgamma as jg

# Nearly all of the suite's time is compilation. The command's tests, in processes of their own,
# run fully optimised code.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 2)


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, np=np, jg=jg)
