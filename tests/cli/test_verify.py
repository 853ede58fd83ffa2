import json
import subprocess
import sys
from pathlib import Path

import pytest

import jaxgamma as jg
from jaxgamma.cli.options import VerifyOptions
from jaxgamma.cli.report import write_table
from jaxgamma.cli.verify import _model_job, choose_jobs, recheck, save_violations
from jaxgamma.io.archive import read_archive
from jaxgamma.verification.claims.check import Verdict
from jaxgamma.verification.run import plan


@pytest.mark.exhaustive
def test_the_report_is_the_same_on_one_device_and_on_three(command_apart, tmp_path):
    line = "verify", "--instances", 5000, "--states", 3, "--actions", 2, "--seed", 7, "--json", "-"
    line += "--exact", 3, "--plot", "errors.svg"
    one, three = (command_apart(*line, JAX_NUM_CPU_DEVICES=n) for n in "13")
    assert (one.returncode, three.returncode) == (0, 0)
    errors = one.stderr
    assert errors.startswith("Passed. Theorems 4, 6 and 7 had no violations. Theorem 4 as")
    assert errors.index("worst error/tolerance") < errors.index("The smallest model")
    assert "Run in float64" not in errors
    one, three = json.loads(one.stdout), json.loads(three.stdout)
    assert one["claims"] == three["claims"]
    assert one["exact"] == three["exact"]
    assert one["exact"]["theorem-7"]["counterexample"] == []
    assert one["claims"]["theorem-7"]["worst_index"] in one["exact"]["theorem-7"]["zero_residual"]
    assert sum(map(len, one["exact"]["theorem-4"].values())) == 9
    assert len(one["exact"]["theorem-4-as-printed"]["counterexample"]) == 3
    assert "The smallest model that refutes theorem-4-as-printed" in errors
    assert not (tmp_path / "violations").exists()
    assert "<svg" in (tmp_path / "errors.svg").read_text()
    assert (one["device"], three["device"]) == ("1 x cpu", "3 x cpu")
    assert (one["format_version"], one["seed"], one["instances"]) == (1, 7, 5000)
    assert one["instances_per_second"] > 0
    assert "jax" in one["versions"]


@pytest.mark.exhaustive
def test_named_models(command, tmp_path):
    jg.save(tmp_path / "[red]steep.npz", jg.examples.slippery_cliff(1.9))
    run = command(
        "verify",
        "cliff",
        "slippery_cliff",
        "[red]steep.npz",
        "--instances",
        3000,
        "--json",
        "r.json",
        "--table",
        "r.md",
        "--details",
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert "1,000 of [red]steep.npz" in run.stdout
    assert r"1,000 of \[red\]steep.npz" in (tmp_path / "r.md").read_text("utf-8")
    content = json.loads((tmp_path / "r.json").read_text())
    write_table(tmp_path / "r.tex", content)
    assert r"1,000 of slippery\_cliff" in (tmp_path / "r.tex").read_text("ascii")
    claims = content["claims"]
    assert claims["theorem-4"]["among_met"]["hypothetical_action"] == 3000
    assert [tally["held"] for tally in claims.values()] == [3000] * 5


@pytest.mark.exhaustive
def test_a_violation_is_saved_with_all_that_reproduces_it(tmp_path):
    report = jg.verify(
        {"theorem-7": lambda *_: jg.Check(1, 0)}, instances=9, n_states=3, n_actions=2
    )
    model, extras = read_archive(save_violations(report, tmp_path / "new")["theorem-7"])
    assert (model.transition == report.instance(0)[0].transition).all()
    assert extras["policy"].shape == (3, 2)
    assert recheck(model, extras)[:2] == ("theorem-7", Verdict.HELD)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--sates", "3"], "--sates"),
        (["--states", "1000000"], "GiB"),
        (["clif\x1b[2J"], "clif\\x1b[2J is neither a file nor an example"),
        (["--json", "nowhere/report.json"], "nowhere"),
        (["--instances", "0"], "--instances"),
        (["--instances", str(10**30)], "instances must be below"),
        (["--states", "many"], "--states"),
        (["cliff", "--states", "3"], "its own size"),
        (["--claim", "theorem-1"], "no claim theorem-1"),
        (["--claim", "theorem-2", "--exact", "1"], "none of them"),
        (["--states", "40", "--exact", "1"], "at most 32 states"),
        (["--plot", "errors.txt"], ".png"),
        (["--table", "report.txt"], ".md or .tex"),
        (["--models", "easy"], "hard"),
        (["cliff", "--models", "hard"], "cannot be used with"),
        (["--records", "rows.txt"], ".csv"),
        (["--rank", "1"], "go together"),
    ],
)
def test_bad_input_gets_one_line(command, arguments, cause):
    run = command("verify", *arguments)
    assert (run.returncode, run.stdout, run.stderr.count("\n")) == (2, "", 1)
    assert cause in run.stderr


AS_STORED = "verify", "--instances", "20000", "--states", "3", "--actions", "2", "--seed", "7"
AS_STORED += "--json", "-", "--checkpoint", "kept.json"


@pytest.mark.slow
def test_a_checkpoint_outlives_an_upgrade_and_restarts_only_what_changed(command, tmp_path):
    stored = Path(__file__).parents[1] / "stored/unfinished-0.1.0.json"
    old = json.loads(stored.read_text())
    old["counts"]["tallies"]["theorem-7"]["worst"] = 0.75  # To see that it is not counted afresh.
    (tmp_path / "kept.json").write_text(json.dumps(old))
    run = command(*AS_STORED, "--exact", 3)
    assert "start again: theorem-4, theorem-4-converse." in run.stderr
    first = json.loads(run.stdout)
    assert first["superseded"]["theorem-4"] == [old["counts"]["tallies"]["theorem-4"]]
    assert first["claims"]["theorem-7"]["worst"] == 0.75
    for claim in first["claims"].values():
        counts = {verdict: claim[verdict] for verdict in claim["populations"]["default"]}
        assert sum(counts.values()) == claim["described"] == 20_000


@pytest.mark.exhaustive
def test_a_claim_whose_tolerance_changes_starts_again(command, tmp_path):
    stored = Path(__file__).parents[1] / "stored/unfinished-0.1.0.json"
    (tmp_path / "kept.json").write_text(stored.read_text())
    first = json.loads(command(*AS_STORED, "--exact", 3).stdout)
    patch = """
import jaxgamma
from jaxgamma.verification.claims import paper
jaxgamma.__version__, right = "9.0", paper._theorems_6_and_7
def looser(*args):
    six, seven = right(*args)
    return six._replace(tolerance=1.1 * six.tolerance), seven
paper._theorems_6_and_7 = looser
"""
    run = run_with(patch, *AS_STORED, "--exact", "3")
    assert "start again: theorem-6." in run.stderr
    second = json.loads(run.stdout)
    assert second["claims"]["theorem-7"] == first["claims"]["theorem-7"]
    assert second["claims"]["theorem-6"]["held"] == first["claims"]["theorem-6"]["held"]
    assert list(second["superseded"]) == ["theorem-4", "theorem-4-converse", "theorem-6"]


@pytest.mark.slow
@pytest.mark.parametrize("release", ["0.2.0", "0.3.0", "0.4.0"])
def test_a_checkpoint_with_fingerprints_resumes_with_every_count(release, command, tmp_path):
    stored = (Path(__file__).parents[1] / f"stored/checkpoint-{release}.json").read_text()
    (tmp_path / "kept.json").write_text(stored)
    run = command(*AS_STORED)
    assert run.stderr.startswith("Resuming after 20,000 instances, from kept.json.\n")
    for name, tally in json.loads(stored)["counts"]["tallies"].items():
        assert json.loads(run.stdout)["claims"][name]["held"] == tally["held"]


def test_a_batch_that_shares_its_transitions_can_be_verified():
    job = _model_job("shared", jg.examples.cliff()[None].replace(discount=[0.5, 0.6]))
    assert job.given.transition.shape == (2, 3, 2, 3)


def test_only_the_bare_command_runs_both_populations():
    def jobs(**given):
        options = dict.fromkeys(VerifyOptions.__annotations__) | {"models": []} | given
        return [(job.models, job.instances) for job in choose_jobs(VerifyOptions(**options), {})]

    assert [name for name, _ in jobs()] == [None, "hard"]
    assert len(jobs(instances=1000)) == 3
    assert jobs(instances=10, states=3) == [(None, 10)]
    assert jobs(instances=10, states=3, population="both") == [(None, 5), ("hard", 5)]


def run_with(patch, *arguments):
    """The command, after a bug has been planted in the library."""
    code = f"{patch}\nfrom jaxgamma.cli import main\nmain()"
    return subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)


@pytest.mark.slow
def test_a_violation_exits_with_1(command, monkeypatch):
    monkeypatch.setitem(plan.BUILT_IN, "false", lambda model, _: jg.Check(model.discount.max(), 1))
    run = command("verify", "--claim", "false", "--instances", 99, "--states", 3, "--actions", 2)
    assert run.returncode == 1, run.stderr
    assert "FAILED: <lambda> is violated" in run.stdout


def test_a_bug_is_not_blamed_on_the_input():
    patch = "from jaxgamma import examples\nexamples.cliff = lambda: int('planted')"
    run = run_with(patch, "solve", "cliff")
    assert run.returncode == 70
    assert "Traceback" in run.stderr
