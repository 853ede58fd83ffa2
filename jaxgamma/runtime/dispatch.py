"""Runs a function of one instance for a whole batch, by the route that `choose_route` gives."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxgamma.runtime.backend import host
from jaxgamma.runtime.batch_axes import (
    along_the_longer_axis,
    batch_shape_of,
    count_of,
    over_batch,
    with_more_axes,
    with_two_axes,
)
from jaxgamma.runtime.chunks import in_chunks, in_chunks_on_one_gpu
from jaxgamma.runtime.compiling import OLDER_EMITTERS, bounded_jit
from jaxgamma.runtime.parallel import local_mesh
from jaxgamma.runtime.placement import (
    devices_of,
    is_concrete,
    platform_of,
    snapshot,
    to_device,
    to_host,
)
from jaxgamma.runtime.routes import (
    FEW,
    LARGE,
    Call,
    Needs,
    Place,
    Route,
    choose_route,
    force_route,
    forced,
)
from jaxgamma.runtime.storage import stored_in
from jaxgamma.runtime.threads import blas_on_every_core
from jaxgamma.runtime.tiles import hand_on

T = TypeVar("T")


class Retry(NamedTuple):
    """Which results of a compiled kernel are not final. Each test takes one instance's result."""

    after_fast: Callable[[Any], Any] | None = None
    """Whether the fast kernel gave up. None means that the function has no fast kernel."""
    after_general: Callable[[Any], Any] | None = None
    """Whether the instance must be solved again in NumPy, which has more fallbacks."""


def dispatch(
    one: Callable[..., T],
    args: Sequence[Any],
    ranks: tuple[int, ...],
    n_states: int,
    retry: Retry = Retry(),  # noqa: B008  It is immutable.
    needs: Needs = Needs.NOTHING,
    steps: int = 1,
    shares: bool = False,
) -> T:
    """`one(*args)` for each instance. Each argument has its rank of batch axes, which broadcast.

    `one` is written on `xp`. `needs` and `steps` describe it, as in `Call`. It `shares` if, under
    `vmap`, it makes no copy of transitions that its instances share.
    """
    if not is_concrete(args):
        return _as_one_program(one, ranks, *args)
    call = _describe(args, ranks)._replace(
        needs=needs, steps=steps, has_fast_kernel=retry.after_fast is not None
    )
    call = call._replace(is_shared=call.is_shared and shares)
    route = choose_route(call, forced().route)
    if route.place in (Place.TRACED, Place.CALLBACK) and not (retry.after_general and call.count):
        with force_route(forced().route or route):
            return _as_one_program(one, ranks, *args)
    backend, devices = platform_of(args), devices_of(args)
    # With several devices, the host gathers the results. A CPU's arrays are the host's already.
    stays_on_device = call.platform == "gpu" and route.place is not Place.NUMPY
    if stays_on_device and len(devices) > 1:  # Each device solves the instances that it holds.
        with force_route(Route(Place.TRACED, route.fast)):
            found, unsettled = _as_one_program(_with_test(one, retry.after_general), ranks, *args)
        if not np.any(jax.device_get(unsettled)):
            return found
        stays_on_device = False
    arrays, rank = args if stays_on_device else to_host(args), max(ranks)
    if rank == 0 and route.place is Place.NUMPY:
        with _on_host(arrays):
            return to_device(one(*arrays), like=args)
    leaves, tree = jax.tree.flatten(_with_one_rank(arrays, ranks))
    leaves, restored = with_two_axes(leaves, rank)
    is_alone = stays_on_device and (len(devices) == 1 or local_mesh(backend).size == 1)
    plain = _PlainCall(one, tree, retry, call, n_states, backend, is_alone)
    found = along_the_longer_axis(functools.partial(plain.by, route), leaves, _one_after_another)
    return _placed_like(args, ranks, jax.tree.map(restored, found))


def _placed_like(args: Sequence[Any], ranks: tuple[int, ...], found: T) -> T:
    """If an argument's batch axes are sharded, so are those of the results."""
    rank = max(ranks)
    for x in jax.tree.leaves([arg for arg, own in zip(args, ranks, strict=True) if own == rank]):
        if isinstance(sharding := getattr(x, "sharding", None), NamedSharding) and any(
            spec := sharding.spec[:rank]
        ):
            return jax.device_put(found, sharding.update(spec=PartitionSpec(*spec)))
    return to_device(found, like=args)


def _describe(args: Sequence[Any], ranks: tuple[int, ...]) -> Call:
    pairs = [(x, rank) for arg, rank in zip(args, ranks, strict=True) for x in jax.tree.leaves(arg)]
    count = math.prod(np.broadcast_shapes(*{np.shape(x)[:rank] for x, rank in pairs}))
    entries, copies = max(
        (math.prod(np.shape(x)[n:]), math.prod(np.shape(x)[:n])) for x, n in pairs
    )
    matrix, platform = stored_in(args), forced().method(platform_of(args)).platform
    is_wide = platform == "gpu" and not any(ranks) and matrix.is_wide()
    return Call(
        count, entries, False, platform, matrix.storage, is_wide, is_shared=count > FEW * copies
    )


def _with_one_rank(args: Sequence[Any], ranks: tuple[int, ...]) -> list[Any]:
    return [with_more_axes(x, max(ranks) - rank) for x, rank in zip(args, ranks, strict=True)]


def _one_after_another(f: Callable[[Any], T], indices: Any) -> T:
    def stacked(*parts: Any) -> Any:
        return (jnp if isinstance(parts[0], jax.Array) else np).stack(parts)

    return jax.tree.map(stacked, *map(f, indices))


@dataclasses.dataclass(frozen=True)
class _PlainCall:
    """Its methods take the leaves of the arguments, as rows."""

    one: Callable[..., Any]
    tree: Any
    retry: Retry
    call: Call
    n_states: int
    backend: str
    """Where the arguments were."""
    on_one_gpu: bool

    def by(self, route: Route, *rows: Any) -> Any:
        """Every instance's final result, beginning on that route."""
        if route.place is Place.NUMPY:
            return self._in_numpy(*rows)
        is_fast_only = route == Route(Place.CHUNKS, fast=True)
        test = self.retry.after_fast if is_fast_only else self.retry.after_general
        with force_route(route):
            found, unsettled = self._compiled(_with_test(self.one, test), route, rows)
        return hand_on(self._generally if is_fast_only else self._in_numpy, rows, found, unsettled)

    def _generally(self, *rows: Any) -> Any:
        call = self.call._replace(count=count_of(rows), has_fast_kernel=False, is_shared=False)
        return self.by(choose_route(call), *rows)

    def _in_numpy(self, *rows: Any) -> Any:
        rows = to_host(rows)

        def instance(i: int) -> Any:
            return self.tree.unflatten([x[i % len(x), ...] for x in rows])

        with _on_host(instance(0)):
            each = [self.one(*instance(i)) for i in range(count_of(rows))]
        return jax.tree.map(lambda *x: np.stack(x), *each)

    def _compiled(self, one: Callable[..., Any], route: Route, rows: Any) -> Any:
        args, entries = self.tree.unflatten(rows), self.call.entries
        if route.place is not Place.CHUNKS:
            return _as_one_program(one, (1,) * len(args), *snapshot(args))
        method = forced().method(self.backend, route.fast)
        is_shared = self.call.is_shared and all(
            len(x) == 1 for x in rows if x.size >= entries * len(x)
        )
        results = max(entries, self.call.steps * entries // self.n_states)
        width = dataclasses.replace(method, shared=is_shared).tile_width(
            self.n_states, results if method.on_gpu else entries
        )
        mesh = local_mesh(self.backend)
        if is_shared or method.on_gpu:  # Such tiles are wide, so a short batch gets a narrower one.
            each = count_of(rows) if self.on_one_gpu else -(-count_of(rows) // mesh.size)
            width = 1 << min((max(each, FEW) - 1).bit_length(), width.bit_length() - 1)
        if self.on_one_gpu:
            return in_chunks_on_one_gpu(one, args, width)
        # With lanes and more than 8 states, the older emitters make slower code.
        is_older = (
            route.fast
            and not is_shared
            and (self.n_states <= 8 or not method.has_lanes(self.n_states))
        )
        return in_chunks(one, args, mesh, width, results, **(OLDER_EMITTERS if is_older else {}))


@functools.lru_cache(maxsize=256)
def _with_test(one: Callable[..., T], test: Any) -> Callable[..., tuple[T, Any]]:
    return lambda *args: (found := one(*args), test(found) if test else np.False_)


@contextlib.contextmanager
def _on_host(instance: Any) -> Iterator[None]:
    """Switch to NumPy. BLAS gets every core if the instance is large and dense."""
    dense = any(
        x.size >= LARGE and x.shape[-1] == len(x) and x.ndim == 3 for x in jax.tree.leaves(instance)
    )
    with host(), blas_on_every_core() if dense else contextlib.nullcontext():
        yield


@functools.partial(bounded_jit, n_static=2)
def _as_one_program(one: Callable[..., T], ranks: tuple[int, ...], *args: Any) -> T:
    rank = max(ranks)
    return over_batch(one, rank, *_sharded_alike(_with_one_rank(args, ranks), rank))


def _sharded_alike(args: T, rank: int) -> T:
    """On a mesh with explicit axes, `vmap` needs all its arguments to be sharded in one way."""
    shardings = [jax.typeof(x).sharding for x in jax.tree.leaves(args)]
    if not (sharded := [x for x in shardings if any(x.spec)]):
        return args
    shape = batch_shape_of(args, rank)
    spec = [next((x.spec[i] for x in sharded if x.spec[i]), None) for i in range(rank)]

    def resharded(x: Any) -> Any:
        own = (axes if x.shape[i] == shape[i] else None for i, axes in enumerate(spec))
        return jax.sharding.reshard(x, sharded[0].update(spec=PartitionSpec(*own)))

    return jax.tree.map(resharded, args)
