"""A model and its evidence as one loss, and the counts that show when that cannot identify Γ."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxgamma.errors import InputError
from jaxgamma.fitting.evidence import Choices, Evidence, Segments, Utilities
from jaxgamma.fitting.parametric import KNOWN, Parametric, Table
from jaxgamma.model.mdp import MDP
from jaxgamma.model.policy import is_deterministic
from jaxgamma.runtime.backend import xp
from jaxgamma.runtime.compiling import QUICKLY_COMPILED, bounded_jit
from jaxgamma.runtime.placement import snapshot
from jaxgamma.runtime.user_functions import FrozenFunction, freeze

Terms = tuple[Evidence | FrozenFunction, ...]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Objective:
    build: Table | FrozenFunction
    terms: Terms
    unravel: Callable[[Array], Any] = dataclasses.field(metadata={"static": True})
    """From one vector to the parameters."""
    penalty: FrozenFunction | None = None
    validation: Terms = ()
    key: PRNGKeyArray | None = None
    """For drawing minibatches."""
    batch_size: int | None = dataclasses.field(default=None, metadata={"static": True})

    @bounded_jit
    def __call__(self, params: Any) -> Float[Array, ""]:
        """The loss. It is traced only once, however often a program uses it."""
        return self.of_model(self.build(params)) + self.penalty_of(params)

    def of_model(self, mdp: MDP) -> Float[Array, ""]:
        """The loss without the penalty."""
        return _total_loss(self.terms, mdp)

    def penalty_of(self, params: Any) -> Array | int:
        return 0 if self.penalty is None else self.penalty(params)

    @functools.partial(bounded_jit, options=QUICKLY_COMPILED)
    def with_gradient(self, x: Float[Array, " N"]) -> tuple[Array, Array]:
        """At a vector of the parameters. By default, a plain fit compiles little else."""
        return jax.value_and_grad(lambda x: self(self.unravel(x)).astype(x.dtype))(x)

    def model_at(self, x: Float[Array, " N"]) -> tuple[MDP, Any]:
        """The model, and its parameters."""
        params = self.unravel(x)
        mdp = self.build(params) if isinstance(self.build, Table) else _built(self.build, params)
        return mdp, params

    @bounded_jit
    def held_out_loss(self, x: Float[Array, " N"]) -> Float[Array, ""]:
        return _total_loss(self.validation, self.build(self.unravel(x))).astype(x.dtype)

    def at_step(self, step: Array) -> Callable[[Any], Array]:
        """The loss that the optimiser sees: the whole, or an unbiased estimate from a minibatch."""
        if self.batch_size is None or self.key is None:
            return self
        size = self.batch_size
        keys = jax.random.split(jax.random.fold_in(self.key, step), len(self.terms))

        def estimate(term: Any, key: PRNGKeyArray, mdp: MDP) -> Array:
            if not isinstance(term, Evidence) or term._n_rows() <= size:
                return _total_loss((term,), mdp)
            rows = jax.random.randint(key, (size,), 0, term._n_rows())
            return term._n_rows() / size * term._only(rows).loss(mdp)

        def loss(params: Any) -> Array:
            each = map(functools.partial(estimate, mdp=self.build(params)), self.terms, keys)
            return sum(each, jnp.asarray(self.penalty_of(params)))

        return loss


_built = bounded_jit(operator.call)


def _total_loss(terms: Terms, mdp: MDP) -> Float[Array, ""]:
    losses = [term.loss(mdp) if isinstance(term, Evidence) else term(mdp) for term in terms]
    if any(jnp.shape(loss) != () for loss in losses):
        raise InputError("A function given as evidence must return one number.")
    return jnp.asarray(sum(losses))


def _is_fitted(leaf: Any) -> bool:
    dtype = getattr(leaf, "dtype", None)
    if dtype is None:
        return isinstance(leaf, int | float) and not isinstance(leaf, bool)
    return any(jax.dtypes.issubdtype(dtype, kind) for kind in (jnp.floating, jnp.integer))


def fitted_part(params: Any) -> Any:
    """The numbers among the parameters as float arrays, and None for every other leaf."""

    def as_floats(x: Any) -> Array | None:
        return jnp.asarray(x, jnp.result_type(x, float)) if _is_fitted(x) else None

    return jax.tree.map(as_floats, snapshot(params))


def with_fixed_part(fitted: Any, original: Any) -> Any:
    """The inverse of `fitted_part`: `original`, with new numbers."""
    numbers = iter(jax.tree.leaves(fitted))
    return jax.tree.map(lambda x: next(numbers) if _is_fitted(x) else x, original)


@dataclasses.dataclass(frozen=True)
class _OfFittedPart:
    """`function`, with the leaves that are not fitted filled in from `original`."""

    function: Callable[[Any], Any]
    original: Any = dataclasses.field(compare=False)

    def __call__(self, fitted: Any) -> Any:
        return self.function(with_fixed_part(fitted, self.original))


def objective_of(
    model: Parametric, evidence: Any, params: Any, penalty: Any = None, validation: Any = None
) -> tuple[Objective, Any]:
    """The loss, after checking the evidence against the model; and the fitted part of `params`."""
    if not isinstance(model, Parametric):
        raise TypeError(
            f"model must be a Parametric, such as tabular(transition), not {type(model).__name__}."
        )
    fitted = fitted_part(params)
    mdp = model.build(with_fixed_part(fitted, params))
    if not isinstance(mdp, MDP):
        raise TypeError(f"build must return an MDP, not {type(mdp).__name__}.")
    terms = _check_terms("evidence", evidence, mdp)
    held_out = () if validation is None else _check_terms("validation", validation, mdp)
    if penalty is not None:
        penalty = callable(penalty) and freeze(_OfFittedPart(penalty, params), fitted)
        if not penalty or getattr(penalty.result, "shape", None) != ():
            raise InputError("penalty must be a function from the parameters to one number.")
    build: Any = model.build
    build = build if isinstance(build, Table) else freeze(_OfFittedPart(build, params), fitted)
    leaves, tree = jax.tree.flatten(fitted)
    unravel = _Unravel(tree, tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves))
    return Objective(build, terms, unravel, penalty, held_out), fitted


@dataclasses.dataclass(frozen=True)
class _Unravel:
    """The inverse of `raveled`. It compiles nothing for a NumPy vector."""

    tree: Any
    leaves: tuple[jax.ShapeDtypeStruct, ...]

    def __call__(self, x: Array) -> Any:
        ends = np.cumsum([leaf.size for leaf in self.leaves])
        pieces = zip(self.leaves, ends, strict=True)
        parts = (x[end - y.size : end].reshape(y.shape).astype(y.dtype) for y, end in pieces)
        return self.tree.unflatten(parts)


def raveled(params: Any) -> Float[Array, " N"]:
    """As `ravel_pytree`, and on the host too."""
    leaves = jax.tree.leaves(params)
    dtype = jnp.result_type(*leaves)
    return xp.concatenate([xp.asarray(x, dtype).ravel() for x in leaves])


def _check_terms(name: str, evidence: Any, mdp: MDP) -> Terms:
    terms = list(evidence) if isinstance(evidence, list | tuple) else [evidence]
    if not terms or not all(isinstance(term, Evidence) or callable(term) for term in terms):
        raise TypeError(
            f"{name} must be Utilities, Preferences, Segments, Choices, "
            "a function of an MDP, or a list of these."
        )
    for term in (term for term in terms if isinstance(term, Evidence)):
        try:
            term._check_where_it_is(mdp)
        except InputError as error:
            raise InputError(f"In validation: {error}") if name == "validation" else error from None
    return tuple(term if isinstance(term, Evidence) else freeze(term, mdp) for term in terms)


def unidentified(objective: Objective) -> str | None:
    """Why the evidence leaves Γ free, if a count shows that it does."""
    table, terms = objective.build, objective.terms
    if not isinstance(table, Table) or table.discount == KNOWN:
        return None
    choices = [t for t in terms if isinstance(t, Choices) and t.steps is None]
    utilities = [t._for(table.template) for t in terms if isinstance(t, Utilities)]
    segments = [t for t in terms if isinstance(t, Segments)]
    available: Any = np.ones(table.template.reward.shape[-2:], bool)
    if _concrete(table.template.available):
        available = np.asarray(table.template.available).reshape(-1, *available.shape).any(0)
    if len(choices) == len(terms):
        return _by_choices(table, available, choices)
    is_free = table.features is None and table.discount in ("state-action", "transition")
    if len(utilities) == len(terms) and is_free:
        return _by_utilities(available, utilities)
    are_single_steps = all(t.better.shape[1] == t.worse.shape[1] == 1 for t in segments)
    if len(segments) == len(terms) and are_single_steps:
        return "no discount enters a segment of one step."
    return None


def _concrete(*trees: object) -> bool:
    return not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(trees))


def _by_choices(table: Table, available: np.ndarray, choices: list[Choices]) -> str | None:
    environments = (*table.template.batch_shape, 1)[0]
    seen = [t.environment for t in choices if t.environment is not None]
    if seen and _concrete(seen):
        environments = len(np.unique(np.concatenate(seen)))
    n_states, pairs = len(available), int(available.sum())
    discounts = {"state": n_states, "constant": 1}.get(table.discount, pairs)
    # Choices never show the level of utility, so free rewards have one unknown fewer.
    unknown = discounts + (pairs - 1 if table.features is None else table.features.shape[-1])
    known = environments * (pairs - n_states)
    if known >= unknown:
        return None
    return (
        f"choices in {environments} environment(s) give {known} probabilities for {unknown} "
        "unknowns. Put features on R, add environments, or let Γ depend on less."
    )


def _by_utilities(available: np.ndarray, utilities: list[Utilities]) -> str | None:
    has_prefix = any(t.prefix is not None for t in utilities)
    if has_prefix or not _concrete([t.policies for t in utilities]):
        return None
    actions = np.eye(available.shape[1])
    policies = (np.asarray(t.policies) for t in utilities)
    takers = sum((actions[x] if is_deterministic(x) else x > 0).sum(0) for x in policies)
    lonely = np.argwhere(available & (takers < 2))
    if not len(lonely):
        return None
    state, action = lonely[0]
    others = f" That is so for {len(lonely)} pairs of a state and an action." * (len(lonely) > 1)
    return f"fewer than two policies take action {action} in state {state}.{others}"
