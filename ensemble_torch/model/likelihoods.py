"""How rewards relate to a head's output: their units, a row's loss, and its perturbation."""

from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor

from ensemble_torch.data import Rows
from ensemble_torch.heads import Head
from ensemble_torch.model.scale_floor import ScaleFloor
from ensemble_torch.storage.state import Stateful

_NOISE_SHARE = 0.1  # The perturbations' deviation, as a share of the learned scale.


class Likelihood(Stateful, ABC):
    """Throughout, `output` is (runs, members, rows)."""

    @abstractmethod
    def record(self, x: Tensor, arm: Tensor, reward: Tensor) -> Tensor:
        """Takes note of (runs, rows) float64 rewards, and returns them as they are to be stored."""

    @abstractmethod
    def loss(self, output: Tensor, rows: Rows) -> Tensor:
        """Twice each perturbed row's negative log likelihood, shaped like `output`."""

    @abstractmethod
    def slope(self, output: Tensor, rows: Rows) -> Tensor:
        """The derivative of `loss` in `output`."""

    @abstractmethod
    def to_reward(self, output: Tensor) -> Tensor:
        """Expected rewards for float64 outputs. It never changes which output is highest."""


class KnownNoise(Likelihood):
    """The paper's model: reward = output + N(0, std²)."""

    def __init__(self, std: float) -> None:
        self.std = std

    def record(self, x: Tensor, arm: Tensor, reward: Tensor) -> Tensor:
        return reward

    def target(self, recorded: Tensor) -> Tensor:
        """(runs, rows) recorded rewards, in the output's units."""
        return recorded

    def loss(self, output: Tensor, rows: Rows) -> Tensor:
        """(r + w − f)² / σ²."""
        return self._error(output, rows).square() / self.std**2

    def slope(self, output: Tensor, rows: Rows) -> Tensor:
        error = self._error(output, rows)
        if rows.weight is not None:
            error *= rows.weight.sqrt().unsqueeze(1)
        return error.mul_(2 / self.std**2)

    def to_reward(self, output: Tensor) -> Tensor:
        return output

    def noise_in_reward_units(self) -> Tensor | float:
        return self.std

    def _error(self, output: Tensor, rows: Rows) -> Tensor:
        error = output - self.target(rows.reward).unsqueeze(1)
        if rows.weight is not None:
            # A row of weight u is a row of noise σ²/u, so its perturbation does not shrink with it.
            error = error * rows.weight.sqrt().unsqueeze(1)
        return error.sub(rows.noise.mT, alpha=self.std)


class LearnedScale(KnownNoise):
    """reward = offset + scale · (output + N(0, std²)): the middle and the range of those seen.

    A `ScaleFloor` may hold the scale above the range. All the state is (runs, 1). Rewards are
    recorded as differences from a run's first, so that a large offset costs float32 no precision.
    """

    def __init__(self, head: Head, runs: int, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(_NOISE_SHARE)
        self.first = torch.zeros(runs, 1, dtype=torch.float64, device=device)
        self.low = self.high = self.offset = self.least_scale = self.first.to(dtype)
        self.scale = torch.ones_like(self.offset)
        self.floor = ScaleFloor(head, self.std, self.first)

    def record(self, x: Tensor, arm: Tensor, reward: Tensor) -> Tensor:
        if not self.floor.count:
            self.first = reward[:, :1].clone()
        recorded = (reward - self.first).to(self.offset.dtype)
        if (floor := self.floor.review(x, arm, reward)) is not None:
            self.least_scale = floor.to(recorded.dtype)
        elif recorded.is_cpu and self._covers(recorded):
            return recorded
        self.low = torch.minimum(self.low, recorded.amin(1, keepdim=True))
        self.high = torch.maximum(self.high, recorded.amax(1, keepdim=True))
        self.offset = (self.low + self.high) / 2
        scale = torch.maximum(self.high - self.low, self.least_scale)
        self.scale = torch.where(scale > 0, scale, 1)
        return recorded

    def _covers(self, recorded: Tensor) -> bool:
        values = recorded.numpy()
        return not np.count_nonzero((values < self.low.numpy()) | (values > self.high.numpy()))

    def target(self, recorded: Tensor) -> Tensor:
        return (recorded - self.offset).div_(self.scale)

    def to_reward(self, output: Tensor) -> Tensor:
        return (self.first + self.offset)[..., None] + self.scale[..., None] * output

    def noise_in_reward_units(self) -> Tensor | float:
        return self.std * self.scale


class Bernoulli(Likelihood):
    """Clicks: the output is a log-odds, relative to that of the overall click rate.

    Gaussian noise on a 0/1 target would leave the loss without a lower bound. Each member instead
    weighs each row by an Exp(1) draw (the Bayesian bootstrap), which gives an arm with s clicks
    in n the posterior Beta(s, n − s), and leaves the anchor to explore before the first click.
    """

    prior_width = 5.0
    """A head's default prior spans a fraction of 1; this widens it to log-odds."""

    def __init__(self, runs: int, dtype: torch.dtype, device: torch.device) -> None:
        self.count = 0
        self.clicks = torch.zeros(runs, 1, 1, dtype=torch.float64, device=device)
        self.offset = self.clicks.to(dtype, copy=True)

    def record(self, x: Tensor, arm: Tensor, reward: Tensor) -> Tensor:
        self.count += reward.shape[1]
        self.clicks += reward.sum(1)[:, None, None]
        self.offset = torch.logit((self.clicks + 1) / (self.count + 2)).to(self.offset.dtype)
        return reward

    def loss(self, output: Tensor, rows: Rows) -> Tensor:
        logit = self._logit(output)
        cross_entropy = torch.nn.functional.softplus(logit) - rows.reward.unsqueeze(1) * logit
        return 2 * self._weight(rows) * cross_entropy

    def slope(self, output: Tensor, rows: Rows) -> Tensor:
        error = self.to_reward(output) - rows.reward.unsqueeze(1)
        return 2 * self.prior_width * self._weight(rows) * error

    def to_reward(self, output: Tensor) -> Tensor:
        return torch.sigmoid(self._logit(output))

    def _logit(self, output: Tensor) -> Tensor:
        return self.offset + self.prior_width * output

    def _weight(self, rows: Rows) -> Tensor:
        exponential = -torch.special.log_ndtr(rows.noise.mT)
        if rows.weight is None:
            return exponential
        # A row of weight u needs a draw of mean u and variance u. An Exp(1) draw is above −log p
        # with chance p, and its excess is then Exp(1) again: that has both when p = 2u / (1 + u).
        kept = rows.weight.unsqueeze(1)
        return (1 + kept) / 2 * (exponential + torch.log(2 * kept / (1 + kept))).clamp(min=0)
