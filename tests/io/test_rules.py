"""The rules by which times, totals and the logs of agents are read."""

import ast
import datetime
import re

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import jaxgamma as jg

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def saved(tmp_path):
    def save(*lines):
        (path := tmp_path / "file.csv").write_text("\n".join(lines) + "\n", "utf-8")
        return path

    return save


def as_advised(call, source, choice=0, **options):
    """The result of a call that is refused, after doing once what its message says."""
    with pytest.raises(jg.InputError) as refusal:
        call(source, **options)
    offered = re.findall(r"columns=(\{[^}]*\})", str(refusal.value))[choice]
    return call(source, **options | {"columns": ast.literal_eval(offered)})


FORMATS = (
    "%Y-%m-%d %H:%M",
    "%a %d/%m/%Y %H:%M",
    "%H:%M %d.%m.%Y",
    "%d/%m/%YT%H:%M",
    "%d. %m. %Y %H:%M",
    "%m/%d/%y %I:%M %p",
    "%d %b %Y %H:%M",
    "%b %d, %Y %I:%M %p",
    "%d.%m.%y %H:%M",
    "%Y/%m/%d %H:%M",
    "%Y-%m-%dT%H:%M%z",
    "%Y-%m-%d %H:%M UTC%z",
    "%d/%m/%Y %H:%M:%S %z",
)


@pytest.mark.parametrize("pattern", FORMATS)
@pytest.mark.parametrize("seed", range(3))
def test_one_log_in_any_format_zone_and_order_gives_one_chain_or_a_refusal(saved, pattern, seed):
    rng, count = np.random.default_rng(seed), [8, 60, 400][seed]
    states = rng.permutation(np.arange(count) % 3)
    hours = np.cumsum(rng.integers(1, 40, count))
    start = datetime.datetime(2023, 12, 3, tzinfo=datetime.UTC)
    times = [start + datetime.timedelta(hours=int(x)) for x in hours]
    if "%z" in pattern:
        offsets = (datetime.timedelta(minutes=30 * int(x)) for x in rng.integers(-20, 20, count))
        times = [t.astimezone(datetime.timezone(x)) for t, x in zip(times, offsets, strict=True)]
    rows = (f'"{times[i]:{pattern}}",{states[i]}' for i in rng.permutation(count))
    path = saved("time,state", *rows)
    counts = np.zeros((3, 3))
    np.add.at(counts, (states[:-1], states[1:]), 1)
    try:
        found = jg.from_log(path, interval="any")
    except jg.InputError:
        with pytest.raises(jg.InputError, match="time_format="):
            jg.from_log(path, interval="any")
        assert count < 400 or "%y" in pattern
        found = jg.from_log(path, interval="any", time_format=pattern)
    assert_allclose(found.transition[:, 0], counts / counts.sum(1, keepdims=True))


@pytest.mark.parametrize(
    ("times", "pattern"),
    [
        (["15/03/73", "20/07/74", "28/02/77"], None),
        ([f"2024-06-03 {x}:00" for x in ("10:40 UTC+02", "09:10 UTC+00", "08:20 UTC-04")], None),
        (["2024-01-28 12:30am", "2024-01-28 01:30am", "2024-01-28 09:00am"], None),
        (["1/28/2024 12:30 am", "1/28/2024 1:30 am", "1/28/2024 9:00 am"], None),
        (["15/03/67", "20/07/68", "28/02/69"], ""),
        (["2024-06-03 10:40 EDT", "2024-06-03 09:10 PDT", "2024-06-03 13:20 EDT"], ""),
        (["112023", "122023", "012024"], "%m%Y"),
        (["112023", "122023", "12024"], "%m%Y"),
        (["30112024", "1122024", "2122024"], "%d%m%Y"),
        (["300124", "310124", "010224"], "%d%m%y"),
        (["11.23", "12.23", "01.24"], "%m.%y"),
    ],
)
def test_short_dates_and_zones_are_in_order_or_refused(saved, times, pattern):
    path = saved("time,state", *(f"{t},{s}" for t, s in zip(times[::-1], "cba", strict=True)))
    if pattern is not None:
        with pytest.raises(jg.InputError, match="time_format="):
            jg.from_log(path, interval="any")
    if pattern != "":
        found = jg.from_log(path, interval="any", time_format=pattern, states=list("abc"))
        assert found.transition[:, 0].argmax(1).tolist() == [1, 2, 2]


def test_times_in_a_frame_mean_what_they_do_in_a_file():
    days, states = pd.date_range("2024-01-01", periods=3)[::-1], list("cba")
    night = (datetime.datetime(2024, 10, 27, hour) for hour in (1, 3))
    autumn = pl.datetime_range(*night, "1h", time_zone="Europe/Berlin", eager=True)
    weeks = pd.period_range("2024-01-01", periods=3, freq="W")[::-1]
    durations = [datetime.timedelta(d) for d in (2, 1, 0)]
    for frame, interval in (
        (pd.DataFrame({"state": states}, days.date), "1 day"),
        (pd.DataFrame({"state": states}, weeks), "1 week"),
        (pd.DataFrame({"state": states, "time": days - days[2]}), pd.Timedelta("1D")),
        (pl.DataFrame({"state": states, "time": durations}), "1 day"),
        (pl.DataFrame({"state": states, "time": autumn[:3][::-1]}), "1 hour"),
        (pd.DataFrame({"state": states, "time": 1.7e9 + 0.1 * np.arange(3)[::-1]}), 0.1),
    ):
        found = jg.from_log(frame, interval=interval, states=list("abc"))
        assert found.transition[:, 0].argmax(1).tolist() == [1, 2, 2]
    huge = pl.DataFrame({"state": [2**53, 2**53 + 1, None, 2**53]})
    assert jg.from_log(huge).n_states == 2


@pytest.mark.parametrize(
    "lines",
    [
        ("von,a,b,Gesamt", "a,5,5,10", "b,2,6,8", "Gesamt,7,11,18"),
        (",N,a,b", "Total:,18,7,11", "a,10,5,5", "b,8,2,6"),
        (",a,b,N", "a,5,5,10", "b,2,6,8"),
        (",a,b", "a,5,5", "b,2,6", "Σ,7,11"),
        (",a,b,Total", "a,5,5,10", "b,2,6,8", "Total,7,11,"),
    ],
)
def test_totals_are_known_by_their_sums(saved, lines):
    found = jg.load(saved(*lines), values="counts")
    assert_allclose(found.transition[:, 0], [[0.5, 0.5], [0.25, 0.75]])


def test_a_single_row_may_have_totals(saved):
    found = jg.load(saved(",a,b,Total", "a,5,5,10", "Total,5,5,10"), values="counts")
    assert_allclose(found.transition[:, 0], [[0.5, 0.5], [0, 1]])


def test_a_matrix_is_not_taken_for_a_table_with_no_header(saved):
    titles = "Transition matrix 2024", "Source: survey 2023"
    assert jg.load(saved(*titles, ",a,b", "a,0.5,0.5", "b,0,1")).states == ("a", "b")


@pytest.mark.parametrize("top", ["0.5,-,0.5", "-,0.5,0.5", "1,–,–"])
@pytest.mark.parametrize("second", ["0.5,-,0.5", "-,0.5,0.5"])
def test_a_dash_in_a_matrix_with_no_names_is_a_zero(saved, top, second):
    rows = top, second, "-,-,1"
    expected = [list(map(float, re.sub("[-–]", "0", row).split(","))) for row in rows]
    assert_allclose(jg.load(saved(*rows)).transition[:, 0], expected)


def test_a_state_whose_numbers_add_up_by_chance_is_kept(saved):
    assert jg.load(saved(",a,b,c", "a,1,1,2", "b,2,1,3", "c,1,4,5"), values="counts").n_states == 3
    rows = "a,1,1,0,2", "b,0,1,1,2", "c,1,2,1,4"
    found = jg.load(saved(",a,b,c,Total", *rows), values="counts")
    assert_allclose(found.transition[2, 0], [0.25, 0.5, 0.25])
    assert_allclose(jg.load(saved(",a,b,Total", "a,.5,.5,1", "b,.5,.5,1")).transition, 0.5)
    for zero in "0", "":
        rows = f"a,{zero},1,1", f"b,1,{zero},1", f"c,1,1,{zero}"
        assert jg.load(saved(",a,b,c", *rows), values="counts").n_states == 3
    assert jg.load(saved(",a,b,c", "a,.25,.25,.5", "b,.1,.4,.5")).n_states == 3


def test_the_last_step_of_an_episode_keeps_its_reward(saved):
    path = saved("id,time,state,action,reward,terminated", "0,0,a,go,0,False", "0,1,b,go,1,True")
    assert_allclose(jg.evaluate(jg.from_log(path, discount=0.9)), [0.9, 1])


def test_an_end_counts_in_a_log_with_no_actions(saved):
    path = saved("id,time,state,terminated", "1,1,a,0", "1,2,b,1", "2,1,b,0", "2,2,a,0")
    mdp = jg.from_log(path).replace(reward=1.0)
    assert_allclose(jg.evaluate(mdp), [4, 3])


def test_following_a_message_once_is_enough(saved):
    path = saved("state,action,reward,next_state,done", "a,go,1,b,True", "b,go,0,a,False")
    for choice, expected in enumerate([[1, 0.9], [1 / 0.19, 0.9 / 0.19]]):
        assert_allclose(jg.evaluate(as_advised(jg.from_log, path, choice, discount=0.9)), expected)
    with pytest.raises(jg.InputError, match="this is a log"):
        as_advised(jg.load, path)
    path = saved("from,to,low,high", "a,b,1,1", "b,a,1,1")
    assert as_advised(jg.load, path, columns={"probability": "low"}).n_states == 2
    assert as_advised(jg.from_log, saved("time,state,note", "1,a,x", "2,b,y"), -1).n_states == 2
    rows = "(0 0),go,(0 1),1", "(0 1),go,(0 0),1"
    with pytest.raises(jg.InputError, match="header is missing") as refusal:
        jg.load(saved(*rows))
    assert jg.load(saved(str(refusal.value).split()[-1][:-1], *rows)).states == ("(0 0)", "(0 1)")


@pytest.mark.parametrize(
    ("read", "lines", "words"),
    [
        (jg.from_log, ("time,state,action", "1,a,NA", "2,b,go"), "line 2.*action is missing"),
        (jg.from_log, ("state,next_state,terminated", "a,b,2", "a,b,0"), "line 2.*true, false"),
        (jg.load, ("to_from,a,b,c", "a,0,1,0", "b,0,0,1", "c,1,0,0"), "Transpose it"),
        (jg.from_log, ("id,time,state", "1,1,a", "NULL,2,b"), "line 3.*id is missing"),
        (jg.load, ("to\\from,a,b,c", "a,0,1,0", "b,0,0,1", "c,1,0,0"), "Transpose it"),
        (jg.load, ("s,a,r,sp", "0,1,0.5,1", "1,0,0,0"), "give from_log columns="),
        (jg.load, ("from,to,prob", '"a\nb",c,1', "c,c,x"), "line 4.*not a number"),
        (jg.load, ("1," * 20_000,), "20,001 cells"),
    ],
)
def test_refusals_name_the_place_and_the_cause(saved, read, lines, words):
    with pytest.raises(jg.InputError, match=words):
        read(saved(*lines))


def test_a_table_of_dicts_may_have_tuples_for_states():
    table = {(0, 0): {"go": [(1.0, (0, 1), 2, False)]}, (0, 1): {"go": [(1.0, (0, 1), 1, True)]}}
    mdp = jg.from_gymnasium(table, 0.5)
    assert (mdp.states, jg.evaluate(mdp).tolist()) == (("(0, 0)", "(0, 1)"), [2.5, 1])
    with pytest.raises(jg.InputError, match="probability, next_state, reward, terminated"):
        jg.from_gymnasium({0: {0: [(1.0, 0, 1)]}}, 0.5)


def test_decimal_commas_are_not_taken_for_the_delimiter(saved):
    path = saved("from;a;b;c", "a;0,75;0,125;0,125", "b;0,25;0,5;0,25", "c;0,5;0,25;0,25")
    assert_allclose(jg.load(path).transition[0, 0], [0.75, 0.125, 0.125])
