"""A random forest for each arm, as a rival on classification tables. It needs scikit-learn."""

import numpy as np
import torch
from torch import Tensor

import ensemble_torch as et

_TREES, _GROWTH = 32, 1.2


class Forests(et.agents.Agent):
    """Plays the arm whose forest gives the highest chance of a reward of 1.

    An arm with n rows has one more imagined reward, which is drawn uniformly at each step, so its
    score is (n · chance + draw) / (n + 1). Its forest is fitted again whenever n has grown by a
    fifth. It then predicts for all of `table` at once, which only saves time.
    """

    def __init__(self, table: Tensor) -> None:
        self.table = table.numpy()
        self.places = {row.tobytes(): place for place, row in enumerate(self.table)}

    def setup(self) -> None:
        shape = self.runs, self.task.actions
        self.chances, self.fitted = np.zeros((*shape, len(self.table))), np.zeros(shape)
        self.seen = {key: [] for key in np.ndindex(shape)}

    def scores(self, x: Tensor) -> Tensor:
        chances = self.chances[range(self.runs), :, self._places(x)]
        draws = self.random.numpy.random(chances.shape)
        return torch.from_numpy((self.fitted * chances + draws) / (self.fitted + 1))

    def learn(self, x: Tensor, action: Tensor, reward: Tensor) -> None:
        for run, place in enumerate(self._places(x)):
            key = run, int(action[run])
            self.seen[key].append((place, int(reward[run])))
            if len(self.seen[key]) >= _GROWTH * self.fitted[key]:
                self.chances[key], self.fitted[key] = self._fit(self.seen[key]), len(self.seen[key])

    def _fit(self, rows: list[tuple[int, int]]) -> np.ndarray:
        from sklearn.ensemble import RandomForestClassifier

        places, rewards = np.array(rows).T
        if rewards.min() == rewards.max():
            return rewards[:1]
        seed = int(self.random.numpy.integers(2**31))
        forest = RandomForestClassifier(_TREES, random_state=seed).fit(self.table[places], rewards)
        return forest.predict_proba(self.table)[:, 1]

    def _places(self, x: Tensor) -> list[int]:
        return [self.places[row.tobytes()] for row in x.numpy()]
