"""The sums from which a linear readout is solved, whatever the number of rows."""

from typing import NamedTuple

import torch
from torch import Tensor

from ensemble_torch.data import Rows
from ensemble_torch.model.units import Units
from ensemble_torch.nn.recursion import by_output


class Sums(NamedTuple):
    """For each run and output, over its rows of features Φ and targets y."""

    gram: Tensor
    """(runs, outputs, width, width): ΦᵀΦ."""
    pull: Tensor
    """(runs, outputs, width, 1): Φᵀy."""
    squares: Tensor
    """(runs, outputs): yᵀy."""
    features: Tensor
    """(runs, outputs, width): the sum of the rows of Φ."""
    rows: Tensor
    """(runs, outputs): their number."""

    @classmethod
    def of(cls, products: Tensor, units: Units) -> "Sums":
        """From `cross_products`, with the targets in the units of the moment."""
        width = products.shape[2] - 2
        offset, scale = (
            torch.as_tensor(part, dtype=products.dtype, device=products.device).reshape(-1, 1, 1)
            for part in (units.offset, units.scale)
        )
        by_one, by_reward = products[..., width], products[..., width + 1]
        by_target = (by_reward - offset * by_one) / scale
        squares = (by_target[..., -1:] - offset * by_target[..., -2:-1]) / scale
        gram, pull = products[..., :width, :width], by_target[..., :width, None]
        return cls(gram, pull, squares[..., 0], by_one[..., :width], by_one[..., width])

    def squared_error(self, weights: Tensor) -> Tensor:
        """(..., runs, outputs): |y − Φθ|², for (..., runs, outputs, width, 1) weights θ."""
        fitted = torch.einsum("roij,...rojk->...roik", self.gram, weights)
        return self.squares + (weights * (fitted - 2 * self.pull)).sum((-2, -1))


def factorise(matrix: Tensor) -> Tensor:
    """The upper triangular U with UᵀU = matrix, which takes half as long as the lower one.

    The diagonal is raised by a little more than its rounding, which collinear columns need.
    """
    raised = matrix.clone()
    raised.diagonal(dim1=-2, dim2=-1).mul_(1 + 1e-13)
    return torch.linalg.cholesky_ex(raised, upper=True).L


def cross_products(rows: Rows, units: Units, outputs: int, with_noise: bool = False) -> Tensor:
    """(runs, outputs, width + 2, width + 2): the products of [Φ | 1 | r] with itself, in float64.

    `rows.x` is Φ. The rewards r are clipped but not scaled, so the result outlives a change of
    units. `with_noise` appends the products with each member's perturbations.
    """
    reward = units.clip(rows.reward.double()).unsqueeze(2)
    table = torch.cat([rows.x, torch.ones_like(reward), reward], 2)
    if rows.weight is not None:
        table *= rows.weight.sqrt().unsqueeze(2)
    height = table.shape[2]
    table = torch.cat([table, rows.noise], 2) if with_noise else table
    products = table.new_zeros(len(table), outputs, height, table.shape[2])
    for output, own in by_output(table, rows.arm, outputs):
        products[:, output] = own[..., :height].mT @ own
    return products
