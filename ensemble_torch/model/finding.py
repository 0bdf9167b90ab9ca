"""Finds a model's settings from its evidence. Nothing here changes an object or draws a number."""

import math

import torch
from torch import Tensor

from ensemble_torch.exploration import Experience, Played, find_exploration
from ensemble_torch.model.loss import Loss
from ensemble_torch.model.settings import History, Settings, Solution
from ensemble_torch.model.solvers.base import Evidence
from ensemble_torch.model.solvers.exact import ExactSolver
from ensemble_torch.model.tuning import priors, record, scales
from ensemble_torch.model.tuning.condensed import Condensed
from ensemble_torch.model.tuning.constants import Constants


def find_settings(evidence: Evidence | None, old: Settings) -> Settings:
    """Estimates the scales, the noise, the prior and the temperatures again.

    Settings that were given leave no evidence, and are returned as they are.
    """
    if evidence is None:
        return old
    assert old.history and old.scales and evidence.rows.raw is not None
    loss, table, arm = evidence.loss, evidence.rows.raw, evidence.rows.arm
    constants, count = loss.constants, old.history.rows + arm.shape[1]
    given = evidence.rows.weight
    weight = torch.ones_like(table[..., -1]) if given is None else given.double()

    # Find the scales.
    summary = scales.summarise(old.history.summary, table, weight, loss.retention, constants)
    remembered = min(count, scales.horizon(loss.retention, constants.negligible))
    found, variance = scales.find_scales(summary, remembered, constants)
    found = scales.share_scales(found, loss.head.traits.channels)
    if loss.head.traits.layouts:  # They go to a user's module.
        found = scales.keep_masks(found, summary, loss.head.traits.channels)

    # Judge the model, in its old scales, on the rows that the last refit had not seen.
    errors, trials, surprises = _errors(evidence, weight, old.history, found)
    newer = arm, table[..., -1], weight, errors, trials, found, loss.retention, constants
    history = old.history._replace(
        rows=count, summary=summary, record=record.extend(old.history.record, *newer)
    )

    # Find the noise, and then the last layer's prior.
    taken = map(torch.where, [torch.as_tensor(evidence.adjustable)] * 4, found, old.scales)
    new = old._replace(scales=scales.Scales(*taken), history=history)
    new, pooled, own = _with_noise(new, loss, found.centre[..., -1:], variance)
    parameters = torch.full_like(own, constants.assumed_parameters)
    if evidence.draft:
        new, parameters = _with_prior(new, evidence.draft(loss.under(new)), pooled, own)

    # Find how far `act` is to explore.
    return with_exploration(_with_experience(new, evidence, parameters, surprises), loss)


def first_settings(loss: Loss) -> Settings:
    """Returns a model's settings before it has any rows."""
    given = Settings(loss.likelihood.std, loss.likelihood.std)
    if (initial := loss.scaler.initial) is None:
        return given
    constants, zeros = loss.constants, initial.gain.new_zeros(loss.runs, loss.head.outputs)
    none = zeros[:, :1]
    empty = scales.Summary.empty(initial.gain), record.Record.empty(zeros, constants)
    history = History(0, *empty, none, Experience(none + 1, none + 1, none))
    prior = priors.Prior(*zeros.new_full((2, loss.runs, 3), constants.deviations**-2))
    return with_exploration(given._replace(scales=initial, prior=prior, history=history), loss)


def with_arms(settings: Settings, loss: Loss, count: int) -> Settings:
    """Extends the per-arm statistics by `count` new arms, which start with the least noise."""
    if (history := settings.history) is None:
        return settings
    zeros, std = history.noise_std.new_zeros(loss.runs, count), settings.noise_std
    added = record.Record.empty(zeros, loss.constants)._replace(trials=zeros[:, :0])
    wider = record.Record(*(torch.cat(pair, 1) for pair in zip(history.record, added, strict=True)))
    if isinstance(std, Tensor):
        std = torch.cat([std, std.amin(1, True).expand_as(zeros)], 1)
    settings = settings._replace(noise_std=std, history=history._replace(record=wider))
    return with_exploration(settings, loss)


def of_arms(settings: Settings, loss: Loss, kept: Tensor) -> Settings:
    """Drops the per-arm statistics of all but the `kept` arms."""
    if (history := settings.history) is None:
        return settings
    *per_arm, trials = history.record
    narrower = record.Record(*(part[:, kept] for part in per_arm), trials)  # type: ignore[call-arg]
    std = settings.noise_std[:, kept] if isinstance(settings.noise_std, Tensor) else 1.0
    settings = settings._replace(noise_std=std, history=history._replace(record=narrower))
    return with_exploration(settings, loss)


def with_exploration(settings: Settings, loss: Loss) -> Settings:
    """Adds what the other settings imply: the temperatures, and the clipping of queries."""
    assert settings.history and settings.scales
    history = settings.history
    arms = Played(history.record.plays, history.record.low, history.record.high)
    rewards = record.rewards_of(history.record, history.summary)
    known = history.experience, arms, rewards, _reward_noise(settings)
    # A few rows may understate a column's scale many times over. A rate would then be
    # extrapolated to its bound, so it is followed for only one deviation for each row.
    is_rate, rows = loss.likelihood.bounds[0] > -math.inf, history.record.plays.sum(1, True)
    return settings._replace(
        exploration=find_exploration(*known, loss.constants),
        questions=scales.for_queries(settings.scales, rows[..., None] if is_rate else math.inf),
        codes=scales.find_codes(history.summary, settings.scales, loss.constants),
    )


def figures(settings: Settings, has_hidden_units: bool) -> dict[str, Tensor]:
    """Returns the found settings that are worth a chart, each as (runs,)."""
    found = {}
    if settings.history and settings.scales and isinstance(settings.noise_std, Tensor):
        values, weights = (part[..., -1] for part in settings.history.summary[:2])
        is_clipped = values != values.clamp(*(limit[..., -1] for limit in settings.scales[:2]))
        found["noise_std"] = settings.history.noise_std[:, 0]
        found["rewards_clipped"] = (weights * is_clipped).sum(1)
    if settings.prior and has_hidden_units:
        own = settings.prior.own[:, priors.INPUTS :]
        found["network_share"] = own[:, -1] / own.sum(1)
    return found


def _errors(
    evidence: Evidence, weight: Tensor, history: History, new: scales.Scales
) -> tuple[Tensor, ...]:
    """Measures the forecasts' weighted squared errors on the unseen rows, in reward units.

    Rewards and forecasts are both held within the rewards' `new` limits, so that one row with a
    far-off input does not decide.

    Returns:
        The (runs, rows) part of the errors that is noise; each trial prior's (runs, trials) sum;
        and the (runs, rows) whole errors, in which an outlier has 0.
    """
    assert evidence.rows.raw is not None
    scaler, likelihood = evidence.loss.scaler, evidence.loss.likelihood
    given, trials = evidence.rows.raw[..., -1], torch.zeros_like(history.record.trials)
    if not evidence.forecasts:
        return torch.zeros_like(given), trials, torch.zeros_like(given)
    rewards = given.unsqueeze(1), new.low[..., -1:], new.high[..., -1:]
    given, low, high = ((part - scaler.offset) / scaler.size for part in rewards)
    reward = given.clamp(low, high)

    def residuals(outputs: Tensor) -> Tensor:
        # Until two rewards have differed, the outputs have no unit, and stand for their one value.
        if not likelihood.family:
            outputs = (outputs * (history.noise_std > 0).unsqueeze(2)).clamp(low, high)
        return scaler.size * likelihood.residuals(outputs.double(), reward[:, 0])

    before, after, *others = map(residuals, evidence.forecasts)
    before, after = before.mean(1), after.mean(1)
    trials = (weight.unsqueeze(1) * others[0].square()).sum(2) if others else trials
    # The product of the errors before and after learning these rows sums to the same as each
    # row's squared error in its turn, less the part that was the model's own uncertainty.
    return weight * before * after, trials, weight * before.square() * (reward == given)[:, 0]


def _with_noise(
    settings: Settings, loss: Loss, mean: Tensor, variance: Tensor
) -> tuple[Settings, Tensor, Tensor]:
    """Estimates the noise, or a click's or a count's base rate, and adds it to the settings.

    `mean` and `variance` are those of the rewards.

    Returns:
        The settings; the (runs, 1) pooled variance, of which priors are multiples; and each arm's
        (runs, outputs) σ². The last two are in the output's units.
    """
    assert settings.history and settings.scales
    history = settings.history
    constants, likelihood, unit = loss.constants, loss.likelihood, 1 / settings.scales.gain[..., -1]
    if likelihood.family:  # Its linearised rows carry their own noise.
        rows = history.record.plays.sum(1)[:, None, None]
        if link := likelihood.family.link:
            settings = settings._replace(base=link((rows * mean + 1) / (rows + 2)).to(loss.dtype))
        ones = torch.ones_like(history.record.rows)
        return settings, torch.full_like(variance, likelihood.gain**-2), ones
    pooled, own = record.find_noise(history.record, variance, constants)
    history = history._replace(noise_std=pooled.sqrt())
    pooled, own, least = (
        torch.where(variance > 0, part / unit**2, constants.first_noise**2)
        for part in (pooled, own, torch.minimum(pooled, variance))
    )
    stds = own.sqrt().to(loss.dtype), (constants.network_noise * least.sqrt()).to(loss.dtype)
    settings = settings._replace(noise_std=stds[0], network_noise_std=stds[1], history=history)
    return settings, pooled, own


def _with_prior(
    settings: Settings, draft: ExactSolver, pooled: Tensor, own: Tensor
) -> tuple[Settings, Tensor]:
    """Estimates the last layer's prior, and adds it and its posterior to the settings.

    The prior is found on the first network's features, and serves all the networks.

    Returns:
        The settings, and each arm's (runs, outputs) effective number of parameters.
    """
    assert settings.history and settings.prior
    constants, networks, hidden = draft.loss.constants, draft.networks, draft.hidden_width
    first, mean = slice(None, None, networks), None
    hidden_variance = record.find_hidden_variance(settings.history.record, constants)
    prior = settings.prior.with_hidden(hidden_variance * pooled)
    for step in range(steps := draft.steps_to_minimum):
        data = Condensed.of(draft.condensed(step, mean), own.sqrt().repeat_interleave(networks, 0))
        inputs, groups = data.select(first, hidden), priors.groups_of(data, hidden)
        prior = priors.find_prior(inputs, prior, groups[hidden:], pooled, constants)
        if not draft.loss.likelihood.family:
            prior = priors.allow_for_noisy_arms(prior, pooled, own, constants)
        posterior = priors.posterior(data, prior.repeated(networks), groups)
        mean = posterior.plain_mean().permute(0, 3, 1, 2) if step + 1 < steps else None
    trials = _trials(data.select(first), prior, groups, pooled, constants) if hidden else {}
    solution = Solution(draft, posterior, trials)
    return settings._replace(prior=prior, solution=solution), posterior.parameters()[first]


def _trials(
    data: Condensed, prior: priors.Prior, groups: Tensor, noise: Tensor, constants: Constants
) -> dict[str, Tensor]:
    """Returns the posterior mean under each candidate prior in `hidden_variances`.

    They are (runs, trials, outputs, width). The next refit scores them on the rows that come next.
    """
    variances = torch.cat([noise * v for v in constants.hidden_variances], 1)
    runs, count = variances.shape
    data = data.select(torch.arange(runs * count, device=noise.device) // count)
    prior = prior.repeated(count).with_hidden(variances.view(-1, 1))
    means = priors.posterior(data, prior, groups).plain_mean()
    return {"trials": means.view(runs, count, *means.shape[1:3])}


def _with_experience(
    settings: Settings, evidence: Evidence, parameters: Tensor, surprises: Tensor
) -> Settings:
    """Updates the `Experience`, from each arm's effective parameters and the new rows' errors."""
    assert settings.history
    history = settings.history
    plays, total = history.record.plays, history.record.plays.sum(1, keepdim=True)
    leverage = parameters.sum(1, keepdim=True).clamp(min=1) / total
    if (variance := evidence.variance) is not None:  # The count of parameters is then only rough.
        noise = _reward_noise(settings).gather(1, evidence.rows.arm[:, -variance.shape[1] :])
        leverage = leverage.fmax((variance / noise).quantile(0.5, 1, True))
    span = record.rewards_of(history.record, history.summary).span
    experience = Experience(
        ((parameters * plays).sum(1, keepdim=True) / total).clamp(min=1),
        leverage,
        history.experience.surprise + (surprises / span / span).sum(1, keepdim=True),
    )
    return settings._replace(history=history._replace(experience=experience))


def _reward_noise(settings: Settings) -> Tensor:
    """Returns the (runs, outputs) variance of each arm's rewards, in their own units."""
    assert settings.history and settings.scales
    history = settings.history
    if isinstance(std := settings.noise_std, Tensor):
        return (std * (1 / settings.scales.gain[..., -1])).square()
    errors, rows = (part.sum(1, keepdim=True) + 1 for part in history.record[:2])
    return (errors / rows).expand_as(history.record.rows)  # As if one more row had missed by 1.
