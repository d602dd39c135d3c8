"""The randomness of sampled futures. Each episode's share is a hash of its own key, whatever else is in the batch."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stlgym.jit import kernel
from stlgym.sim.draws import GOLDEN, bell, bits, mix, uniforms

SHARP = 1e6  # a factor on log probabilities that leaves only the likeliest


class Draws(NamedTuple):
    """For S futures of each of B movers. Sample 0 has no noise, and takes the likeliest mode."""

    modes: Tensor  # [1 + decisions,B*S], uniform
    start: Tensor  # [4,B,S], normal
    drift: Tensor  # [decisions,2,B*S], normal
    sharpness: Tensor  # [B*S]: a factor on the modes' log probabilities


def draw(keys: np.ndarray, movers: int, decisions: int, samples: int, device: torch.device) -> Draws:
    """For `movers` under each of the uint64 `keys`."""
    values = np.zeros((3 * decisions + 6, len(keys), movers, samples), np.float32)
    modes, normal, sharpness = values[: decisions + 1], values[decisions + 1 : -1], values[-1]
    modes[..., 0], sharpness[..., 0], sharpness[..., 1:] = 0.5, SHARP, 1
    _fill(keys, modes, normal)
    rows = torch.from_numpy(values.reshape(len(values), -1)).to(device, non_blocking=True)
    uniform, start, drift, sharp = rows.split([decisions + 1, 4, 2 * decisions, 1])
    return Draws(uniform, start.view(4, -1, samples), drift.view(decisions, 2, -1), sharp[0])


@kernel
def _fill(keys: np.ndarray, modes: np.ndarray, normal: np.ndarray) -> None:
    """[choices,keys,N,S] and [normals,keys,N,S], from sample 1 on.

    A choice's uniforms fall one into each of S - 1 equal parts, in random order, so that few samples cover the modes.
    """
    movers, samples = modes.shape[2:]
    for row, key in enumerate(keys):
        for line in range(len(modes) + len(normal)):
            word = np.uint32(mix(key + np.uint64(line + 1) * GOLDEN))
            for mover in range(movers):
                for sample in range(1, samples):
                    drawn = bits(word, mover * samples + sample)
                    if line >= len(modes):
                        normal[line - len(modes), row, mover, sample] = bell(drawn)
                    else:
                        place, within = uniforms(drawn)
                        other = 1 + int(place * sample)  # Fisher and Yates's shuffle
                        modes[line, row, mover, sample] = modes[line, row, mover, other]
                        modes[line, row, mover, other] = (sample - 1 + within) / (samples - 1)
