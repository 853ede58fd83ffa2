"""Text and JSON on their way out."""

import contextlib
import io
import json
import math
import os
import sys
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxgamma.errors import InputError
from jaxgamma.io.atomic import replacing
from jaxgamma.text import printable

if TYPE_CHECKING:
    from rich.console import Console

MOST_ROWS = 2000
"""Past this many states, only the JSON lists them all."""
WIDTH = 100
BAD_INPUT, BUG = 2, 70
"""Exit statuses. Python's own for an uncaught error is 1, which here means a violation."""


class _Pipe(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return len(data)


def forgiving(stream: Any) -> Any:
    """A standard stream that outlives its reader, as in `jaxgamma verify | head`."""
    if stream not in (sys.__stdout__, sys.__stderr__) or stream.isatty():
        return stream
    pipe = io.BufferedWriter(_Pipe(stream.fileno(), "w", closefd=False))
    return io.TextIOWrapper(pipe, stream.encoding, line_buffering=True)


def print_text(console: "Console", text: str, style: str | None = None) -> None:
    """A paragraph, in lines that fit a terminal of 100 columns."""
    width = min(console.width, WIDTH)
    lines = textwrap.fill(printable(text), width, break_long_words=False, break_on_hyphens=False)
    console.print(lines, style=style)


def console_for(json_destination: str | None) -> "Console":
    """Tables go to standard output, unless the JSON does. Nothing in them is read as markup."""
    from rich.console import Console

    console = Console(
        stderr=json_destination == "-", markup=False, emoji=False, highlight=False, soft_wrap=True
    )
    if not console.is_terminal:
        console.width = 10_000  # A file has no edge to fold a number at.
    return console


def print_table(
    console: "Console", rows: Sequence[Sequence[str]], left: Sequence[int] = (0,)
) -> None:
    """The first row is the header. Columns not in `left` are numbers."""
    from rich import box
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for i, title in enumerate(rows[0]):
        table.add_column(title, justify="left" if i in left else "right", overflow="fold")
    for row in rows[1:]:
        table.add_row(*map(printable, row))
    console.print(table, soft_wrap=False)


def print_some(
    console: "Console", header: Sequence[str], rows: list[Any], count: int, left: Sequence[int]
) -> None:
    """The first rows of a table that has one for each of `count` states."""
    print_table(console, [header, *rows], left)
    if count > len(rows):
        console.print(f"and {count - len(rows):,} more states, which --json lists.")


def cell_text(x: float | str | None) -> str:
    return "none" if x is None else x if isinstance(x, str) else f"{x + 0.0:.10g}"


def json_number(x: Any) -> float | str | None:
    """JSON has no infinity and no NaN."""
    return float(x) if math.isfinite(x) else None if math.isnan(x) else str(float(x))


def write_csv(path: Path, rows: Iterable[Sequence[Any]]) -> None:
    from jaxgamma.io.delimited import write_delimited

    write_delimited(path, rows, "\t" if path.suffix.lower() == ".tsv" else ",")


def check_destination(destination: str) -> None:
    """Refuse now, rather than after the work, a file that cannot be written."""
    if destination == "-":
        return
    path = Path(destination)
    if path.is_dir():
        raise InputError(f"{destination} is a folder; give a file name.")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise InputError(
            f"{destination}: the folder {path.parent} does not exist or cannot be written."
        )


def write_json(destination: str | None, content: dict[str, Any]) -> None:
    if destination is None:
        return
    text = json.dumps(content, indent=2, allow_nan=False) + "\n"
    if destination == "-":
        print(text, end="")
    elif Path(destination).exists() and not Path(destination).is_file():
        with contextlib.suppress(BrokenPipeError):
            Path(destination).write_text(text)  # A pipe or a device cannot be replaced.
    else:
        with replacing(destination) as file:
            file.write(text.encode())
