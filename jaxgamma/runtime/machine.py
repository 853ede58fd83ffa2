"""The cores, threads and memory that this process may use, within a container's limits on Linux."""

import contextlib
import contextvars
import functools
import math
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil
import threadpoolctl

from jaxgamma.errors import InputError
from jaxgamma.runtime.placement import default_platform

# For versions 1 and 2 of cgroups: the limit, the use, and the part of it that is only a cache.
_MEMORY_FILES = (
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
    ("memory.max", "memory.current", "inactive_file"),
)
_QUOTA_FILES = ("cpu.cfs_quota_us", "cpu.cfs_period_us"), ("cpu.max",)
_NO_LIMIT = 2**60  # Version 1 writes a number above this, and version 2 writes "max".


@functools.cache
def _folders(root: Path) -> list[Path]:
    """The folders of this process's cgroups, and of all the cgroups above them."""
    listing, folders = root / "proc/self/cgroup", []
    for line in listing.read_text().splitlines() if listing.exists() else []:
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        folders += [root / "sys/fs/cgroup" / controllers / x for x in (group, *group.parents)]
    return [x for x in folders if any(x.glob("cpu.*")) or any(x.glob("memory.*"))]


def cpu_quotas(root: Path = Path("/")) -> Iterator[float]:
    """Each limit on CPU time, in cores."""
    for folder in _folders(root):
        for files in _QUOTA_FILES:
            with contextlib.suppress(OSError, ValueError):  # No file, or no limit.
                quota, period = map(int, " ".join((folder / x).read_text() for x in files).split())
                if quota > 0:
                    yield quota / period


def memory_left(root: Path = Path("/")) -> Iterator[int]:
    """The bytes that are left under each limit on memory."""
    for folder in _folders(root):
        for limit_file, usage_file, cache in _MEMORY_FILES:
            with contextlib.suppress(OSError, ValueError):  # No file, or no limit.
                if (left := int((folder / limit_file).read_text())) < _NO_LIMIT:
                    with contextlib.suppress(OSError):
                        left -= int((folder / usage_file).read_text())
                        lines = (folder / "memory.stat").read_text().splitlines()
                        left += int(dict(map(str.split, lines)).get(cache, 0))
                    yield max(left, 0)


def usable_cores(root: Path = Path("/")) -> int:
    """Those in the affinity mask, or fewer if a cgroup's quota is less."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([cores or 1, *map(math.ceil, cpu_quotas(root))])


_ALIGNMENT = 64  # JAX takes memory that is aligned to this many bytes without copying it.


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An array that can become a JAX array without a copy."""
    n_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(n_bytes + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + n_bytes].view(dtype).reshape(shape)


def device_memory() -> int:
    """In bytes, of one GPU. Where JAX gives no limit, or 0, it is that of a small one."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit") or 2**33


def free_memory(*, on_each_device: bool = False) -> int:
    """In bytes: that of the machine or container, and of a GPU. A result may pass through both."""
    devices = jax.local_devices(backend=default_platform())
    free = min([psutil.virtual_memory().available, *memory_left()])
    own = (devices[0].memory_stats() or {}).get("bytes_limit")
    if on_each_device:
        return own or free // len(devices)
    return min(free, own or free)


def require_memory(what: str, n_bytes: int, *, on_each_device: bool = False) -> None:
    """Asking the system takes a millisecond, so a MiB is taken to be there."""
    if n_bytes > 2**20 and n_bytes > (free := free_memory(on_each_device=on_each_device)):
        needed = f"{what} would need about {n_bytes / 2**30:,.1f} GiB"
        raise InputError(f"{needed}, and {free / 2**30:.1f} GiB is free.")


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
