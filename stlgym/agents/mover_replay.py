"""Remembered episodes of mover tracks, and the training windows drawn from them."""

from collections import deque
from typing import NamedTuple

import numpy as np

from stlgym.stl.spec import Spec


class Episode(NamedTuple):
    positions: np.ndarray  # [T,N,2]
    seen: np.ndarray  # [T,N] bool
    static: dict[str, float]
    rules: Spec | None  # those that were in force


class Windows(NamedTuple):
    """Each row is one mover in one episode, from a sighting on. Steps past that episode's end count as unseen."""

    positions: np.ndarray  # [T,B,2]
    seen: np.ndarray  # [T,B] bool
    static: dict[str, np.ndarray]  # signal name -> [B]


class MoverReplay:
    """Keeps the newest episodes, up to `capacity` positions in all, and always the last one."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.episodes: deque[Episode] = deque()
        self.size = 0

    def add(self, episode: Episode) -> None:
        self.episodes.append(episode)
        self.size += episode.seen.size
        while self.size > self.capacity and len(self.episodes) > 1:
            self.size -= self.episodes.popleft().seen.size

    def sample(
        self, rng: np.random.Generator, batch: int, length: int, lead: int, rules: Spec | None
    ) -> Windows | None:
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


def _pick(rng: np.random.Generator, episodes: list[Episode], count: int) -> list[Episode]:
    """Episodes in proportion to the positions that they hold."""
    sizes = np.array([episode.seen.size for episode in episodes])
    return [episodes[index] for index in rng.choice(len(episodes), count, p=sizes / sizes.sum())]
