"""Compresses each arm's rows into as few as will give its last layer the same posterior.

A table is (runs, rows, width + 1): features Φ, of which the last is the constant 1, and targets y.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ensemble_torch.nn.recursion import by_output

_CHEAP = 2**24  # Up to this many products, padding a block costs less than splitting it.
_LARGEST = 2**20  # Numbers in the covariances of one block.

ForEachArm = Callable[[int, Tensor], Tensor]
"""Maps an arm and a table of its rows to another such table."""


def _unchanged(arm: int, table: Tensor) -> Tensor:
    return table


class Block(NamedTuple):
    """Arms with about equally many rows, which are solved together."""

    arms: Tensor
    table: Tensor
    """(runs, arms, height, width + 1), padded with zeros. The height is at most the width."""


class Condensed(NamedTuple):
    """Each arm's compressed rows, with centred features, divided by their noise's deviation.

    The prior is on the features' differences from their means, so that they count by how much they
    vary and not by their level.
    """

    blocks: list[Block]
    mean: Tensor
    """(runs, width): the mean that was subtracted from each feature; 0 for the constant."""
    spread: Tensor
    """(runs, width): each centred feature's mean square."""

    @classmethod
    def of(cls, blocks: list[Block], noise_std: Tensor) -> "Condensed":
        """Centres the blocks' features, and divides each arm's rows by its (runs, outputs) σ."""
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
        """Returns the data of these runs, without the first `skipped` features."""
        blocks = [Block(arms, table[runs, ..., skipped:]) for arms, table in self.blocks]
        return Condensed(blocks, self.mean[runs, skipped:], self.spread[runs, skipped:])

    def uncentre(self, weights: Tensor) -> Tensor:
        """Converts (runs, arms, width, any) weights, in place, to suit uncentred features."""
        weights[..., -1:, :] -= self.mean[:, None, None] @ weights
        return weights


def condense(
    pieces: Iterable[tuple[Tensor, Tensor]],
    outputs: int,
    folded: Any = None,
    each: ForEachArm = _unchanged,
) -> list[Block]:
    """Sorts rows by arm, and compresses each arm's to at most as many as there are features.

    `pieces` are tables with their (runs, rows) arms, and `folded` is the `cross_products` of any
    further rows. An arm keeps its rows while they are fewer than the features, which makes it cheap
    to solve. After that, a Cholesky factor of their Gram matrix stands for them.
    """
    rows: dict[int, Tensor] = {}
    products = {} if folded is None else dict(enumerate(folded.unbind(1)))
    for table, arm in pieces:
        for output, own in by_output(table, arm, outputs):
            own = each(output, own)
            own = torch.cat([rows.pop(output), own], 1) if output in rows else own
            if output in products or own.shape[1] >= own.shape[2]:
                products[output] = own.mT @ own + products.get(output, 0)
            else:
                rows[output] = own
    if products:
        rows |= zip(products, _root(torch.stack([*products.values()])), strict=True)
    return _blocks([rows.get(output, table[:, :0]) for output in range(outputs)])


def cross_products(
    table: Tensor,
    arm: Tensor,
    outputs: int,
    first: int | None = None,
    each: ForEachArm = _unchanged,
) -> Tensor:
    """Returns each arm's Gram matrix, or its `first` rows, as (runs, outputs, first, columns)."""
    products = table.new_zeros(len(table), outputs, first or table.shape[2], table.shape[2])
    for output, own in by_output(table, arm, outputs):
        products[:, output] = (own := each(output, own))[..., :first].mT @ own
    return products


def _root(products: Tensor) -> Tensor:
    """Returns rows that have this Gram matrix, by a Cholesky factorisation.

    The diagonal is raised above its rounding, in place, since columns may be collinear.
    """
    diagonal = products.diagonal(dim1=-2, dim2=-1)
    diagonal += 1e-12 * (diagonal + diagonal[..., -2:-1]) + 1e-30
    return torch.linalg.cholesky_ex(products, upper=True).L[..., :-1, :]


def _blocks(tables: list[Tensor]) -> list[Block]:
    """Stacks the arms' tables into blocks, grouping those with heights within a factor of two."""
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
