"""An agent's tensors and description in one safetensors file. Loading runs no code."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from stlgym import __version__
from stlgym.errors import InputError
from stlgym.files import replacing

FORMAT = 1


def _checksum(description: dict[str, Any], tensors: dict[str, Tensor]) -> str:
    """Of all that a checkpoint says: safetensors itself would not notice a flipped bit."""
    digest = hashlib.sha256(json.dumps(description).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        if tensor.numel():
            digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def write_checkpoint(path: str | os.PathLike[str], tensors: dict[str, Tensor], description: dict[str, Any]) -> None:
    description = {"format": FORMAT, "version": __version__, **description}
    plain = {name: t.detach().cpu().clone(memory_format=torch.contiguous_format) for name, t in tensors.items()}
    description["sha256"] = _checksum(description, plain)
    with replacing(Path(path)) as draft:
        draft.write_bytes(save(plain, {"stlgym": json.dumps(description)}))


def read_checkpoint(path: str | os.PathLike[str]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    if not Path(path).is_file():
        raise InputError(f"there is no checkpoint file {os.fspath(path)!r}")
    try:
        with safe_open(path, "pt") as file:
            description = json.loads(file.metadata()["stlgym"])
            newer = description["format"] > FORMAT
            tensors = {} if newer else {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            if not newer and description.pop("sha256", None) != _checksum(description, tensors):
                raise ValueError("its checksum does not match")
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{os.fspath(path)} is damaged, or is no stlgym checkpoint ({error})") from None
    if newer:
        found = description["format"]
        raise InputError(f"{os.fspath(path)} has format {found}, and this stlgym reads up to {FORMAT}: upgrade it")
    return tensors, description


def pack(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    """Nested tuples as JSON data. Their tensors and arrays go into `tensors`, under names that begin with `name`."""
    if isinstance(value, Tensor | np.ndarray):
        tensors[name] = value if isinstance(value, Tensor) else torch.from_numpy(value.copy())
        return {"tensor" if isinstance(value, Tensor) else "array": name}
    if isinstance(value, tuple):
        items = [pack(item, f"{name}.{index}", tensors) for index, item in enumerate(value)]
        return {"tuple": type(value).__name__, "items": items}
    return value.item() if isinstance(value, np.generic) else value


def unpack(data: Any, tensors: dict[str, Tensor], kinds: Mapping[str, Any]) -> Any:
    """What `pack` was given, on the CPU. Its tensors leave `tensors`, and `kinds` has its named tuples' classes."""
    if not isinstance(data, dict):
        return data
    if "tuple" not in data:
        return tensors.pop(data["tensor"]) if "tensor" in data else tensors.pop(data["array"]).numpy()
    items = [unpack(item, tensors, kinds) for item in data["items"]]
    return tuple(items) if data["tuple"] == "tuple" else kinds[data["tuple"]](*items)
