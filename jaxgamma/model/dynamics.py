"""One instance's transitions and discounts, as a matrix."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxgamma.errors import InputError
from jaxgamma.linalg.lanes import every, some
from jaxgamma.linalg.matrix import Matrix
from jaxgamma.model.mdp import MDP, require_model, unchecked
from jaxgamma.model.transitions import form_of
from jaxgamma.model.transitions.form import Listed
from jaxgamma.runtime.backend import on_host, stop_gradient, xp
from jaxgamma.runtime.machine import require_memory


def is_valid(mdp: MDP) -> Bool[Array, ""]:
    """The constructor marks a bad instance with NaN rewards. A discount may be edited later."""
    return every(is_sound_pair(mdp), 2)


def is_sound_pair(mdp: MDP) -> Bool[Array, "S A"]:
    sound = (mdp.discount >= 0) & (mdp.discount < xp.inf)
    return (sound.all(-1) if sound.ndim > 2 else sound) & (xp.abs(mdp.reward) < xp.inf)


def is_contracting(mdp: MDP) -> Bool[Array, ""]:
    """Whether every Γ in use is below 1, so that no policy can diverge."""
    return ~some(_in_use(mdp, ~(mdp.discount < 1)), 2)


def grows(mdp: MDP) -> Bool[Array, "S A"]:
    """Where a step that can happen has a Γ above 1."""
    above, rows = mdp.discount > 1, form_of(mdp.transition).rows
    if above.ndim > 2 and rows is None:
        return undiscounted(mdp).leads_to(above[0, 0], mdp.reward.dtype) & _in_use(mdp, above)
    return _in_use(mdp, above & (rows.probability > 0) if rows and above.ndim > 2 else above)


def _in_use(mdp: MDP, marked: Array) -> Bool[Array, "S A"]:
    """The actions that can be taken and have a marked discount."""
    if marked.ndim > 2:
        rows = form_of(mdp.transition).rows
        marked = marked.any() if rows is None else rows.any(marked)
    return marked & mdp.available & ~mdp.terminal[:, None]


def discounted(mdp: MDP) -> Matrix:
    """K = Γ·T, with nothing beyond a terminal state."""
    discount = mdp.discount
    if is_continuous(mdp) and discount.ndim == 2 and not on_host():
        discount = _discount_of_each_jump(mdp)
    return form_of(mdp.transition).matrix(discount, mdp.available, mdp.terminal)


def _discount_of_each_jump(mdp: MDP) -> Array:
    """The same K in continuous time, with the right derivative where no jump leaves.

    There Γ is 0, so Γ·T would not change with T. The true K is rates/(α + q).
    """
    assert mdp._timing is not None
    rows, (duration, discounted_duration, *_) = require_rows(mdp, "from_rates"), mdp._timing
    is_idle = has_no_jump(mdp) & (mdp.discount == 0) & (duration > 0)
    of_a_jump = rows.spread(discounted_duration / xp.where(is_idle, duration, 1))
    idle = xp.where(rows.returns(), 0, of_a_jump)
    return xp.where(rows.spread(is_idle), idle, rows.spread(mdp.discount))


def is_continuous(mdp: MDP) -> bool:
    """Whether the model's steps are the jumps of a process in continuous time."""
    return mdp._timing is not None and form_of(mdp.transition).rows is not None


def has_no_jump(mdp: MDP) -> Bool[Array, "S A"]:
    """In continuous time, the actions that stay in their state for ever."""
    rows = require_rows(mdp, "from_rates")
    return ~rows.any((rows.probability > 0) & ~rows.returns())


def undiscounted(mdp: MDP) -> Matrix:
    """T."""
    return discounted(with_constant_discount(mdp, 1))


def require_rows(mdp: MDP, what: str) -> Listed:
    """The rows of transitions, which `what` cannot do without."""
    require_model(mdp)
    rows = form_of(mdp.transition).rows
    if rows is None:
        raise InputError(f"{what} needs rows of transitions, and an Operator has none.")
    return rows


def with_rows(mdp: MDP) -> MDP:
    """One instance, with an `Operator` written out in full."""
    if form_of(mdp.transition).rows is not None:
        return mdp
    require_memory("The rows of this Operator", 32 * mdp.reward.size * mdp.n_states)
    transition = undiscounted(mdp).in_full()
    both, shape = (mdp.discount, mdp.ends), transition.shape
    discount, ends = jax.tree.map(lambda x: xp.broadcast_to(x, shape) if x.ndim > 2 else x, both)
    return unchecked(mdp, transition=transition, discount=discount, ends=ends)


def in_full(mdp: MDP) -> MDP:
    """A model with sparse rows, as one with dense rows."""
    rows = form_of(mdp.transition).rows
    if rows is None or rows.complete:
        return mdp
    transition = rows.scatter(rows.probability)

    def by_next_state(x: Array) -> Array:
        if x.ndim == 2:
            return x
        return rows.scatter(x * rows.probability) / xp.where(transition > 0, transition, 1)

    discount, ends = jax.tree.map(by_next_state, (mdp.discount, mdp.ends))
    return unchecked(mdp, _originals={}, transition=transition, discount=discount, ends=ends)


def with_constant_discount(mdp: MDP, gamma: Array | float) -> MDP:
    """The ordinary MDP with the same T and R, in which no state or step ends the episode."""
    discount = xp.full_like(mdp.reward, gamma)
    terminal = xp.zeros_like(mdp.terminal)
    return unchecked(mdp, discount=discount, terminal=terminal, ends=None, _declared=None)


def leak(mdp: MDP) -> Float[Array, "S A"]:
    """What each row of K lacks of 1, found without subtracting its sum. −inf where some Γ > 1."""
    mdp = stop_gradient(mdp)
    lacking = xp.where(mdp.discount > 1, -xp.inf, 1 - mdp.discount)
    rows = form_of(mdp.transition).rows
    if lacking.ndim > 2 and rows is None:
        mean = undiscounted(mdp).apply(xp.maximum(lacking[0, 0], 0))
        lacking = xp.where(grows(mdp), -xp.inf, mean)
    elif rows is not None and lacking.ndim > 2:
        lacking = rows.total(xp.where(rows.probability > 0, rows.probability * lacking, 0))
    if mdp._timing is not None:  # Its exact value counts, unless the discount has been changed.
        agrees = xp.abs(mdp._timing.leak - lacking) <= 4 * xp.finfo(lacking.dtype).eps
        counts = agrees & (lacking > 0) & (mdp._timing.leak > 0)
        lacking = xp.where(counts, mdp._timing.leak, lacking)
    return xp.where(mdp.terminal[:, None], 1, lacking)


def total_over_a_step(mdp: MDP, amounts: Float[Array, "S A F"]) -> Float[Array, "S A F"]:
    """Costs or features as a step pays them. In continuous time, they are given as rates."""
    if mdp._timing is None:
        return amounts
    return amounts * mdp._timing.discounted_duration[..., None]


def step_discount(mdp: MDP, state: Array, action: Array, following: Array) -> Array:
    """Γ of those steps."""
    if mdp.discount.ndim == 2:
        return mdp.discount[state, action]
    return form_of(mdp.transition).at_steps(mdp.discount, state, action, following)


def step_reward(mdp: MDP, state: Array, action: Array, following: Array) -> Array:
    """R of those steps: the mean where `following` is −1, and NaN where it was never given."""
    mean, given = mdp.reward[state, action], mdp._originals.get("reward")
    if given is None:
        return mean
    if given.shape == (1, 1, mdp.n_states):
        own = given[0, 0, following]
    else:
        form, known = form_of(mdp.transition), xp.isfinite(given)
        own = form.at_steps(xp.where(known, given, 0), state, action, following)
        unknown_share = form.at_steps((~known).astype(given.dtype), state, action, following)
        own = xp.where(unknown_share == 0, own, xp.nan)
    return xp.where((following < 0) | xp.isnan(mean) | mdp.terminal[state], mean, own)


def transition_rows(mdp: MDP) -> Any:
    """On the host, T as SciPy's rows `[S·A,S]` in float64, with no zero and no repeat."""
    from scipy.sparse import csr_array  # Small models do not wait for SciPy.

    shape, rows = (mdp.reward.size, mdp.n_states), form_of(mdp.transition).rows
    if rows is None:
        columns = _probed(undiscounted(mdp), mdp.n_states, mdp.reward.dtype)
        return csr_array(columns, shape[::-1]).T.tocsr()
    steps = rows.listing(mdp.available)
    places = steps.state * mdp.n_actions + steps.action, steps.next_state
    return csr_array((steps.pick(rows.probability).astype(float), places), shape)


def discounted_rows(mdp: MDP) -> Any:
    """On the host, K as SciPy's rows `[S·A,S]`, with no zero and no repeat."""
    from scipy.sparse import csr_array

    mdp = with_rows(mdp)
    rows = require_rows(mdp, "K")
    steps = rows.listing(mdp.available)
    entries = steps.pick(rows.probability) * steps.pick(mdp.discount) * ~mdp.terminal[steps.state]
    places = steps.state * mdp.n_actions + steps.action, steps.next_state
    found = csr_array((entries.astype(float), places), (mdp.reward.size, mdp.n_states))
    found.eliminate_zeros()
    return found


def chain_rows(mdp: MDP, weights: np.ndarray) -> Any:
    """On the host, SciPy's rows `[S,S]` under those action probabilities."""
    from scipy.sparse import csr_array

    taken = np.flatnonzero(weights)
    places, shape = (taken // mdp.n_actions, taken), (mdp.n_states, weights.size)
    mixer = csr_array((weights.ravel()[taken].astype(float), places), shape)
    return (mixer @ transition_rows(mdp)).tocsr()


def _probed(matrix: Matrix, n_states: int, dtype: np.dtype) -> Any:
    """The arrays of a sparse matrix by columns. It takes one product for each state."""
    places, values, count = [], [], 0
    for state in range(n_states):
        column = np.ravel(matrix.apply(np.eye(1, n_states, state, dtype)[0]))
        places.append(np.flatnonzero(column > 0))
        values.append(column[places[-1]].astype(float))
        count += len(places[-1])
        if state.bit_count() == 1:
            require_memory("The rows of this Operator", 48 * count * n_states // (state + 1))
    starts = np.cumsum([0, *map(len, places)])
    return np.concatenate(values), np.concatenate(places), starts


def without_functions(mdp: MDP) -> MDP:
    """A traced program cannot hand the host an `Operator`, so it hands over its rows."""
    return mdp if on_host() else with_rows(mdp)
