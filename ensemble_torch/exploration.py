"""Sets how far an agent or an `nn.Ensemble` explores, by a temperature on each member's deviation.

Everything here is in reward units. An action's *forecast* is the mean and the variance of the
members' expected rewards for it. Its temperature depends on that alone, so the rule is the same for
arms, candidates and contexts, and ignores what else is on offer.

Like Bernstein's bound, the rule has two terms. The first widens the members of an action whose
variance is above that of a typical played row. The second allows for a *rare reward*: a large one
that comes too seldom to have shown in the measured noise, and so in the members.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ensemble_torch._arrays import clamp, library, like

_TINY = 1e-150


@dataclass(frozen=True)
class Rule:
    """The rule's fixed numbers."""

    temperature: float = 0.7
    """The base temperature is this over the cube root of an arm's effective parameters.

    Thompson sampling explores every uncertain direction, which is too much where there are many.
    """
    temperature_slope: float = 0.35
    """The factor on log(a forecast's variance / the typical one), which raises the temperature.

    So as the others are played more, an action that was unlucky is tried again. The two add as
    squares, so that an action which is nearly as well known as the usual ones gains little.
    """
    rare_weight: float = 24.0
    """The weight of the exploration term for rare large rewards that may yet come.

    It buys a few hundred plays for an action that has never paid, where the other pays one time in
    five.
    """
    headroom: float = 8.0
    """The most by which such a reward is thought to exceed those seen, in ranges of the rewards."""

    def usual_temperature(self, parameters: Any) -> Any:
        return self.temperature * parameters ** (-1 / 3)


class Played(NamedTuple):
    """What each arm has shown, as (runs, outputs). Candidates count as one arm."""

    plays: Tensor
    low: Tensor
    high: Tensor
    """The range of its rewards, without outliers."""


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
    samples: Any, rule: Exploration, constants: Rule, mean: Any = None, variance: Any = None
) -> Any:
    """Returns the scores to maximise: mean + temperature × (sample − mean).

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
    deviations: Any, mean: Any, variance: Any, exploration: Exploration, constants: Rule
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
    for_neglect = arrays.hypot(usual, constants.temperature_slope * log_ratio)
    gain = arrays.maximum(for_neglect, for_rare) - usual
    room = clamp(ceiling - mean - usual * deviations, _TINY, math.inf)
    return usual + gain * (deviations > 0) / (1 + gain * abs(deviations) / room)


def find_exploration(
    experience: Experience, arms: Played, rewards: Rewards, noise: Tensor, constants: Rule
) -> Exploration:
    """Computes the `Exploration` after a refit. `noise` is each arm's (runs, outputs) variance."""
    ceiling = find_ceiling(rewards, experience.surprise, constants)
    # All the parameters share one allowance, so that a thousand arms cost no more than two.
    parameters = (experience.leverage * arms.plays.sum(1, keepdim=True)).clamp(min=1)
    # An action as good as the usual ones has this variance if it pays the least or the ceiling.
    widest = (rewards.mean - rewards.least) * (ceiling - rewards.mean)
    return Exploration(
        constants.usual_temperature(experience.parameters),
        experience.leverage * noise,
        constants.rare_weight * plausibility(arms, rewards) * widest / (parameters * noise),
        arms.low.minimum(ceiling),
        arms.low.isfinite() * noise / (ceiling - rewards.least),
        ceiling,
    )


def plausibility(arms: Played, rewards: Rewards) -> Tensor:
    """Rates from 0 to 1 how plausible it is that an action has rare rewards yet to show.

    Rewards that repeat, as a visit with no sale does, tell nothing of their noise. So with one
    output, the rating is the share of repeats. With arms, one that has beaten the mean reward gets
    0, since it has shown what it can pay. Each of the k others gets 1/√k, or the share of repeats
    if that is more. The result is (runs, outputs).
    """
    if arms.high.shape[1] == 1:
        return rewards.repeats
    is_low = arms.high <= rewards.mean
    low_arms = is_low.double().sum(1, keepdim=True).clamp(min=1)
    return is_low * rewards.repeats.maximum(low_arms.rsqrt())


def find_ceiling(rewards: Rewards, surprise: Tensor, constants: Rule) -> Tensor:
    """Returns a (runs, 1) optimistic bound on the reward, above the most that is not an outlier.

    Forecasts that have seldom missed have seen too little to rule out far larger rewards. A reward
    that was clipped as an outlier is not believed yet, but is worth looking for again.
    """
    headroom = constants.headroom * rewards.span
    clipped = rewards.largest.minimum(rewards.most + headroom)
    return clipped.maximum(rewards.most + headroom / surprise.clamp(min=1) ** 1.5)
