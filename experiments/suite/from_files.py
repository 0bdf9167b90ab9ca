"""Problems whose rows come from a file.

Columns keep the file's units, where `et.lab.tables` would standardise them. A program cannot
standardise by rows that it has yet to see, so finding the scales is part of the problem.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import torch

import ensemble_torch as et
from ensemble_torch.environments import Classification, Environment, RiskyMushroom, Round


class Ratings(Environment):
    """Users in a random order. `x` is (users, features), and `ratings` (users, arms) is paid."""

    def __init__(self, x: np.ndarray, ratings: np.ndarray) -> None:
        self.x, self.ratings = torch.tensor(x), torch.tensor(ratings)
        self.task = et.Task(features=x.shape[1], actions=ratings.shape[1])

    def setup(self) -> None:
        self.rounds = 0

    def next_round(self) -> Round:
        place = self.rounds % len(self.x)
        if place == 0:
            self.order = self.random.uniform(len(self.x), self.runs).argsort(0)
        self.rounds += 1
        return Round(self.x[self.order[place]], self.ratings[self.order[place]])


def table(path: Path) -> Environment:
    x, labels = _labelled(path)
    return Classification(x, np.unique(labels, return_inverse=True)[1])


def coded_table(path: Path) -> Environment:
    """As in the NeuralTS paper, a text column is one column of integer codes."""
    x, labels = _labelled(path, one_hot=False)
    return Classification(x, np.unique(labels, return_inverse=True)[1])


def risky_mushroom(path: Path) -> Environment:
    x, labels = _labelled(path)
    return RiskyMushroom(x, (labels == "p").astype(int))


def routing(path: Path) -> Environment:
    """Sentence embeddings `x` of a bank's queries, each with the `queue` that it belongs in."""
    with np.load(path) as arrays:
        return Classification(arrays["x"], arrays["queue"])


def jester(path: Path) -> Environment:
    """Ratings of jokes. Columns named reward_* are the arms, and the others are the context."""
    frame = pd.read_csv(path, dtype=float)
    arms = frame.filter(regex="^reward_")
    return Ratings(frame.drop(columns=arms.columns).to_numpy(), arms.to_numpy())


def _labelled(path: Path, one_hot: bool = True) -> tuple[np.ndarray, np.ndarray]:
    """(rows, features), with gaps at the mean, and the (rows,) column "label"."""
    frame = pd.read_csv(path)
    if "label" not in frame:
        raise ValueError(f'{path} has no column "label"')
    features = frame.drop(columns="label")
    if not one_hot:
        texts = features.select_dtypes(exclude="number").items()
        features = features.assign(**{n: text.astype("category").cat.codes for n, text in texts})
    features = pd.get_dummies(features, dtype=float)
    return features.fillna(features.mean()).to_numpy(float), frame["label"].to_numpy()
