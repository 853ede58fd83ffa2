"""Files that earlier releases wrote still open, whole."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgamma as jg

STORED = Path(__file__).parents[1] / "stored"


@pytest.mark.parametrize("name", ["cliff-0.1.0.npz", "cliff-0.1.0.csv", "cliff-0.2.0.xlsx"])
def test_a_dense_model_keeps_its_names_and_numbers(name):
    mdp, cliff = jg.load(STORED / name), jg.examples.slippery_cliff()
    assert (mdp.states, mdp.actions) == (cliff.states, cliff.actions)
    assert_array_equal(mdp.transition, cliff.transition)
    assert_array_equal(mdp.available, cliff.available)
    assert_array_equal(mdp.reward, cliff.reward)
    assert_array_equal(mdp.discount * mdp.available, cliff.discount * cliff.available)


@pytest.mark.parametrize(
    ("name", "utility"),
    [
        ("successors-0.1.0.npz", [3.4, 5, 6.6]),
        ("successors-0.2.0.npz", [3.4, 5, 6.6]),
        ("ragged-0.2.0.npz", [42 / 13, 58 / 13, 6]),
        ("rates-0.2.0.npz", [0.8, 0.6]),
    ],
)
def test_a_sparse_or_continuous_model_keeps_its_utility(name, utility):
    assert_allclose(jg.evaluate(jg.load(STORED / name)), utility, rtol=1e-14)


def test_a_reward_by_next_state_is_kept():
    mdp = jg.load(STORED / "successors-0.2.0.npz")
    first_only = jg.Successors(mdp.transition.index, np.broadcast_to([1.0, 0], (3, 1, 2)))
    assert_array_equal(mdp.replace(transition=first_only).reward[:, 0], [0, 2, 4])


@pytest.mark.parametrize("name", ["rates-0.3.0.npz", "rates-0.3.0.csv"])
def test_a_model_in_continuous_time_from_0_3_0(name):
    machine = jg.load(STORED / name)
    assert_allclose(jg.evaluate(machine), np.linalg.solve([[1.5, -1], [-3, 3.5]], [1, 0]))
    assert_allclose(jg.distribution(machine, None, "up", times=[50.0]), [[0.75, 0.25]])


def test_an_episode_from_0_3_0_has_the_numbers_that_it_had():
    mdp = jg.load(STORED / "episode-0.3.0.npz")
    assert mdp.ends is None
    assert_allclose(jg.evaluate(mdp), [5, 3.5])


@pytest.mark.parametrize("suffix", ["npz", "csv", "xlsx"])
def test_a_model_with_ends_that_0_4_0_saved(suffix):
    shuttle = jg.load(Path(__file__).parents[1] / f"stored/shuttle-0.4.0.{suffix}")
    assert shuttle.states == ("out", "back")
    assert shuttle.ends.ravel().tolist() == [1, 0]
    assert np.allclose(jg.evaluate(shuttle), [5, 3.5], rtol=1e-15, atol=0)


def test_a_stiff_table_that_0_4_0_saved():
    """Two states alternate a billion times in each unit of time, and one of them pays 1."""
    stiff = jg.load(Path(__file__).parents[1] / "stored/stiff-0.4.0.csv")
    assert np.allclose(jg.evaluate(stiff).mean(), 0.5 / 1e-3, rtol=1e-12, atol=0)
