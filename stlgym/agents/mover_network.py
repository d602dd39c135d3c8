"""A GRU with four manoeuvre experts behind an STL gate: one step of filtering, and sampled futures.

All of it is torch, and B counts single movers. Only modes, speed, surprise and robustness reach the GRU, never a
position, a heading or a shape, so that the weights fit any layout and any number of movers.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from stlgym.agents.mover_config import MoverConfig
from stlgym.agents.mover_filter import Gaussians, correct, mix, predict, rotation
from stlgym.agents.mover_motion import LookAhead, Pose, Scene, to_pose, travel
from stlgym.nn.gate import STLGate, blend, log_posterior
from stlgym.stl.spec import Spec

# Before training the modes are constant velocity, accelerate, turn left and turn right: m/s^2 and rad/s.
FIRST_MANOEUVRES = ((0.0, 0.0), (1.0, 0.0), (0.0, 1.5), (0.0, -1.5))
MODES = len(FIRST_MANOEUVRES)
KNOTS, KNOTS_PER_LOG = 32, 12  # a manoeuvre is piecewise linear in log(1 + speed), up to 12 m/s
UNKNOWN_SPEED = 2.0  # m/s: the deviation of each component of the velocity of a mover seen once
NEAR = 0.5  # the robustness at which the GRU's view of it begins to saturate
STARTLING = 0.1  # m: likewise for the gap between a sighting and its prediction
SURPRISES = 4  # that gap along the heading and across it; whether seen; whether imagined
INPUT_GAIN = 3.0  # a GRU's first weights are small, and inputs of size 1 would take many updates to matter


class Tracks(NamedTuple):
    """What the filter knows of B movers."""

    mean: Tensor  # [B,M,4]: x, y, vx, vy, given each mode
    covariance: Tensor  # [B,M,4,4]
    log_modes: Tensor  # [B,M]
    hidden: Tensor  # [B,D]
    surprise: Tensor  # [B,SURPRISES], of the last step


class Decision(NamedTuple):
    hidden: Tensor  # [B,D]
    logits: Tensor  # [B,M(from),M(to)]
    manoeuvres: Tensor  # [B,M,2]: acceleration and turn rate
    robustness: Tensor | None  # [B,M,1]; None without rules


class Draws(NamedTuple):
    """The randomness of S futures. Sample 0 has no noise, and takes the likeliest mode whatever `modes` holds."""

    modes: Tensor  # [1 + decisions,B,S], uniform
    start: Tensor  # [B,1,4,S], normal
    drift: Tensor  # [decisions,B*S,2], normal


class MoverNetwork(nn.Module):
    knots: Tensor

    def __init__(self, dt: float, config: MoverConfig) -> None:
        super().__init__()
        self.dt, self.config = dt, config
        self.stride = max(1, round(config.decide_every / dt))
        self.look_ahead: LookAhead | None = None
        cap = NEAR if config.capped else None
        self.gate = STLGate(None, beta=5.0 if config.gate else 0.0, learn_beta=config.gate, cap=cap, softness=0.2)
        cruise = torch.eye(MODES)[0]
        self.first_logits = nn.Parameter(cruise.clone())
        self.logits = nn.Parameter(math.log(5.0 / dt) * torch.eye(MODES) + cruise)  # a mode lasts about a second
        self.manoeuvres = nn.Parameter(torch.tensor(FIRST_MANOEUVRES).flatten())
        self.by_speed = nn.Parameter(torch.zeros(KNOTS, 2 * MODES))
        self.log_sensor_noise = nn.Parameter(torch.tensor(0.04).log())  # m
        self.log_drift = nn.Parameter(torch.full((MODES, 2), 0.2).log())  # m/s in a second, along and across
        self.cell = nn.GRUCell(2 * MODES + 1 + SURPRISES, config.hidden)
        self.head = nn.Linear(config.hidden, MODES * (MODES + 2))
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)
        self.register_buffer("knots", torch.arange(KNOTS).float(), persistent=False)

    def set_rules(self, rules: Spec | None) -> None:
        config, self.look_ahead = self.config, None
        if rules is not None and config.gate:
            self.look_ahead = LookAhead(rules, self.dt, config.look_ahead, config.look_every)
        self.gate.set_specs(self.look_ahead.rules if self.look_ahead else None)

    def tensor(self, array: np.ndarray) -> Tensor:
        """A float32 copy on this network's device."""
        return torch.from_numpy(np.array(array, np.float32)).to(self.knots.device, non_blocking=True)

    def scene(self, static: Mapping[str, np.ndarray], layouts: int, movers: int) -> Scene | None:
        """For `movers` in each layout, or None without rules.  signal name -> [layouts]"""
        if self.look_ahead is None:
            return None
        values = self.tensor(np.array(list(static.values())).reshape(-1, layouts))
        return self.look_ahead.scene(static, values, MODES, movers)

    def begin(self, position: Tensor) -> Tracks:
        """Movers seen once, at `position` [B,2]."""
        rows, noise = len(position), self.log_sensor_noise.exp().expand(2)
        return Tracks(
            torch.cat([position, torch.zeros_like(position)], -1).unsqueeze(1).expand(-1, MODES, -1),
            torch.cat([noise, torch.full_like(noise, UNKNOWN_SPEED)]).square().diag().expand(rows, MODES, 4, 4),
            self.first_logits.log_softmax(-1).expand(rows, -1),
            position.new_zeros(rows, self.config.hidden),
            position.new_zeros(rows, SURPRISES),
        )

    def observe(self, tracks: Tracks, position: Tensor, seen: Tensor, scene: Scene | None) -> tuple[Tracks, Tensor]:
        """One step of the filter, and log p(y) [B]. `position` [B,2] counts only where `seen` [B,1] is 1."""
        modes = tracks.log_modes.exp()
        pose = to_pose(*blend(modes, tracks.mean).detach().unbind(-1))
        decision = self._decide(pose, modes, tracks.surprise, tracks.hidden, scene)
        transitions = self.gate.log_transition(decision.logits, decision.robustness)
        log_prior = log_posterior(tracks.log_modes, transitions)
        origins = (tracks.log_modes.unsqueeze(1) + transitions.mT).softmax(-1)
        states = mix(Gaussians(tracks.mean, tracks.covariance), origins)
        states = predict(states, decision.manoeuvres, pose.heading, self._drift(self.dt), self.dt)
        gap = (position - blend(log_prior.exp(), states.mean)[:, :2]).detach()
        gap = (gap.unsqueeze(-1) * rotation(pose.heading)).sum(-2)
        surprise = torch.cat([(gap / STARTLING).tanh() * seen, seen, torch.zeros_like(seen)], -1)
        states, log_likelihood = correct(states, position, seen, (2 * self.log_sensor_noise).exp())
        joint = log_prior + log_likelihood
        return Tracks(*states, joint.log_softmax(-1), decision.hidden, surprise), joint.logsumexp(-1)

    def draw(self, rng: np.random.Generator, rows: int, decisions: int, samples: int) -> Draws:
        """Each choice's uniforms fall one into each of S - 1 equal parts, so that few samples still cover the modes."""
        shape = (1 + decisions, rows, samples - 1)
        modes = np.zeros((1 + decisions, rows, samples), np.float32)
        modes[..., 1:] = (rng.random(shape).argsort(-1) + rng.random(shape)) / max(1, samples - 1)
        start = rng.standard_normal((rows, 1, 4, samples), np.float32)
        drift = rng.standard_normal((decisions, rows, samples, 2), np.float32)
        start[..., 0] = drift[:, :, 0] = 0
        return Draws(self.tensor(modes), self.tensor(start), self.tensor(drift).flatten(1, 2))

    def imagine(self, tracks: Tracks, scene: Scene | None, draws: Draws) -> tuple[Tensor, Tensor]:
        """Positions [decisions * stride,2,B,S], and the log probability [decisions,B,S] of the choices up to each."""
        shape, device = draws.modes.shape[1:], self.knots.device
        mode = _choose(tracks.log_modes.unsqueeze(1).expand(*shape, -1), draws.modes[0])  # [B,S]
        chances = [tracks.log_modes.gather(1, mode).flatten()]
        pose, mode = _sample_pose(tracks, mode, draws.start), mode.flatten()
        hidden, rows = tracks.hidden.repeat_interleave(shape[1], 0), torch.arange(len(mode), device=device)
        one_hot = torch.eye(MODES, device=device)
        surprise = torch.eye(SURPRISES, device=device)[-1].expand(len(mode), -1)
        times = torch.arange(1, self.stride + 1, device=device).unsqueeze(1) * self.dt
        drift = self._drift(self.stride * self.dt).detach()
        paths = []
        for uniform, noise in zip(draws.modes[1:], draws.drift, strict=True):
            modes = one_hot.index_select(0, mode)
            hidden, logits, manoeuvres, robustness = self._decide(pose, modes, surprise, hidden, scene)
            # One choice stands for `stride` steps, so the odds of leaving a mode are that many times higher.
            logits = logits[rows, mode].sub(modes, alpha=math.log(self.stride))
            transitions = self.gate.log_transition(logits.unsqueeze(1), robustness).squeeze(1)
            mode = _choose(transitions.view(*shape, MODES), uniform).flatten()
            chances.append(transitions[rows, mode])
            along, across = (drift.index_select(0, mode) * noise).unbind(-1)
            ahead = pose.speed + along
            pose = Pose(pose.x, pose.y, pose.heading + torch.atan2(across, ahead.detach()), ahead.abs())
            acceleration, turn_rate = manoeuvres[rows, mode].unbind(-1)
            path = travel(pose, acceleration, turn_rate, times, self.dt)
            pose = Pose(*(value[-1] for value in path))
            paths.append(torch.stack([path.x, path.y], 1))
        return torch.cat(paths).unflatten(-1, shape), torch.stack(chances).cumsum(0)[1:].unflatten(-1, shape)

    def _decide(self, pose: Pose, modes: Tensor, surprise: Tensor, hidden: Tensor, scene: Scene | None) -> Decision:
        """The experts propose, the rules score each proposal, and the GRU refines both manoeuvres and logits."""
        place = (pose.speed.detach().log1p() * KNOTS_PER_LOG).clamp(max=KNOTS - 1).unsqueeze(-1)
        hats = (1 - (place - self.knots).abs()).relu()  # [B,KNOTS]
        manoeuvres = torch.addmm(self.manoeuvres, hats, self.by_speed).unflatten(-1, (MODES, 2))
        robustness, danger = self._look(pose, manoeuvres, scene)
        inputs = torch.cat([modes * INPUT_GAIN, danger, place / KNOTS_PER_LOG, surprise], -1)
        hidden = self.cell(inputs, hidden)
        logits, changes = self.head(hidden).unflatten(-1, (MODES, -1)).split([MODES, 2], -1)
        return Decision(hidden, self.logits + logits, manoeuvres.add(changes, alpha=0.5), robustness)

    def _look(self, pose: Pose, manoeuvres: Tensor, scene: Scene | None) -> tuple[Tensor | None, Tensor]:
        """rho [B,M,1] for the gate, and what the GRU learns of its surroundings, [B,M]."""
        robustness = None if scene is None else self._score(pose, manoeuvres, scene)
        if robustness is None or not self.config.rules_in_state:
            return robustness, manoeuvres.new_zeros(manoeuvres.shape[:2])
        return robustness, torch.sigmoid(robustness.squeeze(-1) * (-2 / NEAR)) * (2 * INPUT_GAIN)

    @torch.no_grad()
    def _score(self, pose: Pose, manoeuvres: Tensor, scene: Scene) -> Tensor:
        """rho [B,M,1]"""
        return self.gate.robustness(scene.rollouts(pose, manoeuvres)).flatten(1, 2).transpose(0, 1).contiguous()

    def _drift(self, seconds: float) -> Tensor:
        return self.log_drift.exp() * math.sqrt(seconds)


def _choose(log_probabilities: Tensor, uniform: Tensor) -> Tensor:
    """[B,S,M], [B,S] -> [B,S]"""
    mode = (log_probabilities.detach().exp().cumsum(-1)[..., :-1] <= uniform.unsqueeze(-1)).sum(-1)
    mode[:, 0] = log_probabilities[:, 0].argmax(-1)
    return mode


def _sample_pose(tracks: Tracks, mode: Tensor, noise: Tensor) -> Pose:
    """A pose [B*S] from the Gaussian of each `mode` [B,S]."""
    root = torch.linalg.cholesky_ex(tracks.covariance.detach()).L  # `cholesky` would wait for the device's verdict
    states = tracks.mean.unsqueeze(-1) + root @ noise  # [B,M,4,S]
    chosen = states.gather(1, mode[:, None, None].expand(-1, 1, 4, -1))
    return to_pose(*chosen.permute(1, 2, 0, 3).reshape(4, -1))
