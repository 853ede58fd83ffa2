"""The method: how a kernel is written out for its platform.

It is chosen once for each call of a kernel, and is passed down with the kernel's matrices. It
changes how an answer is found, and never which answer is right.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxgamma.runtime.backend import dot
from jaxgamma.runtime.control import either, mark_varying
from jaxgamma.runtime.machine import device_memory

T = TypeVar("T")

SMALL = 24
"""Up to this many states, elimination is faster than LAPACK for any number of lanes."""
MEDIUM = 48
"""Up to this many states, elimination is faster than LAPACK for a full tile."""

_FAST_LANES_UP_TO = {"cpu": 14, "gpu": 8}  # States. A longer row fills a CPU's vectors by itself.
_SHARED_SWEEPS_ABOVE = 16  # States.
_CPU_LANES = 64  # With 32 or fewer, LLVM unrolls the loop over lanes and vectorises the wrong axis.
_CPU_TILE_ENTRIES = 2**19  # A tile of models with very many actions still has to fit in cache.
_MOST_IN_A_LANE = 2**14
_TILE_OF_ROWS_ENTRIES = 2**15  # Without lanes, a tile can be small enough for the level 2 cache.
_GPU_TILE_ENTRIES = 2**24  # This fills any GPU.
_GPU_BYTES_PER_ENTRY = 512  # This leaves room for a few dozen float64 temporaries of a tile's size.
_MOST_GPU_LANES = 2**18


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Method:
    platform: str = "any"
    """It is "cpu" or "gpu". Outside a kernel it is unknown, and on the host it does not matter."""
    fast: bool = False
    """Whether the kernel is a fast one, which may give up."""
    written_out: bool = False
    """Whether short sums are written out term by term. That runs faster, and compiles slower."""
    shared: bool = False
    """Whether all the lanes have the same transitions, which are then held once."""
    alone: bool = False
    """Whether a fast kernel's tile has one instance. LAPACK then saves compiling an elimination."""

    @property
    def on_gpu(self) -> bool:
        return self.platform == "gpu"

    def has_lanes(self, n_states: int) -> bool:
        """Whether the kernel takes models of this size many at a time, along a last axis."""
        return not self.fast or self.shared or n_states <= _FAST_LANES_UP_TO[self.platform]

    def eliminates(self, n_states: int) -> bool:
        """Whether a fast kernel solves its whole tile at once, by elimination."""
        if self.on_gpu:
            return n_states <= _FAST_LANES_UP_TO["gpu"]
        return n_states <= (_SHARED_SWEEPS_ABOVE if self.shared else MEDIUM)

    def sweeps(self, n_states: int) -> bool:
        """Whether a fast kernel first tries to sum the series term by term."""
        return not self.eliminates(n_states) and (self.shared or not self.on_gpu)

    def solves_directly(self, n_states: int) -> bool:
        """On a GPU, factorising lane by lane is too slow, so that is left to the general kernel."""
        return not (self.on_gpu and self.sweeps(n_states))

    def tile_width(self, n_states: int, entries: int) -> int:
        """The most instances, of `entries` numbers each, in one tile."""
        if self.shared:  # With two lanes for each state, one factorisation costs little.
            room = _GPU_TILE_ENTRIES if self.on_gpu else _CPU_TILE_ENTRIES // 2
            each = entries if self.eliminates(n_states) else entries // n_states
            least = 4 if self.on_gpu else min(2 * n_states, 1024)
            return min(max(room // each, least), _MOST_GPU_LANES)
        if self.on_gpu:
            fitting = min(device_memory() // _GPU_BYTES_PER_ENTRY, _GPU_TILE_ENTRIES) // entries
            return _power_of_two(min(max(fitting, 1), _MOST_GPU_LANES))
        room = _CPU_TILE_ENTRIES if n_states <= SMALL else _CPU_TILE_ENTRIES // 2
        if self.fast:  # It makes few calls, and gains most from staying in cache.
            if self.has_lanes(n_states):
                return _CPU_LANES if entries <= _MOST_IN_A_LANE else 1
            if not self.eliminates(n_states):
                return 1
            return _power_of_two(min(max(_TILE_OF_ROWS_ENTRIES // entries, 2), 16))
        if n_states > MEDIUM or entries * _CPU_LANES > room:
            return 1
        # The smaller the model, the more lanes it takes to hide the cost of calling a kernel.
        return _CPU_LANES * (4 if entries <= 64 else 2 if entries <= 256 else 1)

    def materialize(self, f: Callable[..., T], *args: Any) -> T:
        """`f(*args)`, computed once and fused with nothing else.

        XLA's CPU compiler would otherwise fuse it into every consumer, compute it once for each,
        and often vectorise it along the wrong axis. JAX 0.10 drops `optimization_barrier` before
        fusing, but nothing is fused across a conditional.
        """
        if self.platform != "cpu" or not self.written_out:
            return f(*args)
        traced = jax.jit(f)
        out = traced.eval_shape(*args)

        def never(*args: Any) -> T:
            return mark_varying(jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), out), args)

        return lax.cond(lax.optimization_barrier(np.True_), traced, never, *args)

    def dot(self, a: Array, b: Array) -> Array:
        """`a @ b`. On JAX 0.12's CPU, asking for full precision makes it six times as slow."""
        return a @ b if self.platform == "cpu" else dot(a, b)

    def branch(self, is_taken: Array, f: Callable[[], T], otherwise: T) -> T:
        """`f()` if it is taken. A GPU computes it anyway, as the host would wait at a branch."""
        if self.on_gpu:
            return either(is_taken, f(), otherwise)
        return lax.cond(is_taken, f, lambda: otherwise)


def _power_of_two(most: int) -> int:
    return 1 << (most.bit_length() - 1)


PLAIN = Method()
"""For code on the host, and for code outside any kernel."""
