"""`tiled`: calls a kernel, which is written for many instances, from code that is written for one.

A call is one JAX primitive. `vmap` only adds instances to it, and derivatives pass it by. The
kernel is traced when the program is lowered, by which time the platform and the number of instances
are known. Each operand has the two batch axes of `with_two_axes`.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array

from jaxgamma.runtime.backend import on_host
from jaxgamma.runtime.batch_axes import along_the_longer_axis, batch_shape_of, with_two_axes
from jaxgamma.runtime.control import mark_varying
from jaxgamma.runtime.kernels import Kernel, Launch
from jaxgamma.runtime.placement import platform_of
from jaxgamma.runtime.plan import Storage, forced, planned_platform, stored_in

T = TypeVar("T")


def tiled(kernel: Kernel[T], like: Array | jax.ShapeDtypeStruct, *args: Any) -> T:
    """The kernel's result for one instance. No derivative flows through.

    `like`, which is `[S]`, `[S,A]` or `[S,A,K]`, gives the sizes and the float dtype of the result.
    """
    leaves, tree = jax.tree.flatten(args)
    launch = Launch(kernel, tree, like.shape, like.dtype, forced.value, jax.enable_x64.value)
    if on_host() or stored_in(args).storage != Storage.DENSE:
        launch = launch.without_factors()
    if on_host():
        found = launch.in_numpy(*leaves)
    else:  # A kernel with factors must hear of a derivative. The others are traced faster without.
        leaves = leaves if launch.kernel.factors else lax.stop_gradient(leaves)
        operands = [jnp.asarray(x)[None, None] for x in leaves]
        found = [x[0, 0] for x in _tiled.bind(*mark_varying(operands, operands), launch=launch)]
    both = jax.tree.unflatten(jax.tree.structure((kernel.result, launch.kernel.factors)), found)
    return both if kernel.factors else both[0]


def _unknown_factors(launch: Launch, found: list[Array]) -> list[Array]:
    return [jnp.full(x.shape, jnp.nan, x.dtype) for x in launch.results(1, 1)[len(found) :]]


def _on_one_device(launch: Launch, platform: str, *operands: Array) -> list[Array]:
    if 0 in (shape := batch_shape_of(operands, 2)):
        return [jnp.zeros(x.shape, x.dtype) for x in launch.results(*shape)]
    return along_the_longer_axis(functools.partial(launch.traced, platform), operands, lax.map)


def _sharding_of(types: Sequence[Any]) -> NamedSharding:
    """The operands' mesh, and the explicit axes over which their instances are spread."""
    sharding = max((x.sharding for x in types), key=lambda x: (any(x.spec[:2]), not x.mesh.empty))
    return sharding.update(spec=PartitionSpec(*sharding.spec[:2]))


def _on_every_device(launch: Launch, platform: str, *operands: Array) -> list[Array]:
    """Each device of the operands' mesh solves its own instances.

    Left to itself, XLA would gather the whole batch on every device.
    """
    run = functools.partial(_on_one_device, launch, platform)
    sharding, shape = _sharding_of([jax.typeof(x) for x in operands]), batch_shape_of(operands, 2)
    mesh, spec, padding = sharding.mesh, list(sharding.spec), [0, 0]
    if not any(spec) and mesh.auto_axes:  # Then we choose, and split the longer axis.
        longer = int(shape[1] > shape[0])
        spec[longer] = mesh.auto_axes
        padding[longer] = -shape[longer] % math.prod(mesh.shape[x] for x in mesh.auto_axes)
    if not any(spec) or math.prod(shape) <= 1:
        return run(*operands)

    def where_it_varies(x: Array, entries: Any, otherwise: Any) -> list[Any]:
        return [y if x.shape[i] == shape[i] else otherwise for i, y in enumerate(entries)]

    def spread(x: Array) -> Array:
        if any(extra := where_it_varies(x, padding, 0)):
            x = jnp.pad(x, [(0, n) for n in extra] + [(0, 0)] * (x.ndim - 2), "edge")
        if not mesh.explicit_axes:
            return x
        own = PartitionSpec(*where_it_varies(x, sharding.spec, None))
        return jax.sharding.reshard(x, sharding.update(spec=own))

    on_each = jax.shard_map(
        run,
        mesh=mesh,
        in_specs=tuple(PartitionSpec(*where_it_varies(x, spec, None)) for x in operands),
        out_specs=PartitionSpec(*spec),
        axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
        check_vma=False,
    )
    return [x[: shape[0], : shape[1]] for x in on_each(*map(spread, operands))]


def _result_types(*operands: Any, launch: Launch) -> list[Any]:
    sharding = _sharding_of(operands)
    return [
        operands[0].update(shape=x.shape, dtype=x.dtype, weak_type=False, sharding=sharding)
        for x in launch.results(*batch_shape_of(operands, 2))
    ]


def _with_one_more_axis(_: Any, operands: Sequence[Array], axes: Any, *, launch: Launch) -> Any:
    """The rule for `vmap`, whose axis joins one of the two."""
    if all(axis is None for axis in axes):
        found = _tiled.bind(*operands, launch=launch)
        return found, [None] * len(found)
    pairs = zip(operands, axes, strict=True)
    nested = [x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]
    regrouped, restored = with_two_axes(nested, 3)
    found = list(map(restored, _tiled.bind(*regrouped, launch=launch.without_factors())))
    factors = _unknown_factors(launch, found)
    return found + factors, [0] * len(found) + [None] * len(factors)


def _no_derivative(operands: Sequence[Array], _: Any, *, launch: Launch) -> Any:
    found = _tiled.bind(*operands, launch=dataclasses.replace(launch, is_differentiated=True))
    return found, [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in found]


def _run(platform: str | None, *operands: Array, launch: Launch) -> list[Array]:
    with jax.enable_x64(launch.x64):
        needed = launch if launch.is_differentiated else launch.without_factors()
        platform = platform or planned_platform(platform_of(operands))
        found = _on_every_device(needed, platform, *operands)
        return mark_varying([*found, *_unknown_factors(launch, found)], operands)


_tiled = Primitive("tiled")
_tiled.multiple_results = True
_tiled.def_impl(functools.partial(_run, None))
_tiled.def_abstract_eval(_result_types)
batching.fancy_primitive_batchers[_tiled] = _with_one_more_axis
ad.primitive_jvps[_tiled] = _no_derivative
mlir.register_lowering(_tiled, mlir.lower_fun(functools.partial(_run, "cpu")), platform="cpu")
mlir.register_lowering(_tiled, mlir.lower_fun(functools.partial(_run, "gpu")))
