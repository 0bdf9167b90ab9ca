"""Tracks the model's errors on rows that it had not seen, and estimates variances from them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ensemble_torch.exploration import Rewards
from ensemble_torch.model.tuning.constants import Constants
from ensemble_torch.model.tuning.scales import Scales, Summary, moments


class Record(NamedTuple):
    """Each arm's running totals of errors and plays, and the range of its rewards.

    All are (runs, outputs) but `trials`. Errors are squared, and in reward units.
    """

    errors: Tensor
    rows: Tensor
    """The number of rows behind `errors`. Both decay by `recency`."""
    plays: Tensor
    """The number of the arm's rows, which decays only by forgetting."""
    low: Tensor
    high: Tensor
    """The range of an arm's rewards, without outliers."""
    trials: Tensor
    """(runs, candidates): the summed errors under each of the `hidden_variances`."""

    @classmethod
    def empty(cls, zeros: Tensor, constants: Constants) -> "Record":
        trials = zeros.new_zeros(len(zeros), len(constants.hidden_variances))
        return cls(zeros, zeros, zeros, zeros + math.inf, zeros - math.inf, trials)


def extend(
    record: Record,
    arm: Tensor,
    reward: Tensor,
    weight: Tensor,
    errors: Tensor,
    trials: Tensor,
    scales: Scales,
    retention: float,
    constants: Constants,
) -> Record:
    """Returns the record, updated with the rows since the last refit.

    `arm`, `reward`, `weight` and the weighted `errors` are (runs, rows), and `trials` is each
    candidate's summed error on those rows.
    """
    counts = torch.zeros_like(record.rows).scatter_add_(1, arm, weight)
    errors = torch.zeros_like(counts).scatter_add_(1, arm, errors).clamp(min=0)
    earlier = retention ** arm.shape[1] * record.plays
    before = earlier.sum(1, keepdim=True)
    fade = (before / (before + counts.sum(1, keepdim=True))) ** constants.recency
    rows = fade * record.rows + counts
    low, high = scales.low[..., -1], scales.high[..., -1]
    # A wild reward may have come before there were enough others to clip it by.
    worst = rows * (high - low).square()
    is_inlier = (low <= reward) & (reward <= high)
    least = record.low.where(record.low >= low, math.inf)
    most = record.high.where(record.high <= high, -math.inf)
    return Record(
        torch.fmin(fade * record.errors + errors, worst),
        rows,
        earlier + counts,
        least.scatter_reduce(1, arm, reward.where(is_inlier, math.inf), "amin"),
        most.scatter_reduce(1, arm, reward.where(is_inlier, -math.inf), "amax"),
        torch.fmin(fade * record.trials + trials, worst.sum(1, keepdim=True)),
    )


def rewards_of(record: Record, summary: Summary) -> Rewards:
    """Returns the statistics of all the rewards, for the rule that sets the temperatures."""
    least, most = record.low.amin(1, keepdim=True), record.high.amax(1, keepdim=True)
    least, most = (end.where(least <= most, 0) for end in (least, most))
    values, weights, others = (part[..., -1:] for part in summary)
    clipped = values.clamp(least.unsqueeze(2), most.unsqueeze(2))
    count, mean, _ = moments(clipped, weights, others).unbind(1)
    repeats = (weights - 1).clamp(min=0).sum(1) / count.clamp(min=1)
    return Rewards(least, most, mean.clamp(least, most), values.amax(1), repeats)


def find_noise(record: Record, variance: Tensor, constants: Constants) -> tuple[Tensor, Tensor]:
    """Estimates the noise's variance, pooled as (runs, 1) and for each arm as (runs, outputs).

    Both are in reward units, and `variance` is the rewards'. An arm may be noisier than the pool,
    but one that seems quieter may only have been lucky. Luck cannot explain errors far beyond the
    pool's, so those count for more.
    """
    errors, rows, plays = (part.sum(1, keepdim=True) for part in record[:3])
    guess = (constants.first_rows / plays).clamp(max=1).square()
    pooled = (errors + guess * variance) / (rows + guess)
    pooled = torch.maximum(pooled, (constants.least_noise * constants.deviations) ** 2 * variance)
    own = record.errors / record.rows.clamp(min=1e-300)
    seen = record.plays * (1 + (own / pooled.clamp(min=1e-300) / constants.noisy_ratio).square())
    own_share = 1 - constants.first_rows / (seen + constants.first_rows)
    return pooled, pooled + own_share * (own - pooled).clamp(min=0)


def find_hidden_variance(record: Record, constants: Constants) -> Tensor:
    """Estimates the hidden units' prior variance, as a (runs, 1) multiple of the noise's.

    It is the mean of the `hidden_variances`, weighted by how well each has predicted.
    """
    rows, errors = record.rows.sum(1, keepdim=True), record.trials.clamp(min=1e-300)
    weights = torch.softmax(-constants.trial_weight * rows * errors.log(), 1).split(1, 1)
    return torch.stack([*map(torch.mul, weights, constants.hidden_variances)]).sum(0)
