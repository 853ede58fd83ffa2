"""Gradient ascent on a claim's error, over admissible models and over its inputs."""

from typing import Any

import numpy as np

from jaxgamma.verification.falsify.judge import WIDTH, Judge, Margin, coordinates, moved_to
from jaxgamma.verification.falsify.trials import Trial

_STEPS, _RATE = 300, 0.25
_MEMORY = 0.9  # Of both of Adam's moments.
_TINY = 1e-100  # Adam's eps. The slope toward a narrow peak can be tiny too.
_ENOUGH = 0.02  # A climb ends this share beyond the tolerance, before its numbers grow ugly.


def choose_starts(margin: Margin, among: np.ndarray) -> np.ndarray:
    """The closest calls of each kind, and samples of every family for variety."""
    ranked = (among[np.argsort(-x[among])] for x in (margin.excess, margin.ratio))
    closest = [np.resize(x, WIDTH // 4) for x in ranked]
    spread = among[np.linspace(0, len(among) - 1, WIDTH // 2).astype(int)]
    return np.concatenate([closest[0], spread, closest[1]])


def climb(judge: Judge, trials: Trial) -> Trial:
    """For each of `WIDTH` starts, the trial on its way at which the claim fared worst.

    The second half climb error over tolerance. The first climb the difference, which on a bound can
    rise just by shrinking the rewards, but which also works at a tolerance of 0. Adam is written
    out in NumPy, because Optax would have to be compiled at every size.
    """
    by_ratio, shapes = np.arange(WIDTH) >= WIDTH // 2, coordinates(trials)
    cuts = np.cumsum([x[0].size for x in shapes])[:-1]

    def flat(arrays: list[Any]) -> np.ndarray:
        return np.hstack([x.reshape(WIDTH, -1) for x in arrays])

    def at(position: np.ndarray) -> Trial:
        pairs = zip(np.split(position, cuts, 1), shapes, strict=True)
        return moved_to(trials, [x.reshape(y.shape).astype(y.dtype) for x, y in pairs])

    position = inside = best = flat(shapes)  # The claim last applied at `inside`.
    excess, mean, square = np.full(WIDTH, -np.inf), 0.0, 0.0
    for step in range(1, _STEPS + 1):
        margin, _, slope = judge.with_slope(at(position), by_ratio)
        applies = np.isfinite(margin.excess)
        enough = excess > _ENOUGH * np.where(margin.scale > 1e-3, margin.scale, 1)
        better = applies & (margin.excess > excess) & ~enough
        excess = np.where(better, margin.excess, excess)
        best = np.where(better[:, None], position, best)
        inside = np.where(applies[:, None], position, inside)

        uphill = np.nan_to_num(flat(slope), posinf=0, neginf=0).clip(-1 / _TINY, 1 / _TINY)
        mean = _MEMORY * mean + (1 - _MEMORY) * uphill
        square = _MEMORY * square + (1 - _MEMORY) * uphill**2
        rate = _RATE * np.cos(np.pi / 2 * (step - 1) / _STEPS) ** 2 / np.sqrt(1 - _MEMORY**step)
        position = inside + rate * mean / (np.sqrt(square) + _TINY)
    tops = at(best)
    return tops._replace(model=judge.with_slope(tops, by_ratio).model)
