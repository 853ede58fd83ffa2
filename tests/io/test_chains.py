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
        ("x,a,b\na,.90,.11\nb,.10,.89\n", "Transpose"),
        (",From a,From b\nTo a,0.5,0.5\nTo b,0.5,0.5\n", "Transpose"),
        (",V1,V2\n1,0.9,0.1\n2,0.3,0.7\n", "'V1', are not those down the side"),
        (",a,b\na,-1,3\nb,1,-3\n", "state='a'.*transpose"),
        (",a,b\na,1.5,-0.5\nb,0,1\n", "line 2 .*'-0.5' is negative"),
        ("0.9,0.1\n0.2,0.8\n0.5,0.5\n", "3 rows of numbers, but 2 columns"),
        ("dry,wet,snow\n0.9,0.1,0\n0.2,0.8,0\n", "must be square"),
        ("from,to,rate,reward\na,b,1,5\n", "a jump or to a unit of time"),
        ("origin,to,prob\na,a,1\n", "'origin', 'to', 'prob'.*columns={'state': 'origin'}"),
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
        ("1,03/04/2024,a\n1,04/03/2024,b\n", "in doubt"),
        ("1,13/04/2024,a\n1,04/13/2024,b\n", "line 3.*not written like"),
        ("1,2023.9,a\n1,2023.10,b\n", "numbers or dates"),
        ("1,31.01,a\n1,01.02,b\n", "numbers or dates"),
        ("1,31012024,a\n1,01022024,b\n", "numbers or dates"),
        ("1,Dec 30,a\n1,Jan 2,b\n", "line 2 .*with its year"),
        ("1,1/2,a\n1,1/3,b\n", "line 2 .*with its year"),
        ("1,1,a\n1,2,b\n1,3,a\n1,6,b\n1,7,a\n", "line 5 .*interval=1 "),
        ("1,2023-12-01,a\n1,2024-01-01,b\n1,2024-02-01,a\n1,2024-04-01,b\n", '"1 month"'),
        ("1,1,Well\n1,2,ill\n1,3,well\n", "line 4 .*looks like the state 'Well'"),
        ("1,2024-01-01,a\n1,2024-01-02T00:00Z,b\n", "time zone"),
        ("1,1,a\n1,2,\n", "no step"),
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


@pytest.mark.parametrize(
    "times",
    [
        "2023-11 2023-12 2024-01",
        "11.2023 12.2023 01.2024",
        "2023/10 2023/11 2023/12",
        "2021/22 2022/23 2023/24",
        "20240130 20240131 20240201",
        "202311 202312 202401",
        "2023Q3 2023Q4 2024Q1",
        "2023/12/30 2024/01/06 2024/01/13",
        "30.12.2023 06.01.2024 13.01.2024",
        "12/30/2023 1/6/2024 1/13/2024",
        "01/01/2024 01/02/2024 01/03/2024",
        "30_Dec_2023 6_Jan_2024 13_Jan_2024",
        "2023-12-31 2024-01-31 2024-02-29",
    ],
)
def test_times_in_their_common_spellings(times):
    a, b, c = (x.replace("_", " ") for x in times.split())
    assert jg.from_log(saved(f"id,time,state\n1,{c},c\n1,{a},a\n1,{b},b\n")).states == (
        "a",
        "b",
        "c",
    )


WEATHER = [[0.9, 0.1], [0.3, 0.7]]


@pytest.mark.filterwarnings("ignore:.*holds no numbers")
@pytest.mark.parametrize(
    ("text", "states"),
    [
        ("dry,wet\n0.9,0.1\n0.3,0.7\n", "dry wet"),
        ("# dry,wet\n0.9,0.1\n0.3,0.7\n", "dry wet"),
        ("dry,0.9,0.1\nwet,0.3,0.7\n", "dry wet"),
        ("0.9,0.1\n0.3,0.7\n", "0 1"),
        ("9.0e-01 1.0e-01\n3.0e-01 7.0e-01\n", "0 1"),
        ("A title\n\n0,9;0,1\n0,3;0,7\n", "0 1"),
        ("0,1\n0.9,0.1\n0.3,0.7\n", "0 1"),
        ("1,0.9,0.1\n2,0.3,0.7\n", "1 2"),
        ("9,1,2\n1,0.9,0.1\n2,0.3,0.7\n", "1 2"),
        (",To A,To B\nFrom A,0.9,0.1\nFrom B,0.3,0.7\n", "A B"),
        ("STATE,DRY,WET\ndry,0.9,0.1\nwet,0.3,0.7\n", "dry wet"),
        (",a,b,Remarks\na,0.9,0.1,from 2019\nb,0.3,0.7,\n", "a b"),
    ],
)
def test_the_shape_says_where_the_names_are(text, states):
    chain = jg.load(saved(text))
    assert chain.states == tuple(states.split())
    assert_allclose(chain.transition[:, 0], WEATHER)


def test_matrices_with_numbers_for_names_or_with_equal_rows():
    text = "0,1,2\n0.2,0.3,0.5\n0.4,0.6,0.0\n0.0,0.7,0.3\n"
    assert_allclose(jg.stationary(jg.load(saved(text))), np.array([7, 14, 5]) / 26)
    for rows in np.full((2, 2), 0.5), np.eye(3)[[1, 0, 2]], np.full((150, 150), 1 / 150):
        np.savetxt("bare.csv", rows, "%.17g", ",")
        assert_allclose(jg.load("bare.csv").transition[:, 0], rows)
    for source in (
        pd.DataFrame(WEATHER, columns=["a", "b"]),
        pl.DataFrame(WEATHER, ["a", "b"], orient="row"),
    ):
        assert_allclose(jg.load(source).transition[:, 0], WEATHER)


@pytest.mark.parametrize(
    ("text", "options", "shares"),
    [
        (",up,down\nup,-1,1\ndown,3,-3\n", {}, 0.75),
        ("from,to,rate\nup,down,1\ndown,up,3\n", {}, 0.75),
        (",up,down\nup,0,1\ndown,3,0\n", {"values": "rates"}, 0.75),
        (",a,b\na,18,2\nb,3,7\n", {"values": "counts"}, 0.75),
        (",a,b,All\na,18,2,20\nb,3,7,10\nAll,21,9,30\n", {"values": "counts"}, 0.75),
        (",up,down\nup,-,1\ndown,3,-\n", {"values": "rates"}, 0.75),
        ("from,to,count\na,a,18\na,b,2\nb,a,3\nb,b,7\n", {}, 0.75),
        (
            "x,y,n\na,b,4\nb,a,1\n",
            {"columns": {"state": "x", "next_state": "y", "probability": "n"}, "values": "rates"},
            0.2,
        ),
    ],
)
def test_rates_and_counts(text, options, shares):
    assert_allclose(jg.stationary(jg.load(saved(text), **options))[0], shares)


def test_markov_chain_gives_the_same_advice():
    with pytest.raises(ValueError, match="Transpose it"):
        jg.markov_chain([[0.9, 0.11], [0.1, 0.89]])
    with pytest.raises(ValueError, match="look rounded"):
        jg.markov_chain(np.full((3, 3), 0.333))


@pytest.mark.parametrize("missing", ["NA", "#N/A", ""])
def test_a_missing_state_breaks_the_sequence(missing):
    states = ["a", "b", missing, "b", "a"]
    text = "id,time,state\n" + "".join(f"1,{t},{x}\n" for t, x in enumerate(states))
    with pytest.warns(UserWarning, match="line 4 has a missing state"):
        assert jg.from_log(saved(text)).transition[:, 0].tolist() == [[0, 1], [1, 0]]


@pytest.mark.filterwarnings("ignore:.*(missing state|empty row)")
@pytest.mark.parametrize(
    "source",
    [
        lambda: ["NA", "b", None, "b", "NA"],
        lambda: pd.Series(["NA", "b", np.nan, "b", "NA"]),
        lambda: pd.Series(
            list("aabb"),
            pd.MultiIndex.from_arrays([[1, 2, 1, 2], [1, 2, 2, 1]], names=["id", "time"]),
        ),
        lambda: pd.Series(list("aab"), pd.to_datetime(["2024-01-03", "2024-01-01", "2024-01-02"])),
        lambda: [["NA", "b"], np.array(["b", "NA"])],
        lambda: pd.DataFrame({"state": ["NA", "b"], "next_state": ["b", "NA"]}),
        lambda: saved("state\na\nb\n\nb\na\n"),
        lambda: saved("id,time,state,next_state\n1,1,a,b\n1,2,b,a\n"),
    ],
)
def test_sequences_and_logs_of_steps(source):
    assert jg.from_log(source()).transition[:, 0].tolist() == [[0, 1], [1, 0]]


def test_titles_gaps_and_unused_cells_of_a_log():
    path = saved("who,when,where,reward\n1,1,a,0\n1,2,b,0\n1,3,a,\n1,6,a,0\n1,7,b,9\n")
    with pytest.raises(ValueError, match=r"'who', 'when', 'where'.*columns="):
        jg.from_log(path)
    with pytest.raises(ValueError, match="no column id, time"):
        jg.from_log(path, columns={"state": "where"})
    columns = {"id": "who", "time": "when", "state": "where"}
    with pytest.warns(
        UserWarning, match="left out 1 longer gap|line 6 has an unused reward"
    ) as said:
        chain = jg.from_log(path, columns=columns, interval=1)
    assert (len(said), chain.transition[0, 0].tolist()) == (2, [0, 1])
    log = pd.DataFrame({"id": 1, "time": [1, 2, 3, 6, 7], "state": list("abaab")})
    assert_allclose(jg.from_log(log, interval="any").transition[0, 0], [1 / 3, 2 / 3])


@pytest.mark.parametrize(("name", "encoding"), [("сухо", "cp1251"), ("晴天", "gbk")])
def test_another_encoding(name, encoding):
    Path("chain.csv").write_bytes(f"from,to,prob\n{name},{name},1\n".encode(encoding))
    assert jg.load("chain.csv", encoding=encoding).states == (name,)
    with pytest.warns(UserWarning, match="read as Windows-1252"):
        jg.load("chain.csv")
