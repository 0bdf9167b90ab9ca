"""Finds how much a readout should rely on each group of its features."""

import itertools

import torch
from torch import Tensor

from ensemble_torch.solvers.sums import Sums, factorise
from ensemble_torch.storage.state import Stateful

# A group's variance is that of its share of the output, as a multiple of the noise's.
HIDDEN_VARIANCES = (1e-9, 0.1, 2.0, 30.0)
INPUT_VARIANCES = (0.01, 0.3, 10.0)
_INTERCEPT_VARIANCE = 1.0
_EVIDENCE = 0.1  # What a row counts for. At its full ½, one candidate would soon take all.
_AT_ONCE = 2**20  # Numbers in the matrices that are factorised together.
_LEAST_SIZE = 0.003  # For a group whose features have hardly varied yet.


class PriorChoice(Stateful):
    """Candidate priors, weighed by their errors on rows that they had not learned.

    `hidden` and `inputs` are (width,): the head's own prior variance for the features of that
    group, and 0 for the others. A feature in neither is the constant. `errors` is (runs,
    candidates) in reward units, over `rows` rows; both fade at each refit.
    """

    _saved = {"errors": "errors", "rows": "rows"}

    def __init__(
        self, runs: int, hidden: Tensor, inputs: Tensor, groups: tuple[bool, bool]
    ) -> None:
        self.shapes = torch.stack([hidden, inputs])
        grids = zip((HIDDEN_VARIANCES, INPUT_VARIANCES), groups, strict=True)
        pairs = itertools.product(*(grid if used else [1e-9] for grid, used in grids))
        self.candidates = torch.tensor(list(pairs), dtype=hidden.dtype).to(
            hidden.device, non_blocking=True
        )
        self.errors = hidden.new_zeros(runs, len(self.candidates))
        self.rows = hidden.new_zeros(runs, 1)

    def review(
        self, learned: Sums, unseen: Sums, scale: Tensor, span: Tensor, fading: float
    ) -> None:
        """Solves each candidate on the `learned` rows, and scores it on the `unseen` ones.

        `scale` is the size of the targets' unit, and `span` the rewards' range; both are (runs, 1).
        """
        errors = []
        for some in self.candidates.split(max(1, _AT_ONCE // learned.gram.numel())):
            factor = factorise(learned.gram + self.ridge(learned, some[:, None]))
            errors.append(unseen.squared_error(_solve(factor, learned.pull)).sum(2))
        self.rows = fading * self.rows + unseen.rows.sum(1, keepdim=True)
        errors_so_far = fading * self.errors + torch.cat(errors).T.clamp(min=0) * scale**2
        self.errors = torch.minimum(errors_so_far, self.rows * span**2)

    def variances(self) -> Tensor:
        """(runs, 2): the candidates' mean. Taking the best alone would stop the exploring early."""
        errors = self.errors.clamp(min=1e-300)
        return torch.softmax(-_EVIDENCE * self.rows * errors.log(), 1) @ self.candidates

    def ridge(self, sums: Sums, variances: Tensor) -> Tensor:
        """(..., runs, 1, width, width): σ² Σ₀⁻¹, for the groups' (..., runs, 2) variances."""
        rows = sums.rows.sum(1, keepdim=True).clamp(min=1e-12)
        constant = self.shapes.sum(0) == 0
        mean = (sums.features.sum(1) / rows).masked_fill(constant, 1)
        spread = sums.gram.diagonal(dim1=2, dim2=3).sum(1) / rows - mean**2
        sizes = (spread @ self.shapes.T).clamp(min=_LEAST_SIZE)
        precision = ((variances / sizes) @ self.shapes).reciprocal().masked_fill(constant, 0)
        return (torch.diag_embed(precision) + intercept_ridge(mean)).unsqueeze(-3)


def intercept_ridge(mean: Tensor) -> Tensor:
    """(runs, width, width), for the (runs, width) mean row.

    The intercept's prior is on the output at that row, so that features count by how much they
    vary, and not by their level.
    """
    return mean.unsqueeze(2) * mean.unsqueeze(1) / _INTERCEPT_VARIANCE


def network_share(choice: PriorChoice) -> Tensor:
    """(runs,): the hidden units' share of the prior variance that depends on the input."""
    variances = choice.variances()
    return variances[:, 0] / variances.sum(1)


def _solve(factor: Tensor, right: Tensor) -> Tensor:
    """(UᵀU)⁻¹ right. Unlike `cholesky_solve`, it never waits for a GPU."""
    half = torch.linalg.solve_triangular(factor.mT, right, upper=False)
    return torch.linalg.solve_triangular(factor, half, upper=True)
