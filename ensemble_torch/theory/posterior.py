"""The exact Gaussian law of the actions' expected rewards in a linear bandit."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ensemble_torch.agents.choice import vote_share
from ensemble_torch.gaussian import Gaussian
from ensemble_torch.nn.recursion import triangular
from ensemble_torch.streams import Stream

# Draws come in pieces of about this many numbers, so memory does not grow with their count.
_PIECE = 2**20


@dataclass(frozen=True)
class RewardLaw:
    """The expected rewards are mean + root z, with z standard normal.

    `mean` is (runs, actions) and `root` is (runs, actions, features).
    """

    mean: Tensor
    root: Tensor

    @classmethod
    def of_prior(cls, actions: Tensor, prior: Gaussian) -> "RewardLaw":
        """From (runs, actions, features) actions and the prior of θ."""
        return cls(actions @ prior.mean, actions @ prior.root())

    def given(self, pulls: Tensor, totals: Tensor, noise_std: float) -> "RewardLaw":
        """The posterior after (runs, actions) pulls of each action paid these totals.

        z's posterior is a ridge regression on each action's average. QR solves it without
        squaring the condition number. With the target as a last column, R alone gives Qᵀ times
        the target.
        """
        runs, _, features = self.root.shape
        design = self.root * pulls.sqrt()[..., None] / noise_std
        target = (totals - pulls * self.mean) / (noise_std * pulls.clamp_min(1).sqrt())
        ridge = torch.eye(features, features + 1).to(design).expand(runs, -1, -1)
        rows = torch.cat([torch.cat([design, target[..., None]], 2), ridge], 1)
        r = triangular(rows, features)
        root = torch.linalg.solve_triangular(r[..., :-1], self.root, upper=True, left=False)
        shift = root @ r[..., -1:]
        return RewardLaw(self.mean + shift[..., 0], root)

    def draw(self, count: int, random: Stream) -> Iterator[Tensor]:
        """`count` draws for each run, in pieces of shape (runs, some, actions)."""
        runs, actions, features = self.root.shape
        piece = max(1, _PIECE // (runs * max(actions, features)))
        for done in range(0, count, piece):
            unit = random.normal(runs, min(piece, count - done), features)
            yield torch.baddbmm(self.mean[:, None], unit, self.root.mT)

    def best_action_law(self, count: int, random: Stream) -> Tensor:
        """(runs, actions): the share of `count` draws in which each action is the best."""
        votes = torch.zeros_like(self.mean)
        for rewards in self.draw(count, random):
            votes += vote_share(rewards) * rewards.shape[1]
        return votes / count
