import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxgamma.runtime.random_numbers import normal, uniform


@pytest.mark.parametrize(
    ("make_key", "partitionable"),
    [
        (jax.random.key, True),
        (jax.random.key, False),
        (jax.random.PRNGKey, True),
        (lambda seed: jax.random.key(seed, impl="rbg"), True),
    ],
)
def test_a_key_gives_the_numbers_that_jax_gives(make_key, partitionable):
    key, shape = make_key(2**40 + 12345), (7, 3, 5)
    with jax.threefry_partitionable(partitionable):
        ours = jax.jit(lambda key: [draw(key, shape, np.float32) for draw in (uniform, normal)])(
            key
        )
        assert_array_equal(ours[0], jax.random.uniform(key, shape, np.float32, 2.0**-24))
        assert_array_equal(ours[1], jax.random.normal(key, shape, np.float32))
