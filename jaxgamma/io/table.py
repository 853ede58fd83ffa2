"""A model as a list of transitions, in both directions."""

import itertools
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxgamma.errors import InputError
from jaxgamma.io.archive import PathLike
from jaxgamma.io.entries import Entries, Layout, require_shared_actions
from jaxgamma.io.reader import Transitions
from jaxgamma.io.sheet import LEAK, TIMES, spelling_of
from jaxgamma.model.arrays import as_array
from jaxgamma.model.dynamics import require_rows
from jaxgamma.model.labels import labels, notice_of_terminal_states
from jaxgamma.model.mdp import MDP, remembering, timed, unchecked
from jaxgamma.model.rates import from_rates
from jaxgamma.model.replacement import UNKNOWN, discount_if_going_on
from jaxgamma.model.timing import Timing
from jaxgamma.runtime.backend import host

_COLUMNS = "state", "action", "next_state", "probability", "reward", "discount"
_DENSE_ENTRIES = 2**22  # A larger table loads as sparse rows.
_SMALL_LEAK = 1e-4  # Below this, 1 − Γ has lost digits that a utility would show.


class TerminalNotice(UserWarning):
    """Some states of a table have no rows. The command lists terminal states in its own way."""


def model_of(found: Transitions, source: PathLike, discount: Any = None) -> MDP:
    """`source` names the table in notices."""
    states, actions, state, action, next_state, numbers, fault, notices = found
    if "rate" in numbers:
        for notice in _notices(found):
            warnings.warn(f"{source}: {notice}", stacklevel=4)
        mdp = _process_of(found)
        return mdp if discount is None else mdp.replace(discount=discount)
    if discount is None and "discount" not in numbers:
        if "reward" in numbers:
            raise InputError(
                "the table has no discount column. Add one, or give a discount (--discount)."
            )
        discount = 1.0
    if discount is not None:
        as_array("discount", discount)
    if actions and "reward" not in numbers:
        notices = [*notices, "the table has no column reward, so every reward is 0."]

    # A state with no rows returns to itself, unpaid and undiscounted, under the first action.
    ends, probability = np.arange(state.max() + 1, len(states)), numbers["probability"]
    for notice in [*notices, *_lookalikes(found, len(ends))]:
        warnings.warn(f"{source}: {notice}", stacklevel=4)
    rows, pairs = (state, action, next_state, probability), (len(states), int(action.max()) + 1)
    entries = Entries(
        *map(np.concatenate, zip(rows, (ends, 0 * ends, ends, np.ones(len(ends))), strict=True))
    )
    _, first, pair = np.unique(state * pairs[1] + action, return_index=True, return_inverse=True)
    require_shared_actions(*pairs, len(first) + len(ends))
    layout = Layout(entries, *pairs, sparse=len(states) ** 2 * pairs[1] > _DENSE_ENTRIES)

    def by_pair(values: Any, absent: float, at_ends: float) -> np.ndarray:
        table = np.full(pairs, absent)
        table[state[first], action[first]], table[ends, 0] = values, at_ends
        return table

    def differs(name: str) -> np.ndarray:
        """Which transitions have another value than the first of their state and action."""
        return numbers[name] != numbers[name][first][pair] if name in numbers else pair < 0

    paid = np.where(probability > 0, numbers.get("reward", 0.0), 0)
    reward = by_pair(np.bincount(pair, probability * paid), -np.inf, 0)
    ending = None
    if differs("terminated").any():
        ending = layout.average(np.append(numbers["terminated"], np.zeros(len(ends))))
    elif "terminated" in numbers:
        ending = by_pair(numbers["terminated"][first], 0.0, 0)
    if discount is None and differs("discount").any():
        # Where rows repeat a next state, the discounts of those that go on are averaged.
        goes_on = np.append(1 - numbers.get("terminated", 0 * probability), np.ones(len(ends)))
        discount = layout.average(np.append(numbers["discount"], np.ones(len(ends))) * goes_on)
        if ending is not None:
            discount /= np.where((share := layout.average(goes_on)) > 0, share, 1)
    elif discount is None:
        discount = by_pair(numbers["discount"][first], 0.0, 1)
    elif np.ndim(discount) == 0:
        discount = by_pair(discount, discount * 1.0, 1)
    mdp = MDP(layout.transition(), reward, discount, states=states, actions=actions, ends=ending)
    if (differs("reward") | differs("discount")).any():
        mdp = remembering(mdp, layout.average(np.append(paid, np.zeros(len(ends))), absent=UNKNOWN))
    if TIMES[0] in numbers:
        for name in *TIMES, LEAK:
            if (rows_that_differ := differs(name)).any():
                text = f"{name} differs between the rows of this state and action"
                raise fault(int(rows_that_differ.argmax()), text)
        duration, discounted = (by_pair(numbers[name][first], 0.0, 1) for name in TIMES)
        zeros = 0 * duration
        leak = by_pair(numbers[LEAK][first], 0.0, 0) if LEAK in numbers else zeros
        mdp = timed(mdp, Timing._make([duration, discounted, zeros, leak, zeros]), repaid=True)
    if len(ends):
        text = notice_of_terminal_states(states[ends[0] :])
        warnings.warn(f"{source}: {text} Nothing leaves them.", TerminalNotice, stacklevel=4)
    return mdp


def _notices(found: Transitions) -> list[str]:
    """Of a table of rates."""
    ends = found.states[found.state.max() + 1 :]
    terminal = [f"{notice_of_terminal_states(ends)} Nothing leaves them."] if ends else []
    return [*found.notices, *_lookalikes(found, len(ends)), *terminal]


def _process_of(found: Transitions) -> MDP:
    """From rates. A state with no rows stays where it is."""
    pairs = len(found.states), int(found.action.max()) + 1
    available = np.zeros(pairs, bool)
    available[found.state, found.action] = True
    available[~available.any(1), 0] = True
    entries = Entries(found.state, found.action, found.next_state, found.numbers["rate"])
    rates = Layout(entries, *pairs, sparse=pairs[0] ** 2 * pairs[1] > _DENSE_ENTRIES).transition()
    return from_rates(rates, available=available, states=found.states, actions=found.actions)


def _lookalikes(found: Transitions, n_ends: int) -> Iterator[str]:
    """A slip in a next state's name would quietly make a terminal state."""

    if not n_ends:
        return
    states, n_listed = found.states, len(found.states) - n_ends
    spellings = {spelling_of(name): name for name in states[:n_listed]}
    unpadded = {key.lstrip("0"): name for key, name in spellings.items()}
    for number, name in enumerate(states[n_listed:], n_listed):
        if twin := spellings.get(spelling_of(name)):
            raise found.fault(
                int(np.argmax(found.next_state == number)),
                f"the next state {name!r} has no rows, but looks like the state {twin!r}. Spell "
                "them alike or, if it is a terminal state of its own, give it a distinct name",
            )
        if twin := unpadded.get(
            spelling_of(name).lstrip("0")
        ):  # 01 and 001 may well be two states.
            yield f"{name!r} has no rows, so it is terminal. Did you mean {twin!r}?"


def table_columns(mdp: MDP) -> dict[str, list[Any]]:
    """Of one model."""
    mdp = jax.device_get(mdp)
    states, actions = labels(mdp.states, mdp.n_states), labels(mdp.actions, mdp.n_actions)
    rows = require_rows(mdp, "A table")
    steps = rows.listing(mdp.available)
    names = (
        [known[i] for i in column]
        for known, column in zip((states, actions, states), steps[:3], strict=True)
    )
    paid = mdp._originals.get("reward", mdp.reward)
    reward = paid if paid.shape == rows.probability.shape else mdp.reward
    discount = discount_if_going_on(unchecked(mdp, _originals={}))
    numbers = (steps.pick(x).astype(float).tolist() for x in (rows.probability, reward, discount))
    columns = dict(zip(_COLUMNS, [*names, *numbers], strict=True))
    if mdp.ends is not None:
        ends = steps.pick(mdp.ends)
        columns["terminated"] = ends.astype(bool if np.isin(ends, (0, 1)).all() else float).tolist()
    if mdp._timing is None:
        return columns
    duration, discounted, reward, leak, is_mixture = mdp._timing
    with host():
        derived = mdp._timing.paying(mdp.reward).undiscounted_reward
    rounding = 100 * np.finfo(reward.dtype).eps * np.abs(reward).max()
    if is_mixture.any() or np.abs(derived - reward).max() > rounding:
        raise InputError(
            "a table cannot hold the chain of a stochastic policy in continuous time. "
            "Save it as .npz."
        )
    times: dict[str, Any] = dict(zip(TIMES, (duration, discounted), strict=True))
    if ((leak > 0) & (leak < _SMALL_LEAK)).any():
        times[LEAK] = np.maximum(leak, 0)
    return columns | {name: steps.pick(x).astype(float).tolist() for name, x in times.items()}


def table_rows(mdp: MDP) -> Iterator[tuple[Any, ...]]:
    """For a file: the header, and a row for each transition."""
    if mdp.batch_shape:
        raise InputError("a table holds one model. Save a batch as .npz.")
    names = (mdp.states or ()) + (mdp.actions or ())
    if lost := [x for x in names if not x or x != x.strip() or "\r" in x or "\0" in x]:
        raise InputError(f"the name {lost[0]!r} cannot be kept in a table. Save as .npz.")
    columns = table_columns(mdp)
    return itertools.chain([tuple(columns)], zip(*columns.values(), strict=True))
