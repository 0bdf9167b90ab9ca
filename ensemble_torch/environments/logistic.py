"""The logistic bandit."""

from torch import Tensor

from ensemble_torch.environments.base import Round
from ensemble_torch.environments.linear import GeneralisedLinear


class Logistic(GeneralisedLinear):
    """Action a pays 1 with chance 1 / (1 + exp(−aᵀθ)), and otherwise 0.

    The settings are those of `Linear`, without the noise. Agents with the Bernoulli likelihood
    take θ's prior, N(prior_mean, prior_cov), as their own.
    """

    def reward(self, action: Tensor, mean: Tensor) -> Tensor:
        return (self.random.uniform(self.runs) < mean).double()

    def _round(self) -> Round:
        return Round(self.x, super()._round().means.sigmoid())
