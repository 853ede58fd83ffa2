"""The distribution of a continuous-time process at real times: start·exp(Q t), for its generator Q.

A dense generator's exponential is found for a short time, and then squared. Every term is a product
of numbers that are not negative, so rates that differ by many orders of magnitude lose no digits.
A large sparse generator goes to SciPy.
"""

import math
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxgamma.errors import InputError
from jaxgamma.linalg.derivative import with_derivatives_of
from jaxgamma.linalg.lanes import choose
from jaxgamma.model.arrays import as_array
from jaxgamma.model.batches import joint_batch_shape, run
from jaxgamma.model.dynamics import transition_rows, undiscounted
from jaxgamma.model.episodes import extended, extended_policy, merged, with_copies
from jaxgamma.model.mdp import MDP
from jaxgamma.model.policy import (
    Policy,
    check_policy,
    is_deterministic,
    moves,
    probabilities,
    without_discount,
)
from jaxgamma.runtime.backend import dot, stop_gradient, xp
from jaxgamma.runtime.control import scan, when
from jaxgamma.runtime.kernels import Kernel
from jaxgamma.runtime.nan_results import nan_where
from jaxgamma.runtime.placement import cast, known_value
from jaxgamma.runtime.primitive import tiled
from jaxgamma.runtime.storage import Storage, stored_in
from jaxgamma.solvers.arguments import (
    check_duration,
    check_start,
    masked_duration,
    masked_start,
    refuse_where,
)
from jaxgamma.solvers.discounted.evaluation import REACH_IMPOSSIBLE
from jaxgamma.solvers.timeline import require_room

_TERMS = 18  # Of the series for a time in which the fastest state expects half a jump.
_MOST_SQUARINGS = 80
_SQUARED_UP_TO = 600  # States. A stiff sparse generator of this size is solved as a dense one.
_MOST_WORK = 3 * 10**8  # Expected jumps times entries, for a method that follows every jump.
_LOST_MASS = 1e-7  # An implicit method that loses this much probability has failed.
_MIXTURE = (
    "mixes actions whose rates differ, so this chain has no distribution at real times. Give "
    "distribution the model and the policy, and not their induced_chain"
)


def distribution_at_times(mdp: Any, policy: Any, start: Any, times: Any) -> Float[Array, "... T S"]:
    if not isinstance(mdp, MDP) or mdp._timing is None:
        raise InputError("times needs a model from from_rates. For any other model, give steps.")
    times = cast(as_array("times", times), mdp.reward.dtype)
    if times.ndim != 1:
        raise InputError(f"times has shape {times.shape}, but it must be a list of numbers.")
    if (known := known_value(times)) is not None:
        for i in np.flatnonzero(~np.isfinite(known) | (np.asarray(known) < 0))[:1]:
            raise InputError(f"times[{i}] is {known[i]:g}, but a time is finite and not negative.")
    policy, start = check_policy(mdp, policy), check_start(mdp, start)
    require_room(mdp, joint_batch_shape(mdp, policy, start), len(times), mdp.n_states)
    duration = check_duration(mdp, None)
    refuse_where(mdp, "The step", lambda x: x > 0, mdp._timing.is_mixture, _MIXTURE)
    return run(_at_times, mdp, policy, start, duration, times)


def _at_times(mdp: MDP, policy: Policy, start: Array, duration: Array, times: Array) -> Array:
    inputs, (begin, sound) = (mdp, policy, start, times), masked_start(start)
    (duration, timed), is_time = masked_duration(mdp, duration), (times >= 0) & (times < xp.inf)
    timed &= mdp._timing is not None and (mdp._timing.is_mixture == 0).all()
    given, mdp, policy = mdp, with_copies(mdp), extended_policy(mdp, policy)
    begin, duration = extended(given, begin, 0), extended(given, duration, 1)
    params = without_discount(mdp), policy, begin, duration, xp.where(is_time, times, 0)
    if not len(times):
        return xp.zeros((0, given.n_states), begin.dtype)
    if stored_in(mdp).storage == Storage.SPARSE:
        like = jax.ShapeDtypeStruct((*mdp.reward.shape, len(times)), begin.dtype)
        found = with_derivatives_of(_by_squaring, params, tiled(_SPARSE, like, *params))
    else:
        found = _by_squaring(params)
    chain = moves(mdp, policy)
    gets_stuck = (tiled(REACH_IMPOSSIBLE, chain.reward, chain) & (begin > 0)).any()
    lost = ~sound | ~timed | ~is_time | gets_stuck & (times > 0) | xp.isnan(found).any(1)
    return nan_where(lost[:, None], merged(given, found), inputs)


def _by_squaring(params: tuple[MDP, Policy, Array, Array, Array]) -> Float[Array, "T S"]:
    """With a stochastic policy, the process runs on pairs of a state and an action.

    That is because the time to the next jump depends on the action.
    """
    mdp, policy, start, duration, times = params
    if is_deterministic(policy):
        stay = choose(duration, policy)[:, None]
        rates = moves(mdp, policy).matrix.in_full() / xp.where(stay > 0, stay, 1)
    else:
        weights, jumps = (
            probabilities(mdp, policy),
            undiscounted(mdp).in_full() / duration[..., None],
        )
        rates = (jumps[..., None] * weights[None, None]).reshape(weights.size, -1)
        start = (start[:, None] * weights).ravel()
    return _squared(rates, start, times).reshape(len(times), mdp.n_states, -1).sum(2)


def _squared(rates: Float[Array, "N N"], start: Array, times: Array) -> Float[Array, "T N"]:
    identity = xp.eye(len(rates), dtype=rates.dtype)
    rates = xp.where(identity > 0, 0, rates)
    fastest = stop_gradient(rates.sum(1).max())
    fastest = xp.where(fastest > 0, fastest, 1)
    # The process that tries a jump at the fastest rate from every state, and often stays.
    jump = rates / fastest + identity * (1 - rates.sum(1, keepdims=True) / fastest)

    def normalised(x: Array) -> Array:
        return x / x.sum(1, keepdims=True)

    def at(_: None, time: Array) -> tuple[None, Array]:
        squarings = xp.ceil(xp.log2(xp.maximum(2 * fastest * stop_gradient(time), 1)))
        tries = fastest * time * 2**-squarings

        def add_term(x: Array, k: Array) -> tuple[Array, None]:
            return identity + tries / k * dot(jump, x), None

        def square(x: Array, number: Array) -> tuple[Array, None]:
            return when(number < squarings, lambda: normalised(dot(x, x)), x), None

        short = scan(add_term, identity + 0 * jump, np.arange(_TERMS, 0, -1, dtype=rates.dtype))[0]
        whole = scan(square, normalised(short), np.arange(_MOST_SQUARINGS, dtype=rates.dtype))[0]
        return None, xp.where(squarings > _MOST_SQUARINGS, xp.nan, dot(start, whole))

    return scan(at, None, times)[1]


def _sparse(mdp: MDP, policy: Policy, start: Any, duration: Any, times: Any) -> Any:
    """In float64, from each time to the next."""
    from scipy import integrate, sparse  # Small models do not wait for SciPy.
    from scipy.sparse.linalg import expm_multiply

    weights = np.asarray(probabilities(mdp, policy), float)
    state, action = np.nonzero(weights)  # The pairs that can be taken are the process's states.
    choosing = sparse.csr_array(
        (weights[state, action], (state, np.arange(len(state)))), (len(weights), len(state))
    )
    rates = transition_rows(mdp)[state * mdp.n_actions + action] @ choosing
    rates = sparse.diags_array(1 / duration[state, action].astype(float)) @ rates
    rates = rates - sparse.diags_array(rates.diagonal())
    flow, now = (rates - sparse.diags_array(rates.sum(1))).T.tocsc(), start @ choosing
    mass = now.sum()
    work = abs(flow.diagonal()).max(initial=0) * times.max() * (flow.nnz + 10**4)
    found: Any
    each: Any
    if work > _MOST_WORK and len(state) <= _SQUARED_UP_TO:
        found = _squared(rates.toarray(), now, times.astype(float))
    else:
        ordered, places = np.unique(times.astype(float), return_inverse=True)
        if work <= _MOST_WORK:
            each = [now := expm_multiply(gap * flow, now) for gap in np.diff(ordered, prepend=0)]
        else:
            options = {"t_eval": ordered, "jac": flow, "rtol": 1e-9, "atol": 1e-13}
            solved = integrate.solve_ivp(
                lambda _, x: flow @ x, (0, ordered[-1]), now, "Radau", **options
            )
            each = solved.y.T if solved.success else np.full((len(ordered), len(now)), math.nan)
        found = np.maximum(each, 0)[places]
    found = found @ (choosing > 0).T
    return np.where(np.abs(found.sum(1, keepdims=True) - mass) <= _LOST_MASS, found, np.nan)


_SPARSE = Kernel(_sparse, "float K S", in_numpy=True)
