"""The long-run share of time in each state."""

import warnings
from typing import Any

import numpy as np
from jaxtyping import Array, Bool, Float

from jaxgamma.linalg.derivative import with_derivatives_of
from jaxgamma.linalg.long_run import FEW_STATES, count_visits, differentiable_long_run
from jaxgamma.model.batches import run
from jaxgamma.model.dynamics import chain_rows, without_functions
from jaxgamma.model.episodes import (
    count_with_copies,
    extended,
    extended_policy,
    merged,
    with_copies,
)
from jaxgamma.model.mdp import MDP
from jaxgamma.model.policy import Policy, check_policy, moves, probabilities, without_discount
from jaxgamma.runtime.backend import stop_gradient, xp
from jaxgamma.runtime.kernels import Kernel
from jaxgamma.runtime.nan_results import nan_where
from jaxgamma.runtime.placement import is_concrete, to_host
from jaxgamma.runtime.plan import Place
from jaxgamma.runtime.primitive import tiled
from jaxgamma.solvers.arguments import check_duration, check_start, masked_duration, masked_start
from jaxgamma.solvers.communication import classes_of


def stationary(
    mdp: MDP, policy: Any = None, start: Any = None, *, duration: Any = None
) -> Float[Array, "... S"]:
    """The long-run share of time that the process spends in each state, without discounting.

    The result is also right for periodic chains, and a very small share keeps its digits. After the
    end of an episode, the process stays in the state that it entered.

    The result is NaN if the chain has several closed classes and you give no `start`. For one
    model outside `jit`, a warning then points to `classes`, which shows them. The result is also
    NaN if the process can reach a state in which the policy takes an unavailable action.

    Args:
        mdp: The model.
        policy: As for `evaluate`.
        start: As for `distribution`.
        duration: As for `solve_average`. For a model from `from_rates`, 1 gives shares of jumps.

    >>> print(jg.stationary(jg.markov_chain([[0.9, 0.1], [0.3, 0.7]])).round(2))
    [0.75 0.25]
    """
    policy, start = check_policy(mdp, policy), None if start is None else check_start(mdp, start)
    needs = None if count_with_copies(mdp) <= FEW_STATES else Place.NUMPY
    found = run(_stationary, mdp, policy, start, check_duration(mdp, duration), needs=needs)
    if start is None and found.ndim == 1 and is_concrete(found) and np.isnan(np.asarray(found)[0]):
        _warn_of_several_classes(mdp, policy.value)
    return found


def _warn_of_several_classes(mdp: MDP, policy: Any) -> None:
    label, closed, _ = to_host(run(classes_of, mdp, policy, needs=Place.NUMPY))
    if (count := len(np.unique(label[closed]))) > 1:
        warnings.warn(
            f"This chain has {count} closed classes, so its long run depends on where it starts. "
            "Give stationary a start. classes(mdp, policy) shows them.",
            stacklevel=3,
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
