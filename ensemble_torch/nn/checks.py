"""Checks on the tensors that a user's loop hands in. Each raises a ValueError that names them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def plain(setting: Any) -> Any:
    """Converts a tensor of one number, such as `targets.std()`, to a Python number."""
    return setting.item() if isinstance(setting, Tensor) and setting.numel() == 1 else setting


def precision(tensor: Tensor) -> torch.dtype:
    """Returns the real dtype in which to compute with a tensor, which is at least float32.

    Half precision would round a perturbation or overflow a sum.
    """
    return torch.promote_types(tensor.dtype, torch.float32).to_real()


def tensor(name: str, value: Any) -> Tensor:
    """Converts a value to a dense, real tensor.

    It goes through NumPy, since torch would round a list of floats to float32.
    """
    if isinstance(value, Tensor):
        if value.is_complex():
            raise ValueError(f"{name} must be real numbers, not {value.dtype}")
        return value.to_dense()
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
    result, limit = given.to(device, dtype), torch.finfo(dtype).max ** 0.4
    if not (within := result.abs() <= limit).all():
        where = (~within).nonzero()[0].tolist()
        raise ValueError(
            f"{name} must be finite and within ±{limit:.0e}, "
            f"but is {given[tuple(where)].item()} at index {where}"
        )
    return result


def integers(name: str, value: Any) -> Tensor:
    """Converts a value to int64 on the host.

    Floats are refused, since their rounding may already have merged large keys.
    """
    given = tensor(name, value)
    is_integer = not (given.is_floating_point() or given.dtype is torch.bool)
    if given.numel() and not is_integer:
        raise ValueError(f"{name} must be integers, not {given.dtype}")
    return given.to("cpu", torch.int64)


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
