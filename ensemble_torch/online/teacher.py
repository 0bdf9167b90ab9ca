"""Hands checked rewards to an agent, and counts them."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from ensemble_torch._arrays import as_array
from ensemble_torch.agents import ModelAgent
from ensemble_torch.online.change import ALARM, WINDOW
from ensemble_torch.online.chooser import Chooser
from ensemble_torch.online.health import Health
from ensemble_torch.online.inputs import Inputs, Log

_LIGHTEST = 1e-30  # A smaller weight counts as 0, as it would in float32.


class Teacher:
    """Teaches an agent each log of rewards, in steps between which other threads may act.

    `begin` and `finish` change what acting reads. The work that `begin` returns does not.
    """

    def __init__(self, chooser: Chooser, inputs: Inputs) -> None:
        agent: Any = chooser.agent
        self.chooser, self.inputs, self.agent, self.health = chooser, inputs, agent, Health(agent)
        learn, fit = (agent.shortcut(name).__func__ for name in ("learn_batch", "fit_batch"))
        self.has_only_a_model = learn is ModelAgent.learn_batch and fit is ModelAgent.fit_batch
        """Whether all that the agent learns is in its `model`."""
        has_family = isinstance(agent, ModelAgent) and agent.model.loss.likelihood.family
        self.may_refuse = bool(inputs.layouts or has_family)
        """Whether a user's module or likelihood may refuse a row."""
        self.waiting: list[Log] = []
        self.waiting_rows = 0
        self.perturbations = np.empty(0, int), np.empty((0, getattr(agent, "members", 0)))
        """The latest log's (rows,) actions and (rows, members) perturbations, in units of σ."""

    def weighed(self, log: Log) -> Log:
        """Drops rows without weight and weights that are all 1, and refuses any to no effect."""
        assert log.weights is not None
        if np.all((log := log.only(log.weights > _LIGHTEST)).weights == 1):
            return log._replace(weights=None)
        if not self.has_only_a_model:
            raise ValueError(f"the agent {type(self.agent).__name__} cannot weigh rows")
        if not self.agent.model.solver.weighs_rows:
            raise ValueError(
                "this agent's solver cannot weigh rows; one that heeds rows.weight and rows.share "
                "says so with weighs_rows = True"
            )
        return log

    def begin(self, log: Log, converge: bool) -> Callable[[], None] | None:
        """Starts to learn a log, and returns the rest of the work, if there is any."""
        if not len((log := self._of_held_arms(log)).rewards):
            return None
        if self.may_refuse:
            self._require_learnable(log)
        self.inputs.keep_columns()
        if not (converge or self._is_stale(log)):
            self.health.examine(self.chooser, self.inputs.arms, log)
        if self.has_only_a_model:
            return self._teach_model(log, converge)
        teach = self.agent.shortcut("fit_batch" if converge else "learn_batch")
        teach(*[self.chooser.tensor(part[None]) for part in log[:3]])
        return None

    def finish(self, log: Log, converge: bool) -> None:
        """Counts a log that has been learned."""
        arms = self.inputs.arms
        if len(log.rewards) > 1 and not converge and self._is_stale(own := self._of_held_arms(log)):
            self.health.examine(self.chooser, arms, own)
        self.chooser.rewards += len(log.rewards)
        for row, reward in enumerate(log.rewards.tolist()):
            weight = 1.0 if log.weights is None else log.weights.item(row)
            self.health.note(reward, weight)
            if arms:
                arms.rewards[arm := log.actions.item(row)] += 1
                arms.plays[arm] += weight
        if log.weights is not None:
            self.health.look_for_means(log.rewards, log.weights)
        # Rows are judged after learning, so that what the members can take in is no change.
        if self.health.remembers and len(log.rewards) and not converge:
            self.waiting.append(log)
            self.waiting_rows += len(log.rewards)
            if self.waiting_rows >= WINDOW or log.weights is not None:
                self.look_for_change()
        if self.health.change.evidence >= ALARM:
            self.health.warn_of_change(self.chooser.rewards)

    def look_for_change(self) -> None:
        """Has the `waiting` rows checked, together, since a forecast for each would slow a step."""
        logs, self.waiting, self.waiting_rows = self.waiting, [], 0
        if logs:
            played, actions, rewards, weights, _ = zip(*logs, strict=True)
            log = Log(*map(np.concatenate, (played, actions, rewards)))
            # A log with weights is never left waiting, so only the last can have any.
            last = np.empty(0) if weights[-1] is None else weights[-1]
            log = log._replace(weights=np.r_[np.ones(len(log.rewards) - len(last)), last])
            self.health.look_for_change(self.chooser, self._of_held_arms(log))

    def _of_held_arms(self, log: Log) -> Log:
        """Returns what the model gets. A late reward for an arm that it has freed only counts."""
        if not ((arms := self.inputs.arms) and arms.freed):
            return log
        log = log.only(np.isin(log.actions, arms.held))
        return log._replace(actions=np.searchsorted(arms.held, log.actions))

    def _is_stale(self, log: Log) -> bool:
        """Returns whether the members know too little to be judged on a log before learning it."""
        return len(log.rewards) > Health.interval and len(log.rewards) > self.chooser.rewards

    def _teach_model(self, log: Log, converge: bool) -> Callable[[], None] | None:
        """Hands a log to the model, with perturbations that can afterwards be read."""
        model, (played, arms, rewards, weights, noise) = self.agent.model, log
        # A row of weight w has the noise σ/√w, and the model takes perturbations in units of that.
        root = None if weights is None else np.sqrt(weights)[:, None]
        if noise is None:
            noise = model.loss.randomness.noise(len(rewards), as_array=True)
        else:
            noise = noise[None] * (1 if root is None else root)
        self.perturbations = arms, noise[0] if root is None else noise[0] / root
        rows: list[Any] = [played[None], arms[None], rewards[None], noise, None]
        if converge or weights is not None or len(rewards) > 1 or not model.takes_arrays:
            rows[4] = weights if weights is None else weights[None]
            rows = [part if part is None else self.chooser.tensor(part) for part in rows]
        return self.agent.learn_batch(*rows, converge, threading.active_count() > 1)

    def _require_learnable(self, log: Log) -> None:
        """Refuses rows that the user's code refuses, which in replay would fail every update."""
        members, tensor = self.agent.model.acting, self.chooser.tensor
        if not all(layout.is_real.all() for layout in self.inputs.layouts.values()):
            try:
                members.outputs(tensor(log.played[None]))
            except (IndexError, RuntimeError) as error:
                raise ValueError(f"the module cannot take this x: {error}") from error
        if (family := members.likelihood.family) and not family.mean:
            # The function may be defined only where the module's outputs lie, so it gets one.
            own = members.to_reward(members.outputs(tensor(log.played[None, :1]))).flatten()[0]
            try:
                losses = family.nll(own.repeat(len(log.rewards)), tensor(log.rewards.copy()))
            except RuntimeError as error:
                raise ValueError(f"the likelihood refuses these rewards: {error}") from error
            if not losses.isfinite().all():
                wrong = log.rewards[~as_array(losses.isfinite())][0]
                raise ValueError(f"the likelihood is not finite for a reward of {wrong:g}")
