"""Runs a batch on every device in chunks of one length, so a new batch length compiles nothing."""

import collections
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxgamma.runtime.batch_axes import count_of, over_batch
from jaxgamma.runtime.compiling import WIDE_VECTORS, kept, known_options, shapes_of
from jaxgamma.runtime.machine import aligned_empty
from jaxgamma.runtime.method import PLAIN
from jaxgamma.runtime.parallel import DEVICES, local_mesh
from jaxgamma.runtime.tiles import map_tiles

T = TypeVar("T")

# The entries for one CPU device in one call. They take a few milliseconds, which hide the dispatch.
_SHARE_ENTRIES = 2**20
_IN_FLIGHT = 3
_TINY = 2**10  # A shared array with more entries is uploaded once, and not with every chunk.


def in_chunks(
    one: Callable[..., T], rows: Any, platform: str, width: int, entries: int, **options: Any
) -> T:
    """`one(*rows)` of each instance, `width` instances at a time. Each has `entries` numbers.

    On a CPU, the arguments and the results are NumPy arrays. On a GPU, they stay on the device.
    """
    (leaves, tree), n_devices = jax.tree.flatten(rows), local_mesh(platform).size
    count = count_of(leaves)
    tiles = 1 << (max(_SHARE_ENTRIES // (width * max(entries, 32)), 1).bit_length() - 1)
    share = width * (tiles if platform == "cpu" else 1)
    varies = tuple(len(x) == count for x in leaves)
    shapes = shapes_of([jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in leaves])
    program = kept(_program, one, tree, varies, platform, width, tuple(options.items()), shapes)

    with jax.set_mesh(None):
        everywhere = NamedSharding(local_mesh(platform), PartitionSpec())
        leaves = [
            x if is_own or x.size < _TINY else jax.device_put(x, everywhere)
            for x, is_own in zip(leaves, varies, strict=True)
        ]

    def launch(start: int) -> tuple[list[range], Any]:
        """The instances that each device got, and the results."""
        stop = min(start + n_devices * share, count)
        each = -(-(stop - start) // (n_devices * width)) * width
        spans = [range(start, stop)[d * each : (d + 1) * each] for d in range(n_devices)]
        cut: Callable[[Any], Any]
        if platform == "cpu":
            cut = functools.partial(_cut_on_host, spans, share, width)
        else:
            cut = functools.partial(_cut_on_device, spans, share)
        chunk = (cut(x) if is_own else x for x, is_own in zip(leaves, varies, strict=True))
        return spans, program(np.array([-(-len(x) // width) for x in spans], np.int32), *chunk)

    with jax.set_mesh(None):  # Inside a caller's mesh, a program on ours would be refused.
        launched = map(launch, range(0, count, n_devices * share))
        return _join_on_host(launched, count) if platform == "cpu" else _join_on_device(launched)


def _cut_on_host(spans: list[range], share: int, width: int, x: np.ndarray) -> np.ndarray:
    """A whole chunk is a view. In the last chunk, only the tiles that will be read are filled."""
    if len(spans[-1]) == share:
        return x[spans[0].start : spans[-1].stop]
    chunk = aligned_empty((len(spans), share, *x.shape[1:]), x.dtype)
    for part, span in zip(chunk, spans, strict=True):
        part[: len(span)] = x[span.start : span.stop]
        part[len(span) : -(-max(len(span), 1) // width) * width] = x[-1]
    return chunk.reshape(-1, *x.shape[1:])


def _cut_on_device(spans: list[range], share: int, x: Any) -> jax.Array:
    rows = np.add.outer([span.start for span in spans], np.arange(share)).ravel()
    split = NamedSharding(local_mesh(next(iter(jnp.asarray(x).devices())).platform), _SPLIT)
    return jax.device_put(jnp.take(x, rows, 0, mode="clip"), split)


def _join_on_host(launched: Iterator[tuple[list[range], T]], count: int) -> T:
    """The next few chunks run while this one is copied out."""
    pending = collections.deque(x for _, x in zip(range(_IN_FLIGHT), launched, strict=False))
    found = jax.tree.map(lambda x: aligned_empty((count, *x.shape[1:]), x.dtype), pending[0][1])
    while pending:
        spans, results = pending.popleft()
        for whole, chunk in zip(jax.tree.leaves(found), jax.tree.leaves(results), strict=True):
            for span, shard in zip(spans, chunk.addressable_shards, strict=True):
                whole[span.start : span.stop] = np.asarray(shard.data)[: len(span)]
        pending.extend(x for _, x in zip(range(1), launched, strict=False))
    return found


def _join_on_device(launched: Iterator[tuple[list[range], T]]) -> T:
    """On the first device. There a share is one tile, so the only padding is at the end."""
    spans, results = zip(*launched, strict=True)

    def join(*chunks: jax.Array) -> jax.Array:
        first = chunks[0].addressable_shards[0].device
        return jnp.concatenate(jax.device_put(chunks, first))[: max(x.stop for x in spans[-1])]

    return jax.tree.map(join, *results)


_SPLIT = PartitionSpec(DEVICES)


def _program(
    one: Callable[..., T],
    tree: Any,
    varies: tuple[bool, ...],
    platform: str,
    width: int,
    options: Any,
    shapes: Any,
) -> Callable[..., T]:
    """For one instance's `shapes`. Its first argument is the number of tiles on each device."""

    def run_tile(*leaves: Any) -> T:
        return over_batch(one, 1, *tree.unflatten(leaves))

    def on_device(tiles: jax.Array, *leaves: Any) -> T:
        return map_tiles(run_tile, leaves, width, PLAIN, tiles[0])

    mesh, specs = (
        local_mesh(platform),
        (_SPLIT, *(_SPLIT if x else PartitionSpec() for x in varies)),
    )
    return jax.jit(
        jax.shard_map(on_device, mesh=mesh, in_specs=specs, out_specs=_SPLIT, check_vma=False),
        in_shardings=tuple(NamedSharding(mesh, spec) for spec in specs),
        compiler_options=known_options(WIDE_VECTORS | dict(options)) if platform == "cpu" else None,
    )
