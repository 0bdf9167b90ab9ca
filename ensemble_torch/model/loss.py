"""The one loss: perturbed targets, and an anchor to each member's own prior draw."""

import torch
from torch import Tensor

from ensemble_torch.data import Rows
from ensemble_torch.heads.base import Head, Weights, played
from ensemble_torch.model.likelihoods import Likelihood
from ensemble_torch.storage.state import Stateful


class Loss(Stateful):
    """Lₘ(θ) = Σ_s (r_s + w_sm − f_θ(x_s))² / σ² + (θ − θ₀ₘ)ᵀ Σ₀⁻¹ (θ − θ₀ₘ), for each member m.

    This is Lu and Van Roy (2017), section 3. With forgetting, a row's term is multiplied by
    `retention` for each later row.
    """

    def __init__(
        self, head: Head, likelihood: Likelihood, anchors: Weights, members: int, retention: float
    ) -> None:
        self.head = head
        self.likelihood = likelihood
        self.anchors = anchors
        self.members = members
        self.retention = retention
        self.restored()

    transient = ("priors",)

    def restored(self) -> None:
        like = next(iter(self.anchors.values()))
        self.runs, self.dtype, self.device = len(like), like.dtype, like.device
        self.priors = {n: p.to(self.device, self.dtype) for n, p in self.head.priors().items()}

    def __call__(self, weights: Weights, rows: Rows, seen: int) -> Tensor:
        """(runs, members): Lₘ / seen, estimated from `rows`, a fair sample of `seen` rows."""
        return self.data(weights, rows).mean(-1) + self.anchor(weights) / seen

    def data(self, weights: Weights, rows: Rows) -> Tensor:
        """(runs, members, rows): each row's term."""
        return self.likelihood.loss(played(self.head.forward(weights, rows.x), rows.arm), rows)

    def anchor(self, weights: Weights) -> Tensor:
        """(runs, members): the anchor term."""
        distances = [
            prior.whiten(weights[name] - self.anchors[name]).square().flatten(2).sum(2)
            for name, prior in self.priors.items()
        ]
        return torch.stack(torch.broadcast_tensors(*distances)).sum(0)

    def gradient(self, weights: Weights, rows: Rows, seen: int) -> Weights:
        """The gradient of `self(weights, rows, seen)`, by autograd."""
        leaves = {name: weight.detach().requires_grad_() for name, weight in weights.items()}
        with torch.enable_grad():
            # A sum, not a mean: no run's or member's gradient depends on how many there are.
            total = self(leaves, rows, seen).sum()
        return dict(zip(leaves, torch.autograd.grad(total, list(leaves.values())), strict=True))

    def flatten(self, weights: Weights) -> Tensor:
        """(runs, members, size): each member's weights in one vector."""
        return torch.cat([w.flatten(2).expand(-1, self.members, -1) for w in weights.values()], 2)

    def unflatten(self, flat: Tensor) -> Weights:
        """The inverse of `flatten`."""
        parts = flat.split([prior.mean.numel() for prior in self.priors.values()], 2)
        return {
            name: part[:, : anchor.shape[1]].reshape(anchor.shape)
            for (name, anchor), part in zip(self.anchors.items(), parts, strict=True)
        }
