"""Splits a batch over this machine's devices."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from jaxgamma.batching import on_cpu, untransformed

P = ParamSpec("P")
T = TypeVar("T")

_DEVICES = "devices"

CPU_OPTIONS: dict[str, Any] = {
    # Every core has a device of its own, so handing parts of a kernel to other threads only costs.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    "xla_cpu_prefer_vector_width": 512,
}


def unoptimised() -> dict[str, Any]:
    """XLA options under which a CPU program compiles in a third of the time, and runs slowly."""
    older_emitters = (
        {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
    )
    return {"xla_backend_optimization_level": 0, **older_emitters}


def parallel(f: Callable[P, T]) -> Callable[P, T]:
    """`f`, compiled, with its leading batch axis split over this machine's devices.

    The batch is that of the first argument, and may have any length. Other arguments are split
    too if they have that axis, and shared if not. `f` must treat instances independently, and
    return arrays with the same leading axis.

    JAX shows a CPU as one device. To use every core, call
    `jax.config.update("jax_num_cpu_devices", cores)` before the first computation.

    >>> models = jg.random_mdp(jax.random.key(0), 4, 2, batch=(101,))
    >>> jg.parallel(jg.solve)(models).utility.shape
    (101, 4)
    """

    @functools.wraps(f)
    def split(*args: P.args, **kwargs: P.kwargs) -> T:
        values = [*args, *kwargs.values()]
        first = jax.tree.leaves(values[:1])
        if not first or np.ndim(first[0]) == 0 or getattr(values[0], "batch_shape", None) == ():
            raise ValueError("parallel needs a first argument with a leading batch axis.")
        leaves, tree = jax.tree.flatten(values)
        is_data = [isinstance(x, jax.Array | np.ndarray | float) for x in leaves]
        data = [x if d else None for x, d in zip(leaves, is_data, strict=True)]
        constants = tuple(None if d else x for x, d in zip(leaves, is_data, strict=True))
        count = len(first[0])
        placed = [_place(x, count) for x in data]
        run = _tuned_split if on_cpu() and untransformed() else _traced_split
        return run(f, tree, constants, tuple(kwargs), count, placed)

    return split


def _mesh() -> Mesh:
    return Mesh(jax.local_devices(), (_DEVICES,))


def on_each_device(f: Callable[..., T], n_shared: int, **options: Any) -> Callable[..., T]:
    """`f`, compiled, with its first argument and its results split along their leading axis."""
    split = PartitionSpec(_DEVICES)
    specs = (split, *[PartitionSpec()] * n_shared)
    return jax.jit(
        jax.shard_map(f, mesh=_mesh(), in_specs=specs, out_specs=split, check_vma=False), **options
    )


def _place(x: Any, count: int) -> Any:
    """Hand each device its part of a concrete array before the compiled call begins."""
    mesh = _mesh()
    if not isinstance(x, jax.Array) or isinstance(x, jax.core.Tracer) or mesh.size == 1:
        return x
    divides = x.shape[:1] == (count,) and count % mesh.size == 0
    sharding = NamedSharding(mesh, PartitionSpec(_DEVICES) if divides else PartitionSpec())
    # CPU devices share their memory, but only a NumPy view reaches them without a copy, and the
    # copy would take longer than solving small models does.
    viewable = on_cpu() and len(x.devices()) == 1 and isinstance(x.dtype, np.dtype)
    return jax.device_put(np.asarray(x) if viewable and x.ndim else x, sharding)


def _split(
    f: Callable[..., T],
    tree: Any,
    constants: tuple[Any, ...],
    keywords: tuple[str, ...],
    count: int,
    data: list[Any],
) -> T:
    values = tree.unflatten([c if x is None else x for x, c in zip(data, constants, strict=True)])
    n_args, mesh = len(values) - len(keywords), _mesh()

    def call(values: list[Any]) -> T:
        return f(*values[:n_args], **dict(zip(keywords, values[n_args:], strict=True)))

    if mesh.size == 1 or count <= 1:
        return call(values)

    def has_axis(x: Any) -> bool:
        return np.shape(x)[:1] == (count,)

    share = -(-count // mesh.size)

    def pad(x: Array) -> Array:
        extra = share * mesh.size - count
        return jnp.concatenate([x, x[np.zeros(extra, int)]]) if extra else x

    def split_over(chosen: tuple[bool, ...]) -> T:
        parts = [
            jax.tree.map(lambda x, split=split: pad(x) if split and has_axis(x) else None, value)
            for value, split in zip(values, chosen, strict=True)
        ]

        def on_device(parts: list[Any]) -> T:
            out = call(jax.tree.map(lambda whole, x: whole if x is None else x, values, parts))
            if any(np.shape(x)[:1] != (share,) for x in jax.tree.leaves(out)):
                raise ValueError("parallel needs every result to keep the leading batch axis.")
            return out

        return jax.tree.map(lambda x: x[:count], on_each_device(on_device, 0)(parts))

    # One policy for 8 models of 8 states looks like a batch. Splitting it breaks its shape, so
    # the arguments that are shared are the fewest with which `f` can be traced.
    options = [
        (True, False) if any(map(has_axis, jax.tree.leaves(v))) else (False,) for v in values
    ]
    errors = []
    for chosen in itertools.product((True,), *options[1:]):
        try:
            return split_over(chosen)
        except (TypeError, ValueError) as error:
            errors.append(error)
    raise errors[0]


_traced_split = jax.jit(_split, static_argnums=range(5))
# Only an outermost `jit` may have options.
_tuned_split = jax.jit(_split, static_argnums=range(5), compiler_options=CPU_OPTIONS)
