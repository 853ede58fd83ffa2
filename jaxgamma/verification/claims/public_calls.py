"""Checks the functions that the claims use, called as users call them.

The claims run the kernels that users run, but inside one program, and on small models. So every
run also checks what that program does not: each function in NumPy, and the compiled chunks, on
models that are large enough for sweeps, with and without a shared transition. The answers are
compared with the definitions, in arithmetic that shares nothing with the solvers.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jaxgamma
from jaxgamma.model.mdp import MDP
from jaxgamma.model.sampling import FAMILIES, planted_discount, shape_family
from jaxgamma.model.stacking import expanded
from jaxgamma.runtime.backend import host, xp
from jaxgamma.runtime.plan import FEW, MEDIUM

_EACH_FAMILY = FEW // len(FAMILIES)  # NumPy takes a batch of this size.
_GAMMA = 0.9
_DOUBLINGS = 12  # Every sampled radius is at most 0.99, and 0.99 to the power 2**12 is 1e-18.
_ROUNDS = 30  # Of policy iteration, which needs fewer than ten here.
_TOLERANCE = 1e-11  # As a share of the largest number compared.

_CALLS: dict[str, Callable[[MDP, Any], tuple[Any, ...]]] = {
    "evaluate": lambda mdp, policy: (jaxgamma.evaluate(mdp, policy),),
    "successor": lambda mdp, policy: (jaxgamma.successor(mdp, policy),),
    "certify": lambda mdp, _: jaxgamma.certify(mdp)[:2],
    "solve": lambda mdp, _: jaxgamma.solve(mdp)[:4],
    "optimizing_mdp": lambda mdp, _: _arrays_of(jaxgamma.optimizing_mdp(mdp, _GAMMA)),
    "value_gap": lambda mdp, policy: tuple(jaxgamma.value_gap(mdp, policy, _GAMMA)),
}
_SMALL, _LARGE = 3, MEDIUM + 1


def _arrays_of(mdp: MDP) -> tuple[Any, ...]:
    return mdp.transition, mdp.reward, mdp.discount


def check_public_calls(seed: int, device: Any = None) -> dict[str, bool]:
    """Whether each call was right, under a name such as "solve on a batch"."""
    with jax.enable_x64(True), jax.default_device(device):
        return _checked(seed)


def _checked(seed: int) -> dict[str, bool]:
    passed: dict[str, bool] = {}

    def check(name: str, way: str, models: MDP, policies: Any, truths: Any, at: Any) -> None:
        pairs = zip(_CALLS[name](models, policies[at]), truths[name], strict=True)
        is_right = all(_agrees(np.asarray(x), truth[at]) for x, truth in pairs)
        passed[f"{name} on {way}"] = passed.get(f"{name} on {way}", True) and is_right

    for size in _SMALL, _LARGE:
        models, policies = _sample(np.random.default_rng([seed, size]), size, 3)
        truths = _by_definition(jax.device_get(models), policies)
        for name in _CALLS:
            check(name, "one model", models[0], policies, truths, 0)
            if size == _SMALL:
                check(name, "a batch", models, policies, truths, slice(None))
    twice = np.arange(FEW + 1) % len(models)  # Enough to be compiled.
    check("evaluate", "a batch", models[twice], policies, truths, twice)
    shared = models[:1].replace(reward=np.asarray(models.reward)[twice])
    truths = _by_definition(jax.device_get(expanded(shared)), policies[twice])
    check("solve", "a batch", shared, policies[twice], truths, slice(None))
    return passed


def _agrees(answer: np.ndarray, truth: np.ndarray) -> bool:
    allowed = _TOLERANCE * max(np.abs(truth).max(), 1)
    return answer.shape == truth.shape and bool((np.abs(1.0 * answer - truth) <= allowed).all())


def _sample(rng: np.random.Generator, n_states: int, n_actions: int) -> tuple[MDP, np.ndarray]:
    """Admissible models of every family, and a stochastic policy for each."""
    pairs = _EACH_FAMILY, n_states, n_actions

    def family(number: int) -> tuple[Any, ...]:
        noise = rng.normal(size=(*pairs[:2], n_actions + 1))
        numbers: Any = rng.random((3, *pairs)), noise, rng.random((*pairs, n_states))
        with host():
            transition, reward, contraction, log_weights = shape_family(number, *numbers)
            weights = xp.exp(log_weights)
        return transition, reward, planted_discount(contraction, weights, transition)

    models = MDP(*map(np.concatenate, zip(*map(family, range(len(FAMILIES))), strict=True)))
    return models, rng.dirichlet(np.ones(n_actions), (len(models), n_states))


def _by_definition(models: MDP, policies: np.ndarray) -> dict[str, tuple[Any, ...]]:
    """What each of `_CALLS` should return for the whole batch."""
    transition, reward = np.asarray(models.transition), np.asarray(models.reward)
    weights, ones = np.asarray(models.discount)[..., None] * transition, np.ones_like(reward)
    best, q, policy = _optimum(weights, reward)
    new_reward = q - _GAMMA * _ahead(transition, best)
    utility = _utility(weights, reward, policies)
    value = _utility(_GAMMA * transition, new_reward, policies)
    return {
        "evaluate": (utility,),
        "successor": (_series(weights, policies),),
        "certify": (ones[:, 0, 0], _optimum(weights, ones)[0]),
        "solve": (best, q, policy, 0 * ones[:, 0, 0]),
        "optimizing_mdp": (transition, new_reward, _GAMMA * ones),
        "value_gap": (utility, value, best - value, utility),
    }


def _ahead(weights: np.ndarray, utility: np.ndarray) -> np.ndarray:
    return np.einsum("nsat,nt->nsa", weights, utility)


def _series(weights: np.ndarray, policies: np.ndarray) -> np.ndarray:
    """I + M + M² + …, by repeated squaring."""
    power, series = np.einsum("nsa,nsat->nst", policies, weights), np.eye(weights.shape[1])
    for _ in range(_DOUBLINGS):
        power, series = power @ power, series + power @ series
    return series


def _utility(weights: np.ndarray, reward: np.ndarray, policies: np.ndarray) -> np.ndarray:
    return np.einsum("nst,nt->ns", _series(weights, policies), (policies * reward).sum(2))


def _optimum(weights: np.ndarray, reward: np.ndarray) -> tuple[np.ndarray, ...]:
    """The best utility, its Q, and the first of the best actions."""
    policy = reward.argmax(2)
    for _ in range(_ROUNDS):
        utility = _utility(weights, reward, np.eye(reward.shape[2])[policy])
        q = reward + _ahead(weights, utility)
        last, policy = policy, (q >= q.max(2, keepdims=True) - _TOLERANCE).argmax(2)
        if (policy == last).all():
            break
    return utility, q, policy
