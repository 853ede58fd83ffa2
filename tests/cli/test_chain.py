import json

import pytest


def test_a_matrix_with_two_ends(command, tmp_path):
    (tmp_path / "walk.csv").write_text(
        ",a,b,=c,d\na,1,0,0,0\nb,0.1,0.6,0.3,0\n=c,0,0,0,1\nd,0,0,1,0\n"
    )
    done = command("chain", "walk.csv", "--json", "out.json", "--csv", "out.csv")
    assert done.returncode == 0, done.stderr
    assert "transient" in done.stdout
    content = json.loads((tmp_path / "out.json").read_text())
    assert content["classes"][2] == {"states": ["=c", "d"], "closed": True, "period": 2}
    middle = content["states"]["b"]
    assert middle["absorption"] == pytest.approx({"0": 0.25, "2": 0.75})
    assert middle["time_to_absorption"] == pytest.approx(2.5)
    assert "'=c,2,0.5,0.0,0.0,1.0" in (tmp_path / "out.csv").read_text("utf-8-sig")


def test_a_log_and_the_way_from_solve(command, tmp_path):
    (tmp_path / "log.csv").write_text("id,time,place\n1,1,a\n1,2,a\n1,3,b\n1,4,a\n")
    done = command("chain", "log.csv", "--columns", "state=place", "--json", "-")
    assert json.loads(done.stdout)["states"]["a"]["stationary"] == pytest.approx(2 / 3)
    (tmp_path / "matrix.csv").write_text("0.5,0.5\n1,0\n")
    assert "jaxgamma chain" in command("solve", "matrix.csv").stderr
