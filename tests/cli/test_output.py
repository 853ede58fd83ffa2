"""What the commands write, and where."""

import json
from pathlib import Path
from unittest import mock

import jax
import pytest
from rich.console import Console

import jaxgamma as jg
from jaxgamma.cli import report, runtime
from jaxgamma.verification.run.plan import Job, by_name, plan
from jaxgamma.verification.run.processes import claim_a_gpu

VERIFY = "verify", "--claim", "theorem-3", "--states", 2, "--actions", 2, "--instances", 300


@pytest.mark.parametrize(
    "line",
    [("solve", "cliff"), pytest.param((*VERIFY, "--table", "t.md"), marks=pytest.mark.slow)],
)
def test_a_closed_pipe_loses_no_file_and_leaves_the_exit_status_alone(launch, tmp_path, line):
    process = launch(*line, "--json", "r.json")
    process.stdout.close()
    assert (process.wait(200), process.stderr.read()) == (0, "")
    process.stdout = None  # The fixture would read it.
    assert json.loads((tmp_path / "r.json").read_text())["format_version"] == 1
    assert (tmp_path / "t.md").exists() == ("--table" in line)


@pytest.mark.exhaustive
def test_the_report_on_larger_models_fits_100_columns(command):
    done = command("verify", "--states", 8, "--actions", 4, "--instances", 500, "--details")
    assert max(map(len, done.stdout.splitlines())) <= 100
    assert ".instance(" in done.stdout


def test_a_large_counterexample_is_cut_to_the_states_without_a_choice():
    model = jg.random_mdp(jax.random.key(0), 8, 4, family="absorbing")
    found = mock.Mock(seed=3, **{"instance.return_value": (model, None)})
    found._refutations.return_value = [("a claim", 12, "Why.")]
    found._parts = plan(by_name(None), [Job(100, 8, 4)])
    console = Console(width=10_000)
    with console.capture() as printed:
        report.print_refutations(console, found)
    lines = printed.get().splitlines()
    assert max(map(len, lines)) <= 100
    assert [line.split()[0] for line in lines if line[:1].isdigit()] == ["0"] * 4
    assert lines[-1] == "jg.verify(instances=13, n_states=8, n_actions=4, seed=3).instance(12)[0]"


def test_a_run_takes_the_devices_of_the_default_platform():
    """As on a machine with one GPU, whose CPU has several devices."""
    with mock.patch.object(jax, "local_device_count", return_value=7), jax.default_device("cpu"):
        found = jg.verify(
            lambda m, _: jg.Check(-m.discount, 0), instances=99, n_states=2, n_actions=2
        )
    assert found.ok


def test_a_process_keeps_the_gpu_that_it_was_given():
    group = mock.Mock(rank=1, **{"gather.return_value": [["a", True], ["a", True]]})
    jax.config.update("jax_cuda_visible_devices", "6")  # As JAX_LOCAL_DEVICE_IDS does.
    try:
        claim_a_gpu(group, "a", 8)
        assert jax.config.values["jax_cuda_visible_devices"] == "6"
    finally:
        jax.config.update("jax_cuda_visible_devices", "all")


def test_the_gpu_of_wsl2_is_seen():
    with (
        mock.patch.object(Path, "exists", lambda path: str(path) == "/dev/dxg"),
        mock.patch.object(Path, "glob", return_value=[]),
        mock.patch("importlib.metadata.entry_points", return_value=mock.Mock(names={"cuda13"})),
        mock.patch.object(runtime, "jax", mock.Mock(**{"config.values": {"jax_platforms": None}})),
    ):
        assert runtime._has_gpus()
        assert runtime._count_gpus(None) == 1


def test_solve_takes_a_log(command, tmp_path):
    rows = "time,state,action,reward,done", "01/02/24,a,go,0,0", "02/02/24,b,go,1,1"
    (tmp_path / "log.csv").write_text("\n".join(rows))
    line = "solve", "log.csv", "--discount", 0.9, "--time-format", "%d/%m/%y", "--json", "-"
    refused = command(*line)
    assert (refused.returncode, "--columns terminated=done" in refused.stderr) == (2, True)
    found = json.loads(command(*line, "--columns", "terminated=done").stdout)
    assert [x["utility"] for x in found["states"].values()] == pytest.approx([0.9, 1])
