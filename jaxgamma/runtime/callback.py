"""Calls NumPy from a traced program."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxgamma.runtime.backend import host


def call_host(
    f: Callable[..., list[Any]], results: list[jax.ShapeDtypeStruct], rows: Sequence[Array]
) -> list[Array]:
    """`f` of each instance, in NumPy. An operand with a single row is shared by all instances.

    A callback may run on a thread that is outside the caller's `enable_x64`, where JAX would narrow
    its arguments. So 64-bit numbers cross as pairs of 32-bit words.
    """
    dtypes = [x.dtype for x in rows]

    def each(*words: Any) -> list[np.ndarray]:
        arrays = [
            np.ascontiguousarray(x).view(dtype)[..., 0] if dtype.itemsize == 8 else np.asarray(x)
            for x, dtype in zip(words, dtypes, strict=True)
        ]
        with host():
            found = [f(*(x[i % len(x), ...] for x in arrays)) for i in range(results[0].shape[0])]
        stacked = map(np.stack, zip(*found, strict=True))
        return [x[..., None].view(np.uint32) if x.itemsize == 8 else x for x in stacked]

    def in_words(x: Array) -> Array:
        return lax.bitcast_convert_type(x, np.uint32) if x.dtype.itemsize == 8 else x

    shapes = [jax.eval_shape(in_words, x) for x in results]
    found = jax.pure_callback(each, shapes, *map(in_words, rows))
    return [
        lax.bitcast_convert_type(x, like.dtype) if like.dtype.itemsize == 8 else x
        for x, like in zip(found, results, strict=True)
    ]
