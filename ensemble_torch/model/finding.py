"""Finds a model's settings from its evidence. Nothing here changes an object or draws a number.

A refit goes from top to bottom: `measure`, then `find_posterior` if the last layer is exact, and
then `conclude`.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ensemble_torch.data import Kept
from ensemble_torch.exploration import Experience, Exploration, Played, find_exploration
from ensemble_torch.model.loss import Loss
from ensemble_torch.model.settings import Found, Given, History, Noise, Settings
from ensemble_torch.model.tuning import priors, record, scales
from ensemble_torch.model.tuning.condensed import Condensed
from ensemble_torch.model.tuning.constants import Constants
from ensemble_torch.model.tuning.posterior import Posterior


class Evidence(NamedTuple):
    """The rows that have come since the last refit, and what the members made of them."""

    table: Tensor
    """(runs, rows, columns): their inputs and then their rewards, before any scaling."""
    arm: Tensor
    weight: Tensor
    adjustable: Tensor
    """Marks the columns whose scales may still change."""
    forecasts: list[Tensor]
    """The outputs for those rows as of the last refit, as of now, and under any trial priors.

    Each is (runs, any, rows). There are none before the first refit.
    """
    variance: Tensor | None
    """The variance between the members' expected rewards, as (runs, latest rows).

    It is None if an exact posterior gives it.
    """


class Measured(NamedTuple):
    """Settings with new scales and a new noise, and what the rest of the refit needs of those."""

    settings: Found
    pooled: Tensor
    """(runs, 1): the noise's variance in the output's units, of which priors are multiples."""
    own: Tensor
    """(runs, outputs): each arm's σ², in the same units."""


def measure(evidence: Evidence, old: Found, loss: Loss) -> Measured:
    """Estimates the scales and the noise again. `loss` has the `old` settings."""
    table, arm, weight = evidence[:3]
    constants, history = loss.constants, old.history
    count = history.rows + arm.shape[1]

    summary = scales.summarise(history.summary, table, weight, loss.retention, constants)
    remembered = min(count, scales.horizon(loss.retention, constants.negligible))
    found, variance = scales.find_scales(summary, remembered, constants)
    found = scales.share_scales(found, loss.head.traits.channels)
    if loss.head.traits.layouts:  # They go to a user's module.
        found = scales.keep_masks(found, summary, loss.head.traits.channels)
    if loss.noise_std:  # A few rewards that happen to be close must not make the prior narrow.
        variance = variance.clamp(min=loss.noise_std**2)
        found = _with_reward_unit(found, constants.deviations * variance.sqrt())

    # Judge the model, in its old scales, on the rows that the last refit had not seen.
    errors, trials, surprises = _errors(evidence, loss, history, found)
    newer = arm, table[..., -1], weight, errors, trials, found, loss.retention, constants
    extended = record.extend(history.record, *newer)
    span = record.rewards_of(extended, summary).span
    surprise = history.experience.surprise + (surprises / span / span).sum(1, keepdim=True)
    experience = history.experience._replace(surprise=surprise)
    history = History(count, summary, extended, history.noise_std, experience)

    taken = scales.Scales(*map(torch.where, [evidence.adjustable] * 4, found, old.scales))
    new = old._replace(scales=taken, history=history)
    return _with_noise(new, loss, found.centre[..., -1:], variance)


def find_posterior(
    data: Condensed, prior: priors.Prior, measured: Measured, hidden: int, loss: Loss
) -> tuple[priors.Prior, Tensor, Posterior]:
    """Estimates the last layer's prior, starting from `prior`, and its posterior.

    The prior is found on the first network's features, and serves all the networks. The first
    `hidden` features are hidden units.

    Returns:
        The prior, the extra variances of the weights that stand out, and the posterior.
    """
    (settings, pooled, own), constants = measured, loss.constants
    networks, groups = loss.randomness.networks, priors.groups_of(data, hidden)
    hidden_variance = record.find_hidden_variance(settings.history.record, constants)
    prior = prior.with_hidden(hidden_variance * pooled)
    inputs = data.select(slice(None, None, networks), hidden)
    prior, standouts = priors.find_prior(inputs, prior, groups[hidden:], pooled, constants)
    if not loss.likelihood.family:
        prior = priors.allow_for_noisy_arms(prior, pooled, own, constants)
    return prior, standouts, priors.posterior(data, prior.repeated(networks), groups, standouts)


def trial_means(
    data: Condensed, prior: priors.Prior, standouts: Tensor, noise: Tensor, constants: Constants
) -> Tensor:
    """Returns the posterior mean under each candidate prior in `hidden_variances`.

    They are (runs, trials, outputs, width). The next refit scores them on the rows that come next.
    """
    variances = torch.cat([noise * v for v in constants.hidden_variances], 1)
    runs, count = variances.shape
    data = data.select(torch.arange(runs * count, device=noise.device) // count)
    prior = prior.repeated(count).with_hidden(variances.view(-1, 1))
    groups = priors.groups_of(data, data.mean.shape[1] - standouts.shape[2])
    means = priors.posterior(data, prior, groups, standouts).plain_mean()
    return means.view(runs, count, *means.shape[1:3])


def conclude(settings: Found, evidence: Evidence, parameters: Tensor) -> Found:
    """Updates the `Experience` with each arm's (runs, outputs) effective number of parameters."""
    history = settings.history
    plays, total = history.record.plays, history.record.plays.sum(1, keepdim=True)
    leverage = parameters.sum(1, keepdim=True).clamp(min=1) / total
    if (variance := evidence.variance) is not None:  # The count of parameters is then only rough.
        noise = _reward_noise(settings).gather(1, evidence.arm[:, -variance.shape[1] :])
        leverage = leverage.fmax((variance / noise).quantile(0.5, 1, True))
    usual = ((parameters * plays).sum(1, keepdim=True) / total).clamp(min=1)
    experience = Experience(usual, leverage, history.experience.surprise)
    return settings._replace(history=history._replace(experience=experience))


def exploration(settings: Found, constants: Constants) -> Exploration:
    """Returns the temperatures of `act` that these settings imply."""
    history = settings.history
    arms = Played(history.record.plays, history.record.low, history.record.high)
    rewards = record.rewards_of(history.record, history.summary)
    return find_exploration(history.experience, arms, rewards, _reward_noise(settings), constants)


def first_settings(loss: Loss) -> Settings:
    """Returns a model's settings before it has any rows."""
    noise = Noise(loss.likelihood.std, loss.likelihood.std)
    if (initial := loss.scaler.initial) is None:
        return Given(noise)
    constants, zeros = loss.constants, initial.gain.new_zeros(loss.runs, loss.head.outputs)
    none = zeros[:, :1]
    empty = scales.Summary.empty(initial.gain), record.Record.empty(zeros, constants)
    prior = priors.Prior(*zeros.new_full((2, loss.runs, 3), constants.deviations**-2))
    experience = Experience(none + 1, none + 1, none)
    if std := loss.noise_std:
        initial = _with_reward_unit(initial, none + std / constants.first_noise)
    return Found(noise, initial, prior, History(0, *empty, none + (std or 0), experience))


def take_arms(settings: Found, kept: Kept, added: int, constants: Constants) -> Found:
    """Keeps some arms' statistics, and appends those of new arms, which have the least noise."""
    history, std = settings.history, settings.noise.std
    zeros = history.noise_std.new_zeros(len(history.noise_std), added)
    pairs = zip(history.record[:-1], record.Record.empty(zeros, constants), strict=False)
    per_arm = [torch.cat([own[:, kept], new], 1) for own, new in pairs]
    if isinstance(std, Tensor):
        std = torch.cat([std[:, kept], std.amin(1, True).expand_as(zeros)], 1)
    history = history._replace(record=record.Record(*per_arm, history.record.trials))  # type: ignore[call-arg]
    return settings._replace(noise=settings.noise._replace(std=std), history=history)


def _errors(
    evidence: Evidence, loss: Loss, history: History, new: scales.Scales
) -> tuple[Tensor, ...]:
    """Measures the forecasts' weighted squared errors on the unseen rows, in reward units.

    Rewards and forecasts are both held within the rewards' `new` limits, so that one row with a
    far-off input does not decide.

    Returns:
        The (runs, rows) part of the errors that is noise; each trial prior's (runs, trials) sum;
        and the (runs, rows) whole errors, in which an outlier has 0.
    """
    scaler, likelihood, weight = loss.scaler, loss.likelihood, evidence.weight
    given, trials = evidence.table[..., -1], torch.zeros_like(history.record.trials)
    if not evidence.forecasts:  # Nothing has been explained yet, so all the variation is noise.
        centre, low, high = (part[..., -1] for part in (new.centre, new.low, new.high))
        return weight * (given.clamp(low, high) - centre).square(), trials, torch.zeros_like(given)
    rewards = given.unsqueeze(1), new.low[..., -1:], new.high[..., -1:]
    given, low, high = ((part - scaler.offset) / scaler.size for part in rewards)
    reward = given.clamp(low, high)

    def residuals(outputs: Tensor, mean: Tensor) -> Tensor:
        # Until two rewards have differed, the outputs have no unit, and the mean stands for them.
        if not likelihood.family:
            outputs = outputs.where((history.noise_std > 0).unsqueeze(2), mean).clamp(low, high)
        return scaler.size * likelihood.residuals(outputs.double(), reward[:, 0])

    mean = (new.centre[..., -1:] - scaler.offset) / scaler.size
    before, after, *others = map(residuals, evidence.forecasts, (0 * mean, mean, 0 * mean))
    before, after = before.mean(1), after.mean(1)
    trials = (weight.unsqueeze(1) * others[0].square()).sum(2) if others else trials
    # The product of the errors before and after learning these rows sums to the same as each
    # row's squared error in its turn, less the part that was the model's own uncertainty.
    return weight * before * after, trials, weight * before.square() * (reward == given)[:, 0]


def _with_reward_unit(old: scales.Scales, unit: Tensor) -> scales.Scales:
    """Sets the size of a unit of output, which is (runs, 1) in reward units."""
    return old._replace(gain=torch.cat([old.gain[..., :-1], 1 / unit.unsqueeze(2)], 2))


def _with_noise(settings: Found, loss: Loss, mean: Tensor, variance: Tensor) -> Measured:
    """Estimates the noise, or a click's or a count's base rate, and adds it to the settings.

    `mean` and `variance` are those of the rewards.
    """
    history, noise = settings.history, settings.noise
    constants, likelihood, unit = loss.constants, loss.likelihood, 1 / settings.scales.gain[..., -1]
    if likelihood.family:  # Its linearised rows carry their own noise.
        rows = history.record.plays.sum(1)[:, None, None]
        if link := likelihood.family.link:
            noise = noise._replace(base=link((rows * mean + 1) / (rows + 2)).to(loss.dtype))
        pooled = torch.full_like(variance, likelihood.gain**-2)
        return Measured(settings._replace(noise=noise), pooled, torch.ones_like(history.record.low))
    pooled, own = record.find_noise(history.record, variance, constants)
    if loss.noise_std:
        pooled, own = (torch.full_like(part, loss.noise_std**2) for part in (pooled, own))
    history = history._replace(noise_std=pooled.sqrt())
    pooled, own, least = (
        torch.where(variance > 0, part / unit**2, constants.first_noise**2)
        for part in (pooled, own, torch.minimum(pooled, variance))
    )
    stds = own.sqrt(), constants.network_noise * least.sqrt()
    noise = Noise(stds[0].to(loss.dtype), stds[1].to(loss.dtype))
    return Measured(settings._replace(noise=noise, history=history), pooled, own)


def _reward_noise(settings: Found) -> Tensor:
    """Returns the (runs, outputs) variance of each arm's rewards, in their own units."""
    history = settings.history
    if isinstance(std := settings.noise.std, Tensor):
        return (std * (1 / settings.scales.gain[..., -1])).square()
    errors, rows = (part.sum(1, keepdim=True) + 1 for part in history.record[:2])
    return (errors / rows).expand_as(history.record.rows)  # As if one more row had missed by 1.
