"""The world-model agent's model of the movers: NumPy in and out, and learned from noisy sightings alone."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stlgym.agents.mover_config import MoverConfig
from stlgym.agents.mover_network import MoverNetwork
from stlgym.agents.mover_replay import Episode, MoverReplay, fingerprint
from stlgym.agents.mover_switching import ConstantVelocity, Tracks
from stlgym.agents.mover_training import Optimiser, losses
from stlgym.errors import InputError
from stlgym.stl.spec import Spec

__all__ = ["MoverBelief", "MoverConfig", "MoverModel"]

DEFAULTS = MoverConfig()
HALVED_AFTER = 150  # updates, for the learning rate


@dataclass(frozen=True, eq=False)
class MoverBelief:
    """What is known of N movers in each of B episodes. It never changes."""

    tracks: Tracks  # of B * N movers
    known: np.ndarray  # [B,N] bool: seen at least once in this episode

    @property
    def position(self) -> np.ndarray:
        """[B,N,2]"""
        return self._state()[..., :2]

    @property
    def velocity(self) -> np.ndarray:
        """[B,N,2]"""
        return self._state()[..., 2:]

    @property
    def modes(self) -> np.ndarray:
        """[B,N,M]: the probability of each expert."""
        return self._by_row(self.tracks.log_modes.exp())

    def _state(self) -> np.ndarray:
        return self._by_row(self.tracks.state())

    def _by_row(self, values: Tensor) -> np.ndarray:
        """[K,B*N] -> [B,N,K]"""
        return np.ascontiguousarray(values.numpy(force=True).T).reshape(*self.known.shape, len(values))


class MoverModel(nn.Module):
    """Filters the movers through dropouts, and imagines what they do next.

    `rules` state what movers are expected to respect, over the point `self`, `self.speed` and the static signals.
    They must never be the ego's spec: the model would imagine that collisions go away.
    """

    updates: Tensor

    def __init__(
        self, dt: float, rules: Spec | None, seed: int, device: torch.device | str, config: MoverConfig = DEFAULTS
    ) -> None:
        super().__init__()
        if not 0 < dt < math.inf:
            raise InputError(f"dt is the time between sightings, so it must be a positive number, not {dt!r}")
        self.config = config
        with torch.random.fork_rng(devices=[]):  # torch's layers draw from the global generator, which is put back
            torch.default_generator.manual_seed(int(np.random.default_rng(seed).integers(2**63)))
            self.network = MoverNetwork(dt, config) if config.mixture else ConstantVelocity(dt, config)
        self.seed, self.replay, self.optimiser = seed, MoverReplay(config.capacity), Optimiser(self.network)
        self.register_buffer("updates", torch.zeros((), dtype=torch.int64))
        self.to(device)
        self.set_rules(rules)

    def set_rules(self, rules: Spec | None) -> None:
        """Take up other rules with no retraining. Episodes are only ever trained on under the rules that they had."""
        if rules is not None and not isinstance(rules, Spec):
            raise InputError(f"the movers' rules must be a Spec or None, not {rules!r}; write stlgym.Spec(text)")
        self.network.set_rules(rules)
        self.rules, self._fingerprint = rules, fingerprint(rules)

    @torch.inference_mode()
    def start(self, batch: int, movers: int) -> MoverBelief:
        """The belief before any sighting."""
        tracks = self.network.begin(self.network.tensor(np.zeros((2, batch * movers))))
        return MoverBelief(tracks, np.zeros((batch, movers), bool))

    @torch.inference_mode()
    def filter(
        self,
        belief: MoverBelief,
        positions: np.ndarray,  # [B,N,2]; where not seen, only a stand-in for a mover that has never been
        seen: np.ndarray,  # [B,N] bool
        static: Mapping[str, np.ndarray],  # signal name -> [B]
        first: np.ndarray,  # [B] bool: these rows start anew
    ) -> MoverBelief:
        """The belief one step later."""
        network, shape = self.network, belief.known.shape
        positions, seen = _sightings(positions, seen, shape)
        anew = _shaped("first", first, bool, shape[:1])[:, None] | ~belief.known
        if not seen.size:
            return belief
        position, scene = network.tensor(positions.reshape(-1, 2).T), network.scene(_static(static, shape[:1]))
        tracks = network.observe(belief.tracks, position, network.tensor(seen.reshape(-1)), scene)[0]
        if anew.any():
            where = network.tensor(anew.reshape(-1)).bool()
            tracks = Tracks(*(torch.where(where, *pair) for pair in zip(network.begin(position), tracks, strict=True)))
        return MoverBelief(tracks, seen | ~anew)

    @torch.inference_mode()
    def imagine(
        self,
        belief: MoverBelief,
        static: Mapping[str, np.ndarray],
        horizon: int,
        samples: int,
        keys: np.ndarray,  # [B] uint64: all that is random in a row's futures follows from its key
    ) -> np.ndarray:
        """Positions 1 to `horizon` steps from now, float32 [B,H,N,2,S]. Sample 0 takes the likeliest mode each time.

        With `mean_only`, S is 1, and that future is the mean of the samples.
        """
        if horizon < 1 or samples < 1:
            raise InputError(f"horizon and samples must be 1 or more, not {horizon} and {samples}")
        network, (batch, movers), mean_only = self.network, belief.known.shape, self.config.mean_only
        if not belief.known.size:
            return np.empty((batch, horizon, movers, 2, 1 if mean_only else samples), np.float32)
        draws = network.draw(_shaped("keys", keys, np.uint64, (batch,)), movers, horizon, samples)
        paths = network.imagine(belief.tracks, network.scene(_static(static, (batch,))), draws).paths[:, :horizon]
        paths = paths.mean(-1, keepdim=True) if mean_only else paths
        return paths.unflatten(2, (batch, movers)).permute(2, 1, 3, 0, 4).contiguous().numpy(force=True)

    def remember(self, positions: np.ndarray, seen: np.ndarray, static: Mapping[str, float]) -> None:
        """Store a copy of one episode: positions [T,N,2], seen [T,N]."""
        if np.ndim(seen) != 2:
            raise InputError(f"seen must have shape [steps, movers], not {list(np.shape(seen))}")
        positions, seen = _sightings(positions, seen, np.shape(seen))
        values = {name: float(value) for name, value in _static(static, ()).items()}
        if seen.any():
            self.replay.add(Episode(positions, seen, values, self._fingerprint))

    @torch.enable_grad()
    def update(self, steps: int) -> dict[str, float]:
        """Take gradient steps, and give each loss's mean over them; nothing, if there is no episode to learn from."""
        network, config = self.network, self.config
        lead, updates = config.burn_in + config.window, int(self.updates)
        means: dict[str, float] = {}
        for update in range(updates, updates + steps):
            rng = np.random.default_rng([self.seed, update])
            windows = self.replay.sample(
                rng, config.batch, lead + config.forecast * network.stride, lead, self._fingerprint
            )
            if windows is None:
                break
            named = losses(network, windows, rng)
            # The rate never falls below a tenth, so that the model can follow movers that change.
            rate = config.learning_rate * max(0.1, 1 / (1 + update / HALVED_AFTER))
            self.optimiser.descend(torch.stack(list(named.values())).sum(), rate)
            self.updates += 1
            means = {name: means.get(name, 0.0) + loss.item() / steps for name, loss in named.items()}
        return means


def _shaped(name: str, values: Any, dtype: type, shape: tuple[int, ...]) -> np.ndarray:
    array: np.ndarray = np.array(values, dtype)
    if array.shape != shape:
        raise InputError(f"{name} must have shape {list(shape)}, not {list(array.shape)}")
    return array


def _sightings(positions: np.ndarray, seen: np.ndarray, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Checked copies, with 0 for a position that was not seen and is not finite."""
    positions, seen = _shaped("positions", positions, np.float32, (*shape, 2)), _shaped("seen", seen, bool, shape)
    bad = ~np.isfinite(positions)
    if bad[seen].any():
        where = np.argwhere(bad.any(-1) & seen)[0].tolist()
        raise InputError(f"positions{where} is not finite: set seen{where} to False if that mover is missing")
    positions[bad] = 0
    return positions, seen


def _static(static: Mapping[str, Any], shape: tuple[int, ...]) -> dict[str, np.ndarray]:
    return {name: _shaped(f"the static signal {name!r}", value, np.float32, shape) for name, value in static.items()}
