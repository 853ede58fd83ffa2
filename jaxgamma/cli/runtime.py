"""JAX's settings for the command, and the processes of a run on several machines."""

import contextlib
import gc
import importlib.metadata
import os
import socket
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path

import jax

from jaxgamma.cli.output import BAD_INPUT, BUG
from jaxgamma.errors import InputError
from jaxgamma.runtime.settings import setup
from jaxgamma.verification.run.processes import DistributedGroup, ProcessGroup, Refusal, claim_a_gpu

_LOST_AFTER_SECONDS = 15
_OBJECTS_BETWEEN_COLLECTIONS = 200_000


def start_jax() -> None:
    """`setup`, and what only a program that owns its process may change."""
    setup(float64=True)
    # Tracing makes millions of objects that live on, and records where each operation came from.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    jax.config.update("jax_traceback_in_locations_limit", 0)


@contextlib.contextmanager
def joined(
    coordinator: str | None, processes: int | None, rank: int | None
) -> Iterator[ProcessGroup]:
    """This process alone, or as one of several. Process 0 listens on that address and no other."""
    if coordinator is None:
        yield ProcessGroup()
        return
    if rank == 0:
        _require_free(coordinator)
    jax.config.update("jax_cpu_collectives_implementation", None)  # Gloo would open more ports.
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    jax.distributed.initialize(
        coordinator,
        processes,
        rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator,
        heartbeat_timeout_seconds=_LOST_AFTER_SECONDS,
    )
    try:
        group, visible = DistributedGroup(), os.environ.get("CUDA_VISIBLE_DEVICES")
        n_gpus = _count_gpus(visible) if _has_gpus() else 0
        claim_a_gpu(group, f"{socket.gethostname()} {visible}", n_gpus)
        yield group
    except Refusal:
        raise
    except BaseException as error:
        # An orderly exit would wait for the others, who are waiting for this process.
        foreseen = isinstance(error, InputError | OSError | KeyboardInterrupt)
        traceback.print_exception(error, limit=0 if foreseen else None, chain=not foreseen)
        sys.stderr.flush()
        os._exit(130 if isinstance(error, KeyboardInterrupt) else BAD_INPUT if foreseen else BUG)


def _has_gpus() -> bool:
    """Whether JAX will start CUDA. Asking JAX itself would start it, on every GPU."""
    platforms = jax.config.values["jax_platforms"] or "cuda"
    plugins = importlib.metadata.entry_points(group="jax_plugins").names
    is_wanted = "cuda" in platforms or "gpu" in platforms
    has_driver = any(Path(name).exists() for name in ("/dev/nvidiactl", "/dev/dxg"))  # Or WSL2's.
    return is_wanted and has_driver and any("cuda" in name for name in plugins)


def _count_gpus(visible: str | None) -> int:
    """Those that CUDA is told to show, or else those that this process may open."""
    if visible is not None:
        return len([name for name in visible.split(",") if name.strip() not in ("", "-1")])
    count = 0
    for device in Path("/dev").glob("nvidia[0-9]*"):
        with contextlib.suppress(OSError):
            os.close(os.open(device, os.O_RDONLY))
            count += 1
    return count or int(Path("/dev/dxg").exists())  # WSL2 has one file for all its GPUs.


def _require_free(address: str) -> None:
    """JAX crashes on an address that it cannot listen on."""
    host, _, port = address.rpartition(":")
    family = socket.AF_INET6 if host.startswith("[") else socket.AF_INET
    try:
        socket.create_server((host.strip("[]"), int(port)), family=family).close()
    except OSError as error:
        raise InputError(f"Process 0 cannot listen on {address}: {error.strerror}.") from error
