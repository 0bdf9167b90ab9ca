"""Regret bounds for fixed independent arms with these `means`."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ensemble_torch import _checks
from ensemble_torch.environments import Bernoulli


def two_arm_bound(means: Any, steps: int) -> float:
    """Δ (40 log T / Δ² + 48 / Δ⁴ + 18), for Beta(1, 1) Thompson sampling on two Bernoulli arms.

    From Agrawal and Goyal, Analysis of Thompson Sampling for the Multi-armed Bandit Problem.
    """
    gaps, log_steps = _gaps(means), math.log(_checks.whole("steps", steps))
    if len(means) != 2:
        raise ValueError(f"this bound is for two arms, not {len(means)}")
    return float((gaps * (40 * log_steps / gaps**2 + 48 / gaps**4 + 18)).sum())


def ucb1_bound(means: Any, steps: int) -> float:
    """8 log T Σ 1/Δ + (1 + π²/3) Σ Δ, for UCB1 with rewards in [0, 1].

    From Auer, Cesa-Bianchi and Fischer (2002).
    """
    gaps, log_steps = _gaps(means), math.log(_checks.whole("steps", steps))
    return float(8 * log_steps * (1 / gaps).sum() + (1 + math.pi**2 / 3) * gaps.sum())


def _gaps(means: Any) -> NDArray[np.float64]:
    """Δ for each arm that is worse than the best."""
    values = Bernoulli(means).means
    gaps = values.max() - values
    return gaps[gaps > 0]
