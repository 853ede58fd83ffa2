"""`setup`: the process-wide settings that make this library fastest."""

import os
import warnings
from pathlib import Path

import jax
import platformdirs
from jax.experimental.compilation_cache import compilation_cache

from jaxgamma.errors import InputError
from jaxgamma.precision import default_to_float64
from jaxgamma.runtime.machine import keep_blas_to_one_thread, usable_cores
from jaxgamma.runtime.plan import has_cpu_backend

CACHE_BYTES = 2**29
_WORTH_KEEPING = 0.1  # Seconds of compiling.


def setup(*, float64: bool | None = None, devices: int | None = None, cache: bool = True) -> None:
    """Use every core of the CPU, and keep compiled programs on disk.

    Call it before any JAX computation. If you call it later, it warns about what it could not
    change.

    Args:
        float64: Whether JAX uses float64. By default it does, unless `JAX_ENABLE_X64` says not.
        devices: How many CPU devices. By default one for each core that the affinity mask and the
            cgroup's quota allow, unless JAX has been given a number. With several, BLAS is kept to
            one thread, so that it does not compete with them, unless `OMP_NUM_THREADS`,
            `OPENBLAS_NUM_THREADS` or `MKL_NUM_THREADS` is set.
        cache: Whether to keep compiled programs on disk, 512 MiB at most, in `jaxgamma/programs`
            under the user's cache folder. A folder that JAX has been given is used as it is.

    >>> jg.setup()
    >>> print(jg.examples.cliff().reward.dtype)
    float64
    """
    if devices is not None and (type(devices) is not int or devices < 1):
        raise InputError(f"devices must be a whole number, 1 or more, not {devices!r}.")
    count = devices or _devices_chosen() or usable_cores()
    if not _ask_for_devices(count) and has_cpu_backend():
        if (started := len(jax.local_devices(backend="cpu"))) != count:
            warnings.warn(
                f"JAX had started before setup(), so it has {started} CPU device(s), not {count}. "
                "Call setup() first.",
                stacklevel=2,
            )
        count = started
    if float64 is None:
        default_to_float64()
    else:
        jax.config.update("jax_enable_x64", float64)
    if count > 1:
        keep_blas_to_one_thread()
    if cache and not jax.config.values["jax_compilation_cache_dir"]:
        _start_cache(platformdirs.user_cache_path("jaxgamma") / "programs")


def _devices_chosen() -> int:
    """The number that JAX has been given, or 0."""
    flag = os.environ.get("XLA_FLAGS", "").partition("host_platform_device_count=")[2].split()
    return max(jax.config.values["jax_num_cpu_devices"], 0) or int(flag[0] if flag else 0)


def _ask_for_devices(count: int) -> bool:
    """Whether it was early enough."""
    try:
        # Once JAX has started, it refuses only a change. So a different number is tried first.
        for number in (jax.config.values["jax_num_cpu_devices"] + 2, count):
            jax.config.update("jax_num_cpu_devices", number)
    except RuntimeError:
        return False
    return True


def _start_cache(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:  # A home that is read-only only costs time.
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_compilation_cache_max_size", CACHE_BYTES)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", _WORTH_KEEPING)
    compilation_cache.reset_cache()  # Otherwise the first compilation decides for good.
