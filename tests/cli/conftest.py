import os
import subprocess
import sys

import pytest

from jaxgamma.cli import main


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs the command in this process, which has imported JAX and traced the kernels already."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["jaxgamma", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return subprocess.CompletedProcess(arguments, ended.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture
def launch(tmp_path):
    """Starts the command, and sees that it does not outlive the test."""
    started = []

    def start(*arguments, **variables):
        own = {"XDG_STATE_HOME": str(tmp_path)}
        line = [sys.executable, "-m", "jaxgamma", *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(
            subprocess.Popen(line, cwd=tmp_path, env=os.environ | own | variables, **pipes)
        )
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.fixture
def command_apart(launch):
    """Runs the command to its end in a process of its own."""

    def run(*arguments, **variables):
        process = launch(*arguments, **variables)
        output = process.communicate(timeout=200)
        return subprocess.CompletedProcess(process.args, process.returncode, *output)

    return run
