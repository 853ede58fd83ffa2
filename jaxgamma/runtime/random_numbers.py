"""The numbers that `jax.random` draws in float32, computed from the same bits in float64.

In float32, a logarithm or a normal quantile differs in its last bits between two compilations. Near
a spectral radius of 1, that would make another model.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, PRNGKeyArray

from jaxgamma.errors import InputError
from jaxgamma.runtime.plan import Plan, Solver, planned_platform

THREEFRY = "threefry2x32"


def key_from_seed(seed: Any) -> PRNGKeyArray:
    """The same key, whatever JAX's default kind of key is."""
    return jax.random.key(seed, impl=THREEFRY)


def require_one_key(key: Any) -> None:
    if not hasattr(key, "dtype"):
        raise InputError(f"key must be a JAX key, such as jax.random.key(0), not {key!r}.")
    if shape := key.shape[: None if jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key) else -1]:
        raise InputError(
            f"key is a batch of shape {shape}, but it must be one key. One key serves a whole "
            "batch of models or starts. To use a key for each, call this function under jax.vmap."
        )


def repeatable(key: Any) -> PRNGKeyArray:
    """A Threefry key, which unlike an RBG key gives the same numbers under `vmap` as in a loop."""
    if not jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(key[..., :2], impl=THREEFRY)
    if (kind := jax.random.key_impl(key)) == THREEFRY:
        return key
    # An RBG key begins with the Threefry key of the same seed.
    is_rbg = kind in ("rbg", "unsafe_rbg")
    return repeatable(jax.random.key_data(key) if is_rbg else jax.random.bits(key, (2,), np.uint32))


def uniform(key: PRNGKeyArray, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Uniform in (0, 1), from 32 random bits whatever the dtype, since bits are the main cost."""
    return _draw(lambda x: x + 2.0**-24 * (1 - x), key, shape, dtype)


def normal(key: PRNGKeyArray, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Standard normal, also from 32 bits."""
    return _draw(lambda x: math.sqrt(2) * lax.erf_inv(2 * x - 1 + 2.0**-24), key, shape, dtype)


def _draw(
    transform: Callable[[Array], Array], key: PRNGKeyArray, shape: tuple[int, ...], dtype: DTypeLike
) -> Array:
    """`transform` of numbers that are uniform on the multiples of 2⁻²³ in [0, 1)."""
    # One long axis is vectorised better than several short ones, and gives the same numbers.
    levels = jax.random.uniform(repeatable(key), (math.prod(shape),), np.float32).astype(dtype)
    plan = Plan(solver=Solver.LANES, platform=planned_platform())
    return plan.materialize(transform, levels).reshape(shape)
