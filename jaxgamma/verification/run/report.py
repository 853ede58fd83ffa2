"""What a verification found."""

import dataclasses
import functools
import importlib.metadata
import math
import platform
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxgamma.errors import InputError
from jaxgamma.runtime.batch_axes import over_batch
from jaxgamma.runtime.placement import default_platform
from jaxgamma.text import html_table, printable, round_up, text_table
from jaxgamma.verification.claims.check import Inputs, Statement, SuiteClaim, Verdict
from jaxgamma.verification.run.counts import HISTOGRAM_EDGES, Counts, Tally, rate_bound
from jaxgamma.verification.run.coverage import Coverage, ranges_text, widest
from jaxgamma.verification.run.plan import Part
from jaxgamma.verification.run.records import RecordsInMemory
from jaxgamma.verification.run.stream import largest_radii, sample_size

FORMAT_VERSION = 1
RATE_BELOW = '"rate below" is the 95% upper bound on the rate of violation in this population.'


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Report(Mapping[str, Tally]):
    """The result of `verify`: a mapping from the name of each claim to its counts.

    `report[name]` has the counts `held`, `violated`, `undecided` and `skipped`. Its `worst` is the
    largest ratio of error to tolerance, `worst_index` is that instance, and `histogram` counts the
    ratios by powers of ten. If nothing was violated, `rate_bound` is the 95% upper bound on the
    rate of violation in this population.

    A run of the default claims includes `"theorem-4-as-printed"`. Its violations are expected, and
    do not count against `ok`. `to_dict()` also has each claim's statement, and the ranges of the
    models that it was tested on.

    >>> def nonnegative(model, key):
    ...     return jg.Check(-model.discount, 0)
    >>> jg.verify(nonnegative, instances=100, n_states=3, n_actions=2)["nonnegative"].held
    100
    """

    claims: Mapping[str, Tally]
    coverage: Mapping[str, float]
    """The share of instances with each feature, such as `"inadmissible"`."""
    wrong_variants: Mapping[str, bool]
    """For each wrong variant of the paper's claims, whether the run refuted it."""
    seed: int
    seconds: float
    """The time that the run took, without compiling and without the wrong variants."""
    _parts: tuple[Part, ...]
    _counts: Counts
    _statements: Mapping[str, Statement]
    _inputs: Inputs | None
    _public_calls: Mapping[str, bool]
    _records: Any

    def __getitem__(self, name: str) -> Tally:
        return self.claims[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.claims)

    def __len__(self) -> int:
        return len(self.claims)

    @property
    def instances(self) -> int:
        return sum(part.instances for part in self._parts)

    @property
    def instances_per_second(self) -> float:
        return self.instances / self.seconds

    @property
    def routes(self) -> dict[str, bool]:
        """The plain calls that this run checked, such as "solve on a batch", and which passed."""
        return dict(self._public_calls)

    @property
    def failures(self) -> list[str]:
        """Why the report is not `ok`."""
        violated, untested = [], []
        for name, tally in self.claims.items():
            if self._statements[name].expected_to_fail:
                continue
            if tally.violated:
                violated.append(f"{name} is violated, at worst by instance {tally.worst_index}")
            elif not tally.held:
                untested.append(f"{name} held on no instance")
        missed = (name for name, caught in self.wrong_variants.items() if not caught)
        wrong = (name for name, passed in self._public_calls.items() if not passed)
        failures = violated + untested + [f"a wrong variant was not caught ({x})" for x in missed]
        return failures + [f"a plain call of {x} gave a wrong answer" for x in wrong]

    @property
    def ok(self) -> bool:
        """Whether the run passed.

        Every claim must have held at least once and never been violated, and every wrong variant
        must have been refuted. A claim that is expected to be refuted does not count.
        """
        return not self.failures

    def instance(self, index: Any, claim: str | None = None) -> tuple[Any, Any]:
        """That instance's model in float64, and the key or the inputs that the claim was given.

        A list or an array of indices gives a batch, in that order.

        If a run mixes the paper's claims with your own, the two kinds see different models. The
        result is then the model of your own claims, unless `claim` names one of the paper's.
        """
        indices = np.asarray(-1 if index is None else index)
        if indices.size and indices.dtype.kind not in "iu":
            raise IndexError(f"Instances are numbered by integers, not by {indices.dtype}.")
        for wrong in np.extract((indices < 0) | (indices >= self.instances), indices)[:1]:
            shown = None if index is None else wrong
            raise IndexError(f"This report has instances 0 to {self.instances - 1}, not {shown}.")
        if claim is not None and claim not in self._statements:
            raise KeyError(claim)
        part = next(p for p in self._parts if indices.max(initial=0) < p.start + p.instances)
        if (indices < part.start).any():
            raise IndexError("These instances differ in size or population, and make no batch.")
        stream = next(s for s in reversed(part.streams) if claim is None or claim in dict(s.claims))
        with jax.enable_x64(True):
            model, key = stream.instance(self.seed, indices.astype(np.int64) - part.start)
            own = not isinstance(dict(stream.claims)[claim or stream.claims[-1][0]], SuiteClaim)
            if not own or self._inputs is None:
                return model, key
            return model, over_batch(self._inputs, indices.ndim, key, model)

    def _columns(self) -> dict[str, np.ndarray]:
        """For `to_frame`."""
        if not isinstance(self._records, RecordsInMemory):
            raise InputError("This report kept only counts. Call verify with record=True.")
        return self._records.columns()

    def _covered(self, claim: str, population: str | None = None) -> Coverage:
        parts = [p for p in self._parts if population in (None, p.population)]
        records = self._counts.coverage.get(claim, {})
        return sum((records.get(str(p.start), Coverage()) for p in parts), Coverage())

    @property
    def _populations(self) -> list[str]:
        return list(dict.fromkeys(part.population for part in self._parts))

    @functools.cached_property
    def _sampled_radii(self) -> np.ndarray:
        """A user's claim names no policy, so its ρ is the largest, which costs more than most."""
        streams = [(part.streams[-1], part.instances) for part in self._parts]
        each = [largest_radii(x, self.seed, 0, min(count, sample_size(x))) for x, count in streams]
        radii = np.concatenate(each)
        return radii[~np.isnan(radii)]

    def _scope(self, name: str) -> dict[str, Any]:
        """What the claim says, and what it was tested on."""
        statement, covered = self._statements[name], self._covered(name)
        drawn, sampled = covered.drawn, 0
        if "radius" not in drawn and "discount" in drawn:
            sampled = len(self._sampled_radii)
            drawn = widest(drawn, {"radius": self._sampled_radii.tolist()})
        verdicts = [v.name.lower() for v in Verdict]
        by_population = {
            x: {v: self._covered(name, x).counts.get(v, 0) for v in verdicts}
            for x in self._populations
        }
        return {
            "statement": statement.text,
            "expected_to_fail": statement.expected_to_fail,
            "described": covered.instances,
            "met": covered.counts.get("met", 0),
            "among_met": {k: n for k, n in covered.counts.items() if k not in (*verdicts, "met")},
            "ranges": drawn,
            "ranges_met": covered.met,
            "radius_sample": sampled or covered.instances,
            "populations": by_population,
            "rate_bound": self[name].rate_bound,
            "rate_bounds": {
                x: None if counts["violated"] else rate_bound(counts["held"])
                for x, counts in by_population.items()
            },
        }

    def to_dict(self) -> dict[str, Any]:
        """Everything, as plain JSON values. An infinite ratio is the text "inf"."""

        def plain(x: float | None) -> float | str | None:
            return "inf" if x == math.inf else x

        def counts(t: Tally) -> dict[str, Any]:
            return dataclasses.asdict(t) | {"worst": plain(t.worst), "histogram": list(t.histogram)}

        return {
            "format_version": FORMAT_VERSION,
            "ok": self.ok,
            "seed": self.seed,
            "instances": self.instances,
            "instances_per_second": self.instances_per_second,
            "device": describe_devices(),
            "versions": versions(),
            "dtype": "float64",
            "populations": self._populations,
            "claims": {name: counts(self[name]) | self._scope(name) for name in self._statements},
            "superseded": {
                name: list(map(counts, old)) for name, old in self._counts.superseded.items()
            },
            "histogram_edges": [plain(edge) for edge in HISTOGRAM_EDGES],
            "coverage": dict(self.coverage),
            "wrong_variants": dict(self.wrong_variants),
            "routes": self.routes,
            "models": [
                {
                    "label": p.label,
                    "instances": p.instances,
                    "population": p.population,
                    "states": p.streams[0].n_states,
                    "actions": p.streams[0].n_actions,
                    "families": list(p.streams[0].population.families),
                }
                for p in self._parts
            ],
        }

    def rows(self) -> list[tuple[str, ...]]:
        """The table of counts as text, with its header."""
        return verdict_rows({name: vars(self[name]) for name in self._statements})

    def _refutations(self) -> Iterator[tuple[str, int, str]]:
        """Each claim that failed as expected, the smallest instance that it failed on, and why."""
        by_size = sorted(self._parts, key=lambda p: (p.streams[0].n_states, p.streams[0].n_actions))
        for name, statement in self._statements.items():
            if statement.expected_to_fail and self[name].violated:
                coverage = self._counts.coverage[name]
                firsts = (coverage[str(p.start)].first_violation for p in by_size)
                yield name, next(i for i in firsts if i is not None), statement.refutation

    def _notes(self) -> list[str]:
        """The verdict, and what a reader could wrongly take it to cover."""
        failed = f"Failed: {'; '.join(self.failures)}."
        notes = [f"Passed on {self.instances:,} instances." if self.ok else failed]
        built_in = {n for n, c in self._parts[0].streams[0].claims if isinstance(c, SuiteClaim)}
        held = {n for n, t in self.items() if t.held and not t.violated} - built_in
        if "theorem-4" in built_in:
            amended = self._covered("theorem-4").counts.get("hypothetical_action", 0)
            notes.append(
                f"theorem-4 is amended, and {amended:,} models needed its hypothetical action."
            )
        for name, statement in self._statements.items():
            if statement.expected_to_fail:
                notes.append(f"{name} is expected to be refuted.")
            elif name in held and (ranges := ranges_text(self._scope(name)["ranges"])):
                notes.append(f"{name} held on models with {ranges}.")
        if held:
            notes.append(RATE_BELOW)
        if self.routes:
            notes.append(calls_checked(self.routes))
        if held and self._populations == ["default"]:
            notes.append('These models are mild. For harder ones, pass models="hard".')
        return list(map(printable, notes))

    def __repr__(self) -> str:
        return "\n".join([text_table(self.rows()), *self._notes()])

    def _repr_html_(self) -> str:
        return html_table(self.rows(), " ".join(self._notes()))


def calls_checked(routes: Mapping[str, bool]) -> str:
    *names, last = dict.fromkeys(name.split()[0] for name in routes)
    return (
        f"The run also called {', '.join(names)} and {last} as users do, on one model and on a "
        "batch, and checked the answers against the definitions."
    )


def verdict_rows(claims: Mapping[str, Mapping[str, Any]]) -> list[tuple[str, ...]]:
    """From the fields of each claim's tally."""
    verdicts = [v.name.lower() for v in Verdict]
    rows: list[tuple[str, ...]] = [("claim", *verdicts, "worst error/tolerance", "rate below")]
    for name, c in claims.items():
        worst = "-" if c["worst"] is None else f"{float(c['worst']):.2g}"
        is_bounded = c["held"] and not c["violated"]
        rate = f"{round_up(rate_bound(c['held']) or 0):.2g}" if is_bounded else "-"
        rows.append((name, *(f"{c[v]:,}" for v in verdicts), worst, rate))
    return rows


def describe_devices() -> str:
    every = jax.devices(default_platform())
    devices = f"{len(every)} x {every[0].device_kind}"
    return devices + (f" in {jax.process_count()} processes" if jax.process_count() > 1 else "")


@functools.cache
def versions() -> dict[str, str]:
    from jaxgamma import __version__

    libraries = {name: importlib.metadata.version(name) for name in ("jax", "jaxlib", "numpy")}
    return {"jaxgamma": __version__, **libraries, "python": platform.python_version()}
