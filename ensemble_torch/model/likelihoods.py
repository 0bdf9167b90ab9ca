"""A perturbed row's term in the loss. Throughout, `output` is (runs, members, rows)."""

import math
from abc import ABC, abstractmethod
from dataclasses import replace

import torch
from torch import Tensor

from ensemble_torch import _checks
from ensemble_torch.data import Rows
from ensemble_torch.heads import Head
from ensemble_torch.model.draws import Draws, gaussian
from ensemble_torch.model.noise import MeasuredNoise, Noise
from ensemble_torch.model.units import LearnedUnits, LogOdds, Units

_LONGEST_STEP = 5.0  # In log-odds.


class Likelihood(ABC):
    """A formula. What it learns is in its `units` and its `noise`."""

    squared_error = False
    """Whether the term is (r + w − f)² / σ², which a linear head can minimise exactly."""

    def __init__(self, units: Units, noise: Noise) -> None:
        self.units, self.noise = units, noise

    @abstractmethod
    def loss(self, output: Tensor, rows: Rows) -> Tensor:
        """Twice each perturbed row's negative log likelihood, shaped like `output`."""

    @abstractmethod
    def slope(self, output: Tensor, rows: Rows) -> Tensor:
        """The derivative of `loss` in `output`."""


class SquaredError(Likelihood):
    """Gaussian rewards, with each member's perturbation w added to the target."""

    squared_error = True

    def __init__(self, units: Units, noise: Noise, perturbed: bool = True) -> None:
        super().__init__(units, noise)
        self.perturbed = perturbed

    def loss(self, output: Tensor, rows: Rows) -> Tensor:
        """(r + w − f)² / σ²."""
        return self._error(output, rows, self.noise.of(rows.arm)).square()

    def slope(self, output: Tensor, rows: Rows) -> Tensor:
        std = self.noise.of(rows.arm)
        error = self._error(output, rows, std)
        if rows.weight is not None:
            error *= rows.weight.sqrt().unsqueeze(1)
        return error.mul_(2 / std)

    def _error(self, output: Tensor, rows: Rows, std: Tensor | float) -> Tensor:
        """(f − r − w) / σ."""
        error = (output - self.units.target(rows.reward).unsqueeze(1)).div_(std)
        if rows.weight is not None:
            # A row of weight u is a row of noise σ²/u, so its perturbation does not shrink with it.
            error = error * rows.weight.sqrt().unsqueeze(1)
        return error.sub_(rows.noise.mT) if self.perturbed else error


class KnownNoise(SquaredError):
    """The paper's model: reward = output + N(0, std²)."""

    def __init__(self, std: float) -> None:
        super().__init__(Units(), Noise(std))
        self.std = std


class Reweighted(SquaredError):
    """Gaussian rewards, with each perturbation added to the row's weight of 1."""

    squared_error = False

    def __init__(self, units: Units, noise: Noise) -> None:
        super().__init__(units, noise, perturbed=False)

    def loss(self, output: Tensor, rows: Rows) -> Tensor:
        return (1 + rows.noise.mT).clamp_(min=0) * super().loss(output, rows)

    def slope(self, output: Tensor, rows: Rows) -> Tensor:
        return (1 + rows.noise.mT).clamp_(min=0) * super().slope(output, rows)


class CrossEntropy(Likelihood):
    """Clicks, with each member's perturbation as a random weight on the row.

    Noise on a 0/1 target would leave the loss without a lower bound. An Exp(1) weight (the
    Bayesian bootstrap) gives an arm with s clicks in n the posterior Beta(s, n − s), and leaves
    the anchor to explore before the first click. `spread` multiplies the weights' deviation.
    """

    units: LogOdds

    def __init__(self, units: LogOdds, spread: float) -> None:
        super().__init__(units, Noise(1.0))
        self.spread = spread

    def loss(self, output: Tensor, rows: Rows) -> Tensor:
        logit = self.units.to_log_odds(output)
        cross_entropy = torch.nn.functional.softplus(logit) - rows.reward.unsqueeze(1) * logit
        return 2 * self._weight(rows) * cross_entropy

    def slope(self, output: Tensor, rows: Rows) -> Tensor:
        error = self.units.to_reward(output) - rows.reward.unsqueeze(1)
        return 2 * self.units.gain * self._weight(rows) * error

    def linearised(self, output: Tensor, rows: Rows) -> Rows:
        """Gaussian rows of unit noise whose loss has this one's slope and curvature at `output`.

        `output` is (runs, 1, rows). Solving for them is a step of Newton's method.
        """
        rate = self.units.to_reward(output)[:, 0]
        error = rows.reward - rate
        # More curvature for a surprising row bounds the step, and does not move the minimum.
        curvature = torch.maximum(rate * (1 - rate), error.abs() / _LONGEST_STEP).clamp(min=1e-12)
        weight = self.units.gain**2 * curvature * (1 if rows.weight is None else rows.weight)
        target = output[:, 0] + error / (self.units.gain * curvature)
        return Rows(rows.x, rows.arm, target, self.spread * rows.noise, weight)

    def _weight(self, rows: Rows) -> Tensor | float:
        if not self.spread:
            return 1.0 if rows.weight is None else rows.weight.unsqueeze(1)
        exponential = -torch.special.log_ndtr(rows.noise.mT)
        if rows.weight is None and self.spread == 1:
            return exponential
        kept = exponential.new_ones(()) if rows.weight is None else rows.weight.unsqueeze(1)
        return _with_moments(exponential, kept, self.spread**2)


def build(
    name: str,
    noise_std: float | None,
    head: Head,
    draws: Draws,
    runs: int,
    dtype: torch.dtype,
    device: torch.device,
) -> tuple[Likelihood, Draws]:
    """The likelihood for an agent's settings, and the draws that it needs."""
    if _checks.choice("likelihood", name, ["gaussian", "bernoulli"]) == "bernoulli":
        if noise_std is not None or draws.perturbation is not gaussian:
            raise ValueError("the Bernoulli likelihood has no noise_std and no perturbation law")
        clicks = CrossEntropy(
            LogOdds(runs, head.outputs, dtype, device, head._has_prior), draws.perturbation_scale
        )
        return clicks, replace(draws, perturbation_scale=1.0)
    likelihood: Likelihood
    if noise_std is not None:
        likelihood = KnownNoise(_checks.positive("noise_std", noise_std))
    elif head._has_prior:
        raise ValueError(
            "prior_mean and prior_cov are in your units, so they need noise_std too; "
            "or leave all three out, and the agent finds the scale itself"
        )
    else:
        units = LearnedUnits(runs, head.outputs, device)
        likelihood = SquaredError(units, MeasuredNoise(units, dtype))
    return Reweighted(likelihood.units, likelihood.noise) if draws.weigh_rows else likelihood, draws


def _with_moments(exponential: Tensor, mean: Tensor, ratio: float) -> Tensor:
    """Exp(1) draws, made into draws of at least 0 with this mean and a variance of ratio · mean.

    A draw is above −log p with chance p, and its excess is then Exp(1) again, which gives any
    variance from mean² up. A shift gives the smaller ones.
    """
    thinned = (exponential + torch.log(2 * mean / (ratio + mean))).clamp(min=0) * (ratio + mean) / 2
    shifted = mean + math.sqrt(ratio) * mean.sqrt() * (exponential - 1)
    return torch.where(mean <= ratio, thinned, shifted)
