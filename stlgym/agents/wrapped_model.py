"""A model of any env with vector observations: how they change, what signals they give, and where the env ends."""

from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from stlgym.agents.wrapped_networks import Dynamics, Perceptron, ReadOut, Units

FIRST_FIT = 3  # the first fit takes this many times the updates of a later one
FARTHEST = 1e3  # standard deviations: it keeps a poor model's rollout finite
TYPICAL = 256  # observations that stand for the replay
RAMP = 0.1  # the share of a fit in which the learning rate rises, before it falls to 0


@dataclass(frozen=True)
class ModelConfig:
    """The preset world-model-wrapped.toml gives the values, and says what each means."""

    warmup: Annotated[int, Field(ge=2)]
    every: Annotated[int, Field(ge=1)]
    updates: Annotated[int, Field(ge=1, le=100_000)]
    batch: Annotated[int, Field(ge=1, le=65_536)]
    window: Annotated[int, Field(ge=1, le=100)]
    hidden: Annotated[int, Field(ge=1, le=4096)]
    learning_rate: Annotated[float, Field(gt=0, le=1)]
    memory: Annotated[int, Field(ge=100, le=10_000_000)]


class Frames(NamedTuple):
    """What was seen at N consecutive samples, or at one."""

    observation: Any  # [N, D]
    signals: Any  # [N, R] for the read-out; NaN where unknown
    action: Any  # [N, A] that led here, in [-1, 1]
    follows: Any  # [N, 1]: 1 if the frame before is the same episode's sample before
    terminal: Any  # [N, 1]: 1 if the env itself ended here


class WrappedModel(nn.Module):
    frames: Tensor  # the replay [N, the fields of Frames side by side]
    limits: Tensor  # [2, D] of an imagined observation, in standard units
    typical: Tensor  # [TYPICAL, D]
    fits: Tensor
    knows_endings: Tensor

    def __init__(
        self, bounds: np.ndarray, actions: int, signals: int, seed: int, device: torch.device, config: ModelConfig
    ) -> None:
        """`bounds` [2, D] are the observation's, and `signals` counts those to read out."""
        super().__init__()
        size, generator = bounds.shape[1], torch.Generator().manual_seed(seed)
        self.config, self.seed, self.device, self.bounds = config, seed, device, bounds
        self.units, self.dynamics = Units(size), Dynamics(size, actions, config.hidden, generator)
        self.ending = Perceptron(size, config.hidden, 1, generator)
        self.read_out = ReadOut(size, signals, config.hidden, generator) if signals else None
        self._widths, self._unfiled = [size, signals, actions, 1, 1], list[np.ndarray]()
        self.register_buffer("frames", torch.zeros(0, sum(self._widths)))
        self.register_buffer("limits", torch.tensor([[-FARTHEST], [FARTHEST]]).repeat(1, size))
        self.register_buffer("typical", torch.zeros(TYPICAL, size))
        self.register_buffer("fits", torch.tensor(0))
        self.register_buffer("knows_endings", torch.tensor(False))
        self.to(device)

    def remember(self, frame: Frames) -> None:
        self._unfiled.append(np.hstack(frame, dtype=np.float32))

    def _file(self) -> None:
        if self._unfiled:
            self.frames = torch.cat([self.frames, self._tensor(np.stack(self._unfiled))])[-self.config.memory :]
            self._unfiled.clear()

    def state_dict(self, *args: Any, **options: Any) -> Any:
        self._file()
        return super().state_dict(*args, **options)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        self.frames = self.frames.new_zeros(len(state[prefix + "frames"]), self.frames.shape[1])
        super()._load_from_state_dict(state, prefix, *args)

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self.device)

    @torch.enable_grad()
    def fit(self) -> None:
        """One round of training on the replay. Each has its own optimiser, so a checkpoint needs none."""
        self._file()
        data, config = self._calibrate(Frames(*self.frames.split(self._widths, 1))), self.config
        starts, ends = data.follows[1:, 0].nonzero()[:, 0], data.terminal[1:, 0].nonzero()[:, 0] + 1
        rng, updates = np.random.default_rng([self.seed, int(self.fits)]), config.updates
        updates *= 1 if self.fits else FIRST_FIT
        optimiser = torch.optim.Adam(self.parameters(), betas=(0.9, 0.99), fused=True)

        def draw(rows: Tensor) -> Tensor:
            return rows[torch.as_tensor(rng.integers(len(rows), size=config.batch), device=self.device)]

        for done in (np.arange(updates) + 0.5) / updates:
            rows = draw(starts)
            loss = self._dynamics_loss(data, rows)
            if self.read_out is not None:
                loss = loss + self.read_out.loss(data.observation[rows + 1], data.signals[rows + 1])
            if len(ends):
                loss = loss + self._ending_loss(data, rows, draw(ends))
            optimiser.param_groups[0]["lr"] = config.learning_rate * float(min(done / RAMP, (1 - done) / (1 - RAMP)))
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
        self.fits += 1
        self.knows_endings.fill_(len(ends) > 0)

    def _calibrate(self, data: Frames) -> Frames:
        """Measure the units, and give the data with its observations in them."""
        self.units.measure(data.observation)
        self.typical = data.observation[
            torch.linspace(0, len(data.observation) - 1, TYPICAL, dtype=torch.float64).long()
        ]
        if self.read_out is not None:
            self.read_out.units.measure(data.signals)
        seen = self.units.standard(data.observation)
        self.dynamics.pace.copy_(seen.diff(dim=0)[data.follows[1:, 0] > 0].square().mean(0).sqrt())
        low, high = self.units.standard(self._tensor(self.bounds)).clamp(-FARTHEST, FARTHEST)
        self.limits = torch.stack([low.minimum(seen.amin(0)), high.maximum(seen.amax(0))])  # some envs overstep theirs
        return data._replace(observation=seen)

    def _dynamics_loss(self, data: Frames, starts: Tensor) -> Tensor:
        rows = starts + torch.arange(self.config.window + 1, device=self.device)[:, None]  # [H + 1, N]
        stored, rows = rows < len(data.follows), rows.clamp(max=len(data.follows) - 1)
        valid = (data.follows[rows, 0] * stored)[1:].cumprod(0)
        return self.dynamics.loss(data.observation[rows], data.action[rows[1:]], valid)

    def _ending_loss(self, data: Frames, others: Tensor, ends: Tensor) -> Tensor:
        """Endings are rare, so they are drawn as often as other samples. So are those just before, to fix the edge."""
        rows = torch.cat([others, ends, ends - 1])
        return functional.binary_cross_entropy_with_logits(self.ending(data.observation[rows]), data.terminal[rows])

    @torch.inference_mode()
    def rollout(self, observations: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Observations [B, D] and actions [B, H, A, K] -> [B, H, D + R + 1, K].

        The rows are the observation after each action, its read-out, and the log-odds that the env ends there.
        """
        batch, horizon, _, plans = actions.shape
        now, (low, high) = self.units.standard(self._tensor(observations)).repeat_interleave(plans, 0), self.limits
        path = []
        for action in self._tensor(actions).permute(1, 0, 3, 2).flatten(1, 2):
            now = self.dynamics.forward(now, action).clamp_(low, high)
            path.append(now)
        seen = torch.cat(path)
        odds = self.ending(seen) if self.knows_endings else torch.full_like(seen[:, :1], -torch.inf)
        rows = torch.cat([self.units.natural(seen), self._read(seen), odds], 1)
        return rows.view(horizon, batch, plans, -1).permute(1, 0, 3, 2).contiguous().cpu().numpy()

    @torch.inference_mode()
    def read(self, observations: np.ndarray) -> np.ndarray:
        """[B, D] -> [B, D + R]: the observations and their read-out."""
        return np.hstack([observations, self._read(self.units.standard(self._tensor(observations))).cpu().numpy()])

    def _read(self, seen: Tensor) -> Tensor:
        return seen[:, :0] if self.read_out is None else self.read_out(seen)
