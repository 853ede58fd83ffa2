"""What a claim says of one instance, and the verdict on it."""

import dataclasses
import enum
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, PRNGKeyArray


class Check(NamedTuple):
    """What a claim returns for one instance. The claim holds if `error <= tolerance`.

    An infinite tolerance means that the instance is undecided. A NaN never holds. With arrays,
    every entry that applies must hold.

    >>> def rewards_are_finite(model, key):
    ...     return jg.Check(error=jnp.sum(~jnp.isfinite(model.reward)), tolerance=0)
    """

    error: ArrayLike
    tolerance: ArrayLike
    applies: ArrayLike = True
    """Whether the claim's hypothesis is met. If not, the instance is skipped."""


Claim = Callable[[Any, Any], Check]
"""From a model, and a key or what `Inputs` drew with it."""
Inputs = Callable[[PRNGKeyArray, Any], Any]


@dataclasses.dataclass(frozen=True)
class WithInputs:
    """A claim about a model and its inputs, as one about a model and a key."""

    claim: Claim
    inputs: Inputs

    def __call__(self, model: Any, key: PRNGKeyArray) -> Check:
        return self.claim(model, self.inputs(key, model))


class Verdict(enum.IntEnum):
    HELD = 0
    VIOLATED = 1
    UNDECIDED = 2
    SKIPPED = 3


def entries(name: str, check: Check) -> list[Array]:
    """The error, the tolerance and where they apply, in one shape."""
    if not isinstance(check, Check):
        kind = "an array" if isinstance(check, Array) else type(check).__name__
        raise TypeError(f"{name} must return a jaxgamma.Check(error, tolerance), not {kind}.")
    error, tolerance = jnp.asarray(check.error, float), jnp.asarray(check.tolerance, float)
    return jnp.broadcast_arrays(error, tolerance, jnp.asarray(check.applies, bool))


def judge(name: str, check: Check) -> tuple[Array, Array]:
    """The verdict, and the worst error over tolerance, which is NaN if nothing was compared."""
    error, tolerance, applies = entries(f"Claim {name!r}", check)
    compared = applies & (tolerance != jnp.inf)
    broken = compared & ~(error <= tolerance)
    ratio = jnp.where(tolerance > 0, jnp.maximum(error, 0) / tolerance, 0)
    ratio = jnp.where(broken & ~(ratio >= 1), jnp.inf, ratio)
    cases = [broken.any(), ~applies.any(), (applies & ~compared).any()]
    verdicts = [Verdict.VIOLATED, Verdict.SKIPPED, Verdict.UNDECIDED]
    verdict = jnp.select(cases, verdicts, Verdict.HELD)
    worst = jnp.max(ratio, where=compared, initial=0)
    return verdict.astype(jnp.int8), jnp.where(compared.any(), worst, jnp.nan)


def worst_entry(name: str, check: Check) -> tuple[Array, Array]:
    """The error and the tolerance of the entry that decides the verdict."""
    error, tolerance, applies = map(jnp.ravel, entries(f"Claim {name!r}", check))
    compared = applies & (tolerance != jnp.inf)
    kind = applies.astype(int) + compared + (compared & ~(error <= tolerance))
    ratio = jnp.where(tolerance > 0, error / tolerance, error - tolerance)
    score = jnp.nan_to_num(ratio, nan=jnp.finfo(ratio.dtype).max)
    worst = jnp.where(kind == kind.max(), score, -jnp.inf).argmax()
    return error[worst], tolerance[worst]


class Findings(NamedTuple):
    checks: Mapping[str, Check]
    features: Mapping[str, Array]
    """Booleans, whose shares the report gives as its coverage."""
    conditioning: ArrayLike = math.nan
    """max(S h / h) under the instance's policy, which is about 1/(1 − ρ)."""
    radius: ArrayLike = math.nan
    """ρ under the instance's policy."""
    model: Any = None
    """The model that was examined, which a claim may have changed first."""


MODEL_EXTENSIONS = "discount_by_next_state", "zero_discount"
"""The paper's Γ is a positive function of (s,a)."""


class Statement(NamedTuple):
    """What a report says of a claim."""

    text: str = ""
    wrong_variants: tuple[str, ...] = ()
    extensions: tuple[str, ...] = ()
    """The features that take an instance outside the paper's setting."""
    expected_to_fail: bool = False
    refutation: str = ""
    """Why it is expected to fail, to be read beside a model on which it does."""


@dataclasses.dataclass(frozen=True)
class Suite:
    """Claims that share their work, and wrong variants of them that a run must catch.

    `examine(model, key, variant)` checks the true statements if `variant` is 0, and otherwise
    spoils one in the way of `variants[variant - 1]`. As the number is data, the wrong variants go
    through the very program that checks the true ones.
    """

    examine: Callable[[Any, PRNGKeyArray, Array], Findings]
    variants: tuple[tuple[str, str], ...]
    """Each is the name of a claim, and the way in which it is wrong."""


@dataclasses.dataclass(frozen=True)
class SuiteClaim:
    """One claim of a suite, which can be called like any other."""

    suite: Suite
    name: str
    statement: Statement = dataclasses.field(default_factory=Statement)

    @property
    def __name__(self) -> str:
        return self.name

    def __call__(self, model: Any, key: PRNGKeyArray) -> Check:
        return self.suite.examine(model, key, jnp.int32(0)).checks[self.name]


def statement_of(claim: Claim) -> Statement:
    """A user's claim is stated by its docstring."""
    if isinstance(claim, SuiteClaim):
        return claim.statement
    text = claim.__doc__ if inspect.isroutine(claim) else None
    return Statement(" ".join((text or "").split()), extensions=MODEL_EXTENSIONS)
