"""Σ Mᵗ b for a matrix that is known only by its products. It has no lanes.

Each state's residual is held to its own |b| + M|x|, never to a norm, in which one huge reward would
hide every ordinary state. BiCGSTAB proposes a correction for the residuals that still fail, which
is kept only if those computed here are then smaller. Where it makes little headway, as on a long
ring, plain sweeps x ← b + M x follow, which converge whenever the series does. Both get twice the
budget each turn, so the cost stays within a small multiple of the better method's.

Neither verdict rests on a solver's word. A positive x with M x < x proves convergence, and a
non-negative x with M x ≥ x proves that the states where it is positive diverge.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxgamma.linalg.matrix import SINGULAR, Cause, Series, size_floor
from jaxgamma.runtime.backend import certainly, dot, xp
from jaxgamma.runtime.control import either, norm, repeat, scan, times, when

Vector = Float[Array, " S"]
Product = Callable[[Vector], Vector]

_FIRST_BUDGET = 64
_ROUGH = 0.05  # Sizes only set tolerances and prove convergence, so this residual will do.
_HEADWAY = 0.01  # BiCGSTAB goes on alone while a turn shrinks the residual by this factor.
_LEVEL = 1.1  # Horizons within this factor of one another are as good as constant.
_HORIZON, _SIZE, _SPREAD, _TOTAL = range(4)


class _Krylov(NamedTuple):
    x: Vector
    residual: Vector
    direction: Vector
    rho: Float[Array, ""]
    steps: Int[Array, ""]


def approximate(
    matrix: Product, b: Vector, reduction: Array | float, iterations: Array | int, tail: Array
) -> Vector:
    """Roughly (I − M)⁻¹ b, by BiCGSTAB, unchecked.

    If every row sums to about γ, a `tail` of γ/(1 − γ) removes that eigenvalue, which on a model
    that mixes fast is the only one near 1. Otherwise it is 0.
    """

    def product(y: Vector) -> Vector:
        shift = tail * y.mean()
        return matrix(y + shift) - shift

    size = xp.maximum(norm(b), xp.finfo(b.dtype).tiny)
    b = b / size
    start = dot(b, b)

    def ratio(above: Array, below: Array) -> Array:
        return xp.where(below != 0, above / below, 0)

    def step(old: _Krylov) -> _Krylov:
        image = old.direction - product(old.direction)
        slope = dot(b, image)
        alpha = ratio(old.rho, slope)
        half = old.residual - alpha * image
        second = half - product(half)
        omega = ratio(dot(second, half), dot(second, second))
        residual = half - omega * second
        rho = dot(b, residual)
        direction = residual + ratio(rho, slope * omega) * (old.direction - omega * image)
        x = old.x + alpha * old.direction + omega * half
        return _Krylov(x, residual, direction, rho, old.steps + 1)

    def running(state: _Krylov) -> Array:
        large = dot(state.residual, state.residual) > reduction**2 * start
        return large & (state.rho != 0) & (state.steps < iterations)

    y = repeat(running, step, _Krylov(xp.zeros_like(b), b, b, start, xp.int32(0))).x
    return size * (y + tail * y.mean())


class _System(NamedTuple):
    """x = b + M x, to be solved until |residual| ≤ slack + share·M|x| in every state."""

    product: Product
    reaching: Callable[[Array], Array]
    b: Vector
    slack: Vector
    share: Array
    positive: Bool[Array, ""]
    """Whether x must also be above zero."""
    unit: Vector
    """BiCGSTAB works in these units, in which no row of M sums to more than 1."""
    unpaid: Bool[Array, " S"]
    at_rest: Vector
    """x in the states that can reach only unpaid ones."""
    singular: Array
    max_sweeps: int


class _Solve(NamedTuple):
    x: Vector
    failing: Vector
    """The residual where it is too large, and zero elsewhere."""
    allowed: Vector
    failed: Bool[Array, " S"]
    """States whose series fails. They are cut off, and hold zeros."""
    worthless: Bool[Array, " S"]
    """States known never to be paid. They are set, as iterating down to zero takes for ever."""
    cause: Int[Array, ""]
    power: Vector
    budget: Int[Array, ""]


class _Known(NamedTuple):
    horizon: Vector
    previous: Vector
    """The last stage's result."""
    failed: Bool[Array, " S"]
    worthless: Bool[Array, " S"]
    cause: Int[Array, ""]


def sum_iteratively(
    product: Product,
    reaching: Callable[[Array], Array],
    b: Vector,
    magnitude: Vector,
    guess: Series,
    eta: Array,
    max_sweeps: int,
) -> Series:
    """The series.

    `reaching` widens a set of states to all that lead there. `eta` is the rounding of one product.
    """
    unpaid, floor = (b == 0) & (magnitude == 0), size_floor(b.dtype)
    ones, magnitude, eps = xp.ones_like(b), magnitude + floor, xp.finfo(b.dtype).eps
    singular = xp.maximum(SINGULAR * eps, 2 * eta)
    flat = 1 / (ones - product(ones)).mean()  # The horizon, if the discount is constant.
    flat = xp.where((flat >= 1) & (flat * singular < 1), flat, 1)

    # The horizon, the size, the spread and the total share one loop, which saves compiling.
    def stage(known: _Known, number: Array) -> tuple[_Known, Vector]:
        def by_stage(*options: Array) -> Array:
            stages = [number == i for i in (_HORIZON, _SIZE, _SPREAD)]
            return xp.select(stages, options[:3], options[3])

        right = by_stage(ones, magnitude, known.previous, b)
        slowness = xp.where(guess.size > 0, guess.spread / guess.size, known.horizon)
        start = by_stage(flat * ones, guess.size, known.previous * slowness, guess.total)
        longest_unpaid = xp.where(unpaid, known.horizon, 1).max()
        system = _System(
            product,
            reaching,
            right,
            slack=xp.where(number == _TOTAL, 0.5 * eta * magnitude, _ROUGH * right),
            share=by_stage(eta, xp.maximum(eta, _ROUGH / known.horizon.max()), eta, 0.5 * eta),
            positive=number != _TOTAL,
            unit=xp.where(known.failed, 1, known.horizon),
            unpaid=unpaid & (number != _HORIZON),
            at_rest=floor * known.horizon * by_stage(ones, ones, longest_unpaid * ones, 0 * ones),
            singular=singular,
            max_sweeps=max_sweeps,
        )
        found = _solve(system, xp.where(xp.isfinite(start), start, 0), known)
        too_near_one = (number == _SPREAD) & (found.x * singular > known.previous)
        suspect = found.failed | too_near_one
        failed = when(too_near_one.any(), lambda: reaching(suspect), found.failed)
        # Long rows round too much to solve near a radius of 1, which is no proof of reaching it.
        unproved = (too_near_one & ~(found.x * SINGULAR * eps > known.previous)).any()
        cause = xp.where(unproved, xp.maximum(found.cause, xp.int32(Cause.UNSOLVED)), found.cause)
        horizon = xp.where(number == _HORIZON, found.x, known.horizon)
        return _Known(horizon, found.x, failed, found.worthless, cause), found.x

    none = xp.zeros_like(b, bool)
    nothing = _Known(ones, ones, none, none, xp.zeros_like(b[0], xp.int32))
    known, (_, size, spread, total) = scan(stage, nothing, np.arange(4, dtype=np.int32))
    return Series(total, xp.maximum(size, xp.abs(total)), spread, known.failed, known.cause)


def _measured(system: _System, state: _Solve, x: Vector) -> _Solve:
    x = xp.where(state.failed, 0, xp.where(state.worthless, system.at_rest, x))
    image = system.product(x)
    size = image if certainly(lambda: x.min() >= 0) else system.product(xp.abs(x))
    residual, allowed = system.b + image - x, system.slack + system.share * size
    settled = state.failed | state.worthless
    passes = settled | (xp.abs(residual) <= allowed) & (allowed < xp.inf)
    # In a rough solve, correcting some states would tip over others that only just pass.
    close = system.positive & ~passes.all() & ~settled & (2 * xp.abs(residual) > allowed)
    return state._replace(x=x, failing=xp.where(passes & ~close, 0, residual), allowed=allowed)


def _is_solved(system: _System, state: _Solve) -> Array:
    return (state.failing == 0).all() & (state.failed | (state.x > 0) | ~system.positive).all()


def _excess(system: _System, state: _Solve) -> Array:
    return norm(state.failing / system.unit)


def _solve(system: _System, start: Vector, known: _Known) -> _Solve:
    def turn(state: _Solve) -> _Solve:
        corrected = _correct(system, state)
        shrunk = _excess(system, corrected) < _HEADWAY * _excess(system, state)
        headway = _is_solved(system, corrected) | shrunk
        return when(~headway, lambda: _persist(system, corrected), corrected)

    power, budget = xp.ones_like(start), xp.int32(_FIRST_BUDGET)
    first = _Solve(start, start, start, known.failed, known.worthless, known.cause, power, budget)
    return repeat(lambda state: ~_is_solved(system, state), turn, _measured(system, first, start))


def _correct(system: _System, state: _Solve) -> _Solve:
    unit, excess, settled = system.unit, _excess(system, state), state.failed | state.worthless
    wanted = 0.1 * xp.where(settled, xp.inf, state.allowed / unit).min() / excess
    change = approximate(
        lambda x: xp.where(settled, 0, system.product(unit * x)) / unit,
        state.failing / unit,
        xp.clip(wanted, system.singular, 0.1 * _HEADWAY),
        state.budget // 2,
        xp.where((unit.max() < _LEVEL * unit.min()) & ~state.worthless.any(), unit.mean() - 1, 0),
    )
    corrected = _measured(system, state, state.x + unit * change)
    return either(_excess(system, corrected) < excess, corrected, state)


def _persist(system: _System, state: _Solve) -> _Solve:
    """Look for divergence and for states that are worth exactly zero, and sweep."""

    def cut(x: Vector) -> Vector:
        return xp.where(state.failed, 0, x)

    def alive(x: Vector) -> Vector:
        return cut(system.product(x))

    def lazy_power(_: Array, power: Vector) -> Vector:
        power = power + alive(power)  # Staying put half of the time removes any period.
        return power / xp.maximum(power.max(), xp.finfo(power.dtype).tiny)

    def mark_divergent(found: Array, x: Vector) -> tuple[Array, None]:
        return found | _self_sustaining(alive, cut(x), state.budget), None

    power = times(state.budget // 2, lazy_power, cut(state.power))
    suspects = xp.stack([-state.x, state.x, xp.ones_like(power), power])
    divergent = scan(mark_divergent, xp.zeros_like(state.failed), suspects)[0]
    sweeps = xp.where(divergent.any(), 0, 2 * state.budget)
    worthless = state.worthless | _never_paid(system, state.budget)
    x = xp.where(worthless, system.at_rest, state.x)
    x = times(sweeps, lambda _, x: cut(system.b + system.product(x)), x)
    overflow = ~xp.isfinite(x)
    exhausted = ~divergent.any() & (state.budget > system.max_sweeps)
    cause = xp.where(overflow.any(), Cause.OVERFLOW, state.cause)
    cause = xp.where(exhausted, Cause.UNSOLVED, cause)
    moved = state._replace(
        failed=system.reaching(state.failed | divergent | overflow) | exhausted,
        worthless=worthless,
        cause=cause.astype(xp.int32),
        power=power,
        budget=xp.where(divergent.any(), state.budget, 2 * state.budget),
    )
    return _measured(system, moved, x)


class _Pruning(NamedTuple):
    kept: Bool[Array, " S"]
    settled: Bool[Array, ""]
    steps: Int[Array, ""]


def _pruned(stays: Callable[[Array], Array], start: Array, most_steps: Array) -> Bool[Array, " S"]:
    """The largest part of a set in which every state `stays`; none, if that takes too long."""

    def prune(old: _Pruning) -> _Pruning:
        fewer = old.kept & stays(old.kept)
        return _Pruning(fewer, (fewer == old.kept).all(), old.steps + 1)

    def running(state: _Pruning) -> Array:
        return state.kept.any() & ~state.settled & (state.steps < most_steps)

    found = repeat(running, prune, _Pruning(start, xp.bool(False), xp.int32(0)))
    return found.kept & found.settled


def _never_paid(system: _System, budget: Array) -> Bool[Array, " S"]:
    """The states that cannot come to one that is paid."""

    def is_closed(kept: Array) -> Array:
        return system.product((~kept).astype(system.b.dtype)) == 0

    return _pruned(is_closed, system.unpaid, budget)


def _self_sustaining(product: Product, x: Vector, budget: Array) -> Bool[Array, " S"]:
    """The largest set on which x, made zero elsewhere, has M x ≥ x > 0 up to rounding."""
    slack = SINGULAR * xp.finfo(x.dtype).eps

    def is_sustained(kept: Array) -> Array:
        return product(xp.where(kept, x, 0)) >= (1 - slack) * x

    return _pruned(is_sustained, (x > size_floor(x.dtype)) & (x < xp.inf), budget // 4)
