"""Numbers and tables as text or HTML. Whatever a user's names hold stays text."""

import decimal
import html
import operator
from collections.abc import Sequence

Rows = Sequence[Sequence[str]]


def printable(text: str) -> str:
    """`text` with its control characters spelled out, so that a terminal shows them."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def round_up(bound: float) -> float:
    """To two digits, so that what is printed is still a bound."""
    with decimal.localcontext(prec=2, rounding=decimal.ROUND_CEILING):
        return float(+decimal.Decimal(float(bound)))


def text_table(rows: Rows, left: int = 1) -> str:
    """The first row is the header. The columns after the first `left` are numbers."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligns = [str.ljust if i < left else str.rjust for i in range(len(widths))]
    padded = (map(operator.call, aligns, row, widths) for row in rows)
    return "\n".join("  ".join(cells).rstrip() for cells in padded)


def html_table(rows: Rows, caption: str) -> str:
    """For Jupyter, which is told not to read mathematics into it."""
    body = "".join(
        "<tr>" + "".join(f"<{tag}>{html.escape(printable(c))}</{tag}>" for c in row) + "</tr>"
        for row, tag in zip(rows, ["th", *["td"] * len(rows)], strict=False)
    )
    ignored = "tex2jax_ignore mathjax_ignore"
    return f'<div class="{ignored}"><p>{html.escape(caption)}</p><table>{body}</table></div>'
