"""The commands' arguments, and the checks that need no JAX. Each docstring is a command's help."""

import dataclasses
import enum
import importlib.util
import re
from pathlib import Path
from typing import Any

import typer

from jaxgamma.cli.output import check_destination
from jaxgamma.errors import InputError

_PICTURES = ".png", ".pdf", ".svg"
_CLAIMS = (
    "In place of the default claims: theorem-2, theorem-3, theorem-4, theorem-4-as-printed, "
    "theorem-4-converse, theorem-5, theorem-6, theorem-7, section-4.9 or section-5.1. "
    "Repeat for more."
)


class Criterion(enum.StrEnum):
    DISCOUNTED = "discounted"
    TOTAL = "total"
    AVERAGE = "average"


class PopulationOption(enum.StrEnum):
    DEFAULT = "default"
    HARD = "hard"
    BOTH = "both"


def _option(metavar: str | None, text: str, *names: str, default: Any = None, **more: Any) -> Any:
    return typer.Option(default, *names, metavar=metavar, help=text, **more)


def _finite(value: float | None) -> float | None:
    if value is not None and not 0 <= value < float("inf"):
        raise typer.BadParameter(f"{value} is not a finite number, 0 or more.")
    return value


_JSON = _option("FILE", "Also write JSON. Give - for standard output.", "--json")
_DISCOUNT = _option("X", "One discount, in place of the model's own.", callback=_finite)


@dataclasses.dataclass(frozen=True)
class FileOptions:
    """Describe a Markov chain: its classes, its long run, and where and when it is absorbed."""

    model: str = typer.Argument(metavar="FILE", help="A matrix, a table or a log.")
    json: str | None = _JSON
    csv: Path | None = _option("FILE", "Also write a row for each state.")
    columns: list[str] | None = _option(
        "OURS=THEIRS", "A column's title, as in state=location. Repeat for more."
    )
    values: str | None = _option("KIND", "What the numbers are: probabilities, counts or rates.")
    interval: str | None = _option(
        "GAP", 'For a log, the gap that is one step: 1, "1 month" or any.'
    )
    time_format: str | None = _option("FORMAT", "That of a log's times, such as %d/%m/%Y.")
    encoding: str | None = _option("NAME", "That of a text file, such as cp1251.")
    sheet: str | None = _option("NAME", "The sheet to read from a workbook.")

    def __post_init__(self) -> None:
        written = [str(x) for x in (self.json, self.csv) if x is not None]
        for destination in written:
            check_destination(destination)
        if str(self.csv) == "-":
            raise InputError("--csv needs a file name.")
        if self.csv and self.csv.suffix.lower() in (".xlsx", ".xlsm", ".xls", ".ods", ".npz"):
            raise InputError(f"--csv writes CSV, so end the name {self.csv.name} in .csv.")
        if len({Path(x).resolve() for x in (*written, self.model)}) <= len(written):
            raise InputError("--json and --csv each need a file of their own, which is not MODEL.")

    def titles(self) -> dict[str, str]:
        """What --columns says, as `columns=` takes it."""
        pairs = [x for text in self.columns or () for x in re.split(r",\s*(?=\w+=)", text)]
        for pair in (x for x in pairs if "=" not in x):
            raise InputError(
                f"--columns takes our title and the file's, as in state=location, not {pair}."
            )
        return dict(pair.split("=", 1) for pair in pairs)


@dataclasses.dataclass(frozen=True)
class SolveOptions(FileOptions):
    """Print each state's optimal utility and action, in float64.

    MODEL is an .npz archive, or a CSV, TSV or .xlsx table. A table has the columns state,
    next_state, probability and reward, and optionally action and discount. It may also be a log
    of steps, from which the model is estimated.
    """

    model: str = typer.Argument(metavar="MODEL", help="A file, or an example such as cliff.")
    discount: float | None = _DISCOUNT
    criterion: Criterion = typer.Option(
        Criterion.DISCOUNTED,
        help="What to maximise. discounted is the discounted sum of rewards. total is the "
        "expected total reward, in which a loop that pays nothing is worth 0. average is the "
        "long-run reward for each unit of time, and ignores the discount.",
    )
    max_steps: int | None = _option("N", "The limit on rounds of policy iteration.", min=1)
    steps: int | None = _option("N", "End the process after N steps.", min=1)
    reward: str = _option("COLUMN", "The table's column to take as the reward.", default="reward")

    def __post_init__(self) -> None:
        if self.criterion == Criterion.AVERAGE and (self.steps or self.discount is not None):
            raise InputError("--criterion average cannot be used with --steps or --discount.")
        if self.steps and self.max_steps:
            raise InputError("--max-steps limits policy iteration, which --steps does not use.")
        super().__post_init__()


@dataclasses.dataclass(frozen=True)
class VerifyOptions:
    """Check Theorems 4, 6 and 7 of Pitis (2019), in float64.

    With no MODEL, the theorems are checked on random models of every family. With no options, the
    models are small. --instances alone uses three sizes. With a MODEL, they are checked on that
    model under many policies and values of gamma. If a long run is interrupted, the same command
    resumes it.
    """

    models: list[str] | None = typer.Argument(
        None, metavar="[MODEL]...", help="Files, or examples such as cliff."
    )
    instances: int | None = _option("N", "The total number of instances.", min=1)
    states: int | None = _option("S", "States of each random model.", min=1)
    actions: int | None = _option("A", "Actions of each random model.", min=1)
    seed: int = _option(
        "K", "The seed from which every instance is drawn.", default=0, min=0, max=2**63 - 1
    )
    population: PopulationOption | None = _option(
        None, "The population of random models. With no options, both are used.", "--models"
    )
    discount: float | None = _DISCOUNT
    claims: list[str] | None = _option("NAME", _CLAIMS, "--claim")
    exact: int | None = _option(
        "N", "Recheck in fractions every violation, and N instances of each other verdict.", min=0
    )
    details: bool = _option(
        None, "Also print the statements, ranges and versions.", "--details", default=False
    )
    json: str | None = _JSON
    records: Path | None = _option("FILE", "Also write a CSV row for each instance and claim.")
    table: Path | None = _option("FILE", "Also write the report as a table: .md or .tex.")
    plot: Path | None = _option("FILE", "Also draw error against conditioning.")
    violations: Path = _option(
        "DIR", "Where violations are saved.", default=Path("violations"), file_okay=False
    )
    checkpoint: Path | None = _option(
        "FILE", "Where progress is kept, and resumed from.", dir_okay=False
    )
    coordinator: str | None = _option(
        "HOST:PORT", "For a run on several machines: where process 0 listens."
    )
    processes: int | None = _option("P", "How many processes share the run.", min=1)
    rank: int | None = _option("R", "The number of this process, from 0.", min=0)

    def __post_init__(self) -> None:
        if self.models and (self.states or self.actions):
            raise InputError(
                "--states and --actions are for random models. A MODEL has its own size."
            )
        if self.models and self.population:
            raise InputError("--models chooses random models, so it cannot be used with a MODEL.")
        if self.discount is not None and not self.models:
            raise InputError("--discount is for a MODEL. Random models have their own discounts.")
        if self.coordinator is not None and self.processes and self.rank is not None:
            address = re.fullmatch(r".+:([0-9]{1,5})", self.coordinator)
            if not address or not 0 < int(address[1]) < 2**16:
                raise InputError(f"--coordinator must be HOST:PORT, not {self.coordinator}.")
            if self.rank >= self.processes:
                raise InputError(f"--rank counts from 0, so it must be below {self.processes}.")
        elif (self.coordinator, self.processes, self.rank) != (None, None, None):
            raise InputError("--coordinator, --processes and --rank go together.")
        if self.records and self.coordinator:
            raise InputError("--records needs a run in one process. Use a --seed for each machine.")
        if self.records and self.records.suffix.lower() != ".csv":
            raise InputError("--records needs a name that ends in .csv.")
        if not self.rank:  # Only the first process writes.
            files = self.json, self.records, self.table, self.plot, self.checkpoint
            written = [str(x) for x in files if x is not None]
            for destination in written:
                check_destination(destination)
            if self.table and self.table.suffix.lower() not in (".md", ".tex"):
                raise InputError("--table needs a name that ends in .md or .tex.")
            if self.plot and self.plot.suffix.lower() not in _PICTURES:
                raise InputError(f"--plot needs a name that ends in {' or '.join(_PICTURES)}.")
            if self.plot and not importlib.util.find_spec("matplotlib"):
                raise InputError('--plot needs Matplotlib: pip install "jaxgamma[plot]".')
            paths = {Path(x).resolve() for x in written}
            if len(paths) < len(written):
                raise InputError("Two of the files to be written are the same file.")
            if paths & {Path(x).resolve() for x in self.models or ()}:
                raise InputError("One of the files to be written is a MODEL. Give it another name.")
