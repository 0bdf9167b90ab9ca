"""Widens the perturbations where the rows are noisier than their arm's σ says."""

from typing import NamedTuple

import torch
from torch import Tensor

from ensemble_torch.model.tuning.condensed import Block
from ensemble_torch.model.tuning.posterior import factorise

_RIDGE = 1e-9  # Of the mean square of a condensed row. Weaker directions are rounding.
_MOST_LEVERAGE = 0.99


class Sandwich(NamedTuple):
    """Measures the rows' own noise around a last layer's posterior.

    Least squares with one σ has the covariance A⁻¹ B A⁻¹ (White, 1980), where A sums φφᵀ over the
    rows, and B sums φφᵀ times each row's squared error. The members follow that in the directions
    in which B exceeds σ²A. In the others they keep σ²A, since rows that seem quiet may only have
    been lucky. No row's weight changes, so the mean stays unbiased.
    """

    mean: Tensor
    """(runs, outputs, width): the posterior's mean."""
    root: Tensor
    """(runs, outputs, width, width): a root of its covariance."""
    variance: Tensor
    """(runs, outputs): each arm's σ²."""

    def times_errors(self, arm: int, table: Tensor) -> Tensor:
        """Multiplies each of an arm's rows by the error that it would have if it were left out.

        A row that is fitted closely, such as a candidate's only one, would otherwise seem quiet.
        `table` is (runs, rows, width + 1): √weight · [Φ | y], where Φ ends in the constant 1.
        """
        phi, root_weight = table[..., :-1], table[..., -2:-1].clamp(min=1e-150)
        errors = (table[..., -1:] - phi @ self.mean[:, arm, :, None]) / root_weight
        # A heavy row stands for repeats, of which only one is left out.
        spread = torch.linalg.vector_norm(phi @ self.root[:, arm], dim=2, keepdim=True)
        leverage = (spread / root_weight.clamp(min=1)).square() / self.variance[:, arm, None, None]
        return table * (errors / (1 - leverage.clamp(max=_MOST_LEVERAGE)))

    def widened(self, rows: Block, errors: Block, unit: Tensor, chance: float) -> Tensor:
        """Widens the perturbations of a block's condensed rows.

        Args:
            rows: condensed rows T, with TᵀT = A.
            errors: the same arms' condensed rows E, with EᵀE = B.
            unit: (runs, arms, height, members) perturbations, in units of σ.
            chance: the excess over σ², as a share of it, that is put down to chance.
        """
        table, own = rows.table[..., :-1], errors.table[..., :-1]
        variance = self.variance[:, rows.arms, None]

        def stds(squared_errors: Tensor) -> Tensor:
            return (squared_errors / variance - chance).clamp(min=1).sqrt().unsqueeze(3)

        if table.shape[2] < table.shape[3]:  # The rows are as they came, each with its own error.
            return unit * stds((own[..., -1] / table[..., -1].clamp(min=1e-150)).square())
        diagonal = (gram := table @ table.mT).diagonal(dim1=2, dim2=3)
        diagonal += _RIDGE * diagonal.mean(2, keepdim=True) + 1e-300
        mixing = torch.cholesky_solve(table @ own.mT, factorise(gram), upper=True)
        squared_errors, directions = torch.linalg.eigh(mixing @ mixing.mT)
        return directions @ (stds(squared_errors) * (directions.mT @ unit))
