"""The one loss: perturbed targets, and an anchor to each member's own prior draw."""

import math
from functools import partial
from typing import Self

import torch
from torch import Tensor

from ensemble_torch.data import Kept, Rows
from ensemble_torch.heads.base import Head, Weights, played
from ensemble_torch.model.draws import Randomness
from ensemble_torch.model.likelihoods import Likelihood
from ensemble_torch.model.scaler import FollowingScaler, Scaler
from ensemble_torch.model.settings import Found, Settings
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
    settings: Settings
    kept: Kept
    """The arms that stayed at the latest `take_arms`."""

    def __init__(
        self,
        head: Head,
        likelihood: Likelihood,
        randomness: Randomness,
        scaler: Scaler,
        retention: float,
        constants: Constants,
        noise_std: float | None = None,
    ) -> None:
        self.noise_std = noise_std
        """The rewards' noise in their own units, if the user gave it."""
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
        """Adopts new settings, and hands them to the scaler and the likelihood."""
        if isinstance(settings, Found) and isinstance(self.scaler, FollowingScaler):
            self.scaler.apply(settings, self.likelihood.bounds[0] > -math.inf, self.constants)
        self.likelihood.apply(settings.noise.std, settings.noise)
        self.settings = settings

    def copy(self) -> Self:
        """Returns a loss whose settings can change apart from this one's."""
        return replaced(self, scaler=replaced(self.scaler), likelihood=replaced(self.likelihood))

    def of_networks(self) -> Self:
        """Returns the loss of the networks under an exact last layer, with a noise of its own.

        Each network has the perturbations of its first member, and starts nearer the prior's mean.
        """
        has_anchors = self.randomness.draws.given_anchors is not None
        is_whole = self.head.traits.keeps_initialisation or has_anchors
        share = 1.0 if is_whole else self.constants.network_start
        anchors = {n: p.mean.lerp(self.prior_draws[n], share) for n, p in self.priors.items()}
        own = {"anchors": anchors, "prior_draws": self.prior_draws | anchors}
        return replaced(self.copy(), members=self.randomness.networks, **own)

    def example_row(self) -> Tensor:
        """Returns a valid embedded row, as (runs, 1, width), with which to find shapes."""
        return self.scaler.embed(self.head.encode(self.head.example_row(self.runs, self.device)))

    def take_arms(self, kept: Kept, drawn: Weights) -> None:
        """Keeps these arms' anchors, and takes those of the head's new arms from `drawn`."""
        self.kept, self.anchors = kept, carried(self.anchors, drawn, kept)
        self.restored()

    def __call__(self, weights: Weights, rows: Rows, seen: int) -> Tensor:
        """Estimates Lₘ / seen, as (runs, members), from `rows`, a fair sample of `seen` rows."""
        return self.data(weights, rows).mean(-1) + self.anchor(weights) / seen

    def data(self, weights: Weights, rows: Rows) -> Tensor:
        """Returns each row's term in the loss, as (runs, members, rows)."""
        terms = self.likelihood.loss(played(self.head.forward(weights, rows.x), rows.arm), rows)
        return terms if rows.share is None else terms * rows.share.unsqueeze(1)

    def slope(self, output: Tensor, rows: Rows) -> Tensor:
        """Returns the derivative of `data` with respect to the played outputs."""
        slope = self.likelihood.slope(output, rows)
        return slope if rows.share is None else slope * rows.share.unsqueeze(1)

    def anchor(self, weights: Weights, anchors: Weights | None = None) -> Tensor:
        """Returns the anchor term (θ − θ₀ₘ)ᵀ Σ₀⁻¹ (θ − θ₀ₘ), as (runs, members)."""
        each, anchors = partial(for_each_member, members=self.members), anchors or self.anchors
        gaps = {n: p.whiten(each(weights[n]) - each(anchors[n])) for n, p in self.priors.items()}
        return self.flatten(gaps).square().sum(2)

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


def carried(weights: Weights, fill: Weights, kept: Kept = slice(None)) -> Weights:
    """Carries weights over to other arms: the `kept` ones' entries, and then new ones from `fill`.

    `fill` has the new shapes. A weight whose shape stays has no axis of arms.
    """
    taken = {n: w[:, :, kept] for n, w in weights.items() if w.shape[2:] != fill[n].shape[2:]}
    return weights | {
        name: torch.cat([own, fill[name][:, : own.shape[1], own.shape[2] :]], 2)
        for name, own in taken.items()
    }
