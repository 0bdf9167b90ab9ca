"""The update of Lu and Van Roy (2017), section 3.1, written literally.

It uses NumPy float64 and explicit inverses, and shares no code with the rest of the package, so
that the rest can be checked against it.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

__all__ = ["ensemble_update", "posterior_update"]


def ensemble_update(
    members: ArrayLike,
    cov: ArrayLike,
    action: ArrayLike,
    reward: float,
    perturbations: ArrayLike,
    noise_std: float,
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The new (members, cov), after the action a paid the reward r.

        Σ' = (Σ⁻¹ + a aᵀ/σ²)⁻¹        θₘ' = Σ' (Σ⁻¹ θₘ + (r + wₘ) a/σ²)

    `members` is (M, d), `cov` is (d, d), `action` is (d,) and `perturbations`, the wₘ, is (M,).
    """
    thetas = np.asarray(members, dtype=np.float64)
    sigma = np.asarray(cov, dtype=np.float64)
    a = np.asarray(action, dtype=np.float64)
    w = np.asarray(perturbations, dtype=np.float64)
    if (a.ndim, w.ndim) != (1, 1) or (thetas.shape, sigma.shape) != (
        w.shape + a.shape,
        2 * a.shape,
    ):
        raise ValueError("expected members (M, d), cov (d, d), action (d,) and perturbations (M,)")
    if not noise_std > 0:
        raise ValueError(f"noise_std must be above 0, not {noise_std!r}")

    precision = np.linalg.inv(sigma)
    new_cov = np.linalg.inv(precision + np.outer(a, a) / noise_std**2)
    new_members = new_cov @ (precision @ thetas.T + np.outer(a, reward + w) / noise_std**2)
    return new_members.T, new_cov


def posterior_update(
    mean: ArrayLike, cov: ArrayLike, action: ArrayLike, reward: float, noise_std: float
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The exact posterior's new (mean, cov): one member with no perturbation."""
    members, new_cov = ensemble_update(
        np.asarray(mean)[None], cov, action, reward, [0.0], noise_std
    )
    return members[0], new_cov
