"""Processes that share one run, on `jax.distributed`.

They exchange only counts, a few kilobytes a second, so these go through the coordinator's
key-value store. Unlike a collective, that opens no further port, and lets machines differ in their
number of devices. JAX has no public name for the store.
"""

import itertools
import json
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax._src.distributed import global_state

from jaxgamma.errors import InputError

T = TypeVar("T")

_POLL_MILLISECONDS = 500  # Ctrl-C is heard only between two waits.


class Refusal(InputError):
    """Bad input, raised in every process at once."""


class ProcessGroup:
    """This process alone."""

    rank = 0

    def gather(self, value: Any) -> list[Any]:
        """Every process's JSON value, in order of rank. It waits for all of them."""
        return [value]

    def together(self, step: Callable[[], T]) -> T:
        """`step()`. If it meets bad input in any process, all of them refuse."""
        try:
            result = step()
        except (InputError, OSError) as error:
            if len(self.gather(str(error))) == 1:
                raise
            raise Refusal(str(error)) from error
        for rank, problem in enumerate(self.gather(None)):
            if problem is not None:
                raise Refusal(f"In process {rank}: {problem}")
        return result


class DistributedGroup(ProcessGroup):
    """Every process of `jax.distributed`. Each makes one group, and the same calls on it."""

    def __init__(self) -> None:
        self.rank, self._count = global_state.process_id, global_state.num_processes
        self._store: Any = global_state.client
        self._turns = itertools.count()

    def gather(self, value: Any) -> list[Any]:
        turn = next(self._turns)
        self._store.key_value_set(f"jaxgamma/{turn}/{self.rank}", json.dumps(value))
        values = [self._wait(f"jaxgamma/{turn}/{rank}") for rank in range(self._count)]
        if turn:  # All have spoken in this turn, so all have read the one before.
            self._store.key_value_delete(f"jaxgamma/{turn - 1}/{self.rank}")
        return values

    def _wait(self, key: str) -> Any:
        while True:
            try:
                return json.loads(self._store.blocking_key_value_get(key, _POLL_MILLISECONDS))
            except jax.errors.JaxRuntimeError as error:
                if "DEADLINE_EXCEEDED" not in str(error):
                    raise ConnectionError("Process 0, the coordinator, was lost.") from error


def claim_a_gpu(group: ProcessGroup, machine: str, gpus: int) -> None:
    """Call before JAX starts. Processes that see the same `gpus` take one each, in order of rank.

    A scheduler may show each process a GPU of its own, under the same number.
    """
    machines, with_gpus = zip(*group.gather([machine, gpus > 0]), strict=True)
    if any(with_gpus) and not all(with_gpus):
        raise Refusal(
            f"Process {with_gpus.index(True)} has a GPU and process {with_gpus.index(False)} has "
            "none, and JAX cannot join the two kinds. Start every process with JAX_PLATFORMS=cpu, "
            "or give each kind of machine a run of its own with another --seed."
        )
    is_chosen = jax.config.values["jax_cuda_visible_devices"] != "all"  # By JAX_LOCAL_DEVICE_IDS.
    if gpus > 1 and machines.count(machine) > 1 and not is_chosen:
        number = machines[: group.rank].count(machine) % gpus
        jax.config.update("jax_cuda_visible_devices", str(number))
