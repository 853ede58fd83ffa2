"""The Markov chain that a policy makes: where it goes step by step, in sum, and in the long run."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxgamma.errors import InputError
from jaxgamma.linalg.derivative import linear_solve, with_derivatives_of
from jaxgamma.linalg.lanes import add_up
from jaxgamma.linalg.long_run import FEW_STATES, count_visits, differentiable_long_run
from jaxgamma.model.arrays import require_count
from jaxgamma.model.dynamics import (
    chain_rows,
    is_continuous,
    is_valid,
    with_rows,
    without_functions,
)
from jaxgamma.model.episodes import (
    count_with_copies,
    extended,
    extended_policy,
    merged,
    with_copies,
)
from jaxgamma.model.labels import labels
from jaxgamma.model.mdp import MDP, Timing, unchecked
from jaxgamma.model.policy import (
    Policy,
    check_policy,
    follow,
    follow_for_ever,
    is_deterministic,
    may_wait_for_ever,
    moves,
    probabilities,
    without_discount,
)
from jaxgamma.model.transitions import form_of
from jaxgamma.runtime import control
from jaxgamma.runtime.backend import host, known_value, on_host, stop_gradient, xp
from jaxgamma.runtime.dispatch import is_cheap_to_read, is_concrete, run, to_host, with_options
from jaxgamma.runtime.nan_results import nan_where
from jaxgamma.runtime.routes import Call, Needs, Place, choose_route
from jaxgamma.runtime.tiles import Kernel, tiled
from jaxgamma.solvers.arguments import check_duration, check_start, masked_duration, masked_start
from jaxgamma.solvers.continuous_time import distribution_at_times
from jaxgamma.solvers.discounted.evaluation import chain_utility
from jaxgamma.solvers.timeline import (
    Model,
    Recursion,
    check_step_policy,
    first_model,
    require_room,
    unfold,
)

_TINY = 8  # States.
_STRIDE = 4


def distribution(
    mdp: Model, policy: Any, start: Any, steps: int | None = None, *, times: Any = None
) -> Float[Array, "... T S"]:
    """The probability of each state at each step, as an array `[...,steps+1,S]`.

    Row 0 is `start`. The probabilities are not discounted. The process stays in a terminal state,
    and in the state that it entered when the episode ended. If the process can reach a state in
    which the policy takes an unavailable action, every later row is NaN.

    Args:
        mdp: The model, or a function from the step t = 0, 1, … to the model of that step. The
            function is called with Python integers, unless it is wrapped in `jax.jit`.
        policy: As for `evaluate`, or a function of the step. Pass None if there is one action.
        start: The name or the number of a state, or probabilities as `[...,S]` or as a dict.
        steps: The number of steps to take. In continuous time, a step is a jump.
        times: Real times `[T]`, in any order, in place of `steps`. The model must come from
            `from_rates`, and the result is `[...,T,S]`. A stochastic policy draws a new action
            after each jump.

    >>> print(jg.distribution(jg.examples.slippery_cliff(), "stay", "high", 2))
    [[0.   0.   1.  ]
     [0.   0.5  0.5 ]
     [0.   0.75 0.25]]
    """
    if (steps is None) == (times is None):
        raise InputError(
            "distribution needs either steps or, in continuous time, times. The arguments are "
            "(mdp, policy, start, steps). For a chain, pass None as the policy."
        )
    if times is not None:
        return distribution_at_times(mdp, policy, start, times)
    steps, first = require_count("steps", steps, 0), first_model(mdp)
    require_room(first, steps, first.n_states)
    start, shared_start = check_start(first, start)
    is_constant = not callable(mdp) and not callable(policy)
    call = Call(math.prod(first.batch_shape), first.reward.size, not is_concrete((first, start)))
    is_tiny = first.n_states <= _TINY and first.ends is None
    if not is_constant or not is_tiny or choose_route(call).place is Place.NUMPY:
        return unfold(_TRACE, mdp, first, policy, steps, (start, shared_start))
    policy, shared = check_step_policy(first, policy)
    one, is_shared = with_options(_tiny_trace, steps=steps), (False, shared, shared_start)
    return run(one, first.batch_shape, first, policy, start, shared=is_shared, needs=Needs.JAX)


def _tiny_trace(mdp: MDP, policy: Policy, start: Array, steps: int) -> Array:
    """For many tiny chains. The ordinary scan, which copies its result, is 9 times as slow."""
    (matrix, reward, impossible), (begin, sound) = moves(mdp, policy), masked_start(start)
    entries, size = matrix.in_full(), mdp.n_states

    def approach(_: Array, distance: Array) -> Array:
        nearest = xp.where(entries > 0, distance[None], steps).min(1)
        return xp.minimum(distance, nearest + 1)

    # The fewest steps to a state where the policy cannot be followed. The row after that is lost.
    distance = control.times(size - 1, approach, xp.where(impossible, 0, xp.int32(steps)))
    last = xp.where(sound, xp.where(begin > 0, distance, steps).min(), -1)
    trace = _in_strides(entries, begin + 0 * reward, steps + 1)
    return nan_where(xp.arange(steps + 1)[:, None] > last, trace, (mdp, policy, start))


def _in_strides(
    moves: Float[Array, "S S"], start: Float[Array, " S"], length: int
) -> Float[Array, "length S"]:
    """The loop finds every fourth row. One product fills in the rest, straight into the result."""

    def product(x: Array, matrix: Array) -> Array:
        return add_up(x[..., k, None] * matrix[k] for k in range(size))

    size = len(moves)
    identity = jnp.eye(size, dtype=moves.dtype) + 0 * moves
    stride, powers = lax.scan(lambda x, _: (product(x, moves), x), identity, length=_STRIDE)
    coarse = lax.scan(lambda x, _: (product(x, stride), x), start, length=-(-length // _STRIDE))[1]
    return product(coarse, powers.swapaxes(0, 1).reshape(size, -1)).reshape(-1, size)[:length]


class _Cohort(NamedTuple):
    going_on: Float[Array, " S"]
    ended: Float[Array, " S"]
    lost: Bool[Array, ""]


def _at_the_start(mdp: MDP, given: tuple[Array], steps: int) -> _Cohort:
    (start,) = given
    start, sound = masked_start(start + xp.zeros_like(mdp.terminal, mdp.reward.dtype))
    return _Cohort(start, xp.zeros_like(start), ~sound)


def _moving(mdp: MDP, policy: Policy, _: Any) -> Callable[[_Cohort], tuple[_Cohort, Any]]:
    plain = without_discount(mdp)
    impossible = follow(plain, policy).impossible

    def moving(share: Array) -> Callable[[Array], Array]:
        """From a distribution, where that share of each step leads."""
        matrix = follow(unchecked(plain, discount=share, _timing=None), policy).matrix
        onward = (matrix.for_solving() if on_host() else matrix).transpose()
        return lambda x: onward.apply(x).astype(x.dtype)

    go_on = moving(plain.discount if mdp.ends is None else 1 - mdp.ends)
    end = None if mdp.ends is None else moving(mdp.ends)

    def step(now: _Cohort) -> tuple[_Cohort, Any]:
        lost = now.lost | (impossible & (now.going_on > 0)).any()
        ended = now.ended + end(now.going_on) if end else now.ended
        return _Cohort(go_on(now.going_on), ended, lost), _row(now)

    return step


def _row(cohort: _Cohort) -> tuple[Array, Array]:
    return cohort.going_on + cohort.ended, cohort.lost


def _trace(last: _Cohort, earlier: Any, _: Any, inputs: Any) -> Array:
    shares, lost = (xp.concatenate([x, y[None]]) for x, y in zip(earlier, _row(last), strict=True))
    return nan_where(lost[:, None], shares, inputs)


_TRACE = Recursion(_at_the_start, _moving, _trace)


def occupancy(mdp: MDP, policy: Any, start: Any) -> Float[Array, "... S A"]:
    """The discounted number of times that each action is taken in each state, from `start`.

    `(occupancy * mdp.reward).sum()` is the utility of the start, and the same sum with a cost for
    each step gives the total of that cost. A terminal state is visited once. The whole result is
    NaN if the start has no utility.

    In continuous time, the result counts jumps, as `mdp.reward` is the reward of a jump. For the
    total of a cost that is a rate, pass that cost to `successor` as a feature.

    Args:
        mdp: The model.
        policy: As for `evaluate`.
        start: As for `distribution`.

    >>> print(jg.occupancy(jg.examples.cliff(), "down", "high").round(2))
    [[8.1 0. ]
     [0.  0.9]
     [0.  1. ]]
    """
    (policy, shared), (start, shared_start) = check_policy(mdp, policy), check_start(mdp, start)
    is_shared = False, shared, shared_start
    return run(occupancy_of, mdp.batch_shape, mdp, policy, start, shared=is_shared)


def occupancy_of(mdp: MDP, policy: Policy, start: Array) -> Array:
    """Of one instance."""
    chain, (begin, sound) = follow_for_ever(mdp, policy), masked_start(start)
    ones = xp.ones_like(chain.reward)
    undefined = chain_utility(stop_gradient(chain._replace(reward=ones)))[1]
    visits = linear_solve(chain.matrix.without(undefined), begin, transposed=True)
    failed = ~sound | (undefined & (begin > 0)).any() | ~xp.isfinite(visits).all()
    taken = xp.where(failed, 0, visits)[:, None] * probabilities(mdp, policy)
    return nan_where(failed, taken, (mdp, policy, start))


def stationary(
    mdp: MDP, policy: Any = None, start: Any = None, *, duration: Any = None
) -> Float[Array, "... S"]:
    """The long-run share of time that the process spends in each state, without discounting.

    The result is also right for periodic chains, and a very small share keeps its digits. After the
    end of an episode, the process stays in the state that it entered.

    The result is NaN if the chain has several closed classes and you give no `start`. It is also
    NaN if the process can reach a state in which the policy takes an unavailable action.

    Args:
        mdp: The model.
        policy: As for `evaluate`.
        start: As for `distribution`.
        duration: As for `solve_average`. For a model from `from_rates`, 1 gives shares of jumps.

    >>> print(jg.stationary(jg.markov_chain([[0.9, 0.1], [0.3, 0.7]])).round(2))
    [0.75 0.25]
    """
    policy, shared = check_policy(mdp, policy)
    start, shared_start = (None, True) if start is None else check_start(mdp, start)
    duration, shared_duration = check_duration(mdp, duration)
    return run(
        _stationary,
        mdp.batch_shape,
        *(mdp, policy, start, duration),
        shared=(False, shared, shared_start, shared_duration),
        needs=Needs.NOTHING if count_with_copies(mdp) <= FEW_STATES else Needs.NUMPY,
    )


def _stationary(mdp: MDP, policy: Policy, start: Array | None, duration: Array) -> Array:
    inputs, (duration, timed) = (mdp, policy, start, duration), masked_duration(mdp, duration)
    everywhere = xp.ones_like(mdp.terminal, mdp.reward.dtype) / mdp.n_states
    begin, sound = (everywhere, True) if start is None else masked_start(start)
    given, mdp, policy = mdp, without_discount(with_copies(mdp)), extended_policy(mdp, policy)
    begin, everywhere = extended(given, begin, 0), extended(given, everywhere, 0)
    stay = (probabilities(mdp, policy) * extended(given, duration, 1)).sum(1)
    stay = xp.where(stay > 0, stay, 1)
    model, *constants = stop_gradient((mdp, policy, xp.where(sound, begin, everywhere), stay))
    if mdp.n_states <= FEW_STATES:
        shares, roots, failed = _in_full(model, *constants)
    else:
        shares, roots, failed = tiled(_SPARSE, begin, without_functions(model), *constants)
    # A copy that nothing enters is no closed class, and a state with its own copy counts as one.
    is_entered = extended(given, xp.ones_like(given.terminal), False) | (shares > 0)
    is_ambiguous = ((roots & is_entered).sum() > 1) & ((merged(given, shares) != 0).sum() > 1)
    failed |= ~timed | (is_ambiguous if start is None else ~sound)
    # With every state a root, the solves of a failed instance's derivative have nothing to spoil.
    params = mdp, policy, begin, stay, roots | failed
    shares = with_derivatives_of(_by_solving, params, xp.where(failed, 0, shares))
    return nan_where(failed, merged(given, shares), inputs)


def _by_solving(params: tuple[MDP, Policy, Array, Array, Array]) -> Array:
    mdp, policy, start, stay, roots = params
    return differentiable_long_run(moves(mdp, policy).matrix, roots, start, stay)


Found = tuple[Float[Array, " S"], Bool[Array, " S"], Bool[Array, ""]]


def _in_full(mdp: MDP, policy: Policy, start: Array, stay: Array) -> Found:
    matrix, _, impossible = moves(mdp, policy)
    # A state where the policy cannot be followed is a closed class, whose share gives it away.
    visits = count_visits(matrix.in_full() + xp.diag(impossible))
    shares = visits.long_run(start, stay)
    return shares, visits.roots, ~visits.sound | (impossible & (shares > 0)).any()


def _sparse(mdp: MDP, policy: Policy, start: Any, stay: Any) -> Any:
    from jaxgamma.linalg.balance import long_run  # Other solvers do not wait for SciPy.

    weights = np.asarray(probabilities(mdp, policy))
    shares, roots = long_run(chain_rows(mdp, weights), start.astype(float), stay)
    return shares, roots, np.isnan(shares).any() | shares[~weights.any(1)].any()


_SPARSE = Kernel(_sparse, ("float S", "bool S", "bool"), in_numpy=True)


def induced_chain(mdp: MDP, policy: Any) -> MDP:
    """The Markov chain that a policy makes, as a model with one action and the same utilities.

    With a stochastic policy, the chain's discount depends on the next state, because the action
    decides both. An `Operator` cannot hold such a discount, so the chain then has dense rows.

    In continuous time, a step of the chain is a jump. If the policy mixes actions whose total rates
    differ, the time to that jump is not exponential. The chain then has the right utilities and
    long-run shares, but no distribution at real times. For that, give `distribution` the policy.

    Raises:
        ValueError: If the policy cannot be followed in some state. In a batch or under `jit`, that
            instance is `INVALID` to the solvers instead.

    >>> print(jg.evaluate(jg.induced_chain(jg.examples.cliff(), "down")).round(2))
    [100.  80.  70.]
    """
    policy, shared = check_policy(mdp, policy)
    if not mdp.batch_shape and is_cheap_to_read((mdp, policy)):
        with host():
            arrays = to_host((mdp, policy))
            stuck = is_valid(arrays[0]) & (probabilities(*arrays).sum(1) == 0)
        for s in np.flatnonzero(stuck)[:1]:
            raise InputError(
                f"policy[state={labels(mdp.states, mdp.n_states)[s]}] is neither an available "
                "action nor probabilities over them."
            )
    needs_rows = not is_deterministic(policy) and _discounts_may_differ(mdp)
    one = with_options(_induced_chain, needs_rows=needs_rows)
    return run(one, mdp.batch_shape, mdp, policy, shared=(False, shared))


def _discounts_may_differ(mdp: MDP) -> bool:
    """Whether the actions of some state of an `Operator` may differ in Γ, or in ending."""
    if form_of(mdp.transition).rows is not None or mdp.discount.ndim > mdp.reward.ndim:
        return False
    known = [known_value(x) for x in jax.tree.leaves((mdp.discount, mdp.ends))]
    return any(x is None or np.ptp(np.asarray(x), -1).any() for x in known)


def _induced_chain(mdp: MDP, policy: Policy, needs_rows: bool) -> MDP:
    mdp = with_rows(mdp) if needs_rows else mdp
    weights, form = probabilities(mdp, policy), form_of(mdp.transition)

    def with_rows_of_the_chain(by_step: Array) -> tuple[Any, Array]:
        if is_deterministic(policy):
            return form.taken(policy, by_step)
        return form.mixed(weights, by_step)

    transition, discount = with_rows_of_the_chain(mdp.discount)
    reward = (weights * xp.where(is_valid(mdp), mdp.reward, 0)).sum(1, keepdims=True)
    reward = nan_where((weights.sum(1) == 0).any(), reward, (mdp, policy))
    arrays: tuple[Any, ...] = (
        transition,
        reward,
        discount,
        xp.ones_like(reward, bool),
        mdp.terminal,
        None if mdp.ends is None else xp.minimum(with_rows_of_the_chain(mdp.ends)[1], 1),
        {},
        mdp._timing and _timing_of_the_chain(mdp, mdp._timing, weights),
    )
    return MDP.tree_unflatten((mdp.states, None), arrays)


def _timing_of_the_chain(mdp: MDP, timing: Timing, weights: Array) -> Timing:
    """A step that may last for ever has no mean duration, which a duration of 0 records."""
    mixed = timing.mixed(weights)
    endless = is_continuous(mdp) and may_wait_for_ever(mdp, weights)[:, None]
    return mixed._replace(duration=xp.where(endless, 0, mixed.duration))
