"""Agents that trust one estimate."""

from typing import Any

from torch import Tensor

from ensemble_torch import _checks
from ensemble_torch.agents.base import Agent, only_sample
from ensemble_torch.agents.model_agent import PointEstimateAgent


class Greedy(PointEstimateAgent):
    """Plays the best action of one unperturbed model: the posterior mean, if it is linear."""

    _has_temperature = False

    def scores(self, x: Tensor) -> Tensor:
        return self.outputs(x).squeeze(1)

    score_samples = only_sample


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

    def exploration_chance(self) -> float:
        if self.anneal is None:
            return self.epsilon
        return self.epsilon * self.anneal / (self.anneal + self.model.acting.count)


class Uniform(Agent):
    """Plays every action equally often, and learns nothing: the yardstick for regret."""

    def scores(self, x: Tensor) -> Tensor:
        return x.new_zeros(self.runs, self.task.actions)

    score_samples = only_sample

    def learn(self, x: Tensor, action: Tensor, reward: Tensor) -> None:
        pass
