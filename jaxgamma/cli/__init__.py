"""The command line. This module declares it, and loads JAX only once there is work to do."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from jaxgamma import __version__
from jaxgamma.cli.output import check_destination, printable

BAD_INPUT = 2

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

Json = Annotated[
    str | None,
    typer.Option("--json", metavar="FILE", help="Also write JSON; - for standard output."),
]


def _finite(value: float | None) -> float | None:
    if value is not None and not 0 <= value < float("inf"):
        raise typer.BadParameter(f"{value} is not a finite number, 0 or more.")
    return value


Discount = Annotated[
    float | None,
    typer.Option(metavar="X", callback=_finite, help="One discount, in place of the model's own."),
]


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Show the version and exit.")] = False,
) -> None:
    """Finite MDPs whose discount depends on state and action, and may exceed 1.

    Exit status: 0 fine, 1 a violation or no solution, 2 bad input.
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
        int | None, typer.Option(min=1, metavar="N", help="Instances in all.")
    ] = None,
    states: Annotated[
        int | None, typer.Option(min=1, metavar="S", help="States of each random model.")
    ] = None,
    actions: Annotated[
        int | None, typer.Option(min=1, metavar="A", help="Actions of each random model.")
    ] = None,
    seed: Annotated[
        int, typer.Option(min=0, max=2**63 - 1, metavar="K", help="Decides every instance.")
    ] = 0,
    discount: Discount = None,
    json: Json = None,
    violations: Annotated[
        Path, typer.Option(metavar="DIR", file_okay=False, help="Where violations are saved.")
    ] = Path("violations"),
) -> None:
    """Check Theorems 4, 6 and 7 of Pitis (2019), in float64.

    With no MODEL, on random models of every family, and of a few sizes unless one is given. With
    a MODEL, under many policies and values of gamma.
    """
    if models and (states or actions):
        raise ValueError("--states and --actions size random models; a MODEL has its own size.")
    if discount is not None and not models:
        raise ValueError("--discount is for a MODEL; random models have their own.")
    check_destination(json)
    from jaxgamma.cli.runtime import start_jax

    start_jax()
    from jaxgamma.cli.verify import run_verify

    raise typer.Exit(
        run_verify(models or [], discount, instances, states, actions, seed, json, violations)
    )


@app.command()
def solve(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A file, or an example such as cliff.")
    ],
    discount: Discount = None,
    json: Json = None,
) -> None:
    """Print each state's optimal utility and action, in float64.

    MODEL is an .npz archive, or a CSV or TSV table with the columns state, action, next_state,
    probability, reward and optionally discount.
    """
    check_destination(json)
    from jaxgamma.cli.runtime import start_jax

    start_jax()
    from jaxgamma.cli.solve import run_solve

    raise typer.Exit(run_solve(model, discount, json))


def main() -> None:
    """Run the command. Bad input gets one line, and exit status 2."""
    try:
        sys.exit(app(standalone_mode=False, prog_name="jaxgamma"))
    except typer.Abort:
        sys.exit(130)
    except typer.TyperException as error:
        message = error.format_message()
    except OSError as error:
        message = f"{error.filename}: {error.strerror}." if error.filename else str(error)
    except ValueError as error:
        message = str(error)
    print(f"error: {printable(message)}", file=sys.stderr)
    sys.exit(BAD_INPUT)
