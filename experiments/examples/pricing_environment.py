"""Your own environment: finding the price that earns the most."""

import torch
from torch import Tensor

import ensemble_torch as et
from ensemble_torch.environments import Environment, Round


class Pricing(Environment):
    """Each step offers one of `prices` prices, from 1 to 10, to `visitors` visitors.

    A visitor buys with chance sigmoid((worth − price) / spread), and the reward is the revenue per
    visitor. Each run has its own worth and spread.
    """

    def __init__(self, prices: int = 37, visitors: int = 20) -> None:
        if prices < 2 or visitors < 1:
            raise ValueError("pricing needs at least two prices and one visitor")
        self.visitors = visitors
        self.task = et.Task(features=1, actions=prices, candidates=True)

    def setup(self) -> None:
        self.prices = torch.linspace(1, 10, self.task.actions).double().to(self.device)
        worth = 2 + 7 * self.random.uniform(self.runs, 1)
        spread = 0.5 + self.random.uniform(self.runs, 1)
        self.revenues = self.prices * torch.sigmoid((worth - self.prices) / spread)

    def next_round(self) -> Round:
        return Round(x=self.prices.expand(self.runs, -1).unsqueeze(2), means=self.revenues)

    def reward(self, action: Tensor, mean: Tensor) -> Tensor:
        # The same draws whatever the action, so that every agent meets the same visitors.
        price, visitors = self.prices[action], self.random.uniform(self.runs, self.visitors)
        return price * (visitors < (mean / price).unsqueeze(1)).double().mean(1)
