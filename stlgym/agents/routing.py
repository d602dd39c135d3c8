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

from stlgym.agents.ego_network import ACTION, CONTEXT, TIME_UNIT, EgoNetwork
from stlgym.nn.founding import Founder, Streams
from stlgym.nn.router import PrototypeRouter

SCALE = 0.25  # responses have a length of 2 to 3, which this brings into the unit ball
RIDGE = 0.05  # directions that the steps excite less than this share are left to the expert
MEMORY = 0.8  # of the evidence, for each surprising step
GRACE = 40  # unsurprising steps in a row that end a suspicion
WARY = 10  # steps for which a surprise makes a stream unsure
PROBES = 256


class Step(NamedTuple):
    """One transition of the training stream that no expert has been given yet."""

    frames: Tensor  # [2 to H + 1, F]: it ends this run of consecutive frames
    error: float  # the active expert's relative error on it
    surprising: bool


class Evidence(NamedTuple):
    """What each stream has seen since it began to suspect a shift, or else on its last step."""

    inputs: Tensor  # [B, 5, 5]: the sum of x x^T, with x of length 1
    errors: Tensor  # [B, M, 5, outputs]: the sum of x error^T
    quiet: Tensor  # [B]: steps since the last surprise; GRACE when no shift is suspected


class Routing(NamedTuple):
    """The routing of B streams. It is never changed in place, and lasts across episodes."""

    expert: np.ndarray  # [B] int
    unsure: np.ndarray  # [B] bool: a shift is suspected, or the expert is still raw
    streams: Streams
    evidence: Evidence
    held: tuple[Step, ...] = ()  # of the training stream: steps that wait until it is clear whose they are
    run: Tensor | None = None  # of the training stream: its latest consecutive frames


class Observed(NamedTuple):
    """One step of B streams, weighed."""

    points: Tensor  # [B, M, D]: the embedding as each expert completes it
    evidence: Evidence
    surprising: Tensor  # [B] bool: this step alone lies beyond the active expert's threshold
    telling: Tensor  # [B] bool: the step counts for or against a shift
    error: Tensor  # [B]: the active expert's relative error


def choose_rows(chosen: Tensor, these: tuple[Tensor, ...], others: tuple[Tensor, ...]) -> list[Tensor]:
    """Field by field, the rows of `these` where `chosen` [B] is set and of `others` elsewhere."""
    return [a.where(chosen.view(-1, *[1] * (a.dim() - 1)), b) for a, b in zip(these, others, strict=True)]


class DynamicsRouter(torch.nn.Module):
    """A `PrototypeRouter` and its `Founder`, fed with embeddings of the ego's dynamics."""

    responses: Tensor  # [M, 5, outputs]
    probes: Tensor  # [4, PROBES]: velocities and actions

    def __init__(
        self, car: bool, experts: int, gamma: float | None, generator: torch.Generator, **founding: Any
    ) -> None:
        super().__init__()
        self.outputs = 2 + car
        router = PrototypeRouter(5 * self.outputs, experts, gamma=gamma, start_empty=True)
        self.founder = Founder(router, **founding)
        self.register_buffer("responses", torch.zeros(experts, 5, self.outputs))
        probes = 1.4 * torch.rand(4, PROBES, generator=generator) - 0.7
        if car:  # it mostly drives forwards, and hardly slips
            probes[0], probes[1] = probes[0].abs(), probes[1] / 10
        self.register_buffer("probes", probes)

    def no_evidence(self, batch: int) -> Evidence:
        zeros = self.responses.new_zeros
        return Evidence(zeros(batch, 5, 5), zeros(batch, *self.responses.shape), zeros(batch) + GRACE)

    def embed(self, responses: Tensor) -> Tensor:
        """[..., 5, outputs] -> [..., D]."""
        return self.founder.router.embed(SCALE * responses.flatten(-2))

    def observe(
        self, network: EgoNetwork, weights: Tensor, routing: Routing, frames: Tensor, valid: Tensor
    ) -> Observed:
        """Weigh one step. weights [M, P], frames [B, 2, F], valid [B].

        A suspicion starts its evidence afresh, so that no step from before a shift is in it. It then counts surprising
        steps only, since gentle driving cannot tell a slippery floor from a good one.
        """
        columns, old = frames.permute(1, 2, 0)[None], routing.evidence
        rows, expert = torch.arange(len(frames), device=frames.device), routing.streams.expert
        errors = network.errors(weights, columns).permute(2, 0, 1)  # [B, M, all outputs]
        x = torch.nn.functional.normalize(network.inputs(columns[:, 0])[0].T, dim=1)  # [B, 5]
        inputs, products = x[:, :, None] * x[:, None], x[:, None, :, None] * errors[:, :, None, : self.outputs]
        alone = self.embed(self.responses + products / (1 + RIDGE))
        misfit = self.founder.distances(alone) > self.founder.thresholds()  # [B, M]
        surprising = valid & misfit[rows, expert]
        suspicious = old.quiet < GRACE
        error, telling = errors[rows, expert].norm(dim=1), surprising | (valid & ~suspicious)
        if not (suspicious | surprising).any():
            return Observed(alone, old, surprising, telling, error)
        memory = (MEMORY * suspicious)[:, None, None]
        new = (memory * old.inputs + inputs, memory[:, None] * old.errors + products, torch.zeros_like(old.quiet))
        evidence = Evidence(*choose_rows(surprising, new, old._replace(quiet=(old.quiet + valid).clamp(max=GRACE))))
        ridge = RIDGE * new[0].diagonal(dim1=1, dim2=2).sum(1)[:, None, None] * torch.eye(5, device=frames.device)
        corrections = torch.linalg.inv_ex(new[0] + ridge).inverse[:, None] @ new[1]
        # Errors of opposite sign cancel in the fit, so an expert that misses this very step is judged by it.
        points = alone.where(misfit[..., None], self.embed(self.responses + corrections))
        return Observed(points, evidence, surprising, telling, error)

    def conclude(self, routing: Routing, streams: Streams, seen: Observed) -> tuple[Streams, Evidence]:
        """Take the founder's step where it was telling. A switch or a long quiet ends a suspicion."""
        streams = Streams(*choose_rows(seen.telling, streams, routing.streams))
        quiet = seen.evidence.quiet.masked_fill(streams.expert != routing.streams.expert, GRACE)
        suspicious = quiet < GRACE
        streams = streams._replace(lead=streams.lead * suspicious, lost=streams.lost * suspicious)
        return streams, seen.evidence._replace(quiet=quiet)

    def measure(self, network: EgoNetwork, weights: Tensor, expert: int, raw: bool) -> None:
        """Take an expert's response anew after training, and carry its prototype along: learning is not a shift."""
        frames = self.probes.new_zeros(1, 2, CONTEXT.start + 1 + len(network.flags), PROBES)
        frames[:, :, 2:4], frames[:, :, ACTION] = self.probes[:2] * network.unit * TIME_UNIT, self.probes[2:]
        frames[:, :, [4, 6, CONTEXT.start]] = 1  # heading along x, a full battery, plain ground
        # Each probe is said to end where it began, so its error is minus the predicted change.
        changes = -network.errors(weights[None], frames)[0, : self.outputs].T  # [PROBES, outputs]
        x = torch.nn.functional.normalize(network.inputs(frames[:, 0])[0].T, dim=1)
        response = torch.linalg.solve(x.T @ x, x.T @ changes)
        router = self.founder.router
        offset = 0 if raw else router.prototypes[expert] - self.embed(self.responses[expert])
        router.prototypes[expert] = router.embed(self.embed(response) + offset)
        self.responses[expert] = response
