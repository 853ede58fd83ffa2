"""A utility or a policy, on a grid."""

import math
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes

from jaxgamma.errors import InputError
from jaxgamma.examples.grids import MOVES, cells_of
from jaxgamma.model.labels import labels
from jaxgamma.model.mdp import MDP
from jaxgamma.model.policy import is_deterministic
from jaxgamma.model.solutions import in_order_of, is_solution
from jaxgamma.plot.axes import axes, literal, require_one
from jaxgamma.solvers.discounted.solve import solve

_MOST_ACTIONS = 20  # That have colours of their own.


def grid(
    mdp: MDP, values: Any = None, shape: Sequence[int] | None = None, ax: Axes | None = None
) -> Axes:
    """Utilities as colours, and the policy of a gridworld as arrows.

    Walls, NaN, an infinity and a terminal state's action are grey.

    Args:
        mdp: A model from `examples.gridworld`, or one whose states are numbered row by row.
        values: A solution, a utility `[S]`, or integer actions `[S]`. The default is `solve(mdp)`.
        shape: The rows and columns. A gridworld does not need it.
        ax: The axes to draw on.

    >>> jg.plot.grid(jg.examples.gridworld(["..G", ".#."])).get_xlabel()
    'column'
    """
    require_one(mdp)
    cells, shape = _cells_and_shape(mdp, shape)
    values, actions = solve(mdp) if values is None else values, None
    if is_solution(values):
        values = in_order_of(mdp, values, "values")
        policy = np.asarray(values.policy)
        values, actions = values[0], policy if is_deterministic(policy) else policy.argmax(-1)
    if (values := np.asarray(values)).shape != (mdp.n_states,):
        raise InputError(f"values of shape {values.shape} do not fit {mdp.n_states} states.")
    ax, is_policy, count = axes(ax), values.dtype.kind in "iu", mdp.n_actions
    hidden = (values < 0) | np.asarray(mdp.terminal) if is_policy else ~np.isfinite(values)
    shown = np.ma.masked_all(shape, values.dtype)
    shown[*cells.T] = np.ma.masked_array(values, hidden)
    if mdp.actions == tuple(MOVES) and (actions := values if is_policy else actions) is not None:
        moving = (actions >= 0) & ~np.asarray(mdp.terminal)
        down, right = 0.6 * np.array(list(MOVES.values()))[actions[moving]].T
        arrows: Any = {"angles": "xy", "scale_units": "xy", "scale": 1, "pivot": "middle"}
        ax.quiver(*cells[moving].T[::-1], right, down, color="w", ec="k", lw=0.5, **arrows)
    ax.set_facecolor("0.8")
    ax.set(xlabel="column", ylabel="row")
    style: dict[str, Any] = {"aspect": "auto", "interpolation": "nearest"}
    if not is_policy or count > _MOST_ACTIONS:
        image = ax.imshow(shown, **style)
        ax.figure.colorbar(image, ax=ax, label="action" if is_policy else "utility")
        return ax
    palette = matplotlib.colormaps["tab10" if count <= 10 else "tab20"]
    colours = matplotlib.colors.ListedColormap(palette(np.arange(count)))
    image = ax.imshow(shown, cmap=colours, vmin=-0.5, vmax=count - 0.5, **style)
    bar = ax.figure.colorbar(image, ax=ax, label="action")
    bar.set_ticks(range(count), labels=list(map(literal, labels(mdp.actions, count))))
    return ax


def _cells_and_shape(mdp: MDP, shape: Sequence[int] | None) -> tuple[np.ndarray, tuple[int, ...]]:
    if shape is not None:
        if len(shape) != 2 or math.prod(shape) != mdp.n_states:
            raise InputError(f"A grid of {tuple(shape)} does not fit {mdp.n_states} states.")
        return np.argwhere(np.ones(shape)), tuple(shape)
    if (cells := cells_of(mdp)) is None:
        raise InputError("This model is not from examples.gridworld, so give its shape.")
    return cells, tuple(cells.max(0) + 1)
