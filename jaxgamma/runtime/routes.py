"""Chooses where a call runs. The thresholds between the routes are in this file.

The structure of a model chooses the algorithm. The route chooses only where that algorithm runs,
and whether a fast kernel gets the first try. `docs/architecture.md` has a diagram.
"""

import enum
from typing import Any, NamedTuple

import jax

from jaxgamma.runtime.method import Method
from jaxgamma.runtime.placement import default_platform
from jaxgamma.runtime.storage import Storage

FEW = 16
"""Up to this many instances, NumPy takes a hundredth of the time that compiling does."""
LARGE = 2**20
"""From this many entries in an instance, NumPy is as fast as a kernel compiled for a CPU."""

# On a CPU, a traced batch with fewer entries than this never repays compiling a second kernel.
_WORTH_A_FAST_KERNEL = 2**17
# In entries: the fixed cost of one step of a recursion in NumPy, and the cost of compiling.
_STEP_IN_NUMPY, _COMPILING = 2000, 10**7


class Needs(enum.Enum):
    """What a function cannot do without. Most are written on `xp`, and run anywhere."""

    NOTHING = enum.auto()
    NUMPY = enum.auto()
    JAX = enum.auto()


class Place(enum.Enum):
    NUMPY = "numpy"
    """On the host, one instance at a time. Nothing is compiled."""
    CHUNKS = "chunks"
    """Compiled once for chunks of a fixed length, which are split over all devices."""
    TRACED = "traced"
    """As part of one traced program."""
    CALLBACK = "callback"
    """In NumPy, called from a traced program."""


class Route(NamedTuple):
    place: Place
    fast: bool = False
    """Whether a fast kernel goes first. The general kernel solves what it gives up on."""


class Call(NamedTuple):
    """All that the choice of a route depends on."""

    count: int  # type: ignore[assignment]
    """The number of instances."""
    entries: int
    """The size of one instance's largest array."""
    traced: bool = False
    platform: str = "cpu"
    storage: Storage = Storage.DENSE
    is_wide: bool = False
    needs: Needs = Needs.NOTHING
    """What the general kernel requires. A fast kernel has no requirements."""
    has_fast_kernel: bool = False
    suits_one_model: bool = False
    """Whether the fast kernel is worth compiling for a single traced model."""
    steps: int = 1
    """The length of a recursion over time."""
    is_shared: bool = False
    """Whether many instances share their transitions, and the function gains from that."""
    can_call_back: bool = True
    """JAX's callbacks need its CPU back end, which `JAX_PLATFORMS` may leave out."""


class Forced(NamedTuple):
    """What `force_route` has asked for."""

    route: Route | None = None
    platform: str | None = None
    written_out: bool = True

    def method(self, platform: str | None = None, fast: bool = False) -> Method:
        """For a program that is compiled for that platform, or by default for JAX's own."""
        is_cpu = (self.platform or platform or default_platform()) == "cpu"
        return Method("cpu" if is_cpu else "gpu", fast, self.written_out)


_FORCED = jax.make_user_context(Forced())  # `jit` keeps a separate trace for each value.


def force_route(route: Route | None = None, **others: Any) -> Any:
    """Inside this context, public functions take that route wherever it applies.

    It is for code that cannot hand them an argument: tests, and our own compiled programs that call
    a solver by its public name. `others` are fields of `Forced`. Only the edge of a call reads it.
    """
    return _FORCED(forced()._replace(route=route or forced().route, **others))


def forced() -> Forced:
    return _FORCED.value


def choose_route(call: Call, wanted: Route | None = None) -> Route:
    """The best route for a call, or the `wanted` route if it applies."""
    fast = call.has_fast_kernel and call.storage == Storage.DENSE
    if wanted is not None and _applies(call, route := Route(wanted.place, wanted.fast and fast)):
        return route
    if call.traced:
        if call.needs is Needs.NUMPY or (call.storage == Storage.SPARSE and call.can_call_back):
            return Route(Place.CALLBACK, fast)
        is_long = call.platform == "gpu" or call.count * call.entries >= _WORTH_A_FAST_KERNEL
        is_alone = call.count == 1 and call.suits_one_model and call.platform == "cpu"
        return Route(Place.TRACED, fast and (is_alone or (is_long and call.count > 1)))
    if call.needs is Needs.JAX or call.count == 0 or _is_long_recursion(call):
        return Route(Place.TRACED)
    if call.needs is Needs.NUMPY and not fast:
        return Route(Place.NUMPY)
    if call.storage != Storage.DENSE:
        suits_a_gpu = call.storage == Storage.FUNCTION or call.is_wide
        return Route(Place.TRACED if call.platform == "gpu" and suits_a_gpu else Place.NUMPY)
    if call.count <= FEW or (
        call.platform == "cpu" and call.entries >= LARGE and not call.is_shared
    ):
        return Route(Place.NUMPY)
    return Route(Place.CHUNKS, fast)


def _is_long_recursion(call: Call) -> bool:
    entries = 0 if call.storage == Storage.SPARSE else call.entries  # SciPy is as fast as XLA.
    return call.steps > 1 and call.steps * (entries + _STEP_IN_NUMPY) > _COMPILING


def _applies(call: Call, route: Route) -> bool:
    if route.place is Place.NUMPY:
        return not call.traced and call.needs is not Needs.JAX and call.count > 0
    if route.place is Place.CHUNKS:
        return call.count > 0 and (route.fast or call.needs is not Needs.NUMPY)
    return route.place is Place.CALLBACK or call.needs is not Needs.NUMPY
