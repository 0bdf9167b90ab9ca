"""What is played. Environments know nothing of agents."""

from ensemble_torch.environments.arms import (
    Bernoulli,
    Categorical,
    Exponential,
    GaussianMean,
    GaussianVariance,
    Poisson,
)
from ensemble_torch.environments.base import Environment, Round
from ensemble_torch.environments.contextual import Classification, RiskyMushroom, Wheel
from ensemble_torch.environments.linear import Drifting, Linear
from ensemble_torch.environments.network import Network

__all__ = [
    "Bernoulli",
    "Categorical",
    "Classification",
    "Drifting",
    "Environment",
    "Exponential",
    "GaussianMean",
    "GaussianVariance",
    "Linear",
    "Network",
    "Poisson",
    "RiskyMushroom",
    "Round",
    "Wheel",
]
