"""The STL gate: a belief over M experts that leans toward those whose rollouts respect a spec.

    T(i|j)  = softmax_i(a_ji + beta * rho_i)        log_transition
    pi'(i) ~= p(y|i) * sum_j T(i|j) pi(j)           log_posterior
    h'      = sum_i pi'(i) f_i(h, u)                blend
    loss    = task loss + lambda * softplus(-rho)   rule_loss

rho_i is the smooth robustness of expert i's rollout. B may stand for any number of leading dimensions.
"""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from stlgym.errors import InputError

if TYPE_CHECKING:
    from stlgym.stl.spec import Spec

HUGE = 1e12  # stands in for infinity, so that inf - inf and 0 * inf never arise; its square fits a float32


def log_transition(logits: Tensor, robustness: Tensor, beta: Tensor | float = 1.0) -> Tensor:
    """log T(i|j) = log softmax_i(a_ji + beta * rho_i).  [B,M(from),M(to)], [B,M] -> [B,M(from),M(to)]"""
    return _log_softmax(_finite(logits) + _finite(beta * _relative(robustness)).unsqueeze(-2))


def log_posterior(log_belief: Tensor, log_transitions: Tensor, log_likelihood: Tensor | None = None) -> Tensor:
    """log pi'(i), where pi'(i) ~= p(y|i) * sum_j T(i|j) pi(j).  [B,M], [B,M,M], [B,M] -> [B,M]"""
    joint = _finite(log_belief).unsqueeze(-1) + log_transitions
    # Equal to logsumexp, whose gradient stops summing to 1 once its inputs are large enough to swallow log M.
    peak = joint.detach().amax(-2)
    prior = (joint - peak.unsqueeze(-2)).exp().sum(-2).log() + peak
    return _log_softmax(prior if log_likelihood is None else prior + _relative(log_likelihood))


def blend(belief: Tensor, states: Tensor) -> Tensor:
    """h' = sum_i pi'(i) f_i(h, u).  [B,M], [B,M,D] -> [B,D]"""
    return (belief.unsqueeze(-1) * states).sum(-2)


def rule_loss(robustness: Tensor) -> Tensor:
    """The mean of softplus(-rho), to be weighted by lambda and added to the task loss. With no spec it is 0."""
    return softplus(-_finite(robustness)).sum() / max(1, robustness.numel())


def gate_update(
    belief: Tensor, logits: Tensor, robustness: Tensor, log_likelihood: Tensor | None, beta: Tensor | float
) -> Tensor:
    """One step of the gate, on probabilities.  [B,M], [B,M(from),M(to)], [B,M], [B,M] -> [B,M]

    `log_likelihood` is None, or a row of zeros, where the observation is missing or imagined. `beta` is a number
    or a tensor that broadcasts against `robustness`. With beta = 0 this is the mode update of an IMM filter.
    """
    _check_experts(belief, logits, robustness=robustness, log_likelihood=log_likelihood)
    if not isinstance(beta, Tensor) and not 0 <= beta < math.inf:
        raise InputError(f"beta must be 0 or more, and finite, not {beta}")
    return log_posterior(_log(belief), log_transition(logits, robustness, beta), log_likelihood).exp()


class GateStep(NamedTuple):
    belief: Tensor  # [B,M]: pi'
    log_transitions: Tensor  # [B,M(from),M(to)]
    robustness: Tensor  # [B,M,specs], before the cap


class STLGate(nn.Module):
    """Scores the experts' rollouts against specs, and updates the belief over the experts.

    Each spec has its own beta and cap, and their biases add up. The cap is a soft minimum of rho and a margin,
    `softness` wide, so that experts which all keep well clear are treated alike; None leaves rho as it is.
    `tau` smooths the robustness; None takes the exact value. With no spec this is a plain softmax gate.
    """

    def __init__(
        self,
        specs: "Spec | Sequence[Spec] | None",
        *,
        beta: float = 2.0,
        learn_beta: bool = True,
        cap: float | None = 0.5,
        learn_cap: bool = True,
        softness: float = 0.1,
        tau: float | None = 0.05,
    ) -> None:
        super().__init__()
        if not 0 <= beta < math.inf or (learn_beta and beta == 0):
            raise InputError(f"beta must be finite and above 0, not {beta}; for no bias, beta=0, learn_beta=False")
        if cap is not None and not math.isfinite(cap):
            raise InputError(f"cap must be a finite number, or None for no cap, not {cap}")
        for name, width in (("softness", softness), ("tau", tau)):
            if width is not None and not 0 < width < math.inf:
                raise InputError(f"{name} must be finite and above 0, not {width}")
        self.specs = _as_specs(specs)
        self.softness, self.tau = softness, tau
        count = max(1, len(self.specs))
        self.raw_beta = nn.Parameter(torch.full((count,), inverse_softplus(beta)), learn_beta)
        self.cap = None if cap is None else nn.Parameter(torch.full((count,), float(cap)), learn_cap)

    @property
    def beta(self) -> Tensor:
        """[specs], never negative."""
        return softplus(self.raw_beta)

    def set_specs(self, specs: "Spec | Sequence[Spec] | None") -> None:
        """Swap the specs for as many others, or for none, and keep the learned betas and caps."""
        new = _as_specs(specs)
        if len(new) not in (0, len(self.raw_beta)):
            raise InputError(f"this gate has weights for {len(self.raw_beta)} spec(s), and was given {len(new)}")
        self.specs = new

    def robustness(self, rollouts: Mapping[str, Tensor]) -> Tensor:
        """rho.  signal name -> [B,M,H], or a shape that broadcasts to it -> [B,M,specs]"""
        if not self.specs:
            raise InputError("this gate has no spec to score rollouts against; give it one with set_specs")
        scores = [spec.robustness(rollouts, tau=self.tau) for spec in self.specs]
        if not all(isinstance(score, Tensor) for score in scores):
            raise InputError("rollouts must hold torch tensors; convert them with torch.as_tensor")
        return torch.stack(scores, -1)

    def capped(self, robustness: Tensor) -> Tensor:
        """softmin(rho, cap), and finite even where rho is not.  [B,M,specs] -> [B,M,specs]"""
        rho, cap = _finite(robustness), self.cap
        return rho if cap is None else cap - softplus(cap - rho, beta=1 / self.softness)

    def log_transition(self, logits: Tensor, robustness: Tensor | None) -> Tensor:
        """log T, with no bias if `robustness` is None.  [B,M,M], [B,M,specs] -> [B,M(from),M(to)]"""
        if robustness is None:
            return _log_softmax(_finite(logits))
        if robustness.shape[-1] == 1:
            return log_transition(logits, self.capped(robustness.squeeze(-1)), self.beta)
        return log_transition(logits, (self.beta * _relative(self.capped(robustness), -2)).sum(-1))

    def log_weights(self, logits: Tensor, rollouts: Mapping[str, Tensor]) -> Tensor:
        """log softmax_i(a_i + beta * rho_i), for a mixture that keeps no belief.  [B,M], name -> [B,M,H] -> [B,M]"""
        robustness = self._score(rollouts, logits) if self.specs else None
        return self.log_transition(logits.unsqueeze(-2), robustness).squeeze(-2)

    def _score(self, rollouts: Mapping[str, Tensor], like: Tensor) -> Tensor:
        """`robustness`, which must have as many experts as `like` [B,M]."""
        robustness = self.robustness(rollouts)
        if robustness.shape[-2:-1] != like.shape[-1:]:
            raise InputError(
                f"rollouts must be [..., {like.shape[-1]} experts, steps], not {[*robustness.shape[:-1], 'steps']}"
            )
        return robustness

    def forward(
        self,
        belief: Tensor,  # [B,M]
        logits: Tensor,  # [B,M(from),M(to)]
        rollouts: Mapping[str, Tensor],  # signal name -> [B,M,H]
        log_likelihood: Tensor | None = None,  # [B,M]; None while imagining
        seen: Tensor | None = None,  # [B] bool; where False, `log_likelihood` is ignored, even if it is NaN
    ) -> GateStep:
        robustness = self._score(rollouts, belief) if self.specs else belief.new_empty((*belief.shape, 0))
        _check_experts(belief, logits, log_likelihood=log_likelihood)
        if log_likelihood is not None and seen is not None:
            if seen.dtype != torch.bool or seen.shape != log_likelihood.shape[:-1]:
                raise InputError(
                    f"seen must be a bool {list(log_likelihood.shape[:-1])}, not {seen.dtype} {list(seen.shape)}"
                )
            log_likelihood = torch.where(seen.unsqueeze(-1), log_likelihood, 0.0)
        transitions = self.log_transition(logits, robustness if self.specs else None)
        return GateStep(log_posterior(_log(belief), transitions, log_likelihood).exp(), transitions, robustness)


def inverse_softplus(beta: float) -> float:
    """The `raw_beta` that gives this beta."""
    return beta + math.log(-math.expm1(-beta)) if beta else -HUGE


def _finite(values: Tensor) -> Tensor:
    limit = min(HUGE, torch.finfo(values.dtype).max / 8)
    return values.clamp(-limit, limit)


def _relative(values: Tensor, dim: int = -1) -> Tensor:
    """Values less the best expert's. A softmax is unchanged, and a large shared part cannot swallow the logits."""
    values = _finite(values)
    return values - values.detach().amax(dim, keepdim=True)


def _log_softmax(values: Tensor) -> Tensor:
    """Over the last axis. Where the batch lies innermost in memory it stays there, which is several times faster."""
    if values.stride(-1) == 1:
        return values.log_softmax(-1)
    return values.transpose(0, -1).log_softmax(0).transpose(0, -1)


def _log(belief: Tensor) -> Tensor:
    """log, with a finite gradient at 0."""
    return torch.where(belief == 0, -math.inf, belief.clamp_min(torch.finfo(belief.dtype).tiny).log())


def _as_specs(specs: "Spec | Sequence[Spec] | None") -> "tuple[Spec, ...]":
    found = () if specs is None else tuple(specs) if isinstance(specs, list | tuple) else (specs,)
    for spec in found:
        if not hasattr(spec, "robustness"):
            raise InputError(f"a gate takes Spec objects, not {type(spec).__name__}; write stlgym.Spec(text, dt=...)")
    return found


def _check_experts(belief: Tensor, logits: Tensor, **scores: Tensor | None) -> None:
    experts = belief.shape[-1]
    if logits.shape[-2:] != (experts, experts):
        fix = "; for one logit for each expert, call gate.log_weights(logits, rollouts)" * (
            logits.shape == belief.shape
        )
        raise InputError(f"logits must be [..., {experts} (from), {experts} (to)], not {list(logits.shape)}{fix}")
    for name, score in scores.items():
        if score is not None and score.shape[-1:] != (experts,):
            raise InputError(f"{name} must be [..., {experts} experts], not {list(score.shape)}")
