"""Bandits with one context and fixed arms: the wheel, and rows of a labelled table."""

import math
from abc import abstractmethod
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from ensemble_torch import _checks
from ensemble_torch.data import Task
from ensemble_torch.environments.base import Environment, Round


class Wheel(Environment):
    """The wheel of Riquelme, Tucker and Snoek (2018), which punishes too little exploration.

    The context is uniform on the unit disc. Arm 0 pays 1.2 and the other four 1.0, except that
    outside radius `delta` the arm of the context's quadrant pays 50.
    """

    noise_std = 0.01

    def __init__(self, delta: float = 0.95) -> None:
        self.delta = _checks.number("delta", delta, 0, 1)
        self.task = Task(features=2, actions=5)

    def next_round(self) -> Round:
        area, turn = self.random.uniform(2, self.runs, 1)
        radius, angle = area.sqrt(), 2 * math.pi * turn
        means = radius.new_ones(self.runs, 5)
        means[:, 0] = 1.2
        means.scatter_(1, 1 + (4 * turn).long(), 1 + 49 * (radius > self.delta).double())
        return Round(radius * torch.cat([angle.cos(), angle.sin()], 1), means)


class ShuffledRows(Environment):
    """Shows the rows of `x` as contexts. Each run has its own shuffles of them."""

    transient: ClassVar[tuple[str, ...]] = ("x",)
    x: Tensor

    def setup(self) -> None:
        self.x = self.x.to(self.device)
        self.position = 0

    def next_round(self) -> Round:
        if self.position == 0:
            rows = np.tile(np.arange(len(self.x), dtype=np.int32), (self.runs, 1))
            order = torch.from_numpy(self.random.numpy.permuted(rows, axis=1))
            self.order = order.to(self.device, non_blocking=True)
        row = self.order[:, self.position]
        self.position = (self.position + 1) % len(self.x)
        return Round(self.x.index_select(0, row), self._means(row))

    def bytes_per_run(self) -> int:
        return super().bytes_per_run() + 12 * len(self.x)

    @abstractmethod
    def _means(self, row: Tensor) -> Tensor:
        """(runs, arms): the expected rewards in the (runs,) rows."""


class Classification(ShuffledRows):
    """A row of `x` is a context, a class is an arm, and the right class pays 1.

    `x` is (rows, features) and `labels` is (rows,), counted from 0. Each run goes through the
    rows in its own order, and shuffles them again when they run out.
    """

    transient = ("labels", "payoffs")

    def __init__(self, x: Any, labels: Any) -> None:
        self.x = torch.from_numpy(_checks.array("x", x))
        classes = _checks.array("labels", labels)
        if self.x.ndim != 2 or not self.x.numel() or classes.shape != self.x.shape[:1]:
            raise ValueError("x must be (rows, features), with one label for each row")
        if (classes < 0).any() or (classes % 1).any():
            raise ValueError("labels must be whole numbers, counted from 0")
        self.labels = torch.from_numpy(classes).long()
        count = int(classes.max()) + 1
        self.payoffs = torch.from_numpy(np.eye(count))
        self.task = Task(features=self.x.shape[1], actions=count)

    def setup(self) -> None:
        super().setup()
        self.labels, self.payoffs = self.labels.to(self.device), self.payoffs.to(self.device)

    def _means(self, row: Tensor) -> Tensor:
        return self.payoffs.index_select(0, self.labels.index_select(0, row))


class RiskyMushroom(Classification):
    """Passing (arm 0) pays 0. Eating pays 5, but a poisonous one pays 5 or −35 with equal odds.

    `labels` is 0 for edible and 1 for poisonous. From Riquelme, Tucker and Snoek (2018).
    """

    def __init__(self, x: Any, labels: Any) -> None:
        super().__init__(x, labels)
        if self.task.actions != 2:
            raise ValueError(f"risky mushroom needs two classes, not {self.task.actions}")
        self.payoffs = torch.from_numpy(np.array([[0.0, 5.0], [0.0, -15.0]]))

    def reward(self, action: Tensor, mean: Tensor) -> Tensor:
        gamble = 5 - 40 * (self.random.uniform(self.runs) < 0.5).double()
        return torch.where(mean < 0, gamble, mean)
