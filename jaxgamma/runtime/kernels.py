"""A kernel, and how it is run on the host or on a batch in a traced program.

The smallest models are solved many at a time. Inside a tile, every array then has one more axis at
the end, the *lanes* (`*B` in shapes), so that each innermost loop runs across instances and
vectorises. A number for each instance broadcasts against anything. Other tiles go through `vmap`.
So a kernel is written to work with lanes or without.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import jax
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxgamma.runtime.backend import host
from jaxgamma.runtime.batch_axes import count_of, over_batch
from jaxgamma.runtime.control import mark_varying
from jaxgamma.runtime.plan import (
    PLAIN,
    Call,
    Forced,
    Place,
    Plan,
    Solver,
    make_plan,
    map_stored,
    stored_in,
)
from jaxgamma.runtime.tiles import map_tiles

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Kernel(Generic[T]):
    run: Callable[..., T]
    """Its matrices hold the plan."""
    result: Any
    """Shaped like what `run` returns for one instance, with leaves such as "float S A"."""
    in_numpy: bool = False
    """Whether `run` is written in NumPy. A traced program calls back to it."""
    shares: bool = False
    """Whether `run` makes no copy of transitions that the instances share."""
    takes_plan: bool = False
    """Whether the plan is the first argument of `run`."""
    takes_lanes: bool = True
    factors: Any = None
    """Like `result`, for a second result of `run` that only derivatives need.

    It is computed for one dense model that is being differentiated. Otherwise it is NaN or None,
    as the factors of a batch would take too much memory.
    """


@dataclasses.dataclass(frozen=True, repr=False)
class Launch:
    """One call of a kernel: everything but its arrays."""

    kernel: Kernel[Any]
    tree: Any
    sizes: tuple[int, ...]
    """S, A and K."""
    dtype: Any
    forced: Forced
    x64: bool
    is_differentiated: bool = False

    def __repr__(self) -> str:
        return f"{self.kernel.run.__module__}.{self.kernel.run.__name__}{self.tree}"

    def results(self, *batch: int) -> list[jax.ShapeDtypeStruct]:
        def described(kind: str, *axes: str) -> jax.ShapeDtypeStruct:
            dtype = {"float": self.dtype, "int": np.int32, "bool": bool}[kind]
            shape = *batch, *(self.sizes["SAK".index(x)] for x in axes)
            return jax.ShapeDtypeStruct(shape, dtype)

        specs = jax.tree.leaves((self.kernel.result, self.kernel.factors))
        return [described(*spec.split()) for spec in specs]

    def without_factors(self) -> "Launch":
        return dataclasses.replace(self, kernel=dataclasses.replace(self.kernel, factors=None))

    def in_numpy(self, *leaves: Any) -> list[np.ndarray]:
        """The results for one instance."""
        found = self._run(PLAIN, self._prepare(PLAIN, *leaves))
        return [np.asarray(x, like.dtype) for x, like in zip(found, self.results(), strict=True)]

    def traced(self, platform: str, *rows: Array) -> list[Array]:
        """The results for all the instances that one device has."""
        plan = self._plan(self.forced.platform or platform, rows)
        if plan.place is Place.CALLBACK:
            return call_host(self.in_numpy, self.results(count_of(rows)), rows)
        has_lanes = plan.solver is Solver.LANES and self.kernel.takes_lanes and plan.width > 1
        run_tile = self._with_lanes if has_lanes else self._without_lanes
        return map_tiles(functools.partial(run_tile, plan), rows, plan)

    def _plan(self, platform: str, rows: tuple[Array, ...]) -> Plan:
        count, n_states = count_of(rows), self.sizes[0]
        one = [jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in rows]
        is_shared = self.kernel.shares and stored_in(self.tree.unflatten(rows)).is_shared()
        call = Call(
            count,
            n_states,
            max(n_states**2, *(x.size for x in one)),
            platform,
            stored_in(self.tree.unflatten(one)).storage,
            is_traced=True,
            is_shared=is_shared and count > 1,
            keeps_factors=bool(self.kernel.factors),
            needs=Place.NUMPY if self.kernel.in_numpy else None,
        )
        plan = make_plan(call, self.forced.place)
        width = min(plan.width, count)
        if plan.solver is Solver.SHARED:  # These tiles are wide, so they are made equal.
            width = math.ceil(count / math.ceil(count / width))
        return dataclasses.replace(plan, width=width)

    def _prepare(self, plan: Plan, *leaves: Any) -> Any:
        return map_stored(lambda matrix: matrix.for_solving(plan), self.tree.unflatten(leaves))

    def _run(self, plan: Plan, args: Any) -> list[Any]:
        found = self.kernel.run(*[plan] * self.kernel.takes_plan, *args)
        return jax.tree.leaves(found)[: len(self.results())]

    def _with_lanes(self, plan: Plan, *tile: Array) -> list[Array]:
        prepared = over_batch(functools.partial(self._prepare, plan), 1, *tile)
        wide = jax.tree.map(lambda x: _rotated(x, -1, plan), prepared)
        return [_rotated(x, 1, plan) for x in self._run(plan, mark_varying(wide, tile))]

    def _without_lanes(self, plan: Plan, *tile: Array) -> list[Array]:
        def one(*leaves: Array) -> list[Array]:
            prepared = mark_varying(self._prepare(plan, *leaves), leaves)
            # Otherwise a tile's transitions are cut out once for each shape in which they are used.
            return plan.materialize(functools.partial(self._run, plan), prepared)

        if plan.width == 1:  # Without `vmap`, a loop ends as soon as this instance is done.
            return [x[None] for x in one(*(x[0] for x in tile))]
        return over_batch(one, 1, *tile)


def _rotated(x: Array, shift: int, plan: Plan) -> Array:
    """With the first axis moved to the end if `shift` is −1, and the last to the front if 1."""
    if x.ndim < 2:
        return x
    # Flat, the result has one possible layout, so the transposition happens here and only here.
    flat = plan.materialize(lambda x: x.transpose(np.roll(range(x.ndim), shift)).ravel(), x)
    return flat.reshape(np.roll(x.shape, shift))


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
