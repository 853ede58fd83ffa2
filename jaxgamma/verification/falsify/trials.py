"""What a claim is tried on, and the trials with which a search begins."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxgamma.model.mdp import MDP
from jaxgamma.model.sampling import FAMILIES, planted_discount, shape_family
from jaxgamma.runtime.backend import host, xp
from jaxgamma.runtime.compiling import KEEP_NAN, UNOPTIMISED, known_options
from jaxgamma.runtime.plan import planned_platform
from jaxgamma.runtime.random_numbers import repeatable
from jaxgamma.runtime.user_functions import for_each
from jaxgamma.verification.claims.check import Inputs
from jaxgamma.verification.run.population import HARD_BASES, Draws, Sampler, assemble, hard_model

# The edges of the climb. Beyond them, rounding would break any claim.
_CONTRACTION, _LOG_WEIGHT, _REWARD = 0.999, 3.0, 100.0


Size = tuple[int, int]


class Point(NamedTuple):
    """Coordinates of an admissible model. A next state that is impossible stays so."""

    log_transition: Float[Array, "S A S"]
    reward: Float[Array, "S A"]
    logit_contraction: Float[Array, "S A"]
    log_weights: Float[Array, " S"]

    @classmethod
    def of(cls, transition: Any, reward: Any, contraction: Any, log_weights: Any) -> "Point":
        logit = xp.log(contraction / (_CONTRACTION - contraction))
        return cls(xp.log(transition), reward, logit, log_weights)

    def model(self) -> MDP:
        transition = xp.exp(self.log_transition)  # A climb is too short for this to overflow.
        transition = transition / transition.sum(-1, keepdims=True)
        contraction = _CONTRACTION / (1 + xp.exp(-self.logit_contraction))
        weights = xp.exp(xp.clip(self.log_weights, -_LOG_WEIGHT, _LOG_WEIGHT))
        discount = planted_discount(contraction, weights, transition)
        return assemble(transition, xp.clip(self.reward, -_REWARD, _REWARD), discount)


class Trial(NamedTuple):
    """One instance or, with a leading axis, several. Between programs its arrays are NumPy's."""

    model: Any
    inputs: Any
    """None for a claim that takes a key."""
    key_data: Any
    point: Point | None
    """None for a user's own models."""
    at_point: Any
    """Whether the model is that of `point`, whatever `model` holds."""

    def settled(self) -> Any:
        """The model."""
        if self.point is None:
            return self.model
        models = self.point.model(), self.model
        return jax.tree.map(lambda x, y: jnp.where(self.at_point, x, y), *models)

    def argument(self) -> Any:
        """What the claim takes beside the model."""
        return repeatable(self.key_data) if self.inputs is None else self.inputs


def pick(rows: Any, index: Any) -> Any:
    return jax.tree.map(lambda x: x[index, ...], rows)


def is_real(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


SAMPLES = 10_240
_HARD_AS_WELL = 512  # Of each hard family, where both populations are searched.


def draw_trials(
    size: Size, models: Sampler | str | None, inputs: Inputs | None, seed: int
) -> Trial:
    generator = np.random.default_rng([seed, *size])

    def keys(count: int) -> np.ndarray:
        return generator.integers(2**32, size=(count, 2), dtype=np.uint32)

    if callable(models):
        drawn = _with_keys(lambda key, _: models(key, *size), keys(SAMPLES), None)
        trials = Trial(drawn, None, None, None, np.zeros(SAMPLES, bool))
    else:
        with host():  # NumPy draws these sooner than a program could be compiled to.
            trials = jax.tree.map(lambda *x: np.concatenate(x), *_built_in(generator, size, models))
    key_data = keys(len(trials.at_point))
    drawn = _with_keys(inputs, key_data, trials.model) if inputs else None
    return trials._replace(key_data=key_data, inputs=drawn)


def _with_keys(draw: Inputs, key_data: np.ndarray, models: Any) -> Any:
    def one(row: Any) -> Any:
        return jax.tree.map(jnp.asarray, draw(repeatable(row[0]), row[1]))

    rows = key_data, models
    return jax.device_get(lower_for_few_calls(lambda x: for_each(one, x), rows).compile()(rows))


def _built_in(generator: np.random.Generator, size: Size, population: str | None) -> list[Trial]:
    def draws(family: int, count: int) -> Draws:
        def uniform(*shape: int) -> Any:
            return generator.uniform(2.0**-24, 1, shape)

        noise: Any = generator.normal(size=(2, count, size[0], size[1] + 1))
        by_pair, by_step = uniform(3, count, *size), uniform(count, *size, size[0])
        return Draws(*shape_family(family, by_pair, noise[0], by_step), uniform(3, count), noise[1])

    batches = []
    for family in range(len(FAMILIES)) if population != "hard" else ():
        point = Point.of(*draws(family, SAMPLES // len(FAMILIES))[:4])
        batches.append(Trial(point.model(), None, None, point, np.ones(len(point.reward), bool)))
    count = -(-SAMPLES // len(HARD_BASES)) if population == "hard" else _HARD_AS_WELL
    for family, base in enumerate(HARD_BASES) if population != "default" else ():
        drawn = draws(base, count)
        model = assemble(*hard_model(drawn, family))
        batches.append(Trial(model, None, None, Point.of(*drawn[:4]), np.zeros(count, bool)))
    return batches


def lower_for_few_calls(f: Callable[..., Any], *args: Any) -> jax.stages.Lowered:
    """For a program that is compiled at many sizes, and runs briefly at each."""
    options = None if planned_platform() == "gpu" else known_options(KEEP_NAN | UNOPTIMISED)
    return jax.jit(f, compiler_options=options).lower(*args)
