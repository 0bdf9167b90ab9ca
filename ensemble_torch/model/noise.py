"""How noisy the rewards are, in the output's units."""

import numpy as np
import torch
from torch import Tensor

from ensemble_torch._arrays import like
from ensemble_torch.model.units import LearnedUnits
from ensemble_torch.storage.state import Stateful

SPREAD = 0.7
NEGLECT = 0.5
FIRST_LEVEL = 0.1  # In the output's units, until there is something to measure.
_FITTED = 5.0  # The parameters that a solver is taken to fit, unless it can count them.
_LEAST_LEVEL = 1e-6  # For rewards so small that their squares are 0.
_QUIETEST = 1e-3  # As a share of the rewards' range. It keeps the loss finite on exact rewards.


class Noise(Stateful):
    """A level that is given, and never changes."""

    _saved = {}
    measured = False

    def __init__(self, std: Tensor | float) -> None:
        self.std = std
        """σ: a number, (runs, 1) or (runs, outputs)."""

    def of(self, arm: Tensor) -> Tensor | float:
        """σ for rows with these (runs, rows) arms: a number, or (runs, 1, rows)."""
        if not isinstance(self.std, Tensor):
            return self.std
        if isinstance(arm, np.ndarray):  # One row of one run.
            return like(self.std, arm).item(arm.item())
        return (self.std if self.std.shape[1] == 1 else self.std.gather(1, arm)).unsqueeze(1)

    def of_rewards(self) -> Tensor | float:
        """The rewards' noise as given or as measured, in reward units."""
        return self.std

    def add_arms(self, count: int) -> None:
        """Makes room for more arms."""


class MeasuredNoise(Noise):
    """Each arm's level, from the model's errors on rows that it had not yet learned.

    `errors` sums their squares in reward units, `rows` counts them, and both fade at each refit.
    `plays` fades only by forgetting. These are (runs, outputs). `pooled` is the deviation of all
    the arms' errors in reward units, (runs, 1), and `std` is the level that members are drawn with.
    """

    _saved = {name: name for name in ("errors", "rows", "plays", "pooled", "fitted", "std")}
    measured = True
    std: Tensor

    def __init__(self, units: LearnedUnits, dtype: torch.dtype) -> None:
        self.units = units
        self.errors = self.rows = self.plays = torch.zeros_like(units.seen.plays)
        self.pooled = torch.zeros_like(units.scale)
        self.fitted = torch.full_like(units.scale, _FITTED)
        super().__init__(torch.full_like(self.errors, FIRST_LEVEL, dtype=dtype))

    def of_rewards(self) -> Tensor:
        return self.pooled

    def review(self, arm: Tensor, errors: Tensor, retention: float) -> None:
        """Takes in the (runs, outputs) sums of squared errors on rows with these arms."""
        counts = torch.zeros_like(errors).scatter_add_(1, arm, errors.new_ones(arm.shape))
        # Until two rewards have differed, the units and so the errors mean nothing.
        known = self.pooled > 0
        self.errors = self.errors + known * errors * self.units.scale**2
        self.rows = self.rows + known * counts
        self.plays = retention ** arm.shape[1] * self.plays + counts

    def refit(self, fading: float) -> None:
        span = self.units.seen.span()
        # A wild reward may have come before there were enough others to clip it by.
        errors = torch.minimum(self.errors.nan_to_num(torch.inf), self.rows * span**2)
        rows = self.rows.sum(1, keepdim=True)
        pooled = torch.where(rows > 0, errors.sum(1, keepdim=True) / rows, span**2 / 4)
        self.pooled = torch.maximum(pooled.sqrt(), _QUIETEST * span)
        self.errors, self.rows = fading * errors, fading * self.rows
        self.set_level(self.fitted)

    def set_level(self, fitted: Tensor) -> None:
        """For a model that fits this (runs, 1) effective number of parameters for each arm."""
        self.fitted = fitted
        self.std = self._level()

    def add_arms(self, count: int) -> None:
        for name in ("errors", "rows", "plays"):
            setattr(self, name, torch.constant_pad_nd(getattr(self, name), (0, count)))
        self.std = torch.cat([self.std, self._level()[:, -count:]], 1)

    def _level(self) -> Tensor:
        own = arm_deviation(self.errors, self.rows, self.pooled)
        level = own * spread(self.fitted) * neglect(self.plays)
        level = torch.maximum(level, self.units.seen.hidden_prize()) / self.units.scale
        return torch.where(self.pooled > 0, level.clamp(min=_LEAST_LEVEL), FIRST_LEVEL).to(
            self.std.dtype
        )


def arm_deviation(errors: Tensor, rows: Tensor, pooled: Tensor) -> Tensor:
    """An arm may be noisier than the pool. One that seems quieter may only have been unlucky."""
    return torch.maximum((errors / rows.clamp(min=1e-12)).sqrt(), pooled)


def spread(fitted: Tensor) -> Tensor:
    """The members' spread as a share of the posterior's, for this many fitted parameters.

    Thompson sampling explores every uncertain direction, which is too much where there are many.
    """
    return SPREAD * fitted.clamp(min=1) ** (-1 / 3)


def neglect(plays: Tensor) -> Tensor:
    """1 for an arm that has had its even share of the plays, and slowly more for one with less."""
    even_share = (plays.sum(1, keepdim=True) + 1) / plays.shape[1]
    return 1 + NEGLECT * torch.log(even_share / (plays + 1)).clamp(min=0)
