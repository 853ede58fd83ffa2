"""An undiscounted chain, cut into cycles at one *root* in each closed class. It has no lanes.

Over one cycle, sums are finite even where the chain is periodic, and their ratios are the long-run
means.
"""

from collections.abc import Callable
from typing import NamedTuple

from jaxtyping import Array, Bool, Float

from jaxgamma.linalg.derivative import linear_solve
from jaxgamma.linalg.matrix import Matrix
from jaxgamma.runtime.backend import dot, xp
from jaxgamma.runtime.control import highest, times

FEW_STATES = 96
"""Up to this many states, `count_visits` is faster than any sparse method."""

Vector = Float[Array, " S"]
Linear = Callable[[Vector], Vector]


class Cycles(NamedTuple):
    roots: Bool[Array, " S"]
    until_root: Linear
    """The expected sum from each state until the next root. What it is at a root is not used."""
    over_cycle: Linear
    """At each root, the long-run mean, up to a factor for the class."""
    at_next_root: Linear
    """The expected value at the root that each state comes to."""

    def rate(self, x: Vector, duration: Vector) -> Vector:
        """From each state, the long-run sum of x for each unit of time."""
        length = xp.where(self.roots, self.over_cycle(duration), 1)
        return self.at_next_root(self.over_cycle(x) / length)


class Visits(NamedTuple):
    roots: Bool[Array, " S"]
    before_root: Float[Array, "S S"]
    """The expected visits to each state, now and later, until a root is next reached."""
    next_root: Float[Array, "S S"]
    """The probability that each root is the one reached."""
    sound: Bool[Array, ""]
    """False after an overflow, or an underflow that split a class."""

    def cycles(self) -> Cycles:
        def at_next_root(x: Vector) -> Vector:
            # A mean of equal numbers must be that number, or ties would be lost to rounding.
            reached, x = self.next_root > 0, xp.where(self.roots, x, 0)
            low, high = (s * highest(xp.where(reached, s * x[None], -xp.inf), 1) for s in (-1, 1))
            return xp.clip(dot(self.next_root, x), low, high)

        def summed(x: Vector) -> Vector:
            return dot(self.before_root, x)

        return Cycles(self.roots, summed, summed, at_next_root)

    def long_run(self, start: Vector, duration: Vector) -> Vector:
        """The share of time in each state."""
        each_cycle = dot(start, self.next_root) / dot(self.before_root, duration)
        return dot(each_cycle, self.before_root) * duration


class _Elimination(NamedTuple):
    paths: Float[Array, "S S"]
    """Their weight, where only eliminated states lie on the way."""
    linked: Bool[Array, "S S"]
    """The same, where nothing underflows."""
    left: Bool[Array, " S"]


def count_visits(moves: Float[Array, "S S"]) -> Visits:
    """Elimination that subtracts nothing, so every entry keeps its relative accuracy.

    A pivot is the chance of leaving for the other states left (Grassmann, Taksar and Heyman). The
    largest goes first, so that the root is a state which its class visits often.
    """
    size = len(moves)
    others = ~xp.eye(size, dtype=bool)

    def eliminate(_: Array, old: _Elimination) -> _Elimination:
        leaving = xp.where(old.left[None] & others, old.paths, 0).sum(1)
        k = xp.where(old.left, leaving, 0).argmax()
        goes = old.left[k] & (leaving[k] > 0)
        row = xp.where(goes, old.paths[k] / leaving[k], 0)
        paths = old.paths + old.paths[:, k, None] * row[None]
        linked = old.linked | old.linked[:, k, None] & (goes & old.linked[k])[None]
        return _Elimination(paths, linked, old.left & ~(goes & (xp.arange(size) == k)))

    first = _Elimination(moves, moves > 0, xp.ones_like(moves[0], bool))
    paths, linked, roots = times(size - 1, eliminate, first)
    sound = xp.isfinite(paths).all() & ~(linked & others & roots[:, None] & roots[None]).any()
    arrivals = xp.where(roots[None], paths, 0)
    total = arrivals.sum(1, keepdims=True)
    return Visits(roots, xp.where(roots[None], 0, paths) + ~others, arrivals / total, sound)


def gain_and_bias(cycles: Cycles, reward: Vector, duration: Vector) -> tuple[Vector, Vector]:
    """g = P g and b = r − τ g + P b, where b has a mean of 0 over time in each closed class."""
    gain = cycles.rate(reward, duration)
    bias = xp.where(cycles.roots, 0, cycles.until_root(reward - duration * gain))
    return gain, bias - cycles.rate(duration * bias, duration)


def differentiable_cycles(moves: Matrix, roots: Bool[Array, " S"], like: Vector) -> Cycles:
    """By linear solves, which suit every form of matrix, but lose digits if it mixes slowly."""
    cut = moves.scale(xp.ones_like(like), (~roots).astype(like.dtype))

    def summed(x: Vector) -> Vector:
        return linear_solve(cut, x)

    return Cycles(roots, summed, summed, lambda x: summed(moves.apply(xp.where(roots, x, 0))))


def differentiable_long_run(
    moves: Matrix, roots: Bool[Array, " S"], start: Vector, duration: Vector
) -> Vector:
    ones = xp.ones_like(start)
    cut = moves.scale(ones, ones * ~roots)
    arrivals = moves.transpose().apply(linear_solve(cut, start, transposed=True))
    each_cycle = xp.where(roots, arrivals, 0) / linear_solve(cut, duration)
    return linear_solve(cut, each_cycle, transposed=True) * duration
