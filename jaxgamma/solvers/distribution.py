"""The probability of each state at each step."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxgamma.errors import InputError
from jaxgamma.linalg.lanes import add_up
from jaxgamma.model.arrays import require_count
from jaxgamma.model.batches import joint_batch_shape, run
from jaxgamma.model.mdp import MDP, unchecked
from jaxgamma.model.policy import (
    Policy,
    check_policy,
    follow,
    moves,
    unmasked_matrix,
    without_discount,
)
from jaxgamma.model.solutions import is_plan
from jaxgamma.runtime import control
from jaxgamma.runtime.backend import on_host, xp
from jaxgamma.runtime.compiling import with_options
from jaxgamma.runtime.nan_results import nan_where
from jaxgamma.runtime.placement import is_concrete
from jaxgamma.runtime.plan import FEW, Place
from jaxgamma.solvers.arguments import check_start, masked_start
from jaxgamma.solvers.continuous_time import distribution_at_times
from jaxgamma.solvers.timeline import Model, Recursion, first_model, require_room, unfold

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
        policy: As for `evaluate_finite`. Pass None if there is one action.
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
    start = check_start(first, start)
    policy_varies = callable(policy) or is_plan(policy)
    if not (callable(mdp) or policy_varies) and mdp.n_states <= _TINY and mdp.ends is None:
        batch = joint_batch_shape(mdp, checked := check_policy(mdp, policy), start)
        require_room(mdp, batch, steps, mdp.n_states)
        if math.prod(batch) > FEW or not is_concrete((mdp, checked, start)):
            trace = with_options(_tiny_trace, steps=steps)
            return run(trace, mdp, checked, start, needs=Place.TRACED)
    return unfold(_TRACE, mdp, first, policy, steps, start)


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
        matrix = unmasked_matrix(unchecked(plain, discount=share, _timing=None), policy)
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
