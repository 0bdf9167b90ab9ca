"""The one interaction loop."""

import copy
import math
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor

from ensemble_torch import _checks, _modes
from ensemble_torch.agents.base import Agent
from ensemble_torch.data import Task
from ensemble_torch.environments.base import Environment, Round
from ensemble_torch.storage.state import Stateful
from ensemble_torch.streams import Streams

if TYPE_CHECKING:
    import pandas as pd

MAX_POINTS = 200
"""About this many steps of a curve are kept, however long the run."""


class Playable(Protocol):
    """An `Agent`, or an `OnlineAgent`, which gives a fresh agent with its settings."""

    def _started_copy(self, task: Task, runs: int, streams: Streams) -> Agent: ...


class Simulation(Stateful):
    """An agent playing `runs` independent runs of an environment, step by step.

    It starts copies of both, so the originals can be used again. With `delay`, the agent learns
    of a reward that many steps late. `regret`, `reward` and `optimal` are each run's totals so
    far, (runs,): of expected regret, of reward, and of steps with a best action.
    """

    transient = ("round", "action", "paid")

    def __init__(
        self, environment: Environment, agent: Playable, runs: int, streams: Streams, delay: int = 0
    ) -> None:
        self.delay = _checks.whole("delay", delay, 0)
        self.environment = copy.copy(environment)
        self.environment.start(_checks.whole("runs", runs), streams.branch("environment"))
        if not hasattr(agent, "_started_copy"):
            raise ValueError(f"agent must be an agent, such as et.agents.ES(), not {agent!r}")
        self.agent = agent._started_copy(self.environment.task, runs, streams)
        self.steps = 0
        self.regret = torch.zeros(runs, dtype=torch.float64, device=streams.device)
        self.reward = torch.zeros_like(self.regret)
        self.optimal = torch.zeros_like(self.regret)
        self.pending: deque[tuple[Tensor, Tensor, Tensor]] = deque()
        self.round: Round
        self.action: Tensor
        self.paid: Tensor

    def step(self, before_learning: Callable[["Simulation"], None] | None = None) -> None:
        """Plays one step, and leaves it in `round`, `action` (runs,) and `paid` (runs,)."""
        self.round = self.environment.next_round()
        self.action = self.agent.act(self.round.x)
        best, mean = self.round.best[:, 0], self.round.means.gather(1, self.action[:, None])[:, 0]
        self.paid = self.environment.reward(self.action, mean)
        if before_learning is not None:
            before_learning(self)
        self.pending.append((self.round.x, self.action, self.paid))
        if len(self.pending) > self.delay:
            self.agent.learn(*self.pending.popleft())
        self.regret += best - mean
        self.reward += self.paid
        self.optimal += best == mean
        self.steps += 1


@dataclass(frozen=True)
class Result:
    """Cumulative regret at the end of a simulation."""

    regrets: Tensor
    """(runs,)"""
    _points: dict[int, Tensor] = field(default_factory=dict, repr=False, compare=False)
    """By step: the variance and the mean of the runs' regret."""

    @cached_property
    def curve(self) -> "pd.DataFrame":
        """The columns `step`, `regret` and `regret_se`."""
        import pandas as pd

        moments = pd.DataFrame([p.tolist() for p in self._points.values()], columns=["var", "mean"])
        error = (moments["var"] / (len(self.regrets) - 1 or math.nan)) ** 0.5
        columns = {"step": list(self._points), "regret": moments["mean"], "regret_se": error}
        return pd.DataFrame(columns)

    @property
    def regret(self) -> float:
        return float(self.regrets.mean())

    @property
    def regret_se(self) -> float:
        """The standard error of `regret`; NaN for a single run."""
        runs = len(self.regrets)
        return float(self.regrets.std()) / math.sqrt(runs) if runs > 1 else math.nan


@_modes.on_the_cpu()
def simulate(
    environment: Environment,
    agent: Playable,
    steps: int,
    runs: int = 1,
    seed: int = 0,
    delay: int = 0,
    device: str | torch.device | None = None,
    *,
    progress: bool = False,
) -> Result:
    """Plays all the runs at once, in memory, and writes nothing. `progress` shows a bar.

    An online agent is played in fresh copies as it was first built, with no added or retired arms.
    """
    streams = Streams(_checks.whole("seed", seed, 0), _checks.device(device))
    simulation = Simulation(environment, agent, runs, streams, delay)
    counted: Iterable[int] = range(1, _checks.whole("steps", steps) + 1)
    if progress:
        from tqdm.auto import tqdm

        counted = tqdm(counted, unit="step")
    points, stride = {}, -(-steps // MAX_POINTS)
    for step in counted:
        simulation.step()
        if step % stride == 0 or step == steps:
            points[step] = torch.stack(torch.var_mean(simulation.regret, correction=0))
    simulation.agent.refuse_nan()
    return Result(simulation.regret.cpu(), points)
