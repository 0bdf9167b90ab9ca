"""Recursive least squares for many right-hand sides at once, with and without forgetting.

Each class starts from the prior covariance's (width, width) root, the (runs, outputs, width,
columns) solutions before any data, and the noise σ. Each offers `solutions`, (runs, columns,
outputs, width), and `root`, the posterior covariance's, (runs, outputs, width, width).

`update` takes a row a of (runs, 1, width), its (runs, 1) arm, and rewards and unit noise that
broadcast to (runs, 1, columns).
"""

import math

import torch
from torch import Tensor

from ensemble_torch._arrays import product
from ensemble_torch.storage.state import Stateful


class Potter(Stateful):
    """Potter's update of S, where Σ = S Sᵀ. Unlike Σ's own, it cannot lose positive definiteness.

    With φ = Sᵀa, v = φᵀφ + σ² and gain k = Sφ / v, the paper's update is
    θ' = θ − k (aᵀθ − r − w) and S' = S − k φᵀ / (1 + σ/√v). `state` is [S | θ], so that both are
    one rank-one update.
    """

    transient = ("root", "solutions", "only", "run")

    def __init__(self, prior_root: Tensor, start: Tensor, std: float) -> None:
        self.std = std
        self.state = torch.cat([prior_root.expand(*start.shape[:2], -1, -1), start], 3)
        self.restored()

    def restored(self) -> None:
        runs, outputs, width, _ = self.state.shape
        self.root = self.state[..., :width]
        self.solutions = self.state[..., width:].permute(0, 3, 1, 2)
        self.only = self.state[:, 0] if outputs == 1 else None
        self.run = torch.arange(runs, device=self.state.device)

    def update(self, a: Tensor, arm: Tensor, reward: Tensor, noise: Tensor) -> None:
        if self.only is not None:
            self._update(self.only, a, reward, noise)
        elif len(arm) == 1 and arm.is_cpu:  # One run's block is a view, and needs no copying.
            self._update(self.state[:, int(arm)], a, reward, noise)
        else:
            block = self.state[self.run, arm[:, 0]]
            self._update(block, a, reward, noise)
            self.state[self.run, arm[:, 0]] = block

    def _update(self, block: Tensor, a: Tensor, reward: Tensor, noise: Tensor) -> None:
        width = a.shape[2]
        change = product(a, block)
        phi, error = change[..., :width], change[..., width:]
        variance = (phi * phi).sum(2, keepdim=True).add_(self.std**2)
        gain = product(block[..., :width], phi.mT).div_(variance)
        error.sub_(reward).sub_(noise, alpha=self.std)
        phi.div_(variance.rsqrt_().mul_(self.std).add_(1))
        block.addcmul_(gain, change, value=-1)


class Discounted(Stateful):
    """The minimum of the loss in which each row's weight is multiplied by γ for each later row.

    The precision follows Λ' = γΛ + (1 − γ)Λ₀ + aaᵀ/σ², kept as a triangular R with RᵀR = Λ, and
    θ solves Rθ = b + p. The rewards' part b fades like R, but the perturbations' part p does not,
    which keeps the members' covariance at Λ⁻¹. `state` is [R | b | p], so that one QR
    factorisation updates all three without squaring the condition number. A step costs width³.
    """

    transient = ("renewal", "solutions")

    def __init__(self, prior_root: Tensor, start: Tensor, std: float, retention: float) -> None:
        self.std, self.retention = std, retention
        self.width, self.columns = start.shape[2:]
        prior = torch.linalg.qr(torch.linalg.inv(prior_root), mode="r").R
        prior = prior.expand(*start.shape[:2], -1, -1)
        self.state = torch.cat([prior, prior @ start, torch.zeros_like(start)], 3)
        self.renewal = math.sqrt(1 - retention) * self.state
        self.restored()

    def restored(self) -> None:
        factor, rewards, noise = self.state.split([self.width, self.columns, self.columns], 3)
        solutions = torch.linalg.solve_triangular(factor, rewards + noise, upper=True)
        self.solutions = solutions.permute(0, 3, 1, 2)

    @property
    def root(self) -> Tensor:
        return torch.linalg.inv_ex(self.state[..., : self.width]).inverse

    def update(self, a: Tensor, arm: Tensor, reward: Tensor, noise: Tensor) -> None:
        is_played = arm == torch.arange(self.state.shape[1], device=arm.device)
        row = torch.cat([a / self.std, reward.expand_as(noise) / self.std, noise], 2)
        self.state[..., : -self.columns] *= math.sqrt(self.retention)
        stacked = [self.state, self.renewal, is_played[..., None, None] * row.unsqueeze(1)]
        triangle = torch.linalg.qr(torch.cat(stacked, 2), mode="r").R
        self.state.copy_(triangle[:, :, : self.width])
        self.restored()
