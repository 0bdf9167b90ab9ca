"""Passes each input column through a learned curve, so that a network finds thresholds quickly.

A curve is the identity plus a broken line, whose pieces' rises are weights with a prior around 0.
It is the simplest of the numeric embeddings of Gorishniy, Rubachev and Babenko (2022). Beyond its
last knots the line is flat, so a network extrapolates as it would without curves.

The inputs are tensors or, for one run, NumPy arrays.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ensemble_torch import _modes
from ensemble_torch._arrays import clamp, library, like
from ensemble_torch.gaussian import Gaussian
from ensemble_torch.heads.base import Weights

RISES, CURVED = "rises", "curved"
"""The names of the curves' weights, and of the buffer that marks the columns which use theirs."""
_PIECES = 16
_REACH = 1.73  # The knots span this many deviations around the mean, as a uniform column does.
_GAIN = 0.5  # The prior's deviation of a line's whole rise, in the column's deviations.
_MOST_CURVED = 40  # More numeric columns than this are as a rule an embedding or pixels.


class Places(NamedTuple):
    """Where each value of the curved columns lies on its curve."""

    columns: Any
    """Selects the columns that have a curve in any run."""
    mask: Tensor | None
    """(runs, members, columns, 1): which of those have one in each run, unless all do."""
    piece: Any
    """The index of each value's piece, in the form that `_look_up` takes."""
    rest: Any
    """(runs, 1, columns, rows): minus the share of that piece which lies above the value."""


def prior(features: int) -> Gaussian:
    """Returns the prior of the (features, pieces) rises, under which a curve is a random walk."""
    return Gaussian(torch.zeros(features, _PIECES, dtype=torch.float64), _GAIN / _PIECES**0.5)


def select(is_numeric: Tensor) -> Tensor:
    """Chooses the columns that get a curve, from a (..., features) mask of the many-valued ones."""
    return is_numeric & (is_numeric.sum(-1, keepdim=True) <= _MOST_CURVED)


def locate(weights: Weights, x: Any) -> Places | None:
    """Finds the places of (runs, rows, width) inputs, or returns None if no column is curved."""
    if CURVED not in weights or not (used := _used_columns(weights[CURVED], x)):
        return None
    place = clamp(
        _by_column(x[..., used[0]]) * (_PIECES / _REACH / 2) + _PIECES / 2, 0, _PIECES - 1e-3
    )
    if isinstance(x, Tensor):
        piece = place.long().clamp(min=0)  # A trained backbone that has diverged gives NaN.
        return Places(*used, piece.expand(-1, weights[RISES].shape[1], -1, -1), place.frac() - 1)
    rest, piece = np.modf(place)
    starts = np.arange(0, place.shape[2] * _PIECES, _PIECES)[:, None]
    return Places(*used, piece[0, 0].astype(np.intp) + starts, rest - 1)


def bend(weights: Weights, x: Any, places: Places) -> Any:
    """Returns each member's curved inputs, as (runs × members, width, rows)."""
    rises = like(weights[RISES], x)[:, :, places.columns]
    rises = rises if places.mask is None else rises * places.mask
    heights = rises.cumsum(3)
    change = _look_up(heights - heights[..., -1:] / 2, places.piece)
    change += _look_up(rises, places.piece) * places.rest
    inputs = library(x).concatenate([_by_column(x)] * change.shape[1], 1)
    inputs[:, :, places.columns] += change
    return inputs.reshape(-1, *inputs.shape[2:])


def add_gradient(gradients: Weights, places: Places, slope: Tensor) -> None:
    """Adds the rises' gradient, given the (runs, members, columns, rows) one of `bend`'s result."""
    below = slope.new_zeros(*slope.shape[:3], _PIECES).scatter_add_(3, places.piece, slope)
    own = below.sum(3, keepdim=True).div_(2) + below - below.cumsum(3)
    own.scatter_add_(3, places.piece, slope.mul_(places.rest))
    gradients[RISES][:, :, places.columns] += own if places.mask is None else own * places.mask


def _used_columns(mask: Tensor, x: Any) -> tuple[Any, Tensor | None] | None:
    """Returns `Places.columns` and `Places.mask` for a (runs, members, features) mask, or None.

    Leaving columns out only saves time, which is not worth a wait for a device or a broken trace.
    """
    everything = slice(mask.shape[2])
    if isinstance(x, Tensor) and (not x.is_cpu or _modes.hides_values()):
        return everything, mask.unsqueeze(3)
    if (count := np.count_nonzero(marks := mask.numpy())) in (0, marks.size):
        return (everything, None) if count else None
    columns: Any = np.flatnonzero(marks[:, 0].any(0))
    columns = torch.from_numpy(columns) if isinstance(x, Tensor) else columns
    return columns, mask[:, :, columns, None] if len(marks) > 1 else None


def _by_column(x: Any) -> Any:
    """Lays (runs, rows, columns) inputs out as (runs, 1, columns, rows), for quick passes."""
    return x.mT[:, None].contiguous() if isinstance(x, Tensor) else x.mT[:, None]


def _look_up(table: Any, piece: Any) -> Any:
    """Reads a (runs, members, columns, pieces) table at each row's piece."""
    if isinstance(table, Tensor):
        return table.gather(3, piece)
    return table.reshape(1, table.shape[1], -1).take(piece, 2)
