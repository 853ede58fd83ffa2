import json

import numpy as np
import pytest

from jaxgamma.runtime.backend import host
from jaxgamma.verification.run.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from jaxgamma.verification.run.counts import Counts, Shortlist, Tally, spread
from jaxgamma.verification.run.coverage import Coverage, Properties

VERDICT = np.array([0, 2, 1, 0, 3, 0, 2, 1, 2, 0])
RATIO = np.array([0.5, np.nan, np.inf, 0.9, np.nan, 0.5, np.nan, 3, np.nan, 0.1])
ARGUMENTS, PRINTS = {"--seed": 0}, {"c": {"statement": "", "figures": [1.0]}}


def counts(start, stop):
    index, verdict, ratio = np.arange(start, stop), VERDICT[start:stop], RATIO[start:stop]
    traits = Properties({"odd": index % 2 == 1}, {"reward": np.stack([-index, index], 1)}, None)
    with host():
        tally = Tally.sums(index, index >= 0, verdict, ratio)
        coverage = Coverage.sums(index, index >= 0, verdict, traits, ("odd",))
    return Counts(
        stop - start,
        {"f": 0},
        {"c": Tally.of(tally)},
        {"c": {"0": Coverage.of(stop, coverage)}},
        {"c": {"0/dense": Shortlist.of(2, index, verdict, ratio, False)}},
    )


@pytest.mark.parametrize("cut", range(1, 10))
def test_counts_do_not_depend_on_where_a_run_was_cut(cut, tmp_path):
    write_checkpoint(tmp_path / "kept", Checkpoint(ARGUMENTS, counts(cut, 10), PRINTS))
    whole = read_checkpoint(tmp_path / "kept", ARGUMENTS).counts + counts(0, cut)
    assert whole == counts(0, 10)
    assert spread(whole.shortlists["c"]) == [2, 7, 3, 0, 1, 6, 4]
    covered = whole.coverage["c"]["0"]
    assert (covered.counts["paper_setting"], covered.counts["extensions"]) == (2, 4)
    assert (covered.drawn, covered.first_violation) == ({"reward": [-9, 9]}, 2)


def test_a_shortlist_is_spread_over_parts_and_families():
    lists = {
        f"{part}/{family}": Shortlist(4, undecided=(part + i, part + i + 2, part + i + 4))
        for part in (0, 100)
        for i, family in enumerate(("dense", "edge"))
    }
    assert sorted(spread(lists)) == [0, 1, 100, 101]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda text: text[:-9], "not a whole checkpoint"),
        (lambda text: "[1]", "not a whole checkpoint"),
        (lambda text: json.dumps({"format_version": 1, "claims": {}}), "not a whole checkpoint"),
        (lambda text: text.replace('version": 2', 'version": 3'), "format version 3"),
        (lambda text: text.replace('seed": 0', 'seed": 4'), "made with --seed 4, not 0"),
    ],
)
def test_other_files_are_refused(spoil, cause, tmp_path):
    path = tmp_path / "kept"
    write_checkpoint(path, Checkpoint(ARGUMENTS, counts(0, 10), PRINTS))
    path.write_text(spoil(path.read_text()))
    with pytest.raises(ValueError, match=cause):
        read_checkpoint(path, ARGUMENTS)


def test_a_claim_that_starts_again_keeps_nothing_but_its_old_tally():
    both = counts(0, 10) + Counts(tallies={"d": counts(0, 10).tallies["c"]}, seconds=2.0)
    again = both.starting_again(["c"])
    assert (again.tallied("c"), again.covered("c"), again.shortlists) == (0, 0, {})
    assert (again.tallied("d"), again.seconds) == (10, 2.0)
    assert again.superseded == {"c": (both.tallies["c"],)}
