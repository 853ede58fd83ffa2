"""The benchmark suite. It runs unchanged on a CPU or a GPU, and writes a table, JSON and a chart.

python -m benchmarks [--sweep | --full] [--task NAME ...] [--states S ...]

Every answer is checked before it is timed. The most important rows come first, and the files are
written again after each row. A row that fails is recorded, and the run goes on.
"""

import argparse
import importlib.util
import json
import sys
import time
from pathlib import Path

_NEEDED = "jax numpy scipy optax chex jaxtyping lazy_loader platformdirs psutil threadpoolctl"
if _missing := [name for name in _NEEDED.split() if not importlib.util.find_spec(name)]:
    sys.exit(f"The benchmarks need more packages: pip install {' '.join(_missing)}")

from benchmarks.suite import research, solvers  # noqa: E402
from benchmarks.suite.peers import PEERS  # noqa: E402
from benchmarks.suite.results import write_chart, write_table  # noqa: E402
from benchmarks.suite.rows import MAIN, SWEPT_SIZES, Worker, rows  # noqa: E402

FORMAT_VERSION = 2
HEADLINE = *MAIN, *research.SHARED, "verify", "fit"
TASKS = tuple(dict.fromkeys([*HEADLINE, *research.IN_A_LOOP, *solvers.OURS]))
DTYPES = "float64", "float32"
# The second and third mix slowly. The last has one γ, which the peers need.
FAMILIES = "dense", "sparse", "deterministic", "constant"
SECONDS_A_ROW = 120


def parse_arguments():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__.split("\n")[0])
    parser.add_argument("--sweep", action="store_true", help="the main tasks at many sizes")
    parser.add_argument("--full", action="store_true", help="every task, family and peer")
    parser.add_argument("--task", nargs="+", choices=TASKS)
    parser.add_argument("--states", nargs="+", type=int)
    parser.add_argument("--actions", nargs="+", type=int)
    parser.add_argument("--dtype", nargs="+", choices=DTYPES)
    parser.add_argument("--family", nargs="+", choices=FAMILIES)
    parser.add_argument("--minutes", type=float, help="the time limit: 8, or else 120")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"))
    return parser.parse_args()


def wanted_rows(asked):
    if asked.sweep:
        usual = MAIN, SWEPT_SIZES, DTYPES[:1], FAMILIES[:2], (2, 10)
    elif asked.full:
        usual = TASKS, None, DTYPES, FAMILIES, [4]
    else:
        usual = HEADLINE, None, DTYPES, FAMILIES[:1], [4]
    given = asked.task, asked.states, asked.dtype, asked.family, asked.actions
    return rows(*(x or y for x, y in zip(given, usual, strict=True)))


def main():
    asked = parse_arguments()
    minutes, out = asked.minutes or (120 if asked.full or asked.sweep else 8), asked.out
    deadline = time.monotonic() + 60 * minutes - 15  # The rest is for starting and for the chart.
    optional = "matplotlib", *(PEERS if asked.full else ())
    missing = [name for name in optional if not importlib.util.find_spec(name)]
    out.mkdir(parents=True, exist_ok=True)
    worker = Worker()
    title, lists = (
        ", ".join(worker.machine.values()),
        {"results": [], "unfinished": [], "failed": []},
    )
    content = {"format_version": FORMAT_VERSION, **worker.machine, "skipped": missing, **lists}
    print(title, *(f"{name} is not installed, and is left out." for name in missing), sep="\n")
    for row in wanted_rows(asked):
        try:
            if (left := deadline - time.monotonic()) < 1:
                raise TimeoutError
            worker = worker or Worker()
            result = worker.measure(row, asked.full, min(SECONDS_A_ROW, left))
        except TimeoutError:
            worker, outcome = None, "not finished within the time limit"
            content["unfinished"].append(row._asdict())
        except Exception as error:
            worker, outcome = None, f"FAILED: {error!r}"
            content["failed"].append(row._asdict() | {"error": repr(error)})
        else:
            content["results"].append(result)
            each = result["contenders"]
            outcome = f"{1e6 / each[result['baseline']]['models_per_second']:.3g} us | "
            outcome += "; ".join(f"{name} {x['ratio']:.2g}x" for name, x in each.items())
        print(*row, "|", outcome, flush=True)
        (out / "results.json").write_text(json.dumps(content, indent=1))
        write_table(content["results"], title, out / "results.md")
    if "matplotlib" not in missing and any(x["task"] in MAIN for x in content["results"]):
        write_chart(content["results"], title, out / "results.png")
    print(f"\nThe results are in {out}.")
    return bool(content["failed"])


if __name__ == "__main__":
    sys.exit(main())
