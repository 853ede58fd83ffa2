"""The commands' arguments, and the checks that need no JAX."""

import dataclasses
import enum
import importlib.util
import re
from pathlib import Path

from jaxgamma.cli.output import check_destination
from jaxgamma.errors import InputError

_PICTURES = ".png", ".pdf", ".svg"


class Criterion(enum.StrEnum):
    DISCOUNTED = "discounted"
    TOTAL = "total"
    AVERAGE = "average"


class PopulationOption(enum.StrEnum):
    DEFAULT = "default"
    HARD = "hard"
    BOTH = "both"


@dataclasses.dataclass(frozen=True)
class FileOptions:
    """Of a command that reads one model, and may write its answer."""

    model: str
    json: str | None
    csv: Path | None
    sheet: str | None
    columns: list[str] | None
    values: str | None
    encoding: str | None
    interval: str | None
    time_format: str | None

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
    discount: float | None
    criterion: Criterion
    max_steps: int | None
    steps: int | None
    reward: str

    def __post_init__(self) -> None:
        if self.criterion == Criterion.AVERAGE and (self.steps or self.discount is not None):
            raise InputError("--criterion average cannot be used with --steps or --discount.")
        if self.steps and self.max_steps:
            raise InputError("--max-steps limits policy iteration, which --steps does not use.")
        super().__post_init__()


@dataclasses.dataclass(frozen=True)
class VerifyOptions:
    models: list[str]
    instances: int | None
    states: int | None
    actions: int | None
    seed: int
    population: PopulationOption | None
    discount: float | None
    claims: list[str]
    exact: int | None
    details: bool
    json: str | None
    records: Path | None
    table: Path | None
    plot: Path | None
    violations: Path
    checkpoint: Path | None
    coordinator: str | None
    processes: int | None
    rank: int | None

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
            if paths & {Path(x).resolve() for x in self.models}:
                raise InputError("One of the files to be written is a MODEL. Give it another name.")
