"""Draws and examines instances, a chunk at a time, on every device.

Instance i depends on the seed and i alone. It always sits in the same tile, among instances of
its own family, so on a CPU neither the number of instances nor of devices can change a bit of its
result.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, PRNGKeyArray

from jaxgamma.errors import InputError
from jaxgamma.model.mdp import MDP
from jaxgamma.runtime.backend import xp
from jaxgamma.runtime.compiling import (
    KEEP_NAN,
    ONE_CORE_EACH,
    UNOPTIMISED,
    bounded_jit,
    kept,
    known_options,
)
from jaxgamma.runtime.machine import free_memory, require_memory
from jaxgamma.runtime.parallel import local_mesh, on_each_device
from jaxgamma.runtime.placement import cast, default_platform
from jaxgamma.runtime.plan import PLAIN, Call, Plan, make_plan, planned_platform
from jaxgamma.runtime.random_numbers import key_from_seed
from jaxgamma.runtime.tiles import map_tiles
from jaxgamma.runtime.user_functions import FrozenFunction, for_each, freeze
from jaxgamma.solvers.discounted.radius import spectral_radius
from jaxgamma.verification.claims.check import (
    Claim,
    Findings,
    Suite,
    SuiteClaim,
    judge,
    worst_entry,
)
from jaxgamma.verification.run.coverage import Properties, properties_of
from jaxgamma.verification.run.population import Population

_TILES = 9  # In one call on one device, at least. It takes far longer than its dispatch.
_POPULATION_BIT = 24  # Far above those of any index, so that two populations share no key.
_SHORT_RUN_WIDTH = 32  # Code that is not optimised gains nothing from more lanes.
_TINY = 64  # Entries. Up to this many, a tile of four times the kernels' width gains 1.6 times.
_GPU_WIDTH = 2**14  # Nine tiles this wide fill a GPU, and cost a small run little.
_COPIES = 12  # Arrays of a model's size that are alive at once, as XLA's memory analysis has it.


Record = bool | Callable[[Any, Any], Mapping[str, Any]]
COLUMNS = "instance", "claim", "verdict", "error", "tolerance", "family"
"""Those that every record has."""


class Chunk(NamedTuple):
    """Results for consecutive instances. Rows are claims."""

    start: int
    verdict: np.ndarray
    ratio: np.ndarray
    properties: tuple[Properties, ...]
    """For each claim, with the instances on the last axis."""
    recorded: dict[str, np.ndarray]
    """If the stream records: each claim's error and tolerance, and the user's own columns."""


@dataclasses.dataclass(frozen=True)
class Stream:
    """Some claims, on one population at one size."""

    claims: tuple[tuple[str, Claim], ...]
    population: Population
    n_states: int
    n_actions: int
    is_short: bool = False
    """Whether compiling would take longer than running, so that speed is not worth waiting for."""
    given: MDP | None = dataclasses.field(default=None, compare=False)
    """A batch to cycle through. It is data, so models of one size share a compiled program."""
    width: int = 1
    """Instances in a tile."""
    record: Record = False
    platform: str = dataclasses.field(default_factory=planned_platform)
    """Whose plans it follows."""
    mesh: Mesh = dataclasses.field(default_factory=lambda: local_mesh(default_platform()))
    """JAX's default device is set for one thread, so the devices are noted here."""

    @property
    def plan(self) -> Plan:
        entries = self.n_states**2 * self.n_actions
        return make_plan(Call(_GPU_WIDTH, self.n_states, entries, self.platform))

    def with_tiles(self) -> "Stream":
        """With the tiles that suit the platform. They do not depend on the number of instances."""
        if self.platform == "gpu":  # There, one program serves short runs and long ones.
            return dataclasses.replace(self, width=min(self.plan.width, _GPU_WIDTH), is_short=False)
        if self.is_short:
            return dataclasses.replace(self, width=min(self.plan.width, _SHORT_RUN_WIDTH))
        is_tiny = self.n_states**2 * self.n_actions <= _TINY
        return dataclasses.replace(self, width=self.plan.width * (4 if is_tiny else 1))

    @property
    def tiles(self) -> int:
        families = len(self.population.families)
        return -(-_TILES // families) * families

    @property
    def share(self) -> int:
        """Instances in one call on one device."""
        return self.width * self.tiles

    def check_memory(self) -> None:
        needed = 8 * _COPIES * self.n_states**2 * (self.n_actions + 2)
        size = f"{self.n_states} states and {self.n_actions} actions"
        require_memory(size, needed, on_each_device=True)

    def frozen(self) -> "Stream":
        """With the user's functions as they are now, so that no earlier program is reused."""
        are_ours = all(isinstance(claim, SuiteClaim) for _, claim in self.claims)
        if are_ours and not callable(self.record):
            return self
        example = jax.eval_shape(lambda: self.instance(0, 0))
        claims = tuple(
            (name, claim if isinstance(claim, SuiteClaim) else freeze(claim, *example))
            for name, claim in self.claims
        )
        record = _checked_record(self.record, example) if callable(self.record) else self.record
        return dataclasses.replace(self, claims=claims, record=record)

    def instance(self, seed: int, index: Any) -> tuple[Any, PRNGKeyArray]:
        """The model and the key that the claims saw. An array of indices gives a batch."""
        family = index % len(self.population.families)
        number = cast(self.population.number, np.int32)
        numbers = cast(index, np.int64), cast(family, np.int32), number
        bare = Stream((), self.population, self.n_states, self.n_actions, platform="any")
        return _draw_once(bare, self.given, key_from_seed(seed), *numbers)

    def chunks(self, seed: int, start: int, stop: int, variant: int = 0) -> Iterator[Chunk]:
        """`start` is a multiple of `share`."""
        return (self.collect(*x, stop) for x in self.launches(seed, start, stop, variant))

    def launches(
        self, seed: int, start: int, stop: int, variant: int = 0
    ) -> Iterator[tuple[int, Any]]:
        """Each chunk's first instance, and its results on the devices, in the order of `places`.

        One chunk runs while the one before is read.
        """
        devices, key, pending = self.mesh.size, key_from_seed(seed), None
        for first in range(start, stop, devices * self.share):
            starts = first + self.share * np.arange(devices)
            launched = first, self._launch(starts, key, stop, variant)
            if pending:
                yield pending
            pending = launched
        if pending:
            yield pending

    def compiled(self) -> "Stream":
        """With its program ready, and with tiles narrow enough for that program to fit."""
        device = jax.default_device(self.mesh.devices.flat[0])
        with jax.enable_x64(True), jax.set_mesh(None), device:  # Each is set for one thread.
            use = self._program().memory_analysis()
        needed, width = use.temp_size_in_bytes + use.output_size_in_bytes, self.width
        while width > 1 and needed * width > self.width * free_memory(on_each_device=True) // 2:
            width //= 2
        if width < self.width:
            return dataclasses.replace(self, width=width).compiled()
        require_memory("The claims, on one instance,", needed, on_each_device=True)
        return self

    def static(self) -> "Stream":
        return dataclasses.replace(self, given=None)

    def _program(self) -> Any:
        leaves, tree = jax.tree.flatten(self.given)
        types = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves)
        return kept(_compile, self.static(), tree, types)

    def _launch(self, starts: np.ndarray, key: PRNGKeyArray, stop: int, variant: int) -> Any:
        choices = np.array([variant, self.population.number], np.int32)
        return self._program()(starts, self.given, key, np.int64(stop), choices)

    def places(self, count: int) -> Array:
        """For each row of a launch's results, the place of its instance in the chunk."""
        places = xp.arange(count).reshape(-1, self.width, len(self.population.families))
        return places.swapaxes(1, 2).ravel()

    def by_claim(self, by_suite: Sequence[Properties]) -> tuple[Properties, ...]:
        return tuple(by_suite[_suites(self).index(_suite_of(claim))] for _, claim in self.claims)

    def collect(self, start: int, results: Any, stop: int) -> Chunk:
        families = len(self.population.families)

        def in_order(x: Array) -> np.ndarray:
            tiles = np.asarray(x).reshape(-1, families, self.width, *x.shape[1:])
            return tiles.swapaxes(1, 2).reshape(-1, *x.shape[1:])[: stop - start].T

        verdict, ratio, properties, recorded = jax.tree.map(in_order, results)
        return Chunk(start, verdict, ratio, self.by_claim(properties), recorded)


def _checked_record(record: Callable[..., Any], example: Any) -> FrozenFunction:
    frozen = freeze(record, *example)
    if not isinstance(frozen.result, Mapping):
        raise InputError("record must return a dict from the names of columns to numbers.")
    for name, value in frozen.result.items():
        if name in COLUMNS or not isinstance(name, str):
            raise InputError(f"record cannot have a column {name!r}. Give it another name.")
        if (shape := getattr(value, "shape", None)) != ():
            raise InputError(f"record[{name!r}] must be one number, but has the shape {shape}.")
    return frozen


def _suite_of(claim: Claim) -> Suite | None:
    return claim.suite if isinstance(claim, SuiteClaim) else None


def _suites(stream: Stream) -> list[Suite | None]:
    """None stands for the user's claims."""
    return list(dict.fromkeys(_suite_of(claim) for _, claim in stream.claims))


def _draw(
    stream: Stream, given: Any, key: PRNGKeyArray, index: Array, family: Array, number: Array
) -> tuple[Any, PRNGKeyArray]:
    if index.ndim:
        each = functools.partial(_draw, stream, given, key)
        return jax.vmap(each, (0, 0, None))(index, family, number)
    # `fold_in` takes 32 bits, and a long run has more instances than that.
    upper = (index >> 32) + (number << _POPULATION_BIT)
    key = jax.random.fold_in(jax.random.fold_in(key, upper), index & 0xFFFFFFFF)
    for_model, for_claims = jax.random.split(key)
    if stream.population.sample is None:
        return given[index % len(given)], for_claims
    family = family + number * len(stream.population.families)
    plan = PLAIN if stream.platform == "any" else stream.plan
    model = stream.population.sample(for_model, stream.n_states, stream.n_actions, family, plan)
    return model, for_claims


_draw_once = bounded_jit(_draw, 1, KEEP_NAN | UNOPTIMISED)


def _compile(stream: Stream, tree: Any, given: tuple[jax.ShapeDtypeStruct, ...]) -> Any:
    starts, key = np.zeros(stream.mesh.size, np.int64), jax.eval_shape(key_from_seed, 0)
    options = ONE_CORE_EACH | KEEP_NAN | (UNOPTIMISED if stream.is_short else {})
    options = {} if stream.platform == "gpu" else known_options(options)
    program = on_each_device(examine_share(stream), stream.mesh, 4, compiler_options=options)
    arguments = starts, tree.unflatten(given), key, np.int64(0), np.zeros(2, np.int32)
    return program.trace(*arguments).lower().compile()


def examine_share(stream: Stream) -> Callable[..., Any]:
    """The work of one device in one call."""
    families = len(stream.population.families)

    @jax.jit
    def examine(index: Array, family: Array, given: Any, key: PRNGKeyArray, choices: Array) -> Any:
        variant, population = choices
        model, key = _draw(stream, given, key, index, family, population)
        found = {
            suite: suite.examine(model, key, variant) if suite else Findings({}, {})
            for suite in _suites(stream)
        }
        checks = {
            name: found[claim.suite].checks[claim.name]
            if isinstance(claim, SuiteClaim)
            else claim(model, key)
            for name, claim in stream.claims
        }
        judged = itertools.starmap(judge, checks.items())
        verdicts, ratios = map(jnp.stack, zip(*judged, strict=True))
        recorded = dict(stream.record(model, key)) if callable(stream.record) else {}
        if stream.record:
            worst = jnp.array(list(itertools.starmap(worst_entry, checks.items())))
            recorded |= {"error": worst[:, 0], "tolerance": worst[:, 1]}
        return verdicts, ratios, [properties_of(model, x) for x in found.values()], recorded

    def share(start: Array, given: Any, key: PRNGKeyArray, stop: Array, choices: Array) -> Any:
        def examine_tile(indices: Array) -> Any:
            args = (indices[0] % families).astype(jnp.int32), given, key, choices
            return for_each(lambda index: examine(index, *args), indices)

        indices = start[0] + stream.places(stream.share)  # A tile holds one family.
        if stream.platform == "gpu":  # Each launch and each wait then serves all the tiles.
            args = indices, (indices % families).astype(jnp.int32), given, key, choices
            return jax.vmap(examine, (0, 0, None, None, None))(*args)
        # Tiles that lie wholly past the end are left out.
        rows, rest = jnp.divmod(stop - start[0], families * stream.width)
        needed = jnp.clip(rows * families + jnp.minimum(rest, families), 0, stream.tiles)
        return map_tiles(examine_tile, [indices], Plan(width=stream.width), needed)

    return share


_MOST, _MOST_ENTRIES = 4096, 2**20


def sample_size(stream: Stream) -> int:
    """As many instances as are measured in a second or so."""
    return int(np.clip(_MOST_ENTRIES // (stream.n_states**2 * stream.n_actions), 9, _MOST))


@jax.enable_x64(True)
def largest_radii(stream: Stream, seed: int, start: int, stop: int) -> np.ndarray:
    """NaN where an instance is not one MDP."""
    models, _ = stream.instance(seed, np.arange(start, stop))
    if isinstance(models, MDP) and len(models.batch_shape) == 1:
        return np.asarray(spectral_radius(models))
    return np.full(stop - start, np.nan)
