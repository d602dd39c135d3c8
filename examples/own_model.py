"""Put STLGate and PrototypeRouter into a torch model of your own, and train it.

python examples/own_model.py

Carts brake, coast or push on a rail that ends at a wall. The model forecasts a cart's next steps.
The router picks a network for the kind of cart, which nothing labels. The network proposes three manoeuvres, and the
gate leans toward those that stop short of the wall. The networks never see the wall.
"""

from typing import NamedTuple

import torch
import tyro
from torch import Tensor, nn

import stlgym
from stlgym.nn import PrototypeRouter, STLGate
from stlgym.nn.gate import blend

DT, PAST, AHEAD = 0.1, 5, 10
KINDS, MANOEUVRES = 2, 3
TIME = DT * torch.arange(1, AHEAD + 1)  # [H]


class Carts(NamedTuple):
    shaking: Tensor  # [B,PAST]: an accelerometer's last readings, which tell a light cart from a loaded one
    speed: Tensor  # [B,1]
    wall: Tensor  # [B,1]: how far ahead it is
    future: Tensor  # [B,H]
    loaded: Tensor  # [B] bool, for scoring only


def roll(speed: Tensor, acceleration: Tensor) -> Tensor:
    """[B,1], [B,M] -> positions [B,M,H]"""
    return speed[..., None] * TIME + acceleration[..., None] * TIME**2 / 2


def draw_carts(count: int) -> Carts:
    """Each driver picks at random among the manoeuvres that miss the wall."""
    loaded, speed = torch.rand(count) < 0.5, 2 + torch.rand(count, 1)
    agility = torch.where(loaded, 1.0, 2.0)[:, None]
    paths = roll(speed, agility * torch.tensor([-1.0, 0.0, 1.0]))
    wall = paths[:, 0, -1:] + 0.05 + 1.5 * agility * torch.rand(count, 1)
    choice = (torch.rand(count, MANOEUVRES) * (paths[..., -1] < wall)).argmax(1)
    future = paths[torch.arange(count), choice] + 0.02 * torch.randn(count, AHEAD)
    return Carts(agility - 1.5 + 0.1 * torch.randn(count, PAST), speed, wall, future, loaded)


class Forecaster(nn.Module):
    def __init__(self, rule: stlgym.Spec | None) -> None:
        super().__init__()
        self.router, self.gate = PrototypeRouter(features=PAST, experts=KINDS), STLGate(rule)
        self.networks = nn.ModuleList(nn.Linear(1, 2 * MANOEUVRES) for _ in range(KINDS))

    def forward(self, carts: Carts) -> tuple[Tensor, Tensor, Tensor]:
        """Log weights [B,M] of the manoeuvres, their paths [B,M,H], and the network [B] that proposed them."""
        chosen = self.router(carts.shaking).experts  # [B,1]; in training mode this also moves the prototypes
        outputs = torch.stack([network(carts.speed - 2.5) for network in self.networks], 1)
        changes, logits = outputs.take_along_dim(chosen[..., None], 1)[:, 0].chunk(2, -1)
        paths = roll(carts.speed, torch.linspace(-1.5, 1.5, MANOEUVRES) + changes)
        rollouts = {"x": paths.detach(), "wall": carts.wall[..., None]}  # detached: the rule must not bend the paths
        return self.gate.log_weights(logits, rollouts), paths, chosen[:, 0]


def train_and_score(rule: stlgym.Spec | None, updates: int, seed: int) -> dict[str, float]:
    torch.manual_seed(seed)
    test, model = draw_carts(2000), Forecaster(rule)
    optimiser = torch.optim.Adam(model.networks.parameters(), lr=0.02)
    optimiser.add_param_group({"params": model.gate.parameters(), "lr": 0.2})  # beta has a long way to go
    for _ in range(updates):
        carts = draw_carts(128)
        log_weights, paths, _ = model(carts)
        log_likelihood = -(paths - carts.future[:, None]).square().mean(-1) / 0.01
        loss = -(log_weights + log_likelihood).logsumexp(-1).mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    with torch.no_grad():
        log_weights, paths, chosen = model.eval()(test)
        belief, agreement = log_weights.exp(), (chosen == test.loaded).float().mean().item()
        return {
            "squared error": (blend(belief, paths) - test.future).square().mean().item(),
            "belief in a crash": (belief * (paths[..., -1] > test.wall)).sum(-1).mean().item(),
            "routed by kind": max(agreement, 1 - agreement),
        }


def main(updates: int = 200, seed: int = 0) -> dict[str, dict[str, float]]:
    torch.set_num_threads(1)  # the model is too small to gain from more
    rules = {"no rule": None, "STL gate": stlgym.Spec("always x < wall", dt=DT)}
    results = {name: train_and_score(rule, updates, seed) for name, rule in rules.items()}
    for name, scores in results.items():
        print(f"{name}: " + ", ".join(f"{score} {value:.3f}" for score, value in scores.items()))
    return results


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
