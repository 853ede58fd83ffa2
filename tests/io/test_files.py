import os
import zipfile

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgamma as jg
from jaxgamma.io import archive, delimited

HEADER = "state,action,next_state,probability,reward,discount\n"
CLEAN = HEADER + "NA,go,007,0.25,-8,0.9\nNA,go,été,0.75,1200.5,1.5\n007,stay,007,1,2,0.5\n"


@pytest.fixture
def load(tmp_path):
    def loaded(text, **options):
        (tmp_path / "model.csv").write_bytes(text.encode() if isinstance(text, str) else text)
        return jg.load(tmp_path / "model.csv", **options)

    return loaded


def assert_same(a, b):
    jax.tree.map(assert_array_equal, a, b)


def test_what_a_table_means(load):
    mdp = load(CLEAN)
    assert (mdp.states, mdp.actions) == (("NA", "007", "été"), ("go", "stay"))
    assert mdp.terminal.tolist() == [False, False, True]
    assert mdp.available.tolist() == [[True, False], [False, True], [True, False]]
    assert_allclose(jg.evaluate(mdp, [0, 1, 0]), [0.25 * (-8 + 0.9 * 4) + 0.75 * 1200.5, 4, 0])
    assert_allclose(load(CLEAN, discount=0.75).discount[:2], 0.75)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
        CLEAN.replace(",", "\t"),
        CLEAN.encode("cp1252"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace("-8", "($8)").replace("1200.5", '"$1,200.50"').replace(",2,", ",$ 2,"),
        CLEAN.replace(",", " , "),
        "My model,,\n\n" + CLEAN.replace("\n", "\n,,,,,\n\n"),
        CLEAN.replace("next_state", "Next State").replace("reward", " REWARD"),
        "\n".join(",".join(line.split(",")[::-1]) for line in CLEAN.split()),
        CLEAN.replace("0.25", "1/4")
        .replace("0.75", "75%")
        .replace("-8", "−8")
        .replace("1200.5", '"1,200.5"'),
        CLEAN.replace("007,stay,007,1,2", "007,stay,007,0.5,1,0.5\n007,stay,007,0.5,3"),
    ],
)
def test_a_table_as_people_save_it(load, text):
    assert_same(load(text), load(CLEAN))


def test_rounded_probabilities_are_renormalised_with_a_notice(load):
    with pytest.warns(UserWarning, match="renormalised.*line 2.*0.999"):
        mdp = load(HEADER + "".join(f"a,go,{t},0.333,3,0.9\n" for t in "abc"))
    assert_allclose(mdp.transition[0, 0], 1 / 3)
    assert_allclose(mdp.reward[0, 0], 3)


@pytest.mark.parametrize(
    ("state", "slip"),
    [
        ("home", "Home"),
        ("at home", "at  home"),
        ("at home", "AtHome"),
        ("a b", "a\u00a0b"),
        ("1", "1.0"),
    ],
)
def test_a_slip_that_would_make_a_terminal_state_is_refused(load, state, slip):
    with pytest.raises(
        ValueError, match=f"line 2 .*has no rows, but looks like the state '{state}'"
    ):
        load(HEADER + f"{state},go,{slip},1,3,0.9\n")


def test_leading_zeros_may_be_meant(load):
    with pytest.warns(UserWarning, match="Did you mean '01'"):
        assert load(HEADER + "01,go,001,1,3,0.9\n").n_states == 2


def test_a_discount_in_per_cent(load):
    assert load(HEADER + "a,go,a,1,3,95%\n").discount == 0.95
    with pytest.raises(ValueError, match=r"line 2 .*factor 0.03, or a rate.*0.970874"):
        load(HEADER + "a,go,a,1,3,3%\n")


def test_the_stray_array_that_numpy_2_0_wrote(tmp_path):
    arrays = {"transition": np.ones((1, 1, 1)), "reward": 3, "discount": 0.5, "format_version": 1}
    np.savez(tmp_path / "m.npz", **arrays)
    with zipfile.ZipFile(tmp_path / "m.npz", "a") as file, file.open("allow_pickle.npy", "w") as x:
        np.save(x, False)
    mdp, extras = archive.read_archive(tmp_path / "m.npz")
    assert (mdp.reward, extras) == (3, {})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            HEADER + "a,go,a,0.5,0,0.9\na,go,b,0.4,0,0.9\n",
            r"line 2 \(state 'a', action 'go'\).*sum to 0.9",
        ),
        (CLEAN.replace("1200.5", "lots"), "line 3 .*'NA'.*reward 'lots' is not a number"),
        (CLEAN.replace("1200.5", "nan"), "line 3 .*not a number"),
        (CLEAN.replace(",2,", ",,"), "line 4 .*reward is empty"),
        (CLEAN.replace("1.5\n", "-1.5\n"), "line 3 .*discount '-1.5' is negative"),
        (CLEAN.replace("0.25", "0,25"), "line 2 has more cells"),
        (HEADER.replace(",", ";") + "a;go;b;1;1.234;1\n", "line 2 .*decimal or a thousands mark"),
        (CLEAN.replace("probability", "chance"), "line 1: the header has no column probability"),
        (HEADER.replace(",discount", "") + "a,go,b,1,0\n", "no discount column"),
        (HEADER, "no rows"),
        ("", "header"),
        (b"MATLAB 5.0\0\1\x81\x8d", "does not read this format"),
        (HEADER + "a,go,b,1,1.200,1\n", "line 2 .*decimal or a thousands mark"),
        (CLEAN.replace("-8", "-$8").replace(",2,", ",£2,"), "several currencies"),
        (CLEAN.replace("reward", "rewrad"), "no column reward. To take one of 'rewrad'"),
    ],
)
def test_a_bad_table_names_the_line(load, text, message):
    with pytest.raises(ValueError, match=f"model.csv: .*{message}"):
        load(text)


def test_a_large_table_stays_sparse(load):
    mdp = load(HEADER + "".join(f"{s},go,{(s + 1) % 5000},1,1,0.9\n" for s in range(5000)))
    assert mdp.transition.index[:, 0, 0].tolist() == [*range(1, 5000), 0]


def test_a_saved_table_keeps_names_as_text(tmp_path):
    mdp = jg.examples.slippery_cliff().replace(states=["=1+1", "'=x", 'a,"b"'])
    for name in ("m.csv", "m.tsv"):
        jg.save(tmp_path / name, mdp)
        assert "\n'=1+1" in (tmp_path / name).read_text("utf-8")
        back = jg.load(tmp_path / name)
        assert back.states == mdp.states
        assert_allclose(jg.evaluate(back, [0, 1, 0]), [100, 80, 182.5])


@pytest.mark.parametrize("sparse", [False, True])
def test_an_archive_comes_back_exactly(tmp_path, sparse):
    rng = np.random.default_rng(0)
    rows = rng.dirichlet(np.ones(50), (2, 50, 3)).astype(np.float32)
    transition = jg.Successors(rng.integers(50, size=rows.shape), rows) if sparse else rows
    mdp = jg.MDP(
        transition,
        rows[..., 0],
        2 * rows,
        rows[..., 1] >= rows[..., :1, 1],
        actions=["NA", "007", "é\0"],
    )
    jg.save(tmp_path / "m.npz", mdp)
    assert_same(jg.load(tmp_path / "m.npz"), mdp)


def test_archives_written_by_hand(tmp_path):
    path, arrays = tmp_path / "m.npz", {"transition": np.ones((1, 1, 1)), "reward": 3}
    np.savez(path, **arrays, discount=0.5)
    assert jg.load(path).reward == 3
    for extra, message in [
        ({}, "no array named discount"),
        ({"discount": 0.5, "format_version": 2}, "format version 2, but no"),
        ({"discount": 0.5, "format_version": 3}, "format version 3, but no array duration"),
        ({"discount": 0.5, "format_version": 6}, "format version 6.*Upgrade"),
        ({"discount": np.array(None)}, "pickle"),
    ]:
        np.savez(path, **arrays, **extra)
        with pytest.raises(ValueError, match=message):
            jg.load(path)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(ValueError, match="not a whole"):
        jg.load(path)


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    jg.save(tmp_path / "m.npz", jg.examples.cliff())
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"m\.npz"):
        jg.save(tmp_path / "m.npz", jg.examples.consol())
    assert os.listdir(tmp_path) == ["m.npz"]
    assert jg.load(tmp_path / "m.npz").n_states == 3


def test_size_limits(tmp_path, monkeypatch):
    for module, name in ((archive, "m.npz"), (delimited, "m.csv")):
        jg.save(tmp_path / name, jg.examples.cliff())
        monkeypatch.setattr(module, "MAX_BYTES", 100)
        with pytest.raises(ValueError, match="limit"):
            jg.load(tmp_path / name)


def test_saving_over_a_private_file_keeps_it_private(tmp_path):
    (path := tmp_path / "model.csv").touch(0o600)
    jg.save(path, jg.examples.cliff())
    assert path.stat().st_mode & 0o777 == 0o600
