"""A perturbed row's term in the loss. Throughout, `output` is (runs, members, rows)."""

import math
from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor

from ensemble_torch._arrays import like
from ensemble_torch.data import Rows
from ensemble_torch.storage.state import Stateful

_LONGEST_STEP = 5.0  # In log-odds.


class Likelihood(Stateful, ABC):
    """`std` is σ in the output's units: a number, (runs, 1) or (runs, outputs)."""

    _saved = {"std": "std"}
    squared_error = False
    """Whether the term is (r + w − f)² / σ², which a linear head can minimise exactly."""
    bounds = (-math.inf, math.inf)
    """The rewards that can be learned."""

    def __init__(self, std: Tensor | float) -> None:
        self.std = std

    def std_of(self, arm: Tensor) -> Tensor | float:
        """σ for rows with these (runs, rows) arms: a number, or (runs, 1, rows)."""
        if not isinstance(self.std, Tensor):
            return self.std
        if isinstance(arm, np.ndarray):  # One row of one run.
            return like(self.std, arm).item(arm.item())
        return (self.std if self.std.shape[1] == 1 else self.std.gather(1, arm)).unsqueeze(1)

    def mean(self, output: Tensor) -> Tensor:
        """The expected reward, in the rows' units."""
        return output

    @abstractmethod
    def loss(self, output: Tensor, rows: Rows) -> Tensor:
        """Twice each perturbed row's negative log likelihood, shaped like `output`."""

    @torch.enable_grad()
    def slope(self, output: Tensor, rows: Rows) -> Tensor:
        """The derivative of `loss` in `output`."""
        output = output.detach().requires_grad_()
        return torch.autograd.grad(self.loss(output, rows).sum(), output)[0]


class SquaredError(Likelihood):
    """Gaussian rewards, with each member's perturbation w added to the target."""

    squared_error = True

    def loss(self, output: Tensor, rows: Rows) -> Tensor:
        """(r + w − f)² / σ²."""
        error = (output - rows.reward.unsqueeze(1)) / self.std_of(rows.arm)
        if rows.weight is not None:
            # A row of weight u is a row of noise σ²/u, so its perturbation does not shrink with it.
            error = error * rows.weight.sqrt().unsqueeze(1)
        return (error - rows.noise.mT if self.squared_error else error).square()


class KnownNoise(SquaredError):
    """The paper's model: reward = output + N(0, std²)."""


class Reweighted(SquaredError):
    """Gaussian rewards, with each perturbation added to the row's weight of 1."""

    squared_error = False

    def loss(self, output: Tensor, rows: Rows) -> Tensor:
        return (1 + rows.noise.mT).clamp_(min=0) * super().loss(output, rows)


class CrossEntropy(Likelihood):
    """Clicks, whose log-odds are base + gain · output. A perturbation is a weight on the row.

    Noise on a 0/1 target would leave the loss without a lower bound. An Exp(1) weight (the
    Bayesian bootstrap) gives an arm with s clicks in n the posterior Beta(s, n − s), and leaves
    the anchor to explore before the first click. `spread` multiplies the weights' deviation.
    """

    _saved = {"base": "base"}
    bounds = (0.0, 1.0)

    def __init__(self, gain: float, spread: float) -> None:
        super().__init__(1.0)
        self.gain, self.spread = gain, spread
        self.base: Tensor | float = 0.0
        """A number, or (runs, 1, 1)."""

    def mean(self, output: Tensor) -> Tensor:
        return torch.sigmoid(self.base + self.gain * output)

    def loss(self, output: Tensor, rows: Rows) -> Tensor:
        logit = self.base + self.gain * output
        cross_entropy = torch.nn.functional.softplus(logit) - rows.reward.unsqueeze(1) * logit
        return 2 * self._weight(rows) * cross_entropy

    def linearised(self, output: Tensor, reward: Tensor, bounded: bool) -> tuple[Tensor, Tensor]:
        """Targets and weights whose squared error has this loss's slope and curvature at `output`.

        Solving for them is a step of Newton's method. If `bounded`, a surprising row has more
        curvature, which shortens the step and does not move the minimum.
        """
        rate = self.mean(output)
        error = reward.unsqueeze(1) - rate
        least = bounded * error.abs() / _LONGEST_STEP
        curvature = torch.maximum(rate * (1 - rate), least).clamp(min=1e-12)
        return output + error / (self.gain * curvature), self.gain**2 * curvature

    def _weight(self, rows: Rows) -> Tensor | float:
        if not self.spread:
            return 1.0 if rows.weight is None else rows.weight.unsqueeze(1)
        exponential = -torch.special.log_ndtr(rows.noise.mT)
        if rows.weight is None and self.spread == 1:
            return exponential
        kept = exponential.new_ones(()) if rows.weight is None else rows.weight.unsqueeze(1)
        return _with_moments(exponential, kept, self.spread**2)


def _with_moments(exponential: Tensor, mean: Tensor, ratio: float) -> Tensor:
    """Exp(1) draws, made into draws of at least 0 with this mean and a variance of ratio · mean.

    A draw is above −log p with chance p, and its excess is then Exp(1) again, which gives any
    variance from mean² up. A shift gives the smaller ones.
    """
    thinned = (exponential + torch.log(2 * mean / (ratio + mean))).clamp(min=0) * (ratio + mean) / 2
    shifted = mean + math.sqrt(ratio) * mean.sqrt() * (exponential - 1)
    return torch.where(mean <= ratio, thinned, shifted)
