"""The examples in the README and the manual run, and print what the page says that they print.

A `text` block directly after a `python` block is its output. A `console` block holds a command and
its output. Run as a script, this file writes the outputs that have changed into the pages.
"""

import contextlib
import io
import math
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import jaxgamma as jg

ROOT = Path(__file__).parents[1]
EXAMPLE = re.compile(
    r"```python\n(?P<code>.*?)```\n(?:\n```text\n(?P<text>.*?)```\n)?"
    r"|```console\n\$ (?P<command>jaxgamma[^\n]*)\n(?P<console>.*?)```\n",
    re.DOTALL,
)
NUMBER = re.compile(r"(?<![\w-])-?\d[\d,]*\.?\d*(?:e[-+]?\d+)?")
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [page for page in PAGES if EXAMPLE.search(page.read_text("utf-8"))]


def run_examples(page):
    """Each example on the page, with what it really prints."""
    variables = {}
    for example in EXAMPLE.finditer(page.read_text("utf-8")):
        if example["command"]:
            command = [sys.executable, "-m", *example["command"].split()]
            printed = subprocess.run(
                command, capture_output=True, check=True, encoding="utf-8"
            ).stdout
        else:
            with contextlib.redirect_stdout(io.StringIO()) as output:
                exec(compile(example["code"], str(page), "exec"), variables)
            printed = output.getvalue()
        yield example, "".join(line.rstrip() + "\n" for line in printed.splitlines())


def agrees(example, printed):
    """The words are the same, and so are the numbers, apart from what rounding decides.

    That is an error bound and, in the table of `verify`, the worst errors and a few verdicts.
    """
    shown = example["text"] or example["console"] or ""
    is_table = example["command"] == "jaxgamma verify"
    close = {"rel_tol": 0.02, "abs_tol": 1} if is_table else {"rel_tol": 1e-6, "abs_tol": 1e-9}
    words, numbers = [], []
    for text in shown, printed:
        words.append(re.sub(r"\s|─", "", NUMBER.sub("#", text)))
        numbers.append([float(x.replace(",", "")) for x in NUMBER.findall(text)])
    same_numbers = (math.isclose(*pair, **close) for pair in zip(*numbers, strict=True))
    return words[0] == words[1] and all(same_numbers)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    # The experiments take longest, and only combine functions that have tests of their own.
    [pytest.param(x, marks=[pytest.mark.exhaustive] * (x.stem == "experiments")) for x in PAGES],
    ids=lambda page: page.name,
)
def test_the_examples_print_what_the_page_shows(page):
    for example, printed in run_examples(page):
        assert agrees(example, printed), f"{example[0]}\nnow prints\n\n{printed}"


def test_the_readme_quotes_the_first_lines_of_the_transcript():
    quoted = re.search(r"```text\n(Passed.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)[1]
    assert f"$ jaxgamma verify\n{quoted}" in (ROOT / "docs/verification.md").read_text("utf-8")


def test_a_changed_digit_or_word_is_noticed():
    example = EXAMPLE.match("```python\npass\n```\n\n```text\nOK [182.5] within 3e-13\n```\n")
    assert agrees(example, "OK [182.5] within 5e-13\n")
    assert not agrees(example, "OK [182.6] within 3e-13\n")
    assert not agrees(example, "INVALID [182.5] within 3e-13\n")


def test_the_reference_has_every_public_name():
    reference = (ROOT / "docs/reference.md").read_text("utf-8")
    listed = re.findall(r"^::: jaxgamma\.(\w+)", reference, re.M)
    assert sorted(listed) == sorted([*jg.__all__, "plot"])


def write_outputs(page):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        changed = [pair for pair in run_examples(page) if not agrees(*pair)]
    text = page.read_text("utf-8")
    for example, printed in reversed(changed):
        if example["command"]:
            block = f"```console\n$ {example['command']}\n{printed}```\n"
        else:
            block = f"```python\n{example['code']}```\n\n```text\n{printed}```\n"
        text = text[: example.start()] + block + text[example.end() :]
    page.write_text(text, "utf-8")


if __name__ == "__main__":
    for page in [Path(name).resolve() for name in sys.argv[1:]] or PAGES:
        write_outputs(page)
