"""Real processes on loopback, and real signals."""

import json
import signal
import socket
import time

import pandas as pd
import pytest

pytestmark = pytest.mark.slow

INSTANCES = 140_000  # Few enough to be compiled in haste, and so to run for seconds.
SIZE = "--instances", INSTANCES, "--states", 3, "--actions", 2
RUN = "verify", "--claim", "theorem-6", *SIZE, "--json", "-"
ONE_DEVICE = {"JAX_NUM_CPU_DEVICES": "1"}
KEPT = *RUN, "--checkpoint", "kept.json"
_reference = {}


def findings(output):
    report = json.loads(output)
    return {name: report[name] for name in ("claims", "coverage", "wrong_variants", "instances")}


@pytest.fixture
def uninterrupted(command):
    if not _reference:
        _reference.update(findings(command(*RUN).stdout))
    return _reference


@pytest.fixture
def processes(launch):
    def start(*lines):
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
        shared = "--coordinator", address, "--processes", len(lines)
        return [launch(*x, *shared, "--rank", i, **ONE_DEVICE) for i, x in enumerate(lines)]

    return start


def wait_for_progress(path, process, beyond=0):
    while process.poll() is None:
        if path.exists() and (done := json.loads(path.read_text())["counts"]["examined"]) > beyond:
            return done
        time.sleep(0.02)
    pytest.fail(f"The run ended first: {process.communicate()}")


def assert_one_row_each(path, output):
    rows, claim = pd.read_csv(path), json.loads(output)["claims"]["theorem-6"]
    assert rows["instance"].tolist() == list(range(INSTANCES))
    assert all(claim[verdict] == n for verdict, n in rows["verdict"].value_counts().items())


def test_a_run_resumes_after_ctrl_c_and_after_kill(launch, command, tmp_path, uninterrupted):
    # A shell's background job ignores Ctrl-C, and its children would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    line, done = (*KEPT, "--records", "rows.csv"), 0
    for sent, status in (signal.SIGINT, 130), (signal.SIGKILL, -9):
        process = launch(*line, **ONE_DEVICE)
        wait_for_progress(tmp_path / "kept.json", process, done)
        process.send_signal(sent)
        assert "Traceback" not in process.communicate()[1]
        assert process.returncode == status
        done = json.loads((tmp_path / "kept.json").read_text())["counts"]["examined"]
    assert done < INSTANCES
    with (tmp_path / "rows.csv").open("a") as file:
        file.write("17,theorem-6,he")  # A row that the kill cut short.

    before = (tmp_path / "kept.json").read_bytes()
    refused = command(*line, "--seed", 1)
    assert (refused.returncode, (tmp_path / "kept.json").read_bytes()) == (2, before)
    assert "was made with --seed 0, not 1" in refused.stderr

    resumed = command(*line)
    assert f"Resuming after {done:,} instances" in resumed.stderr
    assert findings(resumed.stdout) == uninterrupted
    assert_one_row_each(tmp_path / "rows.csv", resumed.stdout)


def test_two_processes_count_as_one_does(processes, uninterrupted):
    first, second = processes(KEPT, KEPT)
    output, _ = first.communicate(timeout=150)
    assert findings(output) == uninterrupted
    assert json.loads(output)["device"] == "2 x cpu in 2 processes"
    assert (second.communicate()[0], first.returncode, second.returncode) == ("", 0, 0)


@pytest.mark.exhaustive
def test_two_processes_lose_one_and_resume_to_the_counts_of_one(processes, tmp_path, uninterrupted):
    first, second = processes(KEPT, KEPT)
    wait_for_progress(tmp_path / "kept.json", first)
    second.kill()
    first.communicate(timeout=90)
    assert first.returncode != 0

    first, second = processes(KEPT, KEPT)
    output, errors = first.communicate(timeout=150)
    assert "Resuming" in errors
    assert findings(output) == uninterrupted
    assert json.loads(output)["device"] == "2 x cpu in 2 processes"
    assert (second.communicate()[0], first.returncode, second.returncode) == ("", 0, 0)


def test_processes_with_different_arguments_all_refuse(processes):
    for process in processes(RUN, (*RUN, "--seed", 3)):
        assert "given --seed 0, not 3" in process.communicate(timeout=60)[1]
        assert process.returncode == 2


@pytest.mark.exhaustive
def test_records_are_made_again_if_their_file_was_replaced(command_apart, tmp_path):
    line = *KEPT, "--records", "rows.csv"
    command_apart(*line)
    (tmp_path / "rows.csv").write_text("another file")
    resumed = command_apart(*line)
    assert "Resuming" in resumed.stderr
    assert_one_row_each(tmp_path / "rows.csv", resumed.stdout)
