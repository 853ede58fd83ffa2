"""A model as a list of transitions, in both directions."""

import itertools
import re
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxgamma.errors import InputError
from jaxgamma.io.archive import PathLike
from jaxgamma.io.entries import Layout, require_shared_actions
from jaxgamma.io.reader import Transitions, pairs_in
from jaxgamma.io.sheet import DECLARED, LEAK, TIMES, as_text, spelling_of
from jaxgamma.model.arrays import as_array, require_count
from jaxgamma.model.dynamics import require_rows
from jaxgamma.model.labels import check_names, labels, notice_of_terminal_states
from jaxgamma.model.mdp import MDP, remembering, timed
from jaxgamma.model.rates import from_rates
from jaxgamma.model.replacement import UNKNOWN, discount_if_going_on
from jaxgamma.model.timing import Timing
from jaxgamma.runtime.backend import host

_COLUMNS = "state", "action", "next_state", "probability", "reward", "discount"
_WHOLE_NUMBER = re.compile(r"-?[0-9]{1,100}")
_DENSE_ENTRIES = 2**22  # A larger table loads as sparse rows.
_SMALL_LEAK = 1e-4  # Below this, 1 − Γ has lost digits that a utility would show.


class TerminalNotice(UserWarning):
    """Some states of a table have no rows. The command lists terminal states in its own way."""


def in_order(found: Transitions, states: Any, actions: Any) -> Transitions:
    """With the states and the actions in the order that the user gave, or else a frame did.

    Otherwise, names that are all whole numbers are in numeric order, and others keep theirs.
    """

    def renumbered(kind: str, names: list[str], given: Any, order: Any, *uses: np.ndarray) -> Any:
        if given is not None:
            if hasattr(given, "__index__") and not np.ndim(given):
                given = range(require_count(f"{kind}s", given))
            listed = given if isinstance(given, str) else map(as_text, given)
            order = check_names(f"{kind}s", listed, None)
            for number in np.flatnonzero(~np.isin(names, order))[:1]:
                text = f"the {kind} {names[number]!r} is not listed in {kind}s"
                rows = np.flatnonzero(np.any([x == number for x in uses], 0))
                raise found.fault(rows[0], text) if len(rows) else InputError(f"{text}.")
        elif not order and all(map(_WHOLE_NUMBER.fullmatch, names)):
            order = sorted(names, key=int)
        places = {name: i for i, name in enumerate(dict.fromkeys([*order, *names]))}
        new = np.array([places[name] for name in names])
        return list(places), *(new[x] for x in uses)

    known, uses = found.categories, (found.state, found.next_state)
    names, state, next_state = renumbered("state", found.states, states, known[0], *uses)
    found = found._replace(states=names, state=state, next_state=next_state)
    if found.actions is not None:
        names, action = renumbered("action", found.actions, actions, known[1], found.action)
        found = found._replace(actions=names, action=action)
    elif actions is not None:
        raise InputError("actions gives the order of the actions, but there is no column action.")
    return found if states is None else found._replace(categories=(tuple(found.states), known[1]))


def model_of(found: Transitions, source: PathLike, discount: Any, usual_discount: Any) -> MDP:
    """`source` names the table in notices. `usual_discount` is for rewards with no discount."""
    states, actions, state, action, next_state, numbers, fault, notices, _ = found
    pairs = len(states), len(actions or [0])
    is_sparse = len(states) ** 2 * pairs[1] > _DENSE_ENTRIES
    terminal = np.bincount(state, minlength=len(states)) == 0
    ends = np.flatnonzero(terminal)  # No transition leaves these states.
    if DECLARED in numbers:
        terminal[state[numbers[DECLARED] > 0]] = True
    keywords: dict[str, Any] = {"states": states, "actions": actions}
    keywords["terminal"] = terminal if terminal.any() else None
    if actions and not numbers.keys() & {"reward", "rate"}:
        notices = [*notices, "the table has no column reward, so every reward is 0."]
    for notice in [*notices, *_lookalikes(found, ends)]:
        warnings.warn(f"{source}: {notice}", stacklevel=4)
    if len(ends):
        text = notice_of_terminal_states([states[s] for s in ends])
        warnings.warn(f"{source}: {text} Nothing leaves them.", TerminalNotice, stacklevel=4)
    if "rate" in numbers:
        available = np.zeros(pairs, bool)
        available[state, action] = True
        rates = Layout((state, action, next_state), numbers["rate"], pairs, is_sparse)
        mdp = from_rates(rates.transition(), available=available, **keywords)
        return mdp if discount is None else mdp.replace(discount=discount)
    if discount is None and "discount" not in numbers:
        discount = usual_discount if "reward" in numbers else 1.0
        if discount is None:
            raise InputError(
                "the table has no discount column. Add one, or give a discount (--discount)."
            )
    if discount is not None:
        as_array("discount", discount)
    probability, (first, pair) = numbers["probability"], pairs_in(state, action)
    require_shared_actions(*pairs, len(first) + len(ends))
    # A state with no rows returns to itself under the first action.
    steps = np.r_[state, ends], np.r_[action, 0 * ends], np.r_[next_state, ends]
    layout = Layout(steps, np.r_[probability, np.ones(len(ends))], pairs, is_sparse)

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
    mdp = MDP(layout.transition(), reward, discount, ends=ending, **keywords)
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
    return mdp


def _lookalikes(found: Transitions, rowless: np.ndarray) -> Iterator[str]:
    """A slip in a next state's name would quietly make a terminal state."""
    if not len(rowless) or found.categories[0]:
        return
    spellings = {spelling_of(found.states[s]): found.states[s] for s in np.unique(found.state)}
    unpadded = {key.lstrip("0"): name for key, name in spellings.items()}
    for number in rowless:
        spelling = spelling_of(name := found.states[number])
        if twin := spellings.get(spelling):
            raise found.fault(
                int(np.argmax(found.next_state == number)),
                f"the next state {name!r} has no rows, but looks like the state {twin!r}. Spell "
                "them alike or, if it is a terminal state of its own, give it a distinct name",
            )
        if twin := unpadded.get(spelling.lstrip("0")):  # 01 and 001 may well be two states.
            yield f"{name!r} has no rows, so it is terminal. Did you mean {twin!r}?"


def table_columns(mdp: MDP) -> dict[str, list[Any]]:
    """Of one model."""
    mdp = jax.device_get(mdp)
    states, actions = labels(mdp.states, mdp.n_states), labels(mdp.actions, mdp.n_actions)
    rows = require_rows(mdp, "A table")
    steps = rows.listing(mdp.available)
    named = zip((states, actions, states), steps[:3], strict=True)
    names = ([known[i] for i in column] for known, column in named)
    paid = mdp._originals.get("reward", mdp.reward)
    reward: Any = paid if paid.shape == rows.probability.shape else mdp.reward
    reward = np.where(reward == UNKNOWN, 0, reward)  # A new terminal state's return has none.
    discount = discount_if_going_on(mdp, as_given=False)
    numbers = (steps.pick(x).astype(float).tolist() for x in (rows.probability, reward, discount))
    columns = dict(zip(_COLUMNS, [*names, *numbers], strict=True))
    if mdp._declared is not None and mdp._declared.any():
        columns[DECLARED] = mdp._declared[steps.state].tolist()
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
    rows = zip(*columns.values(), strict=True)
    actions = labels(mdp.actions, mdp.n_actions)
    if tuple(dict.fromkeys(columns["action"])) == actions:
        return itertools.chain([tuple(columns)], rows)
    # Actions are numbered as they appear. So the first state lists all, and pays −inf for some.
    first = list(itertools.islice(rows, columns["state"].count(state := columns["state"][0])))
    lacking = set(actions) - {row[1] for row in first}
    first += [(state, action, state, 1.0, -np.inf, *first[0][5:]) for action in lacking]
    places = {name: i for i, name in enumerate(actions)}
    return itertools.chain([tuple(columns)], sorted(first, key=lambda row: places[row[1]]), rows)
