"""Warns when an ensemble can no longer be trusted."""

import math
import warnings

import numpy as np

from ensemble_torch.online.voting import Array
from ensemble_torch.storage.state import Stateful


class EnsembleWarning(UserWarning):
    """The ensemble has collapsed, or its training has diverged."""


class Health(Stateful):
    """Compares the members' predictions with rewards that they have not yet learned."""

    interval = 16
    """One row in this many is checked."""
    window = 16
    """Checks in each verdict."""

    def __init__(self) -> None:
        self.surprises: list[float] = []
        self.largest_reward = 0.0
        self.warned: list[str] = []

    def check(self, predictions: Array, reward: float, noise_std: float) -> None:
        """`predictions` is (members,), and `noise_std` is the noise that the model allows for."""
        self.largest_reward = max(self.largest_reward, abs(reward), noise_std)
        if not np.isfinite(predictions).all():
            self.warn(
                "training has diverged: predictions are not finite", "lower the learning rate"
            )
            return
        spread = math.hypot(predictions.std(), noise_std)
        self.surprises.append(abs(reward - float(predictions.mean())) / max(spread, 1e-300))
        if len(self.surprises) < self.window:
            return
        if np.abs(predictions).max() > 1e4 * self.largest_reward:
            self.warn(
                "training has diverged: predictions dwarf the rewards", "lower the learning rate"
            )
        elif np.median(self.surprises) > 6:
            self.warn(
                "the ensemble has collapsed: members agree, yet errors are far beyond their spread",
                "raise noise_std or leave it out, widen the prior, or set forgetting for drift",
            )
        self.surprises = []

    def warn(self, problem: str, remedy: str) -> None:
        kind = problem.split(":")[0]
        if kind not in self.warned:
            self.warned.append(kind)
            warnings.warn(f"{problem}. To mend it, {remedy}.", EnsembleWarning, stacklevel=5)
