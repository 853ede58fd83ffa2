"""The counts of an unfinished run on disk, with a fingerprint of each claim that they count.

To take a fingerprint, the claim is run on the first instances of each part, as it is and in each
wrong variant. The error of a true statement is rounding, which differs between machines. The error
of a wrong variant is not, and it moves with the instances, the statement and the tolerance.
"""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgamma.errors import InputError
from jaxgamma.io.atomic import replacing
from jaxgamma.verification.claims.check import SuiteClaim, Verdict
from jaxgamma.verification.run.counts import Counts, stratum
from jaxgamma.verification.run.plan import Part
from jaxgamma.verification.run.stream import Chunk, Stream

Fingerprint = dict[str, Any]

_MOST, _ONE_IN = 288, 100  # The instances of a part that are used.
_UNSTEADY = 1e-12  # This near to a radius of 1, the last bits of a draw decide the verdict.
_CLEAR = 100.0, 1e30  # Between these, an error over tolerance is neither rounding nor overflow.
# Rounding moves a figure by up to 5e-4. A tolerance that is 2% larger moves it by more than this.
_SAME = 2e-3
_DECIDED_BY_ROUNDING = "every discount below 1"  # This variant compares sums of probabilities to 1.


@jax.enable_x64(True)
def fingerprints(parts: Sequence[Part], seed: int) -> dict[str, Fingerprint]:
    """Of the paper's claims, by name."""
    found: dict[str, Fingerprint] = {}
    for part in parts:
        stream, count = part.streams[0], int(np.clip(part.instances // _ONE_IN, 1, _MOST))
        plain = _examine(stream, seed, count, 0)
        for row, (name, claim) in enumerate(stream.claims):
            assert isinstance(claim, SuiteClaim)
            ranges, features = plain.properties[row].ranges, plain.properties[row].features
            is_near_one = abs(ranges["radius"][0] - 1) < _UNSTEADY
            steady = ~is_near_one | features.get("closed_class", False)
            figures = [part.start, *np.bincount(plain.verdict[row, steady], minlength=len(Verdict))]
            figures += [np.arcsinh(ranges[x]).mean() for x in ("discount", "reward")]
            entry = found.setdefault(name, {"statement": claim.statement.text, "figures": []})
            entry["figures"] += np.nan_to_num(np.array(figures, float)).tolist()
            for number, (about, way) in enumerate(claim.suite.variants, 1):
                if about == claim.name:
                    ratio = _examine(stream, seed, count, number).ratio[row, steady]
                    figure = np.log10(np.clip(np.nan_to_num(ratio), *_CLEAR)).sum() / count
                    entry["figures"].append(None if way == _DECIDED_BY_ROUNDING else float(figure))
    return found


def _examine(stream: Stream, seed: int, count: int, variant: int) -> Chunk:
    chunks = (chunk._replace(start=None) for chunk in stream.chunks(seed, 0, count, variant))  # type: ignore[arg-type]
    return jax.tree.map(lambda *x: np.concatenate(x, -1), *chunks)


def same(old: Fingerprint, new: Fingerprint) -> bool:
    """Whether two fingerprints are of one claim. A figure that is None is not compared."""
    if old["statement"] != new["statement"] or len(old["figures"]) != len(new["figures"]):
        return False
    pairs = zip(old["figures"], new["figures"], strict=True)
    return all(a is None or b is None or abs(a - b) <= _SAME for a, b in pairs)


FORMAT_VERSION = 2
_KIND = "jaxgamma checkpoint"

AS_IN_FORMAT_1 = frozenset(
    {"theorem-2", "theorem-3", "theorem-5", "theorem-6", "theorem-7", "section-4.9"}
)
"""Format 1 has no fingerprints. A test holds these claims to the counts that its release gave."""


class Checkpoint(NamedTuple):
    arguments: dict[str, Any]
    """What was asked for, as JSON values."""
    counts: Counts
    fingerprints: dict[str, Fingerprint] | None
    records: dict[str, Any] | None = None
    """How much of a file of records had been written."""

    def changed(self, now: dict[str, Fingerprint]) -> list[str]:
        """The claims that no longer compute what was counted."""
        if self.fingerprints is None:
            return [name for name in self.counts.tallies if name not in AS_IN_FORMAT_1]
        then = self.fingerprints
        return [x for x in self.counts.tallies if not (x in now and same(then[x], now[x]))]


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    content = {"kind": _KIND, "format_version": FORMAT_VERSION, **checkpoint._asdict()}
    with replacing(path) as file:
        file.write(json.dumps(content | {"counts": dataclasses.asdict(checkpoint.counts)}).encode())


def read_checkpoint(path: Path, arguments: dict[str, Any]) -> Checkpoint:
    """It has no counts if there is no such file. One for other arguments is refused."""
    if not path.exists():
        return Checkpoint(arguments, Counts(), {})
    advice = "It was left as it is; name another checkpoint, or delete it."
    try:
        content = json.loads(path.read_bytes())
        if content["kind"] != _KIND:
            raise KeyError("kind")
        if (version := content["format_version"]) not in range(1, FORMAT_VERSION + 1):
            newest = f"this jaxgamma reads up to {FORMAT_VERSION}"
            problem = f"has format version {version}, and {newest}"
        elif difference := differences(content["arguments"], arguments):
            problem = f"was made with {difference}"
        elif version == 1:
            return Checkpoint(arguments, Counts.from_json(_upgraded(content["counts"])), None)
        else:
            counts = Counts.from_json(content["counts"])
            kept = {name: content["fingerprints"][name] for name in counts.tallies}
            return Checkpoint(arguments, counts, kept, content.get("records"))
    except (ValueError, LookupError, TypeError, AttributeError):
        problem = "is not a whole checkpoint of jaxgamma verify"
    raise InputError(f"{path} {problem}. {advice}")


def _upgraded(counts: dict[str, Any]) -> dict[str, Any]:
    """Format 1 has no coverage, and one shortlist for all of a claim's instances."""
    shortlists = {name: {stratum(0, "any"): x} for name, x in counts["shortlists"].items()}
    return counts | {"shortlists": shortlists, "coverage": {}, "superseded": {}}


def differences(theirs: dict[str, Any], ours: dict[str, Any]) -> str:
    """How other arguments differ from ours, as text that is empty if they do not."""
    changed = (name for name, value in ours.items() if theirs.get(name) != value)
    return "; ".join(f"{name} {theirs.get(name)}, not {ours[name]}" for name in changed)
