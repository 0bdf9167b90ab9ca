"""Arithmetic that takes NumPy arrays or tensors.

One agent's step is a few small sums, for which a call to torch costs several times as much as a
call to NumPy. So the functions on that path are written once, for either type. They import
names directly, because Python does not cache a lookup in `numpy` or `torch`.
"""

import weakref
from typing import Any, TypeVar

import numpy as np
import torch
from numpy import ndarray
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[Any]
Either = TypeVar("Either", Array, Tensor)

# Up to this many multiplications NumPy's BLAS stays on one thread, as the rest of a job does.
_SMALL, _SMALL_MATRICES = 2**12, 2**16
_IN_NUMPY: dict[torch.dtype, np.dtype[Any]] = {
    torch.float32: np.dtype(np.float32),
    torch.float64: np.dtype(np.float64),
}
_VIEWS: dict[int, tuple[int, Array]] = {}


def library(array: Array | Tensor) -> Any:
    """numpy or torch, for the functions that both have."""
    return np if type(array) is ndarray else torch


def like(tensor: Tensor, other: Array | Tensor) -> Any:
    """The tensor itself, or its memory as an array if `other` is one."""
    if type(other) is not ndarray:
        return tensor
    # Making the view costs more than a small sum, and a step asks for the same few each time.
    address, view = _VIEWS.get(id(tensor), (None, None))
    if address != tensor.data_ptr():  # Sending a tensor to another process moves its memory.
        view = tensor.detach().numpy()
        _VIEWS[id(tensor)] = tensor.data_ptr(), view
        weakref.finalize(tensor, _VIEWS.pop, id(tensor), None)
    return view


def as_array(values: Array | Tensor) -> Array:
    return values if type(values) is ndarray else values.numpy(force=True)  # type: ignore[union-attr]


def as_tensor(values: Array | Tensor) -> Tensor:
    """A tensor stays where it is, whereas torch's own function moves it to the default device."""
    return values if isinstance(values, Tensor) else torch.from_numpy(np.asarray(values))


def cast(array: Any, dtype: torch.dtype) -> Any:
    """In float32 or float64, and not copied if it is so already."""
    if type(array) is not ndarray:
        return array if array.dtype is dtype else array.type(dtype)
    wanted = _IN_NUMPY[dtype]
    return array if array.dtype is wanted else array.astype(wanted)


def clamp(array: Any, lowest: Any, highest: Any) -> Any:
    if type(array) is not ndarray:
        return array.clamp(lowest, highest)
    return np.minimum(np.maximum(array, lowest), highest)  # Twice as quick as NumPy's own clip.


def append_one(array: Any) -> Any:
    """With one more column, of ones."""
    if type(array) is not ndarray:
        return torch.constant_pad_nd(array, (0, 1), 1.0)
    wider = np.empty((*array.shape[:-1], array.shape[-1] + 1), array.dtype)
    wider[..., :-1], wider[..., -1] = array, 1
    return wider


def product(left: Either, right: Either) -> Either:
    """A batched `@`. For small matrices on the CPU, NumPy is up to twice as quick."""
    if isinstance(left, ndarray):
        return left.dot(right) if left.ndim == 2 else left @ right  # `dot` is the quicker call.
    (_, rows, inner), columns = left.shape, right.shape[2]
    small = rows * inner * columns <= (_SMALL if min(rows, columns) == 1 else _SMALL_MATRICES)
    if small and left.is_cpu and not (left.requires_grad or right.requires_grad):
        return torch.from_numpy(left.numpy() @ right.numpy())
    return torch.bmm(left, right)


def squared_length(rows: Any) -> Any:
    """(runs, 1, 1) for (runs, 1, size). One run's (1, size) array gives a float."""
    if rows.ndim == 2:
        row = rows[0]
        return float(row.dot(row))
    return (rows * rows).sum(2)[..., None]


def subtract_outer(matrix: Either, column: Either, row: Either) -> None:
    """matrix −= column · row, in place. For a large one, a temporary would double the time."""
    if not isinstance(matrix, ndarray):
        matrix.addcmul_(column, row, value=-1)
    elif matrix.size > _SMALL:
        subtract_outer(*map(torch.from_numpy, (matrix, column, row)))
    else:
        matrix -= (row.T.dot(column.T) if row.ndim == 2 else row.mT * column.mT).mT
