"""The numbers of `jax.random`, by a program that a CPU runs several times as fast.

JAX computes its hash, Threefry (Salmon and others, 2011), in a loop on a CPU. Each turn of that
loop passes over the whole array. Here the rounds are written out, so they fuse into one kernel.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import define_prng_impl, threefry_prng_impl
from jax.typing import DTypeLike
from jaxtyping import Array, PRNGKeyArray, UInt32

from jaxgamma.runtime.backend import optimizing_for_speed
from jaxgamma.runtime.control import as_own_kernel

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)


def uniform(key: PRNGKeyArray, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Uniform in (0, 1), from 32 random bits whatever the dtype, since bits are the main cost."""
    return _draw(functools.partial(jax.random.uniform, minval=2.0**-24), key, shape).astype(dtype)


def normal(key: PRNGKeyArray, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Standard normal, also from 32 bits."""
    return _draw(jax.random.normal, key, shape).astype(dtype)


def _draw(sample: Callable[..., Array], key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
    count = math.prod(shape)
    if optimizing_for_speed() and _is_of_the_default_kind(key) and count < 2**32:
        key = jax.random.wrap_key_data(jax.random.key_data(key), impl=_WRITTEN_OUT)
    # One long axis is vectorised better than several short ones, and gives the same numbers.
    return as_own_kernel(lambda key: sample(key, (count,), jnp.float32), key).reshape(shape)


def _is_of_the_default_kind(key: PRNGKeyArray) -> bool:
    is_threefry = jax.random.key_impl(key) == "threefry2x32"
    return is_threefry and jax.config.values["jax_threefry_partitionable"]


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
