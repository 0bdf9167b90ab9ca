"""Newton's method on the autograd loss."""

from collections.abc import Callable

import torch
from torch import Tensor

from ensemble_torch.data import Rows
from ensemble_torch.model.solvers.iterative import ReplaySolver

_Objective = Callable[[Tensor], Tensor]
"""Maps (runs, members, size) weights to their (runs, members) losses."""

_MOST_ITERATIONS = 100
_MOST_WEIGHTS = 5_000


class Newton(ReplaySolver):
    """Minimises the loss over all stored rows after each new one, by Newton's method.

    It knows nothing of the head. It is exact up to `capacity` rows, and slow: it is for checks and
    small models.

    Args:
        capacity: the most rows to store.
    """

    weighs_rows = True

    def setup(self) -> None:
        size = sum(prior.mean.numel() for prior in self.loss.priors.values())
        if self.loss.head.shared or size > _MOST_WEIGHTS:
            raise ValueError(
                f'the "newton" solver needs members that share no weights and have at most '
                f'{_MOST_WEIGHTS:,} each; use "adam"'
            )
        super().setup()

    def train(self) -> None:
        rows, loss = self.replay.everything(), self.loss

        def objective(theta: Tensor) -> Tensor:
            return loss(loss.unflatten(theta) | self.buffers, rows, self.replay.seen)

        theta = loss.flatten(self.weights)
        for _ in range(_MOST_ITERATIONS):
            value, gradient, hessian = _derivatives(objective, theta)
            step = _newton_step(gradient, hessian)
            rounding = 100 * torch.finfo(theta.dtype).eps * (1 + value.abs())
            before, theta = theta, _backtrack(objective, theta, step, value + rounding)
            if ((gradient * (before - theta)).sum(-1) <= rounding).all():
                break
        self.flat.copy_(self.pack(loss.unflatten(theta)))

    def learn(self, rows: Rows, passes: int = 1) -> None:
        self.add(rows)
        self.train()

    def bytes_per_run(self, steps: int) -> int:
        size = self.flat.numel() // (self.loss.runs * self.loss.members)
        hessians = 32 * self.loss.members * size * (size + min(steps, self.capacity))
        return super().bytes_per_run(steps) + hessians


def _derivatives(objective: _Objective, theta: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each member's loss, its gradient, and its (runs, members, size, size) Hessian."""
    with torch.enable_grad():
        theta = theta.detach().requires_grad_()
        value = objective(theta)
        (gradient,) = torch.autograd.grad(value.sum(), theta, create_graph=True)
        # Members are independent, so one pass gives the same row of all their Hessians.
        identity = torch.eye(theta.shape[-1], dtype=theta.dtype, device=theta.device)
        directions = identity[:, None, None].expand(-1, *theta.shape)
        hessian = [
            torch.autograd.grad(gradient, theta, part, retain_graph=True, is_grads_batched=True)[0]
            for part in directions.split(64)
        ]
    return value.detach(), gradient.detach(), torch.cat(hessian).permute(1, 2, 0, 3)


def _newton_step(gradient: Tensor, hessian: Tensor) -> Tensor:
    """Returns the Newton step H⁻¹g.

    Where a network's H is indefinite, the absolute values of its eigenvalues are used, so that the
    step goes downhill.
    """
    factor, failed = torch.linalg.cholesky_ex(hessian)
    if not failed.any():
        return torch.cholesky_solve(gradient.unsqueeze(-1), factor).squeeze(-1)
    values, vectors = torch.linalg.eigh(hessian)
    sizes = values.abs().clamp(min=1e-8 * values.abs().amax(-1, keepdim=True))
    return (vectors @ (vectors.mT @ gradient.unsqueeze(-1) / sizes.unsqueeze(-1))).squeeze(-1)


def _backtrack(objective: _Objective, theta: Tensor, step: Tensor, ceiling: Tensor) -> Tensor:
    """Returns θ − step, with each member's step halved until its loss is at most `ceiling`."""
    for _ in range(30):
        fine = (objective(theta - step) <= ceiling).unsqueeze(-1)
        if fine.all():
            break
        step = torch.where(fine, step, step / 2)
    return torch.where(fine, theta - step, theta)
