"""The benchmark suite. It runs unchanged on a CPU or a GPU, and writes JSON and a plot.

python -m benchmarks [--full] [--task NAME ...] [--states S ...] [--out FOLDER]
"""

import argparse
import functools
import importlib.util
import itertools
import json
from pathlib import Path

from benchmarks.suite import solvers, theorems
from benchmarks.suite.peers import PEERS
from benchmarks.timing import race, start

FORMAT_VERSION = 1
TASKS = *solvers.OURS, "verify"


def cases(tasks, sizes, full):
    for task, n_states in itertools.product(tasks, sizes):
        if task == "verify":
            yield task, n_states, "float64", "every"
            continue
        families = ["dense", *["deterministic"] * full]
        for dtype, family in itertools.product(["float64", *["float32"] * full], families):
            yield task, n_states, dtype, family
        if task in solvers.WITH_PEERS:
            yield task, n_states, "float64", "constant"


def measure(task, n_states, dtype, family, rounds):
    part = theorems if task == "verify" else solvers
    calls = part.contenders(*([n_states] if task == "verify" else [task, n_states, dtype, family]))
    times = race(calls, rounds, check=functools.partial(part.require_agreement, task))
    counts = part.require_agreement(task, {name: t.result for name, t in times.items()})
    rates = {name: counts[name] / t.best for name, t in times.items()}
    base = next(iter(rates.values()))
    return {
        "task": task,
        "states": n_states,
        "dtype": dtype,
        "family": family,
        "contenders": {
            name: {
                "models": counts[name],
                "models_per_second": rates[name],
                "ratio": rates[name] / base,
                "compile_seconds": max(t.first - t.best, 0),
            }
            for name, t in times.items()
        },
    }


def main():
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", description=__doc__.split("\n")[0]
    )
    parser.add_argument("--full", action="store_true", help="six sizes, both dtypes and families")
    parser.add_argument("--task", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--states", nargs="+", type=int)
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"))
    arguments = parser.parse_args()
    sizes = arguments.states or ([4, 8, 16, 32, 64, 256] if arguments.full else [8, 32])
    arguments.out.mkdir(parents=True, exist_ok=True)
    machine = start()
    missing = [name for name in (*PEERS, "matplotlib") if not importlib.util.find_spec(name)]
    for name in missing:
        print(f"{name} is not installed; skipped.")
    content = {"format_version": FORMAT_VERSION, **machine, "skipped": missing, "results": []}
    for case in cases(arguments.task, sizes, arguments.full):
        result = measure(*case, rounds=5 if arguments.full else 3)
        (base, first), *others = result["contenders"].items()
        ratios = "; ".join(f"{name} {c['ratio']:.2g}x" for name, c in others)
        print(*case, f"| {base} {1e6 / first['models_per_second']:.3g} us | {ratios}", flush=True)
        content["results"].append(result)
        (arguments.out / "results.json").write_text(json.dumps(content, indent=1))
    if "matplotlib" not in missing:
        from benchmarks.suite.chart import draw

        draw(content["results"], ", ".join(machine.values()), arguments.out / "results.png")
    print(f"\nWritten to {arguments.out}")


if __name__ == "__main__":
    main()
