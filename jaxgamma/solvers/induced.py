"""The Markov chain that a policy makes, as a model."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from jaxgamma.errors import InputError
from jaxgamma.model.batches import joint_batch_shape, run
from jaxgamma.model.dynamics import is_continuous, is_valid, with_rows
from jaxgamma.model.labels import labels
from jaxgamma.model.mdp import MDP, renamed, unchecked
from jaxgamma.model.policy import (
    Policy,
    check_policy,
    is_deterministic,
    may_wait_for_ever,
    probabilities,
)
from jaxgamma.model.timing import Timing
from jaxgamma.model.transitions import form_of
from jaxgamma.runtime.backend import host, xp
from jaxgamma.runtime.compiling import with_options
from jaxgamma.runtime.nan_results import nan_where
from jaxgamma.runtime.placement import is_cheap_to_read, known_value, to_host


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
    policy = check_policy(mdp, policy)
    if not joint_batch_shape(mdp, policy) and is_cheap_to_read((mdp, policy)):
        with host():
            arrays = to_host((mdp, policy.value))
            stuck = is_valid(arrays[0]) & (probabilities(*arrays).sum(1) == 0)
        for s in np.flatnonzero(stuck)[:1]:
            raise InputError(
                f"policy[state={labels(mdp.states, mdp.n_states)[s]}] is neither an available "
                "action nor probabilities over them."
            )
    needs_rows = not is_deterministic(policy.value) and _discounts_may_differ(mdp)
    one = with_options(_induced_chain, needs_rows=needs_rows)
    return renamed(run(one, mdp, policy), mdp.states, None)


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
    ends = None if mdp.ends is None else xp.minimum(with_rows_of_the_chain(mdp.ends)[1], 1)
    timing = mdp._timing and _timing_of_the_chain(mdp, mdp._timing, weights)
    chain = unchecked(mdp, transition=transition, reward=reward, discount=discount, ends=ends)
    return unchecked(chain, available=xp.ones_like(reward, bool), _originals={}, _timing=timing)


def _timing_of_the_chain(mdp: MDP, timing: Timing, weights: Array) -> Timing:
    """A step that may last for ever has no mean duration, which a duration of 0 records."""
    mixed = timing.mixed(weights)
    endless = is_continuous(mdp) and may_wait_for_ever(mdp, weights)[:, None]
    return mixed._replace(duration=xp.where(endless, 0, mixed.duration))
