"""Sends a user's own loop to TensorBoard."""

import atexit
import json
import os
import time
import warnings
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import numpy as np

from ensemble_torch._arrays import Array
from ensemble_torch.heads import Head
from ensemble_torch.lab.results.curves import MAX_BINS
from ensemble_torch.lab.tensorboard.board import Board, wipe
from ensemble_torch.online.agent import OnlineAgent
from ensemble_torch.online.saving import settings_of
from ensemble_torch.solvers import Solver
from ensemble_torch.storage.files import PathLike

# A point costs as much as several updates, so points thin out as a run grows.
_FEWEST_REWARDS, _MOST_REWARDS, _GROWTH = 10, 1000, 0.02
_LONGEST_SECONDS = 10.0
_CHARTED_ARMS = 20


def watch(agent: OnlineAgent, logdir: PathLike) -> "Watcher":
    """Charts every later update of `agent` in `logdir`, without changing what the agent does.

    The last point is written when the program ends, or by the result's `close`, which a `with`
    block calls. A step is one reward, so the charts of a reloaded agent go on where it was saved.
    """
    if not isinstance(agent, OnlineAgent):
        raise ValueError(
            f"watch takes an EnsembleSampling or OnlineAgent and a folder, not {agent!r}"
        )
    return Watcher(agent, Path(logdir))


class Watcher:
    """A listener that sums up the rewards since its previous point."""

    def __init__(self, agent: OnlineAgent, folder: Path) -> None:
        self._agent, self._process = agent, os.getpid()
        settings, first_step = _settings(agent), agent._chooser.rewards + 1
        _claim(folder, settings, is_new=first_step == 1)
        self._board = Board(folder, first_step=first_step)
        self._board.settings({"agent": settings | {"exploration_floor": agent.exploration_floor}})
        self._begin_point()
        agent.listeners.append(self)
        atexit.register(self.close)

    def __call__(self, actions: Array, rewards: Array) -> None:
        if os.getpid() != self._process:  # A forked child must not write into its parent's file.
            return self._detach()
        self._actions.update(actions.tolist())
        self._reward += sum(rewards.tolist())
        self._rewards += len(rewards)
        self._step = self._agent._chooser.rewards
        if self._rewards >= self._due or time.perf_counter() - self._began > _LONGEST_SECONDS:
            self._write_point()

    def close(self) -> None:
        """Writes the last point and stops watching."""
        if self._rewards and os.getpid() == self._process:
            self._write_point()
        self._detach()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the agent must not write into the original's charts.
        return _Deaf, ()

    def _begin_point(self) -> None:
        self._actions: Counter[int] = Counter()
        self._reward, self._rewards = 0.0, 0
        self._step = self._agent._chooser.rewards
        self._due = min(max(_FEWEST_REWARDS, _GROWTH * self._step), _MOST_REWARDS)
        self._began = time.perf_counter()

    def _write_point(self) -> None:
        figures = {
            "reward": self._reward / self._rewards,
            "speed": self._rewards / (time.perf_counter() - self._began),
        }
        with suppress(ValueError):  # Training has diverged, which the agent itself reports.
            own = self._agent.diagnostics().items()
            figures |= {name: value for name, value in own if name.split("/")[0] != "rewards"}
        arms = self._agent._inputs.arms
        for arm, name in enumerate(arms.labels[:_CHARTED_ARMS] if arms else ()):
            label = (
                arm if name == arm else f"{arm}, {name}"
            )  # Two names may be spelled alike there.
            figures[f"share/{label}"] = self._actions[arm] / self._rewards
        actions = np.array(list(self._actions))
        width = int(actions.max()) // MAX_BINS + 1
        counts = np.bincount(actions // width, list(self._actions.values()))
        step = self._step
        self._begin_point()
        try:
            self._board.scalars(step, figures)
            self._board.actions(step, counts, width)
        except OSError as error:
            # The update has been learned. An error now would have the caller send it again.
            self._detach()
            warnings.warn(f"watching has stopped: {error}", RuntimeWarning, stacklevel=6)

    def _detach(self) -> None:
        # A new list, since the agent may be going through the old one.
        self._agent.listeners = [other for other in self._agent.listeners if other is not self]
        atexit.unregister(self.close)
        self._board.close()


class _Deaf:
    def __call__(self, actions: Array, rewards: Array) -> None:
        pass


def _claim(folder: Path, settings: dict[str, Any], is_new: bool) -> None:
    """Empties another agent's charts. TensorBoard would go on showing its settings and its tags."""
    folder.mkdir(parents=True, exist_ok=True)
    owner = folder / "agent.json"
    # A loaded agent also names the defaults that it took, so it may have more settings.
    if is_new or (owner.exists() and json.loads(owner.read_bytes()).items() - settings.items()):
        wipe(folder)
    owner.write_text(json.dumps(settings, sort_keys=True))


def _settings(agent: OnlineAgent) -> dict[str, Any]:
    settings = {
        name: type(value).__name__ if isinstance(value, Head | Solver) else value
        for name, value in settings_of(agent._agent).items()
    }
    return {
        name: value for name, value in settings.items() if isinstance(value, int | float | str)
    } | {
        "seed": str(settings["seed"]),  # A fresh seed has more digits than HParams keeps.
        "features": agent.features,
    }
