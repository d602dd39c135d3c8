"""One expert of the ego model: a small network shaped like a vehicle, whose weights are one flat vector.

With v the velocity (in a car's own frame), a the action, and c a 1 followed by a flag for each named shape:

turn  = w . (x, v_ahead x),  x = (v, a)                    a car only; then x is taken again in the new frame
f     = sum_g c_g W_g x + U hardtanh(V (x, 1))
dv    = f / (1 + sum_g,k c_g s_gk relu(|f| - knot_k)) + b  a learned saturation, and a bias in the world's frame
dbat  = sum_g c_g r_g

Time is in units of TIME_UNIT and acceleration in the vehicle's own unit, so weights are of order 1 in any scenario.
Tensors are [B, features, K]: B sets of weights, each applied to K columns.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stlgym.errors import InputError
from stlgym.sim.scenario import Scenario

TIME_UNIT = 0.5  # s
KNOTS = [0.1 * 1.5**k for k in range(9)]
MAX_SPEED = 20.0  # in the vehicle's units, where full thrust gives about 1: it keeps a poor expert's rollout finite
MAX_FLAGS = 32
IDLE = 0.01  # rollouts leave out a shape whose weights are all below this
BATTERY_SCALE = 5.0  # a battery changes slowly, so its errors count this much more
REST = 0.1  # errors are relative to |(v, a)|, and to this when the vehicle is at rest
STATE, ACTION, CONTEXT = slice(0, 7), slice(7, 9), slice(9, None)  # the rows of a frame


class Weights(NamedTuple):
    force: Tensor  # [B, 2, C * 4]
    saturation: Tensor  # [B, 1, C * knots]
    stretch: Tensor  # [B, 1, 1]: scales all knots, so that one can sit on a sharp limit
    bias: Tensor  # [B, 2, 1]
    hidden: Tensor  # [B, hidden, 4]
    hidden_bias: Tensor  # [B, hidden, 1]
    output: Tensor  # [B, 2, hidden]
    turn: Tensor  # [B, 1, 8], empty for a point mass
    battery: Tensor  # [B, 1, C], empty without a battery


class Motion(NamedTuple):
    velocity: Tensor  # [B, 2, K], in the world's frame and the vehicle's units
    heading: Tensor  # [B, 2, K]
    battery: Tensor  # [B, 1, K]


def _left_of(heading: Tensor) -> Tensor:
    cos, sin = heading.chunk(2, 1)
    return torch.cat([-sin, cos], 1)


def _to_body(vector: Tensor, heading: Tensor, left: Tensor) -> Tensor:
    x, y = vector.chunk(2, 1)
    (cos, sin), (minus_sin, _) = heading.chunk(2, 1), left.chunk(2, 1)
    return torch.cat([torch.addcmul(x * cos, y, sin), torch.addcmul(y * cos, x, minus_sin)], 1)


def _by_context(context: Tensor, values: Tensor) -> Tensor:
    """Every product of a flag and a value. [B, C, K], [B, F, K] -> [B, C * F, K]."""
    return values if context.shape[1] == 1 else (context.unsqueeze(2) * values.unsqueeze(1)).flatten(1, 2)


class Ground:
    """Which of the named shapes in `flags` a position lies in, for B layouts."""

    def __init__(self, scenario: Scenario, flags: list[str], static: dict[str, np.ndarray], device: torch.device):
        members = [member for member in scenario.members if member.name in flags]
        nothing = np.zeros_like(static["arena.w"])
        table = [[static.get(f"{member.prefix}.{field}", nothing) for field in "xywhr"] for member in members]
        rounded_boxes = np.array(table, np.float32).reshape(len(members), 5, len(nothing)).transpose(2, 0, 1)
        shapes = torch.as_tensor(rounded_boxes, device=device)[..., None]  # [B, S, 5, 1]
        self.centre, self.half, self.radius_squared = shapes[:, :, :2], shapes[:, :, 2:4] / 2, shapes[:, :, 4] ** 2
        belongs = [[member.name == name for member in members] for name in (None, *flags)]
        self.belongs = torch.tensor(belongs, dtype=torch.float32, device=device).expand(len(nothing), -1, -1)
        self.plain = torch.eye(1 + len(flags), 1, device=device)[None]  # [1, C, 1]

    def context(self, position: Tensor) -> Tensor:
        """[B, 2, K] -> [B, C, K], or something that broadcasts to it."""
        if not self.centre.shape[1]:
            return self.plain
        outside = (position.unsqueeze(1) - self.centre).abs_().sub_(self.half).relu_().square_().sum(2)  # [B, S, K]
        return torch.baddbmm(self.plain, self.belongs, outside.le_(self.radius_squared)).clamp_(max=1)


class EgoNetwork(torch.nn.Module):
    """The layout, prior and equations that all experts share. Of the vehicle it knows only the kind."""

    unit: Tensor  # m/s^2 for a unit of action, measured on the first transitions
    initial: Tensor  # [P]: the first expert's weights before any data
    prior_scale: Tensor  # [P]: how far each weight is expected to move
    knots: Tensor

    def __init__(self, scenario: Scenario, hidden: int, generator: torch.Generator) -> None:
        super().__init__()
        self.flags = scenario.area_names
        if len(self.flags) > MAX_FLAGS:
            fix = "gather shapes that act alike into groups with count"
            raise InputError(
                f"{scenario.source}: the ego model takes {MAX_FLAGS} named areas, not {len(self.flags)}: {fix}"
            )
        self.car, self.has_battery = scenario.vehicle.kind == "car", scenario.battery is not None
        self.dt, self.step = scenario.dt, scenario.dt / TIME_UNIT
        contexts = 1 + len(self.flags)
        self.shapes = [(2, contexts * 4), (1, contexts * len(KNOTS)), (1, 1), (2, 1)]
        self.shapes += [(hidden, 4), (hidden, 1), (2, hidden), (1, 8 * self.car), (1, contexts * self.has_battery)]
        self.sizes = [math.prod(shape) for shape in self.shapes]
        self.register_buffer("unit", torch.tensor(1.0))
        self.register_buffer("knots", torch.tensor(KNOTS)[:, None], persistent=False)
        self.register_buffer("initial", torch.zeros(sum(self.sizes)))
        self.register_buffer("prior_scale", torch.ones(sum(self.sizes)), persistent=False)
        initial, scale = self.unpack(self.initial[None]), self.unpack(self.prior_scale[None])
        initial.hidden.normal_(generator=generator)
        initial.hidden_bias.normal_(std=0.5, generator=generator)
        initial.stretch.fill_(1.0)
        initial.force[0, 1, 1] = -self.car / self.step  # tyres cancel sideways slip
        # Tight priors keep a shape, or the hidden layer, from explaining what the plain layer can.
        scale.force[..., 4:] = 0.1
        scale.output.fill_(0.01)
        scale.bias.fill_(0.3)
        scale.stretch.fill_(0.2)
        scale.turn.fill_(2.0)

    def unpack(self, flat: Tensor) -> Weights:
        """Views of B flat vectors [B, P]."""
        parts = zip(flat.split(self.sizes, 1), self.shapes, strict=True)
        return Weights(*(part.view(len(flat), *shape) for part, shape in parts))

    def calibrate(self, frames: Tensor) -> None:
        """Measure `unit` on steps [N, 2, F], by a linear fit of the acceleration to the action."""
        velocity, heading = frames[:, :, 2:4].mT, frames[:, 0, 4:6, None]
        own = _to_body(velocity, heading, _left_of(heading)) if self.car else velocity  # [N, 2, 2 (before, after)]
        x = torch.cat([frames[:, 0, ACTION], own[..., 0], torch.ones_like(own[:, :1, 0])], 1).double()
        gains = torch.linalg.pinv(x, rtol=1e-3) @ (own.diff(dim=2)[..., 0] / self.dt).double()
        gain = torch.linalg.matrix_norm(gains[:2], 2)
        self.unit.copy_(gain.where(gain > 1e-3, 1.0))  # nothing moved: any unit will do

    def flags_in_use(self, w: Weights) -> list[int]:
        """The flags that have a weight above IDLE."""
        parts = [part for part in (w.force, w.saturation, 10 * BATTERY_SCALE * w.battery) if part.numel()]
        largest = torch.cat(
            [part.unflatten(2, (1 + len(self.flags), -1)).movedim(2, 0).flatten(1) for part in parts], 1
        )
        return [flag for flag, size in enumerate(largest[1:].abs().amax(1).tolist()) if size > IDLE]

    def restrict(self, w: Weights, contexts: list[int]) -> Weights:
        """The weights without the other contexts'."""
        force, saturation, battery = (
            part.unflatten(2, (1 + len(self.flags), -1))[:, :, contexts].flatten(2) if part.numel() else part
            for part in (w.force, w.saturation, w.battery)
        )
        return w._replace(force=force, saturation=saturation, battery=battery)

    def usable(self, actions: Tensor) -> Tensor:
        """Actions [..., 2, K] as the vehicle takes them: in the square for a car, in the disc for a point mass."""
        actions = actions.clamp(-1, 1)
        return actions if self.car else actions * actions.square().sum(-2, keepdim=True).clamp_(min=1).rsqrt_()

    def motion(self, states: Tensor) -> Motion:
        """Of states [B, 7, K]."""
        return Motion(states[:, 2:4] / (self.unit * TIME_UNIT), states[:, 4:6], states[:, 6:7])

    def drive(self, w: Weights, motion: Motion, action: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        """The next velocity and heading."""
        velocity, heading, battery = motion
        own = velocity
        if self.car:
            left = _left_of(heading)
            x = torch.cat([_to_body(velocity, heading, left), action], 1)
            angle = torch.bmm(w.turn, torch.cat([x, x[:, :1] * x], 1)) * self.step
            heading = torch.addcmul(heading * angle.cos(), left, angle.sin())
            left = _left_of(heading)
            own = _to_body(velocity, heading, left)
        x = torch.cat([own, action * (battery > 0) if self.has_battery else action], 1)
        hidden = torch.nn.functional.hardtanh(torch.baddbmm(w.hidden_bias, w.hidden, x))
        force = torch.baddbmm(torch.bmm(w.output, hidden), w.force, _by_context(context, x))
        ahead, across = force.chunk(2, 1)
        size = torch.addcmul(ahead * ahead, across, across).add(1e-12).sqrt()
        excess = torch.bmm(
            w.saturation, _by_context(context, torch.addcmul(size, self.knots, w.stretch, value=-1).relu())
        )
        if self.car:
            force = torch.addcmul(heading * ahead, left, across)
        change = torch.addcdiv(w.bias, force, excess.add(1).clamp(min=0.8))
        return torch.add(velocity, change, alpha=self.step).clamp(-MAX_SPEED, MAX_SPEED), heading

    def charge(self, w: Weights, battery: Tensor, context: Tensor) -> Tensor:
        """The next battery, given the context where the step ends."""
        if not self.has_battery:
            return battery
        return torch.add(battery, w.battery @ context, alpha=self.step).clamp(0, 1)

    def rollout(self, w: Weights, states: Tensor, actions: Tensor, ground: Ground) -> Tensor:
        """states [B, 7], actions [B, H, 2, K] -> the states after each action, [B, H, 7, K]."""
        batch, horizon, _, plans = actions.shape
        start = states[:, :, None].expand(-1, -1, plans)
        position, motion, speed_unit = start[:, :2], self.motion(start), self.unit * TIME_UNIT
        context, stride, parts = ground.context(position), speed_unit * self.dt, []
        for action in self.usable(actions).unbind(1):
            velocity, heading = self.drive(w, motion, action, context)
            position = torch.addcmul(position, velocity, stride)
            context = ground.context(position)
            motion = Motion(velocity, heading, self.charge(w, motion.battery, context))
            parts += [position, *motion]
        out = torch.cat(parts, 1).view(batch, horizon, 7, plans)
        out[:, :, 2:4] *= speed_unit
        return out

    def inputs(self, frames: Tensor) -> Tensor:
        """(v, a, REST) of frames [B, F, K], as [B, 5, K]. Its length is what errors are relative to."""
        velocity, heading, battery = self.motion(frames[:, STATE])
        own = _to_body(velocity, heading, _left_of(heading)) if self.car else velocity
        return torch.cat([own, frames[:, ACTION], torch.full_like(battery, REST)], 1)

    def errors(self, flat: Tensor, frames: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Observed minus predicted at the end of each window, as a relative rate. The network runs on its own output.

        flat [B, P], frames [B or 1, H + 1, F, K], lengths [B or 1, 1, K] (None: H) -> [B, outputs, K].
        The outputs are the velocity's two, then a car's heading, then the battery if there is one.
        """
        w, frames = self.unpack(flat), frames.expand(len(flat), -1, -1, -1)
        motion = self.motion(frames[:, 0, STATE])
        for index in range(frames.shape[1] - 1):
            now, then = frames[:, index], frames[:, index + 1]
            moved = self.drive(w, motion, now[:, ACTION], now[:, CONTEXT])
            new = Motion(*moved, self.charge(w, motion.battery, then[:, CONTEXT]))
            if index and lengths is not None:
                new = Motion(*(a.where(lengths > index, b) for a, b in zip(new, motion, strict=True)))
            motion = new
        seen = self.motion(frames[:, -1, STATE])  # a short window repeats its last frame
        parts = [seen.velocity - motion.velocity]
        if self.car:
            left = _left_of(seen.heading)
            parts = [_to_body(parts[0], seen.heading, left), -(motion.heading * left).sum(1, keepdim=True)]
        if self.has_battery:
            parts.append(BATTERY_SCALE * (seen.battery - motion.battery))
        size = self.inputs(frames[:, 0]).square().sum(1, keepdim=True).sqrt()
        if lengths is not None:
            size = (
                torch.maximum(size, frames[:, :, ACTION].square().sum(2).amax(1, keepdim=True).sqrt()) * lengths.sqrt()
            )
        return torch.cat(parts, 1) / (size * self.step)
