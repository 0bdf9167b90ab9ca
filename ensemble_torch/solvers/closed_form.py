"""The exact solver for linear heads."""

import torch
from torch import Tensor

from ensemble_torch.data import Rows
from ensemble_torch.heads import Weights
from ensemble_torch.model.likelihoods import KnownNoise, LearnedScale
from ensemble_torch.solvers.base import Solver
from ensemble_torch.solvers.recursions import Discounted, Potter


class ClosedForm(Solver):
    """The paper's recursion, in a square-root form. It stores no rows.

    A member is linear in its targets. So when the agent finds its own units, the rewards and a
    constant are solved for apart from the perturbations, and combined at the scale of the moment.
    """

    def setup(self) -> None:
        likelihood = self.loss.likelihood
        if not self.loss.head.linear or not isinstance(likelihood, KnownNoise):
            raise ValueError(
                'the "closed-form" solver needs a linear head and the Gaussian likelihood; '
                'use "adam" or "newton"'
            )
        self.std = likelihood.std
        self.clear()

    def clear(self) -> None:
        root = self.loss.priors["weight"].root()
        self.recursion: Potter | Discounted
        if self.loss.retention == 1:
            self.recursion = Potter(root, self._start(), self.std)
        else:
            self.recursion = Discounted(root, self._start(), self.std, self.loss.retention)

    @property
    def weights(self) -> Weights:
        solutions, likelihood = self.recursion.solutions, self.loss.likelihood
        if isinstance(likelihood, LearnedScale):
            members, reward, constant = solutions.split([self.loss.members, 1, 1], 1)
            offset, scale = likelihood.offset[..., None, None], likelihood.scale[..., None, None]
            return {"weight": members + (reward - offset * constant) / scale}
        return {"weight": solutions}

    def covariance_root(self) -> Tensor:
        """(runs, outputs, width, width): S, where S Sᵀ is the posterior covariance."""
        return self.recursion.root

    def add(self, rows: Rows) -> None:
        reward, noise = rows.reward.unsqueeze(2), rows.noise
        if isinstance(self.loss.likelihood, LearnedScale):
            noise = torch.constant_pad_nd(noise, (0, 2))
            reward = torch.constant_pad_nd(reward, (self.loss.members, 1))
            reward[..., -1] = 1
        if rows.x.shape[1] == 1:
            self.recursion.update(rows.x, rows.arm, reward, noise)
            return
        for row in range(rows.x.shape[1]):
            self.recursion.update(*(t[:, row : row + 1] for t in (rows.x, rows.arm, reward, noise)))

    def grow(self) -> None:
        learned = self.recursion
        self.clear()
        self.recursion.state[:, : learned.state.shape[1]] = learned.state
        self.recursion.restored()

    def bytes_per_run(self, steps: int) -> int:
        return 4 * self.recursion.state[0].nbytes

    def _start(self) -> Tensor:
        """(runs, outputs, width, solutions): each solution before any data."""
        anchors = self.loss.anchors["weight"].permute(0, 2, 3, 1)
        extra = 2 if isinstance(self.loss.likelihood, LearnedScale) else 0
        return torch.constant_pad_nd(anchors, (0, extra))
