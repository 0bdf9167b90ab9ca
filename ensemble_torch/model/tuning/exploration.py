"""Sets how far `act` explores, by a temperature on each member's deviation from the mean.

Everything here is in reward units. An action's *forecast* is the mean and the variance of the
members' expected rewards for it. Its temperature depends on that alone, so the rule is the same for
arms, candidates and contexts, and ignores what else is on offer.

Like Bernstein's bound, the rule has two terms. The first widens the members of an action whose
variance is above that of a typical played row. The second allows for a *rare reward*: a large one
that comes too seldom to have shown in the measured noise, and so in the members.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ensemble_torch._arrays import clamp, library, like
from ensemble_torch.model.tuning.constants import Constants
from ensemble_torch.model.tuning.record import Record
from ensemble_torch.model.tuning.scales import Summary, moments

_TINY = 1e-150


class Rewards(NamedTuple):
    """Statistics of all the rewards so far. Each is (runs, 1).

    `least`, `most` and `mean` are without the outliers, and `largest` is with them.
    """

    least: Tensor
    most: Tensor
    mean: Tensor
    largest: Tensor
    repeats: Tensor
    """The share of the rewards that equal an earlier one."""

    @classmethod
    def of(cls, record: Record, summary: Summary) -> "Rewards":
        least, most = record.low.amin(1, keepdim=True), record.high.amax(1, keepdim=True)
        least, most = (end.where(least <= most, 0) for end in (least, most))
        values, weights, others = (part[..., -1:] for part in summary)
        clipped = values.clamp(least.unsqueeze(2), most.unsqueeze(2))
        count, mean, _ = moments(clipped, weights, others).unbind(1)
        repeats = (weights - 1).clamp(min=0).sum(1) / count.clamp(min=1)
        return cls(least, most, mean.clamp(least, most), values.amax(1), repeats)

    @property
    def span(self) -> Tensor:
        """The rewards' range, or 1 until two have differed."""
        return torch.where(self.least < self.most, self.most - self.least, 1)


class Experience(NamedTuple):
    """The statistics that the refits measure for the temperatures. Each is (runs, 1)."""

    parameters: Tensor
    """The effective number of parameters that a typical row's arm fits, and at least 1."""
    leverage: Tensor
    """The variance of the forecast for a typical played row, over the noise's."""
    surprise: Tensor
    """The sum of the forecasts' squared errors, each over the squared range of the rewards."""


class Exploration(NamedTuple):
    """What `temperatures` needs, fixed between two refits. Each is (runs, 1) or (runs, outputs)."""

    temperature: Tensor
    """The temperature of an action that is known as well as the usual ones."""
    typical: Tensor
    """The variance of such an action's forecast."""
    hidden: Tensor
    """The variance of the rare rewards that may yet come, over the noise's."""
    low: Tensor
    """The least that the arm has paid."""
    one_prize: Tensor
    """The noise's variance over the size of a rare reward, or 0 for an arm with no rewards yet."""
    ceiling: Tensor
    """An optimistic bound on what any action can pay."""


def explored(
    samples: Any, rule: Exploration, constants: Constants, mean: Any = None, variance: Any = None
) -> Any:
    """Returns the scores that `act` maximises: mean + temperature × (sample − mean).

    `samples` are (runs, ..., samples, actions) expected rewards. The forecasts' `mean` and
    `variance` have 1 for the axis of samples, and are by default those of the samples.
    """
    mean = sample_mean(samples) if mean is None else mean
    deviations = samples - mean
    variance = sample_mean(deviations * deviations) if variance is None else variance
    return mean + temperatures(deviations, mean, variance, rule, constants) * deviations


def sample_mean(samples: Any) -> Any:
    """Averages (..., samples, actions) to (..., 1, actions), faster than NumPy's `mean`."""
    return samples.sum(-2)[..., None, :] / samples.shape[-2]


def temperatures(
    deviations: Any, mean: Any, variance: Any, exploration: Exploration, constants: Constants
) -> Any:
    """Returns a temperature for each (runs, ..., samples, actions) deviation from the mean.

    It takes arrays or tensors. The forecasts' `mean` and `variance` have 1 for the axis of samples.
    Only a positive deviation gets more than the usual temperature, and that gain shrinks as the
    score nears the ceiling.
    """
    place = (slice(None), *[None] * (deviations.ndim - 2))
    usual, typical, hidden, low, one_prize, ceiling = (like(p, mean)[place] for p in exploration)
    arrays = library(mean)
    variance = arrays.maximum(variance, typical)
    log_ratio = arrays.log(variance / typical)
    # A forecast rests on noise / variance rows, so its mean implies this many rare rewards.
    rare_count = abs(mean - low) * one_prize / variance
    for_rare = arrays.sqrt(hidden * log_ratio * arrays.exp(-rare_count))
    gain = arrays.maximum(constants.temperature_slope * log_ratio, for_rare - usual)
    room = clamp(ceiling - mean - usual * deviations, _TINY, math.inf)
    return usual + gain * (deviations > 0) / (1 + gain * abs(deviations) / room)


def find_exploration(
    experience: Experience, record: Record, summary: Summary, noise: Tensor, constants: Constants
) -> Exploration:
    """Computes the `Exploration` after a refit. `noise` is each arm's (runs, outputs) variance."""
    rewards = Rewards.of(record, summary)
    ceiling = find_ceiling(rewards, experience.surprise, constants)
    # All the parameters share one allowance, so that a thousand arms cost no more than two.
    parameters = (experience.leverage * record.plays.sum(1, keepdim=True)).clamp(min=1)
    # An action as good as the usual ones has this variance if it pays the least or the ceiling.
    widest = (rewards.mean - rewards.least) * (ceiling - rewards.mean)
    return Exploration(
        constants.temperature * experience.parameters ** (-1 / 3),
        experience.leverage * noise,
        constants.rare_weight * plausibility(record, rewards) * widest / (parameters * noise),
        record.low.minimum(ceiling),
        record.low.isfinite() * noise / (ceiling - rewards.least),
        ceiling,
    )


def plausibility(record: Record, rewards: Rewards) -> Tensor:
    """Rates from 0 to 1 how plausible it is that an action has rare rewards yet to show.

    Rewards that repeat, as a visit with no sale does, tell nothing of their noise. So with one
    output, the rating is the share of repeats. With arms, one that has beaten the mean reward gets
    0, since it has shown what it can pay. Each of the k others gets 1/√k, or the share of repeats
    if that is more. The result is (runs, outputs).
    """
    if record.high.shape[1] == 1:
        return rewards.repeats
    is_low = record.high <= rewards.mean
    low_arms = is_low.double().sum(1, keepdim=True).clamp(min=1)
    return is_low * rewards.repeats.maximum(low_arms.rsqrt())


def find_ceiling(rewards: Rewards, surprise: Tensor, constants: Constants) -> Tensor:
    """Returns a (runs, 1) optimistic bound on the reward, above the most that is not an outlier.

    Forecasts that have seldom missed have seen too little to rule out far larger rewards. A reward
    that was clipped as an outlier is not believed yet, but is worth looking for again.
    """
    headroom = constants.headroom * rewards.span
    clipped = rewards.largest.minimum(rewards.most + headroom)
    return clipped.maximum(rewards.most + headroom / surprise.clamp(min=1) ** 1.5)
