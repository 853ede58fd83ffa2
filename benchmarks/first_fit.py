"""The first fit in a new process, beside SciPy's L-BFGS-B on the same loss in plain JAX.

python -m benchmarks.first_fit
"""

from benchmarks.fresh import figures

DATA = """
import jax.numpy as jnp, scipy.optimize
from benchmarks.suite import textbook
fit, tabular = jg.fit, jg.tabular
rng = np.random.default_rng(0)
world = jg.examples.gridworld(["....G", ".~~..", ".....", "$.~.."], slip=0.1, goals="", reward=0)
moves, steps = np.asarray(world.transition), rng.integers([20, 4], size=(2, 4000, 8, 2))
states, actions = steps[0].reshape(-1, 2).T

def ridge(params):
    return sum((x**2).sum() for x in jax.tree.leaves(params)) / 2

def segments(x):
    reward, discount = x[:80].reshape(20, 4), jax.nn.sigmoid(x[80:])
    so_far = jnp.cumprod(discount[steps[:, :, :-1, 0]], 2)
    paid = reward[steps[..., 0], steps[..., 1]]
    better, worse = paid[..., 0] + (so_far * paid[..., 1:]).sum(2)
    return ridge(x) - jax.nn.log_sigmoid(better - worse).sum()

def choices(x):
    reward, discount = x.reshape(20, 4), jnp.full((20, 4), 0.9)
    q = reward + 0.9 * moves @ textbook.implicit_soft(moves, reward, discount, None)
    return ridge(x) - jax.nn.log_softmax(q)[states, actions].sum()

def by_scipy(loss, size):
    f = jax.jit(jax.value_and_grad(loss))
    options = {"jac": True, "method": "L-BFGS-B"}
    return scipy.optimize.minimize(lambda x: jax.device_get(f(x)), np.zeros(size), **options).x
"""
CALLS = {
    "Segments": (
        "fit(tabular(world, discount='state'), jg.Segments(*steps), penalty=ridge)",
        "by_scipy(segments, 100)",
    ),
    "Choices": (
        "fit(tabular(world, discount=0.9), jg.Choices(states, actions), penalty=ridge)",
        "by_scipy(choices, 80)",
    ),
}

if __name__ == "__main__":
    for name, calls in CALLS.items():
        programs = (f"{DATA}report(t=timed(lambda: {call})[0])" for call in calls)
        ours, theirs = (min(figures(code)["t"] for _ in range(2)) for code in programs)
        print(f"{name:9} {ours:.2f} s, against {theirs:.2f} s: {ours / theirs:.1f} times")
