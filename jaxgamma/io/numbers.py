"""Numbers as people type them and spreadsheets save them."""

import contextlib
import re
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from jaxgamma.errors import InputError

_EITHER_WAY = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}%?")  # 1,234 or 1.234
_SPACES = re.compile(r"(?<=\d)[\s'’](?=\d{3}(?!\d))|\s+(?=%)")
_PLAIN = re.compile(r"[+-]?(?:\d+\.?(\d*)|\.(\d+))([eE][+-]?\d+)?", re.ASCII)
_GROUPED = {
    mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}(\{other}\d{{3}})+(\{mark}\d*)?")
    for mark, other in (".,", ",.")
}


class Number(NamedTuple):
    value: float
    slack: float
    """How far rounding to the digits typed could have moved it; 0 for what looks exact."""


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark that the cells show to be the decimal one. A cell such as 1,200 shows nothing."""
    for cell in (x for x in cells if "." in x or "," in x):
        marks, digits = re.findall("[.,]", cell), re.sub(r"[^\d.,%eE]", "", cell)
        if marks.count(marks[-1]) == 1 and not _EITHER_WAY.fullmatch(digits):
            return marks[-1]
    return None


def currencies_in(cells: Iterable[str]) -> set[str]:
    return {c for c in set("".join(cells)) if unicodedata.category(c) == "Sc"}


def parse_plain(cells: list[str], mark: str | None) -> np.ndarray | None:
    """All the cells at once, if Python reads each as it was meant. Otherwise None."""
    allowed = b"0123456789+-eE" + b"." * (mark == ".")
    if not "".join(cells).encode().translate(None, allowed):
        with contextlib.suppress(ValueError):
            values = np.array(cells, object).astype(float)
            return values if np.isfinite(values).all() else None
    return None


def parse(cell: str, mark: str | None) -> Number:
    """Also takes 1/3, 25%, 1,234.5, (2) for −2, and -inf."""
    text = _SPACES.sub("", cell.replace("−", "-")).strip()
    if text.lower() in ("-inf", "-infinity", "-∞"):
        return Number(float("-inf"), 0)
    if fraction := re.fullmatch(r"([+-]?\d{1,18}) */ *([1-9]\d{0,17})", text):
        return Number(int(fraction[1]) / int(fraction[2]), 0)
    text = re.sub(r"^\((.*)\)$", r"-\1", text)
    text, shift = (text[:-1], 2) if text.endswith("%") else (text, 0)
    if mark is None and re.search("[.,]", text):
        raise InputError("could have a decimal or a thousands mark. Add a digit, or drop the mark")
    if mark and _GROUPED[mark].fullmatch(text):
        text = text.replace("," if mark == "." else ".", "")
    if mark == ",":
        text = text.translate(str.maketrans(",.", ".,"))
    plain = _PLAIN.fullmatch(text)
    if not plain or abs(float(text)) == float("inf"):
        with_mark = f" with the file's decimal mark {mark or '.'!r}"
        raise InputError(f"is not a number{with_mark if re.search('[.,]', text) else ''}")
    digits = len(plain[1] or plain[2] or "") + shift - int((plain[3] or "e0")[1:6])
    # 0.5 is exact, 0.33 was rounded, and 0.166 may have been cut short.
    slack = 0.0 if digits < 2 else 0.005 if digits == 2 else 10.0**-digits
    return Number(float(text) / 10**shift, slack)
