"""A table that knows what every action would have paid."""

from typing import Any

import torch
from torch import Tensor

from ensemble_torch import _checks
from ensemble_torch.data import Task
from ensemble_torch.environments.contextual import ShuffledRows


class RewardTable(ShuffledRows):
    """A row of `x` is a context, and the same row of `rewards` is what each arm pays for it.

    `x` is (rows, features) and `rewards` is (rows, arms). No noise is added, and regret is counted
    from each row's best reward. Each run goes through the rows in its own order, and shuffles them
    again when they run out. Where `x` is None or has no columns, the context is a constant.
    """

    transient = ("rewards",)

    def __init__(self, x: Any, rewards: Any) -> None:
        self.rewards = torch.from_numpy(_checks.array("rewards", rewards))
        self.x = torch.from_numpy(_checks.array("x", self.rewards[..., :0] if x is None else x))
        if self.x.shape[1:] == (0,):
            self.x = self.x.new_ones(len(self.x), 1)
        tables = self.x, self.rewards
        if any(t.ndim != 2 or not t.numel() for t in tables) or len(self.x) != len(self.rewards):
            raise ValueError(
                "x must be (rows, features) and rewards (rows, arms), "
                f"not {tuple(self.x.shape)} and {tuple(self.rewards.shape)}"
            )
        self.task = Task(features=self.x.shape[1], actions=self.rewards.shape[1])

    def setup(self) -> None:
        super().setup()
        self.rewards = self.rewards.to(self.device)

    def _means(self, row: Tensor) -> Tensor:
        return self.rewards.index_select(0, row)
