"""Rearranges a batch whose order means nothing, so that each stretch is a fair sample of it."""

import torch
from torch import Tensor

from ensemble_torch.nn.draws import mixed, row_keys

Batch = tuple[Tensor, ...]
"""Encoded rows, their arms, rewards and perturbations, and any weights, each (runs, rows, ...)."""

_PARTS = 1024


def shuffled(*columns: Tensor) -> Batch:
    """Puts rows and their (runs, rows) columns in an order that looks random.

    It is the same order however the rows came.
    """
    x, *others = columns
    key = row_keys(torch.cat([x, *(part.unsqueeze(2) for part in others)], 2))
    # Sorting puts equal rows together, and their places part them again.
    order = key.argsort(1)[:, mixed(torch.arange(x.shape[1], device=x.device)).argsort()]
    return x.take_along_dim(order[..., None], 1), *(part.gather(1, order) for part in others)


def split(*columns: Tensor) -> Batch:
    """Splits heavy rows into equal parts, as if they had been repeated. The last column is weight.

    A row gets parts by its share of the weight or of the rows, whichever is larger, so the batch
    grows by at most about two thousand rows.
    """
    weight = columns[-1].amax(0)
    share = (weight / weight.sum()).clamp(min=1 / len(weight))
    parts = torch.minimum(weight, _PARTS * share).ceil().clamp(min=1)
    own = *columns[:-1], columns[-1] / parts
    return tuple(column.repeat_interleave(parts.long(), 1) for column in own)
