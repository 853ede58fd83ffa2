"""The other tests turn off XLA's optimisations. This one leaves them on, and turns float64 off."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import jax, jax.numpy as jnp, numpy as np, jaxgamma as jg
from numpy.testing import assert_allclose

cliff = jg.examples.slippery_cliff()
assert cliff.reward.dtype == np.float32
assert_allclose(jg.solve(cliff).utility, [100, 80, 182.5], rtol=1e-5)

ring = jg.Operator(lambda u: jnp.roll(u, -1)[:, None], 5000, 1)
found = jg.solve(jg.MDP(ring, np.eye(1, 5000)[0], 0.95))
assert found.status == jg.Status.OK
assert abs(found.utility[-3] - 0.95**3) <= found.error_bound < 0.1

radius = np.resize([0.9, 0.9, 1.1], 4500)
models = jg.random_mdp(jax.random.key(0), 4, 2, batch=(4500,), radius=radius)
found = jax.device_get(jg.solve(models))
assert (found.status == np.where(radius < 1, jg.Status.OK, jg.Status.DIVERGENT)).all()
arrays = models.transition, models.reward, models.discount
t, r, g = (np.asarray(x, float)[radius < 1] for x in arrays)
exact = np.zeros(r.shape[:2])
for _ in range(400):
    exact = (r + g * np.einsum("nsat,nt->nsa", t, exact)).max(-1)
assert (abs(found.utility[radius < 1] - exact).max(1) <= found.error_bound[radius < 1]).all()
"""


@pytest.mark.exhaustive
def test_float32_at_the_default_level_of_optimisation():
    plain = {k: v for k, v in os.environ.items() if k != "XLA_FLAGS"} | {"JAX_ENABLE_X64": "0"}
    run = subprocess.run([sys.executable, "-c", PROGRAM], env=plain, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
