"""Remembered episodes of mover tracks, and the training windows drawn from them."""

import hashlib
import json
from collections import deque
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from stlgym.stl.spec import Spec

STORED = ("positions", "seen", "index")  # the last is JSON: each episode's shape, static signals and rules


def fingerprint(rules: Spec | None) -> str:
    """What an episode keeps of the rules that it ran under."""
    identity = None if rules is None else [rules.text, rules.dt, rules.ends, sorted(rules.params.items())]
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]


class Episode(NamedTuple):
    positions: np.ndarray  # [T,N,2]
    seen: np.ndarray  # [T,N] bool
    static: dict[str, float]
    rules: str  # the fingerprint of those that were in force


class Windows(NamedTuple):
    """Each row is one mover in one episode, from a sighting on. Steps past that episode's end count as unseen."""

    positions: np.ndarray  # [T,B,2]
    seen: np.ndarray  # [T,B] bool
    static: dict[str, np.ndarray]  # signal name -> [B]


class MoverReplay(nn.Module):
    """Keeps the newest episodes, up to `capacity` positions in all, and always the last. `state_dict` holds them."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.capacity = capacity
        self.episodes: deque[Episode] = deque()
        self.size = 0

    def add(self, episode: Episode) -> None:
        self.episodes.append(episode)
        self.size += episode.seen.size
        while self.size > self.capacity and len(self.episodes) > 1:
            self.size -= self.episodes.popleft().seen.size

    def sample(self, rng: np.random.Generator, batch: int, length: int, lead: int, rules: str) -> Windows | None:
        """Windows from episodes that ran under `rules`, drawn `lead` steps or more before the end if they can be."""
        episodes = [episode for episode in self.episodes if episode.rules == rules]
        if not episodes:
            return None
        shapes = _pick(rng, episodes, 1)[0].static.keys()  # a batch is scored in one call, so it shares its shapes
        picks = _pick(rng, [episode for episode in episodes if episode.static.keys() == shapes], batch)
        positions, seen = np.zeros((length, batch, 2), np.float32), np.zeros((length, batch), bool)
        for row, (episode, (when, who)) in enumerate(zip(picks, rng.random((batch, 2)), strict=True)):
            steps, movers = episode.seen.shape
            start, mover = int(when * max(1, steps - lead + 1)), int(who * movers)
            start += int(episode.seen[start:, mover].argmax())
            real = min(length, steps - start)
            positions[:real, row] = episode.positions[start : start + real, mover]
            seen[:real, row] = episode.seen[start : start + real, mover]
        return Windows(positions, seen, {name: np.array([pick.static[name] for pick in picks]) for name in shapes})

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        positions = [np.zeros((0, 2), np.float32), *(episode.positions.reshape(-1, 2) for episode in self.episodes)]
        seen = [np.zeros(0, bool), *(episode.seen.ravel() for episode in self.episodes)]
        index = json.dumps([[episode.seen.shape, episode.static, episode.rules] for episode in self.episodes])
        arrays = np.concatenate(positions), np.concatenate(seen), np.frombuffer(index.encode(), np.uint8).copy()
        destination.update({prefix + name: torch.from_numpy(array) for name, array in zip(STORED, arrays, strict=True)})

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *report: Any) -> None:
        """`report` ends with torch's list of errors."""
        try:
            positions, seen, index = (state[prefix + name].numpy(force=True) for name in STORED)
            episodes, start = [], 0
            for (steps, movers), static, rules in json.loads(index.tobytes()):
                part, start = slice(start, start + steps * movers), start + steps * movers
                tracks = positions[part].astype(np.float32).reshape(steps, movers, 2)
                values = {name: float(value) for name, value in static.items()}
                episodes.append(Episode(tracks, seen[part].astype(bool).reshape(steps, movers), values, rules))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            report[-1].append(f"the movers' replay cannot be read ({error!r})")
            return
        self.episodes, self.size = deque(), 0
        for episode in episodes:
            self.add(episode)


def _pick(rng: np.random.Generator, episodes: list[Episode], count: int) -> list[Episode]:
    """Episodes in proportion to the positions that they hold."""
    sizes = np.array([episode.seen.size for episode in episodes])
    return [episodes[index] for index in rng.choice(len(episodes), count, p=sizes / sizes.sum())]
