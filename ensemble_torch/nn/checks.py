"""Checks on the tensors that a user's loop hands in. Each raises a ValueError that names them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ensemble_torch.nn import host


def plain(setting: Any) -> Any:
    """Converts a tensor of one number, such as `targets.std()`, to a Python number."""
    return setting.item() if isinstance(setting, Tensor) and setting.numel() == 1 else setting


def precision(tensor: Tensor) -> torch.dtype:
    """Returns the real dtype in which to compute with a tensor, which is at least float32.

    Half precision would round a perturbation or overflow a sum.
    """
    return torch.float64 if tensor.dtype in (torch.float64, torch.complex128) else torch.float32


def tensor(name: str, value: Any) -> Tensor:
    """Converts a value to a dense, real tensor.

    It goes through NumPy, since torch would round a list of floats to float32.
    """
    if isinstance(value, Tensor):
        if value.is_complex():
            raise ValueError(f"{name} must be real numbers, not {value.dtype}")
        return value if value.layout is torch.strided else value.to_dense()
    if np.ma.is_masked(value):
        raise ValueError(f"{name} has masked entries; leave those rows out")
    try:
        converted = torch.from_numpy(np.array(value))
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{name} must be numbers in a regular shape: {error}") from error
    return tensor(name, converted)


def real(name: str, value: Any, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Converts a value to this device and dtype, and refuses entries that are not finite.

    It also refuses entries so large that a sum of their squares could overflow.
    """
    given = tensor(name, value)
    result, limit = given.to(device, dtype), _limit(dtype)
    if not (within := result.abs() <= limit).all():
        where = (~within).nonzero()[0].tolist()
        raise ValueError(
            f"{name} must be finite and within ±{limit:.0e}, "
            f"but is {given[tuple(where)].item()} at index {where}"
        )
    return result


def real_if_free(name: str, value: Any, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Converts a value as `real` does, but checks its entries only if that needs no waiting."""
    if host.is_readable(result := tensor(name, value).to(dtype)):
        largest = np.abs(result.detach().numpy()).max(initial=0)  # Quicker than finding a place.
        result = result if largest <= _limit(dtype) else real(name, value, result.device, dtype)
    return result.to(device)


def _limit(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).max ** 0.4


def integers(name: str, value: Any) -> Tensor:
    """Converts a value to int64.

    Floats are refused, since their rounding may already have merged large keys.
    """
    given = tensor(name, value)
    is_integer = not (given.is_floating_point() or given.dtype is torch.bool)
    if given.numel() and not is_integer:
        raise ValueError(f"{name} must be integers, not {given.dtype}")
    return given.long()


def shaped(name: str, value: Tensor, shape: tuple[int, ...], meaning: str) -> Tensor:
    """Returns the tensor in this shape, from which it may differ only by trailing axes of 1.

    `meaning` describes the shape in the error message.
    """
    if _trimmed(value.shape) != _trimmed(shape):
        raise ValueError(
            f"{name} must have the shape {meaning} = {tuple(shape)}, not {tuple(value.shape)}"
        )
    return value if value.shape == shape else value.reshape(shape)


def _trimmed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return _trimmed(shape[:-1]) if shape and shape[-1] == 1 else tuple(shape)
