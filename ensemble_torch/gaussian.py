"""Gaussian priors on weights, and intervals from Gaussian draws."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ensemble_torch import _checks


@dataclass(frozen=True)
class Gaussian:
    """A Gaussian over tensors shaped like `mean`.

    `std` broadcasts against `mean`. `correlation_root`, if given, is the lower Cholesky factor of
    the correlation along the last axis; everything else is independent.
    """

    mean: Tensor
    std: Tensor | float
    correlation_root: Tensor | None = None

    @classmethod
    def parse(cls, mean: Any, cov: Any, size: int) -> "Gaussian":
        """From a mean (a number or `size` of them) and a number, a diagonal or a matrix."""
        centre = torch.from_numpy(_checks.array("prior_mean", mean))
        spread = torch.from_numpy(_checks.array("prior_cov", cov))
        if centre.shape not in [(), (size,)]:
            raise ValueError(f"prior_mean must be one number or {size}, not {tuple(centre.shape)}")
        if spread.shape not in [(), (size,), (size, size)]:
            raise ValueError(
                f"prior_cov must be one number, {size} numbers or a {size}×{size} matrix, "
                f"not {tuple(spread.shape)}"
            )
        variance = spread.diagonal() if spread.ndim == 2 else spread.expand(size)
        if not (variance > 0).all():
            raise ValueError("prior_cov must be positive definite: every variance above 0")
        std, root = variance.sqrt(), None
        if spread.ndim == 2:
            correlation = spread / std / std[:, None]
            root, failed = torch.linalg.cholesky_ex(correlation)
            symmetric = torch.allclose(correlation, correlation.T, rtol=0, atol=1e-6)
            # Rounding lets a singular matrix through with a pivot near √eps.
            if failed or not symmetric or root.diagonal().min() < 1e-7:
                raise ValueError("prior_cov must be symmetric and positive definite")
        return cls(centre.expand(size).clone(), std, root)

    def to(self, device: torch.device, dtype: torch.dtype) -> "Gaussian":
        root = self.correlation_root
        return Gaussian(
            self.mean.to(device, dtype),
            torch.as_tensor(self.std, dtype=dtype, device=device),
            None if root is None else root.to(device, dtype),
        )

    def draw(self, unit: Tensor) -> Tensor:
        """Turns standard normal draws, (..., *mean.shape), into draws from this law."""
        if self.correlation_root is not None:
            unit = unit @ self.correlation_root.T
        return self.mean + self.std * unit

    def whiten(self, difference: Tensor) -> Tensor:
        """L⁻¹ difference, where L Lᵀ is the covariance. Its squares sum to the prior's penalty."""
        scaled = difference / self.std
        if self.correlation_root is None:
            return scaled
        rows = scaled.reshape(-1, scaled.shape[-1])
        solved = torch.linalg.solve_triangular(
            self.correlation_root.T, rows, upper=True, left=False
        )
        return solved.reshape(scaled.shape)

    def root(self) -> Tensor:
        """(size, size): the lower factor L of the covariance L Lᵀ along the last axis."""
        identity = torch.eye(self.mean.shape[-1], dtype=self.mean.dtype, device=self.mean.device)
        root = identity if self.correlation_root is None else self.correlation_root
        return (root.T * self.std).T


def student_interval(draws: Tensor, level: float) -> tuple[Tensor, Tensor]:
    """Where one more draw falls with this chance, given M Gaussian draws along the second axis.

    With their mean m and sample variance s², (draw − m) / (s √(1 + 1/M)) has Student's law with
    M − 1 degrees of freedom.
    """
    count, mean = draws.shape[1], draws.mean(1)
    std = draws.std(1) if draws.numel() else mean  # Torch warns of an empty batch.
    half = student_quantile(level, count - 1) * math.sqrt(1 + 1 / count) * std
    return mean - half, mean + half


@lru_cache
def student_quantile(level: float, freedom: int) -> float:
    """The t for which P(|T| ≤ t) = level.

    With T = √freedom · tan θ, the density of θ is proportional to cos θ to the power freedom − 1.
    """
    edges = np.linspace(0, min(math.pi / 2, 20 / math.sqrt(freedom)), 20_001)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(level, mass / mass[-1], edges[1:]))
