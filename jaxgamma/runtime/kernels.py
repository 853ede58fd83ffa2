"""A kernel, and how it is run on the host or on a batch in a traced program.

Small models are solved many at a time. Inside a tile, every array then has one extra trailing axis,
the *lanes* (`B` in shapes), so that the innermost loop of each kernel runs across instances and
vectorises. A number per instance, `[B]`, broadcasts against anything, and a loop or a rare slow
path is entered once a tile instead of once an instance.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxgamma.runtime.batch_axes import count_of, over_batch
from jaxgamma.runtime.callback import call_host, can_call_host
from jaxgamma.runtime.control import mark_varying
from jaxgamma.runtime.method import PLAIN, SMALL, Method
from jaxgamma.runtime.routes import Call, Forced, Needs, Place, choose_route
from jaxgamma.runtime.storage import Storage, stored_in
from jaxgamma.runtime.tiles import hand_on, map_tiles

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class FastKernel:
    """A kernel for ordinary dense instances. It has no rare paths, and may give up."""

    run: Callable[..., Any]
    """Like the general kernel. It has lanes only where `Method.has_lanes`."""
    gave_up: Callable[[Any], Array]
    """The test of one instance's result."""
    takes_lanes: bool = True
    suits_one_model: bool = False
    """Whether it is worth compiling for a single model, as in a caller's loop."""


@dataclasses.dataclass(frozen=True)
class Kernel(Generic[T]):
    run: Callable[..., T]
    """The general kernel. It has lanes, unless `in_numpy` is set."""
    result: Any
    """Shaped like what `run` returns for one instance, with leaves such as "float S A"."""
    prepare: Callable[..., tuple[Any, ...]] = lambda method, *args: args
    """From the method and one instance's arguments, which have no lanes, to those of `run`."""
    fast: FastKernel | None = None
    shared: FastKernel | None = None
    """For instances that share their transitions. It has lanes, and `Method.shared` is set."""
    in_numpy: bool = False
    """Whether `run` is written in NumPy, without lanes. A traced program calls back to it."""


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

    def __repr__(self) -> str:
        return f"{self.kernel.run.__module__}.{self.kernel.run.__name__}{self.tree}"

    def results(self, *batch: int) -> list[jax.ShapeDtypeStruct]:
        def described(kind: str, *axes: str) -> jax.ShapeDtypeStruct:
            dtype = {"float": self.dtype, "int": np.int32, "bool": bool}[kind]
            return jax.ShapeDtypeStruct(
                (*batch, *(self.sizes["SAK".index(x)] for x in axes)), dtype
            )

        return [described(*spec.split()) for spec in jax.tree.leaves(self.kernel.result)]

    def in_numpy(self, *leaves: Any) -> list[np.ndarray]:
        """The results for one instance, by the general kernel."""
        kernel, args = self.kernel, self._prepare(PLAIN, *leaves)
        if kernel.in_numpy:
            found = jax.tree.leaves(kernel.run(*args))
        else:
            with_lane = jax.tree.map(lambda x: x[..., None] if hasattr(x, "ndim") else x, args)
            found = [x[..., 0] for x in jax.tree.leaves(kernel.run(*with_lane))]
        return [np.asarray(x, like.dtype) for x, like in zip(found, self.results(), strict=True)]

    def traced(self, platform: str, *rows: Array) -> list[Array]:
        """The results for all the instances that one device has. This chooses the method."""
        count, kernel, n_states = count_of(rows), self.kernel, self.sizes[0]
        method = self.forced.method(platform)
        fast_method = dataclasses.replace(method, fast=True, shared=True)
        if not (kernel.shared and self._shares_transitions(fast_method, rows)):
            fast_method = dataclasses.replace(fast_method, shared=False)
        fast = kernel.shared if fast_method.shared else kernel.fast
        call = self._describe(method, rows, fast)
        route = choose_route(call, self.forced.route)
        width = method.tile_width(n_states, call.entries)
        if route.place is Place.CALLBACK:
            width = 1 if route.fast else count
        elif call.storage != Storage.DENSE or (
            not method.on_gpu and n_states > SMALL and count < width
        ):
            width = 1

        def general(method: Method) -> Callable[..., list[Array]]:
            if route.place is Place.CALLBACK:
                return lambda *tile: call_host(self.in_numpy, self.results(count_of(tile)), tile)
            return functools.partial(self._with_lanes, kernel.run, method)

        if fast is None or not route.fast:
            return map_tiles(general(method), rows, width, method)
        found = self._quickly(fast, fast_method, rows)
        if route.place is Place.CHUNKS:  # A plain call hands on what is left of all its chunks.
            return found
        results = jax.tree.unflatten(jax.tree.structure(kernel.result), found)
        gave_up = jax.vmap(fast.gave_up)(results)
        # Few instances are left, so their program is kept short and, on a GPU, their tile narrow.
        width = -(-min(width, count) // (4 if method.on_gpu else 1))
        return hand_on(
            general(dataclasses.replace(method, written_out=False)), rows, found, gave_up, width
        )

    def _quickly(self, kernel: FastKernel, method: Method, rows: tuple[Array, ...]) -> list[Array]:
        count, n_states = count_of(rows), self.sizes[0]
        width = method.tile_width(n_states, _entries(self._example(method, rows)))
        if not (kernel.takes_lanes or method.has_lanes(n_states) or method.on_gpu):
            width = 1  # Such a kernel has long loops, which `vmap` would run to the longest.
        method = dataclasses.replace(method, alone=min(width, count) == 1)
        in_lanes = kernel.takes_lanes and method.has_lanes(n_states) and not method.alone
        run = self._with_lanes if in_lanes or method.shared else self._without_lanes
        if method.shared:  # These tiles are wide, so they are made equal rather than overlapping.
            width = math.ceil(count / math.ceil(count / width))
        return map_tiles(functools.partial(run, kernel.run, method), rows, width, method)

    def _prepare(self, method: Method, *leaves: Any) -> Any:
        return self.kernel.prepare(method, *self.tree.unflatten(leaves))

    def _example(self, method: Method, rows: tuple[Array, ...]) -> Any:
        """The shapes of what one instance hands to the kernel."""
        one = (jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in rows)
        return jax.eval_shape(functools.partial(self._prepare, method), *one)

    def _shares_transitions(self, method: Method, rows: tuple[Array, ...]) -> bool:
        """Transitions `[S,A,S]` are the only array of an instance that has three axes."""
        if count_of(rows) == 1 or not any(len(x) == 1 and x.ndim > 3 for x in rows):
            return False
        if sum(x.ndim == 3 for x in jax.tree.leaves(self._example(method, rows))) != 1:
            return False
        try:
            jax.eval_shape(functools.partial(self._prepare_shared, method), *rows)
        except ValueError:  # `vmap` found that the entries differ, as with Γ(s,a,s').
            return False
        return True

    def _prepare_shared(self, method: Method, *tile: Array) -> Any:
        """Every array gains lanes, except the transitions."""
        lanes = jax.tree.map(lambda x: None if x.ndim == 3 else -1, self._example(method, tile))
        axes = [None if len(x) == 1 else 0 for x in tile]
        prepare = jax.vmap(functools.partial(self._prepare, method), axes, lanes)
        return prepare(*(x[0] if len(x) == 1 else x for x in tile))

    def _describe(self, method: Method, rows: tuple[Array, ...], fast: FastKernel | None) -> Call:
        example = self._example(method, rows)
        return Call(
            count_of(rows),
            entries=_entries(example),
            has_fast_kernel=fast is not None,
            suits_one_model=fast is not None and fast.suits_one_model,
            traced=True,
            platform=method.platform,
            storage=stored_in(example).storage,
            needs=Needs.NUMPY if self.kernel.in_numpy else Needs.NOTHING,
            can_call_back=can_call_host(),
        )

    def _with_lanes(self, run: Callable[..., Any], method: Method, *tile: Array) -> list[Array]:
        if method.shared:
            wide = self._prepare_shared(method, *tile)
        else:
            prepared = _for_each(functools.partial(self._prepare, method), tile)
            wide = jax.tree.map(lambda x: _move(x, 0, -1, method), prepared)
        return [_move(x, -1, 0, method) for x in jax.tree.leaves(run(*mark_varying(wide, tile)))]

    def _without_lanes(self, run: Callable[..., Any], method: Method, *tile: Array) -> list[Array]:
        def one(*leaves: Array) -> list[Array]:
            prepared = mark_varying(self._prepare(method, *leaves), leaves)
            # Otherwise a tile's transitions are cut out once for each shape in which they are used.
            return jax.tree.leaves(method.materialize(run, *prepared))

        return _for_each(one, tile)


def _entries(instance: Any) -> int:
    return max(x.size for x in jax.tree.leaves(instance))


def _for_each(f: Callable[..., T], tile: tuple[Array, ...]) -> T:
    if count_of(tile) == 1:  # Without `vmap`, a loop ends as soon as this instance is done.
        return jax.tree.map(lambda x: x[None], f(*(x[0] for x in tile)))
    return over_batch(f, 1, *tile)


def _move(x: Array, source: int, destination: int, method: Method) -> Array:
    moved = jnp.moveaxis(x, source, destination)
    if x.shape[source] == 1 or x.ndim < 2:
        return moved
    # Flat, the result has one possible layout, so the transposition happens here and only here.
    flat = method.materialize(lambda x: jnp.moveaxis(x, source, destination).ravel(), x)
    return flat.reshape(moved.shape)
