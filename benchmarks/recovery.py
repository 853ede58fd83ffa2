"""Γ from the exact utilities of 12 policies: 256 fits in one call, against a loop over SciPy.

python -m benchmarks.recovery
"""

import time

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jax.flatten_util import ravel_pytree

import jaxgamma as jg
from benchmarks.timing import race, start

MODELS, STATES, ACTIONS, POLICIES, LOOPED = 256, 8, 3, 12, 16


def problems(count: int) -> tuple[jg.MDP, jax.Array, jax.Array]:
    """In each state, every action is taken by four policies, so that Γ is identified."""
    models = jg.random_mdp(jax.random.key(0), STATES, ACTIONS, batch=(count,))
    balanced = jnp.broadcast_to(
        (jnp.arange(POLICIES) % ACTIONS)[:, None], (count, POLICIES, STATES)
    )
    policies = jax.random.permutation(jax.random.key(1), balanced, axis=1, independent=True)
    return models, policies, jax.vmap(lambda p: jg.evaluate(models, p), 1, 1)(policies)


def recover(transition: jax.Array, policies: jax.Array, values: jax.Array) -> jax.Array:
    return jg.fit(jg.tabular(transition), jg.Utilities(policies, values)).mdp.discount


def scipy_loop(models: jg.MDP, policies: jax.Array, values: jax.Array) -> tuple[np.ndarray, float]:
    """The same loss and parameters, compiled once. Its tolerances are as tight as Γ needs."""
    first, unravel = ravel_pytree(jg.tabular(models.transition[0]).params)

    @jax.jit
    @jax.value_and_grad
    def loss(x: jax.Array, model: jg.Parametric, evidence: jg.Utilities) -> jax.Array:
        return evidence.loss(model.build(unravel(x)))

    cases = [
        (jg.tabular(models.transition[i]), jg.Utilities(policies[i], values[i]))
        for i in range(LOOPED)
    ]
    loss(np.array(first), *cases[0])
    began, options = time.perf_counter(), {"ftol": 0, "gtol": 1e-9}
    found = [
        scipy.optimize.minimize(
            lambda *args: jax.device_get(loss(*args)),
            first,
            case,
            "L-BFGS-B",
            jac=True,
            options=options,
        ).x
        for case in cases
    ]
    seconds = time.perf_counter() - began
    return np.array(
        [case[0].build(unravel(x)).discount for x, case in zip(found, cases, strict=True)]
    ), seconds


def main() -> None:
    start()
    models, policies, values = problems(MODELS)
    data = models.transition, policies, values
    one, both = jax.jit(jax.vmap(recover)), jax.vmap(recover)
    times = race(
        {"vmap": lambda: one(*data), "parallel(vmap)": lambda: jg.parallel(both)(*data)}, 2
    )
    results = {name: (timing.result, timing.best) for name, timing in times.items()}
    results["SciPy loop"] = scipy_loop(models, policies, values)
    base = LOOPED / results["SciPy loop"][1]
    for name, (discount, seconds) in results.items():
        error = np.abs(discount - models.discount[: len(discount)]).max((1, 2))
        rate = len(discount) / seconds
        print(
            f"{name:15} {(error < 1e-6).mean():6.1%} of {len(error):3} within 1e-6 "
            f"{rate:7.1f} fits/s {rate / base:6.1f}x"
        )


if __name__ == "__main__":
    main()
