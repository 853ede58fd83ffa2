"""What a claim was tested on: the properties of each instance, and their counts and ranges."""

import dataclasses
import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxgamma.model.mdp import MDP
from jaxgamma.runtime.backend import xp
from jaxgamma.runtime.control import highest
from jaxgamma.verification.claims.check import Findings, Verdict

SHARES = {
    "discount_above_one": "with a discount above 1",
    "inadmissible": "inadmissible",
    "stochastic_policy": "under a stochastic policy",
}
"""The features whose share of all instances a report gives."""


class Properties(NamedTuple):
    """Of one instance. What cannot be measured is left out."""

    features: dict[str, Any]
    ranges: dict[str, Any]
    """The lowest and the highest of each quantity."""
    conditioning: Any


def properties_of(model: Any, found: Findings) -> Properties:
    model = model if found.model is None else found.model
    features, ranges = dict(found.features), {}
    if found.model is not None:
        ranges["radius"] = jnp.stack([found.radius] * 2)
    if isinstance(model, MDP) and isinstance(model.transition, jax.Array):
        discount = model.discount.reshape(*model.reward.shape, -1)
        can_happen = (model.transition > 0) & model.available[..., None]
        discount, used = jnp.broadcast_arrays(discount, can_happen)
        low, high = _ends(discount, used, -1)
        ranges["discount"] = jnp.stack([-highest(-low), highest(high)])
        ranges["reward"] = jnp.stack(_ends(model.reward, model.available, None))
        features["discount_above_one"] = ranges["discount"][1] > 1
        features["discount_by_next_state"] = (low < high).any()
        features["zero_discount"] = (ranges["discount"][0] == 0) | model.terminal.any()
    return Properties(features, ranges, jnp.asarray(found.conditioning, float))


def _ends(x: Float[Array, "..."], where: Array, axis: int | None) -> tuple[Array, Array]:
    low = -highest(-x, axis, where=where, initial=-jnp.inf)
    return low, highest(x, axis, where=where, initial=-jnp.inf)


Ranges = Mapping[str, Sequence[float]]
"""The lowest and highest of "radius", "discount" and "reward"."""

_QUANTITIES = "radius", "discount", "reward"


@dataclasses.dataclass(frozen=True)
class Coverage:
    """Of one claim on some instances. Those of disjoint instances add up."""

    stop: int = 0
    """The instance after the last."""
    counts: Mapping[str, int] = dataclasses.field(default_factory=dict)
    """Each verdict; "met", which is held or violated; and among those, each feature."""
    drawn: Ranges = dataclasses.field(default_factory=dict)
    met: Ranges = dataclasses.field(default_factory=dict)
    first_violation: int | None = None

    @staticmethod
    def sums(
        index: Array,
        counted: Array,
        verdict: Array,
        properties: Properties,
        extensions: Sequence[str],
    ) -> dict[str, Any]:
        """The few numbers that `of` needs. It is written on `xp`, so that a GPU can find them."""
        met, features = counted & (verdict <= Verdict.VIOLATED), dict(properties.features)
        if features.keys() >= set(extensions):
            extended = functools.reduce(operator.or_, map(features.get, extensions), met & False)
            features |= {"paper_setting": ~extended, "extensions": extended}
        marked = {v.name.lower(): counted & (verdict == v.value) for v in Verdict} | {"met": met}
        marked |= {name: x & met for name, x in features.items()}
        return {
            "counts": {name: xp.count_nonzero(x) for name, x in marked.items()},
            "drawn": _ends_of(properties.ranges, counted),
            "met": _ends_of(properties.ranges, met),
            "first": xp.where(marked["violated"], index, np.iinfo(index.dtype).max).min(),
        }

    @classmethod
    def of(cls, stop: int, sums: dict[str, Any]) -> "Coverage":
        counts = {name: int(x) for name, x in sums["counts"].items()}
        drawn, met = (
            {name: [float(low), float(high)] for name, (low, high) in ends.items() if low <= high}
            for ends in (sums["drawn"], sums["met"])
        )
        return cls(stop, counts, drawn, met, int(sums["first"]) if counts["violated"] else None)

    def __add__(self, other: "Coverage") -> "Coverage":
        names = {**self.counts, **other.counts}
        counts = {name: self.counts.get(name, 0) + other.counts.get(name, 0) for name in names}
        firsts = [x.first_violation for x in (self, other) if x.first_violation is not None]
        drawn, met = widest(self.drawn, other.drawn), widest(self.met, other.met)
        return Coverage(max(self.stop, other.stop), counts, drawn, met, min(firsts, default=None))

    @property
    def instances(self) -> int:
        return sum(self.counts.get(v.name.lower(), 0) for v in Verdict)


def _ends_of(ranges: dict[str, Array], counted: Array) -> dict[str, tuple[Array, Array]]:
    """Over the instances that count. With none, the lowest is above the highest."""
    found = {}
    for name, x in ranges.items():
        known = counted & xp.isfinite(x[:, 0]) & xp.isfinite(x[:, 1])
        low, high = xp.where(known, x[:, 0], xp.inf), xp.where(known, x[:, 1], -xp.inf)
        found[name] = low.min(), high.max()
    return found


def widest(*ranges: Ranges) -> Ranges:
    every = {name: [x for r in ranges for x in r.get(name, ())] for name in _QUANTITIES}
    return {name: [min(ends), max(ends)] for name, ends in every.items() if ends}


def range_text(ranges: Ranges, name: str) -> str:
    def number(x: float) -> str:
        if name == "radius" and 0 < abs(x - 1) < 1e-3:
            return f"1{x - 1:+.0e}"
        return f"{x + 0.0:.3g}"

    return " to ".join(map(number, ranges[name])) if name in ranges else "-"


def ranges_text(ranges: Ranges) -> str:
    return ", ".join(f"{name} {range_text(ranges, name)}" for name in _QUANTITIES if name in ranges)
