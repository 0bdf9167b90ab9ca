"""Linear heads: on the inputs themselves, or on random Fourier features of them."""

import math
from typing import Any

import torch
from torch import Tensor

from ensemble_torch import _checks, _modes
from ensemble_torch._arrays import append_one, library, like, product
from ensemble_torch.gaussian import Gaussian
from ensemble_torch.heads.base import OUTPUT_STD, Arms, Head, Weights
from ensemble_torch.streams import Stream


class LinearHead(Head):
    """Makes each member linear: f(x) = θᵀx, with θ ~ N(prior_mean, prior_cov).

    A prior is in the user's units, so it needs the agent's `noise_std`, with which the default is
    N(0, I), or the Bernoulli likelihood.

    Args:
        features: the number of inputs in a row, not counting `context`.
        arms: the number of arms or their names, or None for candidates. Each arm has its own θ.
        prior_mean: a number or a vector.
        prior_cov: a number, a diagonal or a matrix.
        bias: whether θ ends in an intercept; by default, only with `arms`. A prior may have one
            more entry for it. Otherwise a single number covers it too, and beside a longer prior it
            is N(0, 1). An agent that finds its own units always fits an intercept: that is the
            offset.
        context: the number of context features. x is then the candidate, the context, and each
            candidate feature's products with the context. Without the products, the context would
            add the same to every candidate.
    """

    linear = True
    per_arm: tuple[str, ...] = ("weight",)

    def __init__(
        self,
        features: int,
        arms: Arms = None,
        prior_mean: Any = None,
        prior_cov: Any = None,
        bias: bool | None = None,
        context: int = 0,
    ) -> None:
        super().__init__(features, arms, context)
        self.bias = arms is not None if bias is None else _checks.flag("bias", bias)
        self.traits.has_intercept = self.bias
        self.traits.has_prior = prior_mean is not None or prior_cov is not None
        if not (self.features or self.bias):
            raise ValueError("a head with no features needs its bias")
        self.prior = _parse_prior(prior_mean, prior_cov, self.slopes, self.bias)

    @property
    def slopes(self) -> int:
        """The number of an arm's weights, without the intercept."""
        return self.features + (self.features - self.traits.context) * self.traits.context

    def setup(
        self, runs: int, members: int, random: Stream, dtype: torch.dtype, user_units: bool
    ) -> None:
        if user_units:
            return
        self.bias = self.traits.has_intercept = True
        self.prior = unit_prior(self.slopes)

    def priors(self) -> dict[str, Gaussian]:
        prior = self.prior
        mean = prior.mean.expand(self.outputs, -1)
        return {"weight": Gaussian(mean, prior.std, prior.correlation_root)}

    def embed(self, x: Tensor) -> Tensor:
        x = with_products(x, self.traits.context) if self.traits.context else x
        return append_one(x) if self.bias else x

    def forward(self, weights: Weights, x: Tensor) -> Tensor:
        return linear_outputs(weights["weight"], x)


class RandomFeaturesHead(LinearHead):
    """Makes each member linear in random Fourier features (Rahimi and Recht, 2007).

    It approximates a Gaussian process whose kernel is exp(−|x − x'|² / (2 length_scale²)), and is
    solved exactly.

    Args:
        features: the number of inputs in a row, not counting `context`.
        arms: the number of arms or their names, or None for candidates.
        width: the number of random features.
        length_scale: the kernel's. The default, √features, suits standardised inputs.
        context: the number of context features that follow each candidate.
    """

    _saved = {"frequency": "frequency", "phase": "phase"}

    @_modes.on_the_cpu()
    def __init__(
        self,
        features: int,
        arms: Arms = None,
        width: int = 256,
        length_scale: float | None = None,
        context: int = 0,
    ) -> None:
        super().__init__(features, arms, bias=True, context=context)
        self.width = _checks.whole("width", width)
        length_scale = math.sqrt(self.features or 1) if length_scale is None else length_scale
        self.length_scale = _checks.positive("length_scale", length_scale)
        self.prior = unit_prior(self.width, 1.0)

    def setup(
        self, runs: int, members: int, random: Stream, dtype: torch.dtype, user_units: bool
    ) -> None:
        if not user_units:
            self.prior = unit_prior(self.width)
        frequency = random.normal(runs, self.features, self.width) / self.length_scale
        self.frequency = frequency.to(dtype)
        self.phase = (2 * math.pi * random.uniform(runs, 1, self.width)).to(dtype)

    def embed(self, x: Tensor) -> Tensor:
        return append_one(torch.baddbmm(self.phase, x, self.frequency).cos_().mul_(math.sqrt(2)))


def with_products(x: Any, context: int) -> Any:
    """Appends to (runs, rows, features) rows each candidate feature's products with the context."""
    products = x[..., :-context, None] * x[..., None, -context:]
    return library(x).concatenate([x, products.reshape(*x.shape[:2], -1)], 2)


def linear_outputs(weight: Tensor, x: Tensor) -> Tensor:
    """Multiplies (runs, rows, width) rows by a (runs, members, outputs, width) weight.

    The result is (runs, members, rows, outputs).
    """
    weight = like(weight, x)
    if (
        weight.shape[2] == 1 and len(x) > 1 and isinstance(x, Tensor) and not x.stride(0)
    ):  # All the runs have the same rows.
        return (weight.flatten(0, 2) @ x[0].mT).view(len(x), -1, x.shape[1], 1)
    if weight.shape[2] == 1:
        return product(weight[:, :, 0], x.mT)[..., None]
    if x.shape[1] > weight.shape[1]:  # Broadcasting would copy all the rows for each output.
        outputs = weight.reshape(len(weight), -1, x.shape[2]) @ x.mT
        return outputs.reshape(len(outputs), *weight.shape[1:3], -1).mT
    if library(x) is not torch and weight.shape[2] > weight.shape[1]:
        return (weight @ x.mT[:, None]).mT  # NumPy pays for each matrix, and never copies.
    # Outputs go first, as the exact solvers keep them, so that the weight is not copied.
    return (weight.swapaxes(1, 2) @ x.mT[:, None]).swapaxes(1, 2).mT


def unit_prior(width: int, std: float = OUTPUT_STD) -> Gaussian:
    """Returns the prior of `width` slopes and then an intercept, for standardised inputs.

    The slopes together give the output a deviation of `std`, and so does the intercept.
    """
    stds = torch.full((width + 1,), std / math.sqrt(width or 1), dtype=torch.float64)
    stds[-1] = std
    return Gaussian(torch.zeros_like(stds), stds)


def _parse_prior(mean: Any, cov: Any, features: int, bias: bool) -> Gaussian:
    centre = torch.from_numpy(_checks.array("prior_mean", 0.0 if mean is None else mean))
    spread = torch.from_numpy(_checks.array("prior_cov", 1.0 if cov is None else cov))
    if bias and centre.shape == (features,):
        centre = torch.cat([centre, centre.new_zeros(1)])
    if bias and spread.shape == (features,):
        spread = torch.cat([spread, spread.new_ones(1)])
    if bias and spread.shape == (features, features):
        spread = torch.block_diag(spread, spread.new_ones(1, 1))
    return Gaussian.parse(centre, spread, features + bias)
