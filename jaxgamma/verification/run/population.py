"""The built-in random models. A claim is never told which family its model came from.

The hard population has admissible models with what the default one never draws. Each of its
families is hard in one way, because with every way at once, rounding would decide nothing.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxgamma.model.mdp import MDP, assembled
from jaxgamma.model.sampling import FAMILIES, draw, planted_discount
from jaxgamma.runtime.backend import xp
from jaxgamma.runtime.control import mark_varying
from jaxgamma.runtime.plan import Plan
from jaxgamma.runtime.random_numbers import key_from_seed, normal, uniform
from jaxgamma.runtime.user_functions import FrozenFunction, freeze


class _Recipe(NamedTuple):
    base: int
    """The family of `random_mdp` whose transitions it starts from."""
    nines: tuple[float, float]
    """The range of −log₁₀(1 − ρ)."""
    steepness: float = 0
    """log₁₀ of the most by which two states' weights differ, and so of the largest Γ."""
    stopping: float = 0
    """The share of actions with Γ = 0."""
    decades: float = 0
    """The standard deviation of log₁₀ of the factor on each reward."""
    one_sign: bool = False
    masked: bool = False
    cycle: bool = False
    blocks: bool = False


_DENSE, _SPARSE, _DETERMINISTIC = map(FAMILIES.index, ("dense", "sparse", "deterministic"))
_RECIPES = {
    "critical": _Recipe(_DENSE, (2, 9)),
    "stopping": _Recipe(_SPARSE, (0.3, 4), stopping=0.3),
    "steep": _Recipe(_DETERMINISTIC, (0.3, 2.5), steepness=6),
    "one-signed": _Recipe(_SPARSE, (2, 9), one_sign=True),
    "many-scaled": _Recipe(_SPARSE, (0.3, 4), decades=3),
    "cycle": _Recipe(_DETERMINISTIC, (2, 8), cycle=True),
    "decomposable": _Recipe(_DENSE, (2, 8), blocks=True),
    "masked": _Recipe(_SPARSE, (2, 6), masked=True),
    "combined": _Recipe(_SPARSE, (1, 4), steepness=3, stopping=0.1, decades=1, masked=True),
}
HARD_FAMILIES = tuple(_RECIPES)
HARD_BASES = tuple(recipe.base for recipe in _RECIPES.values())
_COLUMNS = [np.array(column) for column in zip(*_RECIPES.values(), strict=True)]


class Draws(NamedTuple):
    """The random numbers from which a model of any built-in family is made. They may be batched."""

    transition: Float[Array, "S A S"]
    reward: Float[Array, "S A"]
    contraction: Float[Array, "S A"]
    """Uniform from 0.5 to 0.99."""
    log_weights: Float[Array, " S"]
    """Normal, with a standard deviation of 0.5."""
    levels: Float[Array, "3 ..."]
    """Uniform from 0 to 1."""
    noise: Float[Array, "S A+1"]
    """Standard normal."""


class Parts(NamedTuple):
    transition: Float[Array, "S A S"]
    reward: Float[Array, "S A"]
    discount: Float[Array, "S A"]
    available: Bool[Array, "S A"]


def hard_model(drawn: Draws, family: Array | int) -> Parts:
    recipe = _Recipe._make(xp.asarray(column)[family] for column in _COLUMNS)
    level, side, depth = drawn.levels[..., None, None]
    n_states, n_actions = drawn.reward.shape[-2:]
    states, first = np.arange(n_states), (np.arange(n_actions) == 0)[None]

    around = np.roll(np.eye(n_states), 1, 1)[:, None]
    transition = xp.where(recipe.cycle & first[..., None], around, drawn.transition)
    across = (states[:, None] < n_states // 2) != (states[None] < n_states // 2)
    transition *= xp.where(recipe.blocks & across[:, None], 10 ** -(3 + 9 * depth[..., None]), 1)
    transition /= transition.sum(-1, keepdims=True)

    radius = 1 - 10 ** -(recipe.nines[0] + (recipe.nines[1] - recipe.nines[0]) * level)
    height = xp.clip(0.5 + 0.7 * drawn.log_weights, 0, 1)
    log_weights = xp.where(recipe.steepness > 0, np.log(10) * recipe.steepness * height, height)
    discount = planted_discount(radius, xp.exp(log_weights), transition)
    discount = xp.where(drawn.contraction < 0.5 + 0.49 * recipe.stopping, 0, discount)

    reward = drawn.reward * xp.exp(np.log(10) * recipe.decades * drawn.noise[..., 1:])
    reward = xp.where(recipe.one_sign, xp.sign(side - 0.5) * xp.abs(reward), reward)
    # The first action is always there, so that a claim can name one policy that every model has.
    available = ~recipe.masked | first | (drawn.contraction < 0.8)
    transition = transition * available[..., None]
    return Parts(transition, xp.where(available, reward, 0), discount, available)


Sampler = Callable[[PRNGKeyArray, int, int], Any]


@dataclasses.dataclass(frozen=True)
class Population:
    """Instance i is drawn from family i mod the number of families."""

    name: str = dataclasses.field(compare=False)
    families: tuple[str, ...] = dataclasses.field(compare=False)
    sample: Callable[[PRNGKeyArray, int, int, Array, Plan], Any] | None
    """None where the models are given."""
    number: int = dataclasses.field(default=0, compare=False)
    """Populations with one `sample` have as many families each, and share a compiled program, to
    which this is data. `sample` numbers all their families in a row."""


def population_of(sampler: Sampler, n_states: int, n_actions: int) -> Population:
    """A user's own models, at one size."""
    frozen = freeze(_AtSize(sampler, n_states, n_actions), jax.eval_shape(key_from_seed, 0))
    return Population("custom", ("custom",), _OneFamily(frozen))


@dataclasses.dataclass(frozen=True)
class _AtSize:
    sampler: Sampler
    n_states: int
    n_actions: int

    def __call__(self, key: PRNGKeyArray) -> Any:
        return self.sampler(key, self.n_states, self.n_actions)


@dataclasses.dataclass(frozen=True)
class _OneFamily:
    draw: FrozenFunction

    def __call__(self, key: PRNGKeyArray, *_: Any) -> Any:
        return self.draw(key)


GIVEN = Population("given", ("given",), None)


def assemble(
    transition: Any, reward: Any, discount: Any, available: Any = True, terminal: Any = False
) -> MDP:
    """These models are valid by construction, so they skip the constructor's checks."""
    available = xp.broadcast_to(available, reward.shape)
    masks = {"available": available, "terminal": xp.broadcast_to(terminal, reward.shape[:-1])}
    return assembled(transition=transition, reward=reward, discount=discount, **masks)


def _admissible(key: PRNGKeyArray, n_states: int, n_actions: int, family: Array, plan: Plan) -> MDP:
    transition, reward, contraction, log_weights = draw(key, n_states, n_actions, family, float)
    discount = planted_discount(contraction, jnp.exp(log_weights), transition)
    return assemble(transition, reward, discount)


ADMISSIBLE = Population("default", FAMILIES, _admissible)

# Each further family, and the one whose transitions it borrows.
_FURTHER = {"transition": "dense", "scaled": "sparse", "edge": "dense", "episodic": "sparse"}
_EVERY = (*FAMILIES, *_FURTHER)


_BASES = *(FAMILIES.index(_FURTHER.get(name, name)) for name in _EVERY), *HARD_BASES


def _draws(key: PRNGKeyArray, n_states: int, n_actions: int, family: Array) -> Draws:
    keys = jax.random.split(key, 3)
    drawn = draw(keys[0], n_states, n_actions, jnp.array(_BASES)[family], float)
    noise = normal(keys[2], (n_states, n_actions + 1), float)
    return Draws(*drawn, uniform(keys[1], (3,), float), noise)


def _hard(key: PRNGKeyArray, n_states: int, n_actions: int, family: Array, plan: Plan) -> MDP:
    return assemble(*hard_model(_draws(key, n_states, n_actions, family), family - len(_EVERY)))


def _default_or_hard(
    key: PRNGKeyArray, n_states: int, n_actions: int, family: Array, plan: Plan
) -> MDP:
    def hard(drawn: Draws, family: Array) -> MDP:
        parts = hard_model(drawn, family - len(_EVERY))
        by_next_state = jnp.broadcast_to(parts.discount[..., None], parts.transition.shape)
        return mark_varying(assemble(*parts._replace(discount=by_next_state)), drawn)

    drawn = _draws(key, n_states, n_actions, family)
    either_side = functools.partial(_either_side, plan)
    return lax.cond(family < len(_EVERY), either_side, hard, drawn, family)


def _either_side(plan: Plan, drawn: Draws, family: Array) -> MDP:
    def of(name: str) -> Array:
        return family == _EVERY.index(name)

    transition, reward, contraction, log_weights, (level, side, depth), _ = drawn
    n_states, n_actions = reward.shape
    noise = plan.materialize(lambda x: jnp.exp(0.4 * x), drawn.noise)
    first = (jnp.arange(n_states) == 0)[:, None]

    # Most discounts know nothing of the boundary. Others have a planted radius: far from 1 with
    # discounts orders of magnitude apart, or within 1e-16 to 0.1 of it.
    blind = (0.3 + 0.9 * level) * noise[:, 1:]
    blind = jnp.where(of("ties"), blind[:, jnp.arange(n_actions) // 2], blind)
    near_one = 1 + jnp.sign(side - 0.5) * 10 ** -(1 + 15 * depth)
    usual = 0.5 + 0.49 * level
    radius = jnp.select([of("scaled"), of("edge")], [0.5 + 0.8 * level, near_one], usual)
    weights = jnp.exp(jnp.where(of("scaled"), 6, 1) * log_weights)
    planted = planted_discount(radius, weights, transition)
    discount = jnp.where(of("scaled") | of("edge") | of("absorbing"), planted, blind)
    discount = jnp.where(of("absorbing") & first, 0.2 + 1.8 * side, discount)

    # Episodic tasks are undiscounted, end in state 0, and forbid some actions. In half of them
    # every action may end the task, so that every policy does.
    available = ~of("episodic") | (contraction < 0.85) | (jnp.arange(n_actions) == 0)[None]
    terminal = of("episodic") & first
    chance = jnp.where(of("episodic") & (side < 0.5), 0.3 * depth, 0)
    ending = jnp.where(terminal, 1, chance)[..., None]
    transition = plan.materialize(
        lambda t, ending, keep: ((1 - ending) * t + ending * first.T[None]) * keep[..., None],
        *(transition, ending, available),
    )
    reward = jnp.where(available & ~terminal, reward, 0)
    discount = jnp.where(of("episodic"), 1, discount)

    by_next_state = jnp.where(of("transition"), noise[:, 0], 1)[None, None]
    discount = plan.materialize(jnp.multiply, discount[..., None], by_next_state)
    return mark_varying(assemble(transition, reward, discount, available, terminal[:, 0]), drawn)


EITHER_SIDE = Population("default", _EVERY, _default_or_hard)
"""Admissible models and inadmissible ones."""
HARD = Population("hard", HARD_FAMILIES, _hard, number=1)

BUILT_IN_POPULATIONS = {
    "default": (EITHER_SIDE, ADMISSIBLE),
    "hard": (dataclasses.replace(HARD, sample=_default_or_hard), HARD),
}
"""By name, the population of the paper's claims, and that of any other."""
