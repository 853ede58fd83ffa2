"""`jaxgamma chain`."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from rich.console import Console

from jaxgamma.cli import output
from jaxgamma.cli.models import model_or_log
from jaxgamma.cli.options import FileOptions
from jaxgamma.errors import InputError
from jaxgamma.model.labels import labels
from jaxgamma.model.mdp import MDP
from jaxgamma.solvers.communication import classes
from jaxgamma.solvers.hitting import hitting
from jaxgamma.solvers.stationary import stationary
from jaxgamma.text import counted

FORMAT_VERSION = 1
_MOST_TARGETS = 20  # Each closed class takes a solve and a column.
_LISTED_CLASSES, _LISTED_STATES = 50, 8

Content = dict[str, Any]


def run_chain(options: FileOptions) -> int:
    """Describe, print, and return the exit status."""
    mdp = model_or_log(options, usual_discount=1.0)
    if mdp.batch_shape or mdp.n_actions > 1:
        kind = "a batch of models" if mdp.batch_shape else f"{mdp.n_actions} actions"
        raise InputError(f"{options.model} has {kind}, so it is not one chain. Use jaxgamma solve.")
    content = describe(mdp)
    output.write_json(options.json, content)
    if options.csv:
        output.write_csv(options.csv, _rows(content, lambda x: x if x is None else float(x)))
    _print(output.console_for(options.json), content)
    return 0


def describe(mdp: MDP) -> Content:
    names = np.array(labels(mdp.states, mdp.n_states), object)
    label, closed, period = map(np.asarray, classes(mdp))
    members = np.split(np.argsort(label, kind="stable"), np.cumsum(np.bincount(label))[:-1])
    targets = [number for number, states in enumerate(members) if closed[states[0]]]
    shares, time = np.zeros(len(names)), np.zeros(len(names))
    if targets:  # Nothing passes between closed classes, so one solve serves them all.
        shares = np.asarray(stationary(mdp, None, closed / closed.sum()))
        shares = shares / np.where(closed, np.bincount(label, shares)[label], 1)
    followed = targets if len(targets) <= _MOST_TARGETS else ()
    chances = {number: 1.0 * (label == number) for number in followed}
    if not closed.all():
        time = np.asarray(hitting(mdp, None, closed).time)
        for number in chances:
            found = hitting(mdp, None, label == number, avoid=closed & (label != number))
            chances[number] = np.asarray(found.probability)
    return {
        "format_version": FORMAT_VERSION,
        "time": "discrete" if mdp._timing is None else "continuous",
        "classes": [
            {"states": names[x].tolist(), "closed": bool(closed[x[0]]), "period": int(period[x[0]])}
            for x in members
        ],
        "states": {
            name: {
                "class": int(label[s]),
                "stationary": output.json_number(shares[s]),
                "time_to_absorption": output.json_number(time[s]),
                "absorption": {str(i): output.json_number(x[s]) for i, x in chances.items()},
            }
            for s, name in enumerate(names)
        },
    }


def _rows(content: Content, number: Any) -> Iterator[list[Any]]:
    """A header, and a row for each state."""
    targets = next(iter(content["states"].values()))["absorption"]
    chances = (f"p(class {x})" for x in targets)
    yield ["state", "class", "stationary", "time_to_absorption", *chances]
    for name, row in content["states"].items():
        numbers = row["stationary"], row["time_to_absorption"], *row["absorption"].values()
        yield [name, row["class"], *map(number, numbers)]


def _print(console: Console, content: Content) -> None:
    found, count = content["classes"], len(content["states"])
    n_closed = sum(x["closed"] for x in found)
    kinds = "1 class" if len(found) == 1 else f"{len(found):,} classes"
    console.print(f"{counted(count, 'state')} in {content['time']} time, and {kinds}.\n")
    rows = [("class", "kind", "period", "states")]
    for number, x in enumerate(found[:_LISTED_CLASSES]):
        more = len(x["states"]) - _LISTED_STATES
        listed = ", ".join(x["states"][:_LISTED_STATES]) + f" and {more:,} more" * (more > 0)
        kind = "closed" if x["closed"] else "transient"
        rows.append((str(number), kind, str(x["period"] or "-"), listed))
    output.print_table(console, rows, left=(1, 3))
    if len(found) > _LISTED_CLASSES:
        console.print(f"and {len(found) - _LISTED_CLASSES:,} more classes, which --json lists.")
    console.print()
    width = 3 if n_closed == len(found) else None  # Nothing is left to be absorbed.
    shown = itertools.islice(_rows(content, output.cell_text), output.MOST_ROWS + 1)
    header, *lines = ([str(x) for x in row[:width]] for row in shown)
    output.print_some(console, [x.replace("_", " ") for x in header], lines, count, (0,))
    if n_closed > 1:
        console.print("\nEach closed class has a stationary distribution of its own.")
    if width is None and n_closed > _MOST_TARGETS:
        console.print(
            f"With more than {_MOST_TARGETS} closed classes, the chance of ending in each is left "
            "out. In Python, jg.hitting gives it."
        )
