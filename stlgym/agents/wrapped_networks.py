"""The networks of a model that knows nothing of its env. All take observations in standard units, [N, D]."""

import torch
from torch import Tensor, nn
from torch.nn import functional

PIECES = 3  # of each signal's read-out
TOLERANCE = 0.05  # in standard deviations of a signal: the scale of a piece's Laplace likelihood


class Perceptron(nn.Module):
    """Two hidden layers beside a linear one, which carries linear laws beyond the data. It starts as zero."""

    def __init__(self, inputs: int, hidden: int, outputs: int, generator: torch.Generator) -> None:
        super().__init__()
        self.first = nn.Parameter(torch.randn(inputs, hidden, generator=generator) / inputs**0.5)
        self.first_bias = nn.Parameter(torch.randn(hidden, generator=generator))
        self.second = nn.Parameter(torch.randn(hidden, hidden, generator=generator) / hidden**0.5)
        self.second_bias = nn.Parameter(torch.zeros(hidden))
        self.last = nn.Parameter(torch.zeros(hidden, outputs))
        self.linear = nn.Parameter(torch.zeros(inputs, outputs))
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = functional.silu(torch.addmm(self.first_bias, inputs, self.first))
        hidden = functional.silu(torch.addmm(self.second_bias, hidden, self.second))
        return torch.addmm(torch.addmm(self.bias, inputs, self.linear), hidden, self.last)


class Units(nn.Module):
    """The mean and spread of each column of the data."""

    mean: Tensor
    scale: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("scale", torch.ones(size))

    def measure(self, data: Tensor) -> None:
        """From data [N, size], less its NaNs. A constant column keeps its unit."""
        mean = data.double().nanmean(0).nan_to_num()
        spread = (data - mean).square().nanmean(0).sqrt()
        self.mean.copy_(mean)
        self.scale.copy_(spread.where(spread > 1e-7 * mean.abs(), 1.0))

    def standard(self, values: Tensor) -> Tensor:
        return (values - self.mean) / self.scale

    def natural(self, values: Tensor) -> Tensor:
        return torch.addcmul(self.mean, values, self.scale)


class Dynamics(nn.Module):
    """z' = z + pace * f(z, a), where pace is the root mean square of each column's change in a step."""

    pace: Tensor

    def __init__(self, size: int, actions: int, hidden: int, generator: torch.Generator) -> None:
        super().__init__()
        self.network = Perceptron(size + actions, hidden, size, generator)
        self.register_buffer("pace", torch.zeros(size))

    def forward(self, now: Tensor, action: Tensor) -> Tensor:
        return torch.addcmul(now, self.network.forward(torch.cat([now, action], 1)), self.pace)

    def loss(self, seen: Tensor, actions: Tensor, valid: Tensor) -> Tensor:
        """The network runs on its own output. seen [H + 1, N, D], actions [H, N, A], valid [H, N]."""
        imagined = [seen[0]]
        for action in actions:
            imagined.append(self.forward(imagined[-1], action))
        errors = (torch.stack(imagined[1:]) - seen[1:]) / self.pace.where(self.pace > 0, 1.0)
        # Huber's loss, so that a rare jump, such as an impact, does not bend the law elsewhere.
        losses = functional.huber_loss(errors, torch.zeros_like(errors), reduction="none", delta=0.1)
        return (losses.mean(2) * valid).mean()


class ReadOut(nn.Module):
    """Signals from the observation. Each is the likeliest of a few smooth pieces, so that it can jump.

    One smooth network would take an angle from pi to -pi through 0, and the planner would aim for that place.
    """

    def __init__(self, size: int, signals: int, hidden: int, generator: torch.Generator) -> None:
        super().__init__()
        self.network, self.units = Perceptron(size, hidden, 2 * signals * PIECES, generator), Units(signals)
        self.network.bias.data.view(2, signals, PIECES)[0] = torch.linspace(-1, 1, PIECES)

    def _pieces(self, observations: Tensor) -> tuple[Tensor, ...]:
        """Their values and logits, each [N, signals, pieces]."""
        return self.network(observations).unflatten(1, (2, -1, PIECES)).unbind(1)

    def forward(self, observations: Tensor) -> Tensor:
        values, logits = self._pieces(observations)
        return self.units.natural(values.gather(2, logits.argmax(2, keepdim=True))[..., 0])

    def loss(self, observations: Tensor, signals: Tensor) -> Tensor:
        """A mixture's negative log-likelihood of the signals [N, signals] that are not NaN."""
        values, logits = self._pieces(observations)
        errors = (values - self.units.standard(signals).nan_to_num()[..., None]).abs()
        return -((logits.log_softmax(2) - errors / TOLERANCE).logsumexp(2) * ~signals.isnan()).mean()
