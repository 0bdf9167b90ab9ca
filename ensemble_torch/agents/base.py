"""What every simulated agent provides."""

from abc import ABC, abstractmethod

from torch import Tensor

from ensemble_torch.agents.choice import best_action
from ensemble_torch.data import Task
from ensemble_torch.storage.state import Stateful
from ensemble_torch.streams import Stream, Streams


class Agent(Stateful, ABC):
    """A policy that plays many independent runs at once.

    `__init__` takes and checks the settings. `setup` builds the state, from `self.task`,
    `self.runs`, `self.device` and `self.random`. Throughout, x is (runs, actions, features) if
    `task.candidates`, and otherwise (runs, features).
    """

    def start(self, task: Task, runs: int, streams: Streams) -> None:
        self.task = task
        self.runs = runs
        self.streams = streams
        self.device = streams.device
        self.random = streams.open("choice")
        self.ties = streams.open("ties")
        self.setup()

    def setup(self) -> None:
        """Builds the state. Raises ValueError if the agent cannot play `self.task`."""

    @abstractmethod
    def scores(self, x: Tensor) -> Tensor:
        """(runs, actions): this step's scores, random or not. The highest is played."""

    @abstractmethod
    def learn(self, x: Tensor, action: Tensor, reward: Tensor) -> None:
        """Takes in one (runs,) action and reward, with the x that the action was chosen for."""

    def act(self, x: Tensor) -> Tensor:
        """(runs,) actions, uniform among the tied best."""
        return best_action(self.scores(x), self.ties.uniform(self.runs))

    def law(self, x: Tensor, random: Stream) -> Tensor | None:
        """(runs, actions): the chance of each action, or None if it is not known.

        It changes no state. A Monte Carlo estimate draws from `random` alone.
        """
        return None

    def diagnostics(self, x: Tensor) -> dict[str, Tensor]:
        """Named (runs,) figures worth a chart. It changes no state."""
        return {}

    def bytes_per_run(self, task: Task, steps: int) -> int:
        """A rough count of the memory that one run needs. It is called before `start`."""
        return 64 * task.actions
