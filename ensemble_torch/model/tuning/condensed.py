"""What the rows say about each arm's last layer, in as few rows as will hold it.

A table is (runs, rows, width + 1): features Φ, of which the last is the constant 1, and targets y.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ensemble_torch.nn.recursion import by_output

_CHEAP = 2**24  # Up to this many products, padding a block costs less than splitting it.
_LARGEST = 2**20  # Numbers in the covariances of one block.


class Block(NamedTuple):
    """Arms with about equally many rows, which are solved together."""

    arms: Tensor
    table: Tensor
    """(runs, arms, height, width + 1), padded with zeros. The height is at most the width."""


class Condensed(NamedTuple):
    """Each arm's rows of centred features and targets, over the deviation of their noise.

    The prior is on the features' differences from their means, so that they count by how much they
    vary and not by their level.
    """

    blocks: list[Block]
    mean: Tensor
    """(runs, width): what was taken from each feature; 0 for the constant."""
    spread: Tensor
    """(runs, width): each centred feature's mean square."""

    @classmethod
    def of(cls, blocks: list[Block], noise_std: Tensor) -> "Condensed":
        """From plain rows, and the (runs, outputs) σ."""
        sums, squares = (
            torch.stack([(table * other(table)).sum((1, 2)) for _, table in blocks]).sum(0)[:, :-1]
            for other in (_constant, torch.positive)
        )
        rows = sums[:, -1:].clamp(min=1e-300)
        mean = torch.constant_pad_nd(sums[:, :-1] / rows, (0, 2))
        centred = []
        for arms, table in blocks:
            table = table.addcmul(_constant(table), mean[:, None, None], value=-1)
            centred.append(Block(arms, table.div_(noise_std[:, arms, None, None])))
        return cls(centred, mean[:, :-1], squares / rows - mean[:, :-1].square())

    @property
    def outputs(self) -> int:
        return sum(len(block.arms) for block in self.blocks)

    def select(self, runs: Tensor | slice, skipped: int = 0) -> "Condensed":
        """For these runs, and without the first features."""
        blocks = [Block(arms, table[runs, ..., skipped:]) for arms, table in self.blocks]
        return Condensed(blocks, self.mean[runs, skipped:], self.spread[runs, skipped:])

    def uncentre(self, weights: Tensor) -> Tensor:
        """Changes (runs, arms, width, any) weights for centred features to suit the plain ones."""
        weights[..., -1:, :] -= self.mean[:, None, None] @ weights
        return weights


def condense(
    pieces: Iterable[tuple[Tensor, Tensor]], outputs: int, folded: Tensor | None = None
) -> list[Block]:
    """From tables with their (runs, rows) arms, and the `cross_products` of any further rows.

    An arm keeps its rows while they are fewer than the features, which makes it cheap to solve.
    After that, a root of their products stands for them.
    """
    rows: dict[int, Tensor] = {}
    products = {} if folded is None else dict(enumerate(folded.unbind(1)))
    for table, arm in pieces:
        for output, own in by_output(table, arm, outputs):
            own = torch.cat([rows.pop(output), own], 1) if output in rows else own
            if output in products or own.shape[1] >= own.shape[2]:
                products[output] = own.mT @ own + products.get(output, 0)
            else:
                rows[output] = own
    if products:
        rows |= zip(products, _root(torch.stack([*products.values()])), strict=True)
    return _blocks([rows.get(output, table[:, :0]) for output in range(outputs)])


def cross_products(table: Tensor, arm: Tensor, outputs: int, first: int | None = None) -> Tensor:
    """(runs, outputs, first, columns): each arm's products of the `first` columns with them all."""
    products = table.new_zeros(len(table), outputs, first or table.shape[2], table.shape[2])
    for output, own in by_output(table, arm, outputs):
        products[:, output] = own[..., :first].mT @ own
    return products


def _root(products: Tensor) -> Tensor:
    """Rows with these products. Collinear columns need a diagonal raised above its rounding."""
    diagonal = products.diagonal(dim1=-2, dim2=-1)
    diagonal += 1e-12 * (diagonal + diagonal[..., -2:-1]) + 1e-30
    return torch.linalg.cholesky_ex(products, upper=True).L[..., :-1, :]


def _blocks(tables: list[Tensor]) -> list[Block]:
    """One table for each arm, in groups whose heights lie within a factor of two."""
    runs, _, columns = tables[0].shape
    groups, least = defaultdict(list), _CHEAP // (len(tables) * runs * columns**2)
    for arm, table in enumerate(tables):
        groups[max(table.shape[1], least).bit_length()].append(arm)
    blocks = []
    for group in groups.values():
        for arms in torch.tensor(group).split(max(1, _LARGEST // (runs * columns**2))):
            padded = pad_sequence([tables[arm].transpose(0, 1) for arm in arms.tolist()])
            placed = arms.to(padded.device, non_blocking=True)
            blocks.append(Block(placed, padded.permute(2, 1, 0, 3).contiguous()))
    return blocks


def _constant(table: Tensor) -> Tensor:
    return table[..., -2:-1]
