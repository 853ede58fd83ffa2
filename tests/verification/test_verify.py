import functools
import json
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxgamma as jg
from jaxgamma.verification.claims import paper
from jaxgamma.verification.claims.case import prospect_of, suite_claims
from jaxgamma.verification.claims.check import Findings, Suite, SuiteClaim, Verdict, judge
from jaxgamma.verification.claims.statements import PAPER
from jaxgamma.verification.claims.theorem_4 import solve_recursion
from jaxgamma.verification.run import runner
from jaxgamma.verification.run.checkpoint import AS_IN_FORMAT_1
from jaxgamma.verification.run.population import EITHER_SIDE
from jaxgamma.verification.run.stream import Stream
from tests.forms import steep_cliff

SIZE = {"n_states": 3, "n_actions": 2}
STORED = Path(__file__).parents[1] / "stored"


@functools.cache
def paper_report():
    return jg.verify(instances=10_000, **SIZE)


@pytest.mark.slow
def test_the_paper_holds_on_both_sides_of_the_boundary():
    report = paper_report()
    assert report.ok
    for tally in map(report.get, jg.paper_claims):
        assert tally.held + tally.undecided + tally.skipped == 10_000
        assert tally.held > 3000
        assert 0 < tally.undecided < 600
        assert sum(tally.histogram[:9]) >= tally.held
    assert 0.3 < report.coverage["inadmissible"] < 0.7
    assert report.coverage["discount_above_one"] > 0.5
    assert len(report.wrong_variants) == 14
    assert list(report.routes.values()) == [True] * 12
    assert report["theorem-4-as-printed"].violated > 300
    assert list(report) == [*jg.paper_claims, "theorem-4-as-printed"]


def test_a_wrong_plain_call_fails_the_run(monkeypatch):
    right = jg.successor
    monkeypatch.setitem(vars(jg), "successor", lambda *x: np.asarray(right(*x)) * (1 + 1e-7))
    report = jg.verify(instances=200, **SIZE)
    assert not report.ok
    assert report.failures[0] == "a plain call of successor on one model gave a wrong answer"


@pytest.mark.slow
def test_the_instance_shown_is_the_one_checked_whatever_the_kind_of_key():
    def numbers(model, key):
        return {"t": model.transition[1, 1, 0], "r": model.reward[1, 1], "d": model.discount.sum()}

    with jax.default_prng_impl("rbg"):
        report = jg.verify(small_reward, instances=500, record=numbers, **SIZE)
    recorded = jg.to_frame(report)
    for name, values in jax.vmap(numbers)(*report.instance(np.arange(500))).items():
        assert_allclose(recorded[name], values, rtol=1e-13)


def verdicts(report):
    stream = report._parts[0].streams[0]
    chunks = stream.chunks(report.seed, 0, report.instances)
    return np.concatenate([chunk.verdict for chunk in chunks], 1)


def test_no_episodic_model_is_undecided():
    episodic = verdicts(paper_report())[:, EITHER_SIDE.families.index("episodic") :: 9]
    assert set(np.unique(episodic)) == {Verdict.HELD, Verdict.SKIPPED}


def test_the_report_counts_what_numpy_finds_in_the_instances():
    report = jg.verify(instances=200, **SIZE)
    claim, met = report.to_dict()["claims"]["theorem-7"], verdicts(report)[3] == Verdict.HELD
    in_paper, radii, discounts, rewards = 0, [], [], []
    for index in np.flatnonzero(met):
        model, key = jax.device_get(report.instance(index))
        policy, used = np.asarray(prospect_of(model, key).policy), model.transition > 0
        steps = model.discount * model.transition * ~model.terminal[:, None, None]
        radii.append(abs(np.linalg.eigvals(np.einsum("sa,sat->st", policy, steps))).max())
        discounts += list(model.discount[used])
        rewards += list(model.reward[model.available])
        by_pair = (model.discount == model.discount[..., :1]).all()
        in_paper += by_pair and not model.terminal.any() and (policy.max(1) == 1).all()
    assert (claim["met"], claim["among_met"]["paper_setting"]) == (met.sum(), in_paper)
    assert claim["among_met"]["extensions"] == met.sum() - in_paper > 0
    assert_allclose(claim["ranges_met"]["discount"], [min(discounts), max(discounts)])
    assert_allclose(claim["ranges_met"]["reward"], [min(rewards), max(rewards)])
    assert_allclose(claim["ranges_met"]["radius"], [min(radii), max(radii)], rtol=1e-3)


@pytest.mark.exhaustive
def test_hard_models_raise_no_false_alarm_and_are_mostly_decided():
    report = jg.verify(instances=100_000, models="hard", **SIZE)
    assert report.ok
    assert report.coverage["inadmissible"] == 0
    assert max(tally.undecided for tally in report.values()) < 2000
    for index in range(9):
        model, _ = report.instance(index)
        jax.tree.map(functools.partial(assert_allclose, rtol=1e-15), model.replace(), model)


MILD = {
    "radius": lambda m, _: jg.Check(jg.spectral_radius(m), 0.99),
    "positive": lambda m, _: jg.Check((m.discount <= 0).any(), 0),
    "discount": lambda m, _: jg.Check(m.discount.max(), 100),
    "utility": lambda m, _: jg.Check(abs(jg.solve(m).utility), 1000 * abs(m.reward).max()),
}


@pytest.mark.exhaustive
def test_claims_that_mild_models_cannot_refute_fail_on_hard_ones():
    report = jg.verify(MILD, instances=1000, models="hard", **SIZE)
    assert all(tally.violated > 20 for tally in report.values())
    assert all(tally.worst < np.inf for name, tally in report.items() if name != "positive")
    summary = str(jg.verify({"positive": MILD["positive"]}, instances=1000, **SIZE))
    assert re.search(
        r"positive held on models with radius 0\.\d+ to 0\.9\d+, discount .+, reward ", summary
    )
    assert 'models="hard"' in summary


def test_inputs_are_drawn_and_can_be_had_again():
    def inputs(key, model):
        return {"x": jax.random.normal(key, (model.n_states,))}

    def small(model, inputs):
        return jg.Check(inputs["x"].max(), 2)

    report = jg.verify(small, inputs=inputs, instances=500, **SIZE)
    worst = small(*report.instance(report["small"].worst_index))
    assert_allclose(worst.error / 2, report["small"].worst)
    assert 15 < report["small"].violated < 55  # 500·(1 − Φ(2)³) is 33.


@pytest.mark.slow
def test_built_in_models_are_what_the_constructor_would_make():
    for index in range(18):
        model, _ = paper_report().instance(index)
        jax.tree.map(functools.partial(assert_allclose, rtol=1e-15), model.replace(), model)


@pytest.mark.slow
def test_an_uncaught_wrong_variant_fails_the_run():
    def examine(model, key, variant):
        return Findings({"blind": jg.Check(0.0, 1.0)}, {})

    report = jg.verify(
        SuiteClaim(Suite(examine, (("blind", "spoiled"),)), "blind"), instances=10, **SIZE
    )
    assert report["blind"].held == 10
    assert report.failures == ["a wrong variant was not caught (blind: spoiled)"]


@pytest.mark.exhaustive
def test_solvers_that_are_off_by_1e_10_are_caught(monkeypatch):
    for name in ("solve", "successor"):
        solver = getattr(paper, name)
        monkeypatch.setattr(
            paper, name, lambda m, *a, f=solver: f(m.replace(discount=m.discount * (1 + 1e-10)), *a)
        )
    claims = suite_claims(paper._examine, PAPER)
    monkeypatch.setattr(runner, "try_wrong_variants", lambda *_: {})
    report = jg.verify(claims, instances=500, models=jg.random_mdp, **SIZE)
    assert report["theorem-4"].violated == 500
    assert report["theorem-6"].violated > 375  # At γ = 0.99, rounding is as large as this.
    assert report["theorem-7"].violated > 250


def test_theorem_4_as_printed_has_a_counterexample():
    cliff, other = jg.examples.cliff(), steep_cliff()
    policies = [[0, middle, high] for middle in (0, 1) for high in (0, 1)]
    utilities = np.array([jg.evaluate(cliff, p) for p in policies])
    assert np.linalg.matrix_rank(utilities) == 3
    assert np.linalg.matrix_rank(utilities - utilities[0]) == 2
    for policy, utility in zip(policies, utilities, strict=True):
        assert_allclose(
            jg.q_values(other, utility)[np.arange(3), np.array(policy)], utility, atol=1e-12
        )
        matrix = np.array(other.discount[..., None] * other.transition)[np.arange(3), policy]
        differences = (utilities - utility).round(9).T
        assert abs(np.linalg.matrix_power(matrix, 300) @ differences).max() < 1e-12
        assert abs(np.linalg.eigvals(matrix)).max() == 2
    assert paper_report().wrong_variants["theorem-4: span as printed"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("low_path", "printed", "amended"),
    [
        ((2, -100), Verdict.VIOLATED, Verdict.SKIPPED),
        ((2, 0), Verdict.SKIPPED, Verdict.SKIPPED),  # The utilities lie in a plane.
        ((1, 5), Verdict.SKIPPED, Verdict.SKIPPED),  # There are none.
        ((0.9, 0), Verdict.SKIPPED, Verdict.HELD),
        ((0.9, 10), Verdict.HELD, Verdict.HELD),
    ],
)
def test_the_hypotheses_of_theorem_4_depend_on_the_utilities(low_path, printed, amended):
    for seed in range(8):
        for name, verdict in ("theorem-4-as-printed", printed), ("theorem-4", amended):
            check = paper.default_claims[name](steep_cliff(*low_path), jax.random.key(seed))
            assert judge(name, check)[0] == verdict


@pytest.mark.slow
def test_a_number_for_an_undiscounted_closed_class_is_caught(monkeypatch):
    monkeypatch.setattr(paper, "successor", lambda *x: jnp.nan_to_num(jg.successor(*x), nan=42))
    converse = suite_claims(paper._examine, PAPER)["theorem-4-converse"]
    assert judge("", converse(steep_cliff(1, 5), jax.random.key(0)))[0] == Verdict.VIOLATED


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 5, 30])
def test_the_recursion_is_solved_where_rows_must_be_exchanged(size):
    rng = np.random.default_rng(size)
    matrix, reward = rng.uniform(0, 2, (3, size, size)), rng.normal(size=(3, size))
    matrix[:, 0, 0] = 1 if size > 1 else 2
    expected = np.linalg.solve(np.eye(size) - matrix, reward[..., None])[..., 0]
    assert_allclose(jax.vmap(solve_recursion)(matrix, reward), expected, rtol=1e-9)


@pytest.mark.parametrize(
    ("check", "verdict"),
    [
        ((1, 1), Verdict.HELD),
        ((-5, 0), Verdict.HELD),
        ((1 + 1e-15, 1), Verdict.VIOLATED),
        ((np.nan, 1), Verdict.VIOLATED),
        ((0, np.nan), Verdict.VIOLATED),
        ((np.nan, np.inf), Verdict.UNDECIDED),
        ((9, 1, False), Verdict.SKIPPED),
        ((np.array([0, 9]), 1), Verdict.VIOLATED),
        ((np.array([0, 9]), 1, np.array([True, False])), Verdict.HELD),
    ],
)
def test_verdicts(check, verdict):
    assert judge("claim", jg.Check(*check))[0] == verdict


def small_reward(model, key):
    return jg.Check(
        model.reward.max() + jax.random.uniform(key), 3.0, applies=model.reward[0, 0] > 0
    )


def test_instances_can_be_rebuilt_whatever_the_length_of_the_run():
    short, long = (jg.verify(small_reward, instances=n, seed=5, **SIZE) for n in (300, 7000))
    checks = [small_reward(*long.instance(i)) for i in range(300)]
    errors = np.array([c.error if c.applies else np.nan for c in checks])
    tally = short["small_reward"]
    assert (tally.violated, tally.skipped) == ((errors > 3).sum(), np.isnan(errors).sum())
    assert tally.worst_index == np.nanargmax(errors)
    worst = long["small_reward"]
    assert_allclose(small_reward(*long.instance(worst.worst_index)).error / 3, worst.worst)
    assert not short.ok
    with pytest.raises(IndexError):
        short.instance(300)


def test_instances_do_not_repeat_after_four_billion():
    stream = Stream((), EITHER_SIDE, **SIZE)
    early, late = (stream.instance(0, index)[1] for index in (0, 2**32))
    assert early != late


def test_own_sampler_and_a_claim_that_never_applies():
    def pairs(key, n_states, n_actions):
        return {"low": jax.random.uniform(key, (n_states,)), "high": jnp.ones(n_states)}

    claims = {
        "ordered": lambda p, _: jg.Check(p["low"], p["high"]),
        "vacuous": lambda *_: jg.Check(0, 1, False),
    }
    report = jg.verify(claims, instances=50, models=pairs, **SIZE)
    assert report["ordered"].held == 50
    assert report.failures == ["vacuous held on no instance"]


def test_other_claims_see_admissible_models():
    report = jg.verify(lambda m, _: jg.Check(~jg.certify(m).admissible, 0), instances=2000, **SIZE)
    assert report["<lambda>"].held == 2000


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"instances": 0}, "instances"),
        ({"seed": -1}, "seed"),
        ({"n_states": 10**6}, "GiB"),
        ({"models": "Hard"}, "'default' or 'hard'"),
        ({"inputs": lambda key, model: 0}, "claims of your own"),
        ({"claims": {}}, "claims"),
        ({"claims": "theorem-9"}, "no claim theorem-9"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        jg.verify(**{"instances": 1} | SIZE | arguments)


def test_a_claim_may_call_lapack_twice():
    def two_systems(model, key):
        matrices = jnp.eye(20) - 0.5 * model.transition.swapaxes(0, 1)
        ones = [jnp.linalg.solve(matrix, jnp.full(20, 0.5)) for matrix in matrices]
        return jg.Check(jnp.abs(ones[0] - ones[1]), 1e-12)

    assert jg.verify(two_systems, instances=3000, n_states=20, n_actions=2).ok


@pytest.mark.slow
def test_the_further_claims_hold_and_their_wrong_variants_do_not():
    report = jg.verify(
        ["theorem-2", "theorem-3", "theorem-5", "section-4.9"], instances=5000, **SIZE
    )
    assert report.ok
    assert min(tally.held for tally in report.values()) > 1500
    assert {name.split(":")[0] for name in report.wrong_variants} == set(report)
    released = json.loads((STORED / "further-0.1.0.json").read_text())["counts"]["tallies"]
    for name, tally in report.items():
        assert name in AS_IN_FORMAT_1
        assert_as_released(tally, released[name]["held"], released[name]["skipped"])


def assert_as_released(tally, held, skipped):
    """On another processor, a few radii within rounding of 1 fall on the other side."""
    assert abs(tally.held - held) <= 1
    assert abs(tally.skipped - skipped) <= 10


@pytest.mark.slow
def test_claims_that_format_1_checkpoints_resume_count_as_their_release_did():
    """Within 1e-10 of a radius of 1, rounding says whether an instance can be decided."""
    report = paper_report()
    assert AS_IN_FORMAT_1 & set(report) == {"theorem-6", "theorem-7"}
    radius = jg.spectral_radius(report.instance(np.arange(report.instances))[0])
    steady = dict(zip(report, verdicts(report)[:, abs(radius - 1) >= 1e-10], strict=True))
    for name, released in ("theorem-6", [5503, 0, 55, 3828]), ("theorem-7", [5502, 0, 56, 3828]):
        assert np.bincount(steady[name]).tolist() == released
        assert abs(report[name].skipped - 4254) <= 10


def test_a_report_is_an_ordinary_mapping_that_any_stream_can_print():
    def nonnegative(model, key):
        return jg.Check(-model.discount, 0)

    report = jg.verify(nonnegative, instances=100, n_states=3, n_actions=2)
    assert "held on models with radius" in str(report).encode("cp1252").decode("cp1252")
    assert "theorem-4-as-printed" not in jg.paper_claims
    assert jg.paper_claims.get("theorem-4-as-printed") is None
