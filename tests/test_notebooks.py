"""Run as a script, this file refreshes the notebooks' committed outputs."""

from pathlib import Path

import nbclient
import nbformat
import pytest

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))

# Words of each notebook's text, and what must then be true of its variables at the end.
STATED = {
    "1-cliff": {
        "worth 100, 0 and 50": "np.allclose(utilities[-1], [100, 0, 50])",
        "No constant γ fits": "found.loss < 1e-12 < 1 < losses['constant']",
        "middle path above": "gap.value[1] > gap.value[2] and gap.utility[1] < gap.utility[2]",
        "No choice of γ helps": "(values[:, 1] > values[:, 2]).all()",
        "Γ = 1.2": "np.isclose(best.utility[2], 182.5) and jg.certify(slippery).admissible",
        "a solution at 2.5": "jg.solve(too_eager).status == jg.Status.UNBOUNDED",
    },
    "2-verify": {
        "and is refuted": "report.ok and report['theorem-4-as-printed'].violated > 0",
        "One state is enough": "found.model.n_states == 1",
        "more often when the discounts": "by_spread.violated[4] > 1.2 * by_spread.violated[0]",
        "no such reward exists": "impossible.status == jg.Status.INFEASIBLE",
        "a reward does exist": "seven.loss(possible.mdp) < 1e-18",
        "No counterexample turns": "bounded['regret_bounds_the_loss'].held == 50_000",
    },
    "3-fitting": {
        "has less regret": "regrets['state'] < 0.8 * regrets['constant']",
        "all below 0.9": "discount.max() < 0.9 and abs(found.mdp.discount - discount).max() < 0.05",
        "runs to 1": "fits['constant'].at_edge and fits['constant'].mdp.discount.min() > 0.999",
    },
    "4-economics": {
        "1,010 states\nand 101 actions": "best.q.shape == (1010, 101)",
        "10,000 such economies": "(np.isnan(prices[..., 0]) == (radius >= 1)).sum() == 10_000",
        "just inside": "0.9995 < jg.spectral_radius(hills) < 1 < hills.discount.max()",
        "that is 5.46": "round(supply(0.03, 0.956), 2) == 5.46",
        "r = 0.0313, with a\ncapital of 8.09": (
            "np.allclose([rate, demand(rate)], [0.0313, 8.09], 1e-3)"
        ),
    },
    "5-learning": {
        "estimates grow": "np.median(abs(q[:, -1])) > 10 * np.median(abs(q[:, 2]))",
        "the utility 340": "np.isclose(exact, 340) and abs(np.median(td[:, -1]) / 340 - 1) < 0.1",
        "moves away from its fixed point": "abs(linear['on-policy'][-1]) > 1e6",
        "makes the updates stable": "abs(linear['visits / horizon'][-1]) < 20",
        "the network beats": "held_out['network'] < held_out['constant γ'] - 0.002",
        "no reversal only where": "[x for x, y in shares.items() if y.min() == 0] == [0]",
        "differ by 20%": "shares[0.2].min() > 0.85 * shares[0.2][0]",
    },
    "6-health": {
        "152,282 and lives 21.03": "np.allclose(table.loc['none'], [152_282, 21.03], 1e-4)",
        "it is dominated": "((table.loc['A'] - table.loc['B']) * [1, -1] > 0).all()",
        "73,279, and adding A to it\nbuys one for 125,302": (
            "np.allclose(ratios[1:], [73_279, 125_302], 0, 0.5)"
        ),
        "both treatments to the sick and nothing": "list(best.action[1:3]) == ['both', 'none']",
    },
}


def execute(notebook, **options):
    return nbclient.execute(notebook, coalesce_streams=True, record_timing=False, **options)


def outputs(notebook):
    return [{output.output_type for output in cell.get("outputs", [])} for cell in notebook.cells]


def with_mark(path):
    """The manual's examples cover what the notebooks that compile for longest do."""
    is_long = path.stem != "6-health"
    return pytest.param(path, marks=pytest.mark.exhaustive if is_long else pytest.mark.slow)


@pytest.mark.parametrize("path", list(map(with_mark, NOTEBOOKS)), ids=lambda path: path.stem)
def test_a_notebook_runs_and_bears_out_its_text(path, tmp_path):
    notebook, stated = nbformat.read(path, as_version=4), STATED[path.stem]
    text = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    assert [words for words in stated if words not in text] == []
    committed = outputs(notebook)
    checks = "\n".join(f"assert {check}, {words!r}" for words, check in stated.items())
    notebook.cells.append(nbformat.v4.new_code_cell(checks))
    assert outputs(execute(notebook, cwd=tmp_path))[:-1] == committed


def test_the_notebooks_are_small():
    assert 0 < sum(path.stat().st_size for path in NOTEBOOKS) < 3e6


if __name__ == "__main__":
    for path in NOTEBOOKS:
        nbformat.write(execute(nbformat.read(path, as_version=4)), path)
