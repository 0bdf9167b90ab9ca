"""Widens the perturbations where the rows are noisier than their arm's σ says.

Least squares with one σ has the covariance A⁻¹ B A⁻¹ (White, 1980), where A sums φφᵀ over the
rows, and B sums φφᵀ times each row's squared error. The members follow that in the directions in
which B exceeds σ²A, and keep σ²A in the others, since rows that seem quiet may only have been
lucky. No row's weight changes, so the mean stays unbiased, and no model of the noise is needed.
"""

import torch
from torch import Tensor

from ensemble_torch.model.tuning.condensed import Block
from ensemble_torch.model.tuning.constants import Constants
from ensemble_torch.model.tuning.posterior import factorise

_RIDGE = 1e-9  # Of the mean square of a condensed row. Weaker directions are rounding.


def noise_root(rows: Block, errors: Block, variance: Tensor, constants: Constants) -> Tensor:
    """Returns the (runs, arms, height, height) factor on the condensed rows' unit perturbations.

    Args:
        rows: condensed rows T, with TᵀT = A.
        errors: the same arms' condensed rows E, with EᵀE = B.
        variance: (runs, outputs): each arm's σ².
        constants: has the margin that is put down to chance.
    """
    table, gram = rows.table[..., :-1], rows.table[..., :-1] @ rows.table[..., :-1].mT
    diagonal = gram.diagonal(dim1=2, dim2=3)
    diagonal += _RIDGE * diagonal.sum(2, keepdim=True) / table.shape[3] + 1e-300
    mixing = torch.cholesky_solve(table @ errors.table[..., :-1].mT, factorise(gram), upper=True)
    ratios, directions = torch.linalg.eigh(mixing @ mixing.mT / variance[:, rows.arms, None, None])
    stds = (ratios - constants.chance_noise).clamp(min=1).sqrt()
    return directions * stds.unsqueeze(2) @ directions.mT
