"""The one loss: perturbed targets, and an anchor to each member's own prior draw."""

from typing import Self

import torch
from torch import Tensor

from ensemble_torch.data import Rows
from ensemble_torch.heads.base import Head, Weights, played
from ensemble_torch.model.draws import Randomness
from ensemble_torch.model.likelihoods import Likelihood
from ensemble_torch.model.scaler import Scaler
from ensemble_torch.model.settings import Settings
from ensemble_torch.model.tuning.constants import Constants
from ensemble_torch.storage.state import Stateful, replaced


class Loss(Stateful):
    """Holds the members' anchors, and computes the loss that each member m minimises.

    Lₘ(θ) = Σ_s (r_s + w_sm − f_θ(x_s))² / σ² + (θ − θ₀ₘ)ᵀ Σ₀⁻¹ (θ − θ₀ₘ)

    This is Lu and Van Roy (2017), section 3. With forgetting, a row's term is multiplied by
    `retention` for each later row.
    """

    _saved = {"anchors": "anchors"}
    transient = ("priors",)

    def __init__(
        self,
        head: Head,
        likelihood: Likelihood,
        randomness: Randomness,
        scaler: Scaler,
        retention: float,
        constants: Constants,
    ) -> None:
        self.head, self.likelihood, self.randomness = head, likelihood, randomness
        self.scaler, self.retention, self.constants = scaler, retention, constants
        self.runs, self.members = randomness.runs, randomness.members
        self.dtype, self.device = scaler.dtype, randomness.device
        self.anchors, self.prior_draws = randomness.anchors(head, self.dtype)
        """`prior_draws` has a draw for each network, whatever the anchors' scale, and buffers."""
        self.restored()
        if randomness.draws.given_anchors is not None:
            self._use_anchors(torch.from_numpy(randomness.draws.given_anchors))

    def restored(self) -> None:
        self.priors = {n: p.to(self.device, self.dtype) for n, p in self.head.priors().items()}

    def apply(self, settings: Settings) -> None:
        """Hands new settings to the scaler and the likelihood."""
        self.scaler.apply(settings)
        self.likelihood.apply(settings.noise_std, settings)

    def under(self, settings: Settings) -> Self:
        """Returns a copy with these settings, and leaves this loss as it is."""
        other = replaced(self, scaler=replaced(self.scaler), likelihood=replaced(self.likelihood))
        other.apply(settings)
        return other

    def of_networks(self) -> Self:
        """Returns the loss of the networks under an exact last layer, with a noise of its own.

        Each network has the perturbations of its first member, and starts nearer the prior's mean.
        """
        is_whole = (
            self.head.traits.keeps_initialisation or self.randomness.draws.given_anchors is not None
        )
        share = 1.0 if is_whole else self.constants.network_start
        anchors = {n: p.mean.lerp(self.prior_draws[n], share) for n, p in self.priors.items()}
        own = {"anchors": anchors, "prior_draws": self.prior_draws | anchors}
        return replaced(
            self, members=self.randomness.networks, likelihood=replaced(self.likelihood), **own
        )

    def add_arms(self, count: int) -> None:
        """Appends arms to the head, and draws their anchors."""
        assert self.head.arms is not None
        self.head.arms += count
        anchors, self.prior_draws = self.randomness.anchors(self.head, self.dtype)
        self.widen_anchors(anchors)

    def widen_anchors(self, wider: Weights) -> None:
        """Appends the anchors of the head's new arms, which it takes from `wider`."""
        self.anchors = widen(self.anchors, wider)
        self.restored()

    def of_arms(self, weights: Weights, kept: Tensor) -> Weights:
        """Returns the weights without the entries of the arms that are not `kept`."""
        return {n: w[:, :, kept] if n in self.head.per_arm else w for n, w in weights.items()}

    def keep_arms(self, kept: Tensor) -> None:
        """Removes all the other arms from the head, and from the anchors."""
        self.head.arms, self.anchors = len(kept), self.of_arms(self.anchors, kept)
        self.restored()

    def __call__(self, weights: Weights, rows: Rows, seen: int) -> Tensor:
        """Estimates Lₘ / seen, as (runs, members), from `rows`, a fair sample of `seen` rows."""
        return self.data(weights, rows).mean(-1) + self.anchor(weights) / seen

    def data(self, weights: Weights, rows: Rows) -> Tensor:
        """Returns each row's term in the loss, as (runs, members, rows)."""
        terms = self.likelihood.loss(played(self.head.forward(weights, rows.x), rows.arm), rows)
        return terms if rows.share is None else terms * rows.share.unsqueeze(1)

    def anchor(self, weights: Weights, anchors: Weights | None = None) -> Tensor:
        """Returns the anchor term (θ − θ₀ₘ)ᵀ Σ₀⁻¹ (θ − θ₀ₘ), as (runs, members)."""
        whitened = {}
        for name, prior in self.priors.items():
            pair = weights[name], (anchors or self.anchors)[name]
            whitened[name] = prior.whiten(
                torch.sub(*(for_each_member(w, self.members) for w in pair))
            )
        return self.flatten(whitened).square().sum(2)

    def gradient(self, weights: Weights, rows: Rows, seen: int) -> Weights:
        """Returns the gradient of `self(weights, rows, seen)`, by autograd."""
        return self.value_and_gradient(weights, rows, seen)[1]

    @torch.enable_grad()
    def value_and_gradient(self, weights: Weights, rows: Rows, seen: int) -> tuple[Tensor, Weights]:
        leaves = {name: weights[name].detach().requires_grad_() for name in self.priors}
        values = self(weights | leaves, rows, seen)
        # A sum, not a mean: no run's or member's gradient depends on how many there are.
        gradients = torch.autograd.grad(values.sum(), [*leaves.values()])
        return values.detach(), dict(zip(leaves, gradients, strict=True))

    def flatten(self, weights: Weights) -> Tensor:
        """Joins each member's weights, without any buffers, into (runs, members, size)."""
        parts = (weights[name].reshape(*weights[name].shape[:2], -1) for name in self.priors)
        return torch.cat([for_each_member(part, self.members) for part in parts], 2)

    def unflatten(self, flat: Tensor) -> Weights:
        """Splits (runs, members, size) vectors back into named weights."""
        parts = flat.split([prior.mean.numel() for prior in self.priors.values()], 2)
        return {
            name: part[:, : anchor.shape[1]].reshape(anchor.shape)
            for (name, anchor), part in zip(self.anchors.items(), parts, strict=True)
        }

    def _use_anchors(self, given: Tensor) -> None:
        shape = self.flatten(self.anchors).shape
        if given.shape != shape[1:]:
            raise ValueError(f"anchors must be {tuple(shape[1:])}, not {tuple(given.shape)}")
        self.anchors = self.unflatten(given.to(self.device, self.dtype).expand(shape).contiguous())
        self.prior_draws |= {n: w[:, : self.randomness.networks] for n, w in self.anchors.items()}


def for_each_member(weight: Tensor, members: int) -> Tensor:
    """Expands a weight that is held for each network, or only once, to (runs, members, ...)."""
    if weight.shape[1] == members:
        return weight
    return weight[:, torch.arange(members, device=weight.device) % weight.shape[1]]


def widen(weights: Weights, wider: Weights) -> Weights:
    """Returns `weights`, extended by the entries of the arms that only `wider` has."""
    return {
        name: torch.cat([own, wider[name][:, : own.shape[1], own.shape[2] :]], 2)
        if own.shape[2:] != wider[name].shape[2:]
        else own
        for name, own in weights.items()
    }
