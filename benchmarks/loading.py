"""`load` on a large table, beside the time that pandas takes to read the same rows.

python -m benchmarks.loading [ROWS]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import jaxgamma as jg
from benchmarks.timing import race

ACTIONS, SUCCESSORS = 4, 5


def table(rows: int) -> pd.DataFrame:
    """A random model in which every number has all its digits."""
    rng, pairs = np.random.default_rng(0), rows // SUCCESSORS
    state, action = np.divmod(np.arange(pairs).repeat(SUCCESSORS), ACTIONS)
    columns = {
        "state": state,
        "action": action,
        "next_state": rng.integers(state.max() + 1, size=len(state)),
        "probability": rng.dirichlet(np.ones(SUCCESSORS), pairs).ravel(),
        "reward": rng.normal(size=len(state)),
    }
    return pd.DataFrame(columns)


def main(rows: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        (frame := table(rows)).to_csv(path := Path(folder) / "model.csv", index=False)
        calls = {
            "pandas.read_csv": lambda: len(pd.read_csv(path, dtype=str)),
            "load, from a frame": lambda: jg.load(frame, discount=0.9),
            "load, from the CSV": lambda: jg.load(path, discount=0.9),
        }
        times = race(calls, rounds=1)
    for name, timing in times.items():
        print(f"{name:20} {timing.best:6.2f} s {timing.best / times['pandas.read_csv'].best:6.1f}x")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1_000_000)
