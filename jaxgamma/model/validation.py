"""Checks the shapes and the values of a constructor's arguments, and forgives rounding.

A bad concrete value raises an error that names its place. Under `jit` it makes the instance NaN.
On the host, passes over the transitions are skipped where a minimum shows that all is well.
"""

import functools
import operator
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxgamma.errors import InputError
from jaxgamma.model.arrays import view_as_array, working_dtype
from jaxgamma.model.transitions.form import Listed
from jaxgamma.runtime.backend import certainly, host, on_host, stop_gradient, traced_once, xp
from jaxgamma.runtime.nan_results import nan_where
from jaxgamma.runtime.placement import broadcast, cast, is_cheap_to_read


class Arguments(NamedTuple):
    """Each has its own batch axes, broadcast with those of `rows` and no further.

    A last axis of length 1 means "whatever the next state".
    """

    rows: Listed
    reward: Float[Array, "... S A #J"]
    discount: Float[Array, "... S A #J"]
    available: Bool[Array, "... S A"]
    ends: Float[Array, "... S A #J"] | None
    terminal: Bool[Array, "... S"] | None
    """The states that were declared terminal."""


def check_arguments(
    rows: Listed,
    reward: Any,
    discount: Any,
    available: Any,
    ends: Any = None,
    terminal: Any = None,
    suffix: str = "",
) -> Arguments:
    """Check shapes, and broadcast. In a message, `suffix` follows "reward" and "discount"."""
    shape, dtype = rows.checked_shape(), working_dtype(rows.probability, reward, discount)
    rewards = _with_axes("reward" + suffix, reward, shape, 1, 3)
    discounts = _with_axes("discount" + suffix, discount, shape, 0, 3)
    mask = _with_axes("available", True if available is None else available, shape, 2, 2)
    is_traced = isinstance(mask, jax.core.Tracer)
    if mask.dtype != bool and (is_traced or not np.isin(mask, (0, 1)).all()):
        raise InputError(f"available must hold booleans, not {mask.dtype}.")
    batches = [shape[:-3], rewards.shape[:-3], discounts.shape[:-3], mask.shape[:-2]]
    if ends is not None:
        ends = _with_axes("ends", ends, shape, 0, 3)
        batches.append(ends.shape[:-3])
    if terminal is not None:  # One mask serves a whole batch.
        terminal = terminal[(None,) * (len(shape) - 3)] if terminal.ndim == 1 else terminal
        terminal = _with_axes("terminal", terminal, shape, 1, 1)
        batches.append(terminal.shape[:-1])
    try:
        np.broadcast_shapes(*batches)
    except ValueError:
        raise InputError(
            f"The batch axes of the arguments differ: {batches}. "
            "Each array's first axes are its batch axes, so pass an array that all models share "
            "as x[None]."
        ) from None
    rows = rows.broadcast_to(shape[:-3], dtype)

    def expanded(x: Any, *core: int) -> Array:
        return broadcast(x, np.broadcast_shapes(shape[:-3], x.shape[: len(shape) - 3]) + core)

    def spread(x: Any) -> Array:
        x = cast(x, dtype)
        if x.shape[-1] == 1:
            return expanded(x, *shape[-3:-1], 1)
        if _is_tomorrows(x, shape):
            with host(is_cheap_to_read((rows, x))):
                x = rows.gather(x)
        return expanded(x, *rows.probability.shape[-3:])

    mask, ends = expanded(cast(mask, bool), *shape[-3:-1]), None if ends is None else spread(ends)
    terminal = None if terminal is None else expanded(terminal, shape[-3])
    return Arguments(rows, spread(rewards), spread(discounts), mask, ends, terminal)


def _is_tomorrows(x: Any, shape: tuple[int, ...]) -> bool:
    return x.shape[len(shape) - 3 :] == (1, 1, shape[-3])


def _with_axes(name: str, x: Any, shape: tuple[int, ...], least: int, most: int) -> Any:
    """`x`, which has from `least` to `most` axes after the batch axes, with `most`."""
    x, rank = view_as_array(name, x), len(shape) - 3
    sizes = enumerate(zip(x.shape, shape, strict=False))
    fits = all(n == m or n == 1 or (m == 1 and axis < rank) for axis, (n, m) in sizes)
    fits = fits and least <= x.ndim - rank <= most
    if not (fits or x.ndim == 0 or (most == 3 and _is_tomorrows(x, shape))):
        shapes = (str(shape[: rank + n]) for n in range(least, most + 1))
        hint = " Batch axes come first, and may have length 1." if rank else ""
        if x.ndim > rank:
            hint += " To add a batch axis, write transition[None] or mdp[None].replace(...)."
        raise InputError(
            f"{name} has shape {x.shape}, but with a transition of shape {shape} it "
            f"must be {' or '.join(shapes)}.{hint}"
        )
    if most == 3 and x.ndim == 2 and shape[:-1] == (1, *x.shape) and len(x) == x.shape[1] > 1:
        raise InputError(
            f"{name} has shape {x.shape}, and there are as many states as actions, so it has two "
            f"readings. For one model's [S, A], write {name}[None]. For a batch of {len(x)} that "
            f"go by state, write {name}[:, :, None]."
        )
    return x.reshape(x.shape + (1,) * (rank + most - x.ndim))


SUM_TOLERANCE = 1e-5
"""Probabilities that sum to 1 within this are renormalised. Float32 rounding fits inside it."""

_ZERO = 16  # A number this many eps below zero is a rounded zero.


class Fault(NamedTuple):
    where: Bool[Array, "..."]
    field: str
    values: Array
    text: str
    """What the message says after naming the place."""

    def value_at(self, index: tuple[int, ...]) -> Any:
        values = np.asarray(jax.lax.stop_gradient(self.values))
        return values[tuple(i % n for i, n in zip(index, values.shape, strict=False))].tolist()


def first_fault(faults: Iterable[Fault]) -> tuple[Fault, tuple[int, ...]] | None:
    """The first among concrete values, and its index."""
    for fault in faults:
        is_known = not isinstance(fault.where, jax.core.Tracer)
        if is_known and (where := np.asarray(fault.where)).any():
            return fault, tuple(map(int, np.unravel_index(where.argmax(), where.shape)))
    return None


def at_fault(faults: Iterable[Fault], rank: int = 0) -> Bool[Array, "..."]:
    """Which instances have any. The first `rank` axes are batch axes."""
    # Alone, a fault of a constant argument is a large constant, which XLA is slow to reduce.
    by_shape: dict[tuple[int, ...], Any] = {}
    for where in (fault.where for fault in faults):
        by_shape[where.shape[rank:]] = where | by_shape.get(where.shape[rank:], False)
    each = (x.any(tuple(range(rank, x.ndim))) for x in by_shape.values())
    return functools.reduce(operator.or_, each)


def non_negative(x: Array) -> Array:
    """Finite, and not below zero by more than rounding."""
    return (x >= -_ZERO * xp.finfo(x.dtype).eps) & (x < xp.inf)


def sums_to_one(total: Array) -> Array:
    return xp.abs(total - 1) <= SUM_TOLERANCE


def divisor(total: Float[Array, "..."]) -> Float[Array, "..."]:
    """What makes a row with that sum add up to 1.

    Rows of zeros, and rows that rounding cannot improve, keep their bits.
    """
    total = xp.where(total > 0, total, 1)
    constant = stop_gradient(total)
    settled = xp.abs(constant - 1) <= 2 * xp.finfo(total.dtype).eps
    return xp.where(settled, 1 + (total - constant), total)


def flushed(x: Array) -> Array:
    """On the host, `x` with 0 for its subnormal numbers, as compiled CPU code reads them."""
    if not on_host() or not (is_subnormal := (xp.abs(x) < xp.finfo(x.dtype).tiny) & (x != 0)).any():
        return x
    return xp.where(is_subnormal, 0, x)


def _is_zero_or_normal(x: Any) -> bool:
    """Whether no entry is negative or subnormal."""
    tiny = np.finfo(x.dtype).tiny
    return x.min() >= tiny or np.count_nonzero(x < tiny) == np.count_nonzero(x == 0)


def availability(given: Arguments) -> Bool[Array, "... S A"]:
    """The actions that neither `available` nor a reward of −inf forbids."""
    rows, forbidden = given.rows, given.reward == -xp.inf
    if forbidden.shape[-1] == 1:
        return given.available & ~forbidden[..., 0]
    return given.available & rows.any(~forbidden) & ~rows.any(forbidden & (rows.probability > 0))


EMPTY_ROW = "If the process stops in this state, name the state in terminal="
PAID_AT_THE_END = (
    "is {}, but the state is terminal, so no step is taken from it and nothing is earned there. "
    "For a payment on arrival, give a reward by next state. For a last step that pays, use ends= "
    "in place of terminal=."
)


def _faults(
    given: Arguments, available: Array, total: Array | None, by_entry: bool = False
) -> Iterator[Fault]:
    """`total` is the sum of each row, or None if the rows have been checked before.

    Unless `by_entry`, a fault marks whole rows, so that shared transitions are not expanded.
    """
    rows, reward, discount, _, ends, terminal = given
    probability, targets, n_states = rows.probability, rows.targets, available.shape[-2]

    def used(wrong: Array) -> Array:
        if wrong.shape[-1] == 1:
            return wrong & available[..., None] if by_entry else wrong[..., 0] & available
        return wrong & rows.spread(available) if by_entry else rows.any(wrong) & available

    if total is not None:
        if not (rows.complete or certainly(lambda: 0 <= targets.min() <= targets.max() < n_states)):
            missing = used((probability != 0) & ((targets < 0) | (targets >= n_states)))
            text = f"is {{}}, but the states are 0 to {n_states - 1}."
            yield Fault(missing, "index", targets, text)
        if by_entry:
            improper = used(~non_negative(probability))
            yield Fault(improper, "transition", probability, "is {}, not a probability.")
            text = (
                f"sums to 0, not 1. {EMPTY_ROW}. If this step ends the episode, mark it in ends=. "
                "If this action is not allowed there, mark it in available=."
            )
            yield Fault(available & (total == 0), "transition", total, text)
        text = "sums to {}, not 1. If this action is not allowed there, mark it in available."
        yield Fault(available & ~sums_to_one(total), "transition", total, text)
    text = "is {}. A reward is finite, or -inf for an unavailable action."
    yield Fault(used(~(reward < xp.inf)), "reward", reward, text)
    if terminal is not None and reward.shape[-1] == 1:
        paid = used(terminal[..., None, None] & (reward != 0))
        yield Fault(paid, "reward", reward, PAID_AT_THE_END)
    text = "is {}. A discount is finite and not negative."
    yield Fault(used(~non_negative(discount)), "discount", discount, text)
    if ends is not None:
        text = "is {}, but it must be True, False or a probability."
        yield Fault(used(~((ends >= 0) & (ends <= 1))), "ends", ends, text)
    if not certainly(available.all):
        text = f"leaves no action. {EMPTY_ROW}."
        yield Fault(~available.any(-1), "available", available[..., 0], text)


def _row_sums(rows: Listed) -> tuple[Array, Array]:
    """The probabilities without rounded zeros, and their sums. A bad entry makes its sum NaN."""
    if certainly(lambda: _is_zero_or_normal(rows.probability)):
        return rows.probability, rows.total(rows.probability)
    probability = flushed(xp.where(rows.probability >= 0, rows.probability, 0))
    return probability, rows.total(xp.where(non_negative(rows.probability), probability, xp.nan))


def _cleaned(rows: Listed, probability: Array, total: Array, kept: Any) -> Array:
    """Rows that sum to 1. A row that is no distribution, or is not `kept`, becomes zeros."""
    kept = kept & sums_to_one(total)
    if not certainly(kept.all):
        probability, total = xp.where(rows.spread(kept), probability, 0), xp.where(kept, total, 0)
    return rows.divided(probability, divisor(total))


def _unmasked(available: Array, total: Array) -> Any:
    """The rows that some instance may use. Only the host can know, without copying them all."""
    if not on_host():
        return True
    shared = tuple(i for i, n in enumerate(total.shape) if n == 1)
    return available.any(shared, keepdims=True)


@functools.partial(traced_once, static_argnums=1)
def normalise(given: Arguments, has_new_rows: bool) -> tuple[tuple[Any, ...], Bool[Array, "..."]]:
    """A model's arrays in stored form, and which instances are valid. The others get NaN.

    Rows that are not new come from a model, and are not checked again. In a traced program, the
    stored transition depends on nothing but the given one. So `vmap` over a reward or a discount
    does not copy it.
    """
    rows, available = given.rows, availability(given)
    by_entry, rank = rows.by_entry, available.ndim - 2
    probability, total = _row_sums(rows) if has_new_rows else (rows.probability, None)
    valid = ~at_fault(_faults(given, available, total), rank)
    if total is not None:
        rows = rows.holding(_cleaned(rows, probability, total, _unmasked(available, total)))
        probability = rows.probability
    all_valid = certainly(valid.all)
    used = available if all_valid else available & valid[..., None, None]
    reward = xp.where(xp.isfinite(given.reward), given.reward, 0)
    reward = reward[..., 0] if reward.shape[-1] == 1 else rows.total(probability * reward)
    reward = flushed(xp.where(used, reward, 0))
    usable = (given.discount >= 0) & (given.discount < xp.inf)
    discount, ends = flushed(xp.where(usable, given.discount, 0)), given.ends
    if ends is not None:
        ends = xp.where((ends >= 0) & (ends <= 1), ends, 0)
        alike = ends.shape[-1] == discount.shape[-1]
        discount = discount * (1 - ends) if alike else by_entry(discount) * by_entry(1 - ends)
        ends = ends[..., 0] if ends.shape[-1] == 1 else ends

    terminal = xp.zeros(np.broadcast_shapes(reward.shape[:-1], (*valid.shape, 1)), bool)
    if not certainly(lambda: not (discount == 1).any() or not (reward == 0).all(-1).any()):
        terminal |= (reward == 0).all(-1)
        happens, changes = probability != 0, discount != 1
        changes = changes[..., 0] if changes.shape[-1] == 1 else rows.any(happens & changes)
        terminal &= ~(used & (rows.any(happens & ~rows.returns()) | changes)).any(-1)

    terminal = terminal if given.terminal is None else terminal | given.terminal
    if not all_valid:
        reward = nan_where(~valid[..., None, None], reward, given, rank)
    discount = discount[..., 0] if discount.shape[-1] == 1 else discount
    return (rows.transition, reward, discount, available, terminal, ends), valid


def explain(
    given: Arguments, states: tuple[str, ...] | None, actions: tuple[str, ...] | None
) -> str:
    """The first bad value: its place, what it is, and the way out."""
    given = stop_gradient(given)
    rows, available = given.rows, availability(given)
    found = first_fault(_faults(given, available, rows.total(rows.probability), by_entry=True))
    assert found is not None
    return describe(*found, rows, states, actions)


def describe(
    fault: Fault,
    index: tuple[int, ...],
    rows: Listed,
    states: tuple[str, ...] | None,
    actions: tuple[str, ...] | None,
) -> str:
    value, rank = f"{fault.value_at(index):.7g}", len(rows.checked_shape()) - 3
    axes = [("state", states), ("action", actions)]
    if fault.where.shape[rank + 2 :] not in ((), (1,)):
        axes.append((rows.slot_name, states if rows.slot_name == "next_state" else None))
        index = rows.broadcast_to(fault.where.shape[:rank], rows.probability.dtype).locate(index)
    place = [f"instance={index[0] if rank == 1 else index[:rank]}"] if rank else []
    for (axis, names), i in zip(axes, index[rank:], strict=False):
        place.append(f"{axis}={names[i]!r}" if names else f"{axis}={i}")
    return f"{fault.field}[{', '.join(place)}] {fault.text.format(value)}"
