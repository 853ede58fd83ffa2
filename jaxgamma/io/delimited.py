"""The cells of a CSV or TSV file."""

import contextlib
import csv
import io
import itertools
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import charset_normalizer
import numpy as np

from jaxgamma.errors import InputError
from jaxgamma.io.archive import PathLike
from jaxgamma.io.atomic import replacing
from jaxgamma.io.sheet import (
    TITLE_LINES,
    Column,
    Sheet,
    Wanted,
    as_text,
    collect,
    find_header,
    guard,
)

MAX_BYTES = 2**28
NOT_A_TABLE = "jaxgamma does not read this format. It reads CSV and TSV text, .xlsx and .npz."

_ASSUMED = (
    "it is not UTF-8, so it was read as Windows-1252. If its names look wrong, give encoding= "
    "(--encoding), such as cp1251 or gbk."
)
_MOST_COLUMNS, _SPARE_CELLS = 2**14, 64
_DELIMITERS = ",;\t| "
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # In order of preference. Excel writes all three.


def read_delimited(path: PathLike, wanted: Wanted, encoding: str | None) -> Sheet:
    if (size := Path(path).stat().st_size) > MAX_BYTES:
        raise InputError(
            f"it has {size >> 20:,} MiB, past a table's limit of {MAX_BYTES >> 20} MiB. Use .npz."
        )
    content = Path(path).read_bytes()
    is_assumed, encoding = encoding is None, encoding or _encoding_of(content)
    try:
        text = content.decode(encoding).removeprefix("\ufeff")
    except (LookupError, UnicodeError) as error:
        raise InputError(f"it cannot be read with the encoding {encoding!r}: {error}.") from error
    if "\0" in text:
        raise InputError(NOT_A_TABLE)
    text = re.sub("\r\n?", "\n", text) if "\r" in text else text
    lines = io.BytesIO(content := text.encode())
    top = [line.decode() for line in itertools.islice(lines, TITLE_LINES)]
    places = [(f"line {number}", line) for number, line in enumerate(top, 1)]
    readings = [[(place, _split(line, x)) for place, line in places] for x in _DELIMITERS]
    header = find_header(readings, wanted)
    start, delimiter = header.row + 1, _DELIMITERS[header.reading]
    titles = readings[header.reading][header.row][1]
    body = content[len("".join(top[:start]).encode()) :]
    columns, numbers = _read_body(body, delimiter, len(titles), start)
    sheet = collect(header, titles, columns, numbers, "line", start)
    for column in columns[(header.side or 0) + len(sheet.columns) :]:
        for line in numbers[~column.holds("")][:1]:
            raise InputError(_too_many_cells(line, delimiter))
    is_in_doubt = is_assumed and encoding == "cp1252" and not text.isascii()
    return sheet.tidied()._replace(notices=(_ASSUMED,) * is_in_doubt)


def _read_body(
    body: bytes, delimiter: str, width: int, start: int
) -> tuple[list[Column], np.ndarray]:
    """The columns of the rows under the header, as text, and the line on which each row begins."""
    import pandas as pd

    # A first row of our own sets the width. A row may have a few empty cells past the header's.
    others = bytes(set(range(256)) - {ord(delimiter), ord("\n")})
    marks = np.frombuffer(body.translate(None, others), np.uint8)
    breaks = np.flatnonzero(marks == ord("\n"))
    longest = np.diff(np.r_[-1, breaks, len(marks)]).max()
    first = delimiter.join(['""'] * int(np.clip(longest, max(width, 2), width + _SPARE_CELLS)))
    as_it_is = {"dtype": object, "na_filter": False, "skip_blank_lines": False, "header": None}
    try:
        source = io.BytesIO(f"{first}\n".encode() + body)
        frame = pd.read_csv(source, sep=delimiter, skipinitialspace=True, **as_it_is)
    except pd.errors.ParserError as error:
        row = int(found[1]) if (found := re.search(r"(?:line|row) (\d+)", str(error))) else 0
        if "EOF inside string" in str(error):
            raise InputError(f"line {start + row}: a quote is left open.") from error
        raise InputError(_too_many_cells(start + row - 1, delimiter)) from error
    columns = [Column.of(x.to_numpy()[1:]) for _, x in frame.items()]
    lengths = np.ones(len(frame) - 1, int)
    if len(breaks) - body.endswith(b"\n") >= len(lengths) > 0:  # A quoted cell holds a line break.
        lengths += frame.iloc[1:].map(lambda x: str(x).count("\n")).sum(axis=1).to_numpy()
    return columns, start + 1 + np.cumsum(lengths) - lengths


def _too_many_cells(line: int, delimiter: str) -> str:
    return f"line {line} has more cells than the header. Quote any cell that holds {delimiter!r}."


def _encoding_of(content: bytes) -> str:
    matches = charset_normalizer.from_bytes(
        content, threshold=math.inf, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    )
    for encoding in _ENCODINGS:
        if any(encoding in match.could_be_from_charset for match in matches):
            return encoding
    raise InputError(f"{NOT_A_TABLE} For text in another encoding, give encoding= (--encoding).")


def _split(line: str, delimiter: str) -> list[str]:
    with contextlib.suppress(csv.Error):  # With the wrong delimiter, a cell may be too long.
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        if len(cells) > _MOST_COLUMNS:
            raise InputError(
                f"a line has {len(cells):,} cells, past the limit of {_MOST_COLUMNS:,}."
            )
        return list(map(as_text, cells))
    return []


def write_delimited(path: PathLike, rows: Iterable[Sequence[Any]], delimiter: str = ",") -> None:
    """Text stays text when a spreadsheet opens it."""
    with replacing(path) as file:
        text = io.TextIOWrapper(file, encoding="utf-8-sig", newline="")
        guarded = ([guard(x) if isinstance(x, str) else x for x in row] for row in rows)
        csv.writer(text, delimiter=delimiter).writerows(guarded)
        text.detach()
