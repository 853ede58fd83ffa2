"""A prospect's utility is linear in the reward. This finds its coefficients, in NumPy."""

import functools
from typing import Any

import numpy as np

from jaxgamma.errors import InputError
from jaxgamma.fitting.evidence import Preferences, Segments
from jaxgamma.linalg.elimination import eliminate
from jaxgamma.linalg.matrix import ordinary_horizon
from jaxgamma.model.dynamics import discounted, is_valid
from jaxgamma.model.mdp import MDP
from jaxgamma.model.policy import follow, is_deterministic, probabilities
from jaxgamma.model.validation import divisor
from jaxgamma.runtime.plan import MEDIUM, PLAIN
from jaxgamma.solvers.occupancy import occupancy_of

_EPS = np.finfo(float).eps


def sides_of(evidence: Any) -> np.ndarray:
    """The policy and the start of each row, `[sides,N,2]`."""
    if isinstance(evidence, Preferences):
        return np.stack([evidence.better, evidence.worse])
    return np.indices(evidence.values.shape).reshape(2, -1).T[None]


def coefficients(mdp: MDP, evidence: Any, used: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each used row, x or x_better − x_worse as `[N,S·A]`; and how far each entry may be off.

    Raises `InputError` if a prospect has no utility.
    """
    if not is_valid(mdp):
        raise InputError
    if isinstance(evidence, Segments):
        return _of_segments(mdp, evidence._only(np.arange(len(evidence.better))[used]))
    sides = sides_of(evidence)[:, used]
    distinct, which = np.unique(sides.reshape(-1, 2), axis=0, return_inverse=True)
    visits = _visits_by_step(mdp, evidence, *distinct.T)
    flat = visits.reshape(*visits.shape[:2], mdp.reward.size)
    better, *worse = flat[which.reshape(sides.shape[:2])]
    other = worse[0] if worse else 0 * better
    # Steps that two prospects share cancel exactly, however small the rest is.
    sizes = ((better + other) * (better != other).any(2, keepdims=True)).sum(1)
    horizon = (better + other).sum((1, 2))[:, None]
    return (better - other).sum(1), _EPS * (better.shape[1] + 4 + horizon) * sizes


def _of_segments(mdp: MDP, segments: Segments) -> tuple[np.ndarray, np.ndarray]:
    visits = np.zeros((2, len(segments.better), *mdp.reward.shape))
    state, action, _, weight = segments._weighted_steps(mdp)
    at: Any = np.nonzero(state >= 0)
    np.add.at(visits, (*at[:2], state[at], action[at]), weight[at])
    if not np.isfinite(visits).all():
        raise InputError
    better, worse = visits.reshape(*visits.shape[:2], mdp.reward.size)
    longest = max(segments.better.shape[1], segments.worse.shape[1])
    return better - worse, _EPS * (longest + 4) * (better + worse)


def _visits_by_step(mdp: MDP, evidence: Any, numbers: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Each prospect's occupancy during each step of its prefix and then for ever, `[N,H+1,S,A]`."""
    if getattr(evidence, "starts", None) is None:
        here = 1.0 * (starts[:, None] == np.arange(mdp.n_states))
    else:
        here = np.maximum(evidence.starts[starts], 0).astype(float)
        here /= here.sum(1, keepdims=True)
    steps = []
    for policies in () if evidence.prefix is None else evidence.prefix.swapaxes(0, 1):
        steps.append(here[..., None] * _weights(mdp, policies)[numbers])
        onward = functools.cache(
            lambda n, x=policies: follow(mdp, x[n]).matrix.for_solving().transpose()
        )
        moved = [onward(n).apply(x) for n, x in zip(numbers, here, strict=True)]
        here = np.array(moved).reshape(here.shape)
    visits = _for_ever(mdp, evidence.policies, numbers, here)
    if not np.isfinite(found := np.stack([*steps, visits], 1)).all():
        raise InputError
    return found


def _weights(mdp: MDP, policies: np.ndarray) -> np.ndarray:
    """`probabilities` of many policies, which the evidence has checked."""
    if is_deterministic(policies):
        return 1.0 * (policies[..., None] == np.arange(mdp.n_actions))
    if mdp._timing is not None:
        return np.array([probabilities(mdp, policy.astype(float)) for policy in policies])
    weights = np.maximum(policies, 0).astype(float)
    return weights / divisor(weights.sum(-1, keepdims=True))


def _for_ever(mdp: MDP, policies: np.ndarray, numbers: np.ndarray, starts: Any) -> np.ndarray:
    """Small models take all their policies in one elimination. The solver takes what is left."""
    found, left = np.zeros((len(starts), *mdp.reward.shape)), starts.any(1)
    if mdp.n_states <= MEDIUM and len(policies) > 1:
        weights = _weights(mdp, policies)
        paths = eliminate(np.einsum("psa,sat->stp", weights, discounted(mdp).in_full()), PLAIN)
        is_short = (paths.sum(1) < ordinary_horizon(np.float64)).all(0)
        is_ordinary = is_short & np.all(weights.any(2), 1)
        done = is_ordinary[numbers]
        visits = starts[done] + np.einsum("ns,stn->nt", starts[done], paths[..., numbers[done]])
        found[done], left = visits[..., None] * weights[numbers[done]], left & ~done
    for i in np.flatnonzero(left):
        mass = starts[i].sum()
        found[i] = mass * occupancy_of(mdp, policies[numbers[i]], starts[i] / mass)
    return found
