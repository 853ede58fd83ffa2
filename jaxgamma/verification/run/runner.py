"""Runs claims over many instances, and adds up the verdicts."""

import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxgamma.errors import InputError
from jaxgamma.runtime.backend import host, xp
from jaxgamma.runtime.compiling import bounded_jit
from jaxgamma.runtime.placement import to_host
from jaxgamma.verification.claims import check
from jaxgamma.verification.claims.paper import default_claims
from jaxgamma.verification.claims.public_calls import check_public_calls
from jaxgamma.verification.run.counts import Counts, Shortlist, Tally, stratum
from jaxgamma.verification.run.coverage import SHARES, Coverage
from jaxgamma.verification.run.plan import (
    BUILT_IN,
    Claims,
    Job,
    Part,
    by_name,
    plan,
    require_seed,
    with_inputs,
)
from jaxgamma.verification.run.population import EITHER_SIDE, Sampler
from jaxgamma.verification.run.processes import ProcessGroup
from jaxgamma.verification.run.records import Records, RecordsInMemory
from jaxgamma.verification.run.report import Report
from jaxgamma.verification.run.stream import Record, Stream

_ROUND_SECONDS = 1.0  # From one exchange of counts, and one checkpoint, to the next.


def verify(
    claims: Claims = None,
    *,
    instances: int,
    n_states: int,
    n_actions: int,
    seed: int = 0,
    models: Sampler | str | None = None,
    inputs: check.Inputs | None = None,
    record: Record = False,
) -> Report:
    """Check claims on random models, and count the verdicts.

    The run uses float64 and every device, and its memory does not grow with the number of
    instances. With the paper's claims, it also tries wrong variants of them, which it must refute.

    Args:
        claims: A function `claim(model, key) -> Check` about one instance, or a list or a dict of
            such functions. Each is compiled and vectorised. The default is `paper_claims`, together
            with `"theorem-4-as-printed"`. A list may also hold the names of these claims, or
            `"theorem-2"`, `"theorem-3"`, `"theorem-5"`, `"section-4.9"` and `"section-5.1"`.
        instances: The number of models. Instance i depends only on `seed` and i.
        n_states: The number of states.
        n_actions: The number of actions.
        seed: A whole number, 0 or more.
        models: By default, the paper's claims see both admissible and inadmissible models, and your
            own claims see admissible models of each family of `random_mdp`. `"hard"` gives
            admissible models with spectral radii up to 1 − 1e-9, discounts from 0 to 1e6, rewards
            of many scales, long cycles and unavailable actions. You may also give a function
            `models(key, n_states, n_actions)` that returns an MDP or any pytree.
        inputs: A function `inputs(key, model)` that draws anything else that your claims need, as a
            pytree of arrays. The claims are then called as `claim(model, inputs)`.
        record: True keeps each instance's verdict, error and tolerance for `to_frame(report)`. A
            function adds columns. It is called like a claim, and returns a dict of numbers.

    Raises:
        ValueError: For a bad argument, or if a model or a record cannot fit in memory.

    >>> def discount_below_one(model, key):
    ...     return jg.Check(error=model.discount.max(), tolerance=1)
    >>> report = jg.verify(discount_below_one, instances=1000, n_states=3, n_actions=2)
    >>> model, key = report.instance(report["discount_below_one"].worst_index)
    >>> print(report.ok, np.max(np.asarray(model.discount)) > 1)
    False True
    """
    if not isinstance(record, bool) and not callable(record):
        raise InputError(
            "record must be True, False or a function (model, key) -> dict of numbers."
        )
    jobs, records = [Job(instances, n_states, n_actions, models)], RecordsInMemory(record)
    return run(claims, jobs, seed, inputs=inputs, records=records if record else None)


def run(
    claims: Claims,
    jobs: Sequence[Job],
    seed: int,
    *,
    inputs: check.Inputs | None = None,
    records: Records | None = None,
    shortlist: int | None = None,
    processes: ProcessGroup | None = None,
    resume: Callable[[Sequence[Part]], Counts] = lambda parts: Counts(),
    progress: Callable[[str, Counts], None] = lambda doing, counts: None,
) -> Report:
    """One report on all the jobs.

    `progress` hears what is being done, and the counts so far. `resume` is shown the compiled
    parts, and gives the counts from which to go on.
    """
    named, seed = default_claims if claims is None else by_name(claims), require_seed(seed)
    record: Any = records.record if records else False
    record = check.WithInputs(record, inputs) if callable(record) and inputs else record
    with jax.set_mesh(None):  # A run has its own.
        parts = plan(with_inputs(named, inputs), jobs, record)
    if records:
        records.require_room(parts)
    with ThreadPoolExecutor(1) as pool:  # The public calls compile while the claims do.
        of_the_paper = any(claim in BUILT_IN.values() for claim in named.values())
        device = jax.config.values["jax_default_device"]
        public_calls: Any = pool.submit(
            lambda: check_public_calls(seed, device) if of_the_paper else {}
        )
        parts = _compiled(parts)
    statements = {name: check.statement_of(claim) for name, claim in named.items()}
    counts = resume(parts)
    counter = _Counter(seed, statements, shortlist, counts, processes or ProcessGroup(), records)
    with jax.enable_x64(True), jax.set_mesh(None):
        for part in parts:
            for stream in part.streams:
                for new in counter.rounds(part, stream):
                    counts += new
                    progress(part.label, counts)
        progress("trying wrong variants", counts)
        caught = try_wrong_variants(parts, seed)
    shares = {name: count / counts.examined for name, count in sorted(counts.features.items())}
    tallies = {name: counts.tallies[name] for name in named}
    hidden = parts, counts, statements, inputs, public_calls.result(), records
    return Report(tallies, shares, caught, seed, counts.seconds, *hidden)


@dataclasses.dataclass(frozen=True)
class _Counter:
    seed: int
    statements: dict[str, check.Statement]
    shortlist: int | None
    resumed: Counts
    """What it holds is not counted again."""
    processes: ProcessGroup
    records: Records | None

    def rounds(self, part: Part, stream: Stream) -> Iterator[Counts]:
        """All processes' counts, with no gap between two rounds.

        In each, a process takes as many instances as it expects to examine in the time allowed.
        """
        done = min(self.resumed.tallied(name) for name, _ in stream.claims)
        done = min(done, self.records.resumed if self.records else done) - part.start
        if done < part.instances:
            done = max(done - done % stream.share, 0)
        chunk, chunks = stream.share * stream.mesh.size, 1
        while done < part.instances:
            sizes = self.processes.gather(chunk * chunks)
            began = time.perf_counter()
            start = done + sum(sizes[: self.processes.rank])
            stop = min(start + sizes[self.processes.rank], part.instances)
            found = stream.launches(self.seed, start, stop)
            own = sum((self._count(part, stream, *x, stop) for x in found), Counts())
            chunks = int(min(8, _ROUND_SECONDS / (time.perf_counter() - began)) * chunks) or 1
            joint = map(Counts.from_json, self.processes.gather(dataclasses.asdict(own)))
            done += sum(sizes)
            yield sum(joint, Counts(seconds=time.perf_counter() - began))

    def _count(self, part: Part, stream: Stream, start: int, results: Any, stop: int) -> Counts:
        names, first = [name for name, _ in stream.claims], part.start + start
        end = min(part.start + stop, first + len(results[0]))
        seen = [(self.resumed.tallied(name), self.resumed.covered(name)) for name in names]
        extensions = tuple(tuple(self.statements[name].extensions) for name in names)
        limits = np.array([first, end, self.resumed.examined]), np.array(seen)
        if stream.platform == "gpu":
            on_device = _sums_on_device(stream.static(), extensions, results[:3], *limits)
            sums = jax.device_get(on_device)
        else:
            with host():
                sums = _sums(stream, extensions, to_host(results[:3]), *limits)
        examined, shares, by_claim = sums
        counts = Counts()
        if stream is part.streams[0]:
            counts = Counts(int(examined), {name: int(x) for name, x in shares.items()})
        for name, (_, covered), (tally, coverage) in zip(names, seen, by_claim, strict=True):
            counts.tallies[name], counts.shortlists[name] = Tally.of(tally), {}
            counts.coverage[name] = {str(part.start): Coverage.of(max(end, covered), coverage)}
        if not self.records and self.shortlist is None:
            return counts
        chunk = stream.collect(start, results, stop)  # Only these need each instance on the host.
        if self.records:
            self.records.add(part, stream, chunk)
        for name, (tallied, _), verdict, ratio in zip(names, seen, *chunk[1:3], strict=True):
            skip = max(tallied - first, 0)
            rows = first + skip, verdict[skip:], ratio[skip:]
            counts.shortlists[name] = self._shortlists(part, stream, name, *rows)
        return counts

    def _shortlists(
        self, part: Part, stream: Stream, name: str, start: int, verdict: Any, ratio: Any
    ) -> dict[str, Shortlist]:
        if self.shortlist is None:
            return {}
        index, families = start + np.arange(len(verdict)), stream.population.families
        refutable, lists = self.statements[name].expected_to_fail, {}
        for number, family in enumerate(families):
            own = (index - part.start) % len(families) == number
            rows = index[own], verdict[own], ratio[own]
            lists[stratum(part.start, family)] = Shortlist.of(self.shortlist, *rows, refutable)
        return lists


def _sums(stream: Stream, extensions: Any, results: Any, limits: Any, seen: Any) -> Any:
    """Reduces a launch to a few numbers. Instances that a resumed run had seen are left out."""
    (verdicts, ratios, by_suite), (first, end, examined) = results, limits
    index, by_claim = first + stream.places(len(verdicts)), []
    for i, properties in enumerate(each := stream.by_claim(by_suite)):
        untallied, uncovered = ((index >= done) & (index < end) for done in seen[i])
        verdict, ratio = xp.array(verdicts[:, i]), xp.array(ratios[:, i])
        coverage = Coverage.sums(index, uncovered, verdict, properties, extensions[i])
        by_claim.append((Tally.sums(index, untallied, verdict, ratio), coverage))
    is_new, features = (index >= examined) & (index < end), each[0].features
    present = [name for name in SHARES if name in features]
    shares = {name: xp.count_nonzero(features[name] & is_new) for name in present}
    return xp.count_nonzero(is_new), shares, by_claim


_sums_on_device = bounded_jit(_sums, 2)


def _compiled(parts: tuple[Part, ...]) -> tuple[Part, ...]:
    streams = list(dict.fromkeys(stream for part in parts for stream in part.streams))
    with ThreadPoolExecutor(streams[0].mesh.size + 1) as pool:
        # A traceback into the user's claim is clearer from this thread.
        ready = (pool.map if len(streams) > 1 else map)(Stream.compiled, streams)
        widths = {stream: done.width for stream, done in zip(streams, ready, strict=True)}
    each = (tuple(dataclasses.replace(x, width=widths[x]) for x in part.streams) for part in parts)
    return tuple(dataclasses.replace(part, streams=x) for part, x in zip(parts, each, strict=True))


_SAMPLE = 4096  # The most instances on which one wrong variant is tried.
_SIZE = 3, 2


def try_wrong_variants(parts: Sequence[Part], seed: int) -> dict[str, bool]:
    """Try each on a program that the run has compiled, or else on small built-in models.

    Some cannot be wrong on the run's own models: with one action, say, every policy is optimal.
    """
    own = parts[0].streams[0]
    # The hard population compares equal, as it shares the program. But its models all converge.
    if own.population == EITHER_SIDE:
        own = dataclasses.replace(own, population=EITHER_SIDE)
    claims = tuple(item for item in own.claims if isinstance(item[1], check.SuiteClaim))
    small = Stream(claims, EITHER_SIDE, *_SIZE, is_short=True).with_tiles()

    def catches(stream: Stream, row: int, variant: int, sample: int) -> bool:
        starts = range(0, sample, stream.share)
        chunks = (next(stream.chunks(seed, i, i + stream.share, variant)) for i in starts)
        return any((chunk.verdict[row] == check.Verdict.VIOLATED).any() for chunk in chunks)

    caught = {}
    for row, (name, claim) in enumerate(claims):
        assert isinstance(claim, check.SuiteClaim)
        for number, (about, way) in enumerate(claim.suite.variants, 1):
            if about == claim.name:
                at_once = own.width > 1 and catches(own, row, number, own.share)
                caught[f"{name}: {way}"] = at_once or catches(small, row, number, _SAMPLE)
    return caught
