"""Models with published answers."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxgamma.model.arrays import require_count
from jaxgamma.model.markov import markov_chain
from jaxgamma.model.mdp import MDP
from jaxgamma.model.transitions import Operator
from jaxgamma.runtime.machine import require_memory


def cliff() -> MDP:
    """The Cliff Example of Pitis (2019), whose utilities no constant γ can represent.

    One walks on the low, middle or high path, and may stay or go down, but never up.

    >>> print(jg.evaluate(jg.examples.cliff(), [0, 0, 0]).round(2))
    [100.   0.  50.]
    """
    return _cliff(slip=0.0, high_discount=0.5)


def slippery_cliff(discount: float = 1.2) -> MDP:
    """The cliff on which staying high has Γ = `discount`, and slips to middle half of the time.

    It is admissible for any `discount` below 2.

    >>> print(jg.solve(jg.examples.slippery_cliff()).utility.round(2))
    [100.   80.  182.5]
    """
    return _cliff(slip=0.5, high_discount=discount)


def _cliff(slip: float, high_discount: float) -> MDP:
    low, middle, high = np.eye(3)
    return MDP(
        [[low, low], [middle, low], [slip * middle + (1 - slip) * high, middle]],
        reward=[[10, -np.inf], [0, -10], [25, -2]],
        discount=[[0.9, 0.9], [0.875, 0.9], [high_discount, 0.9]],
        states=("low", "middle", "high"),
        actions=("stay", "down"),
    )


def consol() -> MDP:
    """A bond that pays 1 for ever, from QuantEcon's asset-pricing lecture. Utility is its price.

    The discount, 0.94·g(s')⁻², depends on tomorrow's growth g, and exceeds 1 in a slump.

    >>> print(jg.evaluate(jg.examples.consol()).round())
    [ 88. 109. 149. 243. 754.]
    """
    transition, discount = _economy()
    return markov_chain(transition, reward=transition @ discount, discount=discount[None])


def call_option(strike: float = 150.0) -> MDP:
    """The right to buy the consol for `strike`, at any time. Optimal utility is its price.

    >>> print(jg.solve(jg.examples.call_option()).policy)
    [0 0 0 0 1]
    """
    transition, discount = _economy()
    kernel = transition * discount
    price = np.linalg.solve(np.eye(5) - kernel, kernel.sum(1))
    return MDP(
        np.stack([transition, transition], axis=1),
        reward=jnp.stack([0 * price, price - strike], axis=1),
        discount=np.stack([discount, 0 * discount])[None],
        actions=("wait", "exercise"),
    )


def river_swim(n_states: int = 6) -> MDP:
    """RiverSwim (Strehl and Littman, 2008), a test of exploration, with a discount of 0.95.

    Swimming left always works, and pays 5 at the left end. Swimming right moves right with
    probability 0.3, and left with 0.1. At the right end it stays with 0.3, and then pays 10,000.

    >>> print(jg.solve(jg.examples.river_swim()).policy)
    [1 1 1 1 1 1]
    """
    size = require_count("n_states", n_states, 2)
    require_memory(f"A river of {size:,} states", 128 * size**2)
    left, right = np.eye(size, k=-1), 0.1 * np.eye(size, k=-1) + 0.6 * np.eye(size)
    right += 0.3 * np.eye(size, k=1)
    left[0, 0], right[0, 0], right[-1, -2:] = 1, 0.7, (0.7, 0.3)
    reward = np.zeros((size, 2, size))
    reward[0, 0, 0], reward[-1, 1, -1] = 5, 10_000
    return MDP(np.stack([left, right], 1), reward, 0.95, actions=("left", "right"))


def _economy() -> tuple[np.ndarray, np.ndarray]:
    growth = np.array([1.05, 1.025, 1.0, 0.975, 0.95])
    return np.where(np.eye(5, dtype=bool), 0.95, 0.0125), 0.94 / growth**2


def hills() -> MDP:
    """The discount process of Hills, Nakata and Schmidt, with a reward of 1 a step.

    As discretised in Sargent and Stachurski, *Dynamic Programming*, chapter 6. The discount
    reaches 1.052, yet the radius is 0.9996.

    >>> print(f"{jg.spectral_radius(jg.examples.hills()):.4f}")
    0.9996
    """
    grid, transition = _tauchen(15, persistence=0.85, sigma=0.0062, deviations=4.5)
    return markov_chain(transition, reward=1.0, discount=0.99875 * (1 + grid))


def inventory() -> MDP:
    """An inventory problem whose discount varies, from QuantEcon's JAX lectures.

    State 10·y + i has the stock y, from 0 to 100, and the i-th of 10 discounts. Action a orders a
    units, if there is room for them. Demand is geometric. The transitions are an `Operator`.

    >>> print(jg.solve(jg.examples.inventory()).policy[:10])
    [10 11 12 13 14 15 17 21 26 33]
    """
    grid, rates = _tauchen(10, persistence=0.98, sigma=0.002, deviations=3)
    units = np.arange(101)
    stock, demand = units[:, None], 0.6 * 0.4**units
    left_over = demand @ np.eye(101)[np.maximum(stock - units, 0)]
    profit = (np.minimum(stock, units) @ demand)[:, None] - 0.2 * units - 0.8 * (units > 0)
    params = jnp.asarray(left_over), jnp.asarray(rates)
    operator = Operator(_restock, 1010, 101, params, expect_policy=_restock_by)
    reward = np.repeat(np.where(stock + units <= 100, profit, -np.inf), 10, axis=0)
    return MDP(operator, reward, discount=np.tile(0.97 + grid, 101))


def _restock(utility: Array, left_over: Array, rates: Array) -> Array:
    by_stock = utility.reshape(101, 10) @ rates.T
    units = np.arange(101)
    after_delivery = by_stock[np.minimum(units[:, None] + units, 100)].swapaxes(1, 2)
    return (left_over @ after_delivery.reshape(101, -1)).reshape(1010, 101)


def _restock_by(utility: Array, orders: Array, left_over: Array, rates: Array) -> Array:
    by_rate = jnp.pad(rates @ utility.reshape(101, 10).T, ((0, 0), (0, 100)), mode="edge")
    windows = jax.vmap(lambda rate, order: jax.lax.dynamic_slice(by_rate, (rate, order), (1, 101)))
    after_delivery = windows(np.arange(1010, dtype=orders.dtype) % 10, orders).reshape(101, 10, 101)
    return (left_over[:, None] * after_delivery).sum(-1).ravel()


def _tauchen(
    points: int, persistence: float, sigma: float, deviations: float
) -> tuple[np.ndarray, np.ndarray]:
    """A grid and a chain for x' = persistence·x + sigma·ε."""
    grid = np.linspace(-deviations, deviations, points) * sigma / math.sqrt(1 - persistence**2)
    edges = np.concatenate([[-np.inf], (grid[1:] + grid[:-1]) / 2, [np.inf]])
    standard = (edges - persistence * grid[:, None]) / sigma
    return grid, np.diff(np.vectorize(math.erfc)(-standard / math.sqrt(2)) / 2)
