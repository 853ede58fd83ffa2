"""The best policy whose discounted costs stay within limits."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxgamma.errors import InputError
from jaxgamma.linalg.decimals import Unsolved
from jaxgamma.linalg.derivative import linear_solve, with_derivatives_of
from jaxgamma.linalg.followed import Followed
from jaxgamma.model import dynamics
from jaxgamma.model.arrays import as_array
from jaxgamma.model.batches import Batched, run
from jaxgamma.model.mdp import MDP, unchecked
from jaxgamma.model.policy import follow_for_ever
from jaxgamma.model.solutions import with_names_of
from jaxgamma.runtime.backend import stop_gradient, xp
from jaxgamma.runtime.kernels import Kernel
from jaxgamma.runtime.nan_results import nan_where
from jaxgamma.runtime.placement import cast
from jaxgamma.runtime.plan import Place
from jaxgamma.runtime.primitive import tiled
from jaxgamma.solvers.arguments import check_by_pair, check_start, masked_start
from jaxgamma.solvers.constrained.mixture import Failure, PolicyColumn, best_mixture
from jaxgamma.solvers.discounted.solve import optimum
from jaxgamma.solvers.results import Status


class Constrained(NamedTuple):
    """The result of `solve_constrained`: the best policy within the limits.

    Unless the status is `OK`, every number is NaN.

    >>> model = jg.MDP(np.ones((1, 2, 1)), reward=[[0, 1]], discount=0.9)
    >>> print(jg.solve_constrained(model, 0, costs=[[[0, 1]]], limits=[-1]).status)
    5
    """

    utility: Float[Array, "..."]
    """The utility of the start."""
    policy: Float[Array, "... S A"]
    """The probabilities of the actions. In a state that is never reached, one action has them all.

    Without discounting, it may be best to stay for ever in a loop that pays nothing, but only with
    some probability. No stationary policy does that. The row of such a state then sums to less
    than 1, and the rest is the probability of staying in the loop.
    """
    costs: Float[Array, "... C"]
    """The discounted sum of each cost from the start or, in continuous time, its integral."""
    prices: Float[Array, "... C"]
    """Shadow prices: the utility that one more unit of each limit would add. None is negative."""
    status: Int[Array, "..."]


def solve_constrained(mdp: MDP, start: Any, costs: Any, limits: Any) -> Constrained:
    """The policy with the best utility from `start`, among those whose costs are within limits.

    Costs are discounted by the same Γ as rewards, and the best policy is stochastic in general. If
    no policy meets the limits, the status is `INFEASIBLE`. A cost in a terminal state is paid at
    every step for ever, so give such a state no cost unless you mean that.

    Where every Γ is at most 1, utility and costs are total reward from `start`, as they are in
    `solve_total`. The status is `DIVERGENT` if the best policy has a total that is not finite.
    A model with some Γ above 1 should be admissible, or the status may be that of `solve`.

    The work is done on the host, one instance at a time, under `jit` and `vmap` too.

    Args:
        mdp: The model.
        start: As for `distribution`.
        costs: C costs, as an array `[...,C,S,A]`. For a lower limit, negate the cost and its limit.
            In continuous time, they are rates, as the reward of `from_rates` is.
        limits: `[...,C]`, the largest total that each cost may have. inf means no limit.

    >>> model = jg.MDP(np.ones((1, 2, 1)), reward=[[0, 2]], discount=0.9)
    >>> best = jg.solve_constrained(model, 0, costs=[[[0, 1]]], limits=[4])
    >>> print(best.utility.round(6), best.policy.round(6), best.prices.round(6))
    8.0 [[0.6 0.4]] [2.]
    """
    start = check_start(mdp, start)
    costs = check_by_pair(mdp, costs, "costs", "C S A")
    limits, count = cast(as_array("limits", limits), mdp.reward.dtype), costs.value.shape[-3]
    if limits.shape[-1:] != (count,):
        raise InputError(
            f"limits has shape {limits.shape}, but it must be [{count}], like the costs."
        )
    if not isinstance(limits, jax.core.Tracer) and np.isnan(limits).any():
        raise InputError(
            f"limits[{np.argwhere(np.isnan(limits))[0, -1]}] is NaN. For no limit, give inf."
        )
    limits = Batched.of(limits, 1, "limits")
    return with_names_of(mdp, run(_solve_constrained, mdp, start, costs, limits, needs=Place.NUMPY))


class _Vertex(NamedTuple):
    """At most K = C + 1 columns, and the weights with which they are mixed."""

    policies: Int[Array, "K S"]
    """−1 where the process comes to rest."""
    roots: Int[Array, " K"]
    """As in `PolicyColumn`."""
    weights: Float[Array, " K"]
    prices: Float[Array, " K"]
    """The first is not used."""
    otherwise: Int[Array, " S"]
    """The action where the mixture takes none."""
    settles: Bool[Array, " S"]
    """Where the mixture rests, although its actions would lead on."""
    status: Int[Array, ""]


def _visits(mdp: MDP, policy: Array, root: Any, start: Array) -> Float[Array, " S"]:
    """The discounted visits to each state: from `start` or, for a loop, during one turn."""
    is_root, ones = xp.arange(mdp.n_states) == root, xp.ones_like(start)
    whole = follow_for_ever(mdp, policy).matrix.formed()
    returning = stop_gradient(whole.apply(ones * is_root))
    matrix = Followed(whole.rows.scale(ones, ones * ~is_root), None, whole.leak + returning)
    return linear_solve(matrix, xp.where(root < 0, start, is_root), transposed=True)


def _solve_constrained(mdp: MDP, start: Array, costs: Array, limits: Array) -> Constrained:
    inputs, (start, sound) = (mdp, start, costs, limits), masked_start(start)
    costs = xp.moveaxis(xp.where(mdp.available[None], costs, 0), 0, 2)
    over_a_step = xp.moveaxis(dynamics.total_over_a_step(mdp, costs), 2, 0)
    paid = xp.concatenate([mdp.reward[None], over_a_step])
    sound &= dynamics.is_valid(mdp) & xp.isfinite(paid).all() & ~xp.isnan(limits).any()
    paid = xp.where(sound, paid, 0)
    like = jax.ShapeDtypeStruct((*mdp.reward.shape, len(paid)), paid.dtype)
    found = tiled(_MIX, like, dynamics.without_functions(mdp), start, paid, limits, sound)
    failed = found.status != Status.OK
    columns = zip(found.policies, found.roots, strict=True)
    visits = xp.where(failed, 0, xp.stack([_visits(mdp, *column, start) for column in columns]))
    taken = visits[..., None] * (found.policies[..., None] == xp.arange(mdp.n_actions))
    totals = (taken[None] * paid[:, None]).sum((2, 3))
    params, values = (totals, limits, found), (found.weights, found.prices)
    weights, prices = with_derivatives_of(_at_the_same_vertex, params, values)
    mixed, totals = (weights[:, None, None] * taken).sum(0), (totals * weights[None]).sum(1)
    resting = (weights[:, None] * visits * (found.policies < 0)).sum(0) * found.settles
    arrivals = (mixed.sum(1) + resting)[:, None]
    unreached = found.otherwise[:, None] == xp.arange(mdp.n_actions)
    policy = xp.where(arrivals > 0, mixed / xp.where(arrivals > 0, arrivals, 1), unreached)
    results = totals[0], policy, totals[1:], prices[1:]
    return Constrained._make([*(nan_where(failed, x, inputs) for x in results), found.status])


def _at_the_same_vertex(params: tuple[Float[Array, "K K"], Array, _Vertex]) -> tuple[Array, Array]:
    """The weights and prices, as they move while the same policies and limits stay in use."""
    totals, limits, found = params
    used, binds = found.weights > 0, (found.prices > 0).at[0].set(True)
    scale = jax.lax.stop_gradient(jnp.abs(totals).max(1).at[0].set(1))
    scale = jnp.where(scale > 0, scale, 1)
    scaled = totals.at[0].set(1.0 * (found.roots < 0)) / scale[:, None]
    system = jnp.where(binds[:, None] & used[None], scaled, 0)
    inverse, wanted = jnp.linalg.pinv(system), jnp.where(binds, jnp.append(1, limits), 0)
    weights = (inverse * (wanted / scale)[None]).sum(1)
    return weights, (inverse * totals[0, :, None]).sum(0) / scale


def _rounding(dtype: Any, horizon: float) -> float:
    """The relative error allowed in a total: what the dtype loses, and at least what HiGHS does."""
    least, most = (float(np.finfo(x).eps) ** 0.6 for x in (np.float64, dtype))
    return np.clip(4 * float(np.finfo(dtype).eps) * horizon, least, most)


def _mix(mdp: MDP, start: Any, paid: Any, limits: Any, sound: Any) -> Any:
    try:
        if not sound:
            raise Failure(Status.INVALID)
        costly, limits = mdp.terminal[:, None] & (paid != 0).any(0), limits.astype(float)
        if dynamics.grows(mdp).any():
            return _mix_discounted(_avoiding(costly, mdp, start, paid, limits), start, paid, limits)
        mdp = unchecked(mdp, terminal=mdp.terminal & ~costly.any(1))
        if dynamics.is_contracting(mdp):
            return _mix_discounted(mdp, start, paid, limits)
        return _mix_totals(dynamics.with_rows(mdp), start, paid, limits)
    except Failure as failure:
        status = failure.status
    except Unsolved:
        status = Status.NOT_CONVERGED
    except OverflowError:
        status = Status.INVALID
    none, zeros = np.full((len(paid), mdp.n_states), -1), np.zeros(len(paid))
    return _Vertex._make([none, none[:, 0], zeros, zeros, none[0], none[0] > 0, status])


def _avoiding(costly: Any, mdp: MDP, start: Any, paid: Any, limits: Any) -> MDP:
    """The model without those actions of terminal states, or any that leave no way round them."""
    from jaxgamma.linalg.graph import lasting  # Other solvers do not wait for SciPy.

    if not costly.any():
        return mdp
    limited = paid[1:][limits < np.inf][:, costly]
    if (limited < 0).any() or not limited.any(0).all():  # Then no limit rules such an action out.
        raise Failure(Status.DIVERGENT)
    allowed = lasting(dynamics.discounted_rows(mdp), np.asarray(mdp.available & ~costly))
    lost: Any = ~allowed.any(1, keepdims=True)
    if start[lost[:, 0]].any():
        raise Failure(Status.INFEASIBLE)
    available = np.where(lost, mdp.available, allowed)
    return unchecked(mdp, available=available, terminal=mdp.terminal | lost[:, 0])


def _mix_discounted(mdp: MDP, start: Any, paid: Any, limits: Any) -> _Vertex:
    last = None

    def best(objective: np.ndarray) -> tuple[Any, int]:
        nonlocal last
        reward = np.tensordot(objective, paid, 1).astype(paid.dtype)
        found = optimum(unchecked(mdp, reward=reward), last)
        if found.status != Status.OK:
            raise Failure(Status(int(found.status)))
        last = found.policy
        return last, -1

    return _best_vertex(mdp, start, paid, limits, best)


def _mix_totals(mdp: MDP, start: Any, paid: Any, limits: Any) -> _Vertex:
    from jaxgamma.solvers.constrained.plans import Plans  # These import SciPy.
    from jaxgamma.solvers.total.process import process_of

    process, limited = process_of(mdp, visit_terminal=True), limits < np.inf

    def search(paid: Any) -> tuple[Plans, Any]:
        plans = Plans(process, paid.astype(float), limited, start > 0)
        return plans, _best_vertex(mdp, start, paid, limits, plans.best)

    try:
        plans, found = search(paid)
    except Failure as failure:
        if failure.status != Status.INFEASIBLE:
            raise
        search(paid * np.r_[False, limited][:, None, None])  # Can an endless loss meet the limits?
        raise Failure(Status.DIVERGENT) from None
    columns = zip(*found[:3], strict=True)
    used = [(p, _visits(mdp, p, root, start) > 0) for p, root, w in columns if w > 0]
    actions = np.arange(mdp.n_actions)
    taken = np.any([(p[:, None] == actions) & seen[:, None] for p, seen in used], 0)
    rests = np.any([(p < 0) & seen for p, seen in used], 0)
    action, settles = plans.as_one_policy(taken, rests, found.otherwise)
    return found._replace(otherwise=action, settles=settles)


def _best_vertex(
    mdp: MDP, start: Any, paid: Any, limits: Any, best: Callable[[Any], tuple[Any, int]]
) -> _Vertex:
    """`best` gives the best policy, and its root, for a weighted sum of reward and costs."""

    def best_column(objective: np.ndarray) -> PolicyColumn:
        policy, root = best(objective)
        visits = np.asarray(_visits(mdp, policy, root, start), float)
        if not np.isfinite(visits).all():
            raise Failure(Status.NOT_CONVERGED)
        each = np.where(policy < 0, 0, paid[:, np.arange(len(policy)), policy])
        error = _rounding(paid.dtype, visits.sum()) * (abs(each) @ visits)
        return PolicyColumn(policy, each @ visits, error, root)

    columns, weights, prices = best_mixture(best_column, limits)
    # A vertex uses at most one column for each row. The other places repeat them, with no weight.
    order = np.argsort(-weights)[: len(paid)]
    kept = [columns[i] for i in np.resize(order, len(paid))]
    policies, roots = np.array([x.policy for x in kept]), np.array([x.root for x in kept])
    weights = np.pad(weights[order], (0, len(paid) - len(order)))
    otherwise = np.where(policies[0] < 0, mdp.available.argmax(1), policies[0])
    fields = policies, roots, weights, np.r_[0, prices], otherwise, otherwise < 0, Status.OK
    return _Vertex._make(fields)


_SHAPES = _Vertex._make(["int K S", "int K", "float K", "float K", "int S", "bool S", "int"])
_MIX = Kernel(_mix, _SHAPES, in_numpy=True)
