"""An agent's tensors and description in one safetensors file. Loading runs no code."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from stlgym import __version__
from stlgym.errors import InputError
from stlgym.files import replacing

FORMAT = 1


def _checksum(text: str, tensors: dict[str, Tensor]) -> str:
    """Of all that a checkpoint says: safetensors itself would not notice a flipped bit."""
    digest = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        if tensor.numel():
            digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def write_checkpoint(path: str | os.PathLike[str], tensors: dict[str, Tensor], description: dict[str, Any]) -> None:
    text = json.dumps({"format": FORMAT, "version": __version__, **description})
    plain = {name: t.detach().cpu().clone(memory_format=torch.contiguous_format) for name, t in tensors.items()}
    with replacing(Path(path)) as draft:
        draft.write_bytes(save(plain, {"stlgym": text, "sha256": _checksum(text, plain)}))


def read_checkpoint(path: str | os.PathLike[str]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    if not Path(path).is_file():
        raise InputError(f"there is no checkpoint file {os.fspath(path)!r}")
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata()
            description = json.loads(metadata["stlgym"])
            newer = description["format"] > FORMAT
            tensors = {} if newer else {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            if not newer and metadata.get("sha256") != _checksum(metadata["stlgym"], tensors):
                raise ValueError("its checksum does not match")
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{os.fspath(path)} is damaged, or is no stlgym checkpoint ({error})") from None
    if newer:
        found = description["format"]
        raise InputError(f"{os.fspath(path)} has format {found}, and this stlgym reads up to {FORMAT}: upgrade it")
    return tensors, description
