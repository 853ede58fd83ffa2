"""The command line. This module declares it, and loads the solvers only when they are needed."""

import functools
import io
import sys
import traceback
from collections.abc import Callable
from typing import Annotated, Any

import typer

import jaxgamma
from jaxgamma.cli.options import FileOptions, SolveOptions, VerifyOptions
from jaxgamma.cli.output import BAD_INPUT, BUG, forgiving
from jaxgamma.errors import InputError
from jaxgamma.text import printable

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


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
        typer.echo(f"jaxgamma {jaxgamma.__version__}" if version else context.get_help())
        raise typer.Exit


def _command(name: str, options: Any) -> Callable[[Callable[[Any], int]], None]:
    """Declares a command whose arguments are the fields of `options`."""

    def declare(run: Callable[[Any], int]) -> None:
        @functools.wraps(options, ("__doc__",), ())
        def command(**given: Any) -> None:
            raise typer.Exit(run(options(**given)))

        app.command(name)(command)

    return declare


@_command("verify", VerifyOptions)
def _verify(options: VerifyOptions) -> int:
    from jaxgamma.cli.runtime import joined, start_jax

    start_jax()
    from jaxgamma.cli.verify import run_verify

    with joined(options.coordinator, options.processes, options.rank) as group:
        return run_verify(options, group)


@_command("solve", SolveOptions)
def _solve(options: SolveOptions) -> int:
    jaxgamma.setup(float64=True)
    from jaxgamma.cli.solve import run_solve

    return run_solve(options)


@_command("chain", FileOptions)
def _chain(options: FileOptions) -> int:
    jaxgamma.setup(float64=True)
    from jaxgamma.cli.chain import run_chain

    return run_chain(options)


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
