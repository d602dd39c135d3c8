import numpy as np
import pandas as pd
import pytest

from stlgym import InputError
from stlgym.tracks import TrackConfig, Tracks
from stlgym.tracks.scenes import fill, futures, scenes_at

ROWS = np.array([[0, 1, 0.5, 2], [0.5, 1, 1.5, 2], [1.5, 1, 3.5, 2], [0.5, 2, -1, 0.25], [1, 2, -2, 0.25]])
GAP = [np.nan, np.nan]
EXPECTED = [[[0.5, 2], [1.5, 2], GAP, [3.5, 2]], [GAP, [-1, 0.25], [-2, 0.25], GAP]]
CLEAN = "time,id,x,y\n0,1,0.5,2\n0.5,1,1.5,2\n1.5,1,3.5,2\n0.5,2,-1,0.25\n1,2,-2,0.25\n"
FRAME = pd.DataFrame(ROWS, columns=["time", "id", "x", "y"])


def check(tracks):
    assert tracks.dt == 0.5 and len(tracks.ids) == 2
    np.testing.assert_array_equal(tracks.positions([0, 0.5, 1, 1.5], tracks.ids), EXPECTED)


@pytest.mark.parametrize(
    "data",
    [
        ROWS,
        ROWS[::-1].tolist(),
        np.concatenate([ROWS, [[1, 1, np.nan, 7]]]),
        FRAME,
        FRAME.set_index(["time", "id"]),
        FRAME.to_records(index=False),
        FRAME.to_dict("list"),
        FRAME.to_dict("records"),
        pd.DataFrame(ROWS),
        np.ma.masked_equal(np.concatenate([ROWS, [[1, 1, -999, -999]]]), -999),
        FRAME.assign(time=pd.Timestamp("2025-01-31") + pd.to_timedelta(FRAME.time, "s"))[::-1],
        FRAME.assign(time=[f"12:00:{time:04.1f}" for time in FRAME.time])[::-1],
        FRAME.assign(id=list("aaabb"), note="text"),
        FRAME.assign(time=pd.Timestamp("2025-01-31") + pd.to_timedelta(FRAME.time, "s")),
        pd.concat([FRAME, pd.DataFrame({"time": [1], "id": [1]})]).convert_dtypes(),
    ],
)
def test_tables_in_memory(data):
    check(Tracks(data))


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "Camera 3\n\n" + CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t").replace("time\tid\tx\ty", "Time (s)\tTrack ID\tX [m]\tY [m]"),
        CLEAN + "1,1,,\n1.5,2,NaN,NaN\n",
        "time_ms,id,x,y\n0,1,0.5,2\n500,1,1.5,2\n1500,1,3.5,2\n500,2,-1,0.25\n1000,2,-2,0.25\n",
    ],
)
def test_files(tmp_path, text):
    (tmp_path / "tracks.csv").write_bytes(text.encode())
    check(Tracks(tmp_path / "tracks.csv"))


def test_an_archive_with_other_titles(tmp_path):
    np.savez(tmp_path / "tracks.npz", **FRAME.rename(columns={"id": "who"}))
    check(Tracks(tmp_path / "tracks.npz", columns={"id": "who"}))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("3.5", "far"), "row 4: the column 'x' holds 'far'"),
        (CLEAN.replace("3.5", "inf"), "row 4: the column 'x' holds 'inf'"),
        (CLEAN.replace("1.5,1,", "1.5,,"), "row 4: the column 'id' has no value"),
        (CLEAN.replace("id", "who"), r"no id column \(they have time, who, x, y\)"),
        (CLEAN.replace("x,y", "x (m),y (cm)"), "different units"),
        (CLEAN.partition("\n")[2], "no header.*time,id,x,y"),
        (CLEAN + "1,2,5,5\n", "the id 2 has two rows .* at time 1"),
        (CLEAN + "1.75,3,0,0\n", "the time 1.75 comes 0.25 after"),
        (CLEAN + "1e15,3,0,0\n", "mistyped time"),
        ("episode,time,id,x,y\n1,0,1,0,0\n2,0,2,0,0\n", "several recordings"),
        ("time,id,x,y\n0,1.1,0,0\n1,1.10,5,5\n", "1.1 and 1.10 one track"),
        ("time,id,x,y\n23:59:59,1,0,0\n00:00:00,1,1,0\n23:59:59,2,0,1\n23:59:58,3,0,1\n", "tell the days apart"),
        ("time,id,x,y\n0,1,,\n", "no row has a position"),
        ("time,id,x,y\n0,1,0,0\n1,2,0,0\n", "no id has rows at two different times"),
    ],
)
def test_bad_files(tmp_path, text, message):
    (tmp_path / "tracks.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        Tracks(tmp_path / "tracks.csv").windows(1, 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.csv"], "no such file"),
        ([ROWS.T], r"not an array of shape \[4, 5\]"),
        ([None], "not a NoneType"),
        ([FRAME[:0]], "no rows"),
        ([FRAME.to_dict("list") | {"x": [1]}], "of one length"),
        ([FRAME.assign(time=np.nan)], "row 0: the column 'time'"),
        ([FRAME.assign(x=pd.Timestamp("2025-01-31"))], "'x' holds datetime"),
        ([ROWS, {"rock.x": np.nan}], "finite numbers"),
        ([ROWS, {"others.0.x": 1}], "another name"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(InputError, match=message):
        Tracks(*arguments)


@pytest.mark.parametrize(("steps", "count"), [(range(19), 0), (range(20), 1), (range(23), 4), ([*range(19), 20], 0)])
def test_no_protocol_drift(steps, count):
    rows = [(0.4 * step, 1, step, 0) for step in steps] + [(0.4 * step, 2, 0, 0) for step in range(19, 30)]
    windows = Tracks(rows).windows(8, 12)
    assert windows.past.shape == (count, 8, 2) and windows.future.shape == (count, 12, 2)
    np.testing.assert_allclose(windows.times, 0.4 * windows.past[:, -1, 0])
    np.testing.assert_array_equal(windows.future[:, 0, 0], np.arange(count) + 8)


def test_a_rounded_and_shaky_clock_is_even():
    times = (1.7e9 + np.arange(3000) / 30 + np.random.default_rng(0).uniform(-0.002, 0.002, 3000)).round(3)
    tracks = Tracks({"time": times, "id": np.zeros(3000), "x": np.arange(3000), "y": np.zeros(3000)})
    assert tracks.dt == 1 / 30 and len(tracks.windows(8, 12).times) == 2981


def test_gaps_are_filled_with_straight_lines():
    positions = np.array([[0, 1, 0, 3, 7, 0], [0, 0, 4, 0, 0, 0]], float)[..., None].repeat(2, -1)
    np.testing.assert_allclose(fill(positions, positions[..., 0] > 0)[..., 0], [[0, 1, 2, 3, 7, 11], [4] * 6])


def test_a_future_ends_with_its_track():
    config = TrackConfig(history=2, horizon=4, patience=1)
    grid = Tracks([(t, 1, t, 0) for t in range(4)] + [(t, 2, 50, 50) for t in range(4, 9)]).grid(1.0)
    paths, seen = futures(grid, scenes_at(grid, np.array([1]), config), config)
    assert paths[:, 0].tolist() == [[1, 2, 3, np.inf]] and seen.tolist() == [[True, True, False, False]]


def test_an_oncoming_track_is_a_neighbour_before_a_nearer_bystander():
    rows = [row for t in range(2) for row in [(t, 0, t, 0), (t, 1, 1, 3), (t, 2, 7 - t, 0)]]
    assert scenes_at(Tracks(rows).grid(1.0), np.array([1]), TrackConfig(neighbours=1)).neighbours[0].tolist() == [2]


def lines(*clocks):
    """A track for each list of times, with x equal to the time."""
    return Tracks([(time, f"p{i}", time, i) for i, times in enumerate(clocks) for time in times], {"rock.x": 1})


@pytest.mark.parametrize(
    ("tracks", "message"),
    [
        (lines(np.arange(40) * 1.2), "come 1.2 apart, not 1"),
        (lines(np.arange(40) * 25 / 30), "come 0.8333 apart, not 1"),
        (lines(*(np.arange(40) + i / 10 for i in range(10))), "do not share one clock"),
        (lines(np.random.default_rng(0).uniform(0.4, 1.6, 40).cumsum()), "no whole number of steps"),
    ],
)
def test_other_clocks_are_refused_until_they_are_resampled(tracks, message):
    with pytest.raises(InputError, match=rf"{message}.*resample\(1\)"):
        tracks.windows(2, 2, dt=1)
    even = tracks.resample(1)
    windows = even.windows(2, 2, dt=1)
    assert len(windows.times) > 25 and even.shapes == tracks.shapes and even.ids.tolist() == tracks.ids.tolist()
    np.testing.assert_allclose(windows.future[..., 0], windows.times[:, None] + [1, 2])


def test_resampling_keeps_the_rows_on_the_clock_and_the_long_gaps():
    rows = [(0.1, 1, 0, 0), (0.1, 1, 2, 0), (0.2, 1, np.nan, 0), (0.3, 1, 3, 0), (0.4, 1, 4, 0), (0.9, 1, 9, 0)]
    found = Tracks(rows).resample(0.1, longest=0.3).positions(np.arange(1, 10) / 10, [1])[0, :, 0]
    np.testing.assert_allclose(found, [1, 2, 3, 4, *[np.nan] * 4, 9])
    for dt, message in ((1e-12, "unit of dt"), (50, "no multiple of 50")):
        with pytest.raises(InputError, match=message):
            Tracks(rows).resample(dt)


def test_a_round_step_is_not_taken_for_a_rate():
    assert lines(np.arange(40) * 0.003).dt == 0.003
