"""Your own solver: an extended Kalman filter, for small heads. It has no rate and no replay."""

import torch

from ensemble_torch.heads import Weights, played
from ensemble_torch.solvers import KnownNoise, Rows, Solver


class Kalman(Solver):
    """The paper's recursion, with each member's gradient g in place of the action.

    It is exact for a linear head. A row costs weights² for each member.
    """

    def setup(self) -> None:
        likelihood = self.loss.likelihood
        if type(likelihood) is not KnownNoise or self.loss.retention < 1 or self.loss.head.shared:
            raise ValueError(
                "the Kalman solver needs noise_std, no forgetting and no shared weights"
            )
        self.variance = likelihood.std**2
        self.clear()

    def clear(self) -> None:
        priors = self.loss.priors.values()
        root = torch.block_diag(*(p.root() for p in priors for _ in range(p.mean[..., 0].numel())))
        self.theta = self.loss.flatten(self.loss.anchors)  # (runs, members, size)
        self.cov = (root @ root.T).repeat(*self.theta.shape[:2], 1, 1)

    @property
    def weights(self) -> Weights:
        return self.loss.unflatten(self.theta)

    def add(self, rows: Rows) -> None:
        for index in range(rows.x.shape[1]):
            self._update(Rows(*(column[:, index : index + 1] for column in rows[:4])))

    def grow(self) -> None:
        raise ValueError("the Kalman solver cannot gain arms")

    @torch.enable_grad()
    def _update(self, row: Rows) -> None:
        theta = self.theta.detach().requires_grad_()
        output = played(self.loss.head.forward(self.loss.unflatten(theta), row.x), row.arm)
        g = torch.autograd.grad(output.sum(), theta)[0].unsqueeze(3)
        error = self.loss.likelihood.slope(output.detach(), row) * self.variance / 2  # f − r − w
        direction = self.cov @ g
        gain = direction / (self.variance + g.mT @ direction)
        self.theta = self.theta - gain.squeeze(3) * error
        self.cov -= gain @ direction.mT
