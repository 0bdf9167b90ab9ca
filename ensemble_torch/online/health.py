"""Notices when an ensemble can no longer be trusted."""

import math
import statistics
import sys
import warnings

import numpy as np

from ensemble_torch._arrays import Array, as_array
from ensemble_torch.agents import Agent, ModelAgent
from ensemble_torch.agents.base import Sampler
from ensemble_torch.online.arms import Arms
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
_FADING = 0.98  # At each check, so that the coverage is that of about the last 800 rewards.


def remedy(trouble: str, user_units: bool) -> str:
    """Returns the advice for a trouble, with that for given settings first if they apply."""
    return "; or ".join(REMEDIES[trouble][: 1 + user_units][::-1])


class EnsembleWarning(UserWarning):
    """Warns that an ensemble has collapsed, explores without learning, or has diverged."""


class Health(Stateful):
    """Compares the members' predictions with rewards that they have not yet learned."""

    _saved = {
        "checks": "checks",
        "reward_moments": "moments",
        "largest_reward": "largest_reward",
        "warned": "warned",
        "covered": "covered",
    }
    interval = 16
    """One row in this many is checked."""
    window = 16
    """Checks in each verdict."""
    patience = 500
    """Rewards before the members' spread is held against them."""

    def __init__(self, agent: Agent) -> None:
        self.user_units = self.has_doubt = self.may_search = False
        if isinstance(agent, ModelAgent):
            draws, self.user_units = agent.model.loss.randomness.draws, agent.model.user_units
            self.has_doubt = agent.members > 1 or isinstance(agent, Sampler)
            is_inflated = max(draws.perturbation_scale, draws.prior_scale or 0) > 1
            self.may_search = not is_inflated and agent.model.loss.retention == 1  # It must end.
        self.covered = 0.0, 0.0
        """Of the checks, faded: those whose reward was in the 90% predictive interval, and all."""
        self.checks: list[tuple[float, float, float]] = []
        """The error, the members' spread and the noise, at each check since the last verdict."""
        self.moments = 0, 0.0, 0.0
        """The rewards' count, mean and sum of squared deviations."""
        self.largest_reward = 0.0
        self.warned: list[str] = []

    def note(self, rewards: list[float], stands_for: int = 1) -> None:
        """Adds rewards to the running `moments`, each as often as it `stands_for`."""
        count, mean, squares = self.moments
        for reward in rewards:
            count, gap = count + stands_for, reward - mean
            mean += stands_for * gap / count
            squares += stands_for * gap * (reward - mean)
        self.moments = count, mean, squares

    def examine(self, chooser: Chooser, arms: Arms | None, log: Log) -> None:
        """Checks an online agent on those rows of a log that are due for a check."""
        first, agent = -(chooser.rewards + 1) % self.interval, chooser.agent
        if first >= len(log.rewards) or not isinstance(agent, ModelAgent):
            return
        members, (played, actions, rewards, weights, _) = agent.model.acting, log
        if not (likelihood := members.likelihood).knows_mean:
            return
        stride = max(self.interval, len(rewards) // self.window)  # One verdict for a batch.
        played, actions, rewards = (part[first::stride] for part in (played, actions, rewards))
        row_weights = [1.0] * len(rewards) if weights is None else weights[first::stride].tolist()
        outputs = members.predictor.outputs(members.embed_played(chooser.handed(played)))
        predictions, noise = as_array(members.to_reward(outputs))[0], float(members.noise_std)
        checked = zip(predictions.swapaxes(0, 1), actions, rewards, row_weights, strict=True)
        for row, action, reward, weight in checked:
            each = row[:, action if arms else 0].tolist()
            own = likelihood.noise_at(sum(each) / len(each), noise)
            warn(self.check(each, float(reward), own, weight))
            if arms and likelihood.squared_error:
                warn(self._check_untried(row, arms, noise))
            if self.is_between_windows:
                warn(self.check_weights(bool(agent.model.solver.stepping.has_strayed())))

    def check(
        self, members: list[float], reward: float, noise_std: float, weight: float = 1.0
    ) -> str | None:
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
        self.covered = inside + weight * is_inside, checked + weight
        return self._judge(max(map(abs, members))) if len(self.checks) >= self.window else None

    def conclude(self) -> None:
        """Judges a run that ends before its window is full, if a median can be trusted."""
        if len(self.checks) >= self.window // 3:
            self._judge(0.0)

    @property
    def is_between_windows(self) -> bool:
        """Whether a verdict has just been given, and no check has been made since."""
        return not self.checks

    def _check_untried(self, predictions: Array, arms: Arms, noise_std: float) -> str | None:
        """Checks that (members, arms) predictions differ for the arms that were hardly tried.

        Members that agree on every arm were meant to be one model, and pass.
        """
        untried = (np.array(arms.rewards)[arms.held] <= 2) & arms.is_live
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
        if surprise > 6 and self.has_doubt:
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

    def _once(self, trouble: str, sign: str) -> str | None:
        if trouble in self.warned:
            return None
        self.warned.append(trouble)
        return f"{trouble}: {sign}. To mend it, {remedy(trouble, self.user_units)}."


def warn(message: str | None) -> None:
    """Gives any message as an `EnsembleWarning`, at the first caller outside this package."""
    if message is None:
        return
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("ensemble_torch."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, EnsembleWarning, stacklevel=level)
