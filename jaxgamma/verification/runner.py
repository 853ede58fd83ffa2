"""Runs claims over many instances, and adds up the verdicts."""

import collections
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax

from jaxgamma.model.mdp import MDP
from jaxgamma.model.sampling import require_count
from jaxgamma.verification.check import Claim, SuiteClaim, Verdict
from jaxgamma.verification.paper import paper_claims
from jaxgamma.verification.population import ADMISSIBLE, EITHER_SIDE, GIVEN, Sampler, population_of
from jaxgamma.verification.report import Part, Report, Tally
from jaxgamma.verification.stream import Stream

_VARIANT_SAMPLE = 4096  # The most instances on which one wrong variant is tried.
_VARIANT_SIZE = 3, 2


class Job(NamedTuple):
    """So many models of one size."""

    instances: int
    n_states: int
    n_actions: int
    models: Sampler | None = None
    label: str | None = None
    brief: bool = False
    given: MDP | None = None
    """A batch of models to go through in turn, in place of random ones."""


def verify(
    claims: Claim | Mapping[str, Claim] | None = None,
    *,
    instances: int,
    n_states: int,
    n_actions: int,
    seed: int = 0,
    models: Sampler | None = None,
) -> Report:
    """Check claims on random models, in float64, on every device, in constant memory.

    With the paper's claims, wrong variants of them are tried too, and must be caught.

    Args:
        claims: A function `claim(model, key) -> Check` about one instance, or a dict of them by
            name. It is compiled and vectorised. The default is `paper_claims`.
        instances: How many models. Instance i depends only on `seed` and i.
        n_states: S.
        n_actions: A.
        seed: A whole number, 0 or more.
        models: A function `models(key, n_states, n_actions)` that returns an MDP or any pytree.
            Without it the paper's claims see every family, admissible or not, and other claims
            see admissible models of each family of `random_mdp`.

    >>> def discount_below_one(model, key):
    ...     return jg.Check(error=model.discount.max(), tolerance=1)
    >>> report = jg.verify(discount_below_one, instances=1000, n_states=3, n_actions=2)
    >>> model, key = report.instance(report["discount_below_one"].worst_index)
    >>> print(report.ok, np.max(np.asarray(model.discount)) > 1)
    False True
    """
    return run(claims, [Job(instances, n_states, n_actions, models)], seed)


def run(
    claims: Claim | Mapping[str, Claim] | None,
    jobs: Sequence[Job],
    seed: int,
    progress: Callable[[str, int], None] = lambda doing, done: None,
) -> Report:
    """One report on all the jobs. `progress` hears what is being done, and how many are done."""
    named = _by_name(claims)
    if require_count("seed", seed, 0) >= 2**63:
        raise ValueError(f"seed must be below 2**63, not {seed}.")
    parts = _plan(named, jobs)
    tallies = dict.fromkeys(named, Tally())
    features: collections.Counter[str] = collections.Counter()
    seconds = 0.0
    progress("compiling", 0)
    _compile([stream for part in parts for stream in part.streams])
    with jax.enable_x64(True):
        for part in parts:
            for stream in part.streams:
                began = time.perf_counter()
                for chunk in stream.chunks(seed, 0, part.instances):
                    first = part.start + chunk.start
                    for (name, _), verdict, ratio in zip(
                        stream.claims, chunk.verdict, chunk.ratio, strict=True
                    ):
                        tallies[name] += Tally.of(first, verdict, ratio)
                    if stream is part.streams[0]:
                        features.update({name: int(x.sum()) for name, x in chunk.features.items()})
                    progress(part.label, first + chunk.verdict.shape[1])
                seconds += time.perf_counter() - began
        total = parts[-1].start + parts[-1].instances
        progress("trying wrong variants", total)
        caught = _try_wrong_variants(parts, seed)
    coverage = {name: count / total for name, count in sorted(features.items())}
    return Report(tallies, coverage, caught, int(seed), seconds, parts)


def _compile(streams: list[Stream]) -> None:
    if len(streams) == 1:  # A traceback into the user's claim is clearer from this thread.
        streams[0].compile()
        return
    with ThreadPoolExecutor(jax.local_device_count() + 1) as pool:
        list(pool.map(Stream.compile, dict.fromkeys(streams)))


def _by_name(claims: Claim | Mapping[str, Claim] | None) -> dict[str, Claim]:
    if claims is None:
        return dict(paper_claims)
    if callable(claims):
        return {getattr(claims, "__name__", "claim"): claims}
    if not isinstance(claims, Mapping) or not claims or not all(map(callable, claims.values())):
        raise ValueError(
            "claims must be a function, or a dict from names to at least one function."
        )
    return dict(claims)


def _plan(claims: dict[str, Claim], jobs: Sequence[Job]) -> tuple[Part, ...]:
    of_paper = tuple(item for item in claims.items() if isinstance(item[1], SuiteClaim))
    others = tuple(item for item in claims.items() if not isinstance(item[1], SuiteClaim))
    parts, start = [], 0
    for job in jobs:
        instances = require_count("instances", job.instances)
        size = require_count("n_states", job.n_states), require_count("n_actions", job.n_actions)
        if job.given is not None:
            groups = [(of_paper + others, GIVEN)]
        elif job.models is None:
            groups = [(of_paper, EITHER_SIDE), (others, ADMISSIBLE)]
        elif callable(job.models):
            groups = [(of_paper + others, population_of(job.models))]
        else:
            raise ValueError("models must be a function (key, n_states, n_actions) -> model.")
        streams = tuple(
            Stream(group, population, *size, job.brief, job.given)
            for group, population in groups
            if group
        )
        streams[0].check_memory()
        parts.append(
            Part(job.label or "{} states, {} actions".format(*size), streams, start, instances)
        )
        start += instances
    return tuple(parts)


def _try_wrong_variants(parts: Sequence[Part], seed: int) -> dict[str, bool]:
    """Try each on a program that the run has compiled, or else on small built-in models.

    Some cannot be wrong on the run's own models: with one action, say, every policy is optimal.
    """
    own = parts[0].streams[0]
    claims = tuple(item for item in own.claims if isinstance(item[1], SuiteClaim))
    small = Stream(claims, EITHER_SIDE, *_VARIANT_SIZE, brief=True)

    def catches(stream: Stream, row: int, variant: int, sample: int) -> bool:
        chunks = (
            next(stream.chunks(seed, i, i + stream.share, variant))
            for i in range(0, sample, stream.share)
        )
        return any((chunk.verdict[row] == Verdict.VIOLATED).any() for chunk in chunks)

    caught = {}
    for row, (name, claim) in enumerate(claims):
        assert isinstance(claim, SuiteClaim)
        for number, (about, way) in enumerate(claim.suite.variants, 1):
            if about == claim.name:
                cheap = own.width > 1
                caught[f"{name}: {way}"] = (
                    cheap and catches(own, row, number, own.share)
                ) or catches(small, row, number, _VARIANT_SAMPLE)
    return caught
