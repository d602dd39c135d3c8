"""Which expert drives: an embedding of the dynamics, and the evidence that each stream has of a shift.

The embedding is the vehicle's linear response: how its acceleration depends on its velocity, the action and a constant.
A few steps of a smooth controller show only part of that response, so each expert completes it from its own:

p_e = response(expert e, on fixed probes) + ridge fit of e's errors on the steps in evidence

Surfaces and saturation that an expert has learned cancel, and steps that show nothing leave p_e where it is.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stlgym.agents.ego_experts import Step
from stlgym.agents.ego_kernels import BATTERY, COS, PLAIN, VX, VY
from stlgym.agents.ego_network import ACTION, EgoNetwork, Stored, Windows
from stlgym.nn.founding import Founder, Streams
from stlgym.nn.router import PrototypeRouter

SCALE = 0.25  # responses have a length of 2 to 3, which this brings into the unit ball
RIDGE = 0.05  # directions that the steps excite less than this share are left to the expert
MEMORY = 0.8  # of the evidence, for each surprising step
GRACE = 40  # unsurprising steps in a row that end a suspicion
WARY = 10  # steps for which a surprise makes a stream unsure
PROBES = 256


class Evidence(NamedTuple):
    """What each stream has seen since it began to suspect a shift."""

    inputs: np.ndarray  # [B, 5, 5]: the sum of x x^T, with x of length 1
    errors: np.ndarray  # [B, M, 5, outputs]: the sum of x error^T
    quiet: np.ndarray  # [B]: steps since the last surprise; GRACE when no shift is suspected


class Backlog(NamedTuple):
    """What the training stream has yet to learn from."""

    run: np.ndarray | None = None  # [2 to H + 1, F]: its latest consecutive frames
    held: tuple[Step, ...] = ()  # steps that wait until it is clear whose they are
    calm: tuple[np.ndarray, ...] = ()  # steps [2, F] that have yet to move the prototype
    rest: int = 0  # calm steps to leave out after a return, which may be the tail of a drift


class Routing(NamedTuple):
    """The routing of B streams. It is never changed in place, and lasts across episodes."""

    expert: np.ndarray  # [B] int
    unsure: np.ndarray  # [B] bool: a shift is suspected, or the expert is still raw
    streams: Streams
    evidence: Evidence
    backlog: Backlog


class Observed(NamedTuple):
    """One step of B streams, weighed."""

    errors: np.ndarray  # [B, M]: each expert's relative error
    surprising: np.ndarray  # [B] bool: this step alone lies beyond the active expert's threshold
    evidence: Evidence
    streams: Streams  # with the counts of a suspicion that has ended set to 0
    points: Tensor | None = None  # [B, M, D]: the embedding as each expert completes it; None if no step is surprising


def _choose(chosen: np.ndarray, these: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The rows of `these` where `chosen` [B] is set, and of `others` elsewhere."""
    return np.where(chosen.reshape(-1, *[1] * (these.ndim - 1)), these, others)


class DynamicsRouter(torch.nn.Module):
    """A `PrototypeRouter` and its `Founder`, fed with embeddings of the ego's dynamics."""

    responses = Stored()  # [M, 5, outputs]
    probes = Stored()  # [PROBES, 4]: velocities and actions
    tolerances = Stored()  # [M]: an error below this cannot carry the embedding past the expert's threshold

    def __init__(self, car: bool, experts: int, gamma: float | None, rng: np.random.Generator, **founding: Any) -> None:
        super().__init__()
        self.outputs = 2 + car
        router = PrototypeRouter(5 * self.outputs, experts, gamma=gamma, start_empty=True)
        self.founder = Founder(router, **founding)
        self.responses, self.tolerances = np.zeros((experts, 5, self.outputs)), np.zeros(experts)
        self.probes = probes = rng.uniform(-0.7, 0.7, (PROBES, 4))
        if car:  # it mostly drives forwards, and hardly slips
            probes[:, 0], probes[:, 1] = abs(probes[:, 0]), probes[:, 1] / 10

    def no_evidence(self, batch: int) -> Evidence:
        return Evidence(np.zeros((batch, 5, 5)), np.zeros((batch, *self.responses.shape)), np.full(batch, GRACE))

    def embed(self, responses: np.ndarray) -> Tensor:
        """[..., 5, outputs] -> [..., D]."""
        return self.founder.router.embed(torch.from_numpy(SCALE * responses).flatten(-2))

    def observe(
        self, network: EgoNetwork, weights: np.ndarray, routing: Routing, frames: np.ndarray, valid: np.ndarray
    ) -> Observed:
        """Weigh one step. weights [M, P], frames [B, 2, F], valid [B].

        A suspicion starts its evidence afresh, so that no step from before a shift is in it. It then counts surprising
        steps only, since gentle driving cannot tell a slippery floor from a good one.
        """
        old, rows = routing.evidence, np.arange(len(frames))
        errors = network.errors(weights, Windows.of_steps(frames)).swapaxes(0, 1)  # [B, M, all outputs]
        sizes = np.linalg.norm(errors, axis=2)
        surprising = valid & (sizes[rows, routing.expert] > self.tolerances[routing.expert])
        waited = old._replace(quiet=np.minimum(old.quiet + valid, GRACE))
        if surprising.any():
            x = network.directions(frames)  # [B, 5]
            products = x[:, None, :, None] * errors[:, :, None, : self.outputs]
            alone = self.embed(self.responses + products / (1 + RIDGE))
            misfit = self.founder.distances(alone) > self.founder.thresholds()  # [B, M]
            surprising &= misfit.numpy()[rows, routing.expert]
        if not surprising.any():
            return Observed(sizes, surprising, waited, routing.streams)
        suspicious = old.quiet < GRACE
        memory = (MEMORY * suspicious)[:, None, None]
        inputs, products = memory * old.inputs + x[:, :, None] * x[:, None], memory[:, None] * old.errors + products
        ridge = RIDGE * inputs.trace(axis1=1, axis2=2)[:, None, None] * np.eye(5)
        fitted = self.embed(self.responses + np.linalg.solve((inputs + ridge)[:, None], products))
        # Errors of opposite sign cancel in the fit, so an expert that misses this very step is judged by it.
        points = alone.where(misfit[..., None], fitted)
        new = Evidence(inputs, products, np.zeros_like(old.quiet))
        evidence = Evidence(*(_choose(surprising, *pair) for pair in zip(new, waited, strict=True)))
        goes_on, streams = torch.from_numpy(suspicious), routing.streams
        streams = streams._replace(lead=streams.lead * goes_on, lost=streams.lost * goes_on)
        return Observed(sizes, surprising, evidence, streams, points)

    def conclude(self, seen: Observed, streams: Streams) -> tuple[Streams, Evidence]:
        """Take the founder's step in the rows that were surprised. A switch ends a suspicion."""
        surprising = torch.from_numpy(seen.surprising)
        streams = Streams(*(new.where(surprising, old) for new, old in zip(streams, seen.streams, strict=True)))
        switched = (streams.expert != seen.streams.expert).numpy()
        return streams, seen.evidence._replace(quiet=np.where(switched, GRACE, seen.evidence.quiet))

    def absorb(self, network: EgoNetwork, weights: np.ndarray, expert: int, frames: np.ndarray) -> None:
        """Move an expert's prototype and threshold by steps [N, 2, F] that did not surprise it."""
        errors = network.errors(weights[None], Windows.of_steps(frames))[0, :, None, : self.outputs]
        products = network.directions(frames)[:, :, None] * errors
        self.founder.absorb(expert, self.embed(self.responses[expert] + products / (1 + RIDGE)))
        self._set_tolerance(expert)

    def measure(self, network: EgoNetwork, weights: np.ndarray, expert: int, raw: bool) -> None:
        """Take an expert's response anew after training, and carry its prototype along: learning is not a shift."""
        frames = np.zeros((PROBES, 2, network.features), np.float32)
        frames[..., [VX, VY]] = self.probes[:, None, :2] * network.body.speed_unit
        frames[..., ACTION], frames[..., [COS, BATTERY, PLAIN]] = self.probes[:, None, 2:], 1
        # Each probe is said to end where it began, so its error is minus the predicted change.
        changes = -network.errors(weights[None], Windows.of_steps(frames))[0, :, : self.outputs]
        x = network.directions(frames)
        response = np.linalg.solve(x.T @ x, x.T @ changes)
        router = self.founder.router
        offset = 0 if raw else router.prototypes[expert] - self.embed(self.responses[expert])
        router.prototypes[expert] = router.embed(self.embed(response) + offset)
        self.responses[expert] = response
        self._set_tolerance(expert)

    def _set_tolerance(self, expert: int) -> None:
        """By the triangle inequality, since clipping to the ball stretches no distance."""
        offset = (self.embed(self.responses[expert]) - self.founder.router.prototypes[expert]).norm()
        self.tolerances[expert] = float(self.founder.thresholds()[expert] - offset) / SCALE
