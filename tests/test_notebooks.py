"""Run as a script, this file refreshes the notebooks' committed outputs."""

from pathlib import Path

import nbclient
import nbformat
import pytest

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))


def executed(path, **options):
    notebook = nbformat.read(path, as_version=4)
    return nbclient.execute(notebook, coalesce_streams=True, record_timing=False, **options)


def outputs(notebook):
    return [[output.output_type for output in cell.get("outputs", [])] for cell in notebook.cells]


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_shows_what_is_committed(path, tmp_path):
    committed, fresh = nbformat.read(path, as_version=4), executed(path, cwd=tmp_path)
    assert list(map(set, outputs(fresh))) == list(map(set, outputs(committed)))


def test_the_notebooks_are_small():
    assert 0 < sum(path.stat().st_size for path in NOTEBOOKS) < 3e6


if __name__ == "__main__":
    for path in NOTEBOOKS:
        nbformat.write(executed(path), path)
