"""How the errors of TD(0) and Q-learning fall when Γ exceeds 1.

python -m benchmarks.samples
"""

import jax
import jax.numpy as jnp
import numpy as np

import jaxgamma as jg
from benchmarks.timing import start

MODELS, SEEDS = 2000, 2000
STEPS = 10, 100, 1000, 10_000


def show(name, errors):
    """The median and the 99th percentile after each number of steps."""
    errors = np.nan_to_num(errors, nan=np.inf, posinf=np.inf)
    cells = np.quantile(errors, [0.5, 0.99], axis=0, method="nearest").T
    print(f"{name:44}", *(f"{a:.2g} ({b:.2g})".rjust(20) for a, b in cells), flush=True)


def _slowly_falling(step):
    return (1 + step / 20) ** -0.8


def random_models():
    keys, policy = jax.random.split(jax.random.key(0), 3), np.zeros(6, int)
    td = jg.parallel(jax.vmap(lambda m, key: jg.td_learning(key, m, policy, STEPS)))
    q = jg.parallel(jax.vmap(lambda m, key: jg.q_learning(key, m, STEPS).max(-1)))
    bold = jg.parallel(
        jax.vmap(lambda m, key: jg.q_learning(key, m, STEPS, step_size=_slowly_falling).max(-1))
    )
    learners = {"TD(0)": td, "Q-learning": q, "Q-learning, α = (1 + t/20)^-0.8": bold}
    for name, options in [
        ("constant 0.9", {"discount": 0.9}),
        ("radius 0.9", {"radius": 0.9}),
        ("radius 0.99", {"radius": 0.99}),
        ("radius 1.05, inadmissible", {"radius": 1.05}),
    ]:
        models = jg.random_mdp(keys[0], 6, 3, batch=(MODELS,), **options)
        print(f"{name}: {np.mean(models.discount > 1):.0%} of discounts above 1")
        truths = jg.evaluate(models, policy), jg.solve(models).utility
        for method, learn in learners.items():
            truth = truths[method != "TD(0)"]
            estimates = learn(models, jax.random.split(keys[1], MODELS))
            if jnp.isnan(truth).all():
                show(f"  {method}, size", jnp.abs(estimates).max(-1))
            else:
                errors = jnp.abs(estimates - truth[:, None]).max(-1)
                show(f"  {method}", errors / jnp.abs(truth).max(-1, keepdims=True))


def slippery_cliff():
    """From the high path, staying there. A return is Σ 25·Γᵗ up to the slip, and then 80·Γⁿ."""
    keys, policy = jax.random.split(jax.random.key(1), SEEDS), np.array([0, 1, 0])
    for discount in 1.2, 1.5:
        cliff = jg.examples.slippery_cliff(discount)
        truth = jg.evaluate(cliff, policy)[2]
        second = jg.spectral_radius(cliff.replace(discount=cliff.discount**2), policy)
        print(f"slippery cliff at {discount}: utility {truth:.5g}, radius of Γ²·T {second:.3g}")
        td = jax.vmap(jg.td_learning, (0, None, None, None))(keys, cliff, policy, STEPS)[..., 2]
        q = jax.vmap(jg.q_learning, (0, None, None))(keys, cliff, STEPS)[..., 2, 0]
        growth = discount ** np.random.default_rng(0).geometric(0.5, (SEEDS, STEPS[-1]))
        returns = 25 * (growth - 1) / (discount - 1) + 80 * growth
        means = np.stack([returns[:, :n].mean(1) for n in STEPS], 1)
        for method, estimates in ("TD(0)", td), ("Q-learning", q), ("mean of returns", means):
            show(f"  {method}", np.abs(estimates / truth - 1))


if __name__ == "__main__":
    start()
    print(f"{'relative error: median (99th percentile)':44}", *(f"{n:>14,} steps" for n in STEPS))
    random_models()
    slippery_cliff()
