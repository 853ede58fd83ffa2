"""Rounds a counterexample to simple numbers, for as long as it stays one."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgamma.model.mdp import unchecked
from jaxgamma.solvers.discounted.admissibility import certify
from jaxgamma.verification.falsify.judge import Judge
from jaxgamma.verification.falsify.trials import Trial, is_real

_DENOMINATORS = 1, 2, 4, 10, 20, 100, 1000, 10_000, 10**6
_PLAIN_HORIZON, _PLAIN_EXCESS = 1e4, 1e-3
_PASSES = 3
_MOST_ENTRIES = 256  # A larger input is rounded only as a whole.


class _Field(NamedTuple):
    """One array of a trial."""

    get: Callable[[Trial], np.ndarray]
    put: Callable[[Trial, np.ndarray], Trial]
    roundings: Callable[[np.ndarray], list[np.ndarray]]
    shape: tuple[int, ...]
    """Of the places at which it is rounded apart."""


def simplify(judge: Judge, trial: Trial) -> Trial:
    """Whole arrays first, which keeps ties, and then one row or number at a time.

    A built-in model stays admissible, a user's own stays as it is, and the failure does not dwindle
    to a matter of rounding.
    """
    trial = trial._replace(at_point=np.False_)
    least = min(judge.firm_excess(_stack([trial]))[0] / 2, _PLAIN_EXCESS)
    longest = max(2 * horizon(trial), _PLAIN_HORIZON)
    fields = [*_model_fields(trial), *_input_fields(trial)]
    places: list[tuple[_Field, Any]] = [(field, ...) for field in fields]
    places += [(field, at) for field in fields if field.shape for at in np.ndindex(field.shape)]
    for _ in range(_PASSES):
        before = trial
        for field, place in places:
            if candidates := list(_simpler(trial, field, place)):
                fails = judge(_stack(candidates)).excess > least
                failing = (candidates[i] for i in np.flatnonzero(fails))
                firm = (x for x in failing if judge.firm_excess(_stack([x]))[0] > 0)
                trial = next((x for x in firm if horizon(x) < longest), trial)
        if trial is before:
            break
    return trial


def _stack(trials: list[Trial]) -> Trial:
    return jax.tree.map(lambda *x: np.stack(x), *trials)


def horizon(trial: Trial) -> float:
    """The longest of any policy, or NaN."""
    return 0 if trial.point is None else np.asarray(certify(trial.model).weights).max()


def _model_fields(trial: Trial) -> Iterator[_Field]:
    def field(name: str, roundings: Callable[[np.ndarray], list[np.ndarray]]) -> _Field:
        return _Field(
            lambda x: getattr(x.model, name),
            lambda x, new: x._replace(model=unchecked(x.model, **{name: new})),
            roundings,
            trial.model.reward.shape,
        )

    if trial.point is not None:
        yield field("transition", _rounded_rows)
        yield field("reward", _rounded_numbers)
        yield field("discount", _rounded_discounts)


def _input_fields(trial: Trial) -> list[_Field]:
    leaves, tree = jax.tree.flatten(trial.inputs)

    def field(i: int) -> _Field:
        def put(x: Trial, new: np.ndarray) -> Trial:
            old = jax.tree.leaves(x.inputs)
            return x._replace(inputs=jax.tree.unflatten(tree, [*old[:i], new, *old[i + 1 :]]))

        shape = leaves[i].shape if leaves[i].size <= _MOST_ENTRIES else ()
        return _Field(lambda x: jax.tree.leaves(x.inputs)[i], put, _rounded_numbers, shape)

    return [field(i) for i, leaf in enumerate(leaves) if is_real(leaf)]


def _simpler(trial: Trial, field: _Field, place: Any) -> Iterator[Trial]:
    """The trial with that part rounded, from the coarsest rounding to the one that it has now."""
    whole = np.asarray(field.get(trial))
    for option in field.roundings(whole[place]):
        if np.array_equal(option, whole[place]):
            return
        changed = whole.copy()
        changed[place] = option + 0.0
        yield field.put(trial, changed)


def _rounded(x: np.ndarray) -> list[np.ndarray]:
    return [to(x * n) / n for n in _DENOMINATORS for to in (np.round, np.floor, np.ceil)]


def _rounded_numbers(x: np.ndarray) -> list[np.ndarray]:
    return [0 * x, np.sign(x), *_rounded(x)]


def _rounded_discounts(x: np.ndarray) -> list[np.ndarray]:
    """A discount of 0 is outside the paper's axioms, so none is made that was not there."""
    return [y for y in (0.5 + 0 * x, *_rounded(x)) if np.all((y > 0) | (x == 0))]


def _rounded_rows(rows: np.ndarray) -> list[np.ndarray]:
    """Multiples of each fraction that still sum to 1."""
    return [np.diff(np.round(np.cumsum(rows, -1) * n), prepend=0) / n for n in _DENOMINATORS]
