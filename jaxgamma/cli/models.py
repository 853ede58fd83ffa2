"""Finds the model that a command-line argument names."""

import contextlib
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxgamma import examples
from jaxgamma.cli.options import FileOptions
from jaxgamma.errors import InputError
from jaxgamma.io.files import Reading, count_steps, read
from jaxgamma.io.sheet import IsLog
from jaxgamma.io.table import TerminalNotice
from jaxgamma.model.labels import labels
from jaxgamma.model.mdp import MDP
from jaxgamma.text import printable

_EXAMPLES = [name for name in examples.__all__ if name != "gridworld"]  # It needs a map.


@contextlib.contextmanager
def printing_notices() -> Iterator[None]:
    with warnings.catch_warnings(record=True, action="always") as notices:
        warnings.simplefilter("ignore", TerminalNotice)
        yield
    for notice in notices or []:
        print(f"notice: {printable(str(notice.message))}", file=sys.stderr)


def find_model(
    name: str, how: Reading, reward: str = "reward", values: str | None = None
) -> tuple[MDP, dict[str, np.ndarray]]:
    """A file or an example, and any other arrays that were saved with it. Notices are printed."""
    if Path(name).is_file():
        with printing_notices():
            return read(name, how, reward, values)
    if name in _EXAMPLES:
        if how.sheet or how.columns or how.encoding or values or reward != "reward":
            raise InputError(
                f"--reward, --sheet and their like are for a table, and {name} is an example."
            )
        mdp = getattr(examples, name)()
        return mdp if how.discount is None else mdp.replace(discount=how.discount), {}
    raise InputError(f"{name} is neither a file nor an example ({', '.join(_EXAMPLES)}).")


def model_or_log(
    options: FileOptions, discount: Any = None, reward: str = "reward", usual_discount: Any = None
) -> MDP:
    """As `find_model`. From a log, the model is estimated."""
    name, times = options.model, (options.interval, options.time_format)
    columns = options.titles()
    how = Reading(discount, columns, options.encoding, options.sheet, usual_discount=usual_discount)
    is_log = any(x is not None for x in times) or columns.keys() & {"id", "time"}
    if not (is_log and Path(name).is_file()):
        with contextlib.suppress(IsLog):
            return find_model(name, how, reward, options.values)[0]
    if options.values:
        raise InputError(f"--values is for a matrix or a table, and {name} is a log.")
    columns |= {} if reward == "reward" else {"reward": reward}
    with printing_notices():
        return count_steps(name, how._replace(columns=columns), *times)


def terminal_states(mdp: MDP) -> list[str]:
    """The names of the states at which one model ends."""
    names = labels(mdp.states, mdp.n_states)
    return [names[s] for s in np.flatnonzero(mdp.terminal)]
