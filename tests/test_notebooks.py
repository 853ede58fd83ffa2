from pathlib import Path

import nbclient
import nbformat
import pytest

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))


def outputs(notebook):
    return [[output.output_type for output in cell.get("outputs", [])] for cell in notebook.cells]


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_shows_what_is_committed(path, tmp_path):
    committed, fresh = (nbformat.read(path, as_version=4) for _ in range(2))
    nbclient.execute(fresh, cwd=tmp_path, coalesce_streams=True)
    assert list(map(set, outputs(fresh))) == list(map(set, outputs(committed)))


def test_the_notebooks_are_small():
    assert 0 < sum(path.stat().st_size for path in NOTEBOOKS) < 3e6
