"""A bandit whose mean reward is a random neural network."""

import torch

from ensemble_torch import _checks
from ensemble_torch.data import Task
from ensemble_torch.environments.base import Environment, Round


class Network(Environment):
    """Section 7.4 of Russo et al., A Tutorial on Thompson Sampling.

    Action a pays w₂ᵀ max(0, W₁ a) + N(0, noise_std²), with every weight drawn from N(0, 1).
    Actions are uniform on [−1, 1], but for a last coordinate of 1.
    """

    transient = ("round",)

    def __init__(
        self, features: int = 100, hidden: int = 50, actions: int = 100, noise_std: float = 10.0
    ) -> None:
        self.hidden = _checks.whole("hidden", hidden)
        self.noise_std = _checks.positive("noise_std", noise_std)
        self.task = Task(
            _checks.whole("features", features),
            _checks.whole("actions", actions),
            candidates=True,
            head={"kind": "mlp", "hidden": [hidden], "bias": False, "prior_cov": 1.0},
            noise_std=self.noise_std,
        )

    def setup(self) -> None:
        x = 2 * self.random.uniform(self.runs, self.task.actions, self.task.features) - 1
        x[..., -1] = 1
        first = self.random.normal(self.runs, self.task.features, self.hidden)
        second = self.random.normal(self.runs, self.hidden, 1)
        self.round = Round(x, (torch.relu(x @ first) @ second)[..., 0])

    def next_round(self) -> Round:
        return self.round

    def bytes_per_run(self) -> int:
        return super().bytes_per_run() + 16 * self.hidden * (self.task.features + self.task.actions)
