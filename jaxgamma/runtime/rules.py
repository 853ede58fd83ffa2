"""Gives a rule for its derivatives to a value that was found without any.

`jax.custom_jvp` would do, but JAX 0.10 drops its rule when it moves part of a call out of a user's
`scan`, and a second derivative is then silently wrong. A primitive keeps its rule.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxgamma.runtime.backend import on_host

T = TypeVar("T")


def with_rule(rule: Callable[[Any, Any, T], T], params: Any, value: T) -> T:
    """`value`, whose tangent is `rule(jvp, params, value)`.

    There, `jvp(f)` is `jax.jvp` of f at `params`. The rule must not close over traced values. The
    value that it gets has this same rule, so derivatives of every order are right.
    """
    if on_host():
        return value
    (values, shape), (inputs, tree) = jax.tree.flatten(value), jax.tree.flatten(params)

    def on_leaves(values: list[Any], inputs: list[Any], tangents: dict[int, Any]) -> list[Any]:
        def jvp(f: Callable[[Any], Any], **options: Any) -> Any:
            def of_moving(moving: dict[int, Any]) -> Any:
                return f(jax.tree.unflatten(tree, [moving.get(i, x) for i, x in enumerate(inputs)]))

            return jax.jvp(of_moving, ({i: inputs[i] for i in tangents},), (tangents,), **options)

        arguments = jax.tree.unflatten(tree, inputs), jax.tree.unflatten(shape, values)
        return jax.tree.leaves(rule(jvp, *arguments))

    found = _ruled.bind(*values, *inputs, rule=on_leaves, count=len(values))
    return jax.tree.unflatten(shape, found)


def _values(*operands: Any, rule: Any, count: int) -> list[Any]:
    return list(operands[:count])


def _jvp(primals: Any, tangents: Any, *, rule: Any, count: int) -> tuple[Any, Any]:
    values = _ruled.bind(*primals, rule=rule, count=count)
    moving = {i: x for i, x in enumerate(tangents[count:]) if not isinstance(x, ad.Zero)}
    moving = {i: x for i, x in moving.items() if x.dtype != jax.dtypes.float0}
    if not moving:
        return values, [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in values]
    return values, rule(values, list(primals[count:]), moving)


def _batch(batch: Any, operands: Any, axes: Any, *, rule: Any, count: int) -> tuple[Any, Any]:
    if all(axis is None for axis in axes):
        return _ruled.bind(*operands, rule=rule, count=count), [None] * count
    values = map(batching.bdim_at_front, operands, axes, [batch.size] * count)
    own = list(axes[count:])

    def batched(values: Any, inputs: Any, tangents: Any) -> Any:
        return jax.vmap(rule, (0, own, {i: own[i] for i in tangents}))(values, inputs, tangents)

    return _ruled.bind(*values, *operands[count:], rule=batched, count=count), [0] * count


_ruled = Primitive("with_rule")
_ruled.multiple_results = True
_ruled.def_impl(_values)
_ruled.def_abstract_eval(_values)
mlir.register_lowering(_ruled, mlir.lower_fun(_values))
ad.primitive_jvps[_ruled] = _jvp
batching.fancy_primitive_batchers[_ruled] = _batch
