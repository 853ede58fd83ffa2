"""A fit's standard errors and covariance, and the table that reports them."""

import math
import statistics
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from jaxgamma.fitting.evidence import Likelihood, Utilities
from jaxgamma.fitting.fit import Fit
from jaxgamma.fitting.inference import Inference, Quantity, counts_of, errors_of, infer
from jaxgamma.fitting.parametric import Parametric
from jaxgamma.text import counted, text_table


def standard_errors(
    model: Parametric,
    evidence: Any,
    found: Fit,
    *,
    method: str | None = None,
    of: Quantity = None,
    clusters: Any = None,
    negative_log_likelihood: bool = False,
) -> Any:
    """The asymptotic standard errors of a fit's parameters, in the shape of the parameters.

    A parameter that the evidence does not identify gets inf. A parameter that is running off to a
    limit gets NaN. Every error is NaN unless the fit has converged, with no penalty and no
    validation.

    The weight of a row is its number of observations. If the only evidence is `Utilities`, the
    variance of the noise is estimated from the residuals.

    Args:
        model: The model that was given to `fit`.
        evidence: The evidence that was given to `fit`.
        found: The result of `fit`.
        method: `"hessian"` uses the Hessian H of the loss, and is the default without clusters.
            `"outer"` uses the outer products of each observation's gradient g. `"sandwich"` is
            H⁻¹ (Σ g gᵀ) H⁻¹, which holds even if the model is not the true one. It has no
            correction for small samples.
        of: A function of the MDP, such as `lambda mdp: mdp.discount`. If given, the errors are
            those of its result. Use it with `tabular`, whose own parameters are redundant.
        clusters: A label of any kind for each row of the evidence, `[N]`. Rows with the same label
            may depend on each other, so the sandwich adds their gradients.
        negative_log_likelihood: Pass True to say that the whole loss is a negative log-likelihood.
            Without it, evidence that has a function, or that mixes `Utilities` with other kinds,
            gets no errors from the Hessian.

    >>> coin = jg.Parametric(0.0, lambda x: jg.MDP(np.ones((1, 2, 1)), [[0, x]], 0.5))
    >>> tosses = jg.Choices([0, 0], [0, 1], weights=[20, 80])
    >>> print(f"{jg.standard_errors(coin, tosses, jg.fit(coin, tosses)):.3f}")
    0.250
    """
    inference = infer(model, evidence, found, method, of, clusters, negative_log_likelihood)
    return ravel_pytree(inference.estimates)[1](errors_of(inference))


def covariance(
    model: Parametric,
    evidence: Any,
    found: Fit,
    *,
    method: str | None = None,
    of: Quantity = None,
    clusters: Any = None,
    negative_log_likelihood: bool = False,
) -> Float[Array, "P P"]:
    """The asymptotic covariance of a fit's parameters, with the arguments of `standard_errors`.

    The order is that of `jax.flatten_util.ravel_pytree`, which sorts a dict by key. The diagonal
    has the squared errors. Where one is inf or NaN, the rest of its row and column is NaN.

    >>> coin = jg.Parametric(0.0, lambda x: jg.MDP(np.ones((1, 2, 1)), [[0, x]], 0.5))
    >>> tosses = jg.Choices([0, 0], [0, 1], weights=[20, 80])
    >>> print(jg.covariance(coin, tosses, jg.fit(coin, tosses)).round(4))
    [[0.0625]]
    """
    inference = infer(model, evidence, found, method, of, clusters, negative_log_likelihood)
    errors, loadings = errors_of(inference), inference.loadings
    known = jnp.isfinite(errors)
    table = jnp.matmul(loadings, loadings.T, precision="highest")
    table = jnp.where(known[:, None] & known[None], table, jnp.nan)
    return jnp.fill_diagonal(table, errors**2, inplace=False)


_Z = statistics.NormalDist().inv_cdf(0.975)
_FEW_CLUSTERS = 30


class _Shown(str):
    """Text that a prompt or a notebook shows as it is."""

    def __repr__(self) -> str:
        return self


def summary(
    model: Parametric,
    evidence: Any,
    found: Fit,
    *,
    method: str | None = None,
    of: Quantity = None,
    clusters: Any = None,
    negative_log_likelihood: bool = False,
) -> str:
    """A table to print, with each parameter's estimate, standard error and 95% interval.

    The arguments are those of `standard_errors`. Each parameter is named by its place in the
    pytree. A parameter that is not identified, or that is at an edge, gets a remark and no number.
    If the fit has not converged, no parameter gets an error.

    >>> coin = jg.Parametric({"odds": 0.0}, lambda p: jg.MDP([[[1], [1]]], [[0, p["odds"]]], 0))
    >>> tosses = jg.Choices([0, 0], [0, 1], weights=[20, 80])
    >>> print(jg.summary(coin, tosses, jg.fit(coin, tosses)))
    parameter  estimate  std. error      95% interval
    odds         1.3863        0.25  [0.8963, 1.8763]
    Log-likelihood: -50.040242
    Observations: 100
    Standard errors: hessian
    Converged: yes
    """
    inference = infer(model, evidence, found, method, of, clusters, negative_log_likelihood)
    names = list(_names(inference.estimates, "params" if of is None else "quantity"))
    estimates = np.concatenate([np.ravel(x) for x in jax.tree.leaves(inference.estimates)])
    errors, at_edge = np.asarray(errors_of(inference)), np.asarray(inference.at_edge)
    columns: tuple[Any, ...] = names, estimates, errors, at_edge
    remark = "" if found._shrunk_by else "not at a minimum"
    rows = [_row(*row) for row in zip(*columns, [remark] * len(names), strict=True)]
    table = text_table([("parameter", "estimate", "std. error", "95% interval", ""), *rows])
    return _Shown("\n".join([table, *_about(inference, found)]))


def _names(tree: Any, default: str) -> Iterator[str]:
    for path, leaf in jax.tree.leaves_with_path(tree):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        if not path or isinstance(path[0], jax.tree_util.SequenceKey):
            name = default + jax.tree_util.keystr(path)
        yield from (name + (str(list(at)) if at else "") for at in np.ndindex(np.shape(leaf)))


def _row(
    name: str, estimate: float, error: float, at_edge: bool, why_no_error: str
) -> tuple[str, ...]:
    if at_edge or error == math.inf:
        return name, "-", "-", "-", "at an edge" if at_edge else "not identified"
    if math.isnan(error):
        return name, f"{estimate:.5g}", "-", "-", why_no_error
    # An error far below the estimate must still show in the ends of the interval.
    digits = int(np.clip(3 + np.log10(abs(estimate) / error + 1) if error else 0, 5, 15))
    low, middle, high = (f"{estimate + z * error:.{digits}g}" for z in (-_Z, 0, _Z))
    return name, middle, f"{error:.4g}", f"[{low}, {high}]", ""


def _about(inference: Inference, found: Fit) -> Iterator[str]:
    terms, loss = inference.objective.terms, float(found.loss)
    if found._shrunk_by:
        loss = float(inference.objective.of_model(found.mdp))
    choices = all(isinstance(x, Likelihood) for x in terms)
    utilities = all(isinstance(x, Utilities) for x in terms)
    if choices or utilities:
        counts = np.asarray(counts_of(inference.objective))
        count = float(counts.sum())
        with np.errstate(divide="ignore"):  # For utilities the noise is normal, and fitted too.
            likelihood = -loss if choices else -count / 2 * (np.log(4 * np.pi * loss / count) + 1)
        yield f"Log-likelihood: {likelihood:.8g}"
        yield f"Observations: {count:,.12g}"
    else:
        yield f"Loss: {loss:.8g}"
    how = inference.method
    if inference.clusters is not None:
        used = np.asarray(inference.clusters)[np.asarray(counts_of(inference.objective)) > 0]
        how += f", {counted(many := len(np.unique(used)), 'cluster')}"
        how += " (with so few, they tend to be too small)" * (many < _FEW_CLUSTERS)
    if found._shrunk_by:
        is_penalised = found._shrunk_by == "penalty"
        kind = "penalised" if is_penalised else "stopped early on validation evidence"
        how = f"none, because this fit was {kind} and is not a maximum of the likelihood"
    yield f"Standard errors: {how}"
    edge = ", it ran to the edge of admissibility" * bool(found.at_edge)
    yield "Converged: yes" if found.converged else f"Converged: no{edge}"
