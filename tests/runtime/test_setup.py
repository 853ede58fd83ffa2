"""`setup` changes a whole process, so each case has its own."""

import os
import pickle
import subprocess
import sys

import pytest

import jaxgamma as jg
from jaxgamma.runtime.machine import memory_left, usable_cores


def output_of(code, tmp_path):
    kept = {
        k: v for k, v in os.environ.items() if not k.startswith(("JAX_", "OPENBLAS", "MKL", "OMP"))
    }
    command = [sys.executable, "-c", "import os, jax, jaxgamma as jg\n" + code]
    return subprocess.run(
        command,
        env=kept | {"XDG_CACHE_HOME": str(tmp_path)},
        capture_output=True,
        text=True,
        check=True,
    )


def test_it_gives_float64_devices_a_bounded_cache_and_one_blas_thread(tmp_path):
    code = """
from jaxgamma import *
setup(devices=3)
setup()
import scipy.linalg, threadpoolctl
threads = {x["num_threads"] for x in threadpoolctl.threadpool_info()}
print(jax.device_count(), examples.cliff().reward.dtype, threads)
print(jax.config.jax_compilation_cache_max_size, jax.config.jax_compilation_cache_dir)
"""
    done = output_of(code, tmp_path)
    assert done.stdout == f"3 float64 {{1}}\n{2**29} {tmp_path}/jaxgamma/programs\n"
    assert not done.stderr


def test_called_late_it_says_what_it_could_not_change(tmp_path):
    assert (
        "1 CPU device(s), not 2" in output_of("jax.devices(); jg.setup(devices=2)", tmp_path).stderr
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "chosen", "dtype"),
    [
        ("import jax, jaxgamma", None, "float64"),
        ("import jaxgamma, jax", None, "float64"),
        ("import jaxgamma, jax", "0", "float32"),
        ("import jax, jaxgamma; jaxgamma.setup(float64=False, cache=False)", None, "float32"),
    ],
)
def test_importing_turns_on_float64(code, chosen, dtype):
    settings = {k: v for k, v in os.environ.items() if k != "JAX_ENABLE_X64"}
    code += f"; import os; assert os.getenv('JAX_ENABLE_X64') == {chosen!r}"
    code += f"; assert jax.numpy.ones(1).dtype == {dtype!r}"
    settings |= {"JAX_ENABLE_X64": chosen} if chosen else {}
    assert subprocess.run([sys.executable, "-c", code], env=settings).returncode == 0


def test_a_pickled_model_is_float64_in_a_new_process():
    model = pickle.dumps(jg.markov_chain([[1 - 1e-6, 1e-6], [0, 1]], [1, 0]))
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer).reward.dtype)"
    assert subprocess.check_output([sys.executable, "-c", code], input=model) == b"float64\n"


def test_it_leaves_the_environment_alone_and_respects_the_users_threads(tmp_path):
    code = """
os.environ["OMP_NUM_THREADS"] = "2"
import scipy.linalg, threadpoolctl
threadpoolctl.threadpool_limits(2)
before = dict(os.environ)
jg.setup()
print(os.environ == before, {x["num_threads"] for x in threadpoolctl.threadpool_info()})
"""
    assert output_of(code, tmp_path).stdout == "True {2}\n"


@pytest.mark.parametrize(
    ("groups", "files", "left"),
    [
        (
            "0::/a/b",
            {
                "a/b/memory.max": "max",
                "a/memory.max": "900",
                "a/memory.current": "500",
                "a/memory.stat": "anon 400\ninactive_file 100",
            },
            [500],
        ),
        (
            "4:memory:/x",
            {
                "memory/x/memory.limit_in_bytes": "900",
                "memory/x/memory.usage_in_bytes": "200",
                "memory/memory.limit_in_bytes": str(2**63 - 4096),
            },
            [700],
        ),
    ],
)
def test_the_memory_left_in_a_container(groups, files, left, tmp_path):
    write_cgroups(tmp_path, groups, files)
    assert list(memory_left(tmp_path)) == left


def test_the_memory_guard_follows_the_container(monkeypatch):
    monkeypatch.setattr("jaxgamma.runtime.machine.memory_left", lambda: [2**20])
    with pytest.raises(ValueError, match="would need about"):
        jg.distribution(jg.examples.cliff(), "stay", 0, 10**5)


def write_cgroups(root, groups, files):
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (contents | {"proc/self/cgroup": groups}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "1600000 100000"}, 8),
        ("3:cpu:/x", {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_usable_cores_follow_the_mask_and_the_quota(groups, files, cores, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    write_cgroups(tmp_path, groups, files)
    assert usable_cores(tmp_path) == cores
