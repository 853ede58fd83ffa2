"""Searches: an optimiser, with the rules by which the loop of a fit accepts its trial points."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxgamma.errors import InputError
from jaxgamma.fitting.objective import raveled
from jaxgamma.runtime.backend import xp


class _Curvature(NamedTuple):
    inverse_hessian: Float[Array, "N N"]
    position: Float[Array, " N"]
    gradient: Float[Array, " N"]
    scaled: Bool[Array, ""]
    """Whether any curvature has been seen."""


def _bfgs_init(x: Any) -> _Curvature:
    return _Curvature(xp.eye(len(x), dtype=x.dtype), x, xp.zeros_like(x), xp.bool(False))


def _bfgs_update(g: Any, state: _Curvature, x: Any = None) -> tuple[Any, _Curvature]:
    s, y = x - state.position, g - state.gradient
    with jax.default_matmul_precision("highest"):
        curvature = s @ y
        convex = curvature > xp.finfo(x.dtype).eps * xp.linalg.norm(s) * xp.linalg.norm(y)
        rho = xp.where(convex, 1 / curvature, 0)
        # Backtracking never lengthens a step, so where the loss is not convex, this does.
        moved = (s != 0).any()
        if_convex = xp.where(state.scaled, 1, (s @ s) * rho)
        scale = xp.where(convex, if_convex, xp.where(moved, 2, 1 / xp.abs(g).max()))
        scale = xp.where(convex & ~state.scaled, scale / state.inverse_hessian[0, 0], scale)
        hy = scale * (state.inverse_hessian @ y)
        v = rho * ((1 + rho * (y @ hy)) / 2 * s - hy)
        inverse_hessian = scale * state.inverse_hessian + xp.outer(s, v) + xp.outer(v, s)
        step = -inverse_hessian @ g
    # A long step can land where a sigmoid is flat, and never come back.
    step = step / xp.maximum(1, (xp.abs(step) / xp.maximum(1, xp.abs(x))).max())
    return step, _Curvature(inverse_hessian, x, g, state.scaled | convex)


BFGS = optax.GradientTransformation(_bfgs_init, _bfgs_update)
"""The default for small fits. It takes one vector, and leaves the line search to its caller.

Optax's L-BFGS recovers as many models, but takes 3.6 times as many steps and 17 times as long.
"""


_DENSE_PARAMETERS = 1000  # BFGS keeps a matrix of this size squared.
_SUFFICIENT = 1e-4  # Armijo's share of the promised decrease.

Evaluation = tuple[Float[Array, ""], Any]
"""The loss and its gradient."""


class Iterate(NamedTuple):
    x: Float[Array, " N"]
    """The parameters, as one vector."""
    loss: Float[Array, ""]
    slope: Float[Array, ""]
    """As in `Gauge`."""

    def is_beaten_by(self, other: "Iterate") -> Bool[Array, ""]:
        """Whether the other point is better by more than rounding."""
        rounding = jnp.finfo(self.loss.dtype).eps ** 0.75 * xp.abs(other.loss)
        return self.loss - other.loss > rounding


class Attempt(NamedTuple):
    """A step from `here` to `trial`."""

    trial: Iterate
    here: Iterate
    best: Iterate
    promised: Float[Array, ""]
    """The first-order change in the loss along the step."""
    back_offs: Int[Array, ""]
    """How many times the step has been halved."""
    blocked: Bool[Array, ""]
    """Whether a longer step met a model with no finite loss."""


@dataclasses.dataclass(frozen=True)
class Search:
    """An optimiser that chooses the length of its own steps."""

    optimizer: Any
    works_in_units: bool = False
    """A user's optimiser has a learning rate, and so must see the parameters as they are."""
    name_of_the_loss: str = "value_fn"
    """The keyword under which the optimiser asks for the loss as a function."""

    def init(self, x: Array, unravel: Any) -> Any:
        return self.optimizer.init(x if self.works_in_units else unravel(x))

    def step(
        self, slopes: Array, state: Any, x: Array, loss: Array, loss_of: Any, unravel: Any
    ) -> tuple[Array, Any]:
        """The next update, and the optimiser's new state."""
        if not self.works_in_units:
            slopes, x = unravel(slopes), unravel(x)
        known: dict[str, Any] = {"value": loss, "grad": slopes}
        known[self.name_of_the_loss] = lambda x: loss_of(raveled(x))
        optimizer = optax.with_extra_args_support(self.optimizer)
        update, new = optimizer.update(slopes, state, x, **known)
        return raveled(update), typed_like(state, new)

    def accepts(self, step: Attempt) -> Bool[Array, ""]:
        """Whether to move to the trial point. Nearly any point with a finite loss will do.

        The exception is a rise just short of a model with no loss. The gradient there is huge, and
        would spoil the optimiser's running averages.
        """
        is_near_the_edge = step.blocked & (step.back_offs > 0) & (step.back_offs < 10)
        return ~(is_near_the_edge & (step.trial.loss > step.here.loss))

    def evaluate(
        self, afresh: Callable[[], Evaluation], state: Any, is_proposed: Array, units: Any
    ) -> Evaluation:
        """At the trial point, which `is_proposed` if the optimiser's whole update leads to it."""
        return afresh()


class _Backtracking(Search):
    """For an optimiser that gives only a direction."""

    def accepts(self, step: Attempt) -> Bool[Array, ""]:
        trial, here = step.trial, step.here
        fell = (trial.loss < here.loss) & (trial.loss <= here.loss + _SUFFICIENT * step.promised)
        # Near the bottom a fall is lost in rounding, while the slope can still be seen to shrink.
        return fell | (~trial.is_beaten_by(step.best) & (trial.slope < here.slope / 2))


class _WithLineSearch(Search):
    """Its state already holds the loss and the gradient at the point that it proposed."""

    def evaluate(
        self, afresh: Callable[[], Evaluation], state: Any, is_proposed: Array, units: Any
    ) -> Evaluation:
        unit, height = units
        value, slopes = (optax.tree.get(state, name) for name in ("value", "grad"))

        def remembered() -> Evaluation:
            return value * height, slopes * height / unit

        return lax.cond(is_proposed & jnp.isfinite(value), remembered, afresh)


FOR_FEW = _Backtracking(BFGS, works_in_units=True)
_FOR_MANY = _WithLineSearch(optax.lbfgs(), works_in_units=True)


def search_for(optimizer: Any, params: Any) -> Search:
    """With the user's optimiser or, for None, with the default for that many parameters."""
    if optimizer is None:
        return FOR_FEW if optax.tree.size(params) <= _DENSE_PARAMETERS else _FOR_MANY
    if not isinstance(optimizer, optax.GradientTransformation):
        raise InputError(
            f"optimizer must be an Optax optimiser, such as optax.adam(1e-2), not {optimizer!r}."
        )
    state = jax.eval_shape(optimizer.init, params)

    def holds(kind: type) -> bool:
        nodes = jax.tree.leaves(state, lambda x: isinstance(x, kind))
        return any(isinstance(x, kind) for x in nodes)

    if holds(optax.LookaheadState):
        raise InputError(
            "fit cannot use optax.lookahead, which keeps two copies of the parameters. "
            "Pass its inner optimiser instead."
        )
    is_sophia = holds(optax.contrib.HutchinsonState)
    return Search(optimizer, name_of_the_loss="obj_fn" if is_sophia else "value_fn")


def typed_like(example: Any, tree: Any) -> Any:
    """A loop's state must keep its dtypes, which an optimiser need not do."""
    return jax.tree.map(lambda x, like: xp.asarray(x, jnp.result_type(like)), tree, example)
