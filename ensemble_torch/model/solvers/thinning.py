"""Chooses the rows that a full store keeps, so that every sum over its rows stays unbiased.

Every tensor here is (rows, runs). A stored row *stands for* itself and for some that were dropped.
"""

import torch
from torch import Tensor

_USUAL = 3.0  # Mean absolute deviations, within which all rewards are equally worth keeping.


def importance(
    reward: Tensor, arm: Tensor, weight: Tensor, stands_for: Tensor, arms: int
) -> Tensor:
    """Rates how much each row says: more if its reward is rare, or its arm is seldom played."""
    mass = weight * stands_for
    shares = mass / mass.sum(0)
    gap = (reward - (shares * reward).sum(0)).abs()
    rarity = (gap / (_USUAL * (shares * gap).sum(0))).nan_to_num().clamp(min=1)
    return weight * rarity * _by_arm(shares, arm, arms).gather(0, arm).rsqrt()


def thin(
    importance: Tensor, stands_for: Tensor, uniform: Tensor, count: int
) -> tuple[Tensor, Tensor]:
    """Drops `count` rows by priority sampling (Duffield, Lund and Thorup, 2007).

    Returns:
        A mask of the dropped rows, and what each of the others now stands for.
    """
    lowest = (importance * stands_for / (1 - uniform)).topk(count, 0, largest=False, sorted=False)
    is_dropped = torch.zeros_like(uniform, dtype=torch.bool).scatter_(0, lowest.indices, True)
    return is_dropped, stands_for.maximum(lowest.values.amax(0) / importance)


def inflation(reward: Tensor, arm: Tensor, weight: Tensor, stands_for: Tensor, arms: int) -> Tensor:
    """Returns the (arms, runs) factor by which thinning has raised the variance of an arm's mean.

    It is what a row stands for, averaged over the rewards' squared deviations. So it is near 1
    where those come from rare rewards that were all kept.
    """
    mass = weight * stands_for
    mean = _by_arm(mass * reward, arm, arms) / _by_arm(mass, arm, arms)
    squares = mass * (reward - mean.gather(0, arm)).square()
    return (_by_arm(squares * stands_for, arm, arms) / _by_arm(squares, arm, arms)).nan_to_num(1)


def _by_arm(values: Tensor, arm: Tensor, arms: int) -> Tensor:
    return values.new_zeros(arms, values.shape[1]).scatter_add_(0, arm, values)
