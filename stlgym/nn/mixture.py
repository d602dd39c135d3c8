"""A mixture of GRU experts behind an STL gate, for points that move in a plane and are seen with gaps.

Each step is the gate's four equations in order. Expert i is its own GRU f_i, which all start from one blended hidden
state. To be scored, it runs alone for H steps, feeding on its own output. Its signals are `self.x`, `self.y` and
`self.speed`. No position or heading reaches a GRU, so the weights fit any layout.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot, pad

from stlgym.errors import InputError
from stlgym.nn.gate import HUGE, STLGate, blend, log_posterior, rule_loss

FIRST_MANOEUVRES = ((0.0, 0.0), (1.0, 0.0), (0.0, 2.0), (0.0, -2.0))  # cruise, accelerate, left, right: m/s^2, rad/s
FIRST_DEVIATION = 0.05  # m, of a sighting from its prediction
STARTLING = 0.1  # m: the gap between those two at which a GRU's view of it begins to saturate
CUES = 4  # that gap along the heading and across it; the log of the steps since a sighting; whether imagined


class MixtureState(NamedTuple):
    hidden: Tensor  # [B,D]: h
    belief: Tensor  # [B,M]: pi
    motion: Tensor  # [B,4]: x, y, vx, vy
    cues: Tensor  # [B,CUES]; with the speed, they make up u
    sightings: Tensor  # [B]: how many there have been
    elapsed: Tensor  # [B]: steps from the last of them to the next step


class MixtureStep(NamedTuple):
    state: MixtureState
    prediction: Tensor  # [B,2]: the mean position, before the sighting was taken in
    log_evidence: Tensor  # [B]: log p(y), and 0 where there was no sighting
    robustness: Tensor  # [B,specs]: the experts' rho, weighted by their chances before the sighting


class Futures(NamedTuple):
    positions: Tensor  # [T,B,2]
    log_chances: Tensor  # [T,B], of the experts drawn up to each step; 0 for a blended rollout


class GRUMixture(nn.Module):
    """`gate` holds the rules; `STLGate(None)` gives a softmax-gated mixture, and with one expert a plain GRU.

    `static` maps the rules' other signals to [B]. With `through_robustness` gradients reach the experts through
    their look-aheads too, and otherwise robustness trains only the gate.
    """

    def __init__(
        self,
        gate: STLGate,
        dt: float,
        *,
        experts: int = 4,
        hidden: int = 16,
        look_ahead: int = 8,
        through_robustness: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(gate, STLGate):
            raise InputError(f"gate must be an STLGate, not {type(gate).__name__}; write STLGate(spec)")
        if not 0 < dt < math.inf:
            raise InputError(f"dt is the time between steps, so it must be a positive number, not {dt!r}")
        for name, count in (("experts", experts), ("hidden", hidden), ("look_ahead", look_ahead)):
            if not isinstance(count, int) or count < 1:
                raise InputError(f"{name} must be a whole number above 0, not {count!r}")
        self.gate, self.dt, self.experts, self.hidden = gate, dt, experts, hidden
        self.look_ahead, self.through_robustness = look_ahead, through_robustness
        self.from_input, self.from_hidden = (
            _Linears(experts, 1 + CUES, 3 * hidden),
            _Linears(experts, hidden, 3 * hidden),
        )
        self.manoeuvre = _Linears(experts, hidden, 2)  # acceleration and turn rate
        self.trust = _Linears(experts, hidden, 4)  # log deviations along and across; gains of position and velocity
        self.logits = nn.Linear(hidden, experts * experts)
        self.log_drift = nn.Parameter(torch.full((experts, 2), 0.2).log())  # m/s in a second, along and across
        with torch.no_grad():
            for layer in (self.manoeuvre, self.trust, self.logits):
                layer.weight.zero_()
            self.trust.bias.zero_()
            self.manoeuvre.bias[:4, 0] = torch.tensor(FIRST_MANOEUVRES)[:experts]
            self.logits.bias.copy_(math.log(5.0 / dt) * torch.eye(experts).flatten())  # a mode lasts about a second

    def begin(self, position: Tensor) -> MixtureState:
        """Points seen once, at `position` [B,2]."""
        if position.ndim != 2 or position.shape[1] != 2:
            raise InputError(f"position must be [tracks, 2], not {list(position.shape)}")
        if position.dtype != self.log_drift.dtype:
            raise InputError(f"position is {position.dtype}: convert it to the model's {self.log_drift.dtype}")
        ones = position.new_ones(len(position))
        hidden, cues = position.new_zeros(len(position), self.hidden), position.new_zeros(len(position), CUES)
        belief = position.new_full((len(position), self.experts), 1 / self.experts)
        return MixtureState(hidden, belief, pad(position, (0, 2)), cues, ones, ones)

    def forward(self, state: MixtureState, position: Tensor, seen: Tensor, static: Mapping[str, Tensor]) -> MixtureStep:
        """One step of the filter. `position` [B,2] counts only where `seen` [B] is True, and may be NaN elsewhere."""
        if position.shape != (len(state.belief), 2) or seen.shape != position.shape[:1] or seen.dtype != torch.bool:
            raise InputError(
                f"position must be [{len(state.belief)}, 2] and seen a bool [{len(state.belief)}], "
                f"not {list(position.shape)} and {seen.dtype} {list(seen.shape)}"
            )
        hidden, motion = self._advance(*self._fan_out(state), state.cues)  # [M,B,D], [M,B,4]
        robustness = self._score(hidden, motion, static)
        transitions = self._transitions(state, robustness)
        log_prior = log_posterior(state.belief.clamp_min(1e-30).log(), transitions)
        gap = torch.where(seen[:, None], position, motion[..., :2]) - motion[..., :2]
        local_gap = _turn(gap, _heading(motion.detach()), -1)
        log_likelihood, gains = self._weigh(hidden, local_gap, state)
        joint = log_prior + log_likelihood.T * seen[:, None]
        belief, prior = joint.softmax(-1), log_prior.exp()
        corrected = motion + (gains.unsqueeze(-1) * gap.unsqueeze(-2)).flatten(-2)
        elapsed = torch.where(seen, 1.0, state.elapsed + 1)
        surprise = (_blend(prior, local_gap).detach() / STARTLING).tanh()
        cues = torch.cat([surprise, pad(elapsed.log()[:, None], (0, 1))], -1)
        state = MixtureState(
            _blend(belief, hidden), belief, _blend(belief, corrected), cues, state.sightings + seen, elapsed
        )
        expected = prior[:, :0] if robustness is None else blend(prior, robustness.clamp(-HUGE, HUGE))
        return MixtureStep(state, _blend(prior, motion)[:, :2], joint.logsumexp(-1) * seen, expected)

    def imagine(
        self,
        state: MixtureState,
        static: Mapping[str, Tensor],
        steps: int,
        draws: tuple[Tensor, Tensor] | None = None,
        look_every: int = 1,
    ) -> Futures:
        """The next `steps` positions. The experts are scored anew every `look_every` steps.

        With no `draws` the experts are blended, with p(y|i) = 1. A blend of left and right is straight on, so for one
        possible future give uniform [steps,B] and normal [steps,B,2] draws, which choose an expert and add drift.
        """
        if steps < 1 or look_every < 1:
            raise InputError(f"steps and look_every must be 1 or more, not {steps} and {look_every}")
        shape = (steps, len(state.belief))
        if draws is not None and (draws[0].shape != shape or draws[1].shape != (*shape, 2)):
            raise InputError(f"draws must be torch.rand{shape} and torch.randn{(*shape, 2)}")
        state = state._replace(cues=_imagined(state.cues))
        positions, chances, robustness = [], [], None
        for t in range(steps):
            hidden, motion = self._advance(*self._fan_out(state), state.cues)
            if t % look_every == 0:
                robustness = self._score(hidden, motion, static)
            log_belief = log_posterior(state.belief.clamp_min(1e-30).log(), self._transitions(state, robustness))
            belief = log_belief.exp() if draws is None else _draw(log_belief, draws[0][t])
            motion = _blend(belief, motion)
            if draws is not None:
                kick = belief @ self.log_drift.exp() * (draws[1][t] * math.sqrt(self.dt))
                motion = motion + pad(_turn(kick, _heading(motion.detach())), (2, 0))
            state = state._replace(hidden=_blend(belief, hidden), belief=belief, motion=motion)
            positions.append(motion[:, :2])
            chances.append((belief * log_belief).sum(-1) * (draws is not None))
        return Futures(torch.stack(positions), torch.stack(chances).cumsum(0))

    @staticmethod
    def loss(steps: Sequence[MixtureStep], rule_weight: float) -> Tensor:
        """-log p(y) + lambda * softplus(-rho), as a mean over tracks and steps. `rule_weight` is lambda."""
        task = -torch.stack([step.log_evidence for step in steps]).mean()
        robustness = torch.stack([step.robustness for step in steps])
        return task + rule_weight * rule_loss(robustness)

    def _fan_out(self, state: MixtureState) -> tuple[Tensor, Tensor]:
        return state.hidden.expand(self.experts, -1, -1), state.motion.expand(self.experts, -1, -1)

    def _advance(self, hidden: Tensor, motion: Tensor, cues: Tensor) -> tuple[Tensor, Tensor]:
        """f_i(h, u) for every expert, and the move that each then makes."""
        position, velocity = motion.split(2, -1)
        speed = _speed(motion)
        inputs = torch.cat([speed.detach() - 2, 3 * cues.expand(self.experts, -1, -1)], -1)
        hidden = gru_update(self.from_input(inputs), self.from_hidden(hidden), hidden, -1)
        faster, turn = (self.manoeuvre(hidden) * self.dt).split(1, -1)
        velocity = _turn(velocity * (1 + faster / speed).relu(), (turn[..., 0].cos(), turn[..., 0].sin()))
        return hidden, torch.cat([position.add(velocity, alpha=self.dt), velocity], -1)

    def _score(self, hidden: Tensor, motion: Tensor, static: Mapping[str, Tensor]) -> Tensor | None:
        """rho [B,M,specs] of each expert's own rollout, given its first step, or None without rules."""
        if not self.gate.specs:
            return None
        for spec in self.gate.specs:
            if spec.dt != self.dt:
                raise InputError(
                    f"the gate's spec has dt={spec.dt}, and the model {self.dt}: write Spec(..., dt={self.dt})"
                )
        for name, value in static.items():
            if not isinstance(value, Tensor) or value.shape not in ((1,), motion.shape[1:2]):
                raise InputError(f"the static signal {name!r} must be a tensor of shape [{motion.shape[1]}]")
        with torch.set_grad_enabled(self.through_robustness and torch.is_grad_enabled()):
            path, cues = [motion], _imagined(motion.new_zeros(motion.shape[1], CUES))
            for _ in range(self.look_ahead - 1):
                hidden, motion = self._advance(hidden, motion, cues)
                path.append(motion)
            rollouts = torch.stack(path, -2).transpose(0, 1)  # [B,M,H,4]
            own = {"self.x": rollouts[..., 0], "self.y": rollouts[..., 1], "self.speed": _speed(rollouts)[..., 0]}
            shape = rollouts.shape[:-1]
            return self.gate.robustness(
                {name: value[:, None, None].expand(shape) for name, value in static.items()} | own
            )

    def _transitions(self, state: MixtureState, robustness: Tensor | None) -> Tensor:
        return self.gate.log_transition(self.logits(state.hidden).unflatten(-1, (self.experts, -1)), robustness)

    def _weigh(self, hidden: Tensor, local_gap: Tensor, state: MixtureState) -> tuple[Tensor, Tensor]:
        """Gaussian log p(y|i) [M,B], and the gains [M,B,2] by which the gap corrects position and velocity."""
        log_deviation, gains = self.trust(hidden).split(2, -1)
        elapsed, young = state.elapsed[:, None], 1 / state.sightings[:, None]  # a young track believes its sightings
        log_deviation = log_deviation + (FIRST_DEVIATION * elapsed * (1 + 4 * young**4)).log()
        terms = 0.5 * (local_gap * (-log_deviation).exp()).square() + log_deviation
        position_gain, velocity_gain = torch.maximum(gains.sigmoid(), young).split(1, -1)
        gains = torch.cat([1 - (1 - position_gain) ** 2, velocity_gain / (elapsed * self.dt)], -1)
        return -terms.sum(-1) - math.log(2 * math.pi), gains


class _Linears(nn.Module):
    """One linear layer for each expert.  [M,B,inputs] -> [M,B,outputs]"""

    def __init__(self, experts: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(experts, inputs, outputs).uniform_(-0.25, 0.25))
        self.bias = nn.Parameter(torch.empty(experts, 1, outputs).uniform_(-0.25, 0.25))

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, inputs, self.weight)


def gru_update(from_input: Tensor, from_hidden: Tensor, hidden: Tensor, dim: int) -> Tensor:
    """The update of `torch.nn.GRUCell`, from its two linear maps, which are 3D long on the axis where `hidden` is D."""
    sizes = [2 * hidden.shape[dim], hidden.shape[dim]]
    (outer, fresh), (inner, old) = from_input.split_with_sizes(sizes, dim), from_hidden.split_with_sizes(sizes, dim)
    reset, keep = (outer + inner).sigmoid_().chunk(2, dim)
    return torch.lerp(torch.addcmul(fresh, reset, old).tanh_(), hidden, keep)


def _blend(belief: Tensor, values: Tensor) -> Tensor:
    """[B,M], [M,B,D] -> [B,D]"""
    return blend(belief, values.transpose(0, 1))


def _speed(motion: Tensor) -> Tensor:
    """[...,4] -> [...,1], and never quite 0, where it would have no gradient."""
    return (motion[..., 2:3].square() + motion[..., 3:].square() + 1e-6).sqrt()


def _heading(motion: Tensor) -> tuple[Tensor, Tensor]:
    """Its cosine and sine.  [...,4] -> [...], [...]"""
    angle = torch.atan2(motion[..., 3], motion[..., 2])
    return angle.cos(), angle.sin()


def _turn(vectors: Tensor, by: tuple[Tensor, Tensor], direction: int = 1) -> Tensor:
    """[...,2], anticlockwise by an angle's cosine and sine [...], or clockwise if `direction` is -1."""
    (x, y), (cos, sin) = vectors.unbind(-1), by
    return torch.stack([(x * cos).addcmul(y, sin, value=-direction), (y * cos).addcmul(x, sin, value=direction)], -1)


def _imagined(cues: Tensor) -> Tensor:
    return pad(torch.zeros_like(cues[:, 1:]), (0, 1), value=1.0)


def _draw(log_belief: Tensor, uniform: Tensor) -> Tensor:
    """A belief in one expert only.  [B,M], [B] -> [B,M]"""
    expert = (log_belief.detach().exp().cumsum(-1)[:, :-1] <= uniform[:, None]).sum(-1)
    return one_hot(expert, log_belief.shape[-1]).to(log_belief.dtype)
