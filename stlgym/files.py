"""Reading the TOML that people write, and writing files so that nothing is lost."""

import os
import re
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from stlgym.errors import InputError

MAX_TOML_BYTES = 1_000_000
DRAFTS = ".stlgym-"  # begins the name of a folder that holds an unfinished file


def own_or_shipped(name: str | os.PathLike[str], catalogue: str, suffix: str) -> Path:
    """The user's file or, if there is none of that name, the one in a catalogue's package. Its suffix is optional."""
    own = Path(os.path.expanduser(name))
    shipped = Path(str(files(catalogue)), os.fspath(name).removesuffix(suffix) + suffix)
    return shipped if os.path.isfile(shipped) and not os.path.isfile(own) else own


def read_toml(path: Path, what: str, kind: type[InputError] = InputError) -> dict[str, Any]:
    """`what` names the sort of file, such as "preset", and `kind` is the error to raise."""
    try:
        if path.stat().st_size > MAX_TOML_BYTES:
            raise kind(f"{path}: a {what} file may have {MAX_TOML_BYTES:,} bytes at most")
        text = path.read_text(encoding="utf-8-sig")
        if re.search(r"(?<![\w.])\d\w{1000}", text):  # Python refuses to convert or print a much longer one
            raise kind(f"{path}: it has a number of over 1,000 digits: shorten it")
        return tomllib.loads(text)
    except UnicodeDecodeError:
        raise kind(f"{path}: this is not UTF-8 text: save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        line = re.search(r"at line (\d+)", str(error))
        quoted = ": " + ascii(text.split("\n")[int(line[1]) - 1][:100]) if line else ""  # shows invisible characters
        raise kind(f"{path}: this is not valid TOML: {error}{quoted}") from None
    except RecursionError:
        raise kind(f"{path}: its brackets are nested too deeply") from None
    except OSError as error:
        raise kind(f"cannot read the {what} {str(path)!r}: {error.strerror}") from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft to write to, of the same name, that takes the place of `path` only if the block ends without an error."""
    check_output(path, force=True)
    with TemporaryDirectory(dir=path.parent, prefix=DRAFTS) as folder:
        draft = Path(folder, path.name)
        yield draft
        with draft.open("r+b") as file:
            os.fsync(file.fileno())  # or a power cut could keep the new name and lose the content
        os.replace(draft, path)


def check_writable(folder: Path) -> None:
    """Refuse a folder that can be neither written to nor made."""
    nearest = next(one for one in (folder, *folder.parents) if os.path.lexists(one))
    if not os.path.isdir(nearest):
        raise InputError(f"cannot write into {folder}: {nearest} is not a folder")
    if not os.access(nearest, os.W_OK | os.X_OK):
        where = os.path.abspath(nearest)
        raise InputError(f"{where} is read-only for you: change its permissions, or work in another folder")


def check_output(path: Path, force: bool) -> None:
    """Refuse, before any work is done, a path that cannot be written or that would be overwritten unasked."""
    if path.is_dir():
        raise InputError(f"{path} is a folder: give the name of a file")
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {path.parent}")
    check_writable(path.parent)
    if path.exists() and not force:
        raise InputError(f"{path} exists: choose another name, or add --force to replace it")
