"""`verify` fails if a function that its claims use is wrong in a plain call."""

import jax
import pytest

import jaxgamma as jg
from jaxgamma.linalg import followed, sweeps
from jaxgamma.verification.claims.public_calls import check_public_calls


def failures():
    return [name for name, passed in check_public_calls(0).items() if not passed]


@pytest.mark.slow
@pytest.mark.parametrize("way", ["one model", "a batch"])
@pytest.mark.parametrize(
    "name", ["evaluate", "successor", "certify", "solve", "optimizing_mdp", "value_gap"]
)
def test_an_error_of_1e_9_in_a_public_function_is_caught(monkeypatch, name, way):
    right = getattr(jg, name)

    def wrong(mdp, *args):
        factor = 1 + 1e-9 * (bool(mdp.batch_shape) == (way == "a batch"))
        found = jax.device_get(right(mdp, *args))
        return jax.tree.map(lambda x: x * factor if x.dtype == float else x, found)

    monkeypatch.setitem(vars(jg), name, wrong)
    assert failures() == [f"{name} on {way}"]


@pytest.mark.slow
def test_an_error_in_the_sweeps_is_caught(monkeypatch):
    right = sweeps.by_sweeps

    def wrong(matrix, b, *rest):
        return right(matrix, b * (1 + 1e-9), *rest)

    for module in sweeps, followed:
        monkeypatch.setattr(module, "by_sweeps", wrong)
    jax.clear_caches()
    found = failures()
    jax.clear_caches()
    assert found == ["evaluate on a batch", "solve on a batch"]
