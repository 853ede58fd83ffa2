"""Expected total reward, as model checkers define it."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Int

from jaxgamma.errors import InputError
from jaxgamma.linalg.decimals import Unsolved
from jaxgamma.linalg.derivative import with_derivatives_of
from jaxgamma.model.batches import run
from jaxgamma.model.dynamics import grows, is_contracting, is_valid, with_rows
from jaxgamma.model.labels import labels
from jaxgamma.model.mdp import MDP, require_model
from jaxgamma.model.solutions import with_names_of
from jaxgamma.model.transitions import form_of
from jaxgamma.runtime.backend import host, xp
from jaxgamma.runtime.kernels import Kernel
from jaxgamma.runtime.nan_results import nan_where
from jaxgamma.runtime.placement import is_cheap_to_read, to_host
from jaxgamma.runtime.plan import Place
from jaxgamma.runtime.primitive import tiled
from jaxgamma.solvers.arguments import check_limits
from jaxgamma.solvers.discounted.evaluation import backup, with_derivative
from jaxgamma.solvers.discounted.solve import solve
from jaxgamma.solvers.results import OPTIMUM, Optimum, Solution, Status


def solve_total(mdp: MDP, *, max_steps: Any = None) -> Solution:
    """The best expected total reward from each state, as model checkers define it.

    A discount below 1 is read as the probability of continuing. Unlike in `solve`, a loop that pays
    nothing is worth 0, and each state has its own answer.

    The utility is −inf if every policy may lose for ever. It is +inf if some policy can gain for
    ever without that risk. It is NaN if the best choice might be a loop whose gains and losses
    cancel, or a gamble between the two infinities. The status is then `DIVERGENT`, and the other
    states keep their numbers.

    `error_bound` covers the states with a finite utility. Derivatives are those of the policy. The
    solver runs on the CPU, one instance at a time, even under `jit` and `vmap`.

    Args:
        mdp: The model, with every Γ at most 1.
        max_steps: As for `solve`.

    Raises:
        ValueError: If Γ exceeds 1. In a batch or under `jit`, that instance is `INVALID` instead.

    >>> wait_or_leave = jg.MDP([[[1, 0], [0, 1]], [[0, 1], [0, 1]]], [[0, -5], [0, 0]], 1)
    >>> print(jg.solve_total(wait_or_leave).utility, jg.solve(wait_or_leave).utility)
    [0. 0.] [-5.  0.]
    """
    require_model(mdp)
    if not mdp.batch_shape and is_cheap_to_read(mdp):
        with host():
            _refuse_growth(arrays := to_host(mdp))
            plain = form_of(mdp.transition).rows is None and is_contracting(arrays)
        if plain:  # Every policy ends, so an Operator's rows need not be found.
            return solve(mdp, max_steps=max_steps)
    limit = check_limits(mdp, None, max_steps)[1]
    return with_names_of(mdp, run(_solve_total, mdp, limit, needs=Place.NUMPY))


def _refuse_growth(mdp: MDP) -> None:
    for s, a in np.argwhere(grows(mdp))[:1]:
        state, action = labels(mdp.states, mdp.n_states)[s], labels(mdp.actions, mdp.n_actions)[a]
        raise InputError(
            f"discount[state={state}, action={action}] is above 1, but total reward reads a "
            "discount as the probability of continuing. Use the discounted criterion of solve."
        )


def _solve_total(mdp: MDP, max_steps: Array) -> Solution:
    found, followed = tiled(_TOTAL, mdp.reward, with_rows(mdp), max_steps)
    finite, bounded = xp.isfinite(found.utility), xp.isfinite(found.q)
    utility = with_derivative(mdp, followed, xp.where(finite, found.utility, 0))
    q = with_derivatives_of(_backup, (mdp, utility, bounded), xp.where(bounded, found.q, 0))
    utility, q = xp.where(finite, utility, found.utility), xp.where(bounded, q, found.q)
    utility, q = (nan_where(xp.isnan(x), x, mdp) for x in (utility, q))
    return Solution(utility, q, *found[2:])


def _backup(params: tuple[MDP, Array, Array]) -> Array:
    mdp, utility, bounded = params
    return xp.where(bounded, backup(mdp, utility), 0)


class _Total(NamedTuple):
    optimum: Optimum
    followed: Int[Array, " S"]
    """The policy where it earns a finite sum and is sure to end or to come to rest; else −1."""


def _total(mdp: MDP, max_steps: Any) -> _Total:
    from jaxgamma.solvers.total.optimum import best_total  # Other solvers do not wait for SciPy.
    from jaxgamma.solvers.total.process import process_of

    if not is_valid(mdp) or grows(mdp).any():
        return _failure(mdp, Status.INVALID, 0)
    process, largest = process_of(mdp), np.finfo(mdp.reward.dtype).max
    try:
        (utility, policy, error, steps), stays = best_total(process, int(max_steps))
    except Unsolved:
        return _failure(mdp, Status.NOT_CONVERGED, max_steps)
    except OverflowError:
        return _failure(mdp, Status.INVALID, 0)
    finite = np.isfinite(utility)
    if (abs(utility[finite]) > largest).any():
        return _failure(mdp, Status.INVALID, steps)
    eps = np.finfo(mdp.reward.dtype).eps
    bound = (error + eps * abs(utility))[finite].max(initial=0) * (1 + 2 * eps)
    status = Status.DIVERGENT if np.isnan(utility).any() else Status.OK
    found: Any = utility, process.backup(utility), policy, status, bound, steps
    return _Total(Optimum(*found), np.where(finite & ~stays, policy, -1))


def _failure(mdp: MDP, status: Status, steps: Any) -> _Total:
    q, none = xp.full_like(mdp.reward, xp.nan), xp.full(mdp.n_states, -1)
    return _Total(Optimum(q[:, 0], q, none, xp.int32(status), q[0, 0], steps), none)


_TOTAL = Kernel(_total, _Total(OPTIMUM, "int S"), in_numpy=True)
