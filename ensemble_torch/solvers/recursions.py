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

from ensemble_torch._state import Stateful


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
        change = torch.bmm(a, block)
        phi, error = change[..., :width], change[..., width:]
        variance = (phi * phi).sum(2, keepdim=True).add_(self.std**2)
        gain = torch.bmm(phi, block[..., :width].mT).div_(variance)
        error.sub_(reward).sub_(noise, alpha=self.std)
        phi.div_(variance.rsqrt_().mul_(self.std).add_(1))
        block.addcmul_(gain.mT, change, value=-1)


class Discounted(Stateful):
    """The minimum of the loss in which each row's weight is multiplied by γ for each later row.

    The precision follows Λ' = γΛ + (1 − γ)Λ₀ + aaᵀ/σ², kept as a triangular R with RᵀR = Λ. The
    sum over rewards fades by γ but that over perturbations by √γ, which keeps the members'
    covariance at Λ⁻¹. `state` is [R | reward sum | perturbation sum]. A step costs width³.
    """

    transient = ("prior", "pull", "solutions")

    def __init__(self, prior_root: Tensor, start: Tensor, std: float, retention: float) -> None:
        self.std, self.retention = std, retention
        prior = torch.linalg.qr(torch.linalg.inv(prior_root), mode="r").R
        self.prior = prior.expand(*start.shape[:2], -1, -1)
        self.pull = prior.T @ prior @ start
        self.state = torch.cat([self.prior, torch.zeros_like(start), torch.zeros_like(start)], 3)
        self.restored()

    def restored(self) -> None:
        factor, rewards, perturbations = self._parts()
        total = self.pull + rewards + perturbations
        half = torch.linalg.solve_triangular(factor.mT, total, upper=False)
        self.solutions = torch.linalg.solve_triangular(factor, half, upper=True).permute(0, 3, 1, 2)

    @property
    def root(self) -> Tensor:
        return torch.linalg.inv_ex(self._parts()[0]).inverse

    def update(self, a: Tensor, arm: Tensor, reward: Tensor, noise: Tensor) -> None:
        factor, rewards, perturbations = self._parts()
        is_played = arm == torch.arange(factor.shape[1], device=arm.device)
        row = is_played[..., None, None] * a.unsqueeze(1) / self.std
        kept, renewed = math.sqrt(self.retention), math.sqrt(1 - self.retention)
        stacked = torch.cat([kept * factor, renewed * self.prior, row], 2)
        factor.copy_(torch.linalg.qr(stacked, mode="r").R)
        rewards.mul_(self.retention).addcmul_(row.mT, reward.unsqueeze(1), value=1 / self.std)
        perturbations.mul_(kept).addcmul_(row.mT, noise.unsqueeze(1))
        self.restored()

    def _parts(self) -> tuple[Tensor, ...]:
        width, columns = self.pull.shape[2:]
        return self.state.split([width, columns, columns], 3)
