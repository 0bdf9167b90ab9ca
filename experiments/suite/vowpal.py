"""Vowpal Wabbit as an agent, so that it meets the same rows in the same loop."""

import numpy as np
import torch
from torch import Tensor

import ensemble_torch as et


class VowpalWabbit(et.agents.Agent):
    """`--cb_explore_adf` with more `options`. The context is namespace s, and the action a.

    It cannot find the rewards' scale, so it is given the bulk of what a uniform policy is paid in
    `environment`. Rewards are clipped to that range, and divided by its width.
    """

    def __init__(self, options: str, environment: et.environments.Environment) -> None:
        self.options = options
        pilot = et.Simulation(environment, et.agents.Uniform(), 200, et.Streams(0).branch("pilot"))
        rewards = []
        for _ in range(50):
            pilot.step()
            rewards.append(pilot.paid)
        self.low, self.high = np.quantile(torch.cat(rewards).numpy(), [0.005, 0.995]).tolist()

    def setup(self) -> None:
        from vowpalwabbit import Workspace

        pairs = "aa" if self.task.candidates else "sa"
        self.workspaces = [
            Workspace(f"--cb_explore_adf --quiet -q {pairs} --random_seed {seed} {self.options}")
            for seed in self.random.integers(2**31, self.runs).tolist()
        ]

    def scores(self, x: Tensor) -> Tensor:
        self.examples = [self._lines(shown) for shown in x.tolist()]
        pairs = zip(self.workspaces, self.examples, strict=True)
        self.chances = np.array([vw.predict(lines) for vw, lines in pairs])
        # The first of exponential clocks to ring is a draw with these chances.
        clocks = self.random.numpy.standard_exponential(self.chances.shape)
        return torch.from_numpy(self.chances / clocks)

    def learn(self, x: Tensor, action: Tensor, reward: Tensor) -> None:
        # Its predictions start at 0, so rewards that all lie far from 0 are moved there.
        origin = min(max(self.low, 0), self.high)
        costs = ((origin - reward.clamp(self.low, self.high)) / (self.high - self.low)).tolist()
        for run, arm in enumerate(action.tolist()):
            lines = self.examples[run]
            lines[1 + arm] = f"0:{costs[run]}:{self.chances[run, arm]} {lines[1 + arm]}"
            self.workspaces[run].learn(lines)

    def _lines(self, x: list) -> list[str]:
        """One run's shared line, and a line for each action."""
        if self.task.candidates:
            return ["shared |s", *(f"|a {_features(row)}" for row in x)]
        return [f"shared |s {_features(x)}", *(f"|a arm{arm}" for arm in range(self.task.actions))]


def _features(row: list[float]) -> str:
    return " ".join(f"x{i}:{value:.6g}" for i, value in enumerate(row) if value)
