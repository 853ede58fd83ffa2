"""A model and its evidence as one pytree, so that a fit compiles once for data of one shape."""

import dataclasses
import hashlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxgamma.fitting.evidence import Evidence
from jaxgamma.fitting.parametric import Parametric, Table
from jaxgamma.model.mdp import MDP


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Function:
    """A user's function, known by what it computes today.

    Known by identity alone, as `jit` would have it, one that reads a variable which has since
    changed would silently be fitted to the old data.
    """

    call: Callable[[Any], Any]
    fingerprint: Any

    def __call__(self, x: Any) -> Any:
        return self.call(x)


def _pin(call: Callable[[Any], Any], example: Any) -> _Function:
    traced = jax.make_jaxpr(lambda x: call(x))(example)
    digest = hashlib.sha256(str(traced).encode())
    for constant in traced.consts:
        if isinstance(constant, jax.core.Tracer) or not isinstance(constant.dtype, np.dtype):
            return _Function(call, object())
        digest.update(np.asarray(constant).tobytes())
    return _Function(call, digest.digest())


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Objective:
    build: Table | _Function
    terms: tuple[Evidence | _Function, ...]

    def __call__(self, params: Any) -> Float[Array, ""]:
        mdp = self.build(params)
        losses = [
            term.loss(mdp) if isinstance(term, Evidence) else term(mdp) for term in self.terms
        ]
        if any(jnp.shape(loss) != () for loss in losses):
            raise ValueError("A function given as evidence must return one number.")
        return jnp.asarray(sum(losses))


def objective_of(model: Parametric, evidence: Any, params: Any) -> tuple[Objective, Any]:
    """The loss, after checking the evidence against the model; and `params` as float arrays."""
    if not isinstance(model, Parametric):
        raise TypeError(
            f"model must be a Parametric, such as tabular(transition), not {type(model).__name__}."
        )
    terms = list(evidence) if isinstance(evidence, list | tuple) else [evidence]
    if not terms or not all(isinstance(term, Evidence) or callable(term) for term in terms):
        raise TypeError(
            "evidence must be Utilities, Preferences, Segments, Choices, "
            "a function of an MDP, or a list of these."
        )
    params = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x, float)), params)
    mdp = model.build(params)
    if not isinstance(mdp, MDP):
        raise TypeError(f"build must return an MDP, not {type(mdp).__name__}.")
    for term in terms:
        if isinstance(term, Evidence):
            term._check(mdp)
    build = model.build if isinstance(model.build, Table) else _pin(model.build, params)
    return Objective(
        build, tuple(t if isinstance(t, Evidence) else _pin(t, mdp) for t in terms)
    ), params
