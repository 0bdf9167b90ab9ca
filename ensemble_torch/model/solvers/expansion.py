"""Controls the Newton steps that solve a last layer under a likelihood that is not Gaussian."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ensemble_torch.model.loss import Loss

_MOST_STEPS = 30
_TOLERANCE = 0.1  # A squared error in the solution, in units of the posterior's variance.


class Expansion:
    """Holds the output around which each stored row's loss is expanded, from step to step.

    Newton's method can diverge, because a quadratic describes a click's or a count's loss only
    within about 1 in log-odds or log rate. So each row has a trust region, and its point moves at
    most that far towards the latest solution. Further out the region is half the distance from 0.
    The steps end when the points have stopped moving, for each run by itself.

    Args:
        loss: has the likelihood. A Gaussian one takes a single step.
    """

    def __init__(self, loss: Loss) -> None:
        self.likelihood, self.step = loss.likelihood, 0
        self.points: dict[int, Tensor] = {}
        self.is_done = torch.zeros(loss.runs, 1, dtype=torch.bool, device=loss.device)

    def __iter__(self) -> Iterator[int]:
        """Yields the steps' numbers. Each step must pass all the rows through `move` and `note`."""
        for self.step in range(_MOST_STEPS if self.likelihood.family else 1):  # noqa: B020
            self.error = self.is_done.double() * 0
            yield self.step
            if self.step:  # The first step only finds where the points are.
                self.is_done = self.is_done | (self.error.amax(1, True) < _TOLERANCE)
                if self.is_done.is_meta or self.is_done.all():
                    return

    def move(self, chunk: int, outputs: Tensor) -> Tensor:
        """Moves a chunk's (runs, networks, rows) points towards these outputs, and returns them."""
        base, gain, point = (
            self.likelihood.base,
            self.likelihood.gain,
            self.points.get(chunk, outputs),
        )
        self.gap = gain * (outputs - point) * ~self.is_done[..., None]
        radius = ((base + gain * point).abs() / 2).clamp(min=1)
        self.points[chunk] = point + self.gap.clamp(-radius, radius) / gain
        return self.points[chunk]

    def note(self, precision: Tensor) -> None:
        """Adds the error that the latest chunk leaves, given its rows' weights in the expansion.

        A Newton step turns a gap g into about g²/2. That has happened once, and now happens again.
        """
        curvature = precision.view_as(self.gap) / self.likelihood.gain**2
        self.error = self.error + (curvature * (self.gap**4 / 8) ** 2).sum(2)
