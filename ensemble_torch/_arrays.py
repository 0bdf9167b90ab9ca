"""Arithmetic that takes NumPy arrays or tensors.

One agent's step is a few small sums, for which a call to torch costs several times as much as a
call to NumPy. So the functions on that path are written once, for either type.
"""

from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[Any]
Either = TypeVar("Either", Array, Tensor)

# Up to this many entries NumPy's BLAS stays on one thread, as the rest of a job does.
_SMALL = 4096


def library(array: Array | Tensor) -> Any:
    """numpy or torch, for the functions that both have."""
    return torch if isinstance(array, Tensor) else np


def product(left: Either, right: Either) -> Either:
    """A batched `@`. For a vector and a small matrix on the CPU, NumPy is up to twice as quick."""
    if not isinstance(left, Tensor):
        return left @ right
    (_, rows, inner), columns = left.shape, right.shape[2]
    small = min(rows, columns) == 1 and rows * inner * columns <= _SMALL
    if small and left.is_cpu and not (left.requires_grad or right.requires_grad):
        return torch.from_numpy(left.numpy() @ right.numpy())
    return torch.bmm(left, right)


def subtract_outer(matrix: Either, column: Either, row: Either) -> None:
    """matrix −= column · row, in place. For many runs, a temporary would double the time."""
    if isinstance(matrix, Tensor):
        matrix.addcmul_(column, row, value=-1)
    else:
        matrix -= column * row
