"""The numbers that `jax.random` draws in float32, computed from the same bits in float64.

In float32, a logarithm or a normal quantile differs in its last bits between two compilations. Near
a spectral radius of 1, that would make another model.

JAX computes its hash, Threefry (Salmon and others, 2011), in a loop on a CPU. Each turn of that
loop passes over the whole array. Here the rounds are written out, so they fuse into one kernel.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import define_prng_impl, threefry_prng_impl
from jax.typing import DTypeLike
from jaxtyping import Array, PRNGKeyArray, UInt32

from jaxgamma.runtime.backend import optimizing_for_speed
from jaxgamma.runtime.control import as_own_kernel

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)


THREEFRY = "threefry2x32"


def key_from_seed(seed: Any) -> PRNGKeyArray:
    """The same key, whatever JAX's default kind of key is."""
    return jax.random.key(seed, impl=THREEFRY)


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
    count, key = math.prod(shape), repeatable(key)
    if optimizing_for_speed() and jax.config.values["jax_threefry_partitionable"] and count < 2**32:
        key = jax.random.wrap_key_data(jax.random.key_data(key), impl=_WRITTEN_OUT)
    # One long axis is vectorised better than several short ones, and gives the same numbers.
    levels = as_own_kernel(lambda key: jax.random.uniform(key, (count,), np.float32), key)
    return transform(levels.astype(dtype)).reshape(shape)


def _bits(key: UInt32[Array, " 2"], width: int, shape: tuple[int, ...]) -> UInt32[Array, " N"]:
    """The hash of each position under that key."""
    assert (width, len(shape)) == (32, 1)
    words = key[0], key[1], key[0] ^ key[1] ^ _PARITY
    x, y = words[0], words[1] + jnp.arange(shape[0], dtype=np.uint32)
    for block in range(1, 6):
        for places in _ROTATIONS[(block - 1) % 2]:
            x = x + y
            y = x ^ (y << places | y >> (32 - places))
        x, y = x + words[block % 3], y + words[(block + 1) % 3] + block
    return x ^ y


_WRITTEN_OUT = define_prng_impl(
    key_shape=(2,),
    seed=threefry_prng_impl.seed,
    split=threefry_prng_impl.split,
    fold_in=threefry_prng_impl.fold_in,
    random_bits=_bits,
)
