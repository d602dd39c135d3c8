"""Writes frames to a GIF or an MP4 as they come, so that memory does not grow with their number."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import cache
from importlib.util import find_spec
from itertools import chain, product
from os import PathLike
from pathlib import Path

import numpy as np
from PIL import GifImagePlugin, Image

from stlgym.errors import InputError
from stlgym.files import replacing
from stlgym.render import theme
from stlgym.render.theme import mix

UNCHANGED = 0  # the transparent entry of the palette
FASTEST_GIF = 50  # frames a second; browsers slow down anything faster
FASTEST = 1000  # a step is at least a millisecond


def write_video(path: str | PathLike[str], frames: Iterable[np.ndarray], fps: float) -> int:
    """Write uint8 frames [height, width, 3] to a .gif or .mp4, and return their number.

    The file appears, or is replaced, only once it is whole. A GIF has one palette, made for stlgym's frames.
    """
    path = Path(path)
    writer = _writer(path, fps)
    with replacing(path) as draft:
        return writer(draft, _checked(frames), fps)


def _writer(path: Path, fps: float) -> Callable[[Path, Iterator[np.ndarray], float], int]:
    if not 0.01 <= fps <= FASTEST:
        raise InputError(f"fps must be at least 0.01 and at most {FASTEST}, not {fps}")
    if path.suffix.lower() == ".gif":
        if fps > FASTEST_GIF:
            raise InputError(
                f"a GIF plays at most {FASTEST_GIF} frames a second, not {fps:g}: lower fps, or write .mp4"
            )
        return _write_gif
    if path.suffix.lower() != ".mp4":
        raise InputError(f"cannot write a video to {path}: its name must end in .gif or .mp4")
    if find_spec("imageio_ffmpeg") is None:
        raise InputError(f"writing {path} needs ffmpeg: run `pip install 'stlgym[video]'`, or write a .gif")
    return _write_mp4


def _checked(frames: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    shape = None
    for index, frame in enumerate(map(np.asarray, frames)):
        if frame.dtype != np.uint8 or frame.ndim != 3 or frame.shape[2] != 3 or not frame.size:
            raise InputError(
                f"frame {index} is {frame.dtype} {list(frame.shape)}, but must be uint8 [height, width, 3], "
                'as render_mode="rgb_array" gives'
            )
        shape = shape or frame.shape
        if frame.shape != shape:
            raise InputError(f"frame {index} has shape {list(frame.shape)}, but the first has {list(shape)}")
        yield frame
    if shape is None:
        raise InputError("a video needs at least one frame")


@cache
def _palette() -> np.ndarray:
    """[at most 256, 3]: the theme's colours, their antialiased edges, and a coarse cube for any other colour."""
    colours = [theme.PAGE, theme.FLOOR, theme.GRID]
    colours += [mix(theme.FLOOR, hue, tenths / 10) for hue in (*theme.HUES, theme.INK) for tenths in range(1, 11)]
    colours += [mix(theme.PAGE, hue, share / 7) for hue in (*theme.HUES, theme.INK) for share in range(1, 7)]
    levels = (0, 85, 170, 255)
    colours += product(levels, levels, levels)
    return np.array([theme.PAGE, *dict.fromkeys(colours)], np.uint8)


class Quantiser:
    """Maps colours to their nearest palette entries, and remembers each one that it has met."""

    def __init__(self) -> None:
        self._entries = np.zeros(1 << 24, np.uint8)  # UNCHANGED for a colour not met yet

    def __call__(self, frame: np.ndarray) -> np.ndarray:
        """[height, width] from [height, width, 3]."""
        codes = frame[..., 0].astype(np.int32) << 16 | frame[..., 1].astype(np.int32) << 8 | frame[..., 2]
        entries = self._entries[codes]
        unknown = entries == UNCHANGED
        new = np.unique(codes[unknown])
        palette = _palette()[1:].astype(np.float32)  # whole numbers below 2^24 are exact
        for part in np.array_split(new, len(new) // 4096 + 1):
            colours = (part[:, None] >> np.array([16, 8, 0]) & 255).astype(np.float32)
            self._entries[part] = 1 + ((palette**2).sum(1) - 2 * colours @ palette.T).argmin(1)
        entries[unknown] = self._entries[codes[unknown]]
        return entries


def paletted(entries: np.ndarray) -> Image.Image:
    """The image of a Quantiser's output."""
    image = Image.fromarray(entries)
    image.putpalette(_palette().tobytes())
    return image


def _write_gif(path: Path, frames: Iterator[np.ndarray], fps: float) -> int:
    """Each frame stores only the pixels that differ from the one before."""
    images = map(Quantiser(), frames)
    first = next(images)
    shown = np.full_like(first, UNCHANGED)
    with path.open("wb") as file:
        file.writelines(GifImagePlugin.getheader(paletted(first), info={"loop": 0})[0])
        for count, entries in enumerate(chain([first], images), 1):
            change, shown = paletted(np.where(entries == shown, UNCHANGED, entries)), entries
            box = change.getbbox() or (0, 0, 1, 1)
            hundredths = round(100 * count / fps) - round(100 * (count - 1) / fps)  # rounding errors do not add up
            options = {"duration": 10 * hundredths, "disposal": 1} | ({"transparency": UNCHANGED} if count > 1 else {})
            file.writelines(GifImagePlugin.getdata(change.crop(box), box[:2], **options))
        file.write(b";")
    return count


def _write_mp4(path: Path, frames: Iterator[np.ndarray], fps: float) -> int:
    import imageio_ffmpeg

    first = next(frames)
    size = first.shape[1], first.shape[0]
    count = 0
    with closing(imageio_ffmpeg.write_frames(str(path), size, fps=fps, quality=7, macro_block_size=2)) as encoder:
        encoder.send(None)
        for frame in chain([first], frames):
            encoder.send(np.ascontiguousarray(frame))
            count += 1
    if not path.exists() or not path.stat().st_size:
        raise OSError(f"ffmpeg wrote nothing to {path}")
    return count
