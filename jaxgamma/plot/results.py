"""Pictures of what was computed."""

import collections
import itertools
import math
from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes

from jaxgamma.errors import InputError
from jaxgamma.fitting.fit import Fit
from jaxgamma.model.labels import labels
from jaxgamma.model.mdp import MDP
from jaxgamma.plot.axes import axes, literal, require_one
from jaxgamma.solvers.optimizing import value_gap
from jaxgamma.verification.run.report import Report
from jaxgamma.verification.run.stream import Stream, largest_radii

_INSTANCES, _POLICIES = 3000, 256
_FLOOR, _CEILING = 1e-8, 1e4


def verification_error(report: Report, ax: Axes | None = None) -> Axes:
    """Error over tolerance against conditioning, about 1/(1 − ρ). Above the line is a violation.

    It shows the first 3,000 instances, and each claim's worst as a star. Ratios beyond the axis,
    such as 0, lie on its edge.

    >>> def bounded(model, key):
    ...     return jg.Check(model.discount.max(), 3)
    >>> report = jg.verify(bounded, instances=100, n_states=3, n_actions=2)
    >>> jg.plot.verification_error(report).get_ylabel()
    'error / tolerance'
    """
    ax, points = axes(ax), _errors_by_conditioning(report, _INSTANCES)
    measured = all(np.isfinite(x[0]).any() for x in points.values())
    for i, (name, (conditioning, ratio)) in enumerate(points.items()):
        # A policy that diverges has no conditioning, and lies on the right edge.
        x = np.fmin(conditioning, 1e16) if measured else np.arange(len(ratio))
        y = np.clip(ratio, _FLOOR, _CEILING)
        style: dict[str, Any] = {"color": f"C{i}", "linestyle": "none"}
        ax.plot(x, y, ".", markersize=3, alpha=0.4, rasterized=True, **style)
        ax.plot(x[-1:], y[-1:], "*", markersize=10, markeredgecolor="black", **style, zorder=3)
        ax.plot([], [], "o", label=" " + literal(name), **style)
    ax.axhline(1, color="black", linestyle="--", linewidth=1, label=" tolerance")
    ax.set(yscale="log", ylabel="error / tolerance", xscale="log" if measured else "linear")
    ax.set_xlabel("conditioning, about 1 / (1 − ρ)" if measured else "instance")
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False, fontsize=9)
    return ax


def value_against_utility(
    mdp: MDP, gamma: float, ax: Axes | None = None, *, policies: Any = None
) -> Axes:
    """Each prospect's value in the optimizing MDP against its utility, with reversals marked.

    A prospect is a state and a policy. Red lines join pairs that the value ranks the wrong way
    round: for each prospect, the pair with the largest reversal.

    Args:
        mdp: One model.
        gamma: The optimizing MDP's γ.
        ax: Where to draw.
        policies: `[P,S]` or `[P,S,A]`. By default the deterministic ones, or 256 drawn from them.

    >>> jg.plot.value_against_utility(jg.examples.cliff(), 0.9).get_xlabel()
    'utility'
    """
    require_one(mdp)
    policies = _deterministic(mdp) if policies is None else np.asarray(policies)
    gap = jax.vmap(lambda policy: value_gap(mdp, policy, gamma))(policies)
    ax, utility, value = axes(ax), np.asarray(gap.utility), np.asarray(gap.value)
    if np.isnan(value).all():
        raise InputError("This model has no optimum, so no optimizing MDP. See jaxgamma.solve.")
    for s, name in enumerate(labels(mdp.states, mdp.n_states)):
        label = "from " + literal(name) if mdp.n_states <= 8 else None
        ax.plot(utility[:, s], value[:, s], "o", markersize=5, alpha=0.8, label=label, zorder=3)
    points = np.unique(np.stack([utility.ravel(), value.ravel()], 1), axis=0)
    points = points[np.isfinite(points).all(1)]
    points = points[:: -(-len(points) // 2048)]
    ahead = points[:, None] - points
    reversal = np.minimum(ahead[..., 0], -ahead[..., 1])
    clear = reversal.max(1) > np.finfo(points.dtype).eps ** 0.5 * np.abs(points).max()
    if clear.any():
        pairs = np.stack([points, points[reversal.argmax(1)], np.nan * points], 1)[clear]
        faint = min(1, max(0.1, 20 / clear.sum()))
        ax.plot(*pairs.reshape(-1, 2).T, color="red", linewidth=1, alpha=faint, label="reversal")
    corner = (float(points.max()),) * 2
    ax.axline(corner, slope=1, color="0.6", linestyle="--", linewidth=1, label="value = utility")
    ax.set(xlabel="utility", ylabel=f"value at γ = {gamma:g}")
    ax.legend(fontsize=9)
    return ax


def _deterministic(mdp: MDP) -> np.ndarray:
    choices = [np.flatnonzero(row) for row in np.asarray(mdp.available)]
    if math.prod(map(len, choices)) <= _POLICIES:
        return np.array(list(itertools.product(*choices)))
    rng = np.random.default_rng(0)
    return np.stack([rng.choice(actions, _POLICIES) for actions in choices], 1)


def fit_progress(fit: Fit, ax: Axes | None = None) -> Axes:
    """The loss at each step, with a line for each fit of a batch.

    >>> chain = jg.tabular(np.ones((1, 1, 1)), discount="constant")
    >>> found = jg.fit(chain, lambda mdp: (mdp.discount.sum() - 0.9) ** 2)
    >>> jg.plot.fit_progress(found).get_ylabel()
    'loss'
    """
    ax, history = axes(ax), np.asarray(fit.history)
    history = history.reshape(-1, history.shape[-1])[:, : int(np.max(fit.steps)) + 1]
    ax.plot(history.T, color="C0", alpha=max(0.1, len(history) ** -0.5))
    spans_decades = history.min() >= 0 and history.max() > 100 * history.min()
    ax.set(xlabel="step", ylabel="loss", yscale="log" if spans_decades else "linear")
    ax.locator_params(axis="x", integer=True)
    return ax


_MOST_LINES = 10  # Matplotlib has so many distinct colours.


def trace(mdp: MDP, distribution: Any, ax: Axes | None = None) -> Axes:
    """A cohort trace `[steps+1,S]`, as `distribution` gives it: a line for each state.

    With more than ten states it is a heat map.

    >>> cliff = jg.examples.slippery_cliff()
    >>> jg.plot.trace(cliff, jg.distribution(cliff, "stay", "high", 10)).get_xlabel()
    'step'
    """
    require_one(mdp)
    shares = np.asarray(distribution)
    if shares.ndim != 2 or shares.shape[1] != mdp.n_states:
        raise InputError(f"distribution has shape {shares.shape}, not [steps + 1, {mdp.n_states}].")
    ax = axes(ax)
    if mdp.n_states > _MOST_LINES:
        image = ax.imshow(shares.T, aspect="auto", origin="lower", cmap="Blues", vmin=0)
        ax.figure.colorbar(image, ax=ax, label="share of the cohort")
        ax.set(xlabel="step", ylabel="state")
        return ax
    ax.legend(ax.plot(shares), list(map(literal, labels(mdp.states, mdp.n_states))))
    ax.set(xlabel="step", ylabel="share of the cohort", ylim=(0, None))
    return ax


def _errors_by_conditioning(report: Report, count: int) -> dict[str, np.ndarray]:
    """Each claim's conditioning and error over tolerance, `[2,N]`, with its worst instance last.

    A run keeps only counts, so a sample of its instances is drawn again.
    A user's claim has no policy to measure, so its conditioning is 1/(1 − ρ) for the largest radius
    of the model, or NaN where the model is not one admissible MDP.
    """
    points = collections.defaultdict(list)
    worst = {}
    with jax.enable_x64(True):
        for part in report._parts:
            stop = min(part.instances, -(-count // len(report._parts)))
            for stream in part.streams:
                first = _examine(stream, report.seed, 0, stop)
                for row, (name, _) in enumerate(stream.claims):
                    points[name].append(first[:, row])
                    index = report[name].worst_index
                    if index is not None and 0 <= (index := index - part.start) < part.instances:
                        start = index - index % stream.share
                        worst[name] = _examine(stream, report.seed, start, index + 1)[:, row, -1:]
    return {
        name: np.concatenate([*points[name], *([worst[name]] if name in worst else [])], axis=1)
        for name in report
        if not report._statements[name].expected_to_fail
    }


def _examine(stream: Stream, seed: int, start: int, stop: int) -> np.ndarray:
    chunks = [
        (np.stack([properties.conditioning for properties in chunk.properties]), chunk.ratio)
        for chunk in stream.chunks(seed, start, stop)
    ]
    found = np.concatenate([np.stack(chunk) for chunk in chunks], axis=2)
    unmeasured = np.isnan(found[0]).all(1)
    if unmeasured.any():
        radius = largest_radii(stream, seed, start, stop)
        found[0, unmeasured] = 1 / np.where(radius < 1, 1 - radius, np.nan)
    return found
