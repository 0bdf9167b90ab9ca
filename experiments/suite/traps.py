"""Small problems on which a run can settle on a mistake."""

from collections.abc import Sequence

import torch
from torch import Tensor

import ensemble_torch as et
from ensemble_torch.environments import Environment, Round


class Offers(Environment):
    """Each arm has a cost, and sells at its price with some chance. Any context is useless."""

    def __init__(
        self, prices: Sequence[float], chances: Sequence[float], cost: float = 0, features: int = 0
    ) -> None:
        self.task = et.Task(features, len(prices))
        self.prices, self.chances = (
            torch.tensor(part, dtype=torch.float64) for part in (prices, chances)
        )
        self.costs = cost * (self.prices > 0).double()

    def next_round(self) -> Round:
        means = (self.prices * self.chances - self.costs).expand(self.runs, -1)
        return Round(self.random.normal(self.runs, self.task.features), means)

    def reward(self, action: Tensor, mean: Tensor) -> Tensor:
        is_sold = self.random.uniform(self.runs) < self.chances[action]
        return is_sold * self.prices[action] - self.costs[action]


class OffersAsIds(Offers):
    """The same offers, as candidates with one-hot ids."""

    def __init__(self, prices: Sequence[float], chances: Sequence[float], cost: float = 0) -> None:
        super().__init__(prices, chances, cost)
        self.task = et.Task(len(prices), len(prices), candidates=True)

    def next_round(self) -> Round:
        ids = torch.eye(self.task.actions, dtype=torch.float64).expand(self.runs, -1, -1)
        return Round(ids, super().next_round().means)


class RareSegment(Environment):
    """Arm 1 is worse by 1, except for one visitor in sixteen, for whom it is better by 1."""

    task, noise_std = et.Task(features=2, actions=2), 1.0

    def next_round(self) -> Round:
        is_rare = (self.random.uniform(self.runs) < 1 / 16).double()
        x = torch.stack([is_rare, self.random.normal(self.runs)], 1)
        return Round(x, torch.stack([0 * is_rare, 2 * is_rare - 1], 1) + x[:, 1:] / 4)


class Catalogue(Environment):
    """Candidates with one-hot ids. The last is the best, and is first offered at step `launch`.

    Until then the first item is listed twice. With no `launch`, the last is like the others.
    """

    noise_std = 1.0

    def __init__(self, items: int, launch: int = 0) -> None:
        self.task, self.launch = et.Task(items, items, candidates=True), launch

    def setup(self) -> None:
        self.values, self.steps = 0.6 * self.random.normal(self.runs, self.task.actions), 0
        if self.launch:
            self.values[:, -1] = self.values[:, :-1].amax(1) + 1

    def next_round(self) -> Round:
        self.steps += 1
        items = torch.arange(self.task.actions)
        items[-1] *= self.steps > self.launch
        ids = torch.eye(len(items), dtype=torch.float64)[items]
        return Round(ids.expand(self.runs, -1, -1), self.values[:, items])


class FixedPool(Environment):
    """The same candidates at every step, whose rewards are linear in their features."""

    noise_std = 1.0

    def __init__(self, features: int, actions: int) -> None:
        self.task = et.Task(features, actions, candidates=True)

    def setup(self) -> None:
        features = self.task.features
        x = self.random.normal(self.runs, self.task.actions, features)
        weights = self.random.normal(self.runs, features, 1) / (2 * features**0.5)
        self.round = Round(x, (x @ weights)[..., 0])

    def next_round(self) -> Round:
        return self.round
