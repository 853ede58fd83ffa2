"""Where arrays are, whether their values are known, and moving them between NumPy and JAX."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

T = TypeVar("T")

_TINY = 2**14  # Up to this many entries in all, arrays on a GPU are worth fetching.


def default_platform() -> str:
    """Where JAX puts a new array."""
    chosen = jax.config.values["jax_default_device"]
    return jax.default_backend() if chosen is None else getattr(chosen, "platform", chosen)


def platform_of(tree: Any) -> str:
    """Where its concrete arrays are, or else where JAX puts a new array."""
    for x in jax.tree.leaves(tree):
        if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer):
            return next(iter(x.devices())).platform
    return default_platform()


def untransformed() -> bool:
    """Whether the caller is outside every `jit`, `vmap` and derivative."""
    with jax.core.eval_context():
        outside = get_opaque_trace_state()
    return get_opaque_trace_state() == outside


def is_concrete(args: Any) -> bool:
    """Whether this process can read the values of all the arguments."""
    placed = [x for x in jax.tree.leaves(args) if isinstance(x, jax.Array)]
    readable = (not isinstance(x, jax.core.Tracer) and x.is_fully_addressable for x in placed)
    return untransformed() and all(readable)


def is_cheap_to_read(args: Any) -> bool:
    """Whether the arguments have values that NumPy can read without a long transfer."""
    if not is_concrete(args):
        return False
    return platform_of(args) == "cpu" or sum(map(np.size, jax.tree.leaves(args))) <= _TINY


def known_value(x: Any) -> Any:
    """The value of an array, or None under `jit` or `vmap`. A derivative alone does not hide it."""
    if isinstance(x, jax.core.Tracer):
        return x.to_concrete_value()
    return x if getattr(x, "is_fully_addressable", True) else None


def viewed(x: Any) -> Any:
    """A concrete JAX array as a NumPy view, if all work is on the CPU. Anything else as it is."""
    free = isinstance(x, jax.Array) and default_platform() == "cpu" and is_cheap_to_read(x)
    return np.asarray(x) if free else x


def to_host(tree: T) -> T:
    """NumPy views, in the dtypes that `jit` would see."""

    def fetch(x: Any) -> Any:
        if isinstance(x, jax.Array):
            return np.asarray(x) if isinstance(x.dtype, np.dtype) else x  # A random key has none.
        x = np.asarray(x)
        return x.astype(jax.dtypes.canonicalize_dtype(x.dtype), copy=False)

    return jax.tree.map(fetch, tree)


def devices_of(tree: Any) -> set[Any]:
    """Those to which its arrays are committed."""
    placed = (x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array) and x.committed)
    return {device for x in placed for device in x.devices()}


def to_device(tree: T, like: Any) -> T:
    """JAX arrays, on the device to which `like` is committed, if there is one.

    JAX may use the memory as it is, so nothing that a user can write to may be among the leaves.
    """
    devices = devices_of(like)
    return jax.device_put(tree, devices.pop() if len(devices) == 1 else None)


def snapshot(tree: T) -> T:
    """`tree`, with a copy of each NumPy array.

    A compiled call returns before it has read its NumPy arguments, and on a CPU it does not copy
    one that is aligned. Its result would follow whatever the user wrote there next.
    """
    return jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, tree)


def cast(x: Any, dtype: Any) -> Any:
    """`x` in that dtype. A NumPy array stays one, since each eager JAX operation compiles."""
    if isinstance(x, jax.Array):
        return x if x.dtype == dtype and not x.weak_type else jnp.asarray(x, dtype)
    with np.errstate(over="ignore"):
        return np.asarray(x, dtype)


def broadcast(x: Any, shape: tuple[int, ...]) -> Any:
    """`x` in that shape. A NumPy array stays one."""
    if x.shape == shape:
        return x
    return (jnp if isinstance(x, jax.Array) else np).broadcast_to(x, shape)
