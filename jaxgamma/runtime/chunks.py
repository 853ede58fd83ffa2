"""Runs a batch on every device in chunks of a few lengths, so that a new batch rarely compiles."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxgamma.runtime.batch_axes import count_of, over_batch
from jaxgamma.runtime.compiling import (
    OLDER_EMITTERS,
    ONE_CORE_EACH,
    bounded_jit,
    kept,
    known_options,
    shapes_of,
)
from jaxgamma.runtime.machine import aligned_empty
from jaxgamma.runtime.parallel import DEVICES
from jaxgamma.runtime.placement import snapshot
from jaxgamma.runtime.plan import Plan, power_of_two
from jaxgamma.runtime.tiles import map_tiles

T = TypeVar("T")

# The entries for one CPU device in one call. They take a few milliseconds, which hide the dispatch.
_SHARE_ENTRIES = 2**20
_IN_FLIGHT = 3
_TINY = 2**10  # A shared array with more entries is uploaded once, and not with every chunk.
_SPLIT, _WHOLE = PartitionSpec(DEVICES), PartitionSpec()


def in_chunks(
    one: Callable[..., T], rows: Any, mesh: Mesh, width: int, entries: int, **options: Any
) -> T:
    """`one(*rows)` of each instance, `width` instances at a time. The results are NumPy arrays.

    `entries` is the size of an instance or of its result, whichever is larger.
    """
    leaves, tree = jax.tree.flatten(rows)
    count, is_cpu = count_of(leaves), mesh.devices.flat[0].platform == "cpu"
    tiles = power_of_two(_SHARE_ENTRIES // (width * max(entries, 32)))
    share, varies = width * (tiles if is_cpu else 1), tuple(len(x) == count for x in leaves)
    shapes = shapes_of([jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in leaves])
    options = known_options(ONE_CORE_EACH | OLDER_EMITTERS | options) if is_cpu else {}
    program = kept(_program, one, tree, varies, mesh, width, tuple(options.items()), shapes)

    def launch(start: int) -> tuple[list[range], Any]:
        """The instances that each device got, and the results."""
        stop = min(start + mesh.size * share, count)
        each = -(-(stop - start) // (mesh.size * width)) * width
        spans = [range(start, stop)[d * each : (d + 1) * each] for d in range(mesh.size)]

        def cut(x: Any) -> Any:
            if isinstance(x, np.ndarray):
                return _cut_on_host(x, spans, share, width)
            places = np.add.outer([span.start for span in spans], np.arange(share)).ravel()
            return jax.device_put(jnp.take(x, places, 0, mode="clip"), NamedSharding(mesh, _SPLIT))

        chunk = (cut(x) if is_own else x for x, is_own in zip(leaves, varies, strict=True))
        return spans, program(np.array([-(-len(x) // width) for x in spans], np.int32), *chunk)

    with jax.set_mesh(None):  # Inside a caller's mesh, a program on ours would be refused.
        for i in (i for i, is_own in enumerate(varies) if not is_own):
            if leaves[i].size > _TINY or isinstance(leaves[i], jax.Array):
                leaves[i] = jax.device_put(leaves[i], NamedSharding(mesh, _WHOLE))
        return _join_on_host(map(launch, range(0, count, mesh.size * share)), count)


def _cut_on_host(x: np.ndarray, spans: list[range], share: int, width: int) -> np.ndarray:
    """A whole chunk is a view. In the last chunk, only the tiles that will be read are filled."""
    if len(spans[-1]) == share:
        return x[spans[0].start : spans[-1].stop]
    chunk = aligned_empty((len(spans), share, *x.shape[1:]), x.dtype)
    for part, span in zip(chunk, spans, strict=True):
        part[: len(span)] = x[span.start : span.stop]
        part[len(span) : -(-max(len(span), 1) // width) * width] = x[-1]
    return chunk.reshape(-1, *x.shape[1:])


def _join_on_host(launched: Iterator[tuple[list[range], T]], count: int) -> T:
    """The next few chunks run while this one is copied out."""
    pending = collections.deque(itertools.islice(launched, _IN_FLIGHT))
    found = jax.tree.map(lambda x: aligned_empty((count, *x.shape[1:]), x.dtype), pending[0][1])
    while pending:
        spans, results = pending.popleft()
        for whole, chunk in zip(jax.tree.leaves(found), jax.tree.leaves(results), strict=True):
            for span, shard in zip(spans, chunk.addressable_shards, strict=True):
                whole[span.start : span.stop] = np.asarray(shard.data)[: len(span)]
        pending.extend(itertools.islice(launched, 1))
    return found


def _program(
    one: Callable[..., T],
    tree: Any,
    varies: tuple[bool, ...],
    mesh: Mesh,
    width: int,
    options: Any,
    shapes: Any,
) -> Callable[..., T]:
    """Its first argument counts the tiles on each device. `shapes` is only a key for `kept`."""

    def on_device(tiles: jax.Array, *leaves: Any) -> T:
        run_tile = functools.partial(_run_tile, one, tree)
        return map_tiles(run_tile, leaves, Plan(width=width), tiles[0])

    specs = _SPLIT, *(_SPLIT if x else _WHOLE for x in varies)
    split = jax.shard_map(on_device, mesh=mesh, in_specs=specs, out_specs=_SPLIT, check_vma=False)
    shardings = tuple(NamedSharding(mesh, spec) for spec in specs)
    return jax.jit(split, in_shardings=shardings, compiler_options=dict(options) or None)


def _run_tile(one: Callable[..., T], tree: Any, *leaves: Any) -> T:
    return over_batch(one, 1, *tree.unflatten(leaves))


_run_chunk = bounded_jit(_run_tile, 2)


def in_chunks_on_one_gpu(one: Callable[..., T], rows: Any, width: int) -> T:
    """Like `in_chunks`, but nothing leaves the device, and the results are placed as `rows` are."""
    leaves, tree = jax.tree.flatten(rows)
    count = count_of(leaves)
    leaves = [x if len(x) == count else jnp.asarray(snapshot(x)) for x in leaves]

    def launch(start: int) -> T:
        places = np.arange(start, start + width)
        chunk = (x.take(places, 0, mode="clip") if len(x) == count else x for x in leaves)
        return _run_chunk(one, tree, *chunk)

    parts = map(launch, range(0, count, width))
    return jax.tree.map(lambda *x: jnp.concatenate(x)[:count], *parts)
