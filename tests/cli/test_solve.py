import json
from pathlib import Path

import pytest

SAMPLE = Path(__file__).parents[2] / "examples" / "machine.csv"


def test_the_sample(command):
    run = command("solve", SAMPLE, "--json", "-")
    answer = json.loads(run.stdout)
    assert (run.returncode, answer["status"], answer["admissible"]) == (0, "OK", True)
    # By hand: run when new and service when worn, so worn = −8 + 0.95·new.
    new = (10 - 0.95 * 0.3 * 8) / (1 - 0.95 * 0.7 - 0.95 * 0.3 * 0.95)
    assert answer["states"]["new"] == {"utility": pytest.approx(new), "action": "run"}
    assert answer["states"]["scrapped"] == {"utility": 0, "action": None}
    assert all(
        text in run.stderr
        for text in (
            "service",
            "Terminal states: scrapped.",
            "Error bound",
            "Largest spectral radius",
            "Admissible: yes",
        )
    )


@pytest.mark.parametrize(
    ("way_out", "status", "culprits"),
    [("end", "UNBOUNDED", ["spin"]), ("[b]\x1b", "DIVERGENT", ["spin", "go"])],
)
def test_no_solution_names_what_diverges(command, tmp_path, way_out, status, culprits):
    rows = [
        "[b]\x1b,spin,[b]\x1b,1,1",
        f"[b]\x1b,go,{way_out},1,0",
        "far,go,near,1,0",
        "near,go,end,1,0",
        "near,hop,[b]\x1b,1,0",
    ]
    (tmp_path / "m.csv").write_text(
        "\n".join(["state,action,next_state,probability,reward", *rows])
    )
    run = command("solve", "m.csv", "--discount", 1, "--json", "out.json")
    answer = json.loads((tmp_path / "out.json").read_text())
    assert (run.returncode, answer["status"], answer["diverging"]) == (
        1,
        status,
        {"[b]\x1b": culprits},
    )
    assert "[b]\\x1b" in run.stdout


def test_a_bad_table_gets_one_line(command, tmp_path):
    (tmp_path / "m.csv").write_text(SAMPLE.read_text().replace("0.7,", "0.6,"))
    run = command("solve", "m.csv")
    assert (run.returncode, run.stderr.count("\n")) == (2, 1)
    assert "line 2 (state 'new'" in run.stderr


HEADER = "state,action,next_state,probability,reward,discount"


def solved(command, tmp_path, rows, *options):
    (tmp_path / "m.csv").write_text("\n".join([HEADER, *rows]))
    run = command("solve", "m.csv", "--json", "-", *options)
    return run, json.loads(run.stdout)


def test_a_free_loop_that_does_better_is_pointed_out(command, tmp_path):
    rows = "here,wait,here,1,0,1", "here,leave,end,1,-5,1"
    run, answer = solved(command, tmp_path, rows)
    assert (run.returncode, answer["states"]["here"]["utility"]) == (0, -5)
    assert "0 at state here. For that, use --criterion total" in run.stderr


def test_a_trap_costs_only_the_states_that_cannot_avoid_it(command, tmp_path):
    rows = "a,risky,goal,0.9,-1,1", "a,risky,stuck,0.1,-1,1", "a,safe,goal,1,-3,1"
    rows += ("stuck,stay,stuck,1,-1,1",)
    run, answer = solved(command, tmp_path, rows)
    assert (run.returncode, answer["status"]) == (1, "DIVERGENT")
    assert "--criterion total" in run.stderr
    run, answer = solved(command, tmp_path, rows, "--criterion", "total")
    assert (run.returncode, answer["states"]["stuck"]["utility"]) == (0, "-inf")
    assert answer["states"]["a"] == {"utility": -3, "action": "safe"}


def test_a_step_limit_says_how_to_go_on(command, tmp_path):
    rows = [f"{s},stay,{s},1,1,0.999" for s in range(12)] + ["12,stay,12,1,2,0.999"]
    rows += [f"{s},go,{s + 1},1,0,0.999" for s in range(12)]
    run, answer = solved(command, tmp_path, rows, "--max-steps", 1)
    assert (run.returncode, answer["status"]) == (1, "NOT_CONVERGED")
    assert "raise --max-steps" in run.stderr


def test_average_reward_and_a_finite_horizon_from_a_chosen_column(command, tmp_path):
    rows = "state,action,next_state,probability,cost,fun", "=a,go,b,1,9,1", "b,@go,=a,1,9,3"
    (tmp_path / "loop.csv").write_text("\n".join(rows))
    line = "solve", "loop.csv", "--reward", "fun"
    assert command(*line, "--criterion", "average", "--csv", "out.csv").returncode == 0
    written = (tmp_path / "out.csv").read_text("utf-8-sig").split()
    assert written == ["state,gain,bias,action", "'=a,2.0,-0.5,go", "b,2.0,0.5,'@go"]
    found = json.loads(command(*line, "--steps", 3, "--discount", 2, "--json", "-").stdout)
    assert (found["states"]["=a"]["utility"], found["plan"]["b"]) == (11, ["@go"] * 3)
    assert "end the name out.xlsx in .csv" in command(*line, "--csv", "out.xlsx").stderr
    assert "not MODEL" in command(*line, "--csv", "loop.csv").stderr
