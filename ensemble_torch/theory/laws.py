"""Checks that a perturbation law gives the members the posterior's mean and covariance."""

import numpy as np

from ensemble_torch.model.draws import Randomness

_CALLS, _ROWS = 2000, 3


def largest_error(randomness: Randomness) -> float:
    """Returns the worst of the law's first two moments, in standard errors from its right value.

    A member is linear in its perturbations. So it has the posterior's covariance if they have mean
    0 and variance 1 and are uncorrelated between rows, whatever their shape.
    """
    z = np.stack([randomness.noise(_ROWS, as_array=True)[0] for _ in range(_CALLS)])
    members = z.shape[2]
    # Members may offset each other, as centred draws do, but must not move together.
    together = (z.sum(2) ** 2 - (z**2).sum(2)) / members
    errors = z, z**2 - 1, z[:, 1:] * z[:, :-1], z[::2] * z[1::2]
    return max(_standard_errors(together), *(abs(_standard_errors(error)) for error in errors))


def _standard_errors(values: np.ndarray) -> float:
    """How far the mean of (calls, ...) values is above 0. Only the calls need be independent."""
    means = values.reshape(len(values), -1).mean(1)
    return float(means.mean() / (means.std() / len(means) ** 0.5 + 1e-6))
