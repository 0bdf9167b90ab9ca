"""Independent arms, with one environment for each conjugate pair.

Every reward is a function of one draw a run, whichever arm was played, so all agents face the
same noise.
"""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ensemble_torch import _checks
from ensemble_torch.data import Task
from ensemble_torch.environments.base import Environment, Round


class Arms(Environment):
    """Fixed arms whose expected rewards are `means`. `family` is what agents are told."""

    transient = ("round",)
    reward_range = (-math.inf, math.inf)

    def __init__(self, means: NDArray[np.float64], /, **family: Any) -> None:
        self.means = means
        self.task = Task(features=1, actions=len(means), conjugate=family)

    def setup(self) -> None:
        means = self._tensor(self.means).expand(self.runs, -1)
        self.round = Round(means.new_ones(self.runs, 1), means)

    def next_round(self) -> Round:
        return self.round

    def _tensor(self, values: Any) -> Tensor:
        return torch.as_tensor(values, dtype=torch.float64, device=self.device)

    def _outcome(self, cdf: Tensor, action: Tensor) -> Tensor:
        """(runs,) outcomes' indices, drawn from the played rows of an (arms, outcomes) `cdf`."""
        uniform = self.random.uniform(self.runs).repeat(len(cdf), 1)
        outcomes = torch.searchsorted(cdf, uniform, right=True).clamp_max(cdf.shape[1] - 1)
        return outcomes.gather(0, action[None])[0]


class Bernoulli(Arms):
    """Arm i pays 1 with chance means[i], and otherwise 0."""

    reward_range = (0.0, 1.0)

    def __init__(self, means: Any) -> None:
        super().__init__(_numbers("means", means, 0, 1), kind="bernoulli")

    def reward(self, action: Tensor, mean: Tensor) -> Tensor:
        return (self.random.uniform(self.runs) < mean).double()


class Poisson(Arms):
    """Arm i pays a Poisson count with mean means[i]."""

    transient = ("cdf",)

    def __init__(self, means: Any) -> None:
        # The upper limit keeps the table of cumulative chances small.
        super().__init__(_numbers("means", means, 0, 1e5), kind="poisson")

    def setup(self) -> None:
        super().setup()
        # A count beyond this one has a chance below 1e-18.
        largest = self.means.max() + 10 * math.sqrt(self.means.max()) + 20
        counts = self._tensor(np.arange(largest))
        self.cdf = torch.special.gammaincc(counts + 1, self._tensor(self.means)[:, None])

    def reward(self, action: Tensor, mean: Tensor) -> Tensor:
        return self._outcome(self.cdf, action).double()


class Categorical(Arms):
    """Arm i pays values[j] with chance probabilities[i][j]."""

    def __init__(self, probabilities: Any, values: Any) -> None:
        self.values = _numbers("values", values)
        self.probabilities = chances = _checks.array("probabilities", probabilities)
        if len(set(self.values)) != len(self.values):
            raise ValueError("values must all differ, so that a reward tells its outcome")
        if chances.shape[1:] != self.values.shape or not chances.size:
            raise ValueError(f"probabilities must have a row of {len(values)} for each arm")
        if (chances < 0).any() or (abs(chances.sum(1) - 1) > 1e-6).any():
            raise ValueError("each row of probabilities must be at least 0 and sum to 1")
        self.reward_range = (float(self.values.min()), float(self.values.max()))
        super().__init__(chances @ self.values, kind="categorical", values=self.values.tolist())

    def setup(self) -> None:
        super().setup()
        self.cdf = self._tensor(self.probabilities).cumsum(1)
        self.payoffs = self._tensor(self.values)

    def reward(self, action: Tensor, mean: Tensor) -> Tensor:
        return self.payoffs[self._outcome(self.cdf, action)]


class GaussianMean(Arms):
    """Arm i pays means[i] + N(0, noise_std²)."""

    def __init__(self, means: Any, noise_std: float = 1.0) -> None:
        self.noise_std = _checks.positive("noise_std", noise_std)
        super().__init__(_numbers("means", means), kind="gaussian", noise_std=self.noise_std)


class GaussianVariance(Arms):
    """Arm i's outcome is N(means[i], variances[i]), and its value is mean − risk × variance.

    It pays mean − risk × (outcome − mean)², whose expectation is that value. So an agent that
    only averages its rewards learns the same values as one that knows the means.
    """

    def __init__(self, variances: Any, means: Any = 0.0, risk: float = 1.0) -> None:
        spreads = _numbers("variances", variances, 0)
        centres = _checks.array("means", means)
        if centres.shape not in [(), spreads.shape]:
            raise ValueError(f"means must be one number or {len(spreads)}, as for variances")
        self.centres = centres + np.zeros_like(spreads)
        self.costs = _checks.positive("risk", risk) * spreads
        known = {"means": self.centres.tolist(), "risk": float(risk)}
        super().__init__(self.centres - self.costs, kind="gaussian-variance", **known)

    def setup(self) -> None:
        super().setup()
        self.arms = self._tensor(np.stack([self.centres, self.costs]))

    def reward(self, action: Tensor, mean: Tensor) -> Tensor:
        centre, cost = self.arms[:, action]
        return centre - cost * self.random.normal(self.runs).square()


class Exponential(Arms):
    """Arm i pays an exponential draw with mean means[i]."""

    def __init__(self, means: Any) -> None:
        super().__init__(_numbers("means", means, 0), kind="exponential")

    def reward(self, action: Tensor, mean: Tensor) -> Tensor:
        return -mean * torch.log1p(-self.random.uniform(self.runs))


def _numbers(
    name: str, value: Any, least: float = -math.inf, most: float = math.inf
) -> NDArray[np.float64]:
    numbers = _checks.array(name, value)
    if numbers.ndim != 1 or not numbers.size:
        raise ValueError(f"{name} must be a list of numbers, not {value!r}")
    for number in numbers.tolist():
        _checks.number(name, number, least, most)
    return numbers
