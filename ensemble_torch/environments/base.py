"""What every environment provides."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from ensemble_torch.data import Task
from ensemble_torch.storage.state import Stateful
from ensemble_torch.streams import Streams


@dataclass(frozen=True)
class Round:
    """One step's problem. Agents see `x` alone."""

    x: Tensor
    """(runs, actions, features) for candidates, or (runs, features) for a context; float64."""
    means: Tensor
    """(runs, actions): each action's expected reward; float64."""

    @cached_property
    def best(self) -> Tensor:
        """(runs, 1). Cached, so that an unchanging environment pays for it once."""
        return self.means.amax(-1, keepdim=True)


class Environment(Stateful, ABC):
    """Many independent runs of one bandit problem.

    `__init__` takes and checks the settings, and sets `task`. `setup` draws the runs' problems.
    What it draws from `self.random` must not depend on the actions, so that all agents face the
    same problems and noise.
    """

    task: Task
    noise_std: float = 0.0

    def start(self, runs: int, streams: Streams) -> None:
        self.runs = runs
        self.device = streams.device
        self.random = streams.open("environment")
        self.setup()

    def setup(self) -> None:
        """Draws whatever stays fixed through a run."""

    @abstractmethod
    def next_round(self) -> Round:
        """The next step's problem. Tensors already handed out must not be changed in place."""

    def reward(self, action: Tensor, mean: Tensor) -> Tensor:
        """(runs,) rewards for (runs,) actions with these means. By default, Gaussian noise."""
        if not self.noise_std:
            return mean
        return mean.add(self.random.normal(self.runs), alpha=self.noise_std)

    def bytes_per_run(self) -> int:
        """An upper bound on the memory that one run needs."""
        task = self.task
        return 8 * (3 * task.features * (task.actions if task.candidates else 1) + 4 * task.actions)
