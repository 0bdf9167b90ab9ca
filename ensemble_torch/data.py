"""The plain data that passes between the layers."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ensemble_torch._arrays import as_tensor

Kept = Tensor | slice
"""The arms that stay when a model's arms change: their indices in rising order, or a full slice."""


@dataclass(frozen=True)
class Task:
    """All that an environment tells an agent: the problem's shape and, if known, its model.

    With `candidates`, each step shows x of shape (runs, actions, features). Otherwise it shows
    one context, (runs, features), and the actions are fixed arms. Independent arms show a
    constant context of one feature.
    """

    features: int
    actions: int
    candidates: bool = False
    head: dict[str, Any] | None = None
    """The true model class and prior, as a head's "kind" and settings."""
    noise_std: float | None = None
    """The true noise level, where the noise is Gaussian and agents may know it."""
    conjugate: dict[str, Any] | None = None
    """For independent arms: the reward family's "kind" and its prior's settings."""
    context: int = 0
    """How many of the `features`, at the end of each candidate, are a context that all share."""

    @property
    def arms(self) -> int | None:
        """The `arms` of a head for this task."""
        return None if self.candidates else self.actions


class Rows(NamedTuple):
    x: Tensor
    """(runs, rows, width): embedded inputs."""
    arm: Tensor
    """(runs, rows): which output was played; 0 for a head without arms."""
    reward: Tensor
    """(runs, rows): in the units of the head's output, or between 0 and 1 for clicks."""
    noise: Tensor
    """(runs, rows, members): each perturbation in units of the noise."""
    weight: Tensor | None = None
    """(runs, rows): how many rows each counts as, after any forgetting. None stands for ones."""
    raw: Tensor | None = None
    """(runs, rows, columns): the inputs and the reward before any scaling, if that may change."""
    share: Tensor | None = None
    """(runs, rows): a factor on each row's term, where replay has kept some rows more readily.

    Unlike a weight, it does not make the row less noisy.
    """


def join(pieces: Iterable[tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
    """Tuples of (runs, rows, ...) tensors or arrays, as one tuple of tensors with all the rows."""
    return tuple(_joined(column) for column in zip(*pieces, strict=True))


def _joined(column: tuple[Any, ...]) -> Tensor:
    if all(isinstance(part, np.ndarray) for part in column):
        return torch.from_numpy(np.concatenate(column, 1))
    return torch.cat([as_tensor(part) for part in column], 1)


def of_arms(rows: tuple[Tensor, ...], kept: Kept) -> tuple[Tensor, ...]:
    """Selects one run's rows of the `kept` arms, and numbers those from 0. The arms are second."""
    if isinstance(kept, slice) or not rows:
        return rows
    is_kept = torch.isin(rows[1][0], kept)
    table, arm, *others = (part[:, is_kept] for part in rows)
    return (table, torch.searchsorted(kept, arm), *others) if is_kept.any() else ()
