"""The cells of an `.xlsx` workbook, through openpyxl."""

import bisect
import contextlib
import itertools
import math
import zipfile
from collections.abc import Iterable, Sequence
from typing import Any
from xml.etree.ElementTree import ParseError

from jaxgamma.errors import InputError
from jaxgamma.io.archive import PathLike
from jaxgamma.io.atomic import replacing
from jaxgamma.io.sheet import (
    TITLE_LINES,
    Column,
    Numeric,
    Sheet,
    Wanted,
    as_text,
    collect,
    find_header,
    guard,
)

_MAX_BYTES, _MOST_ROWS = 2**27, 2**20
_EMPTY = "is empty, or is a formula that no spreadsheet has yet computed"

FilledCells = dict[int, str]
"""The text of the filled cells, by the number of their column."""


class MissingExtra(InputError, ModuleNotFoundError):
    pass


def _openpyxl() -> Any:
    try:
        import openpyxl
    except ImportError as error:
        raise MissingExtra('A workbook needs openpyxl: pip install "jaxgamma[tables]".') from error
    return openpyxl


def read_workbook(path: PathLike, wanted: Wanted, sheet: str | int | None) -> Sheet:
    """Without `sheet`, the only one that has the header."""
    openpyxl = _openpyxl()
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > _MAX_BYTES:
                raise InputError(f"it unpacks to more than {_MAX_BYTES >> 20} MiB. Save it as CSV.")
        with contextlib.closing(openpyxl.load_workbook(path, read_only=True)) as book:
            page = _choose(book.worksheets, wanted, sheet)
            rows = _filled_rows(page)
    except InputError:
        raise
    except (zipfile.BadZipFile, KeyError, ParseError, ValueError) as error:
        raise InputError(f"it is not a whole .xlsx workbook ({error}).") from error
    try:
        columns, top = _top_of(rows)
        header = find_header([[(f"row {n}", cells) for n, cells in top.items()]], wanted)
        start = list(top)[header.row]
        kept = [c for c in columns if c in rows[start] or header.side is not None]
        below = {n: row for n, row in rows.items() if n > start}
        titles = [rows[start].get(c, "") for c in kept]
        body = [Column.of([row.get(c, "") for row in below.values()]) for c in kept]
        cells = collect(header, titles, body, list(below), f"sheet {page.title!r}, row", start)
        return cells.tidied()._replace(empty=_EMPTY)
    except InputError as error:
        raise InputError(f"sheet {page.title!r}, {error}") from error


def _top_of(rows: dict[int, FilledCells]) -> tuple[list[int], dict[int, list[str]]]:
    """The columns that the top rows use, and those rows' cells in them."""
    top = {n: row for n, row in rows.items() if n <= TITLE_LINES}
    columns = sorted(set().union(*top.values()))
    return columns, {n: [row.get(c, "") for c in columns] for n, row in top.items()}


def _choose(pages: list[Any], wanted: Wanted, sheet: str | int | None) -> Any:
    def has_header(top: list[list[str]]) -> bool:
        with contextlib.suppress(InputError):
            return bool(find_header([[("", cells) for cells in top]], wanted))
        return False

    if sheet is None:
        tops = [list(_top_of(_filled_rows(page, TITLE_LINES))[1].values()) for page in pages]
        each = list(zip(pages, tops, strict=True))
        tables = [x for x, top in each if not all(map(wanted.missing, top))]
        found = tables or [x for x, top in each if has_header(top)]
        if len(found) > 1:
            titles = ", ".join(repr(x.title) for x in found)
            raise InputError(f"the sheets {titles} each hold a model. Name one: sheet= (--sheet).")
        known_titles = [max((len(wanted.places(x)) for x in top), default=0) for top in tops]
        return found[0] if found else pages[known_titles.index(max(known_titles))]
    known = {**dict(enumerate(pages)), **{page.title: page for page in pages}}
    if sheet not in known:
        raise InputError(
            f"it has no sheet {sheet!r}, only {', '.join(repr(x.title) for x in pages)}."
        )
    return known[sheet]


def _filled_rows(page: Any, last: float = math.inf) -> dict[int, FilledCells]:
    """By their number, up to `last`. A cell that is merged downward counts in each of its rows.

    openpyxl's public readers make an object for every empty cell, up to the last formatted one.
    Its parser yields only the cells that the file holds.
    """
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.worksheet._reader import WorkSheetParser

    book, rows = page.parent, {}
    dates = book.epoch, book._date_formats, book._timedelta_formats
    with page._get_source() as xml:
        parser = WorkSheetParser(xml, page._shared_strings, True, *dates)
        for number, cells in itertools.takewhile(lambda row: row[0] <= last, parser.parse()):
            texts = {x["column"]: _text(ReadOnlyCell(page, **x)) for x in cells}
            if row := {column: text for column, text in texts.items() if text}:
                rows[number] = row
    numbers = sorted(rows)
    for block in parser.merged_cells.mergeCell if parser.merged_cells else ():
        if text := rows.get(block.min_row, {}).get(block.min_col):
            first, end = (bisect.bisect(numbers, n) for n in (block.min_row, block.max_row))
            for number in numbers[first:end]:
                rows[number][block.min_col] = text
    return rows


def _text(cell: Any) -> str:
    """A percentage is read as it is shown."""
    shown_in_percent = isinstance(cell.value, int | float) and "%" in cell.number_format
    return Numeric(f"{100 * cell.value:.16g}%") if shown_in_percent else as_text(cell.value)


def write_workbook(path: PathLike, rows: Iterable[Sequence[Any]]) -> None:
    """Text stays text, even if it looks like a formula."""
    openpyxl = _openpyxl()
    book = openpyxl.Workbook()
    for n, row in enumerate(rows, 1):
        if n > _MOST_ROWS:
            raise InputError(f"a sheet holds {_MOST_ROWS:,} rows. Save as .csv or .npz.")
        for column, value in enumerate(row, 1):
            cell = book.active.cell(n, column)
            value = "-inf" if value == -math.inf else value  # A sheet has no such number.
            try:
                # An apostrophe of the name's own must not be taken for a guard when it is read.
                cell.value = guard(value) if str(value).startswith("'") else value
            except openpyxl.utils.exceptions.IllegalCharacterError:
                raise InputError(f"a sheet cannot hold the name {value!r}. Save as .npz.") from None
            if isinstance(value, str):
                cell.data_type = "s"
    with replacing(path) as file:
        book.save(file)
