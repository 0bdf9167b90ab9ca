"""Charts an agent's updates."""

import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ensemble_torch._arrays import Array
from ensemble_torch._kinds import Described
from ensemble_torch.lab.results.curves import MAX_BINS
from ensemble_torch.lab.tensorboard.watcher import Watcher
from ensemble_torch.online.agent import OnlineAgent
from ensemble_torch.online.saving import settings_of

# A point costs as much as several updates, so points thin out as a run grows.
_FEWEST_REWARDS, _MOST_REWARDS, _GROWTH = 10, 1000, 0.02
_LONGEST_SECONDS = 10.0
_CHARTED_ARMS = 20


class AgentWatcher(Watcher):
    """A listener that sums up the rewards since its previous point."""

    def __init__(self, agent: OnlineAgent, folder: Path) -> None:
        self._agent, settings = agent, _settings(agent)
        super().__init__(agent, folder, settings, agent.chooser.rewards + 1)
        self._board.settings({"agent": settings | {"exploration_floor": agent.exploration_floor}})
        self._begin_point()
        agent.listeners.append(self)

    def __call__(self, actions: Array, rewards: Array) -> None:
        if self._is_forked():
            return self._detach()
        self._actions.update(actions.tolist())
        self._reward += sum(rewards.tolist())
        self._rewards += len(rewards)
        self._step = self._agent.chooser.rewards
        if self._rewards >= self._due or time.perf_counter() - self._began > _LONGEST_SECONDS:
            self._write_point()

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the agent must not write into the original's charts.
        return _Deaf, ()

    def _begin_point(self) -> None:
        self._actions: Counter[int] = Counter()
        self._reward, self._rewards = 0.0, 0
        self._step = self._agent.chooser.rewards
        self._due = min(max(_FEWEST_REWARDS, _GROWTH * self._step), _MOST_REWARDS)
        self._began = time.perf_counter()

    def _write_point(self) -> None:
        if not self._rewards:
            return
        figures = {
            "reward": self._reward / self._rewards,
            "speed": self._rewards / (time.perf_counter() - self._began),
        }
        with suppress(ValueError):  # Training has diverged, which the agent itself reports.
            own = self._agent.diagnostics().items()
            figures |= {name: value for name, value in own if name.split("/")[0] != "rewards"}
        arms = self._agent.input_parser.arms
        for arm, name in enumerate(arms.labels[:_CHARTED_ARMS] if arms else ()):
            # The index keeps apart two names that TensorBoard's tags would spell alike.
            label = arm if name == arm else f"{arm}, {name}"
            figures[f"share/{label}"] = self._actions[arm] / self._rewards
        actions = np.array(list(self._actions))
        width = int(actions.max()) // MAX_BINS + 1
        counts = np.bincount(actions // width, list(self._actions.values()))
        step = self._step
        self._begin_point()
        with self._writing() as board:
            board.scalars(step, figures)
            board.actions(step, counts, width)


class _Deaf:
    """Takes the watcher's place in a copy of the agent, and does nothing."""

    def __call__(self, actions: Array, rewards: Array) -> None:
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
