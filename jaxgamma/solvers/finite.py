"""Optimal control over a fixed number of steps."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxgamma.batching import over_batch
from jaxgamma.linalg.lanes import choose
from jaxgamma.model.arguments import as_array
from jaxgamma.model.dynamics import discounted, is_valid
from jaxgamma.model.limits import require_memory
from jaxgamma.model.mdp import MDP, unchecked
from jaxgamma.model.sampling import require_count
from jaxgamma.solvers.arguments import fit_utility
from jaxgamma.solvers.results import Solution, Status


def solve_finite(mdp: MDP, steps: int, *, final: Any = None) -> Solution:
    """Backward induction: u_t = max_a R + Γ·T·u_{t+1}, from u_steps = `final`.

    Any Γ will do, and a terminal state keeps its Γ = 1. `utility`, `q` and `policy` have a time
    axis of length `steps` before S, in which index 0 is the first step.

    Args:
        mdp: The model.
        steps: How many actions are taken.
        final: The utility of ending in each state, `[...,S]`; by default 0.

    >>> print(jg.solve_finite(jg.examples.cliff(), 2).utility[:, 2].round(2))
    [37.5 25. ]
    """
    steps = require_count("steps", steps)
    require_memory(
        f"Q-values for {steps:,} steps", 2 * steps * mdp.reward.size * mdp.reward.dtype.itemsize
    )
    final = as_array("final", 0 if final is None else final)
    final = jnp.full(mdp.n_states, final) if final.ndim == 0 else final
    return _solve_finite(mdp, *fit_utility(mdp, final, "final"), steps)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _solve_finite(mdp: MDP, final: Array, shared: bool, steps: int) -> Solution:
    def one(mdp: MDP, final: Array) -> Solution:
        matrix = discounted(unchecked(mdp, terminal=jnp.zeros_like(mdp.terminal)))
        terms = jax.tree.map(lambda x: x[..., None], lax.stop_gradient(matrix)).roundings()[0]
        eta = (terms + 2) * jnp.finfo(final.dtype).eps

        def step(
            later: tuple[Array, Array], _: None
        ) -> tuple[tuple[Array, Array], tuple[Array, ...]]:
            # Zeros stand in for an overflow, so that shared gradients stay finite.
            following = jnp.where(jnp.isfinite(later[0]), later[0], 0)
            q = jnp.where(mdp.available, mdp.reward + matrix.apply(following), -jnp.inf)
            policy = q.argmax(1).astype(jnp.int32)
            error = eta * jnp.abs(mdp.reward) + matrix.apply(later[1] + eta * jnp.abs(later[0]))
            error = lax.stop_gradient(error.max(1) * (1 + eta))
            utility = choose(q, policy)
            return (utility, error), (utility, q, policy, error.max())

        _, (utility, q, policy, errors) = lax.scan(
            step,
            (final + 0 * mdp.reward[:, 0], 0 * lax.stop_gradient(final + mdp.reward[:, 0])),
            length=steps,
            reverse=True,
        )
        ok = is_valid(mdp) & jnp.isfinite(utility).all() & jnp.isfinite(errors).all()
        status = jnp.where(ok, Status.OK, Status.INVALID).astype(jnp.int32)
        utility, q, bound = (jnp.where(ok, x, jnp.nan) for x in (utility, q, errors.max()))
        return Solution(utility, q, jnp.where(ok, policy, -1), status, bound, jnp.int32(steps))

    return over_batch(one, len(mdp.batch_shape), mdp, final, shared=(False, shared))
