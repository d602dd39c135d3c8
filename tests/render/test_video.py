import numpy as np
import pytest
from PIL import Image, ImageSequence

from stlgym.errors import InputError
from stlgym.render import theme, video
from stlgym.render.renderer import Renderer
from stlgym.render.video import write_video


@pytest.fixture
def frames(scene_of):
    renderer = Renderer()
    return [renderer.draw(scene_of(samples=samples)) for samples in (100, 101, 101, 150, 100)]


def read_gif(path):
    with Image.open(path) as gif:
        assert gif.info["loop"] == 0
        return [(np.array(frame.convert("RGB")), frame.info["duration"]) for frame in ImageSequence.Iterator(gif)]


def test_a_gif_gives_back_its_frames_in_stable_colours(tmp_path, frames):
    assert write_video(tmp_path / "a.gif", iter(frames), 30) == 5
    decoded, durations = zip(*read_gif(tmp_path / "a.gif"), strict=True)
    assert durations == (30, 40, 30, 30, 40)
    for found, frame in zip(decoded, frames, strict=True):
        assert np.abs(found.astype(int) - frame).mean() < 1
        assert tuple(found[0, 0]) == theme.PAGE
    assert np.array_equal(decoded[0], decoded[-1])


def test_a_still_frame_costs_almost_nothing(tmp_path, frames):
    write_video(tmp_path / "one.gif", frames[:1], 10)
    write_video(tmp_path / "many.gif", frames[:1] * 11, 10)
    assert 0 < (tmp_path / "many.gif").stat().st_size - (tmp_path / "one.gif").stat().st_size < 400


def test_a_source_may_reuse_its_buffer(tmp_path):
    def source(buffer):
        for level in (0, 255, 85):
            buffer[:] = level
            yield buffer

    write_video(tmp_path / "a.GIF", source(np.empty((3, 5, 3), np.uint8)), 10)
    assert [frame.max() for frame, _ in read_gif(tmp_path / "a.GIF")] == [0, 255, 85]


def test_an_mp4_gives_back_its_frames(tmp_path, frames):
    ffmpeg = pytest.importorskip("imageio_ffmpeg")
    assert write_video(tmp_path / "a b.mp4", frames, 10) == 5
    about, *decoded = ffmpeg.read_frames(str(tmp_path / "a b.mp4"))
    assert (about["size"], about["fps"], len(decoded)) == ((800, 480), 10, 5)
    assert np.abs(np.frombuffer(decoded[3], np.uint8).astype(int) - frames[3].ravel()).mean() < 4


def test_mp4_without_the_extra_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setattr(video, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"pip install 'stlgym\[video\]'"):
        write_video(tmp_path / "a.mp4", [], 10)


def test_a_failure_midway_keeps_the_old_file(tmp_path, frames):
    path = tmp_path / "a.gif"
    path.write_text("old")
    with pytest.raises(InputError, match=r"frame 1 has shape \[10, 800, 3\], but the first has \[480, 800, 3\]"):
        write_video(path, [frames[0], frames[1][:10]], 10)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


@pytest.mark.parametrize(
    ("name", "frames", "fps", "message"),
    [
        ("a.avi", [], 10, "must end in .gif or .mp4"),
        ("a.gif", [], 10, "at least one frame"),
        ("a.gif", [None], 10, "rgb_array"),
        ("a.gif", [np.zeros((4, 4, 3))], 10, "must be uint8"),
        ("a.gif", [], 0, "fps must be"),
        ("a.gif", [], np.nan, "fps must be"),
        ("a.gif", [], 60, "at most 50"),
        ("missing/a.gif", [], 10, "no folder"),
    ],
)
def test_bad_input_is_refused_and_leaves_nothing(tmp_path, name, frames, fps, message):
    with pytest.raises(InputError, match=message):
        write_video(tmp_path / name, frames, fps)
    assert not list(tmp_path.iterdir())
