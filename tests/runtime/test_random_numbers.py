import jax
import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose

import jaxgamma as jg
from jaxgamma.runtime.random_numbers import normal, uniform


@pytest.mark.parametrize("partitionable", [True, False])
def test_a_key_gives_the_numbers_that_jax_gives_with_all_their_digits(partitionable):
    key, shape = jax.random.key(2**40 + 12345), (7, 3, 5)
    with jax.threefry_partitionable(partitionable):
        ours = jax.jit(lambda key: [draw(key, shape, float) for draw in (uniform, normal)])(key)
        levels = np.asarray(jax.random.uniform(key, shape, np.float32), float)
        assert_allclose(ours[0], jax.random.uniform(key, shape, np.float32, 2.0**-24), rtol=2e-7)
        assert_allclose(ours[1], jax.random.normal(key, shape, np.float32), rtol=1e-5)
    assert_allclose(ours[1], scipy.special.ndtri(levels + 2.0**-25), rtol=1e-14)


def test_one_seed_gives_one_model_on_every_route_and_as_released():
    def draw(key):
        mdp = jg.random_mdp(key, 3, 2, batch=40)
        return mdp.transition, mdp.reward, mdp.discount

    plain = draw(jax.random.key(7))
    released = (
        [0.676910287, 0.044292445, 0.278797268],
        [0.6308548, -1.2432358],
        [0.7872097, 0.2208911],
    )
    for found, expected in zip(
        (plain[0][1, 2, 1], plain[1][1, 2], plain[2][1, 2]), released, strict=True
    ):
        assert_allclose(found, expected, rtol=1e-6)
    keys = jax.random.key(7, impl="rbg"), jax.random.PRNGKey(7)
    for other in jax.jit(draw)(keys[0]), *map(draw, keys):
        for found, expected in zip(other, plain, strict=True):
            assert_allclose(found, expected, rtol=1e-13)
