"""Models in continuous time, where a discount that depends on state and action arises by itself."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float

from jaxgamma.errors import InputError
from jaxgamma.model.arrays import view_as_array
from jaxgamma.model.labelled import without_labels
from jaxgamma.model.labels import Numbering, check_names, count_axes, has_labels
from jaxgamma.model.mdp import MDP, timed
from jaxgamma.model.terminal import at_rest, declared_states, goes_by_state, staying_pairs
from jaxgamma.model.timing import Timing
from jaxgamma.model.transitions import form_of
from jaxgamma.model.transitions.form import Listed
from jaxgamma.model.transitions.full import Full
from jaxgamma.model.validation import (
    Arguments,
    Fault,
    at_fault,
    check_arguments,
    describe,
    first_fault,
)
from jaxgamma.runtime.backend import certainly, host, on_host, stop_gradient, xp
from jaxgamma.runtime.placement import is_cheap_to_read, snapshot, to_host

_MOST_DECIMALS = 7
_MOST_SLACK = 0.02  # A diagonal entry that misses by more than this share is not merely rounded.
_UNBALANCED = (
    "has a negative diagonal entry, as a generator does, but sums to {} and not to 0. If the "
    "columns of this matrix sum to 0, transpose it. If the process can leave the listed states, "
    "add a state for it to enter, or add that rate to discount_rate."
)


def from_rates(
    rates: Any,
    reward_rate: Any = 0.0,
    discount_rate: Any = 0.0,
    available: Any = None,
    *,
    states: Iterable[Any] | None = None,
    actions: Iterable[Any] | None = None,
    terminal: Any = None,
) -> MDP:
    """A model in continuous time, from the rates of its jumps.

    One step of the result is one jump. If q is the total rate of leaving a state and α is the
    discount rate, then Γ = q/(α + q) and R = reward_rate/(α + q). The utilities are exactly those
    of the process. An action with no jumps stays in its state for ever.

    The model remembers how long each step lasts. So `stationary` gives shares of time,
    `solve_average` gives a gain for each unit of time, and `distribution(..., times=)` gives the
    distribution at real times. The costs of `solve_constrained` and the features of `successor`
    are rates, as `reward_rate` is. Everything else counts jumps. Data frames are matched by their
    labels.

    Args:
        rates: The rates of the jumps, `[...,S,A,S]`, or `[S,S]` if there is one action. A jump
            from a state to itself changes nothing. You may also pass a generator, in which each
            row sums to 0 within the rounding of its digits. For a large model, give `Successors`
            or a SciPy matrix `[S·A,S]`.
        reward_rate: The reward for each unit of time. It is a number, or has the batch axes
            followed by `[S]` or `[S,A]`. For a sum that is paid at a jump, add the sum times the
            rate of that jump.
        discount_rate: α, with the same shapes. It may be negative as long as α + q > 0.
        available: As for `MDP`.
        states: As for `MDP`.
        actions: As for `MDP`.
        terminal: As for `MDP`. No jump leaves such a state, and it earns nothing.

    Raises:
        ValueError: For a wrong shape or a bad value. The message names the place. Under `jit`, a
            bad value instead makes the solvers call that instance `INVALID`.

    >>> machine = jg.from_rates([[[0, 1]], [[3, 0]]], reward_rate=[1, 0], discount_rate=1)
    >>> print(jg.evaluate(machine).round(2), machine.discount[:, 0])
    [0.8 0.6] [0.5  0.75]
    """
    is_chain = isinstance(form_of(rates), Full) and count_axes(rates) == 2
    if is_chain and not has_labels(rates):
        is_list = isinstance(rates, list)
        rates = [[row] for row in rates] if is_list else view_as_array("rates", rates)[:, None]
    arguments = {"rates": rates, "reward_rate": reward_rate, "discount_rate": discount_rate}
    arguments["available"], layouts = available, {"rates": "ST"} if is_chain else {}
    (rates, *arrays), named = without_labels(arguments, states, actions, terminal, layouts)
    rows = form_of(rates).rows
    if rows is None:
        raise InputError("rates must list their next states, which an Operator does not.")
    try:
        n_states, n_actions = rows.checked_shape()[-3:-1]
        states = check_names("states", named["states"], n_states)
        actions = check_names("actions", named["actions"], n_actions)
        terminal = declared_states(Numbering("state", states, n_states), named["terminal"])
        given = check_arguments(rows, *arrays, terminal=terminal, suffix="_rate")  # type: ignore[misc]
    except InputError as error:
        raise InputError(str(error).replace("transition", "rates")) from None
    if given.reward.shape[-1] > 1 or given.discount.shape[-1] > 1:
        raise InputError("reward_rate and discount_rate cannot depend on the next state.")
    with host(concrete := is_cheap_to_read(given)):
        given = to_host(given) if concrete else snapshot(given)
        if (stays := staying_pairs(given)) is not None:
            given = given._replace(rows=given.rows.staying(stays))
        jumps = _Jumps.of(at_rest(given, goes_by_state(arrays[0], rows), discount=0.0))
        faults = jumps.faults()
        if found := first_fault(faults):
            raise InputError(describe(*found, jumps.rows, states, actions))
        invalid = at_fault(faults, jumps.available.ndim - 2)[..., None, None]
        reward, discount = xp.where(invalid, xp.nan, jumps.reward()), jumps.discount()
        transition, timing = jumps.transition(), jumps.timing()
    names = {"states": states, "actions": actions}
    mdp = MDP(transition, reward, discount, jumps.available, **names, terminal=terminal)
    return timed(mdp, timing, repaid=True)


class _Jumps(NamedTuple):
    rows: Listed
    """Each has a place for the return to its own state."""
    rates: Float[Array, "... S A J"]
    """0 where `available` is False, and for a return unless no jump leaves."""
    total: Float[Array, "... S A"]
    """The sum of `rates`."""
    q: Float[Array, "... S A"]
    """The total rate in Γ = q/(α + q)."""
    reward_rate: Float[Array, "... S A"]
    alpha: Float[Array, "... S A"]
    available: Bool[Array, "... S A"]
    imbalance: Float[Array, "... S A"]
    """The sum of a row that has a negative diagonal entry, unless rounding explains it; or 0."""

    @classmethod
    def of(cls, given: Arguments) -> "_Jumps":
        reward, alpha = given.reward[..., 0], given.discount[..., 0]
        batch = np.broadcast_shapes(alpha.shape, given.available.shape)[:-2]
        rows = given.rows.broadcast_to(batch, alpha.dtype).with_returns()  # Rewards share them.
        available = given.available & (reward != -xp.inf)
        rates = xp.where(rows.returns() | ~rows.spread(given.available), 0, rows.probability)
        leaving = rows.total(xp.where(_is_rate(rates), rates, 0))
        # Where no jump leaves, a return to the same state keeps T = rates/q and its derivative
        # defined. Repeated entries share its rate.
        positive = (alpha > 0) & (alpha < xp.inf)
        idle_rate = stop_gradient(xp.where(positive, alpha, 1))
        idle = xp.where((leaving == 0) & (alpha >= 0), idle_rate, 0)
        returns = xp.broadcast_to(rows.returns(), rates.shape).astype(rates.dtype)
        rates = rates + returns * rows.spread(idle / rows.total(returns))
        # With α > 0, Γ is 0 there. With α = 0 it must be 1, so the return counts as a jump.
        counted = leaving + xp.where(positive, 0, idle)
        imbalance = _imbalance(rows, leaving)
        return cls(rows, rates, leaving + idle, counted, reward, alpha, available, imbalance)

    def has_speed(self) -> Array:
        return (self.alpha + self.q > 0) & (self.alpha < xp.inf)

    def speed(self) -> Array:
        return xp.where(self.has_speed(), self.alpha + self.q, 1)

    def faults(self) -> list[Fault]:
        wrong, dtype = ~_is_rate(self.rates), self.total.dtype
        if on_host() and wrong.any():  # The message names the entry.
            wrong = wrong & self.rows.spread(self.available)
        else:
            wrong = self.rows.any(wrong) & self.available
        unpaid = self.available & ~(self.reward_rate < xp.inf)
        stopped = self.available & ~self.has_speed()
        lost = self.available & (self.alpha != 0) & (self.discount() == 1)
        too_low = "is {}, but α + q, its sum with the total rate, must be above 0."
        too_small = f"is {{}}, which {dtype} loses beside the total rate q."
        return [
            Fault(wrong, "rates", self.rates, "is {}. A rate is finite and not negative."),
            Fault(self.available & (self.imbalance != 0), "rates", self.imbalance, _UNBALANCED),
            Fault(unpaid, "reward_rate", self.reward_rate, "is {}, not a finite number."),
            Fault(stopped, "discount_rate", self.alpha, too_low),
            Fault(lost, "discount_rate", self.alpha, too_small),
        ]

    def transition(self) -> Any:
        rows, rates = self.rows, xp.where(_is_rate(self.rates), self.rates, 0)
        probability = rows.divided(rates, xp.where(self.total > 0, self.total, 1))
        return dataclasses.replace(rows, probability=probability).transition  # type: ignore[type-var]

    def reward(self) -> Array:
        paid = self.available & (self.reward_rate < xp.inf)
        return xp.where(paid, self.reward_rate, 0) / self.speed()

    def discount(self) -> Array:
        return self.q / self.speed()

    def timing(self) -> Timing:
        """Its reward is left for `timed` to fill in."""
        duration = xp.where(self.available, 1 / xp.where(self.total > 0, self.total, 1), 0)
        discounted = xp.where(self.available, 1 / self.speed(), 0)
        leak = xp.where(self.available & self.has_speed(), self.alpha, 0) / self.speed()
        return Timing(duration, discounted, 0 * duration, leak, 0 * duration)


def _is_rate(x: Array) -> Array:
    return (x >= 0) & (x < xp.inf)


def _imbalance(rows: Listed, leaving: Array) -> Float[Array, "... S A"]:
    rates, leaving = stop_gradient((rows.probability, leaving))
    diagonal = rows.total(xp.where(rows.returns(), rates, 0))
    excess = xp.where(diagonal < 0, leaving + diagonal, 0)
    # A generator may have been computed in float32, whatever its dtype is now.
    allowed = max(5e-7, 100 * float(xp.finfo(rates.dtype).eps)) * leaving
    if not certainly(lambda: (xp.abs(excess) <= allowed).all()):
        allowed += xp.minimum(rows.total(_half_of_the_last_digit(rates)), _MOST_SLACK * leaving)
    return xp.where(xp.abs(excess) <= allowed, 0, excess)


def _half_of_the_last_digit(x: Array) -> Array:
    """What rounding to its decimal places may have changed. A whole number counts as exact."""
    half = xp.zeros_like(x)
    for places in reversed(range(_MOST_DECIMALS + 1)):
        shifted = xp.abs(x) * 10.0**places
        is_whole = xp.abs(shifted - xp.round(shifted)) <= 4 * xp.finfo(x.dtype).eps * shifted
        half = xp.where(is_whole, 0.5 / 10**places if places else 0, half)
    return half
