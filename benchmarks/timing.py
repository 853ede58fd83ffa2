"""What every benchmark shares: JAX's settings, and a fair clock."""

import platform
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax


def start(cpu_devices: int = 2) -> None:
    """Float64 and two CPU devices. On a GPU, the CPU devices go unused."""
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_num_cpu_devices", cpu_devices)
    device = jax.devices()[0].device_kind
    print(f"{jax.device_count()} x {device} ({platform.machine()}), JAX {jax.__version__}\n")


class Timing(NamedTuple):
    result: Any
    first: float
    """Seconds for the first call, which compiles."""
    best: float


def race(contenders: Mapping[str, Callable[[], Any]], rounds: int = 9) -> dict[str, Timing]:
    """Each contender's best time. They take turns, so that a busy machine slows them all."""

    def once(call: Callable[[], Any]) -> tuple[Any, float]:
        began = time.perf_counter()
        result = jax.block_until_ready(call())
        return result, time.perf_counter() - began

    first = {name: once(call) for name, call in contenders.items()}
    turns = [{name: once(call)[1] for name, call in contenders.items()} for _ in range(rounds)]
    return {name: Timing(*first[name], min(turn[name] for turn in turns)) for name in contenders}
