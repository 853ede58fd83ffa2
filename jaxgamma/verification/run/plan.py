"""Which claims meet which models."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax

from jaxgamma.errors import InputError
from jaxgamma.model.arrays import require_count
from jaxgamma.model.mdp import MDP
from jaxgamma.verification.claims.check import Claim, Inputs, SuiteClaim, WithInputs
from jaxgamma.verification.claims.further import further_claims
from jaxgamma.verification.claims.paper import default_claims, paper_claims
from jaxgamma.verification.run.population import BUILT_IN_POPULATIONS, GIVEN, Sampler, population_of
from jaxgamma.verification.run.stream import Record, Stream

Claims = Claim | str | Sequence[Claim | str] | Mapping[str, Claim] | None
MAX_INSTANCES = 10**12
BUILT_IN = {**default_claims, **further_claims}


class Job(NamedTuple):
    """So many models of one size."""

    instances: int
    n_states: int
    n_actions: int
    models: Sampler | str | None = None
    label: str | None = None
    is_short: bool = False
    given: MDP | None = None
    """A batch of models to go through in turn, in place of random ones."""


@dataclasses.dataclass(frozen=True)
class Part:
    """The instances of one size or one model. A report numbers its parts' instances in a row."""

    label: str
    streams: tuple[Stream, ...]
    start: int
    instances: int

    @property
    def population(self) -> str:
        return self.streams[0].population.name


def require_seed(seed: int) -> int:
    if require_count("seed", seed, 0) >= 2**63:
        raise InputError(f"seed must be below 2**63, not {seed}.")
    return int(seed)


def population_name(models: Any) -> str:
    name = "default" if models is None else models
    if not isinstance(name, str) or name not in BUILT_IN_POPULATIONS:
        raise InputError(
            f"models is {models!r}, but it must be {' or '.join(map(repr, BUILT_IN_POPULATIONS))}, "
            "or a function (key, n_states, n_actions) -> model."
        )
    return name


def by_name(claims: Claims) -> dict[str, Claim]:
    if claims is None:
        return dict(paper_claims)
    if callable(claims) or isinstance(claims, str):
        claims = [claims]
    if isinstance(claims, list | tuple):
        listed = dict.fromkeys(_named(c) if isinstance(c, str) else c for c in claims)
        claims = {getattr(claim, "__name__", "claim"): claim for claim in listed}
        if len(claims) < len(listed):
            raise InputError("Two claims have the same name. Give a dict from names to claims.")
    if not isinstance(claims, Mapping) or not claims or not all(map(callable, claims.values())):
        raise InputError(
            "claims must be a function or the name of one of the paper's, a list of these, "
            "or a dict from names to functions."
        )
    return dict(claims)


def with_inputs(claims: dict[str, Claim], inputs: Inputs | None) -> dict[str, Claim]:
    """The paper's claims draw their own policies, and are left as they are."""
    if inputs is None:
        return claims
    own = {name: claim for name, claim in claims.items() if not isinstance(claim, SuiteClaim)}
    if not callable(inputs) or not own:
        raise InputError(
            "inputs must be a function (key, model) -> arrays, for claims of your own."
        )
    return claims | {name: WithInputs(claim, inputs) for name, claim in own.items()}


def _named(name: str) -> Claim:
    if name not in BUILT_IN:
        raise InputError(f"There is no claim {name}, only {', '.join(sorted(BUILT_IN))}.")
    return BUILT_IN[name]


@jax.enable_x64(True)
def plan(claims: dict[str, Claim], jobs: Sequence[Job], record: Record = False) -> tuple[Part, ...]:
    of_paper = tuple(item for item in claims.items() if isinstance(item[1], SuiteClaim))
    others = tuple(item for item in claims.items() if not isinstance(item[1], SuiteClaim))
    parts, start = [], 0
    for job in jobs:
        instances = require_count("instances", job.instances)
        if start + instances >= MAX_INSTANCES:
            raise InputError(
                f"instances must be below {MAX_INSTANCES:,}, which would take two cores a year. "
                "For more, run several seeds."
            )
        size = require_count("n_states", job.n_states), require_count("n_actions", job.n_actions)
        if job.given is not None:
            groups = [(of_paper + others, GIVEN)]
        elif callable(job.models):
            groups = [(of_paper + others, population_of(job.models, *size))]
        else:
            populations = BUILT_IN_POPULATIONS[population_name(job.models)]
            groups = list(zip((of_paper, others), populations, strict=True))
        streams = tuple(
            Stream(group, population, *size, job.is_short, job.given, record=record).with_tiles()
            for group, population in groups
            if group
        )
        streams[0].check_memory()
        streams = tuple(stream.frozen() for stream in streams)
        label = job.label or "{} states, {} actions".format(*size)
        suffix = ", hard" if job.models == "hard" else ""
        parts.append(Part(label + suffix, streams, start, instances))
        start += instances
    return tuple(parts)
