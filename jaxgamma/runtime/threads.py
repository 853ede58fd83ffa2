"""Threads on the host: our own for large NumPy work, and those of BLAS."""

import contextlib
import contextvars
import functools
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import threadpoolctl

from jaxgamma.runtime.machine import usable_cores

_BLAS_VARIABLES = "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"
_BLOCK = 2**20  # Entries. A thread's work on them far outweighs handing it over.
_limited: list[threadpoolctl.threadpool_limits] = []
_lifting = threading.Lock()


def in_blocks(work: Callable[[slice], object], count: int, entries: int) -> None:
    """`work` on every core, for slices of `count` rows that hold `entries` in all.

    NumPy and SciPy let go of the interpreter while they compute.
    """
    step = max(1, count * _BLOCK // max(entries, 1))
    spans = [slice(first, min(first + step, count)) for first in range(0, count, step)]
    if len(spans) == 1:
        work(spans[0])
        return
    pool = _pool(os.getpid())  # A forked process has none of its parent's threads.
    for job in [pool.submit(contextvars.copy_context().run, work, span) for span in spans]:
        job.result()


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(usable_cores())


def keep_blas_to_one_thread() -> None:
    """Unless the user has chosen a number."""
    if not any(name in os.environ for name in _BLAS_VARIABLES):
        import scipy.linalg  # noqa: F401  JAX uses SciPy's BLAS, which must be loaded to be reached.

        _limited.append(threadpoolctl.threadpool_limits(1, "blas"))


@contextlib.contextmanager
def blas_on_every_core() -> Iterator[None]:
    """Lifts that limit, for one large model while the devices are idle.

    Only one thread lifts it at a time. A second would restore the count that the first had set.
    """
    with contextlib.ExitStack() as stack:
        if _limited and _lifting.acquire(blocking=False):
            stack.callback(_lifting.release)
            stack.enter_context(threadpoolctl.threadpool_limits(usable_cores(), "blas"))
        yield
