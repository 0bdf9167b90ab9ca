"""Recursive least squares for all members at once, with and without forgetting.

Each class starts from a root of the covariance, which broadcasts to (runs, outputs, width, width),
and from the (runs, outputs, width, members) solutions. Each offers `solutions`, as (runs, members,
outputs, width), and `root`, where root · rootᵀ is the posterior covariance.

`update` takes (runs, rows, width) features a, their (runs, rows) arms and targets, their (runs,
rows, members) unit perturbations, and the noise σ: a number, or (runs, 1, rows).
"""

import math

import torch
from torch import Tensor

from ensemble_torch.nn import recursion
from ensemble_torch.storage.state import Stateful


class Potter(Stateful):
    """Runs recursive least squares without forgetting, in Potter's square-root form.

    It holds a state of `nn.recursion`, the update that `ExactLinear` also runs.
    """

    _saved = {"root_and_members": "state"}
    transient = ("root", "solutions")

    def __init__(self, root: Tensor, start: Tensor) -> None:
        stack, _, width, members = start.shape
        self.extend(start.new_empty(stack, 0, width, width + members), root, start)

    def extend(self, state: Tensor, root: Tensor, start: Tensor) -> None:
        """Sets the state to that of some outputs, followed by new ones.

        Many outputs get some spare room, so that one more needs no copy.
        """
        stack, known, width, columns = (old := state).shape
        total = known + start.shape[1]
        if old.untyped_storage().nbytes() < stack * total * width * columns * old.element_size():
            # With each member's weights together in memory, arms are scored twice as quickly.
            state = old.new_empty(stack, total + total // 32, columns, width).mT
            state[:, :known] = old
        self.state = state.as_strided((stack, total, width, columns), state.stride())
        self.state[:, known:, :, :width], self.state[:, known:, :, width:] = root, start
        self.restored()

    def restored(self) -> None:
        width = self.state.shape[2]
        if self.state.stride(2) != 1:  # A file's layout would round differently.
            self.state = self.state.mT.contiguous().mT
        self.root = self.state[..., :width]
        self.solutions = self.state[..., width:].permute(0, 3, 1, 2)

    def update(
        self, a: Tensor, arm: Tensor, target: Tensor, noise: Tensor, std: Tensor | float
    ) -> None:
        recursion.update(self.state, a, arm, target, noise, std)


class Discounted(Stateful):
    """Runs recursive least squares in which each later row multiplies a row's weight by γ.

    The precision follows Λ' = γΛ + (1 − γ)Λ₀ + aaᵀ/σ², kept as a triangular R with RᵀR = Λ, and θ
    solves Rθ = b + p. The rewards' part b fades like R, but the perturbations' part p does not,
    which keeps the members' covariance at Λ⁻¹. `state` is [R | b | p], so that one QR factorisation
    updates all three without squaring the condition number. A step costs width³.
    """

    _saved = {"factor_and_sums": "state"}
    transient = ("solutions",)

    def __init__(self, root: Tensor, start: Tensor, retention: float) -> None:
        self.retention = retention
        self.width, self.members = start.shape[2:]
        factor = torch.linalg.qr(torch.linalg.inv(root), mode="r").R
        self.anchor(factor, start)
        self.state = self.prior.clone()
        self.restored()

    def anchor(self, factor: Tensor, start: Tensor) -> None:
        """Sets the `prior`, the state to which the forgotten part returns."""
        factor = factor.expand(*start.shape[:2], -1, -1).contiguous()
        self.prior = torch.cat([factor, factor @ start.contiguous(), torch.zeros_like(start)], 3)

    def restored(self) -> None:
        factor, rewards, noise = self.state.split([self.width, self.members, self.members], 3)
        solutions = torch.linalg.solve_triangular(factor, rewards + noise, upper=True)
        self.solutions = solutions.permute(0, 3, 1, 2)

    @property
    def root(self) -> Tensor:
        return torch.linalg.inv_ex(self.state[..., : self.width]).inverse

    def update(
        self, a: Tensor, arm: Tensor, target: Tensor, noise: Tensor, std: Tensor | float
    ) -> None:
        rows, outputs = a.shape[1], torch.arange(self.state.shape[1], device=arm.device)
        age = torch.arange(rows - 1, -1, -1, dtype=a.dtype, device=a.device).unsqueeze(1)
        faded = recursion.whitened(a, target, std) * self.retention ** (age / 2)
        new = torch.cat([faded[..., :-1], faded[..., -1:].expand_as(noise), noise], 2)
        new = (arm.unsqueeze(1) == outputs.unsqueeze(1)).unsqueeze(3) * new.unsqueeze(1)
        kept = self.retention**rows
        stacked = torch.cat([self.state, math.sqrt(1 - kept) * self.prior, new], 2)
        stacked[:, :, : self.width, : -self.members] *= math.sqrt(kept)
        self.state.copy_(recursion.triangular(stacked, self.width))
        self.restored()
