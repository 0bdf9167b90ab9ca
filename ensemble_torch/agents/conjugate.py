"""The six conjugate pairs: a reward family with the prior that stays in its own family.

A belief is a few numbers on the last axis, in a form where Bayes' rule is an addition.
"""

import math
from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from ensemble_torch import _checks
from ensemble_torch.streams import Stream


class Pair(ABC):
    """`prior` is the (size,) belief before any reward. Other beliefs are (..., arms, size)."""

    default_prior: tuple[float, ...]
    bounds = (-math.inf, math.inf)
    """The rewards that the family can pay."""

    def __init__(self, prior: Any, device: torch.device) -> None:
        numbers = _checks.array("prior", self.default_prior if prior is None else prior)
        if numbers.shape != (len(self.default_prior),):
            raise ValueError(f"prior must be a list of {len(self.default_prior)} numbers")
        self.prior = self.belief(torch.from_numpy(numbers)).to(device)

    def belief(self, prior: Tensor) -> Tensor:
        """The belief that a prior's usual parameters stand for."""
        if not (prior > 0).all():
            raise ValueError(f"prior must be numbers above 0, not {prior.tolist()}")
        return prior

    @abstractmethod
    def evidence(self, action: Tensor, reward: Tensor) -> Tensor:
        """(runs, size): what (runs,) rewards add to the played arms' beliefs."""

    @abstractmethod
    def mean(self, belief: Tensor) -> Tensor:
        """(runs, arms): the posterior mean of each arm's value."""

    @abstractmethod
    def draw(self, belief: Tensor, random: Stream) -> Tensor:
        """(runs, arms): a posterior draw of each arm's value."""


class BernoulliBeta(Pair):
    """The chance of a 1 is Beta(α, β)."""

    default_prior = (1.0, 1.0)
    bounds = (0.0, 1.0)

    def evidence(self, action: Tensor, reward: Tensor) -> Tensor:
        return torch.stack([reward, 1 - reward], -1)

    def mean(self, belief: Tensor) -> Tensor:
        return belief[..., 0] / belief.sum(-1)

    def draw(self, belief: Tensor, random: Stream) -> Tensor:
        alpha, beta = belief.cpu().unbind(-1)
        return torch.from_numpy(random.numpy.beta(alpha.numpy(), beta.numpy())).to(belief.device)


class PoissonGamma(Pair):
    """The mean count is Gamma(shape, rate)."""

    default_prior = (1.0, 1.0)
    bounds = (0.0, math.inf)

    def evidence(self, action: Tensor, reward: Tensor) -> Tensor:
        return torch.stack([reward, torch.ones_like(reward)], -1)

    def mean(self, belief: Tensor) -> Tensor:
        return belief[..., 0] / belief[..., 1]

    def draw(self, belief: Tensor, random: Stream) -> Tensor:
        return _gamma(belief[..., 0], random) / belief[..., 1]


class CategoricalDirichlet(Pair):
    """The outcomes' chances are Dirichlet, with one weight an outcome. Outcome j pays values[j]."""

    def __init__(self, prior: Any, device: torch.device, values: list[float]) -> None:
        self.default_prior = (1.0,) * len(values)
        self.bounds = min(values), max(values)
        self.values = torch.tensor(values, dtype=torch.float64, device=device)
        super().__init__(prior, device)

    def evidence(self, action: Tensor, reward: Tensor) -> Tensor:
        return (reward[:, None] == self.values).double()

    def mean(self, belief: Tensor) -> Tensor:
        return belief @ self.values / belief.sum(-1)

    def draw(self, belief: Tensor, random: Stream) -> Tensor:
        # Gamma(w) is Gamma(w + 1) U^(1/w). In logarithms, small weights cannot underflow to 0/0.
        shrink = (1 - random.uniform(*belief.shape)).log() / belief
        return (_gamma(belief + 1, random).log() + shrink).softmax(-1) @ self.values


class GaussianGaussian(Pair):
    """The mean is N(mean, variance), held as (precision × mean, precision). The noise is known."""

    default_prior = (0.0, 1.0)

    def __init__(self, prior: Any, device: torch.device, noise_std: float) -> None:
        self.noise_var = noise_std**2
        super().__init__(prior, device)

    def belief(self, prior: Tensor) -> Tensor:
        mean, variance = prior.tolist()
        return prior.new_tensor([mean, 1.0]) / _checks.positive("the prior's variance", variance)

    def evidence(self, action: Tensor, reward: Tensor) -> Tensor:
        return torch.stack([reward, torch.ones_like(reward)], -1) / self.noise_var

    def mean(self, belief: Tensor) -> Tensor:
        return belief[..., 0] / belief[..., 1]

    def draw(self, belief: Tensor, random: Stream) -> Tensor:
        return self.mean(belief) + random.normal(*belief.shape[:-1]) * belief[..., 1].rsqrt()


class GaussianInverseGamma(Pair):
    """The variance is inverse Gamma(shape, scale). An arm's value is mean − risk × variance.

    The means are known, and a reward is mean − risk × (outcome − mean)².
    """

    default_prior = (2.0, 1.0)

    def __init__(self, prior: Any, device: torch.device, means: list[float], risk: float) -> None:
        self.means = torch.tensor(means, dtype=torch.float64, device=device)
        self.risk = risk
        super().__init__(prior, device)

    def evidence(self, action: Tensor, reward: Tensor) -> Tensor:
        squared_deviation = (self.means[action] - reward) / self.risk
        return torch.stack([torch.ones_like(reward), squared_deviation], -1) / 2

    def mean(self, belief: Tensor) -> Tensor:
        return self.means - self.risk * _inverse_gamma_mean(belief)

    def draw(self, belief: Tensor, random: Stream) -> Tensor:
        return self.means - self.risk * belief[..., 1] / _gamma(belief[..., 0], random)


class ExponentialGamma(Pair):
    """The exponential's rate is Gamma(shape, rate). An arm's value is one over it."""

    default_prior = (2.0, 1.0)
    bounds = (0.0, math.inf)

    def evidence(self, action: Tensor, reward: Tensor) -> Tensor:
        return torch.stack([torch.ones_like(reward), reward], -1)

    def mean(self, belief: Tensor) -> Tensor:
        return _inverse_gamma_mean(belief)

    def draw(self, belief: Tensor, random: Stream) -> Tensor:
        return belief[..., 1] / _gamma(belief[..., 0], random)


PAIRS: dict[str, type[Pair]] = {
    "bernoulli": BernoulliBeta,
    "poisson": PoissonGamma,
    "categorical": CategoricalDirichlet,
    "gaussian": GaussianGaussian,
    "gaussian-variance": GaussianInverseGamma,
    "exponential": ExponentialGamma,
}


def _gamma(shape: Tensor, random: Stream) -> Tensor:
    """Gamma(shape, 1) draws, made on the host because torch's take no generator."""
    return torch.from_numpy(random.numpy.standard_gamma(shape.cpu().numpy())).to(shape.device)


def _inverse_gamma_mean(belief: Tensor) -> Tensor:
    """Infinite for a shape of 1 or less."""
    return belief[..., 1] / (belief[..., 0] - 1).clamp_min(0)
