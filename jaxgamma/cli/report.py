"""A verification's report as text, Markdown or LaTeX. Most of it is made from the report's JSON."""

import itertools
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rich.console import Console

from jaxgamma.cli.output import WIDTH, print_table, print_text
from jaxgamma.io.atomic import replacing
from jaxgamma.model.display import model_rows
from jaxgamma.text import counted, printable
from jaxgamma.verification.claims.check import Verdict
from jaxgamma.verification.claims.statements import AS_PRINTED
from jaxgamma.verification.run.coverage import SHARES, range_text, ranges_text, widest
from jaxgamma.verification.run.report import RATE_BELOW, Report, calls_checked, verdict_rows

Content = dict[str, Any]
Rows = list[tuple[str, ...]]

NOTATION = "M = Σ π·Γ·T and P = Σ π·T for a policy π, S = (I − M)⁻¹, and ρ is the radius of M."
_SCOPE_TITLES = "claim", "hypotheses met", "paper's setting", "extensions", "ρ", "Γ", "R"
SETTING = (
    "The paper's setting has a positive Γ(s,a) and a deterministic policy. The extensions are "
    "Γ(s,a,s'), Γ = 0 or a terminal state, and stochastic policies."
)
_MOST_SHOWN = 8  # Rows of a model.


def coverage_rows(content: Content) -> Rows:
    """Of the instances that met each claim's hypotheses."""
    rows: list[tuple[str, ...]] = [_SCOPE_TITLES]
    for name, c in content["claims"].items():
        counts = c["met"], *(c["among_met"].get(x, 0) for x in ("paper_setting", "extensions"))
        ranges = (range_text(c["ranges_met"], x) for x in ("radius", "discount", "reward"))
        rows.append((name, *(f"{n:,}" for n in counts), *ranges))
    return rows


def statements(content: Content) -> list[str]:
    def remark(name: str, claim: Content) -> str:
        if claim["expected_to_fail"]:
            return " This is expected to be refuted, which does not fail the run."
        needed = claim["among_met"].get("hypothetical_action", 0)
        return f" {needed:,} models needed the hypothetical action." if name == "theorem-4" else ""

    return [f"{name}: {c['statement']}{remark(name, c)}" for name, c in content["claims"].items()]


def provenance(content: Content) -> list[str]:
    """What was drawn, and all that it takes to draw it again."""
    claims = content["claims"]
    sizes = "; ".join(f"{part['instances']:,} of {part['label']}" for part in content["models"])
    shares = ", ".join(f"{share:.0%} {SHARES[x]}" for x, share in content["coverage"].items())
    versions = ", ".join(f"{name} {version}" for name, version in content["versions"].items())
    lines = [
        f"Instances: {sizes}. Seed {content['seed']}.",
        f"Drawn: {ranges_text(widest(*(c['ranges'] for c in claims.values())))}.",
        f"Covered: {shares}.",
        *(_undecided(claims, population) for population in content["populations"]),
        f"Run in {content['dtype']} on {content['device']}, with {versions}.",
    ]
    if (described := min(c["described"] for c in claims.values())) < content["instances"]:
        lines.append(f"The checkpoint kept no coverage, so that is of the last {described:,} only.")
    for name, tallies in content["superseded"].items():
        for old in tallies:
            counts = ", ".join(f"{old[v.name.lower()]:,} {v.name.lower()}" for v in Verdict)
            lines.append(f"{name} has changed, and was started again. Its earlier form: {counts}.")
    return lines


def _undecided(claims: Content, population: str) -> str:
    counts = [c["populations"][population] for c in claims.values()]
    share = max(x["undecided"] / max(sum(x.values()), 1) for x in counts)
    return f"Undecided in the {population} population: at most {share:.2%} for any claim."


def _in_words(names: list[str]) -> str:
    """Such as "Theorems 4, 6 and 7", if all the names are numbered theorems."""
    numbers = [match[1] for name in names if (match := re.fullmatch(r"theorem-(\d)", name))]
    others = [name for name in names if not re.fullmatch(r"theorem-\d", name)]
    if "4" in numbers and "theorem-4-converse" in others:
        others.remove("theorem-4-converse")
    if not others:
        return f"Theorem{'s' * (len(numbers) > 1)} {_listed(numbers)}"
    return _listed([f"Theorem {number}" for number in numbers] + others)


def _listed(items: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def print_verdict(console: Console, content: Content, failures: list[str]) -> None:
    for failure in failures:
        print_text(console, f"FAILED: {failure}.", style="bold red")
    if failures:
        return
    claims, sentences = content["claims"], ["Passed."]
    if held := [name for name, claim in claims.items() if not claim["expected_to_fail"]]:
        sentences.append(f"{_in_words(held)} had no violations.")
    if claims.get(AS_PRINTED, {}).get("violated"):
        sentences.append("Theorem 4 as printed in the paper was refuted, as expected.")
    print_text(console, " ".join(sentences), style="bold green")


def print_counts(console: Console, content: Content) -> None:
    console.print()
    print_table(console, verdict_rows(content["claims"]))
    console.print()
    console.print(f"The run had {counted(content['instances'], 'instance')}.")
    console.print(RATE_BELOW)
    if "theorem-4" in content["claims"]:
        console.print("theorem-4 is the amended theorem. --details prints every statement.")
    for line in _checks_of_the_run(content):
        print_text(console, line)


def _checks_of_the_run(content: Content) -> Iterator[str]:
    caught = content["wrong_variants"]
    yield f"The run caught {sum(caught.values())} of {len(caught)} deliberately wrong variants."
    if routes := content.get("routes"):
        yield calls_checked(routes)


def print_details(console: Console, content: Content) -> None:
    for columns in slice(1, 4), slice(4, None):  # As one table, they would be too wide.
        console.print()
        print_table(console, [(row[0], *row[columns]) for row in coverage_rows(content)])
    speed = f"Speed: {content['instances_per_second']:,.0f} instances a second, without compiling."
    stated = statements(content)
    outcomes = {True: "caught", False: "NOT caught"}
    tried = [f"Wrong variant {x}: {outcomes[y]}." for x, y in content["wrong_variants"].items()]
    for line in ("", SETTING, NOTATION, "", *stated, "", *tried, "", *provenance(content), speed):
        print_text(console, line)


def print_refutations(console: Console, report: Report) -> None:
    """The smallest model met that refutes each claim that was expected to fail."""
    for name, index, why in report._refutations():
        model = report.instance(index, name)[0]
        rows = model_rows(model)
        console.print(f"\nThe smallest model that refutes {name} is instance {index:,}:\n")
        is_small = len(rows) <= 1 + _MOST_SHOWN and _width(rows) <= WIDTH
        if not is_small:
            rows = [rows[0], *_rows_without_a_choice(rows[1:])[:_MOST_SHOWN]]
            rows = [tuple(textwrap.shorten(x, 30, placeholder=" …") for x in row) for row in rows]
        print_table(console, rows, left=(0, 1, 2))
        console.print()
        print_text(console, why)
        if not is_small:
            console.print(
                "Only the states in which all actions are alike are shown. The whole model is"
            )
            print_text(console, _how_to_draw(report, index))


def _width(rows: Rows) -> int:
    return sum(3 + max(map(len, column)) for column in zip(*rows, strict=True)) - 3


def _rows_without_a_choice(rows: Rows) -> Rows:
    by_state = (list(own) for _, own in itertools.groupby(rows, lambda row: row[0]))
    return [row for own in by_state if len({x[2:] for x in own}) == 1 for row in own]


def _how_to_draw(report: Report, index: int) -> str:
    part = next(p for p in report._parts if index < p.start + p.instances)
    stream, index = part.streams[0], index - part.start
    if stream.given is not None:
        return f"model {index % len(stream.given)} of {part.label}."
    size = f"n_states={stream.n_states}, n_actions={stream.n_actions}"
    return f"jg.verify(instances={index + 1}, {size}, seed={report.seed}).instance({index})[0]"


_GREEK = "Gamma", "Omega", "Pi", "alpha", "beta", "gamma", "pi", "rho"
# It needs no package, and no support for Unicode.
_MATHEMATICS = {
    "u^Ω": r"u^\Omega",
    "u^π": r"u^\pi",
    "Rⁿ": r"\mathbf{R}^n",
    "Mᴺ": "M^N",
    "Mᵗ": "M^t",
    "M²": "M^2",
    "ᵀ": "{}^T",
    "⁻¹": "{}^{-1}",
    "*": "{}^*",
    "Σ": r"\sum",
    "→": r"\to",
    "≤": r"\le",
    "·": r"\cdot",
    "…": r"\dots",
    "\\": r"\backslash",
    "−": "-",
    **{c: c for c in "<>|"},
    **{c: f"\\{name}" for c, name in zip("ΓΩΠαβγπρ", _GREEK, strict=True)},
}
_LATEX = {text: f"${symbol}$" for text, symbol in _MATHEMATICS.items()}
_LATEX |= {c: f"\\{c}" for c in "#$%&_{}"} | {c: f"\\{c}{{}}" for c in "^~"}


def write_table(path: Path, content: Content) -> None:
    tables = verdict_rows(content["claims"]), coverage_rows(content)
    notes = [RATE_BELOW, SETTING, NOTATION, *statements(content), *provenance(content)]
    notes += _checks_of_the_run(content)
    blocks = (_latex if path.suffix.lower() == ".tex" else _markdown)(tables, notes)
    with replacing(path) as file:
        file.write(("\n\n".join(blocks) + "\n").encode())


def _markdown(tables: tuple[Rows, ...], notes: list[str]) -> Iterator[str]:
    def plain(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&$~]", r"\\\g<0>", printable(text))

    for header, *rows in tables:
        rule = ["---", *["---:"] * (len(header) - 1)]
        lines = [map(plain, header), rule, *(map(plain, x) for x in rows)]
        yield "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
    yield "\n".join(f"- {plain(note)}" for note in notes)


def _latex(tables: tuple[Rows, ...], notes: list[str]) -> Iterator[str]:
    special = re.compile("|".join(map(re.escape, _LATEX)))

    def plain(text: str) -> str:
        return special.sub(lambda match: _LATEX[match[0]], printable(text)).replace("$$", "${}$")

    for rows in tables:
        header, *body = (" & ".join(map(plain, row)) + r" \\" for row in rows)
        start = rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}"
        yield "\n".join([start, r"\hline", header, r"\hline", *body, r"\hline", r"\end{tabular}"])
    yield "\n".join([r"\begin{itemize}", *(rf"\item {plain(x)}" for x in notes), r"\end{itemize}"])
