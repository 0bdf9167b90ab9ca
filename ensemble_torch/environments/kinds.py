"""The environments' names in experiment files."""

from ensemble_torch import environments

KINDS: dict[str, type[environments.Environment]] = {
    "linear": environments.Linear,
    "drifting": environments.Drifting,
    "wheel": environments.Wheel,
    "network": environments.Network,
    "bernoulli": environments.Bernoulli,
    "poisson": environments.Poisson,
    "categorical": environments.Categorical,
    "gaussian": environments.GaussianMean,
    "gaussian-variance": environments.GaussianVariance,
    "exponential": environments.Exponential,
}
