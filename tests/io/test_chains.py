"""Matrices, lists of edges and logs, as people keep them."""

import io
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgamma as jg

pytestmark = pytest.mark.filterwarnings("ignore:.*renormalised")

MATRIX = ",good,fair,lost\ngood,0.9167,0.0667,0.0167\nfair,0.1667,0.6667,0.1667\nlost,0,0,1\n"
EDGES = "from,to,prob\nwell,well,0.8\nwell,ill,0.2\nill,well,0.3\nill,ill,0.6\nill,dead,0.1\n"
VISITS = {"a": "door shelf shelf till", "b": "door till", "c": "door shelf till"}
LOG = pd.DataFrame(
    [(who, t, state) for who, path in VISITS.items() for t, state in enumerate(path.split(), 8)],
    columns=["id", "time", "state"],
)


def saved(text, name="chain.csv"):
    Path(name).write_text(text, "utf-8")
    return name


def frame(**options):
    return pd.read_csv(io.StringIO(MATRIX), **options)


def sheet():
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    page = book.create_sheet("matrix")
    for row in ["Yearly moves"], [], [None, None, "To"], [None, None, "good", "fair", "lost"]:
        page.append(row)
    for i, row in enumerate(frame().to_numpy().tolist()):
        page.append(["From" if i == 0 else None, *(x or None for x in row)])
    page.append([None, "Source: a survey"])
    book.save("chain.xlsx")
    return "chain.xlsx"


def chance(chain, start, steps, end):
    return jg.distribution(chain, None, start, steps)[-1, chain.states.index(end)]


@pytest.mark.parametrize(
    "source",
    [
        lambda: saved(MATRIX),
        lambda: saved("from / to" + MATRIX),
        lambda: saved("state" + MATRIX.replace("lost,0,0,1\n", "")),
        lambda: saved(MATRIX[1:]),  # As R's write.table leaves it.
        lambda: saved(
            "A title\n\n" + MATRIX.replace(",", ";").replace(".", ",").replace("0;", "-;")
        ),
        lambda: saved((100 * frame(index_col=0)).iloc[::-1, [1, 2, 0]].round(2).to_csv()),
        frame,
        lambda: frame(index_col=0),
        lambda: frame(index_col=0).rename_axis("from"),
        lambda: pl.read_csv(io.StringIO(MATRIX)),
        sheet,
    ],
)
def test_a_matrix_however_it_is_kept(source):
    assert_allclose(chance(jg.load(source()), "good", 5, "lost"), 0.1450229721)


def test_states_that_are_numbers():
    rows = pd.DataFrame([[0.25, 0.75], [1, 0]])
    for source in rows, saved(rows.to_csv()), pd.read_csv(io.StringIO(rows.to_csv())):
        assert_array_equal(jg.load(source).transition[:, 0], rows)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (frame(index_col=0).T.to_csv(), "Transpose"),
        (",a,b\na,90,20\nb,10,80\n", "Transpose"),
        (",a,b\na,11,3\nb,4,40\n", "look like counts"),
        (",a,b\na,0.5,0.4\nb,0,1\n", r"line 2 \(state 'a'\).*sum to 0.9"),
        (",a,b\na,0.5,0.5\nb,0,0\n", "line 3 .*leave its row out"),
        (",a,b\na,0.5,0.5\nb,x1,1\n", "line 3 .*in column 'a', the cell 'x1' is not a number"),
        (",a,b\na,0.5,0.5\na,0,1\n", "'a' has 2 rows"),
        (",a,b\na,0.5,0.5\nB,0,1\n", "looks like the state 'B'"),
        ("0.9,0.1\n0.2,0.8\n", "along the top and down the side"),
        ("1,0\n0,1\n", "along the top and down the side"),
        (EDGES + "well,ill,1\n", "line 2 .*sum to 2.*needs a column action"),
        ("from,to,prob,cost\na,a,1,5\n", "one of 'cost' as the reward"),
        ("from,to,prob,reward\na,a,1,5\n", "no discount"),
        (LOG.to_csv(index=False), "from_log"),
    ],
)
def test_what_is_refused(text, cause):
    with pytest.raises(ValueError, match=cause):
        jg.load(saved(text))


def test_a_list_of_edges_is_a_chain():
    for text in EDGES, pd.read_csv(io.StringIO(EDGES)).to_csv():
        assert_allclose(chance(jg.load(saved(text)), "well", 5, "dead"), 0.11016)
    with pytest.raises(ValueError, match=r"does not read \.mat files"):
        jg.load(saved("MATLAB", "chain.mat"))


@pytest.mark.parametrize(
    "times",
    [
        LOG["time"],
        LOG["time"] / 8,
        LOG["time"] + 2**62,
        pd.to_datetime(LOG["time"], unit="D"),
        pd.to_datetime(LOG["time"], unit="h", utc=True),
    ],
)
def test_a_log_in_any_order(times):
    shuffled = LOG.assign(time=times).sample(frac=1, random_state=0)
    for source in shuffled, saved(shuffled.to_csv(index=False)):
        chain = jg.from_log(source)
        assert chain.states == ("door", "shelf", "till")
        assert_allclose(chance(chain, "door", 2, "till"), 7 / 9)


def test_a_log_with_actions_and_rewards():
    text = "id,time,state,action,reward\n1,1,a,go,1\n1,2,a,go,3\n1,3,b,rest,5\n1,4,a,,\n"
    mdp = jg.from_log(saved(text), discount=0.5)
    assert mdp.available.tolist() == [[True, False], [False, True]]
    assert_allclose(jg.solve(mdp).utility, [5.2, 7.6])


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("1,1,a\n2,1,a\n1,1.0,b\n", "line 4 .*line 2 has the same id"),
        ("1,03/04/2024,a\n1,04/04/2024,b\n", "line 2 .*ISO date"),
        ("1,2024-01-01,a\n1,2024-01-02T00:00Z,b\n", "time zone"),
        ("1,1,a\n1,2,\n", "line 3 .*state is empty"),
        ("1,1,a\n2,1,b\n", "no step"),
    ],
)
def test_a_bad_log(rows, cause):
    with pytest.raises(ValueError, match=cause):
        jg.from_log(saved("id,time,state\n" + rows))


def test_utf_8_is_never_taken_for_another_encoding():
    for name in "Ã©", "§¶†‡•", "→", "状態", "é", "Ω±µ²":
        assert jg.load(saved(f"from,to,prob\n{name},{name},1\n")).states == (name,)


@pytest.mark.parametrize("cells", ["10,90,100\nB,80,20,100", "10%,90%,100%\nB,80%,20%,100%"])
def test_a_column_of_totals_is_not_a_state(cells, tmp_path):
    (path := tmp_path / "matrix.csv").write_text(f",B,A,Total\nA,{cells}\n")
    with pytest.warns(UserWarning, match="ignored the column of totals 'Total'"):
        np.testing.assert_allclose(jg.load(path).transition[:, 0], [[0.9, 0.1], [0.2, 0.8]])


def test_a_row_with_no_column_is_noticed(tmp_path):
    (path := tmp_path / "matrix.csv").write_text(",A,B\nA,0.9,0.1\nB,0.5,0.5\nAverage,0.7,0.3\n")
    with pytest.warns(UserWarning, match="a row but no column, so nothing enters them: 'Average'"):
        jg.load(path)


def test_months_in_a_log_are_ordered_or_refused(tmp_path):
    path, log = tmp_path / "log.csv", "id,time,state\n1,{},c\n1,{},a\n1,{},b\n"
    path.write_text(log.format("2024-01", "2023-11", "2023-12"))
    assert jg.from_log(path).states == ("a", "b", "c")
    path.write_text(log.format("01.2024", "11.2023", "12.2023"))
    with pytest.raises(ValueError, match="neither a plain number nor an ISO date"):
        jg.from_log(path)
