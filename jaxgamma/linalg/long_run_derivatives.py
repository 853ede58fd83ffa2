"""The long run of a chain, by solves that can be differentiated."""

from jaxtyping import Array, Bool

from jaxgamma.linalg.derivative import linear_solve
from jaxgamma.linalg.long_run import Cycles, Vector
from jaxgamma.linalg.matrix import Matrix
from jaxgamma.runtime.backend import xp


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
