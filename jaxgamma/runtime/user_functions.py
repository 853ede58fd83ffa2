"""Runs a user's function safely inside a compiled program.

`jit` knows a function by its identity, so a function that reads a variable would silently keep the
variable's old value. A *frozen* function is known by what it computes.
"""

import dataclasses
import hashlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax import lax
from jax.extend.core import Literal

from jaxgamma.errors import InputError
from jaxgamma.runtime.placement import snapshot
from jaxgamma.runtime.plan import planned_platform


class _Traced(NamedTuple):
    """A program, and a copy of the values that it had when it was traced."""

    jaxpr: Any
    consts: Any


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class FrozenFunction:
    """On arguments like the examples, it computes what `function` did when it was frozen."""

    function: Callable[..., Any]
    fingerprint: Any
    traced: Any = dataclasses.field(compare=False, repr=False)
    signature: Any = dataclasses.field(compare=False, repr=False)
    result: Any = dataclasses.field(compare=False, repr=False)
    """The shapes of what it returns."""

    def __call__(self, *args: Any) -> Any:
        if _signature(args) != self.signature:
            return self.function(*args)
        leaves = jax.core.eval_jaxpr(self.traced.jaxpr, self.traced.consts, *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(self.result), leaves)

    def __reduce__(self) -> tuple[Any, ...]:
        """A trace cannot be pickled, so the function is traced again when it is loaded."""
        return _freeze_again, (self.function, self.signature, _digest_of_constants(self.traced))


def _freeze_again(function: Callable[..., Any], signature: Any, constants: Any) -> FrozenFunction:
    tree, types = signature
    with jax.default_matmul_precision("highest"):
        again = freeze(function, *tree.unflatten([jax.ShapeDtypeStruct(*x) for x in types]))
    if _digest_of_constants(again.traced) != constants:
        raise InputError(
            f"{function!r} reads a variable that has changed since the model was built. "
            "Pass such values in the Operator's params, which are stored with the model."
        )
    return again


def freeze(function: Callable[..., Any], *examples: Any) -> FrozenFunction:
    """Trace `function` afresh. Two results are equal only if they compute the same."""
    if isinstance(function, FrozenFunction) and function.signature == _signature(examples):
        return function
    closed, result = jax.make_jaxpr(lambda *x: function(*x), return_shape=True)(*examples)
    program = hashlib.sha256(str(closed).encode()).digest()
    traced = _Traced(closed.jaxpr, snapshot(closed.consts))
    fingerprint = program, _digest_of_constants(traced), jax.tree.structure(result)
    return FrozenFunction(function, fingerprint, traced, _signature(examples), result)


def _signature(args: Any) -> Any:
    leaves, tree = jax.tree.flatten(args)
    types = (x if hasattr(x, "dtype") else jax.typeof(x) for x in leaves)
    return tree, [(x.shape, x.dtype) for x in types]


def _digest_of_constants(traced: Any) -> Any:
    digest = hashlib.sha256()
    for constant in _constants(traced):
        if isinstance(constant, jax.core.Tracer):
            return object()
        is_key = jax.dtypes.issubdtype(getattr(constant, "dtype", float), jax.dtypes.prng_key)
        with jax.core.eval_context():
            numbers = jax.random.key_data(constant) if is_key else constant
            digest.update(np.asarray(numbers).tobytes())
    return digest.digest()


def programs(jaxpr: Any) -> Iterator[Any]:
    """`jaxpr`, and once each all the programs that it calls, at any depth."""
    pending, seen = [jaxpr], set()
    while pending:
        if id(program := pending.pop()) not in seen:
            seen.add(id(program))
            yield program
            for equation in program.eqns:
                pending += [x for x in jax.tree.leaves(equation.params) if hasattr(x, "eqns")]


def _constants(traced: Any) -> Iterator[Any]:
    """The values that a program's text leaves out."""
    yield from traced.consts
    for program in programs(traced.jaxpr):
        yield from getattr(program, "consts", ())
        used = [x for equation in program.eqns for x in equation.invars]
        yield from (x.val for x in [*used, *program.outvars] if isinstance(x, Literal))


T = TypeVar("T")

_LAPACK = {"cholesky", "eig", "eigh", "lu", "qr", "schur", "svd", "triangular_solve"}


def for_each(f: Callable[[Any], T], rows: Any) -> T:
    """`jax.vmap(f)(rows)` for a function of a user's, which may call LAPACK.

    Two batched LAPACK calls at once can deadlock JAX 0.10's CPU runtime, so such a function goes
    through the rows one by one.
    """
    first = jax.tree.map(lambda x: x[0], rows)
    if len(jax.tree.leaves(rows)[0]) == 1:
        return jax.tree.map(lambda x: x[None], f(first))
    if planned_platform() == "cpu" and _calls_lapack(jax.make_jaxpr(f)(first)):
        return lax.map(f, rows)
    return jax.vmap(f)(rows)


def _calls_lapack(jaxpr: Any) -> bool:
    return any(x.primitive.name in _LAPACK for program in programs(jaxpr) for x in program.eqns)
