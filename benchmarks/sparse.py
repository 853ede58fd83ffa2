"""Random sparse models, to 1e-6, beside MDPSolver and QuantEcon. Each runs in a process of its own.

python -m benchmarks.sparse [STATES ...]
"""

import importlib.util
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np
import scipy.sparse

import jaxgamma as jg

ACTIONS, SUCCESSORS, GAMMAS, TOLERANCE = 5, 20, (0.9, 0.99), 1e-6

Arrays = tuple[np.ndarray, np.ndarray, np.ndarray]
Calls = Iterator[Callable[[], np.ndarray]]


def draw(n_states: int) -> Arrays:
    rng, shape = np.random.default_rng(0), (n_states, ACTIONS, SUCCESSORS)
    probability = rng.exponential(size=shape)
    probability /= probability.sum(-1, keepdims=True)
    return (
        rng.integers(n_states, size=shape, dtype=np.int32),
        probability,
        rng.normal(size=shape[:2]),
    )


# Each yields the call to time, for every γ in turn. Building the model is never timed.
def with_jaxgamma(
    index: np.ndarray, probability: np.ndarray, reward: np.ndarray, gammas: tuple[float, ...]
) -> Calls:
    jax.config.update("jax_enable_x64", True)
    for gamma in gammas:
        mdp = jax.block_until_ready(jg.MDP(jg.Successors(index, probability), reward, gamma))
        yield lambda mdp=mdp: np.asarray(jg.solve(mdp, tolerance=TOLERANCE).utility)


def with_quantecon(
    index: np.ndarray, probability: np.ndarray, reward: np.ndarray, gammas: tuple[float, ...]
) -> Calls:
    from quantecon.markov import DiscreteDP

    starts = np.arange(0, index.size + 1, SUCCESSORS, dtype=np.int32)
    rows = scipy.sparse.csr_matrix(
        (probability.ravel(), index.ravel(), starts), (reward.size, len(reward))
    )
    for gamma in gammas:
        ddp = DiscreteDP(reward.ravel(), rows, gamma, *np.divmod(np.arange(reward.size), ACTIONS))
        yield lambda ddp=ddp: ddp.solve("mpi", epsilon=2 * TOLERANCE).v


def with_mdpsolver(
    index: np.ndarray, probability: np.ndarray, reward: np.ndarray, gammas: tuple[float, ...]
) -> Calls:
    import mdpsolver

    lists = {
        "rewards": reward.tolist(),
        "tranMatProbs": probability.tolist(),
        "tranMatColumns": index.tolist(),
    }
    for gamma in gammas:
        model = mdpsolver.model()
        model.mdp(discount=gamma, **lists)

        def call(model: mdpsolver.model = model) -> np.ndarray:
            model.solve(algorithm="mpi", tolerance=TOLERANCE)
            return np.array(model.getValueVector())

        yield call


CONTENDERS = {"jaxgamma": with_jaxgamma, "quantecon": with_quantecon, "mdpsolver": with_mdpsolver}


def measure(name: str, n_states: int) -> tuple[list[tuple[np.ndarray, float]], float]:
    """Each call's answer and seconds, the first of which compiles; and the peak memory in GiB."""
    gammas = GAMMAS[:1] + GAMMAS * (3 if n_states <= 100_000 else 1)
    results = []
    for call in CONTENDERS[name](*draw(n_states), gammas):
        began = time.perf_counter()
        results.append((call(), time.perf_counter() - began))
    return results, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def main(sizes: list[int]) -> None:
    print("   states  solver     s at 0.9  s at 0.99  first call  peak GiB  largest difference")
    for n_states in sizes:
        answers = None
        for name in CONTENDERS:
            if importlib.util.find_spec(name) is None:
                print(f"{name} is not installed; skipped.")
                continue
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                (first, *runs), memory = process.submit(measure, name, n_states).result()
            utilities = np.array([utility for utility, _ in runs])
            answers = utilities if answers is None else answers
            difference = np.abs(utilities - answers).max()
            low, high = (min(seconds for _, seconds in runs[i::2]) for i in range(2))
            print(
                f"{n_states:9}  {name:9}{low:10.2f}{high:11.2f}"
                f"{first[1]:12.1f}{memory:10.1f}{difference:12.1e}",
                flush=True,
            )


if __name__ == "__main__":
    main(list(map(int, sys.argv[1:] or [100_000, 1_000_000])))
