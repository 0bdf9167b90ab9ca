"""The posterior of a last layer in which each arm's weights are shared ones plus its own.

The last feature is the constant 1. The prior is on the other features' differences from their
means, so that they count by how much they vary and not by their level.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Evidence(NamedTuple):
    """Each arm's rows of centred features Φ and targets y, over their noise's variance."""

    gram: Tensor
    """(runs, outputs, width, width): ΦᵀΦ / σ²."""
    pull: Tensor
    """(runs, outputs, width, 1): Φᵀy / σ²."""
    mean: Tensor
    """(runs, width): what was taken from each feature; 0 for the constant."""
    spread: Tensor
    """(runs, width): each centred feature's mean square."""

    @classmethod
    def of(cls, sums: Tensor, noise_variance: Tensor) -> "Evidence":
        """From `cross_products`, and the (runs, outputs) σ²."""
        total = sums[..., :-1, :-1].sum(1)
        rows = total[:, -1, -1:].clamp(min=1e-300)
        mean = torch.constant_pad_nd(total[:, -1, :-1] / rows, (0, 1))
        centred = sums[..., :-1, :] - mean[:, None, :, None] * sums[..., -2:-1, :]
        centred /= noise_variance[..., None, None]
        gram = centred[..., :-1] - centred[..., -2:-1] * mean[:, None, None]
        spread = total.diagonal(dim1=1, dim2=2) / rows - mean.square()
        return cls(gram, centred[..., -1:], mean, spread)

    def after(self, skipped: int) -> "Evidence":
        """Without the first features."""
        gram, pull = self.gram[..., skipped:, skipped:], self.pull[..., skipped:, :]
        return Evidence(gram, pull, self.mean[:, skipped:], self.spread[:, skipped:])

    def uncentred(self, weights: Tensor) -> Tensor:
        """(runs, outputs, width, any) weights for the centred features, for the plain ones."""
        intercept = weights[..., -1:, :] - self.mean[:, None, None] @ weights
        return torch.cat([weights[..., :-1, :], intercept], 2)


class Posterior:
    """θₐ = μ + εₐ, where μ and each εₐ have the (runs, width) variances `shared` and `own`.

    `root` is a root of each arm's covariance given μ, and `shared_root` one of μ's covariance.
    """

    def __init__(self, gram: Tensor, own: Tensor, shared: Tensor) -> None:
        self.own, self.shared = own[:, None, :, None], shared[:, None, :, None]
        self.root = inverse_root(gram + torch.diag_embed(1 / own).unsqueeze(1))
        side_by_side = self.root.transpose(1, 2).flatten(2) / own.unsqueeze(2)
        precision = torch.diag_embed(1 / shared + gram.shape[1] / own)
        self.shared_root = inverse_root(precision - side_by_side @ side_by_side.mT).unsqueeze(1)

    def minimum(
        self, pull: Tensor, own_anchor: Tensor | float = 0.0, shared_anchor: Tensor | float = 0.0
    ) -> tuple[Tensor, Tensor]:
        """The θ and μ that minimise the loss, with a column for each column of the arguments."""
        alone = _times_covariance(self.root, pull + own_anchor / self.own)
        push = ((alone - own_anchor) / self.own).sum(1, keepdim=True) + shared_anchor / self.shared
        mu = _times_covariance(self.shared_root, push)
        return alone + _times_covariance(self.root, mu / self.own), mu

    def learned(self) -> tuple[Tensor, Tensor]:
        """The share of each prior variance that the data have removed, for εₐ and for μ."""
        moved = _times_covariance(self.root, self.shared_root / self.own) - self.shared_root
        left = (self.root.square() + moved.square()).sum(3, keepdim=True)
        shared_left = self.shared_root.square().sum(3, keepdim=True)
        return (1 - left / self.own).clamp(min=0), (1 - shared_left / self.shared).clamp(min=0)


def factorise(matrix: Tensor) -> Tensor:
    """The upper triangular U with UᵀU = matrix, which takes half as long as the lower one.

    The diagonal is raised by a little more than its rounding, which collinear columns need.
    """
    raised = matrix.clone()
    raised.diagonal(dim1=-2, dim2=-1).mul_(1 + 1e-13)
    return torch.linalg.cholesky_ex(raised, upper=True).L


def inverse_root(matrix: Tensor) -> Tensor:
    """S, such that S Sᵀ is the matrix's inverse."""
    identity = torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)
    return torch.linalg.solve_triangular(factorise(matrix), identity, upper=True)


def _times_covariance(root: Tensor, columns: Tensor) -> Tensor:
    return root @ (root.mT @ columns)
