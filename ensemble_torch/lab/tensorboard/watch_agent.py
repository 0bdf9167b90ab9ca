"""Charts an agent's updates."""

import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ensemble_torch._arrays import Array
from ensemble_torch._kinds import Described
from ensemble_torch.lab.experiments.experiment import flatten
from ensemble_torch.lab.results.curves import MAX_BINS
from ensemble_torch.lab.tensorboard.watcher import Watcher
from ensemble_torch.online.agent import OnlineAgent
from ensemble_torch.online.arms import Arms
from ensemble_torch.online.saving import settings_of

# A point costs as much as several updates, so points thin out as a run grows.
_FEWEST_REWARDS, _MOST_REWARDS, _GROWTH = 10, 1000, 0.02
_LONGEST_SECONDS = 10.0
_CHARTED_ARMS = 20


class AgentWatcher(Watcher):
    """A listener that sums up the rewards since its previous point, each as often as its weight."""

    def __init__(self, agent: OnlineAgent, folder: Path) -> None:
        notes = {"agent.exploration_floor": agent.exploration_floor}
        super().__init__(agent, folder, flatten(_settings(agent), "agent."), notes)
        self._agent, self._is_started = agent, False
        self._begin_point()
        agent.listeners.append(self)

    def __call__(self, actions: Array, rewards: Array, weights: Array | None) -> None:
        if self._is_forked():
            return self._detach()
        counts = [1] * len(rewards) if weights is None else weights.tolist()
        for action, reward, count in zip(actions.tolist(), rewards.tolist(), counts, strict=True):
            self._plays[action] += count
            self._reward += count * reward
        self._rewards += len(rewards)
        self._step = self._agent.chooser.rewards
        if not self._is_started:
            with self._writing():
                self._folder.start(self._step - len(rewards))
                self._is_started = True
        is_late = time.perf_counter() - self._began > _LONGEST_SECONDS
        if self._is_started and (self._rewards >= self._due or is_late):
            with self._writing():
                self._write_point()

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the agent must not write into the original's charts.
        return _Deaf, ()

    def _begin_point(self) -> None:
        self._plays: Counter[int] = Counter()
        self._reward, self._rewards = 0.0, 0
        self._step = self._agent.chooser.rewards
        self._due = min(max(_FEWEST_REWARDS, _GROWTH * self._step), _MOST_REWARDS)
        self._began = time.perf_counter()

    def _write_point(self) -> None:
        if not self._rewards:
            return
        figures = {
            "reward": self._reward / self._plays.total(),
            "speed": self._rewards / (time.perf_counter() - self._began),
        }
        with suppress(ValueError):  # Training has diverged, which the agent itself reports.
            own = self._agent.diagnostics().items()
            figures |= {name: value for name, value in own if name.split("/")[0] != "rewards"}
        if arms := self._agent.input_parser.arms:
            figures |= _shares(arms, self._plays)
        actions = np.array(list(self._plays))
        width = int(actions.max()) // MAX_BINS + 1
        counts = np.bincount(actions // width, list(self._plays.values()))
        step, board = self._step, self._folder.board()
        self._begin_point()
        board.scalars(step, figures)
        board.actions(step, counts, width)


def _shares(arms: Arms, plays: Counter[int]) -> dict[str, float]:
    """Returns the first few arms' shares of the plays, and that of all the others together.

    An arm that has retired counts only if it had some of these plays.
    """
    current = sorted({*arms.held[arms.is_live].tolist(), *plays})
    shares, labels, total = {}, arms.labels, plays.total()
    for arm in current[:_CHARTED_ARMS]:
        # The index keeps apart two names that TensorBoard's tags would spell alike.
        label = arm if labels[arm] == arm else f"{arm}, {labels[arm]}"
        shares[f"share/{label}"] = plays[arm] / total
    if others := current[_CHARTED_ARMS:]:
        shares["other_arms"] = sum(plays[arm] for arm in others) / total
    return shares


class _Deaf:
    """Takes the watcher's place in a copy of the agent, and does nothing."""

    def __call__(self, *rows: Array | None) -> None:
        pass


def _settings(agent: OnlineAgent) -> dict[str, Any]:
    settings = {
        name: type(value).__name__ if isinstance(value, Described) else value
        for name, value in settings_of(agent.chooser.agent).items()
    }
    plain = {
        name: value for name, value in settings.items() if isinstance(value, int | float | str)
    }
    # The seed is text, because a fresh one has more digits than HParams keeps.
    return plain | {"seed": str(settings["seed"]), "features": agent.features}
