"""The command line. This module declares it, and loads the solvers only when they are needed."""

import io
import sys
import traceback
from pathlib import Path
from typing import Annotated

import typer

from jaxgamma import __version__
from jaxgamma.cli.options import (
    Criterion,
    FileOptions,
    PopulationOption,
    SolveOptions,
    VerifyOptions,
)
from jaxgamma.cli.output import BAD_INPUT, BUG, forgiving
from jaxgamma.errors import InputError
from jaxgamma.text import printable

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

Json = Annotated[
    str | None,
    typer.Option("--json", metavar="FILE", help="Also write JSON. Give - for standard output."),
]


def _finite(value: float | None) -> float | None:
    if value is not None and not 0 <= value < float("inf"):
        raise typer.BadParameter(f"{value} is not a finite number, 0 or more.")
    return value


Discount = Annotated[
    float | None,
    typer.Option(metavar="X", callback=_finite, help="One discount, in place of the model's own."),
]
Columns = Annotated[
    list[str] | None,
    typer.Option(
        metavar="OURS=THEIRS", help="A column's title, as in state=location. Repeat for more."
    ),
]
Values = Annotated[
    str | None,
    typer.Option(metavar="KIND", help="What the numbers are: probabilities, counts or rates."),
]
Encoding = Annotated[
    str | None, typer.Option(metavar="NAME", help="That of a text file, such as cp1251.")
]
Interval = Annotated[
    str | None,
    typer.Option(metavar="GAP", help='For a log, the gap that is one step: 1, "1 month" or any.'),
]
TimeFormat = Annotated[
    str | None, typer.Option(metavar="FORMAT", help="That of a log's times, such as %d/%m/%Y.")
]
SheetName = Annotated[
    str | None, typer.Option(metavar="NAME", help="The sheet to read from a workbook.")
]
Csv = Annotated[Path | None, typer.Option(metavar="FILE", help="Also write a row for each state.")]


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Show the version and exit.")] = False,
) -> None:
    """Finite MDPs whose discount depends on state and action, and may exceed 1.

    The exit status is 0 for success, 1 for a violation or no solution, 2 for bad input, and 70 for
    a bug in jaxgamma.
    """
    if version or context.invoked_subcommand is None:
        typer.echo(f"jaxgamma {__version__}" if version else context.get_help())
        raise typer.Exit


@app.command()
def verify(
    models: Annotated[
        list[str] | None,
        typer.Argument(metavar="[MODEL]...", help="Files, or examples such as cliff."),
    ] = None,
    instances: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="The total number of instances.")
    ] = None,
    states: Annotated[
        int | None, typer.Option(min=1, metavar="S", help="States of each random model.")
    ] = None,
    actions: Annotated[
        int | None, typer.Option(min=1, metavar="A", help="Actions of each random model.")
    ] = None,
    seed: Annotated[
        int,
        typer.Option(
            min=0, max=2**63 - 1, metavar="K", help="The seed from which every instance is drawn."
        ),
    ] = 0,
    population: Annotated[
        PopulationOption | None,
        typer.Option(
            "--models",
            help="The population of random models. With no options, both are used.",
        ),
    ] = None,
    discount: Discount = None,
    claims: Annotated[
        list[str] | None,
        typer.Option(
            "--claim",
            metavar="NAME",
            help="In place of the default claims: theorem-2, theorem-3, theorem-4, "
            "theorem-4-as-printed, theorem-4-converse, theorem-5, theorem-6, theorem-7, "
            "section-4.9 or section-5.1. Repeat for more.",
        ),
    ] = None,
    exact: Annotated[
        int | None,
        typer.Option(
            min=0,
            metavar="N",
            help="Recheck in fractions every violation, and N instances of each other verdict.",
        ),
    ] = None,
    details: Annotated[
        bool, typer.Option("--details", help="Also print the statements, ranges and versions.")
    ] = False,
    json: Json = None,
    records: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Also write a CSV row for each instance and claim."),
    ] = None,
    table: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Also write the report as a table: .md or .tex."),
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also draw error against conditioning.")
    ] = None,
    violations: Annotated[
        Path, typer.Option(metavar="DIR", file_okay=False, help="Where violations are saved.")
    ] = Path("violations"),
    checkpoint: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", dir_okay=False, help="Where progress is kept, and resumed from."
        ),
    ] = None,
    coordinator: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT", help="For a run on several machines: where process 0 listens."
        ),
    ] = None,
    processes: Annotated[
        int | None, typer.Option(min=1, metavar="P", help="How many processes share the run.")
    ] = None,
    rank: Annotated[
        int | None, typer.Option(min=0, metavar="R", help="The number of this process, from 0.")
    ] = None,
) -> None:
    """Check Theorems 4, 6 and 7 of Pitis (2019), in float64.

    With no MODEL, the theorems are checked on random models of every family. With no options, the
    models are small. --instances alone uses three sizes. With a MODEL, they are checked on that
    model under many policies and values of gamma. If a long run is interrupted, the same command
    resumes it.
    """
    models, claims = models or [], claims or []
    options = VerifyOptions(**locals())
    from jaxgamma.cli.runtime import joined, start_jax

    start_jax()
    from jaxgamma.cli.verify import run_verify

    with joined(coordinator, processes, rank) as group:
        status = run_verify(options, group)
    raise typer.Exit(status)


@app.command()
def solve(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A file, or an example such as cliff.")
    ],
    discount: Discount = None,
    json: Json = None,
    criterion: Annotated[
        Criterion,
        typer.Option(
            help="What to maximise. discounted is the discounted sum of rewards. total is the "
            "expected total reward, in which a loop that pays nothing is worth 0. average is the "
            "long-run reward for each unit of time, and ignores the discount."
        ),
    ] = Criterion.DISCOUNTED,
    max_steps: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="The limit on rounds of policy iteration."),
    ] = None,
    steps: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="End the process after N steps.")
    ] = None,
    reward: Annotated[
        str, typer.Option(metavar="COLUMN", help="The table's column to take as the reward.")
    ] = "reward",
    sheet: SheetName = None,
    csv: Csv = None,
    columns: Columns = None,
    values: Values = None,
    encoding: Encoding = None,
    interval: Interval = None,
    time_format: TimeFormat = None,
) -> None:
    """Print each state's optimal utility and action, in float64.

    MODEL is an .npz archive, or a CSV, TSV or .xlsx table. A table has the columns state,
    next_state, probability and reward, and optionally action and discount. It may also be a log
    of steps, from which the model is estimated.
    """
    options = SolveOptions(**locals())
    from jaxgamma.runtime.settings import setup

    setup(float64=True)
    from jaxgamma.cli.solve import run_solve

    raise typer.Exit(run_solve(options))


@app.command()
def chain(
    model: Annotated[str, typer.Argument(metavar="FILE", help="A matrix, a table or a log.")],
    json: Json = None,
    csv: Csv = None,
    columns: Columns = None,
    values: Values = None,
    interval: Interval = None,
    time_format: TimeFormat = None,
    encoding: Encoding = None,
    sheet: SheetName = None,
) -> None:
    """Describe a Markov chain: its classes, its long run, and where and when it is absorbed."""
    options = FileOptions(**locals())
    from jaxgamma.runtime.settings import setup

    setup(float64=True)
    from jaxgamma.cli.chain import run_chain

    raise typer.Exit(run_chain(options))


def main() -> None:
    """Run the command. Bad input gets one line, and exit status 2."""
    sys.stdout, sys.stderr = forgiving(sys.stdout), forgiving(sys.stderr)
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        sys.exit(app(standalone_mode=False, prog_name="jaxgamma"))
    except typer.Abort:
        sys.exit(130)
    except typer.TyperException as error:
        message = error.format_message()
    except OSError as error:
        message = f"{error.filename}: {error.strerror}." if error.filename else str(error)
    except (InputError, MemoryError) as error:
        message = str(error) or "There is not enough memory."
    except Exception:
        traceback.print_exc()
        print("This is a bug in jaxgamma, and not a fault of your input.", file=sys.stderr)
        sys.exit(BUG)
    print(f"error: {printable(message)}", file=sys.stderr)
    sys.exit(BAD_INPUT)
