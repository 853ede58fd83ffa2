"""Runs a function of one instance for a whole batch, in the place that its plan gives."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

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
from jaxgamma.runtime.compiling import bounded_jit
from jaxgamma.runtime.machine import blas_on_every_core
from jaxgamma.runtime.parallel import local_mesh
from jaxgamma.runtime.placement import (
    devices_of,
    is_concrete,
    platform_of,
    snapshot,
    to_device,
    to_host,
)
from jaxgamma.runtime.plan import (
    FEW,
    LARGE,
    Call,
    Place,
    Plan,
    Solver,
    forced,
    make_plan,
    map_stored,
    planned_platform,
    power_of_two,
    stored_in,
)

T = TypeVar("T")


def dispatch(
    one: Callable[..., T],
    args: Sequence[Any],
    ranks: tuple[int, ...],
    n_states: int,
    is_unsettled: Callable[[T], Any] | None = None,
    needs: Place | None = None,
    steps: int = 1,
    shares: bool = False,
) -> T:
    """`one(*args)` for each instance. Each argument has its rank of batch axes, which broadcast.

    `one` is written on `xp`. `needs` and `steps` describe it, as in `Call`. It `shares` if, under
    `vmap`, it makes no copy of transitions that its instances share. In a plain call, an instance
    whose compiled result `is_unsettled` is solved again in NumPy, which takes a second look.
    """
    if not is_concrete(args):
        return _as_one_program(one, ranks, *args)
    platform, rank = planned_platform(platform_of(args)), max(ranks)
    if platform == "gpu" and not rank and not needs:
        args = map_stored(lambda matrix: matrix.for_a_gpu(), args)
    count, entries, copies = _sizes(args, ranks)
    is_shared, storage = shares and count > FEW * copies, stored_in(args).storage
    call = Call(count, n_states, entries, platform, storage, False, is_shared, needs, steps)
    plan = make_plan(call, forced.value.place)
    if plan.place in (Place.TRACED, Place.CALLBACK) and not (is_unsettled and count):
        return _as_one_program(one, ranks, *args)
    # With several devices, the host gathers the results. A CPU's arrays are the host's already.
    stays_on_device, devices = plan.on_gpu and plan.place is not Place.NUMPY, devices_of(args)
    if stays_on_device and len(devices) > 1:  # Each device solves the instances that it holds.
        found, unsettled = _as_one_program(_with_test(one, is_unsettled), ranks, *args)
        if not np.any(jax.device_get(unsettled)):
            return found
        stays_on_device = False
    arrays = args if stays_on_device else to_host(args)
    if rank == 0 and plan.place is Place.NUMPY:
        with _on_host(arrays):
            return to_device(one(*arrays), like=args)
    leaves, tree = jax.tree.flatten(_with_one_rank(arrays, ranks))
    leaves, restored = with_two_axes(leaves, rank)
    mesh = None if plan.place is not Place.CHUNKS else local_mesh(platform_of(args))
    mesh = None if mesh and stays_on_device and 1 in (len(devices), mesh.size) else mesh

    def settled(*rows: Any) -> T:
        if plan.place is Place.NUMPY:
            return _in_numpy(one, tree, rows)
        tested = _with_test(one, is_unsettled)
        found, unsettled = _compiled(tested, jax.tree.unflatten(tree, rows), call, plan, mesh)
        if not len(at := np.flatnonzero(unsettled)):
            return found
        again = _in_numpy(one, tree, [x if len(x) == 1 else x.take(at, 0) for x in rows])
        return jax.tree.map(lambda whole, part: _put(whole, at, part), found, again)

    found = along_the_longer_axis(settled, leaves, _one_after_another)
    return _placed_like(args, ranks, jax.tree.map(restored, found))


def _placed_like(args: Sequence[Any], ranks: tuple[int, ...], found: T) -> T:
    """If an argument's batch axes are sharded, so are those of the results."""
    rank = max(ranks)
    for x in jax.tree.leaves([arg for arg, own in zip(args, ranks, strict=True) if own == rank]):
        sharding = getattr(x, "sharding", None)
        if isinstance(sharding, NamedSharding) and any(spec := sharding.spec[:rank]):
            return jax.device_put(found, sharding.update(spec=PartitionSpec(*spec)))
    return to_device(found, like=args)


def _sizes(args: Sequence[Any], ranks: tuple[int, ...]) -> tuple[int, int, int]:
    """The number of instances, the size of one's largest array, and the number of those arrays."""
    ranked = zip(args, ranks, strict=True)
    shapes = [(np.shape(x), n) for arg, n in ranked for x in jax.tree.leaves(arg)]
    count = math.prod(np.broadcast_shapes(*{shape[:n] for shape, n in shapes}))
    return count, *max((math.prod(shape[n:]), math.prod(shape[:n])) for shape, n in shapes)


def _with_one_rank(args: Sequence[Any], ranks: tuple[int, ...]) -> list[Any]:
    return [with_more_axes(x, max(ranks) - rank) for x, rank in zip(args, ranks, strict=True)]


def _one_after_another(f: Callable[[Any], T], indices: Any) -> T:
    def stacked(*parts: Any) -> Any:
        return (jnp if isinstance(parts[0], jax.Array) else np).stack(parts)

    return jax.tree.map(stacked, *map(f, indices))


def _in_numpy(one: Callable[..., T], tree: Any, rows: Sequence[Any]) -> T:
    """From the leaves of the arguments, as rows."""
    rows = to_host(rows)
    instances = [tree.unflatten([x[i % len(x), ...] for x in rows]) for i in range(count_of(rows))]
    with _on_host(instances[0]):
        each = [one(*instance) for instance in instances]
    return jax.tree.map(lambda *x: np.stack(x), *each)


def _compiled(one: Callable[..., T], rows: Any, call: Call, plan: Plan, mesh: Mesh | None) -> T:
    """Without a mesh, the chunks stay on the one GPU that holds the arguments."""
    if plan.place is not Place.CHUNKS:
        return _as_one_program(one, (1,) * len(rows), *snapshot(rows))
    results = max(call.entries, call.steps * call.entries // call.n_states)
    if any(len(x) > 1 and x.size >= call.entries * len(x) for x in jax.tree.leaves(rows)):
        call = call._replace(is_shared=False)  # They may be shared along the other axis only.
    if plan.on_gpu:  # The results of a long recursion must fit too.
        call = call._replace(entries=results)
    width = (plan := make_plan(call)).width
    if plan.solver is Solver.SHARED or plan.on_gpu:  # A short batch gets a narrower tile.
        each = -(-count_of(rows) // (mesh.size if mesh else 1))
        width = power_of_two(min(2 * max(each, FEW) - 1, width))
    if mesh is None:
        return in_chunks_on_one_gpu(one, rows, width)
    return in_chunks(one, rows, mesh, width, results)


def _put(whole: Any, index: Any, part: Any) -> Any:
    if isinstance(whole, jax.Array):
        return whole.at[index].set(part)
    whole[index] = part
    return whole


@functools.lru_cache(maxsize=256)
def _with_test(one: Callable[..., T], test: Any) -> Callable[..., tuple[T, Any]]:
    return lambda *args: (found := one(*args), test(found) if test else np.False_)


@contextlib.contextmanager
def _on_host(instance: Any) -> Iterator[None]:
    """Switch to NumPy. BLAS gets every core if the instance is large and dense."""
    large = (x for x in jax.tree.leaves(instance) if x.size >= LARGE)
    dense = any(x.ndim == 3 and x.shape[-1] == len(x) for x in large)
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
