"""What a user's program costs to compile: its fused kernels, and seconds beside plain JAX.

python -m benchmarks.compiling

XLA spends about as long on each fused kernel, however small. Their number does not depend on the
machine's load, so the tests hold it to a budget. Building the model from its arrays is included.
"""

import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

import jaxgamma as jg
from benchmarks.suite import textbook
from benchmarks.timing import start


class Program(NamedTuple):
    ours: Callable
    plain: Callable | None
    budget: int
    states: int = 12
    actions: int = 4
    batch: tuple[int, ...] = ()

    def compiled(self, f):
        pairs = (*self.batch, self.states, self.actions)
        shapes = (*pairs, self.states), pairs, pairs, pairs
        return jax.jit(f).lower(*(jax.ShapeDtypeStruct(x, np.float64) for x in shapes)).compile()

    def kernels(self, f):
        return self.compiled(f).as_text().count(" fusion(")


def _on_arrays(f):
    return lambda transition, reward, discount, policy: f(
        jg.MDP(transition, reward, discount), policy
    )


def _gradient(f):
    return jax.grad(lambda *arrays: f(*arrays).sum(), (1, 2))


_evaluate, _solve = _on_arrays(jg.evaluate), _on_arrays(lambda m, _: jg.solve(m))
_soft = (
    _gradient(_on_arrays(lambda m, _: jg.solve_soft(m).utility)),
    _gradient(textbook.implicit_soft),
)
_MANY = {"batch": (1000,)}
PROGRAMS = {
    "evaluate": Program(_evaluate, textbook.evaluate, 45),
    "its gradient": Program(_gradient(_evaluate), _gradient(textbook.evaluate), 55),
    "solve": Program(_solve, textbook.solve, 100),
    "the gradient of solve_soft": Program(*_soft, 110),
    "the same at 70 states": Program(*_soft, 140, 70, 3),
    "evaluate, 1,000 models": Program(_evaluate, jax.vmap(textbook.evaluate), 100, **_MANY),
    "solve, 1,000 models": Program(_solve, jax.vmap(textbook.solve), 180, **_MANY),
    "value_gap, 1,000 models": Program(
        _on_arrays(lambda m, p: jg.value_gap(m, p, 0.9)), None, 450, **_MANY
    ),
    "successor": Program(_on_arrays(jg.successor), textbook.successor, 45),
    "optimizing_mdp": Program(
        _on_arrays(lambda m, _: jg.optimizing_mdp(m, 0.9).reward), textbook.optimizing_mdp, 90
    ),
    "certify": Program(_on_arrays(lambda m, _: jg.certify(m)), textbook.certify, 75),
    "spectral_radius": Program(_on_arrays(lambda m, _: jg.spectral_radius(m)), None, 90),
    "occupancy": Program(_on_arrays(lambda m, p: jg.occupancy(m, p, 0)), None, 70),
}


def measure(program, f):
    """Fused kernels, and the fewest seconds of three, from tracing to the compiled program."""
    seconds = []
    for _ in range(3):
        jax.clear_caches()
        began = time.perf_counter()
        kernels = program.kernels(f)
        seconds.append(time.perf_counter() - began)
    return kernels, min(seconds)


if __name__ == "__main__":
    start()
    print("program                      kernels  budget  seconds  plain kernels  times plain JAX")
    for name, program in PROGRAMS.items():
        kernels, seconds = measure(program, program.ours)
        line = f"{name:28} {kernels:7} {program.budget:7} {seconds:8.2f}"
        if program.plain:
            kernels, plain_seconds = measure(program, program.plain)
            line += f" {kernels:14} {seconds / plain_seconds:16.1f}"
        print(line, flush=True)
