"""Compiled programs: how many are kept, and the options that they are compiled with."""

import collections
import contextlib
import functools
import gc
import threading
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np

from jaxgamma.runtime.placement import platform_of, untransformed

T = TypeVar("T")

_MOST_PROGRAMS = 32
# Each compiled CPU kernel holds a few memory mappings. Linux limits their number in a process, and
# past that limit the compiler aborts. The largest program here, that of `verify`, takes under this.
_SPARE_MAPPINGS = 12_000
_programs: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()
_changing = threading.RLock()


def kept(make: Callable[..., T], *args: Hashable) -> T:
    """`make(*args)`, a program for one shape of input. The least recently used are dropped."""
    key = make, args
    with _changing:
        if key in _programs:
            _programs.move_to_end(key)
            return _programs[key]
        while len(_programs) >= _MOST_PROGRAMS:
            _programs.popitem(last=False)
        while _programs and _mappings_left() < _SPARE_MAPPINGS:
            _programs.popitem(last=False)
            gc.collect()
    program = make(*args)
    with _changing:
        return _programs.setdefault(key, program)


def _mappings_left(root: Path = Path("/proc")) -> float:
    with contextlib.suppress(OSError):
        limit = int((root / "sys/vm/max_map_count").read_text())
        return limit - (root / "self/maps").read_bytes().count(b"\n")
    return np.inf


def shapes_of(args: Any) -> Any:
    """All that decides which program `jit` compiles for these arguments."""
    leaves, tree = jax.tree.flatten(args)
    return tree, tuple((np.shape(x), getattr(x, "dtype", type(x))) for x in leaves)


def bounded_jit(f: Callable[..., T], n_static: int = 0, options: Any = None) -> Callable[..., T]:
    """`jax.jit(f)`, whose programs are `kept`. The first `n_static` arguments are static.

    The options are for XLA, and count only in a plain call on a CPU.
    """

    @functools.wraps(f)
    def call(*args: Any) -> T:
        static, arrays = args[:n_static], args[n_static:]
        is_tuned = options and untransformed() and platform_of(arrays) == "cpu"
        chosen = tuple(options.items()) if is_tuned else ()
        return kept(_jit, f, static, chosen, shapes_of(arrays))(*arrays)

    return call


def _jit(f: Callable[..., T], static: Any, options: Any, shapes: Any) -> Callable[..., T]:
    # JAX keeps a program as long as its function lives, so each gets a function of its own.
    own = functools.update_wrapper(functools.partial(f, *static), f, ("__name__",), ())
    del own.__wrapped__
    return jax.jit(own, compiler_options=known_options(dict(options)) or None)


@functools.lru_cache(maxsize=256)
def with_options(one: Callable[..., T], **options: Any) -> Callable[..., T]:
    """The same partial function for the same options, as `jit` knows a function by its identity."""
    return functools.partial(one, **options)


def unfolded(x: Any) -> Any:
    """Hides a constant in a traced program. JAX 0.10 would take seconds to fold it over a batch."""
    is_constant = not isinstance(x, jax.core.Tracer) and not untransformed()
    return jax.lax.optimization_barrier(x) if is_constant and jax.__version_info__ < (0, 12) else x


# Options for XLA's CPU compiler. Only an outermost `jit` can be given any.
ONE_CORE_EACH: dict[str, Any] = {
    "xla_cpu_prefer_vector_width": 512,  # With AVX-512, this gains about a quarter.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",  # This gains up to a half.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",  # This gains up to a third.
    "xla_backend_optimization_level": 2,  # Level 3 compiles a quarter longer, and is no faster.
}
"""For programs with a device on every core, where sharing a kernel among threads only costs."""
KEEP_NAN: dict[str, Any] = {
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
}
"""For programs that hold a user's claim. On JAX 0.10, YNNPACK's reductions would drop NaN."""
OLDER_EMITTERS: dict[str, Any] = {"xla_cpu_use_fusion_emitters": False}
"""With this, JAX 0.10 compiles in two thirds of the time, and runs up to a quarter longer."""
QUICKLY_COMPILED: dict[str, Any] = {"xla_backend_optimization_level": 1, **OLDER_EMITTERS}
"""With these, a program compiles in about half the time, and runs nearly as fast."""
UNOPTIMISED: dict[str, Any] = {"xla_backend_optimization_level": 0, **OLDER_EMITTERS}
"""With these, a program compiles in a third of the time, and runs slowly."""


def known_options(options: dict[str, Any]) -> dict[str, Any]:
    """Those that this release of XLA knows. It raises an error for any other."""
    return {name: value for name, value in options.items() if _is_known(name, value)}


@functools.cache
def _is_known(name: str, value: Any) -> bool:
    try:
        with jax.core.eval_context():
            jax.jit(lambda: None).lower().compile({name: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True
