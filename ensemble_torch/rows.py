"""Observations, as the loss and the solvers see them."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor


class Rows(NamedTuple):
    x: Tensor
    """(runs, rows, width): embedded inputs."""
    arm: Tensor
    """(runs, rows): which output was played; 0 for a head without arms."""
    reward: Tensor
    """(runs, rows): as the likelihood recorded it."""
    noise: Tensor
    """(runs, rows, members): each perturbation in units of the noise, drawn once and for good."""
    weight: Tensor | None = None
    """(runs, rows): what forgetting has left of each row, or None for all of it."""


def join(pieces: Iterable[tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
    """Tuples of (runs, rows, ...) tensors, as one tuple with all their rows."""
    return tuple(torch.cat(column, 1) for column in zip(*pieces, strict=True))
