"""Estimates of a policy's mean reward from logged decisions, with 95% intervals.

Arrays are (rows,). A row's weight is the policy's chance of the logged action over the logger's.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
_Z = 1.959964


@dataclass(frozen=True)
class Estimate:
    """A mean reward per decision, and the ends of its 95% confidence interval."""

    value: float
    low: float
    high: float


def effective_sample_size(weights: Array) -> float:
    """How many rows of equal weight would give the same precision (Kish's formula)."""
    return float(weights.sum() ** 2 / np.square(weights).sum()) if weights.any() else 0.0


def standard_error(terms: Array) -> float:
    return float(terms.std(ddof=1)) / math.sqrt(len(terms))


def inverse_propensity(weights: Array, rewards: Array) -> Estimate:
    """The mean of w r. Unbiased, but its variance grows with the rewards' offset from zero."""
    return _with_interval(weights * rewards, weights, rewards)


def self_normalized(weights: Array, rewards: Array) -> Estimate:
    """Σ w r / Σ w, with the delta method's interval. NaN if no row has any weight."""
    if not weights.any():
        return Estimate(math.nan, float(rewards.min()), float(rewards.max()))
    value = np.average(rewards, weights=weights)
    return _with_interval(value + weights * (rewards - value) / weights.mean(), weights, rewards)


def doubly_robust(weights: Array, rewards: Array, of_logged: Array, of_policy: Array) -> Estimate:
    """A model's reward for the policy, corrected by its weighted error on the logged action."""
    return _with_interval(of_policy + weights * (rewards - of_logged), weights, rewards)


def blind_chances(chance: Array, probabilities: Array) -> Array:
    """The policy's chance of another action than the logged one, where the logger had no other."""
    return (1 - chance) * (probabilities > 1 - 1e-9)


def blind_share(blind: Array, weights: Array) -> float:
    """The share of the policy's choices that the logger never makes.

    Where the logger had a choice, those show only as weights that average clearly less than 1.
    """
    known = weights + blind
    return float(blind.mean()) + max(0.0, 1 - float(known.mean()) - 4 * standard_error(known))


def with_blind_share(estimate: Estimate, share: float, assumed: float, rewards: Array) -> Estimate:
    """Widens the interval for the `share` of choices that the logger never makes.

    The estimate takes them to be worth `assumed`, but they may earn any reward in the log.
    """
    if math.isnan(assumed):
        return estimate
    least, most = (share * (float(end) - assumed) for end in (rewards.min(), rewards.max()))
    low = max(estimate.low + min(0, least), min(estimate.low, float(rewards.min())))
    high = min(estimate.high + max(0, most), max(estimate.high, float(rewards.max())))
    return Estimate(estimate.value, low, high)


def unbounded(estimate: Estimate, rewards: Array) -> Estimate:
    """Gives the estimate the rewards' whole range, for when its assumptions have failed."""
    ends = estimate.low, estimate.high, float(rewards.min()), float(rewards.max())
    return Estimate(estimate.value, min(ends), max(ends))


def _with_interval(terms: Array, weights: Array, rewards: Array) -> Estimate:
    """The mean of `terms`, in a normal interval that leaves room for rewards too rare to be seen.

    Without that room, a policy whose rows happen to hold no click would earn 0 ± 0. With it the
    upper end is z² / (effective sample size), close to that of Wilson's interval.
    """
    value, error = float(terms.mean()), standard_error(terms)
    least, most = min(value, float(rewards.min())), max(value, float(rewards.max()))
    unseen = _Z / max(effective_sample_size(weights), 1)
    low = value - _Z * math.hypot(error, unseen * (value - least))
    high = value + _Z * math.hypot(error, unseen * (most - value))
    return Estimate(value, max(low, least), min(high, most))
