"""The data terms of an ensemble's loss, and the checks of their arguments."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ensemble_torch._arrays import library
from ensemble_torch.nn import checks, evidence, host
from ensemble_torch.nn.joining import own_part
from ensemble_torch.nn.units import Targets

NLL = Callable[[Any, Any], Tensor]
"""Maps one member's output and the targets to each row's negative log likelihood, (batch,)."""

# A noisy target counts for less than a precise one, but for at least this share of it. A target
# that is still being learned looks noisy too, and with less weight it would never catch up.
_LEAST_WEIGHT = 0.2


class Fit(NamedTuple):
    """A batch's data term, and what it shows. The numbers are NumPy's or tensors; see `host.py`."""

    term: Tensor
    """The mean over the members, rows and targets of the terms in Lₘ, times `unit`²."""
    unit: Any
    width: int
    """The number of terms in one row."""
    shares: Any
    """The batch's `Estimates.shares`."""
    targets: Targets | None = None
    """Their statistics with this batch, before the noise is found again."""


def squared_errors(
    outputs: Tensor, y: Any, draws: Tensor, noise_std: Any, scale: float
) -> tuple[Fit, Any]:
    """Compares the outputs with the perturbed targets.

    Args:
        outputs: (members, rows, places, columns).
        y: the (rows, places, columns) targets, as an array or a tensor.
        draws: standard normal ones, in the shape of the outputs.
        noise_std: one number, or (columns,).
        scale: the `perturbation_scale`.

    Returns:
        The fit, and each column's squared error of the members' mean.
    """
    fitted, unit = (host.values(part, not isinstance(y, Tensor)) for part in (outputs, draws))
    perturbed, mean = host.plus_product(y, unit, noise_std, scale), host.mean(fitted)
    shares = evidence.gaussian_shares((fitted - mean) / noise_std, unit, scale)
    # The mean residual also holds the mean of the perturbations.
    errors = host.mean((host.mean(perturbed) - mean).reshape(-1, y.shape[2]) ** 2)
    errors, perturbed = errors / (1 + scale**2 / len(outputs)), host.as_tensor(perturbed, outputs)
    if isinstance(noise_std, float) or len(noise_std) == 1:
        least = noise_std if isinstance(noise_std, float) else noise_std[0]
        term = nn.functional.mse_loss(outputs, perturbed)
    else:
        least = noise_std.min()
        usual = host.larger(least, noise_std.max() * _LEAST_WEIGHT**0.5)
        weights = host.as_tensor(host.smaller(usual / noise_std, 1) ** 2, outputs)
        term = (weights * (outputs - perturbed).square()).mean()
    return Fit(term, least, y.shape[1] * y.shape[2], shares), errors


def weighted_nlls(
    nlls: Tensor, weights: Tensor, outputs: Any, scale: float, most_leverage: Any, as_array: bool
) -> Fit:
    """Weighs the (members, rows) nlls of these outputs.

    A row's term in Lₘ is twice its weighted nll, which for a Gaussian is (y − f)² / σ².
    """
    own, weight = (host.values(part.to(weights.dtype), as_array) for part in (nlls, weights))
    variance = _members_variance(outputs, as_array)
    variance = 0 * weight[0, 0] if variance is None else variance
    shares = evidence.weighted_shares(own, weight, scale, variance, most_leverage)
    return Fit((weights * nlls).mean(), 0.5**0.5, 1, shares)


def checked_targets(outputs: Any, targets: Any, members: int, size: int) -> Tensor:
    """Returns the targets in the shape of one member's outputs, on their device."""
    if not isinstance(outputs, Tensor) or not outputs.is_floating_point():
        raise ValueError("without nll, outputs must be one tensor of floating-point numbers")
    if outputs.shape[:2] != (members, size):
        raise ValueError(
            f"outputs must begin with the axes (members, number of ids) = {(members, size)}, "
            f"but have the shape {tuple(outputs.shape)}"
        )
    targets = checks.real_if_free("targets", targets, outputs.device, checks.precision(outputs))
    return checks.shaped("targets", targets, outputs.shape[1:], "of one member's outputs")


def nlls(outputs: Any, targets: Any, nll: NLL, members: int, size: int) -> Tensor:
    """Returns each member's nll for each of the `size` rows, as (members, rows)."""
    if not callable(nll):
        raise ValueError(f"nll must be a function of an output and the targets, not {nll!r}")
    shapes = [tuple(out.shape) for out in tree_leaves(outputs) if isinstance(out, Tensor)]
    has_rows = not shapes or any(size in shape[1:] for shape in shapes)
    if not has_rows or any(shape[:1] != (members,) for shape in shapes):
        raise ValueError(
            f"outputs must begin with an axis of {members} members, and have a row for "
            f"each of the {size} ids, but have the shape {', '.join(map(str, shapes))}"
        )
    for target in _numbers_in(targets):
        if target.ndim and size not in target.shape:  # Sequences may put time first.
            raise ValueError(
                f"targets must have a row for each of the {size} ids, "
                f"but have the shape {tuple(target.shape)}"
            )
        if target.is_floating_point():
            checks.real_if_free("targets", target, target.device, checks.precision(target))
    each = (own_part(outputs, member) for member in range(members))
    values = [checks.tensor("nll's result", nll(output, targets)) for output in each]
    return torch.stack([checks.shaped("nll's result", v, (size,), "of ids") for v in values])


def _members_variance(outputs: Any, as_array: bool) -> Any:
    """Returns the members' mean variance in the first output that has one, or else None."""
    for output in tree_leaves(outputs):
        if isinstance(output, Tensor) and output.is_floating_point() and len(output) > 1:
            own = host.values(output.to(checks.precision(output)), as_array)
            squares = (own - host.mean(own)) ** 2  # They are NaN where a class has a logit of −∞.
            return library(own).nansum(squares) / ((len(own) - 1) * output[0].numel())
    return None


def _numbers_in(targets: Any) -> list[Tensor]:
    """Returns the tensors, arrays and floats in an nll's targets, however nested, as tensors."""
    numbers = (t for t in tree_leaves(targets) if isinstance(t, Tensor | np.ndarray | float))
    return [t if isinstance(t, Tensor) else checks.tensor("targets", t) for t in numbers]
