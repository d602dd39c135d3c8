"""Writing files so that nothing is lost."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from stlgym.errors import InputError

DRAFTS = ".stlgym-"  # begins the name of a folder that holds an unfinished file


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


def check_output(path: Path, force: bool) -> None:
    """Refuse, before any work is done, a path that cannot be written or that would be overwritten unasked."""
    if path.is_dir():
        raise InputError(f"{path} is a folder: give the name of a file")
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {path.parent}")
    if path.exists() and not force:
        raise InputError(f"{path} exists: choose another name, or add --force to replace it")
