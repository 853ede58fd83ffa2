"""The uncertainty of a fit, by the delta method on the directions in which its loss is curved.

Everything is measured in the natural units of `units`, so that no verdict depends on the user's.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Int

from jaxgamma.errors import InputError
from jaxgamma.fitting.evidence import Evidence, Likelihood, Utilities
from jaxgamma.fitting.fit import Fit
from jaxgamma.fitting.objective import Objective, fitted_part, objective_of
from jaxgamma.fitting.parametric import Parametric
from jaxgamma.fitting.units import units
from jaxgamma.model.mdp import MDP
from jaxgamma.runtime.compiling import bounded_jit

_METHODS = "hessian", "outer", "sandwich"
_STILL_MOVING = 0.01  # A Newton step of this many units is no rounding of a minimum.
_OVERSHOOT = 8  # So many Newton steps lead uphill again, unless the loss only levels out.

Quantity = Callable[[MDP], Any] | None
_dot = functools.partial(jnp.matmul, precision="highest")


class Inference(NamedTuple):
    """Of Q quantities."""

    estimates: Any
    """As a pytree."""
    loadings: Float[Array, "Q K"]
    """Times its transpose, this is the covariance. It is NaN unless the fit is at a minimum."""
    free: Bool[Array, " Q"]
    """The evidence does not identify it."""
    at_edge: Bool[Array, " Q"]
    method: str
    objective: Objective
    clusters: Int[Array, " N"] | None


def infer(
    model: Parametric,
    evidence: Any,
    found: Fit,
    method: str | None,
    of: Quantity,
    clusters: Any,
    negative_log_likelihood: bool,
) -> Inference:
    method = _check_method(method, clusters)
    if jnp.ndim(found.loss):
        raise InputError("found is a batch of fits. For the errors of each, use jax.vmap.")
    objective, params = objective_of(model, evidence, found.params)
    kind, listed = (Likelihood, "") if method == "outer" else (Evidence, "Utilities, ")
    if method != "hessian" and not all(isinstance(term, kind) for term in objective.terms):
        raise InputError(
            f"method {method!r} needs {listed}Preferences, Segments or Choices, and nothing else."
        )
    if method == "hessian" and not negative_log_likelihood:
        _require_known_scale(objective)
    clusters = None if clusters is None else _numbered(clusters, objective)
    x, unravel = ravel_pytree(params)

    def quantity(x: Array) -> Any:
        return unravel(x) if of is None else of(objective.build(unravel(x)))

    unit = _unit(objective, fitted_part(model.params), params)
    jacobian = jax.jacfwd(lambda x: ravel_pytree(quantity(x))[0])(x) * unit[None]
    point = _Point(objective, params, unit)
    if found._shrunk_by:
        none, unknown = jnp.zeros(len(jacobian), bool), jnp.full_like(jacobian, jnp.nan)
        return Inference(quantity(x), unknown, none, none, method, objective, clusters)
    found = dataclasses.replace(found, params=params)
    loadings, free, at_edge = _measure(point, jacobian, clusters, found, method)
    return Inference(quantity(x), loadings, free, at_edge, method, objective, clusters)


def _check_method(method: str | None, clusters: Any) -> str:
    method = method or ("hessian" if clusters is None else "sandwich")
    if method not in _METHODS:
        raise InputError(f"method is {method!r}, but it must be one of {', '.join(_METHODS)}.")
    if clusters is not None and method != "sandwich":
        raise InputError(f"clusters go with method='sandwich', not {method!r}.")
    return method


def _require_known_scale(objective: Objective) -> None:
    """The Hessian gives standard errors only for a loss whose scale is known, or is estimated."""
    if not any(all(isinstance(x, y) for x in objective.terms) for y in (Likelihood, Utilities)):
        has_function = not all(isinstance(x, Evidence) for x in objective.terms)
        what = "a function" if has_function else "a sum of squared errors beside a likelihood"
        raise InputError(
            f"The evidence has {what}, so the scale of its loss is unknown. If the whole loss is "
            "a negative log-likelihood, pass negative_log_likelihood=True. For squared errors, "
            "give Utilities alone, or use method='sandwich' on evidence that has no function."
        )


def counts_of(objective: Objective) -> Float[Array, " N"]:
    """The observations in each row of all the evidence."""
    terms = (term for term in objective.terms if isinstance(term, Evidence))
    return jnp.concatenate([term._counts().ravel().astype(float) for term in terms])


def _numbered(clusters: Any, objective: Objective) -> Int[Array, " N"]:
    """From labels of any kind, one for each row. A row of `Utilities` is a policy, or one entry."""
    counts, traced = counts_of(objective), isinstance(clusters, jax.core.Tracer)
    labels = clusters if traced else np.asarray(clusters)
    first, *others = objective.terms
    if isinstance(first, Utilities) and not others and labels.shape == first.values.shape[:1]:
        labels = labels.repeat(first.values.shape[1])
    if labels.size != len(counts):
        raise InputError(
            f"clusters has {labels.size} labels, but the evidence has {len(counts)} rows."
        )
    if traced:
        return jnp.unique(labels.ravel(), return_inverse=True, size=len(counts))[1]
    numbers: dict[Any, int] = {}
    for row, label in enumerate(listed := labels.ravel().tolist()):
        if label is None or (label == label) is not True:
            raise InputError(f"clusters[{row}] is missing. Every row needs a label.")
        numbers.setdefault(label, len(numbers))
    if len(numbers) < 2:
        raise InputError(
            "clusters has one label. Standard errors need several, and ideally dozens."
        )
    return jnp.asarray([numbers[label] for label in listed])


@bounded_jit
def _unit(objective: Objective, start: Any, params: Any) -> Float[Array, " P"]:
    start = jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), start, params)
    unit = jnp.minimum(units(objective, start), units(objective, params))
    return jnp.where(unit < jnp.inf, unit, 1)


class _Curvature(NamedTuple):
    root: Float[Array, "P P"]
    """Times its transpose, this inverts the information where that is curved."""
    free: Bool[Array, " Q"]
    rank: Int[Array, ""]
    is_saddle: Bool[Array, ""]


@bounded_jit
def _curvature(information: Float[Array, "P P"], jacobian: Float[Array, "Q P"]) -> _Curvature:
    chex.assert_shape(information, (jacobian.shape[1],) * 2)
    eps, diagonal = jnp.finfo(information.dtype).eps, jnp.abs(jnp.diagonal(information))
    tiny = jnp.finfo(information.dtype).tiny ** 0.5
    # Scaled to a unit diagonal, so that a parameter with little evidence is not called flat.
    is_known = diagonal > eps * diagonal.max()
    scale = jnp.sqrt(jnp.where(is_known, diagonal, jnp.maximum(diagonal.max(), tiny)))
    curvature, directions = jnp.linalg.eigh(information / jnp.outer(scale, scale))
    curved, directions = (curvature > eps**0.5)[None], directions / scale[:, None]
    along = _dot(jacobian, directions) ** 2
    free = jnp.where(curved, 0, along).sum(1) > eps**0.5 * along.sum(1)
    root = jnp.where(curved, directions / jnp.sqrt(curvature)[None], 0)
    return _Curvature(root, free, curved.sum(), curvature[0] < -(eps**0.25))


class _Expansion(NamedTuple):
    loss: Float[Array, ""]
    slope: Float[Array, " P"]
    hessian: Float[Array, "P P"]
    discount_slope: Float[Array, " P"]
    """Of the sum of all discounts."""


class _Point(NamedTuple):
    """Where the fit ended. Each program about it is compiled once, for every method."""

    objective: Objective
    params: Any
    unit: Float[Array, " P"]

    def model(self, offset: Float[Array, " P"]) -> MDP:
        given, restore = ravel_pytree(self.params)
        return self.objective.build(restore(given + self.unit * offset))

    @bounded_jit
    def expansion(self, offset: Array) -> _Expansion:
        def slope_twice(x: Array) -> tuple[Array, tuple[Array, Array]]:
            loss, slope = jax.value_and_grad(lambda x: self.objective.of_model(self.model(x)))(x)
            return slope, (loss, slope)

        hessian, (loss, slope) = jax.jacfwd(slope_twice, has_aux=True)(offset)
        discount_slope = jax.grad(lambda x: self.model(x).discount.sum())(offset)
        return _Expansion(loss, slope, hessian, discount_slope)

    @bounded_jit
    def gradients(self) -> Float[Array, "N P"]:
        """Of one observation in each row."""

        def losses(offset: Array) -> Array:
            mdp, terms = self.model(offset), self.objective.terms
            return jnp.concatenate([x._row_losses(mdp) for x in terms if isinstance(x, Evidence)])

        return jax.jacfwd(losses)(jnp.zeros_like(self.unit))


def _measure(
    point: _Point, jacobian: Float[Array, "Q P"], clusters: Array | None, found: Fit, method: str
) -> tuple[Array, Array, Array]:
    """The loadings, what is free, and what is at an edge."""
    here = point.expansion(jnp.zeros_like(point.unit))
    curved = _curvature(here.hessian, jacobian)
    at_edge = _at_edge(point, here, curved.root, jacobian, found)
    if method != "hessian":
        scores = _scores(point.gradients(), counts_of(point.objective), clusters)
        curved = _curvature(_dot(scores.T, scores), jacobian) if method == "outer" else curved
    loadings, free = _dot(jacobian, curved.root), curved.free
    if method == "sandwich":  # A triangle with the outer products of the scores, in P rows.
        loadings = _dot(loadings, jnp.transpose(jnp.linalg.qr(_dot(scores, curved.root), "r")))
    if all(isinstance(term, Utilities) for term in point.objective.terms):
        spare = counts_of(point.objective).sum() - curved.rank  # The residuals show the noise.
        loadings *= jnp.sqrt(2 * here.loss / jnp.maximum(spare, 1)) if method == "hessian" else 1
        free |= spare <= 0
    sound = found.converged & ~curved.is_saddle
    loadings = jnp.where(sound, loadings, jnp.nan).astype(here.slope.dtype)
    return loadings, free & sound & ~at_edge, at_edge


def _at_edge(point: _Point, here: _Expansion, root: Array, jacobian: Array, found: Fit) -> Array:
    """The quantities that run off to infinity, or depend on a discount that is at its limit."""
    step = -_dot(root, _dot(here.slope, root))
    moving = jnp.abs(_dot(jacobian, step)) > _STILL_MOVING * jnp.linalg.norm(jacobian, axis=1)
    runs_off = moving & found.converged & (point.expansion(_OVERSHOOT * step).loss <= here.loss)
    return runs_off | found.at_edge & (_dot(jacobian, here.discount_slope) != 0)


@bounded_jit
def _scores(
    each: Float[Array, "N P"], counts: Array, clusters: Array | None
) -> Float[Array, "N P"]:
    """Rows whose outer products sum to those of the observations' gradients, or the clusters'."""
    chex.assert_equal_shape_prefix([each, counts], 1)
    counts = counts.astype(each.dtype)[:, None]
    if clusters is None:
        return jnp.sqrt(counts) * each
    return jax.ops.segment_sum(counts * each, clusters, len(clusters))


def errors_of(inference: Inference) -> Float[Array, " Q"]:
    errors = jnp.where(inference.free, jnp.inf, jnp.linalg.norm(inference.loadings, axis=1))
    return jnp.where(inference.at_edge, jnp.nan, errors)
