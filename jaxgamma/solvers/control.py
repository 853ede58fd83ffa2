"""Optimal control."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxgamma.batching import over_batch, tiled
from jaxgamma.linalg.derivative import known
from jaxgamma.linalg.lanes import choose
from jaxgamma.model.arguments import as_array
from jaxgamma.model.mdp import MDP
from jaxgamma.model.policy import fit_policy, is_deterministic
from jaxgamma.model.sampling import require_count
from jaxgamma.solvers.bounds import error_bound
from jaxgamma.solvers.evaluation import backup, fit_utility, with_derivative
from jaxgamma.solvers.iteration import greedy, guess_utility, iterate, pose, step_limit
from jaxgamma.solvers.results import Solution, Status


def solve(
    mdp: MDP, *, initial: Any = None, tolerance: Any = None, max_steps: Any = None
) -> Solution:
    """The best of the policies whose utility exists: u*(s) = max_a R(s,a) + Γ·T·u*.

    The model need not be admissible, so undiscounted episodic tasks work. Derivatives are those
    of the optimal policy's utility.

    Args:
        mdp: The model.
        initial: Where to start: integer actions `[...,S]`, or a guess of the utility `[...,S]`.
        tolerance: If given, the status is `OK` only where `error_bound` is at most this.
        max_steps: The most policies to evaluate; by default 4·S + 100.

    >>> solution = jg.solve(jg.examples.cliff())
    >>> print(solution.utility.round(2), solution.policy, solution.status == jg.Status.OK)
    [100.  80.  70.] [0 1 1] True
    """
    initial, shared = fit_initial(mdp, initial)
    return _solve(mdp, initial, *fit_limits(mdp, tolerance, max_steps), shared)


def fit_initial(mdp: MDP, initial: Any) -> tuple[Array | None, bool]:
    """Integer actions or a utility, and whether the batch shares them."""
    if initial is None:
        return None, True
    initial = as_array("initial", initial)
    if is_deterministic(initial):
        return fit_policy(mdp, initial, "initial")
    pairs = mdp.reward.shape
    if initial.shape in (pairs, pairs[-2:]) and initial.shape != pairs[:-1]:
        return fit_policy(mdp, initial.argmax(-1), "initial")
    return fit_utility(mdp, initial, "initial")


def fit_limits(mdp: MDP, tolerance: Any, max_steps: Any) -> tuple[Any, Any]:
    """The tolerance, and the step limit with its default."""
    if tolerance is not None and jnp.ndim(tolerance) != 0:
        raise ValueError(f"tolerance must be one number, not of shape {jnp.shape(tolerance)}.")
    if isinstance(tolerance, int | float) and not tolerance >= 0:
        raise ValueError(f"tolerance must be 0 or more, not {tolerance}.")
    if max_steps is None:
        max_steps = step_limit(mdp.n_states)
    elif not isinstance(max_steps, jax.Array):
        max_steps = min(require_count("max_steps", max_steps, 0), 2**31 - 1)
    return tolerance, max_steps


@functools.partial(jax.jit, static_argnums=4)
def _solve(
    mdp: MDP, initial: Array | None, tolerance: Array | None, max_steps: Array, shared: bool
) -> Solution:
    def one(mdp: MDP, initial: Array | None) -> Solution:
        found = optimum(mdp, initial, tolerance, max_steps, bounded=True)
        return found._replace(utility=jnp.where(found.status == Status.OK, found.utility, jnp.nan))

    return over_batch(one, len(mdp.batch_shape), mdp, initial, shared=(False, shared))


def optimum(
    mdp: MDP,
    initial: Array | None = None,
    tolerance: Array | None = None,
    max_steps: Array | None = None,
    *,
    bounded: bool = False,
) -> Solution:
    """Solve one instance. A utility of zero stands in for NaN, so that gradients stay finite."""
    limit = jnp.asarray(step_limit(mdp.n_states) if max_steps is None else max_steps, jnp.int32)
    kernel = functools.partial(_kernel, bounded=bounded)
    found = tiled(kernel, mdp.n_states, mdp, initial, tolerance, limit)
    utility = with_derivative(mdp, found.policy, found.utility)
    return found._replace(utility=utility, q=known(_q, (mdp, utility, found.status), found.q))


def _q(params: tuple[MDP, Array, Array]) -> Array:
    mdp, utility, status = params
    return jnp.where(mdp.available & (status == Status.OK), backup(mdp, utility), 0)


@functools.partial(jax.jit, static_argnames="bounded")
def _kernel(
    mdp: MDP, initial: Array | None, tolerance: Array | None, max_steps: Array, bounded: bool
) -> Solution:
    problem = pose(mdp)
    if initial is None:
        start = greedy(problem, guess_utility(problem))
    elif is_deterministic(initial):
        fallback = greedy(problem, jnp.zeros_like(mdp.reward[:, 0]))
        start = jnp.where(choose(mdp.available, initial), initial.astype(jnp.int32), fallback)
    else:
        start = greedy(problem, initial)
    found = iterate(problem, start, max_steps)
    utility, status = found.series.total, found.status
    q = problem.backup(utility)
    bound = error_bound(problem, found, q) if bounded else jnp.full_like(utility[0], jnp.inf)
    if tolerance is not None:
        status = jnp.where(
            (status == Status.OK) & ~(bound <= tolerance), Status.NOT_CONVERGED, status
        )
    ok = status == Status.OK
    return Solution(
        utility=jnp.where(ok, utility, 0),
        q=jnp.where(ok, q, jnp.nan),
        policy=jnp.where(ok, found.policy, -1),
        status=status.astype(jnp.int32),
        error_bound=jnp.where(ok, bound, jnp.nan),
        iterations=found.steps,
    )
