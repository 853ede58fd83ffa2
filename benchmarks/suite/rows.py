"""The rows of the suite, and the process that measures them."""

import contextlib
import functools
import itertools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import jax
import psutil

from benchmarks.suite import fitting, research, solvers, theorems
from benchmarks.timing import race, start


class Row(NamedTuple):
    task: str
    states: int
    dtype: str
    family: str
    actions: int = 4


MAIN = "evaluate", "successor", "optimizing_mdp", "solve"
SWEPT_SIZES = 3, 6, 12, 20, 24, 40, 100


def rows(tasks, sizes, dtypes, families, actions):
    """In order of importance. Without `sizes`, each kind of task has its own."""

    def of_task(task, dtype):
        if task in ("verify", "fit"):  # They compile for longest, so they get one size.
            is_wanted = task == "fit" or dtype == "float64"
            return [Row(task, sizes[0] if sizes else 8, dtype, "dense")] * is_wanted
        if task in research.IN_A_LOOP:
            return [Row(task, n, dtype, "dense") for n in sizes or (12, 50)]
        if task in research.SHARED:
            kinds = ["dense", "grid"] if task.startswith("solve/") else ["dense"]
            return [Row(task, n, dtype, kind) for n in sizes or [144] for kind in kinds]
        has_peers = task in solvers.WITH_PEERS and dtype == "float64"
        kinds = [family for family in families if family != "constant" or has_peers]
        every = itertools.product(kinds, actions, sizes or (8, 24, 64))
        return [Row(task, n, dtype, kind, n_actions) for kind, n_actions, n in every]

    return [row for dtype in dtypes for task in tasks for row in of_task(task, dtype)]


def measure(row, full):
    """The baseline is the fastest way of writing plain JAX or, with none, the fastest peer."""
    part = {"verify": theorems, "fit": fitting}.get(row.task, solvers)
    part = research if "/" in row.task else part
    check = functools.partial(part.require_agreement, row)
    times = race(part.contenders(row, full), rounds=9 if full else 5, check=check)
    counts = check({name: timing.result for name, timing in times.items()})
    # `verify` also tries wrong variants, so it reports the time that its own instances took.
    seconds = {name: getattr(x.result, "seconds", x.best) for name, x in times.items()}
    rates = {name: counts[name] / seconds[name] for name in times}
    others = [name for name in rates if not name.startswith("jaxgamma")]
    baseline = max([x for x in others if x.startswith("plain JAX")] or others, key=rates.get)
    contenders = {
        name: {
            "models": counts[name],
            "models_per_second": rates[name],
            "ratio": rates[name] / rates[baseline],
            "first_call_seconds": timing.first,
        }
        for name, timing in times.items()
    }
    jax.clear_caches()
    return row._asdict() | {"baseline": baseline, "contenders": contenders}


class Worker:
    """Runs rows in another process, because only that can be stopped in the middle of a call."""

    def __init__(self):
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._process = psutil.Process(self._pool.submit(os.getpid).result())
        self.machine = self._pool.submit(start, quiet=True).result()

    def measure(self, row, full, seconds):
        """The row's result. If it fails or takes too long, the worker is stopped."""
        try:
            return self._pool.submit(measure, row, full).result(seconds)
        except Exception:
            with contextlib.suppress(psutil.NoSuchProcess):
                self._process.kill()
            raise
