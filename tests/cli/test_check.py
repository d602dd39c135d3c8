import json

import numpy as np
import pytest

from stlgym.cli.main import main

SPEC = "param limit = 2\nrequire slow: G speed < limit\nrequire stop: F[0, 0.2] brake > 0.5"
CLEAN = "time,speed,brake\n0,1.5,0\n0.1,2.25,0\n0.2,0.5,1\n"


@pytest.fixture
def check(tmp_path, capsys, monkeypatch):
    """Runs the command on a log given as text, bytes or arrays. Returns the exit code and what was printed."""
    monkeypatch.chdir(tmp_path)

    def run(log, *options, spec=SPEC):
        (tmp_path / "rules.stl").write_text(spec, encoding="utf-8")
        paths = [] if log is None else ["log.npz" if isinstance(log, dict) else "log.csv"]
        if isinstance(log, dict):
            np.savez("log.npz", **log)
        elif log is not None:
            (tmp_path / "log.csv").write_bytes(log.encode() if isinstance(log, str) else log)
        code = main(["check", "rules.stl", *paths, *options])
        out, err = capsys.readouterr()
        return code, json.loads(out) if "--json" in options and out else out + err

    return run


def test_table_json_and_exit_codes(check):
    code, table = check(CLEAN)
    assert code == 1
    assert "speed < limit fails by 0.25 at t = 0.1" in table
    code, report = check(CLEAN, "--json", "--param", "limit=3")
    assert (code, report["dt"], [each["robustness"] for each in report["requirements"]]) == (0, 0.1, [0.75, 0.5])


@pytest.mark.parametrize(
    "log",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "  "),
        CLEAN.replace(",", " , "),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t").replace(".", ","),
        CLEAN.replace("\n", ",\n\n , ,\n"),
        "Test drive, speed and brake\n\nsep=,\n" + CLEAN + "# the end\n",
        "# " + CLEAN,
        'time,speed,brake\n0,"1,5",FALSE\n"0,1","2,25",false\n"0,2","0,5", True\n',
        "note,brake,speed (m/s),Time [ms]\na,0,1.5,0\n,0,2.25,100\nb,1,0.5,200",
        "time,speed,brake\nms,m/s,-\n0,1.5,0\n100,2.25,0\n200,0.5,1\n",
        CLEAN.replace("\n0,", "\n0.0,").replace("\n0.", "\n2025-01-31T10:00:00."),
        CLEAN.replace("\n0,", "\n0.0,").replace("\n0.", "\n10:00:00."),
        CLEAN.replace("\n0,", "\n0.0,").replace("\n0.", "\n59:10."),
        "time,speed,brake\n23:59:59.9,1.5,0\n00:00:00.0,2.25,0\n00:00:00.1,0.5,1\n",
        "time (s) speed [m/s] brake\n0 1.5 0\n0.1 2.25 0\n0.2 0.5 1\n",
        "time,speed,brake\nmicroseconds,1/min,-\n0,1.5,0\n1e5,2.25,0\n2e5,0.5,1\n",
        {"time": np.float32([0, 0.1, 0.2]), "speed": [1.5, 2.25, 0.5], "brake": [False, False, True]},
    ],
)
def test_logs_as_people_save_them(check, log):
    code, report = check(log, "--json")
    assert (code, report["dt"], [each["robustness"] for each in report["requirements"]]) == (1, 0.1, [-0.25, 0.5])


@pytest.mark.parametrize(
    ("log", "words"),
    [
        (CLEAN + "\n0.3,1,0\n0.5,1,0\n0.6,1,0\n", "row 7: uneven sampling"),
        (CLEAN + "0.2,1,0\n", "row 5: the time 0.2 is not later"),
        ("Title\n" + CLEAN.replace("2.25", "fast"), "row 4: the column 'speed' holds 'fast'"),
        (CLEAN.replace("2.25", ""), "row 3: the column 'speed' has no value"),
        (CLEAN.replace("2.25", "NaN"), "row 3"),
        (CLEAN.replace("\n0,", "\n#VALUE!,"), "row 2"),
        (CLEAN.replace("2.25", "2,25"), "row 3: more cells"),
        ("Title\n" + CLEAN.replace("0.2,0.5", "0,2,0,5"), "row 5: more cells"),
        (CLEAN.replace(".", ","), "more cells"),
        ("time;speed;brake\n0;1.234;0\n0,1;2,5;1\n", "decimal mark"),
        ("time;speed;brake;fuel\n0;1.234;0;0,5\n", "may mark thousands"),
        ("time speed brake gear\n0 1 0 2\n1   0 2\n", "row 3: fewer cells"),
        (CLEAN.replace("\n0,", "\n-1e308,"), "row 2: the time is"),
        (CLEAN.replace("\n0,", "\n" + "9" * 400 + ","), "row 2: the time is inf"),
        ("time\tspeed\tbrake\n0\t1,234\t0\n", "decimals or thousands"),
        (CLEAN.replace("speed", "Speed"), "did you mean 'Speed'"),
        ("speed,speed,brake\n1,2,3\n", "several columns"),
        ("time,speed,brake\n", "no rows"),
        ("1,2,3\n", "no header"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        ({"speed": np.array([{}], object), "brake": [1]}, "cannot read"),
        ({"speed": [1, 2], "brake": [1]}, "'brake' has 1 values"),
        ({"speed": [1, np.nan], "brake": [1, 1]}, "index 1"),
        ({"speed": [1], "brake": [1], "format": 99}, "format 99"),
    ],
)
def test_bad_logs_name_the_cause(check, log, words):
    code, message = check(log)
    assert code == 2
    assert words in message


def test_where_dt_comes_from(check):
    spec, untimed = "F[0, 1] x > 0", "x\n-1\n-1\n1\n"
    assert check(untimed, "--dt", "0.5", spec=spec)[0] == 0
    code, table = check(untimed, spec=spec)
    assert (code, "no time column" in table) == (1, True)
    rounded = "t,x\n" + "".join(f"{5 + i / 30:.3f},{i - 29.5}\n" for i in range(50))
    code, report = check(rounded, "--json", spec=spec)
    assert (code, report["dt"], report["requirements"][0]["time"]) == (0, 1 / 30, 6)
    assert "steps by 0.1" in check(CLEAN, "--dt", "0.2")[1]
    assert check(CLEAN, "--dt", "0.2", "--time", "none", "--json")[1]["dt"] == 0.2


def test_recorded_episodes_are_scored_apart_with_their_own_options(check):
    spec = "param least = 5\nG (p > 0 -> F[0, 2] q > least)"
    log = {"episode": [7, 7, 8, 8, 8], "time": [0, 1, 0, 1, 2], "p": [0, 1, 1, 0, 0], "q": [0, 0, 0, 0, 1]}
    log |= {"ends": "episode", "format": 1, "param.least": 0.5}
    assert check(log, spec=spec)[0] == 0
    code, report = check(log, "--json", "--ends", "cut", spec=spec)
    assert (code, [(each["episode"], each["satisfied"]) for each in report["episodes"]]) == (1, [(7, False), (8, True)])
    assert "1 of 2 episodes violate the spec: 8" in check(log, "--param", "least=5", spec=spec)[1]


def test_what_may_not_be_meant_is_pointed_out(check):
    assert "'ticks' is no unit of time" in check(CLEAN.replace("time", "time [ticks]"))[1]
    breach = "fast := speed[t] > 2\nnever := alw not fast\nstops := ev brake[t] > 0"
    code, table = check(CLEAN, spec=breach)
    assert (code, "nothing uses never; to check one, add a line: require never" in table) == (0, True)
    code, table = check(CLEAN, spec=breach + "\nrequire never\nrequire stops")
    assert (code, "nothing uses" in table) == (1, False)
    code, message = check("ego.x,ego.y,cars.count\n0,0,2\n", spec="G dist(ego, cars) > 1")
    assert (code, "'cars.count' is not 0" in message) == (2, True)


def test_a_spec_alone(check):
    code, text = check(None, spec="require `[bold]a`: x < 1 and F[0, 0.25] y > 0")
    assert code == 0
    assert "[bold]a: a bare predicate" in text
    assert check(None, spec="G (x > ")[0] == 2


def test_a_shipped_spec_is_found_by_name_unless_a_file_has_that_name(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["check", "crossing"]) == main(["check", "crossing.stl"]) == 0
    assert "movers.x" in capsys.readouterr().out
    (tmp_path / "crossing.stl").write_text(SPEC)
    assert main(["check", "crossing.stl"]) == 0 and "signals: speed, brake" in capsys.readouterr().out


def test_a_plot_replaces_nothing_unasked(check, tmp_path):
    assert check(CLEAN, "--plot", "out.png", spec=SPEC.replace("slow", r"`$\bad$`"))[0] == 1
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
    code, message = check(CLEAN, "--plot", "out.png")
    assert (code, "--force" in message) == (2, True)
