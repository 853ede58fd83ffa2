"""NaN for a result that does not exist, and for its derivatives.

`where(undefined, nan, x)` would give such a result the derivative 0, and multiplying by NaN would
spoil the gradient of a loss that leaves it out. Here a gradient is NaN if the loss uses the result,
which is if its cotangent is anything but 0.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

from jaxgamma.runtime.backend import on_host, xp


def nan_where(undefined: Array, value: Array, inputs: Any, rank: int = 0) -> Array:
    """`value`, with NaN where it is undefined. There, its derivatives in `inputs` are NaN too.

    The first `rank` axes of all three are batch axes.
    """
    if on_host():
        return xp.where(undefined, xp.nan, value)
    return _marked(rank, jnp.broadcast_to(undefined, value.shape), value, _floats(inputs))


def stand_in_for(inputs: Any) -> Array:
    """One number that `nan_where` can take in place of inputs that are too many to keep."""
    return xp.zeros(()) if on_host() else sum((x.sum() for x in _floats(inputs)), jnp.zeros(()))


def _floats(tree: Any) -> list[Array]:
    return [x for x in jax.tree.leaves(tree) if jnp.issubdtype(jnp.result_type(x), jnp.floating)]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _marked(rank: int, undefined: Array, value: Array, inputs: list[Array]) -> Array:
    return jnp.where(undefined, jnp.nan, value)


def _marked_jvp(rank: int, primals: Any, tangents: Any) -> tuple[Array, Array]:
    undefined, value, inputs = primals
    moving = [not isinstance(x, SymbolicZero) for x in tangents[2]]

    def link(arrays: list[Array]) -> Array:
        """An array like `value` that depends on every input of its instance."""
        sums = (x.sum(range(rank, x.ndim)) for x, m in zip(arrays, moving, strict=True) if m)
        total = functools.reduce(jnp.add, (x.astype(value.dtype) for x in sums))
        return jnp.where(undefined, jnp.expand_dims(total, range(rank, value.ndim)), 0)

    still = isinstance(tangents[1], SymbolicZero)
    change = jnp.zeros_like(value) if still else jnp.where(undefined, 0, tangents[1])
    if any(moving):
        change += _spoil.bind(link(tangents[2]), undefined, link(inputs))
    return _marked(rank, *primals), change


_marked.defjvp(_marked_jvp, symbolic_zeros=True)

# (tangent, undefined, inputs) ↦ NaN where undefined, and 0 elsewhere. It is a primitive because
# nothing else can be given a transpose of its own and still be differentiated again.
_spoil = Primitive("spoil")


def _spoiled(tangent: Array, undefined: Array, inputs: Array) -> Array:
    return jnp.where(undefined, jnp.nan, jnp.zeros_like(tangent))


def _spoil_transpose(cotangent: Any, _: Any, undefined: Array, inputs: Array) -> list[Any]:
    used = undefined & (ad.instantiate_zeros(cotangent) != 0)
    return [nan_where(used, jnp.zeros_like(inputs), inputs, inputs.ndim), None, None]


def _spoil_batch(batch: Any, args: Any, axes: Any) -> tuple[Array, int | None]:
    if all(axis is None for axis in axes):
        return _spoil.bind(*args), None
    return _spoil.bind(*map(batching.bdim_at_front, args, axes, [batch.size] * len(args))), 0


def _spoil_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    moved = (x for x in tangents[::2] if not isinstance(x, ad.Zero))
    return _spoil.bind(*primals), _spoil.bind(functools.reduce(jnp.add, moved), *primals[1:])


_spoil.def_impl(_spoiled)
_spoil.def_abstract_eval(lambda tangent, undefined, inputs: tangent)
mlir.register_lowering(_spoil, mlir.lower_fun(_spoiled, multiple_results=False))
ad.primitive_jvps[_spoil] = _spoil_jvp
ad.primitive_transposes[_spoil] = _spoil_transpose
batching.fancy_primitive_batchers[_spoil] = _spoil_batch
