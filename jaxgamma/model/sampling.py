"""Random models.

Every admissible Γ(s,a) equals c(s,a)·w(s) / E[w(s')] for some 0 ≤ c < 1 and w > 0, and every such
Γ is admissible, because then K w = c·w < w. So Γ > 1 is sampled without rejection. With c
constant, w is an eigenvector of every policy's matrix, whose radius is exactly c.
"""

import functools
import math
import numbers
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from jaxgamma.errors import InputError
from jaxgamma.model.arrays import as_array, require_count
from jaxgamma.model.mdp import MDP
from jaxgamma.runtime.backend import on_host, xp
from jaxgamma.runtime.batch_axes import over_batch
from jaxgamma.runtime.chunks import in_chunks
from jaxgamma.runtime.compiling import bounded_jit, with_options
from jaxgamma.runtime.machine import require_memory
from jaxgamma.runtime.parallel import local_mesh
from jaxgamma.runtime.placement import (
    broadcast,
    cast,
    default_platform,
    is_cheap_to_read,
    to_host,
    viewed,
)
from jaxgamma.runtime.plan import FEW, Call, make_plan
from jaxgamma.runtime.random_numbers import normal, repeatable, require_one_key, uniform

FAMILIES = ("dense", "sparse", "deterministic", "absorbing", "ties")


def planted_discount(
    contraction: Float[Array, "... #S #A"], weights: Float[Array, "... S"], transition: Array
) -> Float[Array, "... S A"]:
    """Γ = c·w / (T w), for dense rows."""
    return contraction * weights[..., None] / (transition * weights[..., None, None, :]).sum(-1)


def simplex(
    key: PRNGKeyArray, shape: tuple[int, ...], dtype: DTypeLike, support: Any = True
) -> Array:
    """Uniform on the simplex: normalised exponentials, far faster than `jax.random.dirichlet`."""
    return _normalised(uniform(key, shape, dtype), support)


def _normalised(uniforms: Array, support: Any) -> Array:
    weights = xp.where(support, -xp.log(uniforms), 0)
    return weights / weights.sum(-1, keepdims=True)


_ByPair = Float[Array, "... S A"]
Drawn = tuple[Float[Array, "... S A S"], _ByPair, _ByPair, Float[Array, "... S"]]
"""Transitions, rewards, contractions c and log-weights."""


def draw(
    key: PRNGKeyArray,
    n_states: int,
    n_actions: int,
    family: Array | int,
    dtype: DTypeLike,
    rows: Callable[[Array, Array], Array] = _normalised,
) -> Drawn:
    """One model of the family with that number."""
    keys, pairs = jax.random.split(repeatable(key), 3), (n_states, n_actions)
    by_pair = uniform(keys[0], (3, *pairs), dtype)
    noise = normal(keys[1], (n_states, n_actions + 1), dtype)
    by_step = uniform(keys[2], (*pairs, n_states), dtype)
    return shape_family(family, by_pair, noise, by_step, rows)


def shape_family(
    family: Array | int,
    by_pair: Float[Array, "3 ... S A"],
    noise: Float[Array, "... S A+1"],
    by_step: Float[Array, "... S A S"],
    rows: Callable[[Array, Array], Array] = _normalised,
) -> Drawn:
    """Models of one family, from uniform numbers and from normal `noise`."""

    def among(*names: str) -> Array:
        return functools.reduce(operator.or_, (xp.equal(family, FAMILIES.index(n)) for n in names))

    (first, second, level), (n_states, n_actions) = by_pair, by_pair.shape[-2:]
    first = xp.floor(first * n_states)
    second = (first + 1 + xp.floor(second * (n_states - 1))) % n_states
    targets = xp.arange(n_states, dtype=noise.dtype)[None, None]
    support = (targets == second[..., None]) & ~among("deterministic")
    support |= (targets == first[..., None]) | ~among("sparse", "deterministic")
    is_first = (np.arange(n_states) == 0)[:, None]
    support = xp.where((among("absorbing") & is_first)[..., None], targets == 0, support)
    reward = xp.where(among("ties"), xp.round(noise[..., 1:]), noise[..., 1:])
    drawn = rows(by_step, support), reward, 0.5 + 0.49 * level
    axis = noise.ndim - 1  # Of the actions.

    # Actions come in identical pairs among ties, and are all alike in an absorbing state.
    def in_pairs(x: Array) -> Array:
        return x.take(np.arange(n_actions) // 2 * 2, axis, mode="clip")

    def alike(x: Array) -> Array:
        trapped = is_first.reshape(n_states, *[1] * (x.ndim - axis))
        return xp.where(trapped, x.take(np.zeros(1, int), axis, mode="clip"), x)

    copies = [functools.partial(jax.tree.map, copy) for copy in (lambda x: x, in_pairs, alike)]
    case = among("ties") + 2 * among("absorbing")
    drawn = copies[case](drawn) if on_host() else lax.switch(case, copies, drawn)
    moves, reward, contraction = drawn
    return moves, reward, contraction, 0.5 * noise[..., 0]


def random_mdp(
    key: PRNGKeyArray,
    n_states: int,
    n_actions: int,
    *,
    batch: int | tuple[int, ...] = (),
    family: str = "dense",
    radius: Any = None,
    discount: Any = None,
    branching: int | None = None,
    concentration: float = 1.0,
    dtype: DTypeLike | None = None,
) -> MDP:
    """A random model with standard normal rewards, or a batch of such models.

    By default, Γ(s,a) = c(s,a)·w(s) / E[w(s')], where c is uniform from 0.5 to 0.99, and log w is
    normal with a standard deviation of 0.5. Such a model is admissible, and usually has some
    discounts above 1. A bad argument raises a `ValueError` that names it.

    Args:
        key: A JAX random key.
        n_states: The number of states.
        n_actions: The number of actions.
        batch: The shape of the batch.
        family: `"dense"` (each row is uniform on the simplex), `"sparse"` (two next states),
            `"deterministic"`, `"absorbing"` (state 0 has no choice and no way out) or `"ties"`
            (whole-number rewards, and actions in identical pairs).
        radius: If given, it takes the place of c, so every policy has exactly this spectral radius.
            That is a constant-γ model in other units. It is a number, which may be 1 or more, or
            has one entry for each instance.
        discount: If given, the model is an ordinary MDP with this constant γ.
        branching: If given, each action has this many next states, drawn without replacement, as
            in a Garnet.
        concentration: The parameter of each row's Dirichlet distribution. A small one gives rows
            that are nearly deterministic.
        dtype: float32 or float64. The default is JAX's default.

    >>> models = jg.random_mdp(jax.random.key(0), 5, 2, batch=(3,), radius=1.25)
    >>> print(jg.spectral_radius(models).round(4))
    [1.25 1.25 1.25]
    """
    require_one_key(key)
    sizes = require_count("n_states", n_states), require_count("n_actions", n_actions)
    batch = tuple(batch) if isinstance(batch, tuple | list) else (batch,)
    batch = tuple(require_count("batch", n, 0) for n in batch)
    if family not in FAMILIES:
        raise InputError(f"family is {family!r}, but it must be one of {', '.join(FAMILIES)}.")
    if radius is not None and discount is not None:
        raise InputError("Give radius or discount, not both: a constant discount is the radius.")
    dtype = jax.dtypes.canonicalize_dtype(float if dtype is None else dtype)
    if dtype not in (jnp.float32, jnp.float64):
        raise InputError(f"dtype must be float32 or float64, not {dtype}.")
    if radius is not None:
        radius = broadcast(cast(as_array("radius", radius), dtype), batch).reshape(-1)
        if not isinstance(radius, jax.core.Tracer) and not (radius >= 0).all():
            raise InputError(f"radius must be 0 or more, not {radius.min():g}.")
    shape = _check_rows(branching, concentration, family, n_states)
    count, one = math.prod(batch), with_options(_instance, sizes=sizes, dtype=dtype, **shape)
    require_memory("These models", 2 * count * n_states**2 * n_actions * dtype.itemsize)
    words = viewed(jax.random.key_data(repeatable(key)))
    rows = [np.arange(count), radius, words[None], np.full(1, FAMILIES.index(family), np.int32)]
    if count and default_platform() == "cpu" and is_cheap_to_read(rows):
        entries = n_states**2 * n_actions
        width = make_plan(Call(count, n_states, entries)).width if count > FEW else 1
        quickly = {"xla_backend_optimization_level": 1}
        drawn = in_chunks(one, to_host(rows), local_mesh("cpu"), width, entries, **quickly)
    else:
        drawn = _drawn_at_once(one, 1, *rows)
    transition, reward, planted = (x.reshape(batch + x.shape[1:]) for x in drawn)
    discount = planted if discount is None else cast(as_array("discount", discount), dtype)
    return MDP(transition, reward, discount)


def _check_rows(branching: Any, concentration: Any, family: str, n_states: int) -> dict[str, Any]:
    if branching is not None:
        if (branching := require_count("branching", branching)) > n_states:
            raise InputError(f"branching is {branching}, but there are only {n_states} states.")
        if family in ("sparse", "deterministic"):
            raise InputError(f"The family {family!r} has its own branching. Give only one of them.")
    if not isinstance(concentration, numbers.Real) or not 0 < float(concentration) < math.inf:
        raise InputError(f"concentration must be one number above 0, not {concentration!r}.")
    return {"branching": branching, "concentration": float(concentration)}


_drawn_at_once = bounded_jit(over_batch, 2)


def _instance(
    index: Array,
    radius: Array | None,
    key: PRNGKeyArray,
    family: Array,
    sizes: tuple[int, int],
    dtype: DTypeLike,
    branching: int | None,
    concentration: float,
) -> tuple[Array, Array, Array]:
    key = jax.random.fold_in(repeatable(key), index)

    def rows(uniforms: Array, support: Array) -> Array:
        for_support, for_weights = jax.random.split(jax.random.fold_in(key, 2**31))
        if branching is not None:  # An absorbing state keeps its one next state.
            ranks = jax.random.bits(for_support, uniforms.shape, np.uint32).argsort(-1)
            support &= (ranks < branching) | (support.sum(-1, keepdims=True) == 1)
        if concentration == 1:
            return _normalised(uniforms, support)
        # In logarithms, since the gamma variables of a small concentration underflow.
        logits = jax.random.loggamma(for_weights, concentration, uniforms.shape, float)
        return jax.nn.softmax(logits, where=support).astype(dtype)

    transition, reward, contraction, log_weights = draw(key, *sizes, family, dtype, rows)
    contraction = contraction if radius is None else radius
    return transition, reward, planted_discount(contraction, jnp.exp(log_weights), transition)
