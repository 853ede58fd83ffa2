import math

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgamma as jg
from jaxgamma.verification.run.processes import ProcessGroup, Refusal, claim_a_gpu

SIZE = {"n_states": 3, "n_actions": 2}


def small(model, key):
    return jg.Check(model.reward, 2.0, applies=model.discount[0, 0] < 1)


def test_a_record_has_a_row_for_each_instance_and_claim():
    def columns(model, key):
        return {"largest": model.reward.max(), "mild": model.discount.max() < 1}

    claims = {"small": small, "true": lambda *_: jg.Check(0.5, 1)}
    report = jg.verify(claims, instances=700, record=columns, **SIZE)
    frame = jg.to_frame(report)
    assert list(frame) == [
        "instance",
        "claim",
        "verdict",
        "error",
        "tolerance",
        "family",
        "largest",
        "mild",
    ]
    assert_array_equal(frame["instance"], np.repeat(np.arange(700), 2))
    assert_array_equal(frame["tolerance"], np.tile([2, 1], 700))
    rows = frame[frame["claim"] == "small"]
    models, _ = report.instance(rows["instance"])
    largest, applies = np.max(models.reward, (1, 2)), np.asarray(models.discount[:, 0, 0] < 1)
    assert_allclose(rows[["error", "largest"]].T, [largest] * 2, rtol=1e-6)
    expected = np.where(applies, np.where(largest > 2, "violated", "held"), "skipped")
    assert_array_equal(rows["verdict"], expected)
    assert (rows["verdict"] == "violated").sum() == report["small"].violated > 0
    assert list(rows["family"][:3]) == ["dense", "sparse", "deterministic"]
    assert_array_equal(report.instance([5, 3])[0].reward[1], report.instance(3)[0].reward)
    assert report["small"].rate_bound is None
    assert math.isclose((1 - report["true"].rate_bound) ** 700, 0.05)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"record": True, "instances": 10**11}, "GiB"),
        ({"record": lambda model, _: {"error": 1.0}}, "cannot have a column 'error'"),
        ({"record": lambda model, _: {"r": model.reward}}, r"record\['r'\] must be one number"),
        ({"record": lambda model, _: 1.0}, "must return a dict"),
        ({"record": "rows.csv"}, "True, False or a function"),
    ],
)
def test_a_bad_record_is_refused_before_any_work(arguments, message):
    with pytest.raises(ValueError, match=message):
        jg.verify(small, **{"instances": 10} | SIZE | arguments)


@pytest.mark.exhaustive
def test_linear_td_is_stable_only_with_the_right_weights():
    report = jg.verify("section-5.1", instances=5000, **SIZE)
    assert report.ok
    assert report["section-5.1"].held > 2000
    assert list(report.wrong_variants.values()) == [True, True]


def test_processes_on_one_machine_take_a_gpu_each(monkeypatch):
    class Third(ProcessGroup):
        rank = 2

        def __init__(self, *others):
            self.others = others

        def gather(self, value):
            return [*self.others, value]

    settings = {}
    monkeypatch.setattr(jax.config, "update", settings.__setitem__)
    claim_a_gpu(Third(["a", True], ["b", True]), "c", 2)
    claim_a_gpu(Third(["a", True], ["a", True]), "a", 1)  # Each sees only its own.
    assert settings == {}
    claim_a_gpu(Third(["a", True], ["b", True]), "a", 2)
    assert settings == {"jax_cuda_visible_devices": "1"}
    with pytest.raises(Refusal, match="process 1 has none"):
        claim_a_gpu(Third(["a", True], ["b", False]), "c", 2)
