"""Transitions as a function, and what the constructor can learn of one by calling it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jaxgamma.errors import InputError
from jaxgamma.linalg.iterative import MatrixFree
from jaxgamma.model.arrays import as_array, working_dtype
from jaxgamma.model.transitions.form import Form, StandIn
from jaxgamma.model.transitions.successors import Padded
from jaxgamma.runtime.backend import xp
from jaxgamma.runtime.compiling import bounded_jit
from jaxgamma.runtime.placement import cast, snapshot, untransformed
from jaxgamma.runtime.plan import Storage, Stored
from jaxgamma.runtime.user_functions import freeze


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Operator(Stored):
    """Transitions as a function: `expect(u, *params)` gives the expectation of u(s') as `[S,A]`.

    `expect` must be linear in u, with weights that are not negative and that sum to 1. Only the sum
    can be checked.

    An `Operator` has no rows, so `simulate`, `step`, `save` and the full `successor` matrix are not
    available. If the utility diverges in one state, `evaluate` is NaN in every state. For a batch,
    use `jax.vmap`.

    >>> ring = jg.Operator(lambda u: jnp.roll(u, -1)[:, None], n_states=1000, n_actions=1)
    >>> print(jg.evaluate(jg.MDP(ring, reward=1, discount=0.9))[:3].round(3))
    [10. 10. 10.]
    """

    expect: Callable[..., Float[Array, "S A"]] = dataclasses.field(metadata={"static": True})
    n_states: int = dataclasses.field(metadata={"static": True})
    n_actions: int = dataclasses.field(metadata={"static": True})
    params: Any = ()
    """Arrays that `expect` needs. If you pass them here, new values need no new compilation."""
    expect_policy: Callable[..., Float[Array, " S"]] | None = dataclasses.field(
        default=None, kw_only=True, metadata={"static": True}
    )
    """An optional shortcut, which can be A times as fast. `expect_policy(u, actions, *params)`
    gives only the entry of `expect` for each state's action."""

    @property
    def storage(self) -> Storage:
        return Storage.FUNCTION

    def _form(self) -> "Implicit":
        return Implicit(self)


@dataclasses.dataclass(frozen=True)
class Implicit(Form):
    operator: Operator
    rows = None

    def checked_shape(self) -> tuple[int, ...]:
        return self.operator.n_states, self.operator.n_actions, 1

    def stand_in(self, reward: Any, discount: Any, ends: Any) -> StandIn:
        """Each row has one entry, its sum: on the diagonal if the row only returns to its state."""
        dtype = working_dtype(*jax.tree.leaves(self.operator.params), reward, discount)
        operator, n_states = _prepare(self.operator, dtype), self.operator.n_states
        discount = cast(as_array("discount", discount), dtype)
        by_step = [discount] if ends is None else [discount, as_array("ends", ends)]
        tomorrow = n_states > 1 and any(x.shape == (1, 1, n_states) for x in by_step)
        fits = (x.shape in ((), (1, 1, n_states)) if tomorrow else x.ndim <= 2 for x in by_step)
        if as_array("reward", reward).ndim > 2 or not all(fits):
            raise InputError(
                "With an Operator, reward is at most [S, A]. The discount, together with any ends, "
                "is at most [S, A] or [1, 1, S]."
            )
        discount, *rest = (x[0, 0] if x.ndim == 3 else x for x in by_step)
        index, sums = _survey(operator, (discount == 1).any(), discount)

        def stored(_: Any, discount: Array, ends: Any, stays: Any) -> tuple[Any, ...]:
            if tomorrow and (stays is not None or isinstance(operator.expect, _Staying)):
                raise InputError(
                    "With an Operator, terminal states and empty rows need a discount that is at "
                    "most [S, A]."
                )
            arrays = discount, ends
            arrays = jax.tree.map(lambda x: x[None, None, :, 0], arrays) if tomorrow else arrays
            return operator if stays is None else _staying(operator, stays), *arrays

        return StandIn(Padded(index, sums), discount, rest[0] if rest else None, stored)

    def matrix(self, discount: Array, available: Array, terminal: Array) -> MatrixFree:
        operator, tomorrow = self.operator, discount.ndim == 3
        ones = xp.ones(available.shape, discount.dtype)
        functions = operator.expect, operator.expect_policy
        plain = MatrixFree(operator.params, available, ones, ones[:, 0], *functions)
        sums = xp.where(available, plain.apply(ones[:, 0]), 1)
        left, right = (ones, discount[0, 0]) if tomorrow else (discount, ones[:, 0])
        used = available & ~terminal[:, None]
        return dataclasses.replace(plain, used=used, left=left / sums, right=right)

    def at_steps(self, discount: Array, state: Array, action: Array, following: Array) -> Array:
        return discount[0, 0, following]

    def mixed(self, weights: Array, discount: Array) -> tuple[Operator, Array]:
        """It holds no Γ by step, so the actions that a state mixes must have the same Γ(s,a)."""
        if discount.ndim == 2:
            discount = (weights * discount).sum(1, keepdims=True)
        expect, params = _Mixture(self.operator.expect), (weights, *self.operator.params)
        return Operator(expect, self.operator.n_states, 1, params), discount


@dataclasses.dataclass(frozen=True)
class _Mixture:
    expect: Callable[..., Array]

    def __call__(self, u: Array, weights: Array, *params: Any) -> Float[Array, "S 1"]:
        return (weights * jnp.where(weights > 0, self.expect(u, *params), 0)).sum(1, keepdims=True)


@dataclasses.dataclass(frozen=True)
class _Staying:
    """An `expect` in which the marked rows return to their states."""

    expect: Callable[..., Array]

    def __call__(self, u: Array, stays: Array, *params: Any) -> Float[Array, "S A"]:
        return jnp.where(stays, u[:, None], self.expect(u, *params))


@dataclasses.dataclass(frozen=True)
class _StayingByPolicy:
    """The same for `expect_policy`."""

    expect: Callable[..., Array]

    def __call__(self, u: Array, actions: Array, stays: Array, *params: Any) -> Array:
        own = jnp.take_along_axis(stays, actions[:, None], 1)[:, 0]
        return jnp.where(own, u, self.expect(u, actions, *params))


def _staying(operator: Operator, stays: Bool[Array, "S A"]) -> Operator:
    if isinstance(operator.expect, _Staying):
        earlier, *params = operator.params
        return dataclasses.replace(operator, params=(stays | earlier, *params))
    return dataclasses.replace(
        operator,
        expect=_Staying(operator.expect),
        params=(stays, *operator.params),
        expect_policy=operator.expect_policy and _StayingByPolicy(operator.expect_policy),
    )


def _prepare(operator: Operator, dtype: DTypeLike) -> Operator:
    """Check its shape, freeze its functions, and make `params` of traced values in them."""
    if isinstance(operator.expect, _Staying):  # A model has prepared it already.
        return operator
    params = operator.params if isinstance(operator.params, tuple | list) else (operator.params,)
    params = jax.tree.map(jnp.asarray, snapshot(tuple(params)))
    example = jax.ShapeDtypeStruct((operator.n_states,), dtype)
    pairs = (operator.n_states, operator.n_actions)
    with jax.default_matmul_precision("highest"):
        frozen = freeze(operator.expect, example, *params)
    traced, result = frozen.traced, frozen.result
    if getattr(result, "shape", None) != pairs:
        raise InputError(
            f"expect returns shape {getattr(result, 'shape', None)}, but it must return {pairs}."
        )
    if not any(isinstance(x, jax.core.Tracer) for x in traced.consts):
        _check_agreement(operator, params, dtype)
        shortcut, actions = operator.expect_policy, jax.ShapeDtypeStruct(pairs[:1], jnp.int32)
        with jax.default_matmul_precision("highest"):
            shortcut = shortcut and freeze(shortcut, example, actions, *params)
        return Operator(frozen, *pairs, params, expect_policy=shortcut)
    jaxpr = traced.jaxpr  # `expect_policy` is dropped, which costs only time.

    def expect(u: Array, constants: Any, leaves: Any) -> Array:
        return jax.core.eval_jaxpr(jaxpr, constants, u, *leaves)[0]

    constants = [jnp.asarray(x) for x in traced.consts]
    return Operator(expect, *pairs, (constants, jax.tree.leaves(params)))


def _check_agreement(operator: Operator, params: Any, dtype: DTypeLike) -> None:
    """A shortcut that differed from `expect` would give the utilities of another model."""
    if operator.expect_policy is None or not untransformed():
        return
    rng = np.random.default_rng(0)
    u = jnp.asarray(rng.uniform(1, 2, operator.n_states), dtype)
    actions = rng.integers(operator.n_actions, size=operator.n_states)
    with jax.default_matmul_precision("highest"):
        whole = np.asarray(operator.expect(u, *params))[np.arange(len(u)), actions]
        short = np.asarray(operator.expect_policy(u, jnp.asarray(actions, jnp.int32), *params))
    if short.shape != whole.shape:
        raise InputError(
            f"expect_policy returns shape {short.shape}, but it must return {whole.shape}."
        )
    if (differs := np.abs(short - whole) > 1000 * np.finfo(u.dtype).eps).any():
        state = differs.argmax()
        raise InputError(
            f"expect_policy differs from expect at state={state}, action={actions[state]}."
        )


def _expectation(operator: Operator, u: Float[Array, " S"]) -> Float[Array, "S A"]:
    with jax.default_matmul_precision("highest"):
        return operator.expect(u, *operator.params).astype(u.dtype)


@bounded_jit
def _survey(
    operator: Operator, might_end: Bool[Array, ""], like: Array
) -> tuple[Int[Array, "S A 1"], Float[Array, "S A 1"]]:
    """The rows that stand in for it. Returns are looked for only if a state might be terminal.

    A row only returns to its state if it never changes any bit of the state's number.
    """
    operator, states = lax.stop_gradient(operator), jnp.arange(operator.n_states)
    sums = _expectation(operator, jnp.ones(operator.n_states, like.dtype))

    def keeps(step: Array, so_far: Array) -> Array:
        marked = (states >> (step // 2)) & 1 == step % 2
        return so_far & (marked[:, None] | (_expectation(operator, marked.astype(like.dtype)) == 0))

    steps = jnp.where(might_end, 2 * operator.n_states.bit_length(), 0)
    stays = lax.fori_loop(0, steps, keeps, jnp.ones_like(sums, bool) & might_end)
    return ((states[:, None] + ~stays) % operator.n_states)[..., None], sums[..., None]
