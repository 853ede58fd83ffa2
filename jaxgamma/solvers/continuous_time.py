"""A process in continuous time at real times: its distribution, and its reward up to then.

With a stochastic policy, the process runs on pairs of a state and an action. That is because the
time to the next jump depends on the action.
"""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxgamma.errors import InputError
from jaxgamma.linalg.derivative import with_derivatives_of
from jaxgamma.linalg.exponential import by_squaring, sparse_backward, sparse_forward
from jaxgamma.linalg.lanes import choose
from jaxgamma.model.arrays import as_array
from jaxgamma.model.batches import joint_batch_shape, run
from jaxgamma.model.dynamics import discounted, discounted_rows, is_valid, leak
from jaxgamma.model.episodes import extended, extended_policy, merged, with_copies
from jaxgamma.model.mdp import MDP, unchecked
from jaxgamma.model.policy import (
    Policy,
    check_policy,
    follow,
    is_deterministic,
    moves,
    probabilities,
    without_discount,
)
from jaxgamma.runtime.backend import dot, stop_gradient, xp
from jaxgamma.runtime.control import scan
from jaxgamma.runtime.kernels import Kernel
from jaxgamma.runtime.nan_results import nan_where
from jaxgamma.runtime.placement import cast, known_value
from jaxgamma.runtime.plan import Place, Storage, stored_in
from jaxgamma.runtime.primitive import tiled
from jaxgamma.solvers.arguments import (
    check_duration,
    check_final,
    check_start,
    masked_duration,
    masked_start,
    refuse_where,
)
from jaxgamma.solvers.discounted.evaluation import reaching
from jaxgamma.solvers.timeline import require_room

_DENSE_PAIRS = 128  # With more, a stochastic policy is followed only on the pairs that it takes.
_LOST_MASS = 1e-7  # An implicit method that loses this much probability has failed.
_MIXTURE = (
    "mixes actions whose rates differ, so this chain has no distribution at real times. Give "
    "the model and the policy, and not their induced_chain"
)


def _check_times(mdp: Any, times: Any) -> Array:
    if not isinstance(mdp, MDP) or mdp._timing is None:
        raise InputError("times needs a model from from_rates. For any other model, give steps.")
    times = cast(as_array("times", times), mdp.reward.dtype)
    if times.ndim != 1:
        raise InputError(f"times has shape {times.shape}, but it must be a list of numbers.")
    if (known := known_value(times)) is not None:
        for i in np.flatnonzero(~np.isfinite(known) | (np.asarray(known) < 0))[:1]:
            raise InputError(f"times[{i}] is {known[i]:g}, but a time is finite and not negative.")
    refuse_where(mdp, "The step", lambda x: x > 0, mdp._timing.is_mixture, _MIXTURE)
    return times


def distribution_at_times(mdp: Any, policy: Any, start: Any, times: Any) -> Float[Array, "... T S"]:
    times = _check_times(mdp, times)
    policy, start = check_policy(mdp, policy), check_start(mdp, start)
    require_room(mdp, joint_batch_shape(mdp, policy, start), len(times), mdp.n_states)
    needs = Place.NUMPY if _is_large(mdp, policy.value) else None
    return run(_at_times, mdp, policy, start, check_duration(mdp, None), times, needs=needs)


def _at_times(mdp: MDP, policy: Policy, start: Array, duration: Array, times: Array) -> Array:
    inputs, (begin, sound) = (mdp, policy, start, times), masked_start(start)
    (duration, timed), is_time = masked_duration(mdp, duration), (times >= 0) & (times < xp.inf)
    timed &= mdp._timing is not None and (mdp._timing.is_mixture == 0).all()
    given, mdp, policy = mdp, with_copies(mdp), extended_policy(mdp, policy)
    begin, duration = extended(given, begin, 0), extended(given, duration, 1)
    params = without_discount(mdp), policy, begin, duration, xp.where(is_time, times, 0)
    if not len(times):
        return xp.zeros((0, given.n_states), begin.dtype)
    if _is_large(mdp, policy):
        like = jax.ShapeDtypeStruct((*mdp.reward.shape, len(times)), begin.dtype)
        found = with_derivatives_of(_by_squaring, params, tiled(_SPARSE, like, *params))
    else:
        found = _by_squaring(params)
    chain = moves(mdp, policy)
    gets_stuck = (reaching(chain, chain.impossible) & (begin > 0)).any()
    lost = ~sound | ~timed | ~is_time | gets_stuck & (times > 0) | xp.isnan(found).any(1)
    return nan_where(lost[:, None], merged(given, found), inputs)


def _is_large(mdp: MDP, policy: Policy) -> bool:
    has_many_pairs = not is_deterministic(policy) and mdp.n_states * mdp.n_actions > _DENSE_PAIRS
    return stored_in(mdp).storage == Storage.SPARSE or has_many_pairs


def _dense_process(mdp: MDP, policy: Policy, stay: Array) -> tuple[Array, Array, Any]:
    """Its rates, each state's weights on its own pairs, and a function that picks those pairs."""
    weights, jumps = probabilities(mdp, policy), discounted(mdp).in_full() / stay[..., None]
    if is_deterministic(policy):
        return choose(jumps, policy), weights.sum(1, keepdims=True), lambda x: choose(x, policy)
    return (jumps[..., None] * weights[None, None]).reshape(weights.size, -1), weights, xp.ravel


def _by_squaring(params: tuple[MDP, Policy, Array, Array, Array]) -> Float[Array, "T S"]:
    mdp, policy, start, duration, times = params
    rates, weights, _ = _dense_process(mdp, policy, duration)
    start = (start[:, None] * weights).ravel()

    def at(_: None, time: Array) -> tuple[None, Array]:
        return None, dot(start, by_squaring(rates, 0 * start, 0 * start, time)[0])

    return scan(at, None, times)[1].reshape(len(times), mdp.n_states, -1).sum(2)


def _sparse_process(mdp: MDP, policy: Policy, stay: Any) -> tuple[Any, Any, Any]:
    """The rates between the pairs that are taken, each state's weights on them, and the pairs."""
    from scipy import sparse  # Small models do not wait for SciPy.

    weights = np.asarray(probabilities(mdp, policy), float)
    pairs = state, action = np.nonzero(weights)
    shape = len(weights), len(state)
    choosing = sparse.csr_array((weights[pairs], (state, np.arange(len(state)))), shape)
    rates = discounted_rows(mdp)[state * mdp.n_actions + action] @ choosing
    return (sparse.diags_array(1 / stay[pairs].astype(float)) @ rates).tocsr(), choosing, pairs


def _sparse(mdp: MDP, policy: Policy, start: Any, duration: Any, times: Any) -> Any:
    rates, choosing, _ = _sparse_process(mdp, policy, duration)
    if not rates.shape[0]:
        return np.full((len(times), mdp.n_states), np.nan)
    now = start @ choosing
    found = sparse_forward(rates, now, times.astype(float)) @ (choosing > 0).T
    return np.where(np.abs(found.sum(1, keepdims=True) - now.sum()) <= _LOST_MASS, found, np.nan)


def reward_up_to(mdp: Any, policy: Any, times: Any, final: Any) -> Float[Array, "... T S"]:
    times = _check_times(mdp, times)
    policy, final = check_policy(mdp, policy), check_final(mdp, final)
    require_room(mdp, joint_batch_shape(mdp, policy, final), len(times), mdp.n_states)
    check_duration(mdp, None)
    needs = Place.NUMPY if _is_large(mdp, policy.value) else None
    return run(_up_to, mdp, policy, final, times, needs=needs)


def _up_to(mdp: MDP, policy: Policy, final: Array, times: Array) -> Array:
    if not len(times):
        return xp.zeros((0, mdp.n_states), final.dtype)
    assert mdp._timing is not None
    inputs, is_time = (mdp, policy, final, times), (times >= 0) & (times < xp.inf)
    stay, timed = masked_duration(mdp, mdp._timing.discounted_duration)
    timed &= (mdp._timing.is_mixture == 0).all()
    mdp = unchecked(mdp, terminal=xp.zeros_like(mdp.terminal))
    params = mdp, policy, stay, xp.where(xp.isfinite(final), final, 0), xp.where(is_time, times, 0)
    if _is_large(mdp, policy):
        like = jax.ShapeDtypeStruct((*mdp.reward.shape, len(times)), final.dtype)
        found = with_derivatives_of(_total_by_squaring, params, tiled(_SPARSE_TOTAL, like, *params))
    else:
        found = _total_by_squaring(params)
    chain = follow(mdp, policy)
    marked = chain.impossible | ~(final < xp.inf), final == -xp.inf
    lost, doomed = (xp.where(times[:, None] > 0, reaching(chain, x), x) for x in marked)
    lost |= ~timed | ~is_time[:, None] | ~xp.isfinite(found)
    return nan_where(lost, xp.where(doomed, -xp.inf, found), inputs)


def _rates_of_pay_and_loss(mdp: MDP, stay: Array) -> tuple[Array, Array]:
    """The reward rate and the discount rate of each pair, the second with all its digits."""
    rough, exact = 1 - discounted(mdp).apply(xp.ones_like(stay[:, 0])), leak(mdp)
    value = xp.where(exact > -xp.inf, exact, stop_gradient(rough))
    lacking = with_derivatives_of(lambda x: x, rough, value)
    used = mdp.available & is_valid(mdp)
    return xp.where(used, mdp.reward, 0) / stay, xp.where(used, lacking, 0) / stay


def _total_by_squaring(params: tuple[MDP, Policy, Array, Array, Array]) -> Float[Array, "T S"]:
    mdp, policy, stay, final, times = params
    rates, weights, pick = _dense_process(mdp, policy, stay)
    paid, lost = map(pick, _rates_of_pay_and_loss(mdp, stay))

    def at(_: None, time: Array) -> tuple[None, Array]:
        moves, total = by_squaring(rates, lost, paid, time)
        total += dot(moves, xp.repeat(final, weights.shape[1]))
        return None, (weights * total.reshape(weights.shape)).sum(1)

    return scan(at, None, times)[1]


def _sparse_total(mdp: MDP, policy: Policy, stay: Any, final: Any, times: Any) -> Any:
    rates, choosing, pairs = _sparse_process(mdp, policy, stay)
    if not rates.shape[0]:
        return np.full((len(times), mdp.n_states), np.nan)
    paid, lost = (np.asarray(x, float)[pairs] for x in _rates_of_pay_and_loss(mdp, stay))
    by_pair = sparse_backward(rates, lost, paid, final[pairs[0]].astype(float), times.astype(float))
    return by_pair @ choosing.T


_SPARSE = Kernel(_sparse, "float K S", in_numpy=True)
_SPARSE_TOTAL = Kernel(_sparse_total, "float K S", in_numpy=True)
