"""The world-model agent's planning problem, written for pytorch_mppi and scored by stlcgpp."""

from collections.abc import Callable

import numpy as np
import torch
from pytorch_mppi import MPPI
from stlcgpp.formula import Always, Eventually, Implies, Predicate

from stlgym import WorldModelAgent
from stlgym.agents import ego_kernels
from stlgym.agents.following import AgentState

SPEED, HAZARDS, ARENA, GOAL, MOVERS = range(5)
World = dict[str, torch.Tensor]


def _column(index: int) -> Predicate:
    return Predicate(str(index), lambda signals: signals[:, index])


# The catalogue's requirements. Those that ignore the movers are scored once for each plan, and not for each future.
CLEAR = (_column(ARENA) < 0.0) & (_column(HAZARDS) > 0.0)
SAFE = {"ReachAvoid": Always(CLEAR & (_column(SPEED) < 1.5)), "Crossing": Always(CLEAR)}
ARRIVE = Eventually(_column(GOAL) < 0.0)
APART = Always((_column(MOVERS) > 0.4) & Implies(_column(MOVERS) < 1.5, Eventually(_column(SPEED) < 1.0, [0, 10])))


def world_of(agent: WorldModelAgent, state: AgentState) -> World:
    """What the agent perceives and imagines at one step, as the peer takes it."""
    static, scenario = state.percept.static, agent.scenario

    def table(prefixes: list[str], fields: str) -> torch.Tensor:
        return torch.tensor([[static[f"{prefix}.{field}"].item() for field in fields] for prefix in prefixes])

    ground = agent.ego.network.ground(scenario, static, 1)
    return {
        "ego": torch.tensor(state.percept.ego[0, :4]),
        "hazards": table([member.prefix for member in scenario.members if member.name == "hazards"], "xyr"),
        "goal": table(["goal"], "xyr"),
        "arena": table(["arena"], "xywh")[0],
        "areas": torch.tensor(ground.shapes[:, [0, 1, 4], 0]),
        "movers": torch.tensor(state.futures[0]).permute(2, 1, 3, 0).contiguous(),  # [2, N, S, H]
    }


def _gaps(x: torch.Tensor, y: torch.Tensor, circles: torch.Tensor) -> torch.Tensor:
    """[..., circles]."""
    return torch.hypot(x[..., None] - circles[:, 0], y[..., None] - circles[:, 1]) - circles[:, 2]


class Dynamics(torch.nn.Module):
    """The agent's expert in torch, for a point mass with no battery among circles. States are x, y, vx, vy."""

    def __init__(self, agent: WorldModelAgent, state: AgentState) -> None:
        super().__init__()
        body, ground = agent.ego.network.body, agent.ego.network.ground(agent.scenario, state.percept.static, 1)
        w = ego_kernels.unpack(body, agent.ego.weights[state.expert[0]])
        arrays = {
            "members": np.eye(body.contexts)[ground.contexts],
            "everywhere": np.eye(body.contexts)[0],
            "force": w.force,
            "saturation": w.saturation,
            "knots": ego_kernels.FIRST_KNOT * w.stretch * ego_kernels.KNOT_RATIO ** np.arange(ego_kernels.KNOTS),
            "inner": w.hidden[:, :4].T,
            "inner_bias": w.hidden[:, 4],
            "outer": w.hidden[:, 5:],
            "bias": w.bias,
            "unit": body.speed_unit,
        }
        for name, array in arrays.items():
            self.register_buffer(name, torch.tensor(array, dtype=torch.float32).contiguous())
        self.dt = body.dt

    def forward(self, state: torch.Tensor, action: torch.Tensor, areas: torch.Tensor) -> torch.Tensor:
        flags = torch.addmm(self.everywhere, (_gaps(state[:, 0], state[:, 1], areas) <= 0).float(), self.members)
        flags = flags.clamp(max=1)
        x = torch.cat([state[:, 2:] / self.unit, action / action.norm(dim=1, keepdim=True).clamp(min=1)], 1)
        force = ((flags @ self.force).view(-1, 2, 4) * x[:, None]).sum(2)
        force = torch.addmm(force, torch.addmm(self.inner_bias, x, self.inner).clamp(-1, 1), self.outer)
        excess = ((flags @ self.saturation) * (force.norm(dim=1, keepdim=True) - self.knots).relu()).sum(1, True)
        change = (self.bias + force / (1 + excess).clamp(min=0.8)) * (self.dt / ego_kernels.TIME_UNIT)
        velocity = (x[:, :2] + change) * self.unit
        return torch.cat([state[:, :2] + self.dt * velocity, velocity], 1)


def robustness(task: str, states: torch.Tensor, world: World) -> tuple[torch.Tensor, ...]:
    """Of arriving [K], of the static rules [K] and, if there are movers, of those about them [K, S]."""

    def batched(formula: Callable, signals: torch.Tensor) -> torch.Tensor:
        return torch.vmap(lambda one: formula(one, padding="last")[0])(signals)

    x, y, arena, movers = states[..., 0], states[..., 1], world["arena"], world["movers"]
    outside = (states[..., :2] - arena[:2]).abs() - arena[2:] / 2
    columns = [
        torch.hypot(states[..., 2], states[..., 3]),
        _gaps(x, y, world["hazards"]).amin(-1),
        outside.relu().norm(dim=-1) + outside.amax(-1).clamp(max=0),
        _gaps(x, y, world["goal"])[..., 0],
    ]
    signals = torch.stack(columns, -1)  # [K, H, 4]
    scores = batched(ARRIVE, signals), batched(SAFE[task], signals)
    if not movers.numel():
        return scores
    dx, dy = x[:, None, None] - movers[0], y[:, None, None] - movers[1]
    nearest = (dx * dx + dy * dy).amin(1).sqrt()  # [K, S, H]
    signals = torch.cat([signals[:, None].expand(*nearest.shape, 4), nearest[..., None]], -1)
    return *scores, batched(APART, signals.flatten(0, 1)).view(nearest.shape[:2])


class Peer:
    """pytorch_mppi with the agent's plans, horizon and iterations. It scores a rollout alone, without the past."""

    def __init__(self, task: str, agent: WorldModelAgent, state: AgentState, compiled: bool, scored: bool) -> None:
        self.task, self.config, self.world = task, agent.planner, world_of(agent, state)
        prepare = (lambda function: torch.compile(function, dynamic=False)) if compiled else (lambda function: function)
        dynamics, cost, nothing = prepare(Dynamics(agent, state)), prepare(self._cost), torch.zeros(self.config.plans)
        self.mppi = MPPI(
            lambda states, actions: dynamics(states.contiguous(), actions.contiguous(), self.world["areas"]),
            lambda states, actions: nothing,
            nx=4,
            noise_sigma=0.25 * torch.eye(2),
            num_samples=self.config.plans,
            horizon=self.config.horizon,
            terminal_state_cost=(lambda states, actions: cost(states[0], self.world)) if scored else None,
            lambda_=0.05,
            u_max=torch.ones(2),
        )

    def _cost(self, states: torch.Tensor, world: World) -> torch.Tensor:
        config, (arrive, safe, *apart) = self.config, robustness(self.task, states, world)
        risk = (config.margin - safe).relu()
        for futures in apart:
            worst = futures.topk(max(1, round(config.tail * futures.shape[1])), largest=False).values
            risk = risk + (config.mover_margin - worst).relu().mean(1)
        return config.caution * risk - arrive

    @torch.inference_mode()
    def act(self, world: World) -> torch.Tensor:
        self.world = world
        for iteration in range(self.config.iterations):
            action = self.mppi.command(world["ego"], shift_nominal_trajectory=iteration == 0)
        return action
