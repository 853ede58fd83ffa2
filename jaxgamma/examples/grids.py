"""Gridworlds from text maps. A state's name, such as "r2c3", holds its row and its column."""

import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxgamma.errors import InputError
from jaxgamma.model.mdp import MDP
from jaxgamma.model.transitions import Successors
from jaxgamma.runtime.backend import host, xp
from jaxgamma.runtime.placement import is_concrete

MOVES = {"up": (-1, 0), "right": (0, 1), "down": (1, 0), "left": (0, -1)}
_DENSE_UP_TO = 1024  # States.
_USUAL_DISCOUNT = 0.9


def gridworld(
    layout: str | Sequence[str],
    *,
    slip: float = 0.0,
    reward: float | Mapping[str, float] | None = None,
    discount: float | Mapping[str, float] = _USUAL_DISCOUNT,
    walls: str = "#",
    goals: str = "G",
) -> MDP:
    """A gridworld from a text map, with the actions up, right, down and left.

    Each cell that is not a wall is a state. They are numbered row by row, and named like `"r2c3"`.
    A move into a wall or off the map stays where it is. A step has the reward and the discount of
    the cell that it ends in. Above 1,024 states, the model is sparse. It is differentiable in
    `slip`, and in the numbers of `reward` and `discount`.

    Args:
        layout: The map, as text or as a list of rows, with one character for each cell.
        slip: The probability of moving in one of the three other directions.
        reward: A number, or a dict by character, in which any other character pays 0. By default,
            a goal pays 1.
        discount: A number, or a dict by character, in which any other character has 0.9.
        walls: The characters that are walls.
        goals: The characters that are terminal.

    >>> world = jg.examples.gridworld(["..G", ".#~"], reward={"G": 10, "~": -1})
    >>> print(world.states, jg.solve(world).utility)
    ('r0c0', 'r0c1', 'r0c2', 'r1c0', 'r1c2') [ 9.  10.   0.   8.1 10. ]
    """
    grid = _read_map(layout)
    if is_concrete(slip) and not 0 <= slip <= 1:
        raise InputError(f"slip is {slip}, but it is a probability.")
    is_open = ~np.isin(grid, list(walls))
    if not (size := int(is_open.sum())):
        raise InputError("layout has no cell that is not a wall.")
    cells, kinds, own = np.argwhere(is_open), grid[is_open], np.arange(size)[:, None]
    numbers = np.where(is_open, is_open.cumsum().reshape(grid.shape) - 1, -1)
    numbers = np.pad(numbers, 1, constant_values=-1)
    ahead = numbers[*np.moveaxis(cells[:, None] + 1 + np.array(list(MOVES.values())), -1, 0)]
    is_goal = np.isin(kinds, list(goals))
    index = np.repeat(np.where(ahead < 0, own, ahead)[:, None], 4, 1)
    rows: Any
    with host(is_concrete(slip)):
        astray = xp.asarray(slip, float)
        chances = xp.where(np.eye(4, dtype=bool), 1 - astray, astray / 3)
        chances = xp.broadcast_to(chances, index.shape)
        rows = Successors(index, chances)
        if size <= _DENSE_UP_TO:
            moves = (chances[..., m, None] * (index[..., m, None] == own.T[None]) for m in range(4))
            rows = sum(moves)
            index = np.broadcast_to(own.T, rows.shape)

    def by_step(name: str, given: Any, otherwise: float) -> Any:
        if not isinstance(given, Mapping):
            return float(given) if is_concrete(given) else given
        for kind in given.keys() - set(kinds):
            raise InputError(f"{name} has an entry for {kind!r}, but no open cell is of that kind.")
        distinct, which = np.unique(kinds, return_inverse=True)
        with host(is_concrete(dict(given))):
            by_kind = xp.asarray([given.get(kind, otherwise) for kind in distinct], float)
            return by_kind[which[index]]

    paid = dict.fromkeys(set(goals) & set(kinds), 1.0) if reward is None else reward
    return MDP(
        rows,
        by_step("reward", 0 if isinstance(paid, Mapping) and not paid else paid, 0),
        by_step("discount", discount, _USUAL_DISCOUNT),
        states=[f"r{row}c{column}" for row, column in cells],
        actions=MOVES,
        terminal=is_goal if is_goal.any() else None,
    )


def _read_map(layout: str | Sequence[str]) -> np.ndarray:
    lines = textwrap.dedent(layout).splitlines() if isinstance(layout, str) else list(layout)
    filled = [i for i, line in enumerate(lines) if line]
    lines = lines[filled[0] : filled[-1] + 1] if filled else [""]
    for number, line in enumerate(lines):
        if len(line) != len(lines[0]):
            raise InputError(
                f"Row {number} of layout has {len(line)} cells, but row 0 has {len(lines[0])}."
            )
    return np.array([list(line) for line in lines], "U1")


def cells_of(mdp: MDP) -> np.ndarray | None:
    """The row and the column of each state, if the model is a gridworld."""
    found = [re.fullmatch(r"r([0-9]{1,4})c([0-9]{1,4})", name) for name in mdp.states or [""]]
    return np.array([x.groups() for x in found if x], int) if all(found) else None


def four_rooms() -> MDP:
    """The four rooms of Sutton, Precup and Singh (1999), with no reward and a discount of 0.9.

    A move goes as meant with probability 2/3. Give it a task with `replace(reward=...)`.

    >>> jg.examples.four_rooms().n_states
    104
    """
    layout = """
        .....#.....
        .....#.....
        ...........
        .....#.....
        .....#.....
        #.####.....
        .....###.##
        .....#.....
        .....#.....
        ...........
        .....#.....
    """
    return gridworld(layout, slip=1 / 3)
