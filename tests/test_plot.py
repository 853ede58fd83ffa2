import io

import jax
import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import jaxgamma as jg

CLIFF = jg.examples.cliff()


@pytest.fixture
def ax():
    return Figure().add_subplot()


def line(ax, label):
    return next(x for x in ax.lines if x.get_label() == label).get_xydata()


def test_the_discount_is_centred_on_1(ax):
    assert jg.plot.discount(jg.examples.slippery_cliff(), ax) is ax
    assert_allclose(ax.images[0].get_clim(), [0.8, 1.2])
    assert_allclose(ax.images[0].get_array().filled(-1), [[0.9, -1], [0.875, 0.9], [1.2, 0.9]])


@pytest.mark.exhaustive
def test_the_cliffs_reversal_is_marked_and_an_ordinary_mdp_has_none(ax):
    jg.plot.value_against_utility(CLIFF, 0.9, ax)
    assert line(ax, "reversal")[0].round(6).tolist() == [50, -30]
    ax.clear()
    jg.plot.value_against_utility(CLIFF.replace(discount=0.9), 0.9, ax)
    assert "reversal" not in [x.get_label() for x in ax.lines]


@pytest.mark.exhaustive
def test_the_worst_instance_is_shown_however_late_it_came(ax):
    def small(model, key):
        return jg.Check(model.discount.max(), 3)

    report = jg.verify(small, instances=50_000, n_states=3, n_actions=2)
    assert report["small"].worst_index > 3000
    jg.plot.verification_error(report, ax)
    radius = jg.spectral_radius(report.instance(report["small"].worst_index)[0])
    assert_allclose(ax.lines[1].get_xydata(), [[1 / (1 - radius), report["small"].worst]])


def test_names_stay_text():
    named = CLIFF.replace(states=("$\\bad{$", "<b>", "a\x1b"), actions=("_x", "$\\worse$"))
    axes = Figure().subplots(2, 2).ravel()
    jg.plot.graph(named, [0, 1, 1], axes[0])
    jg.plot.successor(named, [0, 1, 1], axes[1])
    jg.plot.discount(named, axes[2])
    jg.plot.value_against_utility(named, 0.9, axes[3])
    axes[0].figure.savefig(io.BytesIO())
    assert len(axes[0].get_legend().get_texts()) == 2
    assert "<td>&lt;b&gt;</td>" in named._repr_html_()


def test_what_cannot_be_drawn_is_refused(ax):
    with pytest.raises(ValueError, match="not a batch"):
        jg.plot.discount(jax.tree.map(lambda x: x[None], CLIFF), ax)
    with pytest.raises(ValueError, match="at most 12 states"):
        jg.plot.graph(jg.markov_chain(np.eye(13)), ax=ax)


def test_a_trace_and_a_grid_show_the_numbers():
    cliff = jg.examples.slippery_cliff().replace(states=["_low", "$m$", "high"])
    ax = jg.plot.trace(cliff, jg.distribution(cliff, "stay", "high", 2))
    assert ax.lines[2].get_ydata().tolist() == [1, 0.5, 0.25]
    assert [x.get_text() for x in ax.get_legend().get_texts()] == ["_low", r"\$m\$", "high"]
    assert jg.plot.grid(cliff, [0, 1, -1], (1, 3)).images[0].get_array().tolist() == [[0, 1, None]]


def test_a_gridworld_is_drawn_with_its_walls_and_its_policy():
    ax = jg.plot.grid(jg.examples.gridworld([".G", ".#"]))
    assert ax.images[0].get_array().tolist() == [[1, 0], [0.9, None]]
    (arrows,) = ax.collections
    assert (arrows.U.tolist(), arrows.V.tolist()) == ([0.6, 0], [0, -0.6])  # Right, and up.
