"""Members' linear readouts that are solved exactly, and solved again at each refit."""

import math

import torch
from torch import Tensor

from ensemble_torch._arrays import cast
from ensemble_torch.data import Rows
from ensemble_torch.gaussian import Gaussian
from ensemble_torch.heads import Weights
from ensemble_torch.heads.base import OUTPUT_STD
from ensemble_torch.model.likelihoods import CrossEntropy
from ensemble_torch.model.loss import Loss
from ensemble_torch.model.noise import MeasuredNoise, neglect, spread
from ensemble_torch.model.units import LogOdds
from ensemble_torch.solvers.prior_choice import PriorChoice
from ensemble_torch.solvers.recursions import Potter
from ensemble_torch.solvers.sums import Sums, cross_products, factorise
from ensemble_torch.storage.state import Stateful

_BY_ARM = ("anchors", "learned", "unseen", "explained", "click_spread")


class Readout(Stateful):
    """Between refits this is the paper's update, on fixed features with a fixed prior and noise.

    Rows have the features for their x. `prior` is that of the (outputs, width) weights, the first
    of which are the head's weights `names`, and `anchors` is (runs, outputs, width, members). Where
    the noise is measured, `choice` sets the prior instead.

    `learned` holds the cross products of the rows up to the last refit, and `unseen` of later ones.
    """

    _saved = {n: n for n in ("recursion", "choice", *_BY_ARM)}

    def __init__(
        self,
        loss: Loss,
        names: tuple[str, ...],
        prior: Gaussian,
        anchors: Tensor,
        choice: PriorChoice | None,
    ) -> None:
        self.loss, self.names, self.prior = loss, names, prior
        self.anchors, self.choice = anchors, choice
        self.recursion = Potter(_inverse_root(_precision(prior.root())), anchors)
        runs, outputs, width, _ = anchors.shape
        self.learned = anchors.new_zeros(runs, outputs, width + 2, width + 2)
        self.unseen = torch.zeros_like(self.learned)
        self.explained = anchors.new_zeros(runs, outputs)
        self.click_spread = torch.ones_like(self.explained)
        """For clicks, the factors that a measured noise level has in it."""

    @property
    def solutions(self) -> Tensor:
        """(runs, members, outputs, width)"""
        return self.recursion.solutions

    @property
    def root(self) -> Tensor:
        """(runs, outputs, width, width): S, where S Sᵀ is the posterior covariance."""
        return self.recursion.root

    def as_weights(self, solutions: Tensor) -> Weights:
        """The head's own weights among (runs, members, outputs, width) ones."""
        shapes = [self.loss.priors[name].mean.shape for name in self.names]
        sizes = [shape[1:].numel() for shape in shapes]
        parts = solutions[..., : sum(sizes)].to(self.loss.dtype).split(sizes, 3)
        return {
            name: part.reshape(*part.shape[:2], *shape)
            for name, part, shape in zip(self.names, parts, shapes, strict=True)
        }

    def add(self, rows: Rows) -> None:
        target, std = self.loss.units.target(rows.reward), self.loss.noise.of(rows.arm)
        phi, noise = cast(rows.x, torch.float64), cast(rows.noise, torch.float64)
        if rows.weight is not None:  # These are linearised clicks.
            std = rows.weight.rsqrt().unsqueeze(1)
            noise = noise * self.click_spread.gather(1, rows.arm).unsqueeze(2)
        self.recursion.update(phi, rows.arm, target, noise, std)

    def unseen_errors(self, rows: Rows) -> Tensor:
        """(runs, outputs): Σ e² / (1 + φᵀΣφ/σ²) over these rows, which `add` has just had.

        e is the posterior mean's error just before a row, and the divisor takes out the part of it
        that is the mean's own doubt. That sum is also the rise in the loss's minimum, as used here.
        """
        products = cross_products(rows, self.loss.units, self.anchors.shape[1])
        self.unseen += products
        before, self.explained = self.explained, self._explained(self.learned + self.unseen)
        return (Sums.of(products, self.loss.units).squares - self.explained + before).clamp(min=0)

    def weigh_priors(self, fading: float) -> None:
        noise = self.loss.noise
        if self.choice is not None and isinstance(noise, MeasuredNoise):
            learned, unseen = (Sums.of(part, noise.units) for part in (self.learned, self.unseen))
            self.choice.review(learned, unseen, noise.units.scale, noise.units.seen.span(), fading)

    def fold_in_unseen(self) -> None:
        """Makes `learned` hold all the rows. Those since the last refit count as equally old."""
        rows = self.unseen[..., -2, -2].sum(1)[:, None, None, None]
        kept = self.loss.retention**rows
        self.learned = kept * self.learned + (kept / self.loss.retention).sqrt() * self.unseen

    def solve(self, products: Tensor, repeats: float = 1.0, level: bool = True) -> None:
        """θₘ = (ΦᵀΦ + Λ)⁻¹ (Λθ₀ₘ + Φᵀy + σ Φᵀwₘ), where Λ = σ² Σ₀⁻¹ and wₘ is unit noise.

        Each row behind the `cross_products` stands for `repeats` rows. `level` lets a measured
        noise level follow the number of parameters that these rows fit.
        """
        width = self.anchors.shape[2]
        self.learned = repeats * products[..., : width + 2]
        self.unseen = torch.zeros_like(self.learned)
        sums = Sums.of(self.learned, self.loss.units)
        if self.choice is None:
            ridge = self._std() ** 2 * _precision(self.prior.root())
        else:
            ridge = self.choice.ridge(sums, self.choice.variances())
        root = _inverse_root(sums.gram + ridge)
        if level and self.loss.randomness.renews:
            self._set_level(_fitted_parameters(sums, root))
        std, noise = self._std(), repeats * products[..., :width, width + 2 :]
        if self.loss.randomness.renews:
            noise = repeats**0.5 * self._draw_afresh(sums.gram, std * _inverse_root(ridge))
        members = root @ (root.mT @ (ridge @ self.anchors + sums.pull + std * noise))
        self.recursion = Potter(std * root, members)
        self.explained = self._explained(self.learned)

    def take_over(self, old: "Readout") -> None:
        """Goes on from a readout with fewer arms, which stay exactly as they are."""
        kept, self.choice = old.anchors.shape[1], old.choice
        if self.choice is not None:  # A new arm starts at the prior that is now in use.
            self.learned[:, :kept] = old.learned
            self.solve(self.learned, level=False)
        self.recursion.state[:, :kept] = old.recursion.state
        for name in _BY_ARM:
            getattr(self, name)[:, :kept] = getattr(old, name)
        self._publish_anchors()

    def _publish_anchors(self) -> None:
        self.loss.anchors = self.loss.anchors | self.as_weights(self.anchors.permute(0, 3, 1, 2))

    def _set_level(self, fitted: Tensor) -> None:
        noise, units = self.loss.noise, self.loss.units
        if isinstance(noise, MeasuredNoise):
            noise.set_level(fitted)
        elif isinstance(units, LogOdds):  # A prior of the user's asks for the whole posterior.
            self.click_spread = neglect(units.plays) * (1 if units.given else spread(fitted))

    def _std(self) -> Tensor:
        std = torch.as_tensor(self.loss.noise.std, dtype=torch.float64, device=self.loss.device)
        return std[..., None, None]

    def _explained(self, products: Tensor) -> Tensor:
        """(runs, outputs): by how much the posterior mean lowers the loss, from yᵀy."""
        pull = Sums.of(products, self.loss.units).pull
        return (self.recursion.root.mT @ pull / self._std()).square().sum((2, 3))

    def _draw_afresh(self, gram: Tensor, prior_root: Tensor) -> Tensor:
        """Draws new anchors, and returns Φᵀw for new perturbations w.

        A root of ΦᵀΦ serves as the rows, which may be gone.
        """
        (runs, outputs, width, _), randomness = gram.shape, self.loss.randomness
        size = gram.diagonal(dim1=2, dim2=3)
        root = factorise(gram + torch.diag_embed(1e-10 * size + 1e-30)).mT
        noise = randomness.noise(outputs * width, afresh=True).reshape(runs, outputs, width, -1)
        unit = randomness.unit_anchors(outputs, width).permute(0, 2, 3, 1)
        if isinstance(clicks := self.loss.likelihood, CrossEntropy):
            share = self.click_spread[..., None, None]
            unit, noise = share * unit, share * clicks.spread * noise
        if randomness.draws.given_anchors is None:
            self.anchors = self.prior.mean.unsqueeze(2) + prior_root @ unit
            self._publish_anchors()
        return root @ noise


def readout_names(loss: Loss) -> tuple[str, ...]:
    """The weights of a head's linear last layer; none if it has no such layer."""
    return tuple(name for name in loss.head.per_arm if name in loss.priors)


def readout_prior(loss: Loss, names: tuple[str, ...]) -> Gaussian:
    """The prior of the (outputs, width) weights that multiply a head's `last_hidden`."""
    priors = loss.head.priors()
    parts = [priors[name].to(loss.device, torch.float64) for name in names]
    means = [part.mean.reshape(loss.head.outputs, -1) for part in parts]
    stds = [(part.std * torch.ones_like(part.mean))[0].reshape(-1) for part in parts]
    return Gaussian(torch.cat(means, 1), torch.cat(stds), parts[0].correlation_root)


def make_readout(
    loss: Loss, names: tuple[str, ...], hidden: bool = False, inputs: int = 0
) -> Readout:
    """For the weights `names`, which multiply `hidden` units or else the inputs.

    `inputs` more weights, for the inputs beside the hidden units, start at zero.
    """
    own, outputs = readout_prior(loss, names), loss.head.outputs
    parts = [loss.anchors[n].reshape(loss.runs, loss.members, outputs, -1) for n in names]
    anchors = torch.constant_pad_nd(torch.cat(parts, 3).double(), (0, inputs)).permute(0, 2, 3, 1)
    if not loss.noise.measured:
        return Readout(loss, names, own, anchors.contiguous(), None)
    own_std = torch.as_tensor(own.std)
    std = torch.constant_pad_nd(own_std, (0, inputs), OUTPUT_STD / math.sqrt(inputs or 1))
    place = torch.arange(len(std), device=loss.device)
    is_own, is_extra = place < len(own_std) - loss.head._has_intercept, place >= len(own_std)
    groups = (is_own, is_extra) if hidden else (is_extra, is_own)
    choice = PriorChoice(
        loss.runs, std**2 * groups[0], std**2 * groups[1], (hidden, bool(inputs) or not hidden)
    )
    prior = Gaussian(torch.constant_pad_nd(own.mean, (0, inputs)), std)
    return Readout(loss, names, prior, anchors.contiguous(), choice)


def _fitted_parameters(sums: Sums, root: Tensor) -> Tensor:
    """(runs, 1): the trace of (ΦᵀΦ + Λ)⁻¹ ΦᵀΦ, averaged over the arms by their rows."""
    traces = (sums.gram @ root * root).sum((2, 3))
    return (traces * sums.rows).sum(1, keepdim=True) / sums.rows.sum(1, keepdim=True)


def _inverse_root(matrix: Tensor) -> Tensor:
    """S, such that S Sᵀ is the matrix's inverse."""
    identity = torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)
    return torch.linalg.solve_triangular(factorise(matrix), identity, upper=True)


def _precision(root: Tensor) -> Tensor:
    """(L Lᵀ)⁻¹, for a lower triangular L."""
    identity = torch.eye(len(root), dtype=root.dtype, device=root.device)
    inverse = torch.linalg.solve_triangular(root, identity, upper=False)
    return inverse.T @ inverse
