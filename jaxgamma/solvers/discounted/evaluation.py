"""The utility and the successor matrix of a given policy."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxgamma.linalg.dense import Dense
from jaxgamma.linalg.derivative import fixed_point
from jaxgamma.linalg.lanes import some
from jaxgamma.linalg.leaky import Leaky
from jaxgamma.linalg.sweeps import invert_quickly, sum_at_once
from jaxgamma.model.batches import joint_batch_shape, run
from jaxgamma.model.dynamics import discounted, is_valid, require_rows, total_over_a_step
from jaxgamma.model.mdp import MDP
from jaxgamma.model.policy import (
    Chain,
    LeakyChain,
    Policy,
    check_policy,
    follow,
    follow_for_ever,
    probabilities,
)
from jaxgamma.runtime.backend import on_host, xp
from jaxgamma.runtime.control import each_column, scan
from jaxgamma.runtime.dispatch import Retry
from jaxgamma.runtime.kernels import FastKernel, Kernel
from jaxgamma.runtime.machine import require_memory
from jaxgamma.runtime.nan_results import nan_where
from jaxgamma.runtime.primitive import tiled
from jaxgamma.solvers.arguments import check_features, check_utility
from jaxgamma.solvers.discounted.fast import sum_rewards_quickly
from jaxgamma.solvers.results import RETRY_NAN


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
    return run(_evaluate, mdp, policy, prefix, retry=RETRY_NAN, shares=prefix is None)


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


def chain_utility(chain: LeakyChain) -> tuple[Float[Array, " S"], Bool[Array, " S"]]:
    """The utility, with zeros where it is undefined, and where that is."""
    utility, undefined = tiled(_SUM, chain.reward, chain)
    return fixed_point(_backup, (chain, undefined), utility), undefined


def _backup(params: tuple[LeakyChain, Array], utility: Array) -> tuple[Array, Leaky]:
    (matrix, reward, _), undefined = params
    matrix = matrix.without(undefined)
    return xp.where(undefined, 0, reward) + matrix.apply(utility), matrix


def with_derivative(mdp: MDP, policy: Policy, utility: Array) -> Array:
    """`utility`, which is that of `policy`, with its derivatives. Action −1 stands for zero."""
    return fixed_point(_policy_backup, (mdp, policy), utility)


def _policy_backup(params: tuple[MDP, Policy], utility: Array) -> tuple[Array, Any]:
    leaky, reward, _ = follow_for_ever(*params)
    return reward + leaky.apply(utility), leaky.matrix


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
    return run(_successor, mdp, policy, retry=Retry(after_fast=_gave_up))


def _gave_up(successor: Array) -> Array:
    return xp.isnan(successor[0, 0])


def _successor_features(mdp: MDP, policy: Policy, features: Float[Array, "S A F"]) -> Array:
    chain, weights = follow_for_ever(mdp, policy), probabilities(mdp, policy)[..., None]
    amounts = total_over_a_step(mdp, xp.where(mdp.available[..., None], features, 0))
    paid = (weights * amounts).sum(1)
    chain = chain.for_solving() if on_host() else chain  # One factorisation serves every feature.
    if not paid.size:
        return paid

    def summed(reward: Array) -> tuple[Array, Array]:
        never_stops = mdp._timing is not None and mdp.terminal & (reward != 0)
        return chain_utility(LeakyChain(chain.matrix, reward, chain.impossible | never_stops))

    is_ordinary = (
        on_host() and not (chain.impossible | mdp.terminal & (mdp._timing is not None)).any()
    )
    if is_ordinary and (sums := sum_at_once(chain.matrix.matrix, paid)) is not None:
        return sums
    sums, undefined = each_column(summed, paid)
    return nan_where(undefined, sums, (mdp, policy, features))


def _successor(mdp: MDP, policy: Policy) -> Array:
    leaky, reward, impossible = follow_for_ever(mdp, policy)
    entries = (leaky.matrix if on_host() else leaky.matrix.formed()).in_full()
    inverse, undefined = tiled(_INVERT, reward, Leaky(Dense(entries), leaky.leak), impossible)
    inverse = inverse if on_host() else _inverse(entries, inverse)
    return nan_where(undefined[:, None], inverse, (mdp, policy))


@jax.custom_jvp
def _inverse(matrix: Array, inverse: Array) -> Array:
    """The rule of `fixed_point` for S = I + M S, where the solve is a product: dS = S dM S."""
    return inverse


@_inverse.defjvp
def _inverse_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    inverse = _inverse(*primals)
    return inverse, jnp.einsum("ij,jk,kl->il", inverse, tangents[0], inverse, precision="highest")


def sum_rewards(chain: LeakyChain) -> tuple[Float[Array, "S B"], Bool[Array, "S B"]]:
    """The utility, with zeros where it is undefined, and where that is."""
    total, failed = chain.matrix.summed(chain.reward)
    undefined = failed | reach_impossible(chain)
    return xp.where(undefined, 0, total), undefined


def reach_impossible(chain: Chain | LeakyChain) -> Bool[Array, "S B"]:
    return chain.matrix.reaching(chain.impossible, chain.reward.dtype)


def invert(matrix: Leaky, impossible: Array) -> tuple[Float[Array, "S S B"], Bool[Array, "S B"]]:
    """(I − M)⁻¹, with zeros in the rows where it is undefined, and which those are."""
    inverse, failed = matrix.inverse()
    undefined = failed | matrix.reaching(impossible, inverse.dtype)
    return xp.where(undefined[:, None], 0, inverse), undefined


def _invert_quickly(matrix: Leaky, impossible: Array) -> tuple[Array, Array]:
    inverse, ok = invert_quickly(matrix.matrix)
    ok &= ~some(impossible)
    return xp.where(ok, inverse, 0), xp.broadcast_to(~ok, impossible.shape)


_QUICKLY = FastKernel(sum_rewards_quickly, lambda found: found[1][0])
_SUM = Kernel(
    sum_rewards,
    ("float S", "bool S"),
    lambda method, chain: (chain.for_solving(method),),
    fast=_QUICKLY,
    shared=_QUICKLY,
)
_INVERT = Kernel(
    invert,
    ("float S S", "bool S"),
    lambda method, matrix, impossible: (matrix.for_solving(method), impossible),
    fast=FastKernel(_invert_quickly, lambda found: found[1][0]),
)


REACH_IMPOSSIBLE = Kernel(
    reach_impossible, "bool S", lambda method, chain: (chain.for_solving(method),)
)
