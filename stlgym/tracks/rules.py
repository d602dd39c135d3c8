"""The user's rules behind the gate: one spec, and one learned beta and cap, for each requirement."""

import os
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from stlgym.errors import InputError, SpecError
from stlgym.nn.gate import STLGate
from stlgym.stl.meaning import UNNAMED
from stlgym.stl.spec import Spec

RuleSource = str | os.PathLike[str] | Spec | None
# In units of `length`. A rule that was never fitted keeps them, and is then believed firmly.
FIRST_BETA, FIRST_CAP, SOFTNESS = 10.0, 0.1, 0.1


def as_spec(rules: RuleSource, dt: float) -> Spec | None:
    if rules is None:
        return None
    if isinstance(rules, Spec):
        return rules.replace(dt=dt)
    return Spec(rules, dt) if isinstance(rules, str) else Spec.load(rules, dt)


def check_source(rules: object) -> None:
    if rules is not None and not isinstance(rules, str | os.PathLike | Spec):
        raise InputError(f"rules are STL text, a Path, a Spec or None, not a {type(rules).__name__}")


class Rules(nn.Module):
    """Robustness is measured in units of `length`, so that tracks in metres and in pixels are treated alike."""

    def __init__(self, spec: Spec, length: float) -> None:
        super().__init__()
        self.spec, self.length = spec, length
        for name in spec.names:
            if not any(signal.startswith("self.") for signal in spec[name].program().signals):
                raise SpecError(
                    f"the rule {spec.formulas[name]!r} says nothing about self, the track that is forecast; "
                    "write it over self, self.x, self.y or self.speed, as in always dist(self, others) > 0.3"
                )
        parts = [spec[name] for name in spec.names]
        self.gate = STLGate(parts, beta=FIRST_BETA, cap=FIRST_CAP, softness=SOFTNESS, tau=None)
        self.reads_speed = "self.speed" in spec.program().signals

    @torch.no_grad()
    def inherit(self, older: "Rules") -> None:
        """A requirement keeps what was learned under its name, and one with no name only if it is unchanged."""
        for index, name in enumerate(self.spec.names):
            if name in older.spec.names and (name != UNNAMED or self.spec.formulas[name] == older.spec.formulas[name]):
                for mine, theirs in zip(self.gate.parameters(), older.gate.parameters(), strict=True):
                    mine[index] = theirs[older.spec.names.index(name)]

    @torch.no_grad()
    def robustness(self, origin: Tensor, paths: Tensor, others: Tensor, shapes: Mapping[str, Tensor]) -> Tensor:
        """rho [B,S,M,requirements].

        `paths` [B,S,M,2,H] start from `origin` [B,2]. `others` [B,S,N,2,H] are places, +inf for nobody, and each
        signal of `shapes` is [B].
        """
        signals = {name: value.view(-1, 1, 1, 1) for name, value in shapes.items()}
        for axis, letter in enumerate("xy"):
            signals[f"self.{letter}"] = paths[..., axis, :] + origin[:, axis].view(-1, 1, 1, 1)
            for index, other in enumerate(others[..., axis, :].split(1, 2)):
                signals[f"others.{index}.{letter}"] = other
        if self.reads_speed:
            moves = nn.functional.pad(paths, (1, 0)).diff()
            signals["self.speed"] = torch.hypot(*moves.unbind(-2)) / self.spec.dt
        return (self.gate.robustness(signals) / self.length).float()

    def log_belief(self, logits: Tensor, robustness: Tensor) -> Tensor:
        """log softmax_i(a_i + sum of beta * capped rho_i).  [...,M], [...,M,requirements] -> [...,M]"""
        return self.gate.log_transition(logits.unsqueeze(-2), robustness).squeeze(-2)
