"""Regret bounds, posterior mismatch and best-arm search."""

from ensemble_torch.theory.arm_bounds import two_arm_bound, ucb1_bound
from ensemble_torch.theory.best_arm import median_elimination, naive_search
from ensemble_torch.theory.linear_bounds import (
    ensemble_bound,
    kl_bound,
    mismatch_bound,
    sanov_bound,
)
from ensemble_torch.theory.mismatch import hellinger, kl, min_kl, regret_split

__all__ = [
    "ensemble_bound",
    "hellinger",
    "kl",
    "kl_bound",
    "median_elimination",
    "min_kl",
    "mismatch_bound",
    "naive_search",
    "regret_split",
    "sanov_bound",
    "two_arm_bound",
    "ucb1_bound",
]
