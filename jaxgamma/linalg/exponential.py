"""exp(Q t) for a generator Q, and its integral over time.

A dense exponential is found for a short time, and then squared. Every term is a product of numbers
that are not negative, so rates that differ by many orders of magnitude lose no digits.

A large sparse one is never formed. If it has few jumps to follow, they are followed. Otherwise it
takes long implicit steps, whose cost does not depend on how fast the fastest jumps are.
"""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float

from jaxgamma.runtime.backend import dot, stop_gradient, xp
from jaxgamma.runtime.control import scan, when

_TERMS = 18  # Of the series for a time in which the fastest state expects half a jump.
_MOST_SQUARINGS = 80
_MOST_WORK = 3 * 10**7  # Expected jumps times entries, for a method that follows every jump.
_MOST_TRIES, _NEGLIGIBLE = 256, 1e-20  # In one piece of time; and as a share of its result.
_SQUARED_UP_TO = 200  # States. A stiff sparse generator of this size is solved as a dense one.
_ORDER, _MOST_STEPS, _AGREEMENT = 5, 2**12, 1e-10  # Of the implicit steps.


def by_squaring(
    rates: Float[Array, "N N"], leak: Float[Array, " N"], paid: Float[Array, " N"], time: Array
) -> tuple[Float[Array, "N N"], Float[Array, " N"]]:
    """exp(Q t), and ∫ exp(Q s) ds times `paid`. The rows of Q sum to minus the `leak`."""
    # What leaks goes to one more state, so that every row of the exponential sums to 1.
    identity, paid = xp.eye(len(rates) + 1, dtype=rates.dtype), xp.pad(paid, (0, 1))
    with_an_exit = xp.pad(xp.concatenate([rates, leak[:, None]], 1), ((0, 1), (0, 0)))
    rates = xp.where(identity > 0, 0, with_an_exit)
    fastest = stop_gradient(xp.abs(rates).sum(1).max())
    fastest = xp.where(fastest > 0, fastest, 1)
    # The process that tries a jump at the fastest rate from every state, and often stays.
    jump = rates / fastest + identity * (1 - rates.sum(1, keepdims=True) / fastest)
    squarings = xp.ceil(xp.log2(xp.maximum(2 * fastest * stop_gradient(time), 1)))
    tries = fastest * time * 2**-squarings

    def add_term(x: tuple[Array, Array], k: Array) -> tuple[tuple[Array, Array], None]:
        moves = identity + tries / k * dot(jump, x[0])
        return (moves, paid + tries / (k + 1) * (dot(jump, x[1]) - x[1])), None

    def square(x: tuple[Array, Array], number: Array) -> tuple[tuple[Array, Array], None]:
        def doubled() -> tuple[Array, Array]:
            moves = dot(x[0], x[0])
            total = moves.sum(1, keepdims=True)  # If it grows, this sum has lost its digits.
            return moves / xp.where((leak >= 0).all(), total, 1), x[1] + dot(*x)

        return when(number < squarings, doubled, x), None

    orders = np.arange(_TERMS, 0, -1, dtype=rates.dtype)
    moves, mean = scan(add_term, (identity + 0 * jump, paid + 0 * jump[0] * tries), orders)[0]
    short = moves / moves.sum(1, keepdims=True), mean * tries / fastest
    moves, total = scan(square, short, np.arange(_MOST_SQUARINGS, dtype=rates.dtype))[0]
    too_long = xp.where(squarings > _MOST_SQUARINGS, xp.nan, 0).astype(rates.dtype)
    return moves[:-1, :-1] + too_long, total[:-1] + too_long


class _Factored(NamedTuple):
    """A matrix as a product, in which fast flows cancel before slow ones are added to them."""

    left: Any
    right: Any


def _generator(rates: Any) -> _Factored:
    """With a row of `right` for each two states that are joined by a jump."""
    from scipy import sparse  # Small models do not wait for SciPy.

    low, high = sparse.triu(rates + rates.T, 1).nonzero()
    places, shape = (np.tile(np.arange(len(low)), 2), np.r_[low, high]), (len(low), rates.shape[0])
    flows = np.r_[rates[low, high], -rates[high, low]] if len(low) else np.zeros(0)
    differences = sparse.csr_array((np.repeat([-1.0, 1.0], len(low)), places), shape)
    return _Factored(sparse.csr_array((flows, places), shape).T, differences)


def sparse_forward(rates: Any, start: np.ndarray, times: np.ndarray) -> np.ndarray:
    """start·exp(Q t) for each time, or NaN. `rates` is a SciPy matrix."""
    left, right = _generator(rates)
    if _is_small_and_stiff(rates, times):
        dense, zeros = rates.toarray(), 0 * start
        return np.array([start @ by_squaring(dense, zeros, zeros, t)[0] for t in times])
    return np.maximum(_advanced(_Factored(right.T, left.T), start, times), 0)


def sparse_backward(rates: Any, leak: Any, paid: Any, final: Any, times: np.ndarray) -> np.ndarray:
    """The total of `paid` up to each time, and of `final` then; or NaN."""
    from scipy import sparse

    if _is_small_and_stiff(rates, times):
        each = (by_squaring(rates.toarray(), leak, paid, t) for t in times)
        return np.array([moves @ final + total for moves, total in each])
    (left, right), size = _generator(rates), len(paid)
    # One more state has a constant utility, through which the reward comes in.
    scale = np.abs(paid).max() * times.max() or 1
    left = sparse.hstack([left, sparse.diags_array(-leak), (paid / scale)[:, None]])
    left = sparse.vstack([left, sparse.csr_array((1, left.shape[1]))])
    right = sparse.hstack([right, sparse.csr_array((right.shape[0], 1))])
    right = sparse.vstack([right, sparse.eye_array(size + 1)])
    return _advanced(_Factored(left.tocsr(), right.tocsr()), np.r_[final, scale], times, size)


def _work(matrix: Any, time: float) -> float:
    return abs(matrix).sum(1).max(initial=0) * time * (matrix.nnz + 10**3)


def _is_small_and_stiff(rates: Any, times: np.ndarray) -> bool:
    return rates.shape[0] <= _SQUARED_UP_TO and _work(rates, times.max()) > _MOST_WORK


def _advanced(
    factors: _Factored, now: Any, times: np.ndarray, size: int | None = None
) -> np.ndarray:
    """The solution of dx/dt = A x, from each time to the next. Its first `size` entries count."""
    matrix = (factors.left @ factors.right).tocsc()
    ordered, places = np.unique(times, return_inverse=True)
    # The factors of a matrix with long rows are full, and then cost more than many jumps do.
    allowed, found = _MOST_WORK * max(1, (matrix.nnz / len(now)) ** 2 / 4), []
    for gap in np.diff(ordered, prepend=0):
        if np.isfinite(now).all() and gap:
            if _work(matrix, gap) <= allowed:
                now = _jump_by_jump(gap * matrix, now)
            else:
                now = _implicitly(factors, matrix, now, gap, size)
        found.append(now[:size])
    return np.array(found)[places]


def _jump_by_jump(matrix: Any, now: Any) -> Any:
    """exp(A)·now, as a mean over the Poisson number of jumps that are tried at the fastest rate.

    SciPy's `expm_multiply` would draw from NumPy's global generator, and change a user's numbers.
    """
    from scipy import sparse

    rate = max(abs(matrix.diagonal()).max(), 1)
    jump = (matrix / rate + sparse.eye_array(len(now))).tocsr()
    pieces = math.ceil(rate / _MOST_TRIES)
    tries = rate / pieces
    for _ in range(pieces):
        now = term = now * math.exp(-tries)
        for count in itertools.count(1):
            now = now + (term := jump @ term * (tries / count))
            if count > tries and not abs(term).max() > _NEGLIGIBLE * abs(now).max():
                break
    return now


def _implicitly(factors: _Factored, matrix: Any, start: Any, time: float, size: int | None) -> Any:
    """By Padé's approximation in more and more steps, until two answers agree."""
    from scipy import sparse
    from scipy.sparse.linalg import splu

    poles, residues = _pade()
    last, steps = np.full_like(start, np.nan), 2
    while steps <= _MOST_STEPS:
        gap, now = time / steps, start
        identity = sparse.eye_array(len(start))
        solves = [splu((gap * matrix - p * identity).tocsc()).solve for p in poles]

        def refined(solve: Any, pole: complex, b: Any, gap: float = gap) -> Any:
            """The factors have lost the slow rates' digits, which the residual still has."""
            x = solve(b + 0j)
            for _ in range(12):
                x += (change := solve(b + pole * x - gap * (factors.left @ (factors.right @ x))))
                if abs(change).max() <= 1e-14 * abs(x).max():
                    break
            return x

        for _ in range(steps):
            terms = zip(residues, solves, poles, strict=True)
            now = sum((r * refined(solve, pole, now)).real for r, solve, pole in terms)
        if abs(now - last)[:size].max() <= _AGREEMENT * abs(now[:size]).max():
            return now
        last, steps = now, 2 * steps
    return np.full_like(start, np.nan)


def _pade() -> tuple[np.ndarray, np.ndarray]:
    """exp(z) is about the real part of Σ residue / (z − pole). Like exp, that is 0 at −∞."""

    def polynomial(degree: int, sign: int) -> Any:
        orders = range(degree + 1)
        terms = (math.comb(degree, k) / math.perm(2 * _ORDER - 1, k) * sign**k for k in orders)
        return np.polynomial.Polynomial(list(terms))

    above, below = polynomial(_ORDER - 1, 1), polynomial(_ORDER, -1)
    poles = below.roots()
    poles = poles[poles.imag >= 0]
    residues = above(poles) / below.deriv()(poles) * np.where(poles.imag > 0, 2, 1)
    return poles, residues / (-residues / poles).real.sum()  # So that no probability is lost.
