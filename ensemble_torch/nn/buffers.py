"""Buffers that survive casts and weight averaging, and whose values the host can remember."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn


class Uncast(nn.Module):
    """A module whose buffers follow their model to a device, but keep their precision."""

    _may_double = False
    """Whether they do follow it to float64."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def move(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            is_wide = self._may_double and tensor.is_floating_point() and converted.itemsize >= 4
            is_kept = is_wide or converted.dtype is tensor.dtype
            return converted if is_kept else tensor.to(converted.device)

        return super()._apply(move, recurse)


class Memo:
    """Remembers a function of a buffer's values, so that a step need not wait to read them.

    It reads the buffer again once that has been replaced or written to, as by `load_state_dict`.
    """

    def __init__(self, function: Callable[[list[Any]], Any], buffer: Tensor) -> None:
        self._function, self._result = function, function(buffer.tolist())
        self._read: tuple[Tensor, int] | None = None

    def __call__(self, buffer: Any) -> Any:
        version = 0 if buffer.is_inference() else buffer._version
        is_known = self._read and self._read[0] is buffer and self._read[1] == version
        if not (is_known or buffer.is_meta):
            self._result, self._read = self._function(buffer.tolist()), (buffer, version)
        return self._result

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_read": None}  # A copied buffer counts its versions afresh.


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
        self._content = Memo(_as_bytes, self.bytes)
        self._placed: dict[tuple[bytes, torch.device], Tensor] = {}

    @property
    def value(self) -> np.ndarray:
        return np.frombuffer(self._content(self.bytes), self.dtype)

    def on(self, device: torch.device) -> Tensor:
        """Returns the array as a tensor, which is copied to the device only once."""
        if (key := (self._content(self.bytes), device)) not in self._placed:
            self._placed = {key: torch.from_numpy(self.value.copy()).to(device)}
        return self._placed[key]

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_placed": {}}


class Setting(Constant):
    """Holds a number that is not negative. None is stored as 0."""

    def __init__(self, number: float | None) -> None:
        super().__init__(np.array([number or 0], np.float64))
        self._number = Memo(_as_number, self.bytes)

    @property
    def number(self) -> float | None:
        return self._number(self._buffers["bytes"])


def _as_number(numbers: list[float]) -> float | None:
    return np.frombuffer(_as_bytes(numbers), np.float64).item() or None


def _as_bytes(numbers: list[float]) -> bytes:
    return bytes(map(round, numbers))
