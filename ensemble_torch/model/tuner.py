"""The refit of a model that finds its own settings."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from ensemble_torch.data import Rows
from ensemble_torch.heads import Weights, played
from ensemble_torch.model.likelihoods import Weighted
from ensemble_torch.model.loss import Loss, widen
from ensemble_torch.model.scaler import FollowingScaler
from ensemble_torch.model.solvers.base import Solver
from ensemble_torch.model.solvers.buffer import Buffer
from ensemble_torch.model.solvers.exact import ExactSolver, played_outputs
from ensemble_torch.model.solvers.last_layer import LastLayer
from ensemble_torch.model.tuning import priors, record, scales
from ensemble_torch.model.tuning.evidence import Evidence
from ensemble_torch.model.tuning.exploration import Experience, Rewards, find_exploration
from ensemble_torch.storage.state import Stateful

_LATEST = 256  # Rows on which the members' spread is measured.


class Tuner(Stateful):
    """Holds what `tuning` has found, and puts it into the loss and the solver at each refit.

    `unseen` has the rows since the last refit, and `former` the weights as they were then. The
    `noise` is (runs, 1), in reward units. `exploration` follows from the rest.
    """

    _saved = {name: name for name in ("unseen", "former", "summary", "record", "prior", "noise")}
    _saved |= {"experience": "experience"}

    def __init__(self, loss: Loss, solver: Solver) -> None:
        assert loss.tuning is not None and isinstance(loss.scaler, FollowingScaler)
        self.loss, self.solver, self.scaler, self.constants = loss, solver, loss.scaler, loss.tuning
        zeros = self.scaler.offset.new_zeros(loss.runs, loss.head.outputs)
        self.unseen = Buffer()
        self.former: Weights = {}
        self.summary = scales.Summary.empty(self.scaler.scales.gain)
        self.record = record.Record.empty(zeros, self.constants)
        self.prior = priors.Prior(*zeros.new_full((2, loss.runs, 3), self.constants.deviations**-2))
        self.noise = zeros[:, :1]
        self.experience = Experience(self.noise + 1, self.noise + 1, self.noise)
        self.restored()

    def restored(self) -> None:
        codes = scales.find_codes(self.summary, self.scaler.scales, self.constants)
        # A few rows may understate a column's scale many times over. A rate would then be
        # extrapolated to its bound, so it is followed for one deviation for each row.
        is_rate = self.loss.likelihood.bounds[0] > -math.inf
        rows = self.record.plays.sum(1)[:, None, None]
        self.scaler.limit_questions(codes, rows if is_rate else math.inf)
        known = self.experience, self.record, self.summary, self._reward_noise()
        self.exploration = find_exploration(*known, self.constants)

    def refit(self, count: int) -> None:
        """After `count` rows in all."""
        loss, constants, (table, arm, noise) = self.loss, self.constants, self.unseen.rows
        self.unseen.rows = ()

        # Find the scales.
        self.summary = scales.summarise(self.summary, table, loss.retention, constants)
        remembered = min(count, scales.horizon(loss.retention, constants.negligible))
        found, variance = scales.find_scales(self.summary, remembered, constants)
        found = scales.share_scales(found, loss.head._channels)

        # Measure the model, in its old scales, on the rows that the last refit had not seen.
        reward, rows = table[..., -1], self.scaler.stored_rows(table, arm, noise)
        errors, trials, surprises = self._errors(rows, found.low[..., -1], found.high[..., -1])
        self.record = record.review(
            self.record, arm, reward, errors, trials, found, loss.retention, constants
        )

        # Put the scales and the noise into the loss, and let the solver follow.
        self.scaler.follow(found, columns_too=self.solver.can_rescale())
        pooled, own = self._set_likelihood(found.centre[..., -1:], variance)
        self.solver.refit(rows := self.scaler.stored_rows(table, arm, noise))

        # Find the last layer's prior, and draw the members again.
        if isinstance(self.solver, ExactSolver):
            parameters = self._redraw(self.solver, pooled, own)
        else:
            parameters = torch.full_like(own, constants.assumed_parameters)
            self.former = {name: w.detach().clone() for name, w in self.solver.weights.items()}

        # Find how far `act` is to explore.
        self.experience = self._experience(rows, parameters, surprises)
        self.restored()

    def add_arms(self, count: int) -> None:
        """Follows the solver, which has gained them."""
        loss, fresh = self.loss, self.noise.new_zeros(self.loss.runs, count)
        added = record.Record.empty(fresh, self.constants)._replace(trials=fresh[:, :0])
        self.record = record.Record(*map(_side_by_side, zip(self.record, added, strict=True)))
        if isinstance(std := loss.likelihood.std, Tensor):
            loss.likelihood.std = _side_by_side([std, std.amin(1, True).expand_as(fresh)])
        wider = self.solver.weights
        if isinstance(self.solver, ExactSolver):
            mean, candidates = self.solver.mean(), self.record.trials.shape[1]
            first = mean[:: self.solver.networks].expand(-1, candidates, -1, -1)
            wider = {"mean": mean, "trials": first}
        self.former = widen(self.former, wider)
        self.restored()

    def diagnostics(self) -> dict[str, Tensor]:
        figures = {}
        if self.scaler.scales_rewards:
            values, weights = self.summary.values[..., -1], self.summary.weights[..., -1]
            low, high = self.scaler.scales.low[..., -1], self.scaler.scales.high[..., -1]
            clipped = (weights * (values != values.clamp(low, high))).sum(1)
            figures = {"noise_std": self.noise[:, 0], "rewards_clipped": clipped}
        if isinstance(self.solver, ExactSolver) and self.solver.hidden_width:
            own = self.prior.own[:, priors.INPUTS :]
            figures["network_share"] = own[:, -1] / own.sum(1)
        return figures

    def _errors(self, rows: Rows, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The (runs, rows) squared errors that are noise, their (runs, candidates) sums for each
        trial, and the (runs, rows) whole squared errors, in which an outlier has 0.

        Rewards and forecasts are both held within the rewards' new (runs, 1) limits, so that one
        row with a far-off input does not decide.
        """
        assert rows.raw is not None
        solver, unit, reward = self.solver, self.scaler.unit(), rows.raw[..., -1]
        errors, trials = torch.zeros_like(reward), torch.zeros_like(self.record.trials)
        if not self.former:
            return errors, trials, errors
        reward, low, high = ((r - self.scaler.offset[:, 0]) / unit for r in (reward, low, high))
        rows = rows._replace(reward=reward.clamp(low, high))
        is_tame = rows.reward == reward

        # Until two rewards have differed, the outputs have no unit, and stand for their one value.
        has_unit = (self.noise > 0).unsqueeze(2)

        def misses(outputs: Tensor) -> Tensor:
            if isinstance(likelihood := self.loss.likelihood, Weighted):
                return likelihood.misses(outputs.double(), rows.reward)
            forecasts = (has_unit * outputs).clamp(low[..., None], high[..., None])
            return unit[..., None] * (rows.reward.unsqueeze(1) - forecasts)

        if not isinstance(solver, ExactSolver):
            outputs = played(self.loss.head.forward(self.former, rows.x), rows.arm)
            errors = misses(outputs).mean(1).square()
            return errors, trials, errors * is_tame
        phi, arm, first = solver.features(rows.x), solver.stacked(rows.arm), solver.networks
        before, after = (
            misses(played_outputs(weights, phi, arm).view(len(reward), first, -1)).mean(1)
            for weights in (self.former["mean"], solver.mean())
        )
        if "trials" in self.former:
            trials = misses(played_outputs(self.former["trials"], phi[::first], rows.arm))
            trials = trials.square().sum(2)
        # The product of the errors before and after learning these rows sums to the same as each
        # row's squared error in its turn, less the part that was the model's own doubt.
        return before * after, trials, before.square() * is_tame

    def _set_likelihood(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """In the output's units: the variance that priors are multiples of, and each arm's σ²."""
        likelihood, constants, unit = self.loss.likelihood, self.constants, self.scaler.unit()
        networks = self.solver.network_likelihood if isinstance(self.solver, LastLayer) else None
        if isinstance(likelihood, Weighted):  # Its linearised rows carry their own noise.
            rows = self.record.plays.sum(1)[:, None, None]
            if link := likelihood.family.link:
                likelihood.base = link((rows * mean + 1) / (rows + 2)).to(self.loss.dtype)
            if isinstance(networks, Weighted):
                networks.base = likelihood.base
            return torch.full_like(variance, likelihood.gain**-2), torch.ones_like(self.record.rows)
        pooled, own = record.find_noise(self.record, variance, constants)
        self.noise = pooled.sqrt()
        pooled, own, least = (
            torch.where(variance > 0, part / unit**2, constants.first_noise**2)
            for part in (pooled, own, torch.minimum(pooled, variance))
        )
        likelihood.std = own.sqrt().to(self.loss.dtype)
        if networks is not None:
            networks.std = (constants.network_noise * least.sqrt()).to(self.loss.dtype)
        return pooled, own

    def _redraw(self, solver: ExactSolver, pooled: Tensor, own: Tensor) -> Tensor:
        """The first network's rows give the prior for all. It returns each arm's parameters."""
        constants, networks = self.constants, solver.networks
        self.prior = self.prior.with_hidden(record.find_trust(self.record, constants) * pooled)
        first, hidden = slice(None, None, networks), solver.hidden_width
        for step in range(solver.steps_to_minimum):
            blocks, repeats = solver.condensed(step)
            evidence = Evidence.of(blocks, own.sqrt().repeat_interleave(networks, 0))
            inputs, groups = evidence.select(first, hidden), solver.groups(evidence.mean.shape[1])
            found = priors.find_prior(inputs, self.prior, groups[hidden:], pooled, constants)
            self.prior = (
                found if solver.weighted else priors.with_room(found, pooled, own, constants)
            )
            posterior = priors.posterior(evidence, self.prior.repeated(networks), groups)
            solver.redraw(posterior, repeats)

        self.former = {"mean": solver.mean()}
        if hidden:
            self.former["trials"] = self._trials(evidence.select(first), groups, pooled)
        return posterior.parameters()[first]

    def _experience(self, rows: Rows, parameters: Tensor, surprises: Tensor) -> Experience:
        """With the new rows, their squared errors, and each arm's (runs, outputs) parameters."""
        solver, plays = self.solver, self.record.plays
        total = plays.sum(1, keepdim=True)
        leverage = parameters.sum(1, keepdim=True).clamp(min=1) / total
        if not isinstance(solver, ExactSolver) or solver.weighted:  # The count is then only rough.
            x, arm = rows.x[:, -_LATEST:], rows.arm[:, -_LATEST:]
            outputs = self.loss.likelihood.mean(played(solver.outputs(x), arm).double())
            variance = self.scaler.to_reward(outputs).var(1, correction=0)
            measured = (variance / self._reward_noise().gather(1, arm)).quantile(0.5, 1, True)
            leverage = leverage.fmax(measured)
        span = Rewards.of(self.record, self.summary).span
        return Experience(
            ((parameters * plays).sum(1, keepdim=True) / total).clamp(min=1),
            leverage,
            self.experience.surprise + (surprises / span / span).sum(1, keepdim=True),
        )

    def _reward_noise(self) -> Tensor:
        """(runs, outputs): the variance of each arm's rewards, in their own units."""
        if isinstance(std := self.loss.likelihood.std, Tensor):
            return (std * self.scaler.unit()).square()
        errors, rows = (part.sum(1, keepdim=True) + 1 for part in self.record[:2])
        return (errors / rows).expand_as(self.record.rows)  # As if one more row had missed by 1.

    def _trials(self, evidence: Evidence, groups: Tensor, noise: Tensor) -> Tensor:
        """(runs, candidates, outputs, width): the means with each of the `hidden_variances`."""
        variances = torch.cat([noise * v for v in self.constants.hidden_variances], 1)
        runs, count = variances.shape
        evidence = evidence.select(torch.arange(runs * count, device=noise.device) // count)
        prior = self.prior.repeated(count).with_hidden(variances.view(-1, 1))
        means = evidence.uncentre(torch.add(*priors.posterior(evidence, prior, groups).mean()))
        return means.view(runs, count, *means.shape[1:3])


def _side_by_side(parts: Iterable[Tensor]) -> Tensor:
    return torch.cat([*parts], 1)
