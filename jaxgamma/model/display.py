"""A model as text."""

import jax
import numpy as np

from jaxgamma.model.labels import labels
from jaxgamma.model.replacement import Model
from jaxgamma.model.transitions import form_of
from jaxgamma.text import counted


def model_rows(mdp: Model, digits: int = 6) -> list[tuple[str, ...]]:
    """A header, and a row for each available action. One model, which has rows of transitions."""
    states, actions = map(labels, (mdp.states, mdp.actions), mdp.reward.shape)
    form = form_of(mdp.transition).rows
    assert form is not None
    steps = form.listing()
    probability, discount = steps.pick(form.probability), steps.pick(mdp.discount)
    reward = np.asarray(mdp.reward) + 0.0  # No minus sign on a zero.
    rows: list[tuple[str, ...]] = [("state", "action", "next state", "reward", "discount")]
    for s, a in np.argwhere(np.asarray(mdp.available)):
        used = np.flatnonzero((steps.state == s) & (steps.action == a))
        shares = [f" ({probability[j]:.{digits}g})" * (len(used) > 1) for j in used]
        following = [states[t] + x for t, x in zip(steps.next_state[used], shares, strict=True)]
        discounts = [f"{discount[j]:.{digits}g}" for j in used]
        discounts = discounts[:1] if len(set(discounts)) == 1 else discounts
        numbers = f"{reward[s, a]:.{digits}g}", ", ".join(discounts)
        rows.append((states[s], actions[a], ", ".join(following), *numbers))
    return rows


def summary(mdp: Model) -> str:
    """One line, with the sizes and the range of the discount."""
    if np.ndim(mdp.reward) < 2:  # JAX builds pytrees with placeholders for leaves.
        return f"MDP(reward={mdp.reward!r}, ...)"
    batch_shape = np.broadcast_shapes(mdp.reward.shape[:-2], mdp.terminal.shape[:-1])
    n_states, n_actions = mdp.reward.shape[-2:]
    batch = f"batch {batch_shape}, " if batch_shape else ""
    size = f"{counted(n_states, 'state')}, {counted(n_actions, 'action')}"
    text = f"MDP({batch}{size}, {mdp.reward.dtype}"
    # The gradient of a model has no booleans for its available actions.
    is_known = not isinstance(mdp.discount, jax.core.Tracer) and mdp.available.dtype == bool
    if not is_known or 0 in batch_shape:
        return text + ")"
    used = np.asarray(mdp.discount)
    if used.shape[mdp.available.ndim - 2 :][:2] == (n_states, n_actions):
        shared = tuple(i for i, n in enumerate(used.shape[: mdp.available.ndim]) if n == 1)
        available = np.asarray(mdp.available).any(shared, keepdims=True)
        used = used[np.broadcast_to(available, used.shape[: available.ndim])]
    low, high = used.min(), used.max()
    return text + (f", discount {low:g})" if low == high else f", discount {low:g} to {high:g})")
