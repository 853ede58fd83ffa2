"""`jaxgamma solve`."""

import contextlib
import itertools
import logging
import math
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from rich.console import Console

from jaxgamma.cli import output
from jaxgamma.cli.models import model_or_log, terminal_states
from jaxgamma.cli.options import Criterion, SolveOptions
from jaxgamma.errors import InputError
from jaxgamma.model.dynamics import grows, is_contracting
from jaxgamma.model.labels import labels, notice_of_terminal_states
from jaxgamma.model.mdp import MDP
from jaxgamma.runtime.backend import host
from jaxgamma.runtime.placement import to_host
from jaxgamma.solvers.average import Average, solve_average
from jaxgamma.solvers.discounted.admissibility import certify
from jaxgamma.solvers.discounted.radius import spectral_radius
from jaxgamma.solvers.discounted.solve import diverging, solve
from jaxgamma.solvers.finite import solve_finite
from jaxgamma.solvers.results import Solution, Status
from jaxgamma.solvers.total.solve import solve_total
from jaxgamma.text import counted, printable, round_up

_CULPRITS = 20
_QUIET_SECONDS = 5  # Between two lines of progress in a log.
_FAILURES = {
    "UNBOUNDED": "utility grows without bound by staying ever longer in this loop",
    "DIVERGENT": "from these states no policy is discounted in the long run",
    "NOT_CONVERGED": "the iteration did not settle",
    "INVALID": "the utility overflows float64",
}
_ADMISSIBLE = {
    True: "yes, every policy has a utility.",
    False: "no, some policy diverges.",
    None: "not decided.",
}

Content = dict[str, Any]


def run_solve(options: SolveOptions) -> int:
    """Solve, print, and return the exit status."""
    usual = None if options.criterion == Criterion.DISCOUNTED else 1.0
    mdp = model_or_log(options, options.discount, options.reward, usual)
    if mdp.batch_shape:
        raise InputError(
            f"{options.model} holds a batch of shape {mdp.batch_shape}, and solve takes one model."
        )
    if not np.asarray(mdp.reward).any():
        raise InputError(
            f"{options.model} has no rewards, so there is nothing to optimise. For its classes and "
            "its long run, use jaxgamma chain. In Python, call jg.distribution or jg.stationary."
        )
    with _showing_rounds():
        content = answer(mdp, options)
    output.write_json(options.json, content)
    if options.csv and _has_numbers(content):
        output.write_csv(options.csv, _csv_rows(content))
    _print(output.console_for(options.json), content)
    return 0 if content["status"] == "OK" else 1


@contextlib.contextmanager
def _showing_rounds() -> Iterator[None]:
    """On a terminal, a line that keeps changing. In a log, a line every few seconds."""
    console, rounds, spoke = Console(stderr=True), itertools.count(1), time.monotonic()

    def show(record: Any) -> bool:
        """As a filter, it keeps the record from every other handler."""
        nonlocal spoke
        switches = int(record.args[0])
        text = f"round {next(rounds):,}: {counted(switches, 'state')} switched"
        if console.is_terminal:
            status.update(text)
        elif time.monotonic() - spoke > _QUIET_SECONDS:
            spoke = time.monotonic()
            console.print(text, highlight=False)
        return False

    log = logging.getLogger("jaxgamma.rounds")
    with console.status("solving") as status, contextlib.ExitStack() as undo:
        undo.callback(log.setLevel, log.level)
        undo.callback(log.removeFilter, show)
        log.setLevel(logging.DEBUG)
        log.addFilter(show)
        yield


def _has_numbers(content: Content) -> bool:
    partly = content["criterion"] == Criterion.TOTAL and content["status"] == "DIVERGENT"
    return content["status"] == "OK" or partly


def _csv_rows(content: Content) -> Iterator[list[Any]]:
    yield ["state", *next(iter(content["states"].values()))]
    for name, row in content["states"].items():
        *numbers, action = row.values()
        yield [name, *(None if x is None else float(x) for x in numbers), action]


def _print(console: Console, content: Content) -> None:
    if _has_numbers(content):
        _print_states(console, content)
    else:
        _print_failure(console, content)
    if _has_numbers(content) and content["status"] != "OK":
        console.print(
            "Some states have no total reward (DIVERGENT). There, gains and losses cancel for "
            "ever, or both are unbounded.",
            style="bold red",
        )
    console.print(notice_of_terminal_states(content["terminal"]))
    if content["steps"]:
        steps = counted(content["steps"], "step")
        console.print(f"This is the first of {steps}. --json has them all.")
    elif content["criterion"] == Criterion.DISCOUNTED:
        radius = content["radius"]
        shown = "not found." if radius is None else f"{radius:.10g}"
        console.print(f"Largest spectral radius: {shown}")
        console.print(f"Admissible: {_ADMISSIBLE[content['admissible']]}")
    if content["hint"]:
        console.print(printable(content["hint"]), style="bold")


def _print_states(console: Console, content: Content) -> None:
    states, terminal = content["states"], set(content["terminal"])
    *numbers, _ = next(iter(states.values()))
    rows = []
    for name, row in itertools.islice(states.items(), output.MOST_ROWS):
        action = row["action"] or ("(terminal)" if name in terminal else "-")
        rows.append((name, *(output.cell_text(row[column]) for column in numbers), action))
    header = "state", *numbers, "action"
    output.print_some(console, header, rows, len(states), (0, len(header) - 1))
    bound = content["error_bound"]
    if bound is None:
        console.print(
            "\nError bound: none could be proved, so these digits may be wrong.", style="bold"
        )
    else:
        console.print(f"\nError bound: {round_up(bound):.2g}")


def _print_failure(console: Console, content: Content) -> None:
    status, culprits = content["status"], content["diverging"]
    console.print(f"No solution ({status}): {_FAILURES[status]}.", style="bold red")
    if status == "NOT_CONVERGED":
        console.print(
            f"It stopped after {counted(content['iterations'], 'round')}. If that was the limit, "
            "raise --max-steps. Otherwise the model mixes too slowly for float64."
        )
    if culprits:
        rows = [(name, ", ".join(actions)) for name, actions in culprits.items()]
        output.print_some(console, ("state", "action"), rows[:_CULPRITS], len(rows), (0, 1))
        console.print("\nLower the discounts there, or add a way to end.")


FORMAT_VERSION = 1
_CLEARLY = 1e-9  # Total reward is recommended where it is better by this share.


def answer(mdp: MDP, options: SolveOptions) -> Content:
    """Every key is there under every criterion, and is null where it does not apply."""
    if options.steps or options.criterion == Criterion.DISCOUNTED:
        found = (_finite_horizon if options.steps else _discounted)(mdp, options)
    else:
        solver: Any = solve_total if options.criterion == Criterion.TOTAL else solve_average
        found = _solution(mdp, jax.device_get(solver(mdp, max_steps=options.max_steps)))
    always: Content = {"radius": None, "admissible": None, "diverging": {}, "hint": None}
    always |= {"steps": options.steps, "plan": None}
    heading = {"format_version": FORMAT_VERSION, "criterion": options.criterion.value}
    return heading | always | found | {"terminal": terminal_states(mdp)}


def _finite(x: Any) -> float | None:
    return float(x) if math.isfinite(x) else None


def _by_state(mdp: MDP, policy: Any, **columns: Any) -> Content:
    states, actions = labels(mdp.states, mdp.n_states), labels(mdp.actions, mdp.n_actions)
    taken = [actions[a] if a >= 0 else None for a in np.where(mdp.terminal, -1, policy).tolist()]
    cells = {name: map(output.json_number, np.asarray(x).tolist()) for name, x in columns.items()}
    rows = zip(*cells.values(), taken, strict=True)
    records = (dict(zip([*cells, "action"], row, strict=True)) for row in rows)
    return dict(zip(states, records, strict=True))


def _solution(mdp: MDP, found: Solution | Average) -> Content:
    columns = ("gain", "bias") if isinstance(found, Average) else ("utility",)
    return {
        "status": Status(int(found.status)).name,
        "states": _by_state(mdp, found.policy, **{x: getattr(found, x) for x in columns}),
        "error_bound": _finite(found.error_bound),
        "iterations": int(found.iterations),
    }


def _finite_horizon(mdp: MDP, options: SolveOptions) -> Content:
    """The states have the first step's answer, and the plan has each one's action at every step."""
    found = jax.device_get(solve_finite(mdp, options.steps or 1))
    content = _solution(mdp, found._replace(utility=found.utility[0], policy=found.policy[0]))
    actions = np.array([*labels(mdp.actions, mdp.n_actions), None], object)
    plans = actions[np.where(mdp.terminal, -1, found.policy)].T.tolist() if options.json else None
    return content | {"plan": plans and dict(zip(content["states"], plans, strict=True))}


def _discounted(mdp: MDP, options: SolveOptions) -> Content:
    found, certificate = jax.device_get((solve(mdp, max_steps=options.max_steps), certify(mdp)))
    admissible = None if certificate.policy[0] < 0 else bool(certificate.admissible)
    with host():
        growing, contracting = grows(arrays := to_host(mdp)).any(), is_contracting(arrays)
    # With no Γ above 1, a policy that diverges has a radius of 1, and none has more.
    endless = admissible is False and not growing
    total_may_differ = not (admissible or growing or contracting)
    return _solution(mdp, found) | {
        "radius": 1.0 if endless else _finite(spectral_radius(mdp)),
        "admissible": admissible,
        "diverging": _culprits(mdp) if found.status in (Status.UNBOUNDED, Status.DIVERGENT) else {},
        "hint": _what_total_adds(mdp, found, options) if total_may_differ else None,
    }


def _culprits(mdp: MDP) -> dict[str, list[str]]:
    states, actions = labels(mdp.states, mdp.n_states), labels(mdp.actions, mdp.n_actions)
    culprits: dict[str, list[str]] = {}
    for s, a in np.argwhere(diverging(mdp)):
        culprits.setdefault(states[s], []).append(actions[a])
    return culprits


def _what_total_adds(mdp: MDP, found: Solution, options: SolveOptions) -> str | None:
    if found.status == Status.DIVERGENT:
        return (
            "--criterion total gives each state its own answer: a loop that pays nothing is worth "
            "0, and a trap costs only the states that cannot avoid it."
        )
    if found.status != Status.OK or found.utility.min() >= 0:  # A free loop is worth 0.
        return None
    total = np.asarray(solve_total(mdp, max_steps=options.max_steps).utility)
    gain = np.nan_to_num(total - found.utility - _CLEARLY * abs(found.utility))
    if not gain[best := gain.argmax()] > np.nan_to_num(found.error_bound, posinf=0):
        return None
    return (
        f"This is the best policy that ends. One that stays in a loop that pays nothing does "
        f"better: {total[best] + 0.0:.10g} at state {labels(mdp.states, mdp.n_states)[best]}. "
        "For that, use --criterion total."
    )
