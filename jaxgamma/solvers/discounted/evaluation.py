"""The utility and the successor matrix of a given policy."""

import math
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxgamma.linalg.dense import Dense
from jaxgamma.linalg.derivative import fixed_point
from jaxgamma.linalg.direct import invert
from jaxgamma.linalg.factors import FACTORS
from jaxgamma.linalg.followed import Followed
from jaxgamma.model.batches import joint_batch_shape, run
from jaxgamma.model.dynamics import discounted, is_valid, require_rows, total_over_a_step
from jaxgamma.model.mdp import MDP
from jaxgamma.model.policy import (
    Chain,
    Policy,
    check_policy,
    follow,
    follow_for_ever,
    probabilities,
)
from jaxgamma.runtime.backend import on_host, xp
from jaxgamma.runtime.control import each_column, scan
from jaxgamma.runtime.kernels import Kernel
from jaxgamma.runtime.machine import require_memory
from jaxgamma.runtime.nan_results import nan_where
from jaxgamma.runtime.plan import Storage
from jaxgamma.runtime.primitive import tiled
from jaxgamma.runtime.rules import with_rule
from jaxgamma.solvers.arguments import check_features, check_utility


def evaluate(mdp: MDP, policy: Any = None, *, prefix: Any = None) -> Float[Array, "... S"]:
    """The utility of a policy from each state, as an array `[...,S]`.

    The utility is the sum r + M r + M² r + …, where r is the policy's reward and M is its matrix of
    discounted transitions Γ·T. The result is NaN in exactly those states from which I + M + M² + …
    diverges, or from which the policy reaches an unavailable action.

    If no Γ that the policy uses is above 1, the result keeps its digits however long the horizon
    is, as with rare events or stiff rates. So do those of `successor` and `occupancy`.

    Args:
        mdp: The model.
        policy: Integer actions `[...,S]`, or probabilities `[...,S,A]`. Its batch axes
            broadcast with the model's. You may also give a solution, or names: a list, a dict by
            state, or one action for all states. If no state has a choice, you may leave it out.
        prefix: Policies `[...,H,S]` or `[...,H,S,A]` that are followed first, for one step each.

    >>> cliff, stay, down = jg.examples.cliff(), [0, 0, 0], [0, 1, 1]
    >>> print(jg.evaluate(cliff, down, prefix=[stay]).round(2))
    [100.  70.  60.]
    """
    policy = check_policy(mdp, policy)
    prefix = None if prefix is None else check_policy(mdp, prefix, "prefix", 1)
    return run(_evaluate, mdp, policy, prefix, shares=prefix is None)


def _evaluate(mdp: MDP, policy: Policy, prefix: Policy | None) -> Array:
    def step_back(later: tuple[Array, Array], policy: Policy) -> tuple[tuple[Array, Array], None]:
        (matrix, reward, impossible), (utility, undefined) = follow(mdp, policy), later
        utility = reward + matrix.apply(utility)
        undefined = impossible | matrix.leads_to(undefined, reward.dtype) | ~xp.isfinite(utility)
        return (xp.where(undefined, 0, utility), undefined), None

    utility, undefined = chain_utility(follow_for_ever(mdp, policy))
    if prefix is not None:
        (utility, undefined), _ = scan(step_back, (utility, undefined), prefix, reverse=True)
    return nan_where(undefined, utility, (mdp, policy, prefix))


def chain_utility(chain: Chain) -> tuple[Float[Array, " S"], Bool[Array, " S"]]:
    """The utility, with zeros where it is undefined, and where that is."""
    (utility, undefined), factors = tiled(_SUM, chain.reward, chain)
    return fixed_point(_backup, (chain, undefined), utility, factors), undefined


def _sum_rewards(chain: Chain) -> Any:
    found = chain.matrix.summed(chain.reward, chain.impossible)
    return (xp.where(found.failed, 0, found.total), found.failed), found.factors


_SUM = Kernel(_sum_rewards, ("float S", "bool S"), shares=True, factors=FACTORS)


def _backup(params: tuple[Chain, Array], utility: Array) -> tuple[Array, Followed]:
    (matrix, reward, _), undefined = params
    matrix = matrix.without(undefined)
    return xp.where(undefined, 0, reward) + matrix.apply(utility), matrix


def with_derivative(mdp: MDP, policy: Policy, utility: Array) -> Array:
    """`utility`, which is that of `policy`, with its derivatives. Action −1 stands for zero."""
    return fixed_point(_policy_backup, (mdp, policy), utility)


def _policy_backup(params: tuple[MDP, Policy], utility: Array) -> tuple[Array, Any]:
    matrix, reward, _ = follow_for_ever(*params)
    return reward + matrix.apply(utility), Followed(matrix.rows, matrix.choice)


def q_values(mdp: MDP, utility: Any) -> Float[Array, "... S A"]:
    """The utility of each action, given the `utility` of each next state: Q = R + Γ·T·u.

    `utility` is `[...,S]`. The result is −inf where the action is unavailable. A NaN in `utility`
    affects only the actions that can lead to that state.

    >>> print(jg.q_values(jg.examples.cliff(), [100, 80, 70]).round(2))
    [[100. -inf]
     [ 70.  80.]
     [ 60.  70.]]
    """
    return run(_q_values, mdp, check_utility(mdp, utility, "utility"), shares=True)


def _q_values(mdp: MDP, utility: Array) -> Array:
    q = backup(mdp, xp.where(xp.isfinite(utility), utility, 0))
    q = xp.where(mdp.available, q + discounted(mdp).infinities(utility), -xp.inf)
    return nan_where(xp.isnan(q) | ~is_valid(mdp), q, (mdp, utility))


def backup(mdp: MDP, utility: Float[Array, " S"]) -> Float[Array, "S A"]:
    """R + K u for a finite u, with nothing masked."""
    return mdp.reward + discounted(mdp).apply(utility)


def successor(mdp: MDP, policy: Any = None, *, features: Any = None) -> Float[Array, "... S F"]:
    """The successor representation of a policy: S = I + M + M² + … = (I − M)⁻¹, as in Theorem 4.

    `S[s,t]` is the discounted number of visits to the state t from the state s, so the utility is S
    times the policy's reward. A terminal state is visited once. A row is NaN exactly where
    `evaluate` is NaN. In continuous time, a visit lasts until the next jump, and counts as 1.

    Args:
        mdp: The model.
        policy: As for `evaluate`.
        features: `[S,F]` or `[...,S,A,F]`. The result is then the discounted sum of each feature,
            `[...,S,F]`. No `[S,S]` matrix is then formed, so the model may have any size or form.
            In continuous time, features are rates, and the result is their discounted integral. It
            is NaN where the process can reach a terminal state in which the rate is not 0.

    >>> print(jg.successor(jg.examples.cliff(), [0, 1, 0]).round(2))
    [[10.  0.  0.]
     [ 9.  1.  0.]
     [ 0.  0.  2.]]
    """
    policy = check_policy(mdp, policy)
    if features is not None:
        return run(_successor_features, mdp, policy, check_features(mdp, features))
    require_rows(mdp, "successor")
    matrices = f"A successor matrix of {mdp.n_states:,} × {mdp.n_states:,}, with its working space,"
    count = math.prod(joint_batch_shape(mdp, policy))
    require_memory(matrices, (count + 4) * mdp.n_states**2 * mdp.reward.dtype.itemsize)
    return run(_successor, mdp, policy)


def _successor_features(mdp: MDP, policy: Policy, features: Float[Array, "S A F"]) -> Array:
    chain, weights = follow_for_ever(mdp, policy), probabilities(mdp, policy)[..., None]
    amounts = total_over_a_step(mdp, xp.where(mdp.available[..., None], features, 0))
    paid = (weights * amounts).sum(1)
    if not paid.size:
        return paid
    is_endless = mdp._timing is not None and mdp.terminal[:, None] & (paid != 0)
    if on_host() and chain.matrix.storage == Storage.DENSE and not xp.any(is_endless):
        found = chain.matrix.summed(xp.abs(paid).max(1), chain.impossible)  # It serves them all.
        return nan_where(found.failed[:, None], found.factors.solve(paid), ())

    def summed(reward: Array) -> tuple[Array, Array]:
        never_stops = mdp._timing is not None and mdp.terminal & (reward != 0)
        return chain_utility(Chain(chain.matrix, reward, chain.impossible | never_stops))

    sums, undefined = each_column(summed, paid)
    return nan_where(undefined, sums, (mdp, policy, features))


def _successor(mdp: MDP, policy: Policy) -> Array:
    matrix, reward, impossible = follow_for_ever(mdp, policy)
    entries = matrix.formed().rows.in_full()
    followed = Followed(Dense(entries), None, matrix.leak)
    inverse, undefined = tiled(_INVERT, reward, followed, impossible)
    inverse = with_rule(_change_of_inverse, entries, inverse)
    return nan_where(undefined[:, None], inverse, (mdp, policy))


_INVERT = Kernel(invert, ("float S S", "bool S"))


def _change_of_inverse(jvp: Any, matrix: Array, inverse: Array) -> Array:
    """The rule of `fixed_point` for S = I + M S, where the solve is a product: dS = S dM S."""
    return jnp.einsum("ij,jk,kl->il", inverse, jvp(lambda m: m)[1], inverse, precision="highest")


def reaching(chain: Chain, marked: Bool[Array, " S"]) -> Bool[Array, " S"]:
    """The states from which the chain can come to a marked one."""
    return tiled(_REACH_IMPOSSIBLE, chain.reward, chain._replace(impossible=marked))


def _reach_impossible(chain: Chain) -> Bool[Array, "S *B"]:
    return chain.matrix.reaching(chain.impossible, chain.reward.dtype)


_REACH_IMPOSSIBLE = Kernel(_reach_impossible, "bool S")
