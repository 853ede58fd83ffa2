"""The benchmark suite runs, and keeps to its time limit. No speed is tested."""

import json
import subprocess
import sys
from pathlib import Path

import pytest


def run_suite(folder, *arguments):
    line = [sys.executable, "-m", "benchmarks", "--task", "evaluate", "--states", "4", *arguments]
    subprocess.run([*line, "--out", folder], cwd=Path(__file__).parents[1], check=True)
    return json.loads((folder / "results.json").read_text())


@pytest.mark.slow
def test_a_row_is_checked_timed_and_written(tmp_path):
    content = run_suite(tmp_path, "--dtype", "float64")
    assert [row["dtype"] for row in content["results"]] == ["float64"]
    assert "| evaluate | 4 | 4 | float64 | dense | jaxgamma |" in (
        tmp_path / "results.md"
    ).read_text("utf-8")
    assert (tmp_path / "results.png").exists()


@pytest.mark.exhaustive
def test_both_precisions_are_timed_by_default(tmp_path):
    assert [row["dtype"] for row in run_suite(tmp_path)["results"]] == ["float64", "float32"]


@pytest.mark.exhaustive
def test_rows_beyond_the_time_limit_are_listed(tmp_path):
    content = run_suite(tmp_path, "--minutes", "0.1")
    assert (content["results"], len(content["unfinished"])) == ([], 2)


@pytest.mark.exhaustive
def test_a_row_that_fails_is_recorded_and_the_run_goes_on(tmp_path):
    with pytest.raises(subprocess.CalledProcessError):
        run_suite(tmp_path, "--states", "-1", "-2", "--dtype", "float64")
    failed = json.loads((tmp_path / "results.json").read_text())["failed"]
    assert [row["states"] for row in failed] == [-1, -2]
