"""Gaussian priors on weights."""

from dataclasses import dataclass
from typing import Any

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
