"""Converts between a module's own inputs and the flat float64 rows that an agent stores."""

import math
from collections.abc import Iterator, Mapping
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from ensemble_torch import _checks
from ensemble_torch._arrays import Array

_EXACT = 2**53 - 1  # Up to here, a float64 holds every whole number.


class Layout:
    """Records the shapes and types of one row of input, so as to flatten and restore such rows.

    `example` is that row: a tensor, or dicts and tuples of tensors. `name` is for error messages.
    """

    def __init__(self, name: str, example: Any) -> None:
        self.name, self.example = name, _as_tensors(name, example)
        self.leaves: list[Tensor] = tree_flatten(self.example)[0]
        self.sizes = [leaf.numel() for leaf in self.leaves]
        self.size, self.is_nested = sum(self.sizes), not isinstance(self.example, Tensor)
        self.shape = (self.size,) if self.is_nested else tuple(self.example.shape) or (1,)
        self.is_real = np.repeat([leaf.is_floating_point() for leaf in self.leaves], self.sizes)
        self.low, self.high = np.repeat([*map(_range, self.leaves)], self.sizes, 0).T

    @classmethod
    def of_shape(cls, name: str, features: Any) -> "Layout":
        """Returns the layout of a row of real numbers, from their count or their shape."""
        sizes = features if isinstance(features, list | tuple) and features else [features]
        return cls(name, np.zeros([_checks.whole(name, size) for size in sizes]))

    @classmethod
    def of(cls, name: str, value: Any) -> "Layout":
        """Returns the layout for a count, a shape or an example."""
        sizes = value if isinstance(value, tuple | list) else [value]
        is_shape = all(isinstance(size, Integral) for size in sizes)
        return cls.of_shape(name, value) if is_shape else cls(name, value)

    def matches(self, value: Any) -> bool:
        """Returns whether the value is nested like the example, and is no list of such values."""
        if isinstance(self.example, dict):
            return hasattr(value, "keys")
        if not (self.is_nested and isinstance(value, tuple | list) and value):
            return False
        if isinstance(value, list) and not isinstance(value[0], Tensor | Mapping):
            return False  # These are rows. Only a DataLoader gives the parts in a list.
        return _is_nest(value[0]) == _is_nest(self.example[0])

    def rows(self, what: str, value: Any) -> Tensor:
        """Flattens inputs as `flatten` does, but also accepts rows that are flat already."""
        is_flat = getattr(value, "shape", ())[-1:] == (self.size,) and not self.matches(value)
        if is_flat and (self.is_nested or tuple(value.shape[-len(self.shape) :]) != self.shape):
            return _in_float64(what, value)
        return self.flatten(what, value)

    def flatten(self, what: str, value: Any) -> Tensor:
        """Flattens inputs to (..., size) in float64, keeping any axes before the example's own."""
        parts = []
        for (path, part), leaf in zip(_gather(what, self.example, value), self.leaves, strict=True):
            part = _in_float64(path, part)
            if part.shape[(axes := part.ndim - leaf.ndim) :] != leaf.shape or axes < 0:
                raise ValueError(
                    f"{path} must end in the shape {tuple(leaf.shape)} of the example, but has "
                    f"the shape {tuple(part.shape)}; pad sequences to the example's length"
                )
            parts.append(part.reshape(*part.shape[:axes], leaf.numel()))
        if len(batches := {tuple(part.shape[:-1]) for part in parts}) > 1:
            raise ValueError(f"the parts of {what} have different numbers of rows: {batches}")
        return torch.cat([part.to(parts[0].device) for part in parts], -1)

    def unflatten(self, rows: Tensor, dtype: torch.dtype) -> Any:
        """Restores flat rows to the example's structure and types, with reals in `dtype`.

        It copies them, since a layer may work in place.
        """
        parts = [
            part.reshape(*part.shape[:-1], *leaf.shape).to(
                dtype if leaf.is_floating_point() else leaf.dtype, copy=True
            )
            for part, leaf in zip(rows.split(self.sizes, -1), self.leaves, strict=True)
        ]
        return tree_unflatten(parts, tree_flatten(self.example)[1])

    def check(self, what: str, rows: Array) -> None:
        """Refuses (..., size) rows that the example's integer types would change."""
        if self.is_real.all():
            return
        wrong = ~self.is_real & ((rows % 1 != 0) | (rows < self.low) | (rows > self.high))
        if wrong.any():
            column = np.argwhere(wrong)[0][-1]
            raise ValueError(
                f"{what} has {rows[wrong][0]:.17g} where the example has whole numbers from "
                f"{self.low[column]:.0f} to {self.high[column]:.0f}; give an example of real "
                "numbers for fractions, and take a long hash modulo the size of its table"
            )

    def trial(self, rows: int, centred: bool) -> Tensor:
        """Draws (rows, size) flat rows: the example's integers, and random reals.

        The reals are normal if `centred`, and otherwise uniform from 0 to 1. Call it under
        `seeded`.
        """
        reals = (torch.randn if centred else torch.rand)(rows, self.size).double()
        return reals.where(torch.from_numpy(self.is_real), self.flatten(self.name, self.example))


def _in_float64(name: str, value: Any) -> Tensor:
    """Converts a value to a float64 tensor. A tensor keeps its gradient."""
    is_tensor = isinstance(value, Tensor)
    return value.double() if is_tensor else torch.from_numpy(_checks.array(name, value))


def _is_nest(value: Any) -> bool:
    """Returns whether the value is a container of separate inputs, and not one array.

    A list is a container if it holds tensors, as a DataLoader's does.
    """
    if isinstance(value, list):
        return bool(value) and isinstance(value[0], Tensor | Mapping | tuple)
    return isinstance(value, Mapping | tuple)


def _as_tensors(name: str, value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _as_tensors(f"{name}[{key!r}]", item) for key, item in value.items()}
    if _is_nest(value):
        return tuple(_as_tensors(f"{name}[{n}]", item) for n, item in enumerate(value))
    _checks.array(name, value)
    return value.detach().cpu() if isinstance(value, Tensor) else torch.from_numpy(np.array(value))


def _gather(path: str, example: Any, value: Any) -> Iterator[tuple[str, Any]]:
    """Yields the value's leaves in the example's order, each with its name."""
    if isinstance(example, Tensor):
        yield path, value
        return
    keys = list(example) if isinstance(example, dict) else list(range(len(example)))
    found: Any = (
        range(len(value)) if isinstance(value, tuple | list) else getattr(value, "keys", list)()
    )
    if set(found) != set(keys):
        raise ValueError(f"{path} must have the example's parts {keys}, but has {list(found)}")
    for key in keys:
        yield from _gather(f"{path}[{key!r}]", example[key], value[key])


def _range(leaf: Tensor) -> tuple[float, float]:
    if leaf.is_floating_point():
        return -math.inf, math.inf
    if leaf.dtype is torch.bool:
        return 0, 1
    return max(torch.iinfo(leaf.dtype).min, -_EXACT), min(torch.iinfo(leaf.dtype).max, _EXACT)
