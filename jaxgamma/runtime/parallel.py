"""Spreads a batch over this machine's devices."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxgamma.errors import InputError
from jaxgamma.runtime.compiling import ONE_CORE_EACH, bounded_jit
from jaxgamma.runtime.placement import platform_of, snapshot, untransformed

P = ParamSpec("P")
T = TypeVar("T")

DEVICES = "devices"


def parallel(f: Callable[P, T]) -> Callable[P, T]:
    """`f` under `jax.jit`, with its work spread over this machine's devices.

    The first argument is a batch, and each device gets a part of it. The result is exactly that of
    `jax.jit(f)`. Arguments that are neither arrays nor floats are static.

    JAX shows a CPU as one device. To use every core, call `setup()` first.

    >>> models = jg.random_mdp(jax.random.key(0), 4, 2, batch=(101,))
    >>> jg.parallel(jg.solve)(models).utility.shape
    (101, 4)
    """

    @functools.wraps(f)
    def spread(*args: P.args, **kwargs: P.kwargs) -> T:
        first = [*args, *kwargs.values()][:1]
        batch = np.shape(next(iter(jax.tree.leaves(first)), 0))
        if not (batch := getattr(first and first[0], "batch_shape", batch)[:1]):
            raise InputError("parallel needs a first argument with a leading batch axis.")
        leaves, tree = jax.tree.flatten(snapshot((args, kwargs)))
        mesh = local_mesh(platform_of(first))
        arrays = [_placed(x, batch[0], mesh) if _is_data(x) else None for x in leaves]
        # With its type, because `jit` would take the constants 1 and True for the same.
        constants = tuple(None if _is_data(x) else (x, type(x)) for x in leaves)
        # A caller's own mesh cannot be left in the middle of a program, so it places the work.
        if not untransformed() and not jax.sharding.get_abstract_mesh().empty:
            return f(*args, **kwargs)
        with jax.set_mesh(None) if untransformed() else contextlib.nullcontext():
            return _call(f, tree, constants, batch, mesh, arrays)

    return spread


def _is_data(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray | np.floating | float)


@functools.cache
def local_mesh(platform: str) -> Mesh:
    return Mesh(jax.local_devices(backend=platform), (DEVICES,))


def _placed(x: Any, count: int, mesh: Mesh) -> Any:
    """Hand each device its part of a concrete array. JAX can do so only for equal parts."""
    if isinstance(x, jax.core.Tracer | float) or mesh.size == 1:
        return x
    divides = x.shape[:1] == (count,) and count % mesh.size == 0
    sharding = NamedSharding(mesh, PartitionSpec(DEVICES) if divides else PartitionSpec())
    # CPU devices share their memory, but only a NumPy view reaches them without a copy, and the
    # copy would take longer than solving small models does.
    on_one_cpu = isinstance(x, jax.Array) and platform_of(x) == "cpu" and len(x.devices()) == 1
    is_viewable = on_one_cpu and isinstance(x.dtype, np.dtype) and x.ndim > 0
    return jax.device_put(np.asarray(x) if is_viewable else x, sharding)


@functools.partial(bounded_jit, n_static=5, options=ONE_CORE_EACH)
def _call(
    f: Callable[..., T], tree: Any, constants: Any, batch: tuple[int], mesh: Mesh, arrays: list[Any]
) -> T:
    def shard(x: Any) -> Any:
        split = NamedSharding(mesh, PartitionSpec(DEVICES))
        is_batch = mesh.size > 1 and x.shape[:1] == batch
        return jax.lax.with_sharding_constraint(x, split) if is_batch else x

    leaves = [c[0] if x is None else shard(x) for x, c in zip(arrays, constants, strict=True)]
    args, kwargs = tree.unflatten(leaves)
    return f(*args, **kwargs)


def on_each_device(f: Callable[..., T], mesh: Mesh, n_shared: int, **options: Any) -> Any:
    """`f`, compiled, with its first argument and its results split along their leading axis."""
    split = PartitionSpec(DEVICES)
    specs = (split, *[PartitionSpec()] * n_shared)
    each = jax.shard_map(f, mesh=mesh, in_specs=specs, out_specs=split, check_vma=False)
    return jax.jit(each, **options)
