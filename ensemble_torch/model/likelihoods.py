"""The likelihoods, which give a perturbed row's term in the loss.

Throughout, `output` is (runs, members, rows).
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ensemble_torch import _kinds
from ensemble_torch._arrays import as_tensor
from ensemble_torch.data import Rows
from ensemble_torch.model.settings import Noise
from ensemble_torch.nn.draws import with_moments
from ensemble_torch.storage.state import Stateful

_FLAT = 1e-12  # A curvature that is lost in rounding.


class Likelihood(Stateful, ABC):
    """The distribution of a reward given the head's output, and the loss that follows from it.

    Args:
        std: σ in the output's units: a number, (runs, 1) or (runs, outputs).
    """

    _saved = {}
    family: "Family | None" = None
    """The rewards' family of distributions, or None if they are Gaussian."""
    gain, spread = 1.0, 1.0
    squared_error = False
    """Whether the term is (r + w − f)² / σ², which a linear head can minimise exactly."""
    bounds = (-math.inf, math.inf)
    """The least and the greatest reward that can be learned."""
    knows_mean = True
    """Whether `mean` is the expected reward, and not just the output."""

    def __init__(self, std: Tensor | float) -> None:
        self.std = std
        self.base: Tensor | float = 0.0

    def apply(self, std: Tensor | float, noise: Noise) -> None:
        """Sets the noise σ, and the map from the output to a family's parameter."""
        self.std, self.base, self.gain = std, noise.base, noise.gain or self.gain

    def std_of(self, arm: Tensor) -> Tensor | float:
        """Returns σ for rows with these (runs, rows) arms: a number, or (runs, 1, rows)."""
        if not isinstance(self.std, Tensor):
            return self.std
        return (self.std if self.std.shape[1] == 1 else self.std.gather(1, arm)).unsqueeze(1)

    def mean(self, output: Tensor) -> Tensor:
        """Returns the expected reward for these outputs, in the units of `Rows.reward`."""
        return output

    def noise_at(self, mean: float, std: float) -> float:
        """Returns the deviation of rewards with this mean, in a model whose noise is `std`."""
        return std

    @abstractmethod
    def loss(self, output: Tensor, rows: Rows) -> Tensor:
        """Returns twice each perturbed row's negative log likelihood, shaped like `output`."""

    def slope(self, output: Tensor, rows: Rows) -> Tensor:
        """Returns the derivative of `loss` with respect to `output`."""
        return derivatives(lambda at: self.loss(at, rows), output, 1)[0]

    def residuals(self, output: Tensor, reward: Tensor) -> Tensor:
        """Returns the residuals: how far the (runs, rows) rewards lie above the forecasts."""
        return reward.unsqueeze(1) - output

    def linearised(self, output: Tensor, reward: Tensor, damping: float) -> tuple[Tensor, Tensor]:
        """Returns the targets and the weights of a squared error that approximates this loss."""
        raise NotImplementedError("a Gaussian's rows need no linearising")


class SquaredError(Likelihood):
    """Gaussian rewards, with each member's perturbation w added to the target."""

    squared_error = True
    large_error = 0.0
    """If not 0, the error of the members' mean, in σ, beyond which a row has a noise of its own."""

    def loss(self, output: Tensor, rows: Rows) -> Tensor:
        """Returns each row's squared error on its perturbed target, (r + w − f)² / σ²."""
        return self._errors(output, rows)[0].square()

    def _errors(self, output: Tensor, rows: Rows) -> tuple[Tensor, Tensor | float]:
        """Returns the standardised errors (f − r − w) / σ, and 1 / σ."""
        gain = 1 / self.std_of(rows.arm)
        if rows.weight is not None:
            # A row of weight u is a row of noise σ²/u, so its perturbation does not shrink with it.
            gain = gain * rows.weight.sqrt().unsqueeze(1)
        error = (output - rows.reward.unsqueeze(1)) * gain
        if not self.squared_error:
            return error, gain
        return error - self._perturbations(output, rows), gain

    def _perturbations(self, output: Tensor, rows: Rows) -> Tensor:
        """Returns the rows' perturbations in units of σ, each widened if its own error is large."""
        if not self.large_error:
            return rows.noise.mT
        error = (output.detach().mean(1, True) - rows.reward.unsqueeze(1)) / self.std_of(rows.arm)
        return rows.noise.mT * error.square_().sub_(self.large_error**2 - 1).clamp_(min=1).sqrt_()

    def slope(self, output: Tensor, rows: Rows) -> Tensor:
        if not self.squared_error:
            return super().slope(output, rows)
        error, gain = self._errors(output, rows)  # Autograd would take a fifth of a small step.
        return error.mul_(2 * gain)


class KnownNoise(SquaredError):
    """The paper's likelihood, in which reward = output + N(0, std²).

    Args:
        std: the noise's deviation, in the rewards' units.
    """


class Reweighted(SquaredError):
    """Gaussian rewards, with each perturbation added to the row's weight of 1."""

    squared_error = False

    def loss(self, output: Tensor, rows: Rows) -> Tensor:
        noise = rows.noise.mT
        if rows.weight is not None:  # A heavy row has the mean of its copies' perturbations.
            noise = noise * rows.weight.clamp(min=1).rsqrt().unsqueeze(1)
        return (1 + noise).clamp_(min=0) * super().loss(output, rows)


class Family(NamedTuple):
    """A family of reward distributions with one parameter, such as a click's log-odds."""

    name: str
    nll: Callable[[Tensor, Tensor], Tensor]
    """Maps (rows,) parameters and rewards to each row's negative log likelihood."""
    mean: Callable[[Tensor], Tensor] | None = None
    """Maps the parameter to the expected reward."""
    link: Callable[[Tensor], Tensor] | None = None
    """Maps the expected reward to the parameter."""
    bounds: tuple[float, float] = (-math.inf, math.inf)
    cumulants: Callable[[Tensor], list[Tensor]] | None = None
    """Maps the parameter to the reward's first three cumulants, which spares autograd's time.

    They are the nll's derivatives, once the reward is taken from the first.
    """


def _bernoulli(logit: Tensor, reward: Tensor) -> Tensor:
    return torch.nn.functional.softplus(logit, threshold=40) - reward * logit


def _poisson(log_rate: Tensor, reward: Tensor) -> Tensor:
    return log_rate.exp() - reward * log_rate


def _rate(log_rate: Tensor) -> Tensor:
    return log_rate.clamp(max=80).exp()  # A far-off question must not give ∞ − ∞.


def _bernoulli_cumulants(logit: Tensor) -> list[Tensor]:
    click, miss = logit.sigmoid(), (-logit).sigmoid()
    return [click, variance := click * miss, variance * (miss - click)]


def _poisson_cumulants(log_rate: Tensor) -> list[Tensor]:
    return 3 * [log_rate.exp()]


FAMILIES = {
    "gaussian": None,
    "bernoulli": Family(
        "bernoulli", _bernoulli, torch.sigmoid, torch.logit, (0.0, 1.0), _bernoulli_cumulants
    ),
    "poisson": Family("poisson", _poisson, _rate, torch.log, (0.0, math.inf), _poisson_cumulants),
}


def find_family(spec: Any) -> Family | None:
    """Returns the family for a name, or for the user's negative log likelihood.

    The Gaussian gives None, since it perturbs the targets and does not weight the rows.
    """
    found = spec if callable(spec) else _kinds.find("likelihood", spec, FAMILIES)
    if not callable(found):
        return found
    output = torch.zeros(3, dtype=torch.float64, requires_grad=True)
    try:
        value = found(output, torch.ones(3, dtype=torch.float64))
    except (TypeError, IndexError, RuntimeError) as error:
        value = error
    if not (isinstance(value, Tensor) and value.shape == (3,) and value.requires_grad):
        raise ValueError(
            "a likelihood maps (rows,) outputs and rewards to (rows,) differentiable negative log "
            f'likelihoods, as a loss with reduction="none" does, but gave {value!r}'
        )
    return Family(getattr(found, "__name__", type(found).__name__), found)


class Weighted(Likelihood):
    """A likelihood of any `family`, in which a perturbation is a random weight on the row.

    The family's parameter is base + gain · output.

    Noise on a 0/1 target would leave the loss without a lower bound. An Exp(1) weight (the Bayesian
    bootstrap) gives an arm with s clicks in n the posterior Beta(s, n − s), and leaves the anchor
    to explore before the first click. `spread` multiplies the weights' deviation.
    """

    family: Family

    def __init__(self, family: Family, gain: float, spread: float) -> None:
        super().__init__(1.0)
        self.family, self.gain, self.spread = family, gain, spread
        self.bounds, self.knows_mean = family.bounds, family.mean is not None

    def mean(self, output: Tensor) -> Tensor:
        parameter = self.base + self.gain * as_tensor(output)
        mean = parameter if self.family.mean is None else self.family.mean(parameter)
        return mean if isinstance(output, Tensor) else mean.numpy(force=True)

    def noise_at(self, mean: float, std: float) -> float:
        return math.sqrt(max(1.0, mean))  # That of a count, and more than that of any click.

    def loss(self, output: Tensor, rows: Rows) -> Tensor:
        return 2 * self._weight(rows) * self._nll(self.base + self.gain * output, rows.reward)

    def slope(self, output: Tensor, rows: Rows) -> Tensor:
        return self._derivatives(output, rows.reward, 1)[0] * (2 * self.gain * self._weight(rows))

    def residuals(self, output: Tensor, reward: Tensor) -> Tensor:
        """Returns minus the nll's derivative, which for a click or a count is reward − mean."""
        return -self._derivatives(output, reward, 1)[0]

    def linearised(self, output: Tensor, reward: Tensor, damping: float) -> tuple[Tensor, Tensor]:
        """Returns targets and weights whose squared error matches this loss to second order.

        The expansion is around `output`, so solving for them is a step of Newton's method. Where
        the curvature would grow by a share u along a row's own step, full `damping` makes the step
        log(1 + u) / u as long, which is exact for a count. That does not move the minimum.
        """
        slope, curvature, change = self._derivatives(output, reward, 3)
        if damping:
            growth = (-damping * slope * change / curvature.square()).clamp(min=_FLAT)
            curvature = (curvature * growth / growth.log1p()).where(curvature > _FLAT, slope.abs())
        curvature = curvature.clamp(min=_FLAT)
        return output - slope / (self.gain * curvature), self.gain**2 * curvature

    def _nll(self, parameter: Tensor, reward: Tensor) -> Tensor:
        reward = reward.unsqueeze(1).expand_as(parameter).to(parameter.dtype)
        return self.family.nll(parameter.flatten(), reward.flatten()).view(parameter.shape)

    def _derivatives(self, output: Tensor, reward: Tensor, count: int) -> list[Tensor]:
        parameter = self.base + self.gain * output
        if self.family.cumulants:
            mean, *higher = self.family.cumulants(parameter.detach())
            return [mean - reward.unsqueeze(1).to(mean.dtype), *higher][:count]
        return derivatives(lambda p: self._nll(p, reward), parameter, count)

    def _weight(self, rows: Rows) -> Tensor | float:
        """Turns the rows' normal perturbations into their weights, which are Exp(1) by default."""
        if not self.spread:
            return 1.0 if rows.weight is None else rows.weight.unsqueeze(1)
        exponential = -torch.special.log_ndtr(rows.noise.mT)
        if rows.weight is None and self.spread == 1:
            return exponential
        kept = exponential.new_ones(()) if rows.weight is None else rows.weight.unsqueeze(1)
        return with_moments(exponential, kept, self.spread**2)


@torch.enable_grad()
def derivatives(function: Callable[[Tensor], Tensor], at: Tensor, count: int) -> list[Tensor]:
    """Returns the first `count` derivatives of a function that acts on each entry by itself."""
    at = at.detach().requires_grad_()
    found = [function(at)]
    for order in range(1, count + 1):
        total = found[-1].sum().requires_grad_()  # A derivative may be constant.
        found += torch.autograd.grad(total, at, create_graph=order < count, materialize_grads=True)
    return [each.detach() for each in found[1:]]


def is_curved(family: Family) -> bool:
    """Returns whether the nll has positive curvature, as Newton's method needs.

    The absolute error, for one, has none.
    """
    at = torch.linspace(-4.1, 4.1, 16, dtype=torch.float64)
    try:
        return bool((derivatives(lambda p: family.nll(p, torch.ones_like(p)), at, 3)[1] > 0).all())
    except (RuntimeError, ValueError):  # It has no third derivative, or refuses these values.
        return False
