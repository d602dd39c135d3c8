"""An agent's tensors and description in one safetensors file. Loading runs no code."""

import json
import os
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from stlgym import __version__
from stlgym.errors import InputError
from stlgym.files import replacing

FORMAT = 1


def write_checkpoint(path: str | os.PathLike[str], tensors: dict[str, Tensor], description: dict[str, Any]) -> None:
    metadata = {"stlgym": json.dumps({"format": FORMAT, "version": __version__, **description})}
    plain = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    with replacing(Path(path)) as draft:
        draft.write_bytes(save(plain, metadata))


def read_checkpoint(path: str | os.PathLike[str]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    if not Path(path).is_file():
        raise InputError(f"there is no checkpoint file {os.fspath(path)!r}")
    try:
        with safe_open(path, "pt") as file:
            description = json.loads(file.metadata()["stlgym"])
            newer = description["format"] > FORMAT
            tensors = {} if newer else {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{os.fspath(path)} is damaged, or is no stlgym checkpoint ({error})") from None
    if newer:
        found = description["format"]
        raise InputError(f"{os.fspath(path)} has format {found}, and this stlgym reads up to {FORMAT}: upgrade it")
    return tensors, description
