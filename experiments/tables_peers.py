"""Other libraries as agents, so that `tables.py` shows them the same rows in the same loop.

Neither finds the rewards' scale itself, so both are told `reward_range`.
"""

import numpy as np
import torch
from torch import Tensor

from ensemble_torch.agents import Agent


class VowpalWabbit(Agent):
    """`--cb_explore_adf` with more `options`. The context is namespace s, and the arm a."""

    def __init__(self, options: str, reward_range: float) -> None:
        self.options, self.reward_range = options, reward_range

    def setup(self) -> None:
        from vowpalwabbit import Workspace

        self.workspaces = [
            Workspace(f"--cb_explore_adf --quiet --random_seed {seed} {self.options}")
            for seed in self.random.integers(2**31, self.runs).tolist()
        ]
        self.arms = [f"|a arm{arm}" for arm in range(self.task.actions)]

    def scores(self, x: Tensor) -> Tensor:
        self.contexts = [_shared_line(row) for row in x.tolist()]
        pairs = zip(self.workspaces, self.contexts, strict=True)
        self.chances = np.array([vw.predict([context, *self.arms]) for vw, context in pairs])
        # The first of exponential clocks to ring is a draw with these chances.
        clocks = self.random.numpy.standard_exponential(self.chances.shape)
        return torch.from_numpy(self.chances / clocks)

    def learn(self, x: Tensor, action: Tensor, reward: Tensor) -> None:
        costs = (-reward / self.reward_range).tolist()
        for run, arm in enumerate(action.tolist()):
            arms = self.arms.copy()
            arms[arm] = f"0:{costs[run]}:{self.chances[run, arm]} {arms[arm]}"
            self.workspaces[run].learn([self.contexts[run], *arms])


def _shared_line(row: list[float]) -> str:
    return "shared |s " + " ".join(f"x{i}:{value:.6g}" for i, value in enumerate(row) if value)


class MABWiser(Agent):
    """Its LinUCB, with the intercept that it lacks. It must first be shown one row."""

    def __init__(self, alpha: float, reward_range: float) -> None:
        self.alpha, self.reward_range = alpha, reward_range

    def setup(self) -> None:
        from mabwiser.mab import MAB, LearningPolicy

        arms, policy = list(range(self.task.actions)), LearningPolicy.LinUCB(alpha=self.alpha)
        self.bandits = [MAB(arms.copy(), policy) for _ in range(self.runs)]
        for bandit in self.bandits:
            bandit.fit([0], [0.0], np.zeros((1, self.task.features + 1)))  # This teaches nothing.

    def scores(self, x: Tensor) -> Tensor:
        pairs = zip(self.bandits, _contexts(x), strict=True)
        return torch.from_numpy(np.array([[*b.predict_expectations(c).values()] for b, c in pairs]))

    def learn(self, x: Tensor, action: Tensor, reward: Tensor) -> None:
        arms, rewards = action.tolist(), (reward / self.reward_range).tolist()
        for run, context in enumerate(_contexts(x)):
            self.bandits[run].partial_fit([arms[run]], [rewards[run]], context)


def _contexts(x: Tensor) -> np.ndarray:
    """(runs, 1, features + 1)"""
    return torch.constant_pad_nd(x, (0, 1), 1.0).unsqueeze(1).numpy()
