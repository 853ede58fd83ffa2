"""The cells of a CSV or TSV file."""

import contextlib
import csv
import io
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import charset_normalizer

from jaxgamma.errors import InputError
from jaxgamma.io.archive import PathLike
from jaxgamma.io.atomic import replacing
from jaxgamma.io.sheet import TITLE_LINES, Sheet, Wanted, as_text, collect, find_header, guard

MAX_BYTES = 2**28
NOT_A_TABLE = "jaxgamma does not read this format. It reads CSV and TSV text, .xlsx and .npz."

_ASSUMED = (
    "it is not UTF-8, so it was read as Windows-1252. If its names look wrong, give encoding= "
    "(--encoding), such as cp1251 or gbk."
)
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
    lines = io.StringIO(text, newline=None)
    top = list(itertools.islice(lines, TITLE_LINES))
    if "\0" in "".join(top):
        raise InputError(NOT_A_TABLE)
    readings = [
        [(f"line {n}", _split(line, x)) for n, line in enumerate(top, 1)] for x in _DELIMITERS
    ]
    header = find_header(readings, wanted)
    start, delimiter = header.row + 1, _DELIMITERS[header.reading]
    reader = csv.reader(
        itertools.chain(top[start:], lines), delimiter=delimiter, skipinitialspace=True
    )

    def rows() -> Iterator[tuple[int, list[str]]]:
        line = start + 1
        try:
            for row in reader:
                yield line, row
                line = start + reader.line_num + 1
        except csv.Error as error:
            raise InputError(f"line {line}: {error}. Is a quote left open?") from error

    sheet = collect(
        header, readings[header.reading][header.row][1], rows(), "line", start, delimiter
    )
    is_in_doubt = is_assumed and encoding == "cp1252" and not text.isascii()
    return sheet._replace(notices=(_ASSUMED,) * is_in_doubt)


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
        return list(
            map(as_text, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
        )
    return []


def write_delimited(path: PathLike, rows: Iterable[Sequence[Any]], delimiter: str = ",") -> None:
    """Text stays text when a spreadsheet opens it."""
    with replacing(path) as file:
        text = io.TextIOWrapper(file, encoding="utf-8-sig", newline="")
        guarded = ([guard(x) if isinstance(x, str) else x for x in row] for row in rows)
        csv.writer(text, delimiter=delimiter).writerows(guarded)
        text.detach()
