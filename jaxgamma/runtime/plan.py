"""The plan of a call: where it runs, how its linear systems are solved, and how wide its tiles are.

A plan changes how an answer is found, and never which answer is right. The thresholds for
dense models are in this file, and `docs/architecture.md` has a table of them.
"""

import dataclasses
import enum
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax import lax
from jaxtyping import Array, Bool

from jaxgamma.runtime.backend import dot
from jaxgamma.runtime.control import across_tile, anywhere, either, mark_varying, when
from jaxgamma.runtime.machine import device_memory
from jaxgamma.runtime.placement import default_platform

T = TypeVar("T")


FEW = 16
"""Up to this many instances, NumPy takes a hundredth of the time that compiling does."""
LARGE = 2**20
"""From this many entries in an instance, NumPy is as fast as a kernel compiled for a CPU."""
SMALL = 24
"""Up to this many states, a sum over the states may be written out term by term."""
MEDIUM = 48
"""Up to this many states, a CPU eliminates a tile faster than LAPACK solves its models in turn."""
_LANES_UP_TO = {"cpu": 14, "gpu": 8}  # States. A longer row fills a CPU's vectors by itself.
# In entries: the fixed cost of one step of a recursion in NumPy, and the cost of compiling.
_STEP_IN_NUMPY, _COMPILING = 2000, 10**7

_CPU_LANES = 64  # With 32 or fewer, LLVM unrolls the loop over lanes and vectorises the wrong axis.
_MOST_IN_A_LANE = 2**14  # Entries. A tile of models with very many actions must still fit in cache.
_ROWS_TILE_ENTRIES = 2**15  # Without lanes, a tile can be small enough for the level 2 cache.
_SHARED_TILE_ENTRIES = 2**18
_GPU_TILE_ENTRIES = 2**24  # This fills any GPU.
_GPU_BYTES_PER_ENTRY = 512  # This leaves room for a few dozen float64 temporaries of a tile's size.
_WIDEST = 2**18


class Place(enum.Enum):
    NUMPY = enum.auto()
    """On the host, one instance at a time. Nothing is compiled."""
    CHUNKS = enum.auto()
    """Compiled once for chunks of a fixed length, which are split over all devices."""
    TRACED = enum.auto()
    """As part of one traced program."""
    CALLBACK = enum.auto()
    """In NumPy, called from a traced program."""


class Storage(enum.IntEnum):
    """How a matrix is stored, which decides the kind of algorithm that can solve it."""

    DENSE = 0
    """It is solved by the plan's `Solver`. So is a small sparse matrix."""
    FUNCTION = 1
    """By Krylov methods, which need only products with the matrix."""
    SPARSE = 2
    """By SciPy, which factorises or iterates as the graph suits."""


class Solver(enum.Enum):
    """How a kernel solves (I − M) x = b for a dense M. Each gain is over LAPACK, on a CPU."""

    LAPACK = enum.auto()
    """One model is factorised or, on a GPU, a whole tile is."""
    LANES = enum.auto()
    """A tile is eliminated at once, with its instances on the last axis. This gains 3 times."""
    ROWS = enum.auto()
    """A few models are eliminated at once, along their rows. This gains 1.4 to 3 times."""
    SWEEPS = enum.auto()
    """The series of one model is summed, and LAPACK takes it if it mixes slowly. This gains 1.3."""
    SHARED = enum.auto()
    """Sweeps of a tile that has one T, so that each is one matrix product. This gains 3 times."""


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Plan:
    """It travels with a kernel's matrices. The default is for code outside any kernel."""

    place: Place = Place.TRACED
    solver: Solver = Solver.LAPACK
    width: int = 1
    """The number of instances in a tile."""
    platform: str = "any"
    """It is "cpu" or "gpu". Outside a kernel it is unknown, and on the host it does not matter."""

    @property
    def on_gpu(self) -> bool:
        return self.platform == "gpu"

    @property
    def eliminates(self) -> bool:
        return self.solver in (Solver.LANES, Solver.ROWS)

    @property
    def sweeps(self) -> bool:
        return self.solver in (Solver.SWEEPS, Solver.SHARED)

    def when(self, needed: Bool[Array, "*B"], slow: Callable[[], T], otherwise: T) -> T:
        """`slow()` for the instances that need it. A tile in which none does pays nothing."""
        if self.width == 1:
            return when(needed, slow, otherwise)
        is_needed = across_tile(anywhere, anywhere(needed))
        return when(is_needed, lambda: either(needed, slow(), otherwise), otherwise)

    def materialize(self, f: Callable[..., T], *args: Any) -> T:
        """`f(*args)`, computed once and fused with nothing else. This gains 1.5 times on a tile.

        XLA's CPU compiler would otherwise fuse it into every consumer, compute it once for each,
        and often vectorise it along the wrong axis. JAX 0.10 drops `optimization_barrier` before
        fusing, but nothing is fused across a conditional. Its other branch, which is never taken,
        needs a kernel of its own unless it can return an argument of the result's size.
        """
        if self.platform != "cpu" or self.solver is Solver.LAPACK:
            return f(*args)
        traced = jax.jit(f)

        def stand_in(result: Any) -> Array:
            for x in jax.tree.leaves(args):
                if (x.size, x.dtype) == (result.size, result.dtype):
                    return x.reshape(result.shape)
            return lax.empty(result.shape, result.dtype)

        def never() -> T:
            return mark_varying(jax.tree.map(stand_in, traced.eval_shape(*args)), args)

        return lax.cond(lax.optimization_barrier(np.True_), lambda: traced(*args), never)

    def dot(self, a: Array, b: Array) -> Array:
        """`a @ b`. On JAX 0.12's CPU, asking for full precision makes it six times as slow."""
        return a @ b if self.platform == "cpu" else dot(a, b)


PLAIN = Plan()


class Call(NamedTuple):
    """All that a plan depends on."""

    count: int  # type: ignore[assignment]
    """The number of instances."""
    n_states: int
    entries: int
    """The size of one instance's largest array."""
    platform: str = "cpu"
    storage: Storage = Storage.DENSE
    is_traced: bool = False
    is_shared: bool = False
    """Whether the instances share their transitions, and the function gains from that."""
    needs: Place | None = None
    """`NUMPY` or `TRACED`, for a function that is not written on `xp`."""
    steps: int = 1
    """The length of a recursion over time."""
    keeps_factors: bool = False
    """Whether a derivative will use the factors of this one model."""


def make_plan(call: Call, wanted: Place | None = None) -> Plan:
    """A test may ask for the `wanted` place, which is used wherever it applies."""
    place = _place(call, wanted)
    if place is Place.CALLBACK:
        return Plan(place, width=call.count)
    may_sweep = call.platform == "cpu" and call.n_states > MEDIUM and not call.keeps_factors
    if call.storage != Storage.DENSE or (call.count == 1 and not may_sweep):
        return Plan(place, platform=call.platform)
    return Plan(place, *_solver_and_width(call), call.platform)


def _place(call: Call, wanted: Place | None) -> Place:
    if call.is_traced:
        # JAX's callbacks need its CPU back end.
        is_for_scipy = call.storage == Storage.SPARSE and has_cpu_backend()
        calls_back = call.needs is Place.NUMPY or is_for_scipy or wanted is Place.CALLBACK
        return Place.CALLBACK if calls_back else Place.TRACED
    if call.count == 0:
        return Place.TRACED
    if place := call.needs or wanted:
        return place
    entries = 0 if call.storage == Storage.SPARSE else call.entries  # SciPy is as fast as XLA.
    if call.steps > 1 and call.steps * (entries + _STEP_IN_NUMPY) > _COMPILING:
        return Place.TRACED
    if call.storage != Storage.DENSE:
        is_for_a_gpu = call.platform == "gpu" and call.storage == Storage.FUNCTION
        return Place.TRACED if is_for_a_gpu else Place.NUMPY
    is_large = call.platform == "cpu" and call.entries >= LARGE and not call.is_shared
    return Place.NUMPY if call.count <= FEW or is_large else Place.CHUNKS


def _solver_and_width(call: Call) -> tuple[Solver, int]:
    size, on_gpu = call.n_states, call.platform == "gpu"
    has_lanes = size <= _LANES_UP_TO[call.platform]
    if call.is_shared and not has_lanes:
        room = _GPU_TILE_ENTRIES if on_gpu else _SHARED_TILE_ENTRIES
        least = 4 if on_gpu else min(2 * size, 1024)  # Then one factorisation costs little.
        return Solver.SHARED, min(max(room * size // call.entries, least), _WIDEST)
    if on_gpu:
        fitting = min(device_memory() // _GPU_BYTES_PER_ENTRY, _GPU_TILE_ENTRIES) // call.entries
        return Solver.LANES if has_lanes else Solver.LAPACK, power_of_two(min(fitting, _WIDEST))
    if has_lanes and call.entries <= _MOST_IN_A_LANE:
        return Solver.LANES, _CPU_LANES
    if size <= MEDIUM:
        return Solver.ROWS, power_of_two(min(max(_ROWS_TILE_ENTRIES // call.entries, 2), 16))
    return Solver.SWEEPS, 1


def power_of_two(most: int) -> int:
    """The largest that is not above `most`, or 1."""
    return 1 << (max(most, 1).bit_length() - 1)


def has_cpu_backend() -> bool:
    """`JAX_PLATFORMS` may leave it out."""
    platforms = jax.config.values["jax_platforms"]
    return not platforms or "cpu" in platforms.split(",")


class Forced(NamedTuple):
    place: Place | None = None
    platform: str | None = None


forced = jax.make_user_context(Forced())
"""What `force_route` has asked for. `jit` keeps a separate trace for each value."""


def force_route(place: Place | None = None, platform: str | None = None) -> Any:
    """For tests. Inside this context, calls run in that place, or with that platform's plans."""
    return forced(Forced(place or forced.value.place, platform or forced.value.platform))


def planned_platform(platform: str | None = None) -> str:
    """ "cpu" or "gpu": whose plans suit that platform, which by default is JAX's own."""
    return "cpu" if (forced.value.platform or platform or default_platform()) == "cpu" else "gpu"


class Stored:
    """A node of a pytree that holds a matrix, or the transitions from which one will be made."""

    plan = PLAIN

    @property
    def storage(self) -> Storage:
        return Storage.DENSE

    def is_shared(self) -> bool:
        """For arrays with one batch axis, whether all the instances have the same transitions."""
        return False

    def for_solving(self, plan: Plan = PLAIN) -> Any:
        """One instance's matrix, stored as suits that plan. It has no lanes yet."""
        return self

    def for_a_gpu(self) -> Any:
        """One instance with known values, stored as suits a plain call on a GPU."""
        return self


def _is_stored(node: Any) -> bool:
    return isinstance(node, Stored)


def stored_in(tree: Any) -> Stored:
    """The matrix in a pytree that is hardest to solve."""
    matrices = filter(_is_stored, jax.tree.leaves(tree, _is_stored))
    return max(matrices, key=lambda node: node.storage, default=Stored())


def map_stored(f: Callable[[Stored], Any], tree: T) -> T:
    """The pytree, with `f` of each of its matrices."""
    return jax.tree.map(lambda x: f(x) if _is_stored(x) else x, tree, is_leaf=_is_stored)
