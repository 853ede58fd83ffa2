"""Models with parameters."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxgamma.errors import InputError
from jaxgamma.model.arrays import working_dtype
from jaxgamma.model.batches import Batched, run
from jaxgamma.model.dynamics import discounted, is_valid, require_rows, undiscounted
from jaxgamma.model.labels import count_axes, has_labels, labels_by_axis, names_from
from jaxgamma.model.mdp import MDP, renamed, unchecked
from jaxgamma.model.naming import by_labels, by_state, features_by_pair
from jaxgamma.model.transitions import form_of
from jaxgamma.runtime.backend import host, xp
from jaxgamma.runtime.batch_axes import over_batch
from jaxgamma.runtime.compiling import UNOPTIMISED, bounded_jit
from jaxgamma.runtime.machine import require_memory
from jaxgamma.runtime.nan_results import nan_where
from jaxgamma.runtime.placement import broadcast, cast, is_cheap_to_read, known_value, to_device

_DISCOUNTS = ("state-action", "state", "constant", "transition")
KNOWN = "known"
_LOG_WEIGHT_LIMIT = 20.0  # Ratios of weights, up to e⁴⁰, stay finite in float32.


def edge_margin(dtype: DTypeLike) -> float:
    """A model is at the edge if raising every discount by this share makes it inadmissible."""
    return 1e-5 if jnp.finfo(dtype).bits == 64 else 1e-3


def _largest_contraction(dtype: DTypeLike) -> float:
    """A plain sigmoid rounds to exactly 1."""
    return 1 - edge_margin(dtype) / 10


def admissible_discount(transition: Any, logits: Any, log_weights: Any) -> Float[Array, "... S A"]:
    """A discount Γ(s,a) that is admissible whatever real numbers it is given, and may exceed 1.

    It is Γ = c·w(s) / E[w(s')], with c = sigmoid(logits) and w = exp(log_weights). Then Γ·T·w < w,
    which proves that every policy has a utility. Every admissible Γ(s,a) has this form, so the
    outputs of a network can serve as the two arrays.

    To stay clear of rounding, c is at most 1 − 1e-6 (1 − 1e-4 in float32), and no weight is below
    e⁻⁴⁰ times the largest.

    Args:
        transition: As for `MDP`. An unavailable action may have an empty row.
        logits: `[...,S,A]`, or `[S]`, or a number.
        log_weights: `[...,S]`.

    >>> cliff = jg.examples.cliff()
    >>> discount = jg.admissible_discount(cliff.transition, 2.0, [0, 1, 2])
    >>> print(discount[2].round(2), jg.certify(cliff.replace(discount=discount)).admissible)
    [0.88 2.39] True
    """
    rows, available = None if has_labels(transition) else form_of(transition).rows, None
    if rows is not None:
        rows = rows.broadcast_to(rows.checked_shape()[:-3], float)
        with host(is_cheap_to_read(rows)):
            available = rows.any(rows.probability != 0)
    mdp = MDP(transition, 0, 0.5, available)
    pairs = mdp.reward.shape[-2:]
    if count_axes(logits) < 2:
        logits = by_state(mdp, logits, "logits")[..., None]
    logits = by_labels(mdp, logits, "logits", "S A")
    log_weights = by_state(mdp, log_weights, "log_weights")
    try:
        shape = np.broadcast_shapes(mdp.reward.shape, logits.shape, (*log_weights.shape, 1))
    except ValueError:
        shape = ()
    if shape[-2:] != pairs:
        raise InputError(
            f"logits has shape {logits.shape} and log_weights {log_weights.shape}, but they must "
            f"end in {pairs} and {pairs[:1]}, after the batch axes of transition if it has any."
        )
    dtype = working_dtype(mdp.reward, logits, log_weights)
    logits = Batched(broadcast(cast(logits, dtype), shape), shape[:-2])
    log_weights = Batched(broadcast(cast(log_weights, dtype), shape[:-1]), shape[:-2])
    return run(_admissible_discount, mdp, logits, log_weights)


def _admissible_discount(mdp: MDP, logits: Array, log_weights: Array) -> Array:
    log_weights = xp.clip(log_weights, *(xp.finfo(logits.dtype).max * x for x in (-0.25, 0.25)))
    weights = xp.exp(xp.maximum(log_weights - log_weights.max(), -2 * _LOG_WEIGHT_LIMIT))
    sigmoid = xp.exp(-xp.logaddexp(0, -logits))
    contraction = xp.minimum(sigmoid, _largest_contraction(mdp.reward.dtype))
    discount = _discount(contraction, weights, undiscounted(mdp).apply(weights))
    return nan_where(~is_valid(mdp), discount, (mdp, logits, log_weights))


def _discount(contraction: Array, weights: Float[Array, " S"], ahead: Array) -> Array:
    """c·w / E[w(s')]. An action with no row gets c."""
    return contraction * (weights[:, None] / xp.where(ahead > 0, ahead, weights[:, None]))


@dataclasses.dataclass(frozen=True)
class Parametric:
    """A family of models, and the member at which a fit starts.

    >>> cliff = jg.Parametric({"high": 1.0}, lambda p: jg.examples.slippery_cliff(p["high"]))
    >>> print(f"{cliff.build(cliff.params).discount[2, 0]}")
    1.0
    """

    params: Any
    """A pytree. All its numbers and arrays are fitted as floats, so keep sizes out of it. Any other
    leaf, such as a network's activation function, is passed to `build` as it is."""
    build: Callable[[Any], MDP]
    """From parameters to a model. It must be traceable by JAX."""


# `build` may itself be a pytree that holds data. A plain function is static.
jax.tree_util.register_pytree_node(
    Parametric,
    lambda m: ((m.params, m.build), None) if isinstance(m.build, Table) else ((m.params,), m.build),
    lambda build, leaves: Parametric(*leaves) if build is None else Parametric(leaves[0], build),
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Table:
    """Builds Γ as `admissible_discount` does, with the largest E[w(s')] of all that share a Γ."""

    template: MDP
    """Its rewards are 0, or NaN if it is invalid. Unless Γ is known, it has 1 − `ends` for that."""
    features: Float[Array, "S A F"] | None
    discount: str = dataclasses.field(metadata={"static": True})

    @functools.partial(bounded_jit, options=UNOPTIMISED)
    def __call__(self, params: dict[str, Array]) -> MDP:
        mdp, reward = self.template, params["reward"]
        if self.features is not None:
            reward = jnp.matmul(self.features, reward, precision="highest")
        acts = mdp.available & ~mdp.terminal[..., None]
        reward = jnp.where(acts, jnp.broadcast_to(reward, acts.shape), 0) + mdp.reward
        if self.discount == KNOWN:
            return unchecked(mdp, reward=reward)
        largest = _largest_contraction(reward.dtype)
        log_contraction = math.log(largest) + jax.nn.log_sigmoid(params["contraction"])
        going_on, rows = mdp.discount, form_of(mdp.transition).rows

        def times(x: Array, by_pair: Array) -> Array:
            """`x`, which may go by next state, times a factor that is 1 in a terminal state."""
            by_pair = jnp.where(mdp.terminal[..., None], 1, jnp.broadcast_to(by_pair, acts.shape))
            return x * (rows.spread(by_pair) if rows and x.ndim > acts.ndim else by_pair)

        if self.discount == "constant":
            return unchecked(mdp, reward=reward, discount=times(going_on, jnp.exp(log_contraction)))
        if self.discount == "transition":
            assert rows is not None
            full = (*reward.shape, mdp.n_states)
            factors = jnp.broadcast_to(_positive(params["log_factors"]), full)
            factors = rows.gather(jnp.where(mdp.terminal[..., None, None], 1, factors))
            going_on = factors * (going_on if going_on.ndim > acts.ndim else rows.spread(going_on))
        weights, scaled = _positive(params["log_weights"]), unchecked(mdp, discount=going_on)
        ahead = over_batch(lambda m: discounted(m).apply(weights), acts.ndim - 2, scaled)
        ahead = ahead.reshape(-1, *acts.shape[-2:])
        if self.discount == "state":
            ahead = ahead.swapaxes(1, 2).reshape(-1, len(weights), 1)
            log_contraction = log_contraction[:, None]
        ahead = _smooth_maximum(ahead, log_contraction)
        discount = _discount(jnp.exp(log_contraction), weights, ahead)
        return unchecked(mdp, reward=reward, discount=times(going_on, discount))


def _smooth_maximum(x: Float[Array, "N S A"], log_contraction: Array) -> Float[Array, "S A"]:
    """A power mean of the positive numbers along the first axis, or 0 if there are none.

    A maximum would have a kink just where a penalty pulls the weights. This mean is never above the
    maximum, so every Γ that a maximum reaches is reached. Its power grows as the contraction c
    nears 1, so that it is never below √c times the maximum, and Γ stays admissible.
    """
    if len(x) == 1:
        return x[0]
    counts, is_used = (x > 0).sum(0), x > 0
    softness = -log_contraction / (2 * math.log(len(x)))
    logs = jnp.log(jnp.where(is_used, x, 1))
    top = jax.lax.stop_gradient(jnp.where(is_used, logs, -jnp.inf).max(0))
    top = jnp.where(counts > 0, top, 0)
    terms = jnp.exp(jnp.where(is_used, logs - top[None], 0) / softness[None])
    mean = jnp.where(counts > 0, jnp.where(is_used, terms, 0).sum(0), 1) / jnp.maximum(counts, 1)
    return jnp.where(counts > 0, jnp.exp(top + softness * jnp.log(mean.astype(x.dtype))), 0)


def _positive(logarithm: Array) -> Array:
    return jnp.exp(_LOG_WEIGHT_LIMIT * jnp.tanh(logarithm / _LOG_WEIGHT_LIMIT))


def tabular(
    transition: Any, *, available: Any = None, features: Any = None, discount: Any = "state-action"
) -> Parametric:
    """A family of models for `fit`, with known transitions and with free rewards and discounts.

    Every value of the parameters gives an admissible model. The family includes every admissible Γ
    whose spectral radius is below 1 − 1e-6 (1 − 1e-4 in float32), so Γ may exceed 1. A fit starts
    at R = 0 and Γ = ½. A bad argument raises a `ValueError` that names it.

    Args:
        transition: `[S,A,S]`, or `[E,S,A,S]` for E environments that share R and Γ. Or
            `Successors`, or an `Operator`. Or a model, whose names, available actions, terminal
            states and ends are kept.
        available: Booleans `[S,A]`.
        features: `[S,F]` or `[S,A,F]`, to make R linear in them, with the weights
            `params["reward"]`.
        discount: What Γ depends on: `"state-action"`, `"state"`, `"constant"`, or `"transition"`
            for Γ(s,a,s'), which has a parameter for each of `[S,A,S]`. A number or an array, as for
            `MDP`, is a known discount. It is not fitted, and need not be admissible.

    >>> model = jg.tabular(jg.examples.hills().transition, discount="state")
    >>> print(jg.certify(model.build(model.params)).admissible)
    True
    """
    kind = discount if isinstance(discount, str) else KNOWN
    if isinstance(discount, str) and discount not in _DISCOUNTS:
        raise InputError(
            f"discount is {discount!r}, but it must be a known discount, or one of "
            f"{', '.join(_DISCOUNTS)}."
        )
    template = _template(transition, available, discount if kind == KNOWN else 1.0)
    if has_labels(features):
        found = dict(labels_by_axis(features))
        states = template.states or names_from(found.get(0), template.n_states)
        actions = template.actions or names_from(found.get(1), template.n_actions)
        template = renamed(template, states, actions)
    pairs, dtype = template.reward.shape[-2:], template.reward.dtype
    if features is not None:
        by_pair = features_by_pair(template, features)
        features = jnp.asarray(by_labels(template, by_pair, "features", "S A F"), dtype)
        if features.ndim != 3 or features.shape[:2] != pairs:
            raise InputError(
                f"features has shape {features.shape}, but it must be [{pairs[0]}, {pairs[1]}, F]."
            )
        features = jnp.where(template.available.reshape(-1, *pairs).any(0)[..., None], features, 0)
    shapes = {"reward": pairs if features is None else features.shape[2:]}
    if kind != KNOWN:
        shapes["contraction"] = {"state": pairs[:1], "constant": ()}.get(kind, pairs)
    if kind not in (KNOWN, "constant"):
        shapes["log_weights"] = pairs[:1]
    if kind == "transition":
        require_rows(template, 'discount="transition"')
        require_memory("A discount for every transition", 200 * math.prod(pairs) * pairs[0])
        shapes["log_factors"] = (*pairs, pairs[0])
    zeros = {name: np.zeros(shape, dtype) for name, shape in shapes.items()}
    return Parametric(jax.device_put(zeros), Table(template, features, kind))


def _template(given: Any, available: Any, discount: Any) -> MDP:
    """It is built with rewards of 1, so that no state becomes terminal by accident."""
    if isinstance(given, MDP):
        batch = len(given.batch_shape)
    else:
        n_axes = count_axes(given) if has_labels(given) else len(form_of(given).checked_shape())
        batch = n_axes - 3
    if batch > 1:
        raise InputError(
            f"transition has {batch} batch axes, but at most one, of environments. "
            "For many fits, use jax.vmap."
        )
    if available is not None and batch and count_axes(available) == 2:
        available = [available]
    if not isinstance(given, MDP):
        mdp = MDP(given, 1.0, discount, available)
    else:
        fields = {"reward": 1.0, "discount": discount}
        if (ends := known_value(given.terminal)) is None or np.asarray(ends).any():
            fields["terminal"] = given.terminal
        mdp = given.replace(**fields, **({} if available is None else {"available": available}))
    with host(concrete := is_cheap_to_read(mdp.reward)):
        zeros = 0 * xp.asarray(mdp.reward)
    return unchecked(mdp, reward=to_device(zeros, like=mdp) if concrete else zeros, _timing=None)
