"""JAX's settings for the command, which owns its process."""

import os

import jax
import platformdirs


def start_jax() -> None:
    """Float64, a CPU device a core, and compiled programs kept on disk, unless set otherwise."""
    jax.config.update("jax_enable_x64", True)
    chosen = "JAX_NUM_CPU_DEVICES" in os.environ or "host_platform_device_count" in os.environ.get(
        "XLA_FLAGS", ""
    )
    if not chosen:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        jax.config.update("jax_num_cpu_devices", cores or 1)
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        jax.config.update("jax_compilation_cache_dir", platformdirs.user_cache_dir("jaxgamma"))
