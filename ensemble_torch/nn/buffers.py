"""Buffers that keep their values when a model is cast, or when its weights are averaged."""

from collections.abc import Callable
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn


class Uncast(nn.Module):
    """A module whose buffers follow their model to a device, but keep their precision."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def move(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            return converted if converted.dtype is tensor.dtype else tensor.to(converted.device)

        return super()._apply(move, recurse)


class Constant(Uncast):
    """Holds an array bit for bit, such as a key or a setting.

    Weight averaging passes every buffer through float32, which would round a 64-bit number. So the
    buffer has a float for each of the array's bytes.
    """

    bytes: Tensor

    def __init__(self, value: np.ndarray) -> None:
        super().__init__()
        self.dtype = value.dtype
        self.register_buffer("bytes", torch.from_numpy(value.view(np.uint8).astype(np.float32)))

    @property
    def value(self) -> np.ndarray:
        return np.frombuffer(bytes(map(round, self.bytes.tolist())), self.dtype)


class Setting(Constant):
    """Holds a positive number, or None."""

    def __init__(self, number: float | None) -> None:
        super().__init__(np.array([number or 0], np.float64))

    @property
    def number(self) -> float | None:
        return None if self.bytes.is_meta else self.value.item() or None
