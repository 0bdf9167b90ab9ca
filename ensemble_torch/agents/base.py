"""The one interface of agents, in simulations and in programs."""

import copy
import functools
import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch
from torch import Tensor

from ensemble_torch._arrays import as_array
from ensemble_torch._kinds import Described
from ensemble_torch.agents.choice import best_action, clear_favourites, explore, vote_share
from ensemble_torch.data import Task
from ensemble_torch.storage.state import Stateful
from ensemble_torch.streams import Stream, Streams

# Each of these methods is a shortcut for others, and describes them only as its own class has them.
_SHORTCUTS = {
    "score_samples": ("scores",),
    "batch_samples": ("scores", "score_samples"),
    "law": ("scores",),
    "learn_batch": ("learn",),
    "fit_batch": ("learn",),
}


class Agent(Stateful, Described, ABC):
    """A policy that plays many independent runs at once. A new one needs `scores` and `learn`.

    `__init__` takes and checks the settings. `setup` builds the state, from `self.task`,
    `self.runs`, `self.device` and `self.random`. Throughout, x is (runs, actions, features) if
    `task.candidates`, and otherwise (runs, features).
    """

    _saved = {"choice_stream": "random", "tie_stream": "ties"}
    transient: ClassVar[tuple[str, ...]] = ("task", "runs", "streams", "device")
    transient += ("uniform_floor", "own_task", "_saw_nan")
    uniform_floor = 0.0
    """An `OnlineAgent`'s `exploration_floor`."""
    scores_are_values = True
    """Whether the scores are in reward units, and not only a way to mark the chosen action."""
    own_task: Task | None = None
    """What it goes by in place of all that an environment would tell it."""
    _saw_nan: Tensor | bool = False

    def shortcut(self, name: str) -> Any:
        """Returns the method of this name, or `Agent`'s if a subclass has outdated the class's."""
        return _valid_shortcut(type(self), name).__get__(self)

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
        scores = self.scores(x)
        if scores.shape != (self.runs, self.task.actions):
            raise ValueError(f"scores must be (runs, actions), not {tuple(scores.shape)}")
        epsilon, uniform = self.total_exploration(), self.ties.uniform(self.runs)
        may_be_clear = scores.is_cpu and not epsilon and self.task.actions > 1
        if may_be_clear and (best := clear_favourites(as_array(scores))) is not None:
            return torch.from_numpy(best)
        self._saw_nan = scores.isnan().any() | self._saw_nan
        if scores.is_cpu:  # Looking would stall a GPU, so there it waits for the results.
            self.refuse_nan()
        if epsilon:
            scores = explore(scores, self.random.uniform(self.runs, 1) < epsilon)
        if scores.is_cpu:  # NumPy is quicker at this.
            return torch.from_numpy(best_action(as_array(scores), uniform.numpy()))
        return best_action(scores, uniform)

    def exploration_chance(self) -> float:
        """The chance that this step's action is uniform, whatever the scores."""
        return 0.0

    def score_samples(self, x: Tensor, random: Stream, count: int) -> Tensor | None:
        """(runs, samples, actions): equally likely values of `scores(x)`, or None if not known.

        These are all its values if it has few, and otherwise `count` draws made with `random`.
        """
        return None

    def law(self, x: Tensor, random: Stream) -> Tensor | None:
        """(runs, actions): the chance of each action, or None if it is not known.

        It changes no state. A Monte Carlo estimate draws from `random` alone.
        """
        samples = self.shortcut("score_samples")(x, random, 2000)
        return None if samples is None else vote_share(samples, self.total_exploration())

    def diagnostics(self, x: Tensor) -> dict[str, Tensor]:
        """Named (runs,) figures worth a chart. It changes no state."""
        return {}

    def bytes_per_run(self, task: Task, steps: int) -> int:
        """An upper bound on the memory that one run needs. It is called before `start`."""
        return 64 * task.actions

    # `OnlineAgent` calls the rest. Their x has an axis of steps after that of runs.

    def batch_samples(self, x: Tensor, count: int) -> Tensor:
        """(runs, steps, samples, actions). Without `score_samples`, `scores` is called again."""
        return torch.stack([self.samples_of_step(step, count) for step in x.unbind(1)], 1)

    def batch_estimates(self, x: Tensor, count: int) -> Tensor:
        """(runs, steps, actions): the scores to go by when not exploring."""
        return self.shortcut("batch_samples")(x, count).double().mean(2)

    def learn_batch(self, played: Tensor, action: Tensor, reward: Tensor) -> None:
        """Takes in (runs, steps) actions and rewards, oldest first.

        `played`, (runs, steps, features), holds the contexts or the chosen candidates. The other
        candidates are not kept, so `learn` sees the chosen one in their places.
        """
        for x, *outcome in zip(played.unbind(1), action.unbind(1), reward.unbind(1), strict=True):
            if self.task.candidates:
                x = x.unsqueeze(1).expand(-1, max(self.task.actions, int(outcome[0].max()) + 1), -1)
            self.learn(x, *outcome)

    def fit_batch(self, played: Tensor, action: Tensor, reward: Tensor) -> None:
        """`learn_batch`, with as much training as the rows can use."""
        self.shortcut("learn_batch")(played, action, reward)

    def reward_bounds(self) -> tuple[float, float]:
        """The least and the greatest reward that can be learned."""
        return -math.inf, math.inf

    def refuse_nan(self) -> None:
        saw_nan, self._saw_nan = self._saw_nan, False
        if saw_nan:
            raise ValueError(
                "a score is NaN: either training diverged, so lower learning_rate, or the agent's "
                "own code divides 0 by 0"
            )

    def total_exploration(self) -> float:
        chance = self.exploration_chance()
        return chance + (1 - chance) * self.uniform_floor

    def samples_of_step(self, x: Tensor, count: int) -> Tensor:
        if (known := self.shortcut("score_samples")(x, self.random, count)) is not None:
            return known
        before, first = self.random.position(), self.scores(x).detach().clone()
        repeats = 0 if self.random.position() == before else count - 1
        return torch.stack([first, *(self.scores(x).detach().clone() for _ in range(repeats))], 1)

    def _started_copy(self, task: Task, runs: int, streams: Streams) -> "Agent":
        agent = copy.deepcopy(self)
        agent.start(self.own_task or task, runs, streams)
        return agent


@functools.cache
def _valid_shortcut(kind: type[Agent], name: str) -> Any:
    for base in kind.__mro__:
        if name in vars(base):
            return vars(base)[name]
        if not vars(base).keys().isdisjoint(_SHORTCUTS[name]):
            break
    return getattr(Agent, name)


class Sampler(Agent):
    """An agent that plays a fresh random draw of the scores, and can make many draws at once."""

    @abstractmethod
    def _draw(self, x: Tensor, random: Stream, count: int) -> Tensor:
        """(runs, count, actions) scores."""

    def scores(self, x: Tensor) -> Tensor:
        return self._draw(x, self.random, 1).squeeze(1)

    def score_samples(self, x: Tensor, random: Stream, count: int) -> Tensor:
        return self._draw(x, random, count)

    def law(self, x: Tensor, random: Stream) -> Tensor:
        """The vote of 2,000 draws, made a few at a time to bound the memory."""
        votes = [vote_share(self._draw(x, random, 50), self.total_exploration()) for _ in range(40)]
        return torch.stack(votes).mean(0)


def only_sample(agent: Agent, x: Tensor, random: Stream, count: int) -> Tensor:
    """The `score_samples` of an agent whose scores are not random."""
    return agent.scores(x).unsqueeze(1)
