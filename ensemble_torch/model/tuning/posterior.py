"""The posterior of a last layer in which each arm's weights are shared ones plus its own."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ensemble_torch.model.tuning.condensed import Condensed


class Posterior:
    """The Gaussian posterior of the weights θₐ = μ + εₐ, where μ is shared and εₐ is arm a's own.

    The priors of μ and of each εₐ have the (runs, width) variances `shared` and `own`.
    Single weights of the εₐ may have an `extra` variance, as (runs, outputs, width).

    Given μ, an arm's targets y have the covariance I + Φ · own · Φᵀ = UᵀU. So B = U⁻ᵀΦ and U⁻ᵀy are
    rows with unit noise for μ alone, and the work for an arm grows with its rows.
    """

    def __init__(self, data: Condensed, own: Tensor, shared: Tensor, extra: Any = 0.0) -> None:
        self.data, self.usual, self.shared = data, own, shared[:, None, :, None]
        self.own = (own[:, None] + extra)[..., None].expand(-1, data.outputs, -1, -1)
        self.owns = [self.own[:, block.arms] for block in data.blocks]
        self.factors, self.rows, self.targets = [], [], []
        precision = torch.diag_embed(1 / shared)
        for (_, table), own in zip(data.blocks, self.owns, strict=True):
            phi = table[..., :-1]
            self.factors.append(factorise(_plus_identity(phi * own.mT @ phi.mT)))
            white = _whitened(self.factors[-1], table).contiguous()
            self.rows.append(rows := white[..., :-1])
            self.targets.append(white[..., -1:])
            precision.baddbmm_(rows.flatten(1, 2).mT, rows.flatten(1, 2))
        self.shared_factor = factorise(precision)

    def shared_root(self) -> Tensor:
        """Returns a square root of μ's posterior covariance, as (runs, 1, width, width)."""
        return _inverse(self.shared_factor).unsqueeze(1)

    def mean(self) -> tuple[Tensor, Tensor]:
        """Returns the means of εₐ, as (runs, outputs, width, 1), and of μ, with one output."""
        return self._minimum(self.targets, self.own.new_zeros(self.own.shape), 0 * self.shared)

    def plain_mean(self) -> Tensor:
        """Returns the (runs, outputs, width, 1) mean of θₐ, for features that are not centred."""
        return self.data.uncentre(torch.add(*self.mean()))

    def members(self, noise: Sequence[Tensor], own: Tensor, shared: Tensor) -> tuple[Tensor, ...]:
        """Returns each member's εₐ and μ, laid out as in `mean` with a column for each member.

        `noise` has their unit perturbations for each block, and `own` and `shared` are their
        anchors.
        """
        parts = zip(self.data.blocks, self.factors, self.rows, self.targets, noise, strict=True)
        errors = [y + _whitened(u, w) - rows @ own[:, b.arms] for b, u, rows, y, w in parts]
        return self._minimum(errors, own.clone(), shared)

    def roots(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields each block's arms, with roots of their covariances given μ (Andrews, 1968)."""
        parts = zip(self.data.blocks, self.owns, self.factors, self.rows, strict=True)
        for block, own, factor, rows in parts:
            std = own.sqrt().mT
            right = _whitened(_plus_identity(factor.clone()), block.table[..., :-1] * std)
            root = (right.mT @ (-own.mT * rows)).mT
            root.diagonal(dim1=2, dim2=3).add_(std[:, :, 0])
            yield block.arms, root

    def learned(self) -> tuple[Tensor, Tensor]:
        """Returns the share of each weight's prior variance that the data have removed.

        These are MacKay's γ: the εₐ's as (runs, outputs, width), and μ's as (runs, 1, width).
        """
        own, shared = self.own.new_empty(self.own.shape[:3]), torch.zeros_like(self.shared[..., 0])
        for block, rows in zip(self.data.blocks, self.rows, strict=True):
            gain = torch.cholesky_solve(rows.flatten(1, 2).mT, self.shared_factor, upper=True)
            gain = gain.mT.reshape(rows.shape)
            own[:, block.arms] = (rows * (rows - gain @ rows.mT @ rows)).sum(2)
            shared += (rows * gain).sum((1, 2)).unsqueeze(1)
        return (own * self.own[..., 0]).clamp(min=0), shared.clamp(min=0)

    def parameters(self) -> Tensor:
        """Returns each arm's effective number of parameters given μ, as (runs, outputs)."""
        counts = self.own.new_empty(self.own.shape[:2])
        for block, own, rows in zip(self.data.blocks, self.owns, self.rows, strict=True):
            counts[:, block.arms] = (rows.square() * own.mT).sum((2, 3))
        return counts

    def _minimum(self, errors: list[Tensor], own: Tensor, shared: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the εₐ and the μ that minimise the loss with the anchors `own` and `shared`.

        `errors` are each block's whitened residuals at `own`, which is overwritten with the result.
        """
        right_side = shared / self.shared
        for rows, error in zip(self.rows, errors, strict=True):
            right_side = right_side + (rows.flatten(1, 2).mT @ error.flatten(1, 2)).unsqueeze(1)
        mu = torch.cholesky_solve(right_side[:, 0], self.shared_factor, upper=True).unsqueeze(1)
        for block, prior, rows, error in zip(
            self.data.blocks, self.owns, self.rows, errors, strict=True
        ):
            own.index_add_(1, block.arms, prior * (rows.mT @ (error - rows @ mu)))
        return own, mu


def factorise(matrix: Tensor) -> Tensor:
    """Returns the upper Cholesky factor U, with UᵀU = matrix. It takes half as long as the lower.

    The diagonal is raised, in place, by a little more than its rounding, for collinear columns.
    """
    matrix.diagonal(dim1=-2, dim2=-1).mul_(1 + 1e-13)
    return torch.linalg.cholesky_ex(matrix, upper=True).L


def inverse_root(matrix: Tensor) -> Tensor:
    """Returns an S such that S Sᵀ is the matrix's inverse."""
    return _inverse(factorise(matrix))


def _inverse(factor: Tensor) -> Tensor:
    identity = torch.eye(factor.shape[-1], dtype=factor.dtype, device=factor.device)
    return torch.linalg.solve_triangular(factor, identity, upper=True)


def _whitened(factor: Tensor, columns: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(factor, columns.mT, upper=True, left=False).mT


def _plus_identity(matrix: Tensor) -> Tensor:
    matrix.diagonal(dim1=-2, dim2=-1).add_(1)
    return matrix
