"""Agents that trust one estimate."""

from typing import Any

import torch
from torch import Tensor

from ensemble_torch import _checks
from ensemble_torch.agents.base import Agent
from ensemble_torch.agents.choice import vote_share
from ensemble_torch.agents.model_agent import ModelAgent, PointEstimate
from ensemble_torch.streams import Stream


class Greedy(ModelAgent):
    """Plays the best action of one unperturbed model: the posterior mean, if it is linear."""

    model_class = PointEstimate

    def scores(self, x: Tensor) -> Tensor:
        return self.outputs(x).squeeze(1)

    def law(self, x: Tensor, random: Stream) -> Tensor:
        return vote_share(self.outputs(x))


class EpsilonGreedy(Greedy):
    """Greedy, but for a uniform action with chance `epsilon`.

    With `anneal`, that chance is epsilon · anneal / (anneal + t) after t observations, and
    `epsilon` defaults to 1 instead of 0.05.
    """

    def __init__(
        self, epsilon: float | None = None, anneal: float | None = None, **settings: Any
    ) -> None:
        super().__init__(**settings)
        self.anneal = None if anneal is None else _checks.positive("anneal", anneal)
        default = 0.05 if anneal is None else 1.0
        self.epsilon = _checks.number("epsilon", default if epsilon is None else epsilon, 0, 1)

    def scores(self, x: Tensor) -> Tensor:
        exploring = self.random.uniform(self.runs, 1) < self._chance()
        return super().scores(x).masked_fill(exploring, 0)

    def law(self, x: Tensor, random: Stream) -> Tensor:
        return (1 - self._chance()) * super().law(x, random) + self._chance() / self.task.actions

    def _chance(self) -> float:
        if self.anneal is None:
            return self.epsilon
        return self.epsilon * self.anneal / (self.anneal + self.model.count)


class Uniform(Agent):
    """Plays every action equally often, and learns nothing: the yardstick for regret."""

    def scores(self, x: Tensor) -> Tensor:
        return x.new_zeros(self.runs, self.task.actions)

    def learn(self, x: Tensor, action: Tensor, reward: Tensor) -> None:
        pass

    def law(self, x: Tensor, random: Stream) -> Tensor:
        return torch.full_like(self.scores(x), 1 / self.task.actions)
