"""Transitions for models that do not fit in dense arrays."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import jax
from jaxtyping import Array, Float


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Successors:
    """Sparse transitions: J next states for each state and action, and their probabilities.

    A state may be listed more than once. Pad a short row with probability 0 and any index.

    >>> ring = jg.Successors((np.arange(1, 1001) % 1000).reshape(-1, 1, 1), np.ones((1000, 1, 1)))
    >>> print(jg.evaluate(jg.MDP(ring, reward=1, discount=0.9))[:3].round(3))
    [10. 10. 10.]
    """

    index: Any
    """Integers `[...,S,A,J]`."""
    probability: Any
    """`[...,S,A,J]`."""
    one_at_a_time: ClassVar[bool] = True


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Operator:
    """Transitions as a function: `expect(u, *params)` gives E[u(s')] as `[S,A]`.

    `expect` must be a true expectation, linear in u with weights that are not negative. Only that
    they sum to 1 can be checked. With no rows, there is no `successor`, `simulate` or `save`, and
    `evaluate` is NaN in every state if it would be in one. For a batch, use `jax.vmap`.

    >>> ring = jg.Operator(lambda u: jnp.roll(u, -1)[:, None], n_states=1000, n_actions=1)
    >>> print(jg.evaluate(jg.MDP(ring, reward=1, discount=0.9))[:3].round(3))
    [10. 10. 10.]
    """

    expect: Callable[..., Float[Array, "S A"]] = dataclasses.field(metadata={"static": True})
    n_states: int = dataclasses.field(metadata={"static": True})
    n_actions: int = dataclasses.field(metadata={"static": True})
    params: Any = ()
    """Arrays that `expect` needs. With them here, new values do not compile anew."""
    expect_policy: Callable[..., Float[Array, " S"]] | None = dataclasses.field(
        default=None, kw_only=True, metadata={"static": True}
    )
    """Optional, and up to A times faster: `expect_policy(u, actions, *params)` gives only the entry
    of `expect` for each state's action."""
    one_at_a_time: ClassVar[bool] = True
