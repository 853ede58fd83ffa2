import os
import subprocess
import sys

import pytest


@pytest.fixture(scope="session")
def compiled(tmp_path_factory):
    return tmp_path_factory.mktemp("compiled")


@pytest.fixture
def command(tmp_path, compiled):
    def run(*arguments, **variables):
        env = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(compiled)} | variables
        line = [sys.executable, "-m", "jaxgamma", *map(str, arguments)]
        return subprocess.run(
            line, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=200
        )

    return run
