"""Notices when an ensemble can no longer be trusted."""

import math
import statistics
import sys
import warnings
from typing import cast

import numpy as np

from ensemble_torch import heads
from ensemble_torch._arrays import Array, as_array
from ensemble_torch.agents import Agent, ModelAgent
from ensemble_torch.agents.base import Sampler
from ensemble_torch.online.arms import Arms
from ensemble_torch.online.change import WINDOW, Change
from ensemble_torch.online.chooser import Chooser
from ensemble_torch.online.inputs import Log
from ensemble_torch.storage.state import Stateful

REMEDIES = {
    "training has diverged": ("lower the learning rate", "widen a prior that is too narrow"),
    "the ensemble has collapsed": (
        "raise prior_scale and perturbation_scale if you lowered them, or set forgetting for drift",
        "raise noise_std or leave it out, or widen the prior",
    ),
    "the agent explores without learning": (
        "lower prior_scale and perturbation_scale if you raised them",
        "lower noise_std or leave it out",
    ),
}
"""For any agent, and for one that was given `noise_std` or a prior."""
_SEARCHING = "searching"  # No trouble, but remembered with those that were found.
_Z_90 = 1.645
_HEAVY, _DISTINCT = 10, 3  # A row's weight, and the number of fractions that suggests means.
_MOST_JUDGED = 8 * WINDOW  # Rows of one batch.
_FADING = 0.98  # At each check, so that the coverage is that of about the last 800 rewards.


def remedy(trouble: str, user_units: bool) -> str:
    """Returns the advice for a trouble, with that for given settings first if they apply."""
    return "; or ".join(REMEDIES[trouble][: 1 + user_units][::-1])


class EnsembleWarning(UserWarning):
    """Warns that an ensemble has collapsed or diverged, or does not suit the rewards."""


class Health(Stateful):
    """Compares the members' predictions with rewards that they have not yet learned."""

    _saved = {
        "checks": "checks",
        "reward_moments": "moments",
        "largest_reward": "largest_reward",
        "warned": "warned",
        "covered": "covered",
        "change": "change",
        "heavy_rows": "heavy",
    }
    interval = 16
    """One row in this many is checked."""
    window = 16
    """Checks in each verdict."""
    patience = 500
    """Rewards before the members' spread is held against them."""

    def __init__(self, agent: Agent) -> None:
        self.user_units = self.has_doubt = self.may_search = False
        self.measures_noise = self.remembers = False
        if isinstance(agent, ModelAgent):
            loss, draws = agent.model.loss, agent.model.loss.randomness.draws
            self.user_units = agent.model.user_units or loss.noise_std is not None
            self.measures_noise = not (self.user_units or loss.likelihood.family)
            self.remembers = loss.retention == 1 and loss.likelihood.knows_mean
            self.has_doubt = agent.members > 1 or isinstance(agent, Sampler)
            is_inflated = max(draws.perturbation_scale, draws.prior_scale or 0) > 1
            self.may_search = not is_inflated and loss.retention == 1  # It must end.
        self.covered = 0.0, 0.0
        """Of the checks, faded: those whose reward was in the 90% predictive interval, and all."""
        self.checks: list[tuple[float, float, float]] = []
        """The error, the members' spread and the noise, at each check since the last verdict."""
        self.change = Change()
        self.heavy: tuple[float, list[float]] = 0.0, []
        """The heavy fractions' weight less that of heavy whole rewards, and a few fractions."""
        self.moments = 0.0, 0.0, 0.0
        """The rewards' weight, mean and sum of squared deviations."""
        self.largest_reward = 0.0
        self.warned: list[str] = []

    def note(self, reward: float, weight: float) -> None:
        """Adds a weighted reward to the running `moments`."""
        count, mean, squares = self.moments
        count, gap = count + weight, reward - mean
        mean += weight * gap / count
        self.moments = count, mean, squares + weight * gap * (reward - mean)

    def examine(self, chooser: Chooser, arms: Arms | None, log: Log) -> None:
        """Checks an online agent on those rows of a log that are due for a check."""
        first, agent = -(chooser.rewards + 1) % self.interval, chooser.agent
        is_plain = log.weights is None and self.moments[0] == chooser.rewards
        if (is_plain and first >= len(log.rewards)) or not isinstance(agent, ModelAgent):
            return
        stride = max(self.interval, len(log.rewards) // self.window)  # One verdict for a batch.
        due = slice(first, None, stride) if is_plain else self._due(log, chooser.rewards)
        members, (played, actions, rewards) = agent.model.acting, (part[due] for part in log[:3])
        if not ((likelihood := members.likelihood).knows_mean and len(rewards)):
            return
        outputs = members.predictor.outputs(members.embed_played(chooser.handed(played)))
        predictions, noise = as_array(members.to_reward(outputs))[0], float(members.noise_std)
        for row, action, reward in zip(predictions.swapaxes(0, 1), actions, rewards, strict=True):
            each = row[:, action if arms else 0].tolist()
            own = likelihood.noise_at(sum(each) / len(each), noise)
            warn(self.check(each, float(reward), own))
            if arms and likelihood.squared_error:
                warn(self._check_untried(row, arms, noise))
            if self.is_between_windows:
                warn(self.check_weights(bool(agent.model.solver.stepping.has_strayed())))

    def look_for_change(self, chooser: Chooser, log: Log) -> None:
        """Hands a log's rewards to `change`, with a low forecast of each."""
        members, rows = cast(ModelAgent, chooser.agent).model.acting, len(log.rewards)
        log = log.only(np.linspace(0, rows - 1, min(rows, _MOST_JUDGED)).astype(int))
        for start in range(0, len(log.rewards), WINDOW):
            played, actions, rewards, weights, _ = log.only(np.s_[start : start + WINDOW])
            outputs = members.predictor.outputs(members.embed_played(chooser.tensor(played[None])))
            arm = chooser.tensor(actions[None] * (outputs.shape[3] > 1))
            each = as_array(members.to_reward(heads.played(outputs, arm)))[0]
            if not np.isfinite(each).all():  # Training has diverged, which `check` reports.
                return
            low = each.mean(0) - 2 * each.std(0)
            self.change.add(np.c_[low, rewards, weights])

    def warn_of_change(self, rewards: int) -> None:
        """Names a `forgetting` that would remember about a tenth of this many rewards."""
        sign = "they have stayed below both their earlier level and the members' forecasts"
        share = float(f"{min(10 / rewards, 0.05):.1g}")
        advice = f"build the agent with forgetting={share:g}, so that old rows fade"
        warn(self._once("the rewards have changed", sign, advice))

    def look_for_means(self, rewards: Array, weights: Array) -> None:
        """Warns if heavy rows seem to hold the means of their rewards, and not equal rewards."""
        is_heavy, is_fraction = weights >= _HEAVY, rewards % 1 != 0
        excess = self.heavy[0] + float(weights[is_heavy] @ (2.0 * is_fraction[is_heavy] - 1))
        distinct = np.union1d(self.heavy[1], rewards[is_heavy & is_fraction])[:_DISTINCT]
        self.heavy = excess, distinct.tolist()
        if self.measures_noise and excess > 0 and len(distinct) == _DISTINCT:
            sign = "a weight counts as that many equal rewards, so means make intervals too narrow"
            advice = (
                'pass likelihood="bernoulli" for click rates, or the noise_std of a single reward. '
                "If each row's rewards really were equal, nothing is wrong"
            )
            warn(self._once("the weighted rows look like means", sign, advice))

    def check(self, members: list[float], reward: float, noise_std: float) -> str | None:
        """Takes the members' predictions, and the noise that the model allows for.

        It returns a message the first time that it finds each kind of trouble.
        """
        self.largest_reward = max(self.largest_reward, abs(reward))
        if not all(map(math.isfinite, members)):
            return self._once("training has diverged", "predictions are not finite")
        mean = sum(members) / len(members)
        spread = math.dist(members, [mean] * len(members)) / math.sqrt(len(members))
        self.checks.append((abs(reward - mean), spread, noise_std))
        is_inside = abs(reward - mean) <= _Z_90 * math.hypot(spread, noise_std)
        inside, checked = (_FADING * total for total in self.covered)
        self.covered = inside + is_inside, checked + 1
        return self._judge(max(map(abs, members))) if len(self.checks) >= self.window else None

    def conclude(self) -> None:
        """Judges a run that ends before its window is full, if a median can be trusted."""
        if len(self.checks) >= self.window // 3:
            self._judge(0.0)

    @property
    def is_between_windows(self) -> bool:
        """Whether a verdict has just been given, and no check has been made since."""
        return not self.checks

    def _due(self, log: Log, rows: int) -> Array:
        """Picks rows in proportion to their weights, about as many as if they had none."""
        weights = np.ones(len(log.rewards)) if log.weights is None else log.weights
        ends = (before := self.moments[0]) + weights.cumsum()
        # A stride of a whole number of rows could meet only the clicks of a log that alternates.
        stride = ends[-1] / (rows + len(ends)) * (self.interval + 0.618)
        stride = max(stride, weights.sum() / self.window)
        marks = np.arange(math.ceil(before / stride), math.ceil(ends[-1] / stride)) * stride
        return np.searchsorted(ends, marks).clip(max=len(ends) - 1)

    def _check_untried(self, predictions: Array, arms: Arms, noise_std: float) -> str | None:
        """Checks that (members, arms) predictions differ for the arms that were hardly tried.

        Members that agree on every arm were meant to be one model, and pass.
        """
        untried = (np.array(arms.plays)[arms.held] <= 2) & arms.is_live
        if self.moments[0] < 3 * self.interval or not (
            untried.any() and np.ptp(predictions, 0).any()
        ):
            return None
        if predictions[:, untried].std(0).max() >= noise_std / 30:
            return None
        sign = "the members agree even about arms that have hardly been tried"
        return self._once("the ensemble has collapsed", sign)

    def check_weights(self, strayed: bool) -> str | None:
        """Returns a message the first time that the weights have `strayed` from their prior."""
        sign = "the weights are far outside their prior"
        return self._once("training has diverged", sign) if strayed else None

    def _judge(self, prediction: float) -> str | None:
        _, spread, noise = map(statistics.median, zip(*self.checks, strict=True))
        surprise = statistics.median(e / max(math.hypot(s, n), 1e-300) for e, s, n in self.checks)
        (count, _, squares), self.checks = self.moments, []
        variation = math.sqrt(squares / count) if count >= self.patience else 0
        if prediction > 1e4 * (self.largest_reward or math.inf) and prediction > 1e4 * noise:
            return self._once("training has diverged", "predictions dwarf the rewards")
        # Networks that fit a noise which was given as far too small differ, but not by enough.
        inside, checked = self.covered
        is_narrow = self.user_units and checked > 2 * self.window and inside < 0.4 * checked
        if (surprise > 6 or is_narrow) and self.has_doubt:
            sign = "members agree, yet errors are far beyond their spread"
            return self._once("the ensemble has collapsed", sign)
        # Doubt that long stays far above the noise is the prior's: it expects rewards yet to come.
        if spread > 5 * noise and self.may_search and _SEARCHING not in self.warned:
            self.warned.append(_SEARCHING)
        is_swamped = 0 < variation < min(2 * spread, math.hypot(spread, noise) / 3)
        if is_swamped and _SEARCHING not in self.warned:
            sign = "the members' spread swamps all the variation in the rewards"
            return self._once("the agent explores without learning", sign)
        return None

    def _once(self, trouble: str, sign: str, advice: str = "") -> str | None:
        if trouble in self.warned:
            return None
        self.warned.append(trouble)
        return f"{trouble}: {sign}. To mend it, {advice or remedy(trouble, self.user_units)}."


def warn(message: str | None) -> None:
    """Gives any message as an `EnsembleWarning`, at the first caller outside this package."""
    if message is None:
        return
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("ensemble_torch."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, EnsembleWarning, stacklevel=level)
