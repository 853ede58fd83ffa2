"""All that a run keeps of its instances. The sum does not depend on how they were divided."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from jaxtyping import Array

from jaxgamma.runtime.backend import xp
from jaxgamma.verification.claims.check import Verdict
from jaxgamma.verification.run.coverage import Coverage

HISTOGRAM_EDGES = (0.0, *(10.0**k for k in range(-8, 4)), math.inf)
"""Of error over tolerance. A bin includes its upper edge, so those up to 1 hold no violation."""


def rate_bound(held: int) -> float | None:
    """The rate at which so many instances would all hold one time in twenty. It is about 3/n."""
    return -math.expm1(math.log(0.05) / held) if held else None


@dataclasses.dataclass(frozen=True)
class Tally:
    """One claim's verdicts. Tallies of disjoint instances add up."""

    held: int = 0
    violated: int = 0
    undecided: int = 0
    skipped: int = 0
    worst: float | None = None
    """The largest error over tolerance; None if nothing was compared."""
    worst_index: int | None = None
    """Its instance, which is a violation if there is any."""
    histogram: tuple[int, ...] = (0,) * (len(HISTOGRAM_EDGES) - 1)

    @staticmethod
    def sums(index: Array, counted: Array, verdict: Array, ratio: Array) -> dict[str, Any]:
        """The few numbers that `of` needs. It is written on `xp`, so that a GPU can find them."""
        # A violation by less than an ulp must still outrank an instance that held.
        ratio = xp.where(verdict == Verdict.VIOLATED, xp.maximum(ratio, np.nextafter(1, 2)), ratio)
        ratio = xp.where(counted & ~xp.isnan(ratio), ratio, -xp.inf)
        worst = ratio.max()
        return {
            "verdicts": [xp.count_nonzero(counted & (verdict == v.value)) for v in Verdict],
            "above": [xp.count_nonzero(ratio > x) for x in (-math.inf, *HISTOGRAM_EDGES[1:-1])],
            "worst": worst,
            "worst_index": xp.where(ratio == worst, index, np.iinfo(index.dtype).max).min(),
        }

    @classmethod
    def of(cls, sums: dict[str, Any]) -> "Tally":
        counts, above = (list(map(int, sums[name])) for name in ("verdicts", "above"))
        counted = cls(counts[0], counts[1], counts[2], counts[3])
        if not above[0]:
            return counted
        histogram = tuple(a - b for a, b in itertools.pairwise([*above, 0]))
        worst, index = float(sums["worst"]), int(sums["worst_index"])
        return dataclasses.replace(counted, worst=worst, worst_index=index, histogram=histogram)

    @property
    def instances(self) -> int:
        return self.held + self.violated + self.undecided + self.skipped

    @property
    def rate_bound(self) -> float | None:
        """The 95% upper bound on the rate of violation, among instances that can be decided."""
        return None if self.violated else rate_bound(self.held)

    def __add__(self, other: "Tally") -> "Tally":
        judged = [x for x in (self, other) if x.worst is not None]
        worse = max(judged, key=lambda x: (x.worst, -(x.worst_index or 0)), default=self)
        return Tally(
            self.held + other.held,
            self.violated + other.violated,
            self.undecided + other.undecided,
            self.skipped + other.skipped,
            worse.worst,
            worse.worst_index,
            tuple(a + b for a, b in zip(self.histogram, other.histogram, strict=True)),
        )


@dataclasses.dataclass(frozen=True)
class Shortlist:
    """Of one claim, in one family at one size: every violation, and some of each other kind."""

    length: int = 0
    violated: tuple[int, ...] = ()
    worst: tuple[tuple[float, int], ...] = ()
    """Of those that held: minus the error over tolerance, and the instance."""
    undecided: tuple[int, ...] = ()
    skipped: tuple[int, ...] = ()
    refuting: tuple[int, ...] = ()
    """Violations of a claim that is expected to fail."""

    @classmethod
    def of(
        cls, length: int, index: np.ndarray, verdict: np.ndarray, ratio: np.ndarray, refutable: bool
    ) -> "Shortlist":
        unheld = Verdict.VIOLATED, Verdict.UNDECIDED, Verdict.SKIPPED
        violated, undecided, skipped = (tuple(index[verdict == v].tolist()) for v in unheld)
        held = verdict == Verdict.HELD
        worst = sorted(zip((-ratio[held]).tolist(), index[held].tolist(), strict=True))
        bugs, refutations = ((), violated[:length]) if refutable else (violated, ())
        samples = tuple(worst[:length]), undecided[:length], skipped[:length]
        return cls(length, bugs, *samples, refutations)

    def __add__(self, other: "Shortlist") -> "Shortlist":
        length = max(self.length, other.length)
        kept: dict[str, Any] = {
            kind: tuple(sorted(getattr(self, kind) + getattr(other, kind))[:length])
            for kind in _SAMPLED
        }
        return Shortlist(length, tuple(sorted(self.violated + other.violated)), **kept)


_SAMPLED = "worst", "undecided", "skipped", "refuting"


def stratum(part: int, family: str) -> str:
    return f"{part}/{family}"


def spread(lists: Mapping[str, Shortlist]) -> list[int]:
    """From the lists of each stratum: all violations, and `length` instances of each other kind."""
    chosen = [index for listed in lists.values() for index in listed.violated]
    length = max((listed.length for listed in lists.values()), default=0)
    for kind in _SAMPLED:
        taken = _take_in_turn({name: getattr(x, kind) for name, x in lists.items()}, length)
        chosen += [index for _, index in taken] if kind == "worst" else taken
    return chosen


def _take_in_turn(candidates: dict[str, tuple[Any, ...]], length: int) -> list[Any]:
    """Each time the best candidate from the part and the family that have given fewest."""
    queues = {tuple(name.split("/")): collections.deque(x) for name, x in candidates.items()}
    used: collections.Counter[str] = collections.Counter()
    taken: list[Any] = []
    while len(taken) < length and (left := [name for name, queue in queues.items() if queue]):
        name = min(left, key=lambda name: (sum(used[x] for x in name), queues[name][0]))
        used.update(name)
        taken.append(queues[name].popleft())
    return taken


@dataclasses.dataclass(frozen=True)
class Counts:
    """A claim that was started again lags behind the others until the run has caught up."""

    examined: int = 0
    """The instances that `features` counts."""
    features: dict[str, int] = dataclasses.field(default_factory=dict)
    tallies: dict[str, Tally] = dataclasses.field(default_factory=dict)
    coverage: dict[str, dict[str, Coverage]] = dataclasses.field(default_factory=dict)
    """By claim, and by the first instance of the part."""
    shortlists: dict[str, dict[str, Shortlist]] = dataclasses.field(default_factory=dict)
    """By claim and stratum."""
    superseded: dict[str, tuple[Tally, ...]] = dataclasses.field(default_factory=dict)
    """What earlier forms of a claim had counted before it changed."""
    seconds: float = 0.0

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(**_merge(vars(self), vars(other)))

    def tallied(self, claim: str) -> int:
        return self.tallies.get(claim, Tally()).instances

    def covered(self, claim: str) -> int:
        return max((x.stop for x in self.coverage.get(claim, {}).values()), default=0)

    def starting_again(self, claims: Collection[str]) -> "Counts":
        """With the counts of these claims set aside."""

        def others(records: dict[str, Any]) -> dict[str, Any]:
            return {name: x for name, x in records.items() if name not in claims}

        kept = Counts(superseded=self.superseded)
        if tallies := others(self.tallies):
            rest = others(self.coverage), others(self.shortlists), self.superseded
            kept = Counts(self.examined, self.features, tallies, *rest)
        aside: dict[str, tuple[Tally, ...]] = {name: (self.tallies[name],) for name in claims}
        return kept + Counts(superseded=aside, seconds=self.seconds if tallies else 0)

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Counts":
        """The inverse of `dataclasses.asdict`, after a trip through JSON."""

        def frozen(x: Any) -> Any:
            return tuple(map(frozen, x)) if isinstance(x, list | tuple) else x

        def record(kind: type, fields: dict[str, Any]) -> Any:
            return kind(**{name: frozen(x) for name, x in fields.items()})

        def nested(kind: type, name: str) -> dict[str, Any]:
            return {
                claim: {key: record(kind, x) for key, x in records.items()}
                for claim, records in content[name].items()
            }

        return cls(
            int(content["examined"]),
            dict(content["features"]),
            {claim: record(Tally, x) for claim, x in content["tallies"].items()},
            nested(Coverage, "coverage"),
            nested(Shortlist, "shortlists"),
            {c: tuple(record(Tally, x) for x in old) for c, old in content["superseded"].items()},
            float(content["seconds"]),
        )


def _merge(left: Any, right: Any) -> Any:
    if not isinstance(left, dict):
        return left + right
    return left | {key: _merge(left[key], x) if key in left else x for key, x in right.items()}
