"""Optimal control, and the utility of a policy, over a fixed number of steps."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float

from jaxgamma.errors import InputError
from jaxgamma.linalg.derivative import with_derivatives_of
from jaxgamma.linalg.lanes import action_max, choose, first_near_best, first_true
from jaxgamma.model.arrays import require_count
from jaxgamma.model.batches import Batched
from jaxgamma.model.dynamics import discounted, is_valid
from jaxgamma.model.mdp import MDP, unchecked
from jaxgamma.model.policy import Policy, follow, is_deterministic, unmasked_matrix
from jaxgamma.model.solutions import with_names_of
from jaxgamma.runtime.backend import stop_gradient, xp
from jaxgamma.runtime.nan_results import nan_where
from jaxgamma.runtime.placement import known_value, viewed
from jaxgamma.solvers.arguments import check_final, check_number
from jaxgamma.solvers.continuous_time import reward_up_to
from jaxgamma.solvers.results import Solution, Status
from jaxgamma.solvers.soft import soften
from jaxgamma.solvers.timeline import Model, Recursion, first_model, unfold

_TIE = 16  # In eps. Of the actions that are this near to the best, the first is taken.


def solve_finite(mdp: Model, steps: int, *, final: Any = None, temperature: Any = None) -> Solution:
    """The best policy for a fixed number of steps, by backward induction.

    The recursion is u_t = max_a (R + Γ·T·u_{t+1}), and it starts from `final`. The model need not
    be admissible, and a terminal state keeps its discount of 1.

    `utility`, `q` and `policy` have a time axis of length `steps` before the axis of states. Index
    0 is the first step. The status is `INVALID` if the utility overflows, or if the model of any
    step holds a bad value.

    Args:
        mdp: The model, or a function from the step t = 0, 1, … to the model of that step. The
            function is called with Python integers, unless it is wrapped in `jax.jit`.
        steps: The number of actions that are taken. In continuous time, it counts jumps.
        final: The utility of ending in each state, as `[...,S]` or as a dict. The default is 0.
            −inf forbids ending in a state. A state that cannot avoid such an end is worth −inf.
        temperature: If given, the maximum is the soft maximum of `solve_soft`. The policy is then
            probabilities `[...,steps,S,A]`.

    >>> print(jg.solve_finite(jg.examples.cliff(), 2).utility[:, 2].round(2))
    [37.5 25. ]
    """
    steps, first = require_count("steps", steps), first_model(mdp)
    if isinstance(temperature, int | float | np.number) and not 0 < temperature < xp.inf:
        raise InputError(f"temperature must be above 0, not {temperature}. For 0, leave it out.")
    tau = None if temperature is None else check_number(first, temperature, "temperature")
    found = unfold(_CONTROL, mdp, first, None, steps, *_check_final(first, final), tau)
    return with_names_of(first, found)


def evaluate_finite(
    mdp: Model, policy: Any, steps: int | None = None, *, final: Any = None, times: Any = None
) -> Float[Array, "... steps S"]:
    """The utility of a policy over a fixed number of steps, from each step on.

    The recursion is u_t = r + M u_{t+1}, and it starts from `final`. Index 0 of the result is the
    first step, at which all the steps are still to come.

    A state's utility is NaN if the process can reach an unavailable action, a bad model or a NaN in
    `final`. Otherwise it is −inf if the process can end in a state whose `final` is −inf.

    Args:
        mdp: As for `solve_finite`.
        policy: As for `evaluate`, or a function from the step to that step's policy. A solution of
            `solve_finite` is followed step by step, from its first step.
        steps: As for `solve_finite`.
        final: As for `solve_finite`.
        times: Real times `[T]`, in place of `steps`, for a model from `from_rates`. The result is
            then `[...,T,S]`, and holds the discounted reward from the start up to each time.

    >>> stay_once = lambda t: "stay" if t < 1 else "down"
    >>> print(jg.evaluate_finite(jg.examples.cliff(), stay_once, 2)[0].round(2))
    [19.   -8.75 24.  ]
    """
    if (steps is None) == (times is None):
        raise InputError("evaluate_finite needs either steps or, in continuous time, times.")
    if times is not None:
        return reward_up_to(mdp, policy, times, final)
    steps, first = require_count("steps", steps), first_model(mdp)
    return unfold(_EVALUATION, mdp, first, policy, steps, *_check_final(first, final))


def _check_final(mdp: MDP, final: Any) -> tuple[Batched, Batched | None]:
    """`final`, and where it forbids ending. That is None if it is known to forbid nothing."""
    final = check_final(mdp, final)
    if (known := known_value(final.value)) is not None and not np.isneginf(known).any():
        return final, None
    return final, Batched.of(viewed(final.value) == -np.inf, 1, "final")


class _Later(NamedTuple):
    """What follows a step."""

    utility: Float[Array, " S"]
    """Zero where it is doomed or undefined, so that shared gradients stay finite."""
    doomed: Bool[Array, " S"] | None
    """Where every plan may end in a state that is worth −inf."""
    undefined: Bool[Array, " S"]
    error: Float[Array, " S"]


Step = Callable[[_Later], tuple[_Later, Any]]


def _at_the_end(mdp: MDP, given: tuple[Any, ...], steps: int) -> _Later:
    final, doomed, *_ = given
    final = final + xp.zeros_like(mdp.terminal, mdp.reward.dtype)
    finite = xp.where(xp.isfinite(final), final, 0)
    doomed = None if doomed is None else final == -xp.inf
    return _Later(finite, doomed, ~(final < xp.inf), xp.zeros_like(final))


def _unending(mdp: MDP) -> MDP:
    return unchecked(mdp, terminal=xp.zeros_like(mdp.terminal))


def _choosing(mdp: MDP, _: None, given: tuple[Any, ...]) -> Step:
    """The next utility needs only the backup, so the compiler drops any result that goes unused."""
    tau, matrix, valid = given[-1], discounted(_unending(mdp)), is_valid(mdp)
    eta = stop_gradient(matrix).rounding()
    if tau is not None:
        valid &= (tau > 0) & (tau < xp.inf)
        tau, eta = xp.where(valid, tau, 1), eta + (mdp.n_actions + 4) * xp.finfo(eta.dtype).eps
    reward = xp.where(mdp.available, xp.where(valid, mdp.reward, 0), -xp.inf)

    def decide(q: Array, doomed: Any) -> tuple[Array, Array]:
        if tau is None:
            policy = xp.where(doomed, first_true(mdp.available), first_near_best(q, _TIE))
            top = action_max(stop_gradient(q))
            return with_derivatives_of(lambda x: choose(*x), (q, policy), top), policy
        hopeless = (doomed | ~valid)[..., None] & mdp.available  # There, all are as good.
        utility, policy, _ = soften(xp.where(hopeless, 0, q), tau, mdp.terminal)
        return xp.where(doomed, -xp.inf, utility), policy

    def step(later: _Later) -> tuple[_Later, Any]:
        allowed, doomed, q = mdp.available, None, reward + matrix.apply(later.utility)
        if later.doomed is not None:
            allowed = allowed & ~matrix.leads_to(later.doomed, q.dtype)
            doomed, q = ~allowed.any(1), xp.where(allowed, q, -xp.inf)
        utility, policy = decide(q, is_doomed := np.False_ if doomed is None else doomed)
        carried = matrix.apply(later.error + eta * xp.abs(later.utility))
        error = action_max(xp.where(allowed, eta * xp.abs(mdp.reward) + carried, 0))
        forgone = xp.where(is_doomed, 0, utility - choose(q, policy)) if tau is None else eta * tau
        error = stop_gradient((error + forgone) * (1 + eta))
        finite = xp.isfinite(utility)
        now = _Later(xp.where(finite, utility, 0), doomed, later.undefined, error)
        return now, (xp.where((finite | is_doomed) & valid, utility, xp.nan), q, policy, error)

    return step


def _solution(first: _Later, results: Any, _: Any, inputs: Any) -> Solution:
    utility, q, policy, errors = results
    failed = first.undefined.any() | xp.isnan(utility).any()
    utility, q = (nan_where(failed, x, inputs) for x in (utility, q))
    soft = not is_deterministic(policy)
    policy = nan_where(failed, policy, inputs) if soft else xp.where(failed, -1, policy)
    status = xp.where(failed, Status.INVALID, Status.OK).astype(xp.int32)
    # The optimum and the policy's own utility are each within the error of the result.
    bound = xp.where(failed, xp.nan, xp.where((errors < xp.inf).all(), 2 * errors.max(), xp.inf))
    return Solution(utility, q, policy, status, bound, xp.int32(len(errors)))


def _following(mdp: MDP, policy: Policy, _: Any) -> Step:
    matrix, (_, reward, impossible) = unmasked_matrix(mdp, policy), follow(mdp, policy)

    def step(later: _Later) -> tuple[_Later, Any]:
        utility, doomed = reward + matrix.apply(later.utility), later.doomed
        doomed = None if doomed is None else matrix.leads_to(doomed, reward.dtype)
        undefined = matrix.leads_to(later.undefined, reward.dtype)
        undefined |= impossible | ~xp.isfinite(utility)
        is_doomed = np.False_ if doomed is None else doomed
        utility = xp.where(is_doomed | undefined, 0, utility)
        now = later._replace(utility=utility, doomed=doomed, undefined=undefined)
        return now, (xp.where(is_doomed, -xp.inf, utility), undefined)

    return step


def _utilities(first: _Later, results: Any, _: Any, inputs: Any) -> Array:
    utility, undefined = results
    return nan_where(undefined, utility, inputs)


_CONTROL = Recursion(
    _at_the_end,
    _choosing,
    _solution,
    lambda mdp: mdp.n_states * mdp.n_actions,
    backward=True,
    has_policy=False,
)
_EVALUATION = Recursion(_at_the_end, _following, _utilities, backward=True)
