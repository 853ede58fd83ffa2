"""Pictures of a model: its matrices as heat maps, and its graph."""

import collections
from typing import Any

import jax.numpy as jnp
import numpy as np
from matplotlib.axes import Axes

from jaxgamma.errors import InputError
from jaxgamma.model.dynamics import discounted, in_full, require_rows
from jaxgamma.model.labels import labels
from jaxgamma.model.mdp import MDP, unchecked
from jaxgamma.model.policy import check_policy, is_deterministic
from jaxgamma.plot.axes import axes, literal, require_one
from jaxgamma.solvers.discounted import evaluation

_NAMED, _NUMBERED = 25, 10  # The most rows or columns that get names, and that get numbers.


def successor(mdp: MDP, policy: Any = None, ax: Axes | None = None) -> Axes:
    """The successor matrix S = (I − M)⁻¹ of one policy. Rows that diverge are grey.

    >>> jg.plot.successor(jg.examples.cliff(), [0, 1, 0]).get_ylabel()
    'from state'
    """
    require_one(mdp)
    ax, visits = axes(ax), np.asarray(evaluation.successor(mdp, policy))
    _heat_map(ax, visits, (mdp.states, mdp.states), "discounted visits", cmap="Blues", vmin=0)
    ax.set(xlabel="to state", ylabel="from state")
    return ax


def discount(mdp: MDP, ax: Axes | None = None) -> Axes:
    """Γ(s,a), blue below 1 and red above, and averaged over s' if it depends on it.

    Unavailable actions are grey.

    >>> jg.plot.discount(jg.examples.slippery_cliff()).get_xlabel()
    'action'
    """
    require_one(mdp)
    unending = unchecked(mdp, terminal=np.zeros(mdp.n_states, bool))
    mean = discounted(unending).apply(jnp.ones(mdp.n_states, mdp.reward.dtype))
    ax, shown = axes(ax), np.where(mdp.available, mean, np.nan)
    reach = max(np.nanmax(np.abs(shown - 1)), 1e-6)
    limits = {"vmin": 1 - reach, "vmax": 1 + reach}
    _heat_map(ax, shown, (mdp.states, mdp.actions), "discount Γ", cmap="RdBu_r", **limits)
    ax.set(xlabel="action", ylabel="state")
    return ax


def _heat_map(
    ax: Axes, values: np.ndarray, names: tuple[Any, Any], title: str, **style: Any
) -> None:
    ax.set_facecolor("0.8")  # It shows through a NaN.
    image = ax.imshow(values, aspect="auto", interpolation="nearest", **style)
    ax.figure.colorbar(image, ax=ax, label=title)
    for axis, given, count in zip((ax.yaxis, ax.xaxis), names, values.shape, strict=True):
        if count <= _NAMED:
            axis.set_ticks(range(count), list(map(literal, labels(given, count))))
    if names[1] and sum(map(len, names[1])) > 40:
        ax.tick_params(axis="x", labelrotation=90)
    if max(values.shape) <= _NUMBERED:
        lightness = image.to_rgba(np.nan_to_num(values))[..., :3].mean(-1)
        for i, j in np.argwhere(np.isfinite(values)):
            colour = "white" if lightness[i, j] < 0.5 else "black"
            ax.text(j, i, f"{values[i, j]:.3g}", ha="center", va="center", color=colour, size=8)


_MAX_STATES, _MAX_ARROWS, _LABELLED = 12, 100, 10
_NODE = 0.2  # A state's radius. The states sit on the unit circle.


def graph(mdp: MDP, policy: Any = None, ax: Axes | None = None) -> Axes:
    """States on a circle, with an arrow for each step that can happen, up to 12 and 100 of them.

    An arrow has its action's colour, and is the thicker the likelier. Up to 10 arrows are labelled
    "R, Γ", after the probability if that is not 1. A policy makes the actions that it never takes
    faint.

    >>> len(jg.plot.graph(jg.examples.slippery_cliff()).get_legend().get_texts())
    2
    """
    require_one(mdp)
    require_rows(mdp, "graph")
    if mdp.n_states > _MAX_STATES:
        raise InputError(f"A graph shows at most {_MAX_STATES} states, not {mdp.n_states}.")
    taken = np.ones(mdp.reward.shape, bool)
    if policy is not None:
        checked = check_policy(mdp, policy)
        if checked.batch_shape:
            raise InputError(f"A graph shows one policy, not a batch {checked.batch_shape}.")
        given = np.asarray(checked.value)
        taken = given[:, None] == np.arange(mdp.n_actions) if is_deterministic(given) else given > 0
    mdp = in_full(mdp)
    transition, reward = np.asarray(mdp.transition), np.asarray(mdp.reward)
    discount = np.asarray(mdp.discount).reshape(*reward.shape, -1)
    discount = np.broadcast_to(discount, transition.shape)
    steps = np.argwhere((transition > 0) & np.asarray(mdp.available)[..., None])
    if len(steps) > _MAX_ARROWS:
        raise InputError(f"A graph shows at most {_MAX_ARROWS} arrows, not {len(steps)}.")

    ax, labelled = axes(ax), len(steps) <= _LABELLED
    places = 1j * np.exp(-2j * np.pi * np.arange(mdp.n_states) / mdp.n_states)
    parallel = collections.Counter[tuple[int, int]]()
    for s, a, t in steps:
        parallel[s, t] += 1
        curve = _curve(places[s], places[t], parallel[s, t])
        chance = "" if transition[s, a, t] == 1 else f"{transition[s, a, t]:.0%}: "
        text = f"{chance}{reward[s, a]:.3g}, {discount[s, a, t]:.3g}"
        style = {"color": f"C{a}", "alpha": 1 if taken[s, a] else 0.35}
        _arrow(ax, curve, text * labelled, 0.3 + 1.4 * transition[s, a, t], **style)
    ring = _NODE * np.exp(2j * np.pi * np.linspace(0, 1, 60))
    for place, name in zip(places, labels(mdp.states, mdp.n_states), strict=True):
        ax.fill((place + ring).real, (place + ring).imag, facecolor="0.94", edgecolor="0.3")
        ax.text(place.real, place.imag, literal(name), ha="center", va="center", size=9)
    actions = labels(mdp.actions, mdp.n_actions)
    lines = [ax.plot([], [], color=f"C{a}")[0] for a in range(len(actions))]
    title = "labels: R, Γ" if labelled else None
    beside: Any = {"loc": "upper left", "bbox_to_anchor": (0.85, 1)}
    ax.legend(lines, map(literal, actions), title=title, frameon=False, **beside)
    ax.margins(0.08)
    ax.set_aspect("equal")
    ax.set_axis_off()
    return ax


def _curve(start: complex, end: complex, number: int) -> np.ndarray:
    """The part outside the states of a cubic curve, which swings wider with each `number`."""
    if start == end:
        reach = 0.5 + 0.35 * number
        handles = start * (1 + reach * np.exp([0.7j, -0.7j]))
    else:
        side = -0.16j * number * (end - start) / abs(end - start)
        handles = start + (end - start) * np.array([1, 2]) / 3 + side * 1.3
    t = np.linspace(0, 1, 200)
    pull = 3 * t * (1 - t) * ((1 - t) * handles[0] + t * handles[1])
    points = (1 - t) ** 3 * start + t**3 * end + pull
    return points[(abs(points - start) > _NODE) & (abs(points - end) > _NODE)]


def _arrow(ax: Axes, curve: np.ndarray, text: str, width: float, **style: Any) -> None:
    ax.plot(curve.real, curve.imag, linewidth=width, **style)
    tip, tail, middle = ((z.real, z.imag) for z in curve[[-1, -4, len(curve) // 2]])
    arrow = {"arrowstyle": "-|>", "shrinkA": 0, "shrinkB": 0, **style}
    ax.annotate("", tip, tail, arrowprops=arrow)
    if not text:
        return
    box = {"facecolor": "white", "edgecolor": "none", "pad": 1}
    ax.text(*middle, text, ha="center", va="center", size=8, bbox=box, **style)
