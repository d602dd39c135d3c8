"""A GRU with four manoeuvre experts behind an STL gate.

Only modes, speed, surprise and robustness reach the GRU, never a position, a heading or a shape, so that the weights
fit any layout and any number of movers.
"""

import math

import torch
from torch import Tensor, nn

from stlgym.agents.mover_config import MoverConfig
from stlgym.agents.mover_motion import Pose, constant
from stlgym.agents.mover_rules import Scene
from stlgym.agents.mover_switching import IMAGINED, NEAR, Decision, SwitchingNetwork
from stlgym.nn.mixture import gru_update

# Before training the modes are constant velocity, accelerate, turn left and turn right: m/s^2 and rad/s.
FIRST_MANOEUVRES = ((0.0, 0.0), (1.0, 0.0), (0.0, 1.5), (0.0, -1.5))
MODES = len(FIRST_MANOEUVRES)
KNOTS, KNOTS_PER_LOG = 32, 12  # a manoeuvre is piecewise linear in log(1 + speed), up to 12 m/s
INPUT_GAIN = 3.0  # a GRU's first weights are small, and inputs of size 1 would take many updates to matter
_KNOTS = tuple(range(KNOTS))


class MoverNetwork(SwitchingNetwork):
    def __init__(self, dt: float, config: MoverConfig) -> None:
        super().__init__(dt, config, MODES)
        stay = math.log(5.0 / dt) * torch.eye(MODES)  # a mode lasts about a second
        self.logits = nn.Parameter((stay + torch.eye(MODES, 1)).unsqueeze(-1))  # [to,from,1]; cruising is likelier
        self.manoeuvres = nn.Parameter(torch.tensor(FIRST_MANOEUVRES).T.reshape(-1, 1))
        self.by_speed = nn.Parameter(torch.zeros(2 * MODES, KNOTS))
        self.cell = nn.GRUCell(2 * MODES + 1 + len(IMAGINED), config.hidden)
        self.head = nn.Linear(config.hidden, (MODES + 2) * MODES)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def _decide(self, pose: Pose, modes: Tensor, surprise: Tensor, hidden: Tensor, scene: Scene | None) -> Decision:
        """The experts propose, the rules score each proposal, and the GRU refines both manoeuvres and logits."""
        pace = pose.speed.detach().log1p().clamp_(max=(KNOTS - 1) / KNOTS_PER_LOG).unsqueeze(0)
        knots = constant(_KNOTS, pace.device, (KNOTS, 1))
        hats = torch.rsub(knots.sub(pace, alpha=KNOTS_PER_LOG).abs_(), 1).relu_()  # [KNOTS,B]
        manoeuvres = torch.addmm(self.manoeuvres, self.by_speed, hats).view(2, MODES, -1)
        robustness, danger = self._look(pose, manoeuvres, scene)
        cell, head, inputs = self.cell, self.head, torch.cat([modes * INPUT_GAIN, danger, pace, surprise])
        # Calling the cell would put the movers first, where it takes three times as long.
        from_input = torch.addmm(cell.bias_ih.unsqueeze(1), cell.weight_ih, inputs)
        hidden = gru_update(from_input, torch.addmm(cell.bias_hh.unsqueeze(1), cell.weight_hh, hidden), hidden, 0)
        outputs = torch.addmm(head.bias.unsqueeze(1), head.weight, hidden).view(MODES + 2, MODES, -1)
        logits, changes = outputs.split_with_sizes([MODES, 2])
        return Decision(hidden, self.logits + logits, manoeuvres.add(changes, alpha=0.5), robustness)

    def _look(self, pose: Pose, manoeuvres: Tensor, scene: Scene | None) -> tuple[Tensor | None, Tensor]:
        """rho [M,B] for the gate, and what the GRU learns of its surroundings, [M,B]."""
        robustness = None
        if scene is not None and self.look_ahead is not None:
            robustness = self.look_ahead.score(self.gate, scene, pose, manoeuvres)
        if robustness is None or not self.config.rules_in_state:
            return robustness, manoeuvres.new_zeros(manoeuvres.shape[1:])
        return robustness, (robustness * (-2 / NEAR)).sigmoid_().mul_(2 * INPUT_GAIN)
