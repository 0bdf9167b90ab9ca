"""Batched products of small matrices, which are most of a linear simulation's time."""

import torch
from torch import Tensor

# Up to this many entries NumPy's BLAS stays on one thread, as the rest of a job does.
_SMALL = 4096


def product(left: Tensor, right: Tensor) -> Tensor:
    """`torch.bmm`. For a vector and a small matrix on the CPU, NumPy is up to twice as quick."""
    (_, rows, inner), columns = left.shape, right.shape[2]
    small = min(rows, columns) == 1 and rows * inner * columns <= _SMALL
    if small and left.is_cpu and not (left.requires_grad or right.requires_grad):
        return torch.from_numpy(left.numpy() @ right.numpy())
    return torch.bmm(left, right)
