"""`verify`, beside the same four checks in batched NumPy, whose models are drawn for it."""

import functools
from typing import NamedTuple

import jax
import numpy as np

import jaxgamma as jg
from benchmarks.suite.batched_numpy import expect, rows

_CHUNK = 512
_EPS, _CAP = np.finfo(float).eps, 1e120


def _optimum(weights, reward, eta):
    """Policy iteration, in which a model stops as soon as its horizon is not positive."""
    policy, utility = reward.argmax(-1), np.empty(reward.shape[:2])
    sound, running = np.ones(len(policy), bool), np.arange(len(policy))
    while len(running):
        k, r, current = weights[running], reward[running], policy[running]
        paid = np.stack([rows(r, current), np.ones(current.shape)], -1)
        u, horizon = np.linalg.solve(_system(rows(k, current)), paid).transpose(2, 0, 1)
        utility[running] = u
        sound[running] = ((horizon > 0) & (horizon < 1e-3 / eta)).all(-1)
        q = r + expect(k, u)
        noise = 4 * eta * (np.abs(u).max(-1) * horizon.max(-1))[:, None]
        switch = (q.max(-1) - rows(q, current) > noise) & sound[running, None]
        policy[running] = np.where(switch, q.argmax(-1), current)
        running = running[switch.any(-1)]
    return utility, sound


def _system(matrix):
    """I − M, moved off exact singularity, at which NumPy would raise for the whole batch."""
    return np.eye(matrix.shape[-1]) * (1 + np.pi * 1e-15 * _singular(matrix)) - matrix


def _singular(matrix):
    return (np.linalg.det(np.eye(matrix.shape[-1]) - matrix) == 0)[:, None, None]


def _apply(matrix, x):
    return (matrix @ x[..., None])[..., 0]


def _check(transition, reward, weights, policy, gamma):
    """For each model, whether it is admissible, and whether any statement fails on it."""
    eta = sum(reward.shape[1:]) * _EPS
    matrix, moves = (np.einsum("nsa,nsat->nst", policy, x) for x in (weights, transition))
    power, series = matrix, np.eye(matrix.shape[-1])
    for _ in range(int(-np.log2(eta))):
        series, power = np.minimum(series + power @ series, _CAP), np.minimum(power @ power, _CAP)
    inverse, horizon = np.linalg.inv(_system(matrix)), series.sum(-1)
    spread = _apply(series, horizon)
    posed = (power.max((1, 2)) < eta) & (eta * spread < 1e-3 * horizon).all(-1)
    room = 1e3 * eta * spread.max(-1)  # Row exchanges make the errors normwise.
    failed = posed & (np.abs(inverse - series).sum(-1).max(-1) > room)
    explodes = np.diagonal(power, axis1=1, axis2=2).max(-1) >= _CAP
    failed |= explodes & ((inverse.sum(-1) > 0) & (inverse.sum(-1) < 1e-3 / eta)).all(-1)

    longest, admissible = _optimum(weights, np.where(reward > -np.inf, 1, reward), eta)
    a = admissible
    transition, reward, weights, policy = transition[a], reward[a], weights[a], policy[a]
    gamma, inverse, matrix, moves = gamma[a, None, None], inverse[a], matrix[a], moves[a]
    best = _optimum(weights, reward, eta)[0]
    ordinary = reward + expect(weights, best) - gamma * expect(transition, best)
    best_value = _optimum(gamma[..., None] * transition, ordinary, eta)[0]
    room = 1e3 * eta * longest[a].max(-1) ** 2 / (1 - gamma[:, 0, 0]) ** 2
    six = np.abs(best_value - best).max(-1) > room
    r, paid = ((policy * np.where(policy > 0, x, 0)).sum(-1) for x in (reward, ordinary))
    value = np.linalg.solve(np.eye(r.shape[1]) - gamma * moves, paid[..., None])[..., 0]
    regret, utility = best_value - value, _apply(series[a], r)
    first = best - _apply(inverse, regret - _apply(gamma * moves, regret))
    second = value - _apply(inverse, _apply(matrix - gamma * moves, regret))
    error = np.maximum(np.abs(first - utility), np.abs(second - utility)).max(-1)
    failed[a] |= six | posed[a] & (error > room * longest[a].max(-1))
    return admissible, failed


class Counted(NamedTuple):
    instances: int
    violations: int
    seconds: float


def _arrays_of(mdp):
    rng = np.random.default_rng(0)
    policy = rng.exponential(size=mdp.reward.shape) * mdp.available
    policy[::2] = policy[::2] == policy[::2].max(-1, keepdims=True)
    goes_on = mdp.available & ~mdp.terminal[..., None]
    return (
        mdp.transition,
        np.where(mdp.available, mdp.reward, -np.inf),
        mdp.discount * mdp.transition * goes_on[..., None],
        policy / policy.sum(-1, keepdims=True),
        rng.choice([0, 0.5, 0.9, 0.99], len(mdp)),
    )


def contenders(row, full):
    """Calls by name. jaxgamma goes first, so that its first call includes the compilation."""
    count = int(np.clip(2**26 // row.states**3, 36, 2**19))
    count *= 1 if jax.default_backend() == "cpu" else 32
    reports = []

    def with_jaxgamma():
        report = jg.verify(instances=count, n_states=row.states, n_actions=row.actions)
        reports.append(report)
        violations = sum(report[name].violated for name in jg.paper_claims)
        return Counted(count, violations, count / report.to_dict()["instances_per_second"])

    @functools.cache
    def sample():
        return _arrays_of(jax.device_get(reports[0].instance(np.arange(min(count, 2048)))[0]))

    def with_numpy():
        size = len(sample()[0])
        with np.errstate(all="ignore"):
            chunks = [
                _check(*(x[i : i + _CHUNK] for x in sample())) for i in range(0, size, _CHUNK)
            ]
        return size, sum(failed.sum() for _, failed in chunks)

    return {"jaxgamma": with_jaxgamma, "numpy": with_numpy}


def require_agreement(row, answers):
    for name, answer in answers.items():
        if answer[1]:
            raise AssertionError(f"{name} found {answer[1]} violations.")
    return {name: answer[0] for name, answer in answers.items()}
