"""Warns when an ensemble can no longer be trusted."""

import math
import statistics
import sys
import warnings

import numpy as np

from ensemble_torch._arrays import Array
from ensemble_torch.storage.state import Stateful

_REMEDIES = {
    "training has diverged": "lower the learning rate",
    "the ensemble has collapsed": (
        "raise noise_std or leave it out, widen the prior, or set forgetting for drift"
    ),
    "the agent explores without learning": (
        "lower noise_std or leave it out, or lower prior_scale and perturbation_scale"
    ),
}


class EnsembleWarning(UserWarning):
    """The ensemble has collapsed, explores without learning, or its training has diverged."""


class Health(Stateful):
    """Compares the members' predictions with rewards that they have not yet learned."""

    _saved = {
        "checks": "checks",
        "reward_moments": "moments",
        "largest_reward": "largest_reward",
        "warned": "warned",
    }
    interval = 16
    """One row in this many is checked."""
    window = 16
    """Checks in each verdict."""
    patience = 500
    """Rewards before the members' spread is held against them."""

    def __init__(self) -> None:
        self.checks: list[tuple[float, float, float]] = []
        """The error, the members' spread and the noise, at each check since the last verdict."""
        self.moments = 0, 0.0, 0.0
        """The rewards' count, mean and sum of squared deviations."""
        self.largest_reward = 0.0
        self.warned: list[str] = []

    @classmethod
    def pieces(cls, rows: tuple[Array, ...], learned: int) -> list[tuple[Array, ...]]:
        """A batch in pieces that double, so that no row is checked against stale members."""
        size, count = max(cls.interval, learned), len(rows[0])
        if count <= size:
            return [rows]
        cuts = size * (2 ** np.arange(1, (count // size).bit_length() + 1) - 1)
        return list(zip(*(np.split(part, cuts[cuts < count]) for part in rows), strict=True))

    def note(self, rewards: list[float]) -> None:
        count, mean, squares = self.moments
        for reward in rewards:
            count, gap = count + 1, reward - mean
            mean += gap / count
            squares += gap * (reward - mean)
        self.moments = count, mean, squares

    def check(self, predictions: Array, reward: float, noise_std: float) -> None:
        """`predictions` is (members,), and `noise_std` is the noise that the model allows for."""
        self.largest_reward = max(self.largest_reward, abs(reward))
        if not np.isfinite(predictions).all():
            self._warn("training has diverged", "predictions are not finite")
            return
        values = predictions.tolist()
        mean = sum(values) / len(values)
        spread = math.dist(values, [mean] * len(values)) / math.sqrt(len(values))
        self.checks.append((abs(reward - mean), spread, noise_std))
        if len(self.checks) >= self.window:
            self._judge(max(map(abs, values)))
            self.checks = []

    def _judge(self, prediction: float) -> None:
        _, spread, noise = map(statistics.median, zip(*self.checks, strict=True))
        surprise = statistics.median(e / max(math.hypot(s, n), 1e-300) for e, s, n in self.checks)
        count, _, squares = self.moments
        variation = math.sqrt(squares / count) if count >= self.patience else 0
        if prediction > 1e4 * (self.largest_reward or math.inf) and prediction > 1e4 * noise:
            self._warn("training has diverged", "predictions dwarf the rewards")
        elif surprise > 6:
            sign = "members agree, yet errors are far beyond their spread"
            self._warn("the ensemble has collapsed", sign)
        elif 0 < variation < min(2 * spread, math.hypot(spread, noise) / 3):
            sign = "the members' spread swamps all the variation in the rewards"
            self._warn("the agent explores without learning", sign)

    def _warn(self, problem: str, sign: str) -> None:
        if problem not in self.warned:
            self.warned.append(problem)
            message = f"{problem}: {sign}. To mend it, {_REMEDIES[problem]}."
            warnings.warn(message, EnsembleWarning, stacklevel=_frames_inside())


def _frames_inside() -> int:
    """The `stacklevel` of the first caller outside this package."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("ensemble_torch."):
        frame, level = frame.f_back, level + 1
    return level
