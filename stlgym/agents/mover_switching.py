"""Movers that switch among M manoeuvres: one step of filtering, and sampled futures. Subclasses say how they choose.

All of it is torch. B counts single movers, and is the last axis, so that every loop vectorises.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from stlgym.agents.mover_config import MoverConfig
from stlgym.agents.mover_draws import Draws, draw
from stlgym.agents.mover_filter import Gaussians, correct, mix, predict
from stlgym.agents.mover_motion import Legs, Pose, constant, rotation, to_pose, travel
from stlgym.agents.mover_rules import LookAhead, Scene
from stlgym.nn.gate import STLGate, log_posterior
from stlgym.stl.spec import Spec

UNKNOWN_SPEED = 2.0  # m/s: the deviation of each component of the velocity of a mover seen once
NEAR = 0.5  # the robustness at which the gate's cap starts, and the GRU's view of it begins to saturate
STARTLING = 0.1  # m: likewise for the gap between a sighting and its prediction
IMAGINED = (0.0, 0.0, 0.0, 1.0)  # a surprise: that gap along the heading and across it; whether seen; whether imagined


class Tracks(NamedTuple):
    """What the filter knows of B movers."""

    mean: Tensor  # [4,M,B]: x, y, vx, vy, given each mode
    covariance: Tensor  # [4,4,M,B]
    log_modes: Tensor  # [M,B]
    hidden: Tensor  # [D,B]
    surprise: Tensor  # [4,B], of the last step

    def state(self) -> Tensor:
        """The mean x, y, vx, vy [4,B]."""
        return (self.log_modes.exp() * self.mean).sum(1)


class Decision(NamedTuple):
    hidden: Tensor  # [D,B]
    logits: Tensor  # [M(to),M(from),B]
    manoeuvres: Tensor  # [2,M,B]: acceleration and turn rate
    robustness: Tensor | None  # [M,B]; None without rules


class Futures(NamedTuple):
    paths: Tensor  # [2,decisions * stride,B,S]
    choices: list[Tensor]  # [M,B*S] each, one-hot: the mode at the start, and then at each decision
    log_odds: list[Tensor]  # [M,B*S] each: what those were drawn from

    def log_chances(self) -> Tensor:
        """[decisions,B,S]: the log probability of the choices up to each decision."""
        each = (torch.stack(self.choices) * torch.stack(self.log_odds)).sum(1)
        return each.cumsum(0)[1:].unflatten(-1, self.paths.shape[2:])


class SwitchingNetwork(nn.Module):
    running_sums: Tensor  # [M,M]
    differences: Tensor  # [M,M]: the inverse

    def __init__(self, dt: float, config: MoverConfig, modes: int) -> None:
        super().__init__()
        self.dt, self.config, self.modes = dt, config, modes
        self.stride = max(1, round(config.decide_every / dt))
        self.legs = Legs.of(self.stride, dt, dt)
        self.look_ahead: LookAhead | None = None
        self.gated, cap = config.gate and modes > 1, NEAR if config.capped else None
        self.gate = STLGate(None, beta=5.0 if self.gated else 0.0, learn_beta=self.gated, cap=cap, softness=0.2)
        self.first_logits = nn.Parameter(torch.eye(modes, 1))
        self.log_sensor_noise = nn.Parameter(torch.tensor(0.04).log())  # m
        self.log_drift = nn.Parameter(torch.full((2, modes), 0.2).log())  # m/s in a second, along and across
        sums = torch.ones(modes, modes).tril()
        self.register_buffer("differences", torch.eye(modes) - torch.ones(modes - 1).diag(-1), persistent=False)
        sums[-1] = 2  # so that rounding cannot leave the total below a uniform draw
        self.register_buffer("running_sums", sums, persistent=False)

    @property
    def device(self) -> torch.device:
        return self.log_drift.device

    def set_rules(self, rules: Spec | None) -> None:
        config, self.look_ahead = self.config, None
        if rules is not None and self.gated:
            self.look_ahead = LookAhead(rules, self.dt, config.look_ahead, config.look_every)
        self.gate.set_specs(self.look_ahead.rules if self.look_ahead else None)

    def tensor(self, array: np.ndarray) -> Tensor:
        """A contiguous float32 copy on this network's device."""
        return torch.from_numpy(np.array(array, np.float32, order="C")).to(self.device, non_blocking=True)

    def scene(self, static: Mapping[str, np.ndarray]) -> Scene | None:
        """From signal name -> [layouts], or None without rules."""
        if self.look_ahead is None:
            return None
        return Scene(tuple(static), self.tensor(np.array(list(static.values())) if static else np.empty((0, 1))))

    def draw(self, keys: np.ndarray, movers: int, steps: int, samples: int) -> Draws:
        """For futures of at least `steps` steps, of `movers` under each key."""
        return draw(keys, movers, math.ceil(steps / self.stride), samples, self.device)

    def begin(self, position: Tensor) -> Tracks:
        """Movers seen once, at `position` [2,B]."""
        rows, noise = position.shape[1], self.log_sensor_noise.exp().expand(2)
        variances = torch.cat([noise, torch.full_like(noise, UNKNOWN_SPEED)]).square()
        return Tracks(
            torch.cat([position, torch.zeros_like(position)]).unsqueeze(1).expand(-1, self.modes, -1),
            variances.diag().view(4, 4, 1, 1).expand(-1, -1, self.modes, rows),
            self.first_logits.log_softmax(0).expand(-1, rows),
            position.new_zeros(self.config.hidden, rows),
            position.new_zeros(len(IMAGINED), rows),
        )

    def observe(self, tracks: Tracks, position: Tensor, seen: Tensor, scene: Scene | None) -> tuple[Tracks, Tensor]:
        """One step of the filter, and log p(y, i) [M,B]. `position` [2,B] counts only where `seen` [B] is 1."""
        modes = tracks.log_modes.exp()
        pose = to_pose((modes * tracks.mean).sum(1).detach())
        decision = self._decide(pose, modes, tracks.surprise, tracks.hidden, scene)
        transitions = self._transitions(decision.logits, decision.robustness)
        log_prior = log_posterior(tracks.log_modes.T, transitions.transpose(0, 2)).T
        states = mix(Gaussians(tracks.mean, tracks.covariance), (transitions + tracks.log_modes).softmax(1))
        states = predict(states, decision.manoeuvres, pose.heading, self.log_drift.exp() * math.sqrt(self.dt), self.dt)
        with torch.no_grad():
            gap = (position - (log_prior.exp() * states.mean[:2]).sum(1)).unsqueeze(1)
            gap = ((gap * rotation(pose.heading)).sum(0) / STARTLING).tanh()
            surprise = torch.cat([gap, constant((1, 0), gap.device, (2, 1)).expand_as(gap)]) * seen
        states, log_likelihood = correct(states, position, seen, (2 * self.log_sensor_noise).exp())
        joint = log_prior + log_likelihood
        return Tracks(*states, joint.log_softmax(0), decision.hidden, surprise), joint

    def imagine(self, tracks: Tracks, scene: Scene | None, draws: Draws) -> Futures:
        """S futures of each mover: a mode and a state from the belief, and then a new mode every `stride` steps."""
        samples, (first, *uniforms) = draws.start.shape[-1], draws.modes.unbind()
        log_odds = [_repeat(tracks.log_modes, samples)]
        choices = [self._choose(log_odds[0], first, draws.sharpness)]
        pose, hidden = _sample_pose(tracks, choices[0], draws.start), _repeat(tracks.hidden, samples)
        surprise = constant(IMAGINED, first.device, (4, 1)).expand(-1, len(first))
        drift, paths = self._future_drift() * math.sqrt(self.stride * self.dt), []
        for uniform, noise in zip(uniforms, draws.drift.unbind(), strict=True):
            mode = choices[-1]
            hidden, logits, manoeuvres, robustness = self._decide(pose, mode, surprise, hidden, scene)
            # One choice stands for `stride` steps, so the odds of leaving a mode are that many times higher.
            logits = (logits * mode).sum(1).sub(mode, alpha=math.log(self.stride))
            log_odds.append(self._transitions(logits.unsqueeze(1), robustness).squeeze(1))
            mode = self._choose(log_odds[-1], uniform, draws.sharpness)
            along, across = (drift @ mode * noise).unbind()
            ahead = pose.speed + along
            pose = Pose(pose.position, pose.heading + torch.atan2(across, ahead.detach()), ahead.abs())
            path, heading, speed = travel(pose, (manoeuvres * mode).sum(1, keepdim=True), self.legs)
            pose = Pose(path[:, -1, 0], heading[-1, 0], speed[-1, 0])
            choices.append(mode)
            paths.append(path)
        return Futures(torch.cat(paths, 1).view(2, -1, *draws.start.shape[1:]), choices, log_odds)

    def _choose(self, log_probabilities: Tensor, uniform: Tensor, sharpness: Tensor) -> Tensor:
        """The mode in whose share of [0, 1) the `uniform` falls, one-hot.  [M,B], [B], [B] -> [M,B]"""
        chances = (log_probabilities.detach() * sharpness).softmax(0)
        return self.differences @ (self.running_sums @ chances).gt_(uniform)

    def _transitions(self, logits: Tensor, robustness: Tensor | None) -> Tensor:
        """The gate's log T.  [M(to),M(from),B], [M,B] -> [M(to),M(from),B]"""
        scores = None if robustness is None else robustness.T.unsqueeze(-1)
        return self.gate.log_transition(logits.transpose(0, 2), scores).transpose(0, 2)

    def _decide(self, pose: Pose, modes: Tensor, surprise: Tensor, hidden: Tensor, scene: Scene | None) -> Decision:
        """What each mode would do next, and how likely it is, given the present `modes` [M,B]."""
        raise NotImplementedError

    def _future_drift(self) -> Tensor:
        """[2,M]: the deviations of an imagined velocity after a second, along and across."""
        return self.log_drift.detach().exp()


class ConstantVelocity(SwitchingNetwork):
    """A Kalman filter with one mode, which keeps its velocity up to noise.

    The noise of its futures is fitted on its own, since what suits one step is too little for turns that last.
    """

    def __init__(self, dt: float, config: MoverConfig) -> None:
        super().__init__(dt, config, modes=1)
        self.log_future_drift = nn.Parameter(self.log_drift.detach().clone())

    def _decide(self, pose: Pose, modes: Tensor, surprise: Tensor, hidden: Tensor, scene: Scene | None) -> Decision:
        nothing = modes.new_zeros(2, *modes.shape)
        return Decision(hidden, nothing[:1], nothing, None)

    def _future_drift(self) -> Tensor:
        return self.log_future_drift.exp()


def _repeat(values: Tensor, samples: int) -> Tensor:
    """[K,B] -> [K,B*S]"""
    return values.unsqueeze(-1).expand(-1, -1, samples).flatten(1)


def _sample_pose(tracks: Tracks, mode: Tensor, noise: Tensor) -> Pose:
    """A pose [B*S] from the Gaussian of each one-hot `mode` [M,B*S], given `noise` [4,B,S]."""
    # `cholesky` would wait for the device's verdict.
    root = torch.linalg.cholesky_ex(tracks.covariance.detach().permute(3, 2, 0, 1)).L  # [B,M,4,4]
    states = (root.flatten(1, 2) @ noise.transpose(0, 1)).unflatten(1, (-1, 4)).permute(2, 1, 0, 3).contiguous()
    return to_pose(((states + tracks.mean.unsqueeze(-1)).flatten(2) * mode).sum(1))
