"""Policies: one action for each state, or probabilities over actions."""

import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxgamma.errors import InputError
from jaxgamma.linalg.derivative import with_derivatives_of
from jaxgamma.linalg.followed import Followed
from jaxgamma.linalg.lanes import action_sum, choose
from jaxgamma.linalg.matrix import Matrix
from jaxgamma.model import dynamics
from jaxgamma.model.batches import Batched, joint_batch_shape
from jaxgamma.model.labels import labels
from jaxgamma.model.mdp import MDP, require_model, unchecked
from jaxgamma.model.naming import forced_actions, numbered_policy
from jaxgamma.model.solutions import is_plan, is_solution
from jaxgamma.model.transitions import form_of
from jaxgamma.model.transitions.full import Full
from jaxgamma.model.validation import divisor, flushed, non_negative, sums_to_one
from jaxgamma.runtime.backend import certainly, host, on_host, stop_gradient, xp
from jaxgamma.runtime.placement import cast, is_concrete, known_value, to_host

Policy = Int[Array, "... S"] | Float[Array, "... S A"]


class Chain(NamedTuple):
    """What a policy makes of a model: u = r + M u."""

    matrix: Any
    """A `Matrix` or, from `follow_for_ever`, a `Followed`."""
    reward: Float[Array, "S *B"]
    impossible: Bool[Array, "S *B"]
    """Where the policy cannot be followed. Those states have no reward and lead nowhere."""


def is_deterministic(policy: Any) -> bool:
    return not jnp.issubdtype(policy.dtype, jnp.floating)


def check_policy(mdp: MDP, policy: Any, name: str = "policy", steps: int = 0) -> Batched:
    """The policy as an array. It has `steps` axes of its own before that of the states."""
    require_model(mdp)
    if isinstance(policy, Batched):  # It has been checked.
        return policy
    if policy is None:
        if mdp.n_actions == 1:
            return Batched(np.zeros(mdp.n_states, np.int32), (), name)
        if (forced := known_value(forced_actions(mdp))) is None or (forced < 0).any():
            raise InputError(f"This model has {mdp.n_actions} actions, so a {name} is needed.")
        return Batched.of(cast(forced, np.int32), 1, name)
    if callable(policy):
        raise InputError(
            f"{name} is a function, but that is allowed only for a finite number of steps."
        )
    if is_plan(policy) and not steps:
        raise InputError(
            f"{name} is a solution of solve_finite, which changes with the step. Give it to "
            "evaluate_finite, or take one step of it, as in solution.policy[0]."
        )
    is_solved, policy = is_solution(policy), numbered_policy(mdp, policy, name, steps)
    if policy.dtype == bool:
        raise InputError(f"{name} holds booleans. Give integer actions or float probabilities.")
    deterministic = is_deterministic(policy)
    core = (mdp.n_states,) if deterministic else (mdp.n_states, mdp.n_actions)
    rank = policy.ndim - len(core) - steps
    if rank < 0 or policy.shape[-len(core) :] != core:
        lead = "..., " + "H, " * steps
        raise InputError(
            f"{name} is {policy.dtype} of shape {policy.shape}, but it must be integer actions "
            f"[{lead}{mdp.n_states}] or float probabilities "
            f"[{lead}{mdp.n_states}, {mdp.n_actions}]. Any batch axes come first."
        )
    if deterministic and policy.dtype.itemsize > 2:  # int32 would wrap around.
        policy = policy.clip(-1 if policy.dtype.kind == "i" else 0, mdp.n_actions)
    policy = cast(policy, np.int32 if deterministic else mdp.reward.dtype)
    joint_batch_shape(mdp, Batched(policy, policy.shape[:rank], name))
    policy = _filled_in_terminal_states(mdp, policy, steps)
    if not deterministic and not is_solved:
        _require_distributions(mdp, policy, name, steps)
    if not deterministic and not steps:
        _warn_of_unavailable_actions(mdp, policy, name)
    return Batched.of(policy, len(core) + steps, name)


def _is_empty(policy: Any) -> Any:
    return policy < 0 if is_deterministic(policy) else Full(policy).total(xp.abs(policy)) == 0


def _filled_in_terminal_states(mdp: MDP, policy: Any, steps: int) -> Any:
    """No step is taken from a terminal state, so there the first available action stands in.

    It does so for an empty row and, in a declared state, for a row that cannot be followed.
    """
    is_mixed, masks = not is_deterministic(policy), (mdp.terminal, mdp.available, mdp._declared)
    concrete = is_concrete((policy, masks))
    if concrete and not np.asarray(mdp.terminal).any():
        return policy
    if mdp._declared is None and not isinstance(policy, jax.core.Tracer):
        with host():
            known = known_value(policy)
            if known is not None and not _is_empty(np.asarray(known)).any():
                return policy
    own = policy.shape[: policy.ndim - 1 - is_mixed - steps]
    rank = max(len(own), len(mdp.batch_shape))
    own = (1,) * (rank - len(own)) + own

    def beside_the_policy(mask: Any) -> Any:
        """In a traced program, a policy that a batch shares stays shared."""
        mask = mask[(None,) * (rank - len(mdp.batch_shape))]
        shared = () if concrete else tuple(i for i, n in enumerate(own) if n == 1)
        return mask.all(shared, keepdims=True)[(slice(None),) * rank + (None,) * steps]

    with host(concrete):
        given, masks = to_host((policy, masks)) if concrete else (policy, masks)
        terminal, available, declared = jax.tree.map(beside_the_policy, masks)
        given = given[(None,) * (rank + steps + 1 + is_mixed - given.ndim)]
        actions = xp.arange(mdp.n_actions).reshape((1,) * (available.ndim - 1) + (-1,))
        stuck, first = terminal & _is_empty(given), available.argmax(-1).astype(np.int32)
        if declared is not None:
            taken = given > 0 if is_mixed else given[..., None] == actions
            stuck |= declared & (taken & ~available).any(-1)
        if certainly(lambda: not stuck.any()):
            return policy
        if is_mixed:
            return xp.where(stuck[..., None], first[..., None] == actions, given)
        return xp.where(stuck, first, given)


def _require_distributions(mdp: MDP, policy: Any, name: str, steps: int) -> None:
    """In a plain call. A policy that is NaN throughout is what a solver that failed returns."""
    if not is_concrete((mdp, policy)) or not policy.size:
        return
    with host():
        policy = np.asarray(policy)
        total = policy.reshape(-1, mdp.n_actions) @ np.ones(mdp.n_actions, policy.dtype)
        if policy.min() >= 0 and sums_to_one(total.min()) and sums_to_one(total.max()):
            return
        total = total.reshape(policy.shape[:-1])
        is_wrong = ~(non_negative(policy).all(-1) & sums_to_one(total))
        is_wrong &= ~np.isnan(policy).all((-2, -1))[..., None]
    for *batch, s in np.argwhere(is_wrong)[:1]:
        axes = ["instance"] * (len(batch) - steps) + ["step"] * steps
        place = "".join(f"{axis}={i}, " for axis, i in zip(axes, batch, strict=True))
        row = np.array2string(policy[*batch, s], threshold=8, precision=6)
        advice = " A row may be empty only in a terminal state." * (not policy[*batch, s].any())
        raise InputError(
            f"{name}[{place}state={labels(mdp.states, mdp.n_states)[s]!r}] is {row}, but it must "
            f"be probabilities that sum to 1.{advice}"
        )


def _warn_of_unavailable_actions(mdp: MDP, policy: Any, name: str) -> None:
    """A softmax over all actions is the usual cause. Under `jax.grad` alone, values are known."""
    available, policy = known_value(mdp.available), known_value(policy)
    if available is None or policy is None or np.asarray(available).all():
        return
    for *_, s, a in np.argwhere((np.asarray(policy) > 0) & ~np.asarray(available))[:1]:
        state, action = labels(mdp.states, mdp.n_states)[s], labels(mdp.actions, mdp.n_actions)[a]
        warnings.warn(
            f"{name} gives weight to the action {action!r} in the state {state!r}, where it is "
            "unavailable, so the result is NaN wherever that state is reached. To mask such "
            "actions, use jax.nn.softmax(logits, where=mdp.available).",
            stacklevel=4,
        )


def follow(mdp: MDP, policy: Policy) -> Chain:
    """Mix K = Γ·T, and R, by the policy. Mixing Γ and T apart would be wrong."""
    matrix, reward, impossible = _followed(mdp, policy)
    return Chain(matrix.formed().rows, reward, impossible)


def unmasked_matrix(mdp: MDP, policy: Policy) -> Matrix:
    """The matrix of `follow`, with any finite row where the policy cannot be followed.

    Nothing ends at a terminal state. It does not depend on the reward, so rewards can share it.
    """
    has_rows = form_of(mdp.transition).rows is not None
    available = xp.ones_like(mdp.available) if has_rows else mdp.available
    reward, terminal = xp.zeros_like(mdp.reward), xp.zeros_like(mdp.terminal)
    bare = unchecked(mdp, reward=reward, available=available, terminal=terminal)
    return follow(bare, policy).matrix


def _followed(mdp: MDP, policy: Policy) -> tuple[Followed, Array, Array]:
    valid = dynamics.is_valid(mdp)
    reward = xp.where(valid, mdp.reward, 0)
    if is_deterministic(policy):
        possible = choose(mdp.available, policy) & valid
        action = xp.where(possible, policy.astype(xp.int32), -1)
        return Followed(dynamics.discounted(mdp), action), choose(reward, action), ~possible
    weights, possible = _checked(mdp, policy, valid)
    return Followed(dynamics.discounted(mdp), weights), action_sum(weights * reward), ~possible


def follow_for_ever(mdp: MDP, policy: Policy) -> Chain:
    """As `follow`, for a sum over all the steps to come. Only a kernel forms its matrix."""
    (matrix, reward, impossible), lacking = _followed(mdp, policy), dynamics.leak(mdp)
    if is_deterministic(policy):
        lacking = choose(lacking, policy)
    else:
        weights = stop_gradient(xp.asarray(matrix.choice))
        lacking = action_sum(xp.where(weights > 0, weights * lacking, 0))
    matrix = Followed(matrix.rows, matrix.choice, xp.where(impossible, 1, lacking))
    return Chain(matrix.for_solving() if on_host() else matrix, reward, impossible)


def probabilities(mdp: MDP, policy: Policy) -> Float[Array, "S A"]:
    """Of each action. They are zero in a state where the policy cannot be followed."""
    if is_deterministic(policy):
        policy = (policy[:, None] == xp.arange(mdp.n_actions)).astype(mdp.reward.dtype)
    return _checked(mdp, policy, dynamics.is_valid(mdp))[0]


def _checked(mdp: MDP, policy: Float[Array, "S A"], valid: Array) -> tuple[Array, Array]:
    policy = flushed(policy)
    is_proper = non_negative(policy).all(1) & sums_to_one(action_sum(policy))
    possible = is_proper & (mdp.available | (policy <= 0)).all(1) & valid
    if dynamics.is_continuous(mdp) and mdp.discount.ndim == 2:
        possible &= ~may_wait_for_ever(mdp, policy, mdp.discount == 1)
    kept = xp.where(is_proper[:, None] & (policy >= 0), policy, 0)
    # The sum is the same without the mask, and models that share the policy then share it too.
    allowed = with_derivatives_of(_masked_sum, (kept, mdp.available), action_sum(kept))
    weights = kept / divisor(allowed)[:, None]
    return xp.where(possible[:, None] & mdp.available, weights, 0), possible


def _masked_sum(arrays: tuple[Array, Array]) -> Float[Array, " S"]:
    return xp.where(arrays[1], arrays[0], 0).sum(1)


def may_wait_for_ever(mdp: MDP, policy: Array, among: Any = True) -> Bool[Array, " S"]:
    """In continuous time, where a policy mixes an action that has no jumps with one that has.

    The process then either stays for ever or leaves. Unless a discount ends the stay, a chain on
    the states cannot hold that, because it would draw the action again and again.
    """
    taken, stays = policy > 0, dynamics.has_no_jump(mdp)
    return (taken & stays & among).any(1) & (taken & ~stays).any(1)


def without_discount(mdp: MDP) -> MDP:
    """The model with Γ = 1, in which a terminal state repeats. An invalid model stays invalid."""
    sound = xp.where(dynamics.is_valid(mdp), xp.ones_like(mdp.reward), xp.nan)
    return dynamics.with_constant_discount(unchecked(mdp, reward=sound * mdp.reward), 1)


def moves(mdp: MDP, policy: Policy) -> Chain:
    """The policy's chain with no discount."""
    return follow(without_discount(mdp), policy)
