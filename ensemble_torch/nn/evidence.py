"""Finds an ensemble's noise and its prior's width while it trains, by MacKay's evidence updates.

Both updates need γ, the number of parameters that the rows have determined. MacKay takes it from
a Hessian. Here the members supply it: a row's leverage is how far they follow their own
perturbations of that row, and γ is the sum of the leverages.
"""

import math
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed

from ensemble_torch.nn.buffers import Uncast

_WINDOW_SHARE = 0.1  # The running means cover this share of the rows that training has used.
_SHORTEST_WINDOW = 30
_ANCHOR_RATE = 0.1  # The anchors move this much more slowly, so that the optimiser can follow.
# The prior starts this many times as wide as the evidence says, and falls to it at the anchors'
# rate. A narrow one could keep the members from learning, and would then seem to be confirmed.
_EARLY_SLACK = 100
_MOST_LEVERAGE = 0.97  # Nearer to 1, the noise would be a ratio of two rounding errors.
_LEAST_VARIANCE = 1e-30  # For targets that are all the same.
_LARGEST = torch.finfo(torch.float32).max


class Batch(NamedTuple):
    """The statistics of one minibatch that the updates need. They are means over its rows."""

    size: int
    leverage: float
    """A row's leverage, summed over its outputs."""
    outputs: int = 0
    """The number of targets in a row. Under an nll it is 0, and so are the next two fields."""
    squared_error: float = 0.0
    """The squared error of the members' mean, for one target."""
    variance: float = 0.0
    """The variance between the members, summed over a row's outputs."""


class Estimates(NamedTuple):
    """The running means of a `Batch`'s statistics, and the noise and prior that they imply."""

    seen: float = 0.0
    """The number of rows that training has used, with repeats."""
    leverage: float = 0.0
    squared_error: float = 0.0
    variance: float = 0.0
    noise_std: float = 0.5
    """The noise's deviation. Only the first step uses this initial value."""
    prior_width: float = 1.0
    """The prior's deviation, as a multiple of the initial one."""
    anchor_width: float = 1.0
    """The anchors' deviation, as such a multiple. It follows the prior's slowly."""
    grown: float = 0.0
    """The warm-up's progress from 0 to 1, during which anchors grow and `_EARLY_SLACK` decays."""

    def without_prior(self) -> "Estimates":
        """Returns a copy with the prior's fields at their initial values, for a given prior."""
        return self._replace(prior_width=1.0, anchor_width=1.0, grown=0.0)


class Evidence(Uncast):
    """Holds the `Estimates` as a buffer, as BatchNorm holds its running statistics."""

    running: Tensor
    steps: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("running", torch.tensor(Estimates(), dtype=torch.float32))
        self.register_buffer("steps", torch.tensor(0))

    @property
    def estimates(self) -> Estimates:
        return Estimates() if self.running.is_meta else Estimates(*self.running.tolist())

    def count_step(self) -> None:
        with suppress(RuntimeError):  # Inside `torch.func.grad`, a buffer is read-only.
            self.steps.add_(1)

    def keep(self, estimates: Estimates) -> None:
        """Stores the estimates, unless a step that overflowed has spoiled them."""
        if all(abs(value) < _LARGEST for value in estimates):
            self.running.copy_(torch.tensor(estimates, dtype=torch.float32, device="cpu"))


def gaussian_batch(outputs: Tensor, targets: Tensor, noise: Tensor, noise_std: float) -> Batch:
    """Returns a batch's statistics, from its (members, batch, ...) outputs and perturbations."""
    (members, size), width = outputs.shape[:2], targets.numel() // len(targets)
    mean, mean_noise = outputs.mean(0), noise.mean(0)
    deviations, noise = (outputs - mean).flatten(), (noise - mean_noise).flatten()
    errors = (targets - mean + mean_noise).flatten()
    sums = deviations.dot(noise), noise.dot(noise), deviations.dot(deviations), errors.dot(errors)
    covariance, noise_squares, spread, error = torch.stack(sums).tolist()
    # The mean residual also holds the mean of the perturbations.
    squared_error = error / size / width / (1 + 1 / members)
    if not noise_squares:  # One member has nothing to differ from.
        return Batch(size, 0.0, width, squared_error, width * noise_std**2)
    variance = spread / size / (members - 1)
    return Batch(size, width * covariance / noise_squares, width, squared_error, variance)


def weighted_batch(nlls: Tensor, weights: Tensor) -> Batch:
    """Returns a batch's statistics, from its (members, batch) nlls and row weights.

    A member that gives a row more weight fits it better. So the row's leverage is minus the
    covariance, over the members, of its nll and its weight.
    """
    members, size = nlls.shape
    return Batch(size, -float(((nlls - nlls.mean(0)) * weights).sum()) / size / max(members - 1, 1))


def pooled(batch: Batch, group: Any, device: torch.device) -> Batch:
    """Returns the statistics of all the batches that the processes of this group have."""
    means = torch.tensor(batch._replace(size=1), dtype=torch.float32, device=device)
    distributed.all_reduce(sums := means * batch.size, group=group)
    return Batch(*(sums / sums[0]).tolist())._replace(size=int(sums[0]), outputs=batch.outputs)


def updated(
    old: Estimates, batch: Batch, moved: float, rows: int, parameters: int, noise_std: float | None
) -> Estimates:
    """Returns the estimates after one more batch.

    Args:
        old: the estimates so far.
        batch: the new batch's statistics.
        moved: a member's squared distance from its anchor, in units of the initial prior.
        rows: the size of the data set.
        parameters: the number of trained weights in one member.
        noise_std: the noise's deviation, if it is known.
    """
    seen = old.seen + batch.size
    rate = _rate(batch.size, seen, rows)
    limit = max(1, parameters / rows)  # An untrained member's nll can be of any size.
    leverage = _mix(old.leverage, _clip(batch.leverage, -limit, limit), rate)
    squared_error = _mix(old.squared_error, batch.squared_error, rate)
    variance = _mix(old.variance, batch.variance, rate)
    # γ is estimated twice. `most`, from the members' variance, includes what has not converged.
    most = float(parameters)
    if batch.outputs:
        noise_std = noise_std or _noise_std(squared_error, leverage / batch.outputs)
        most = _clip(rows * variance / noise_std**2, _LEAST_VARIANCE, most)
    # `fitted`, from the leverages, misses new rows, and under an nll those that are fitted exactly.
    fitted = _clip(rows * leverage, 0, parameters)
    # The initial prior counts as one fitted parameter, so that a few rows cannot narrow it much.
    least = 1 / math.sqrt(1 + fitted)
    counts = max(fitted, min(1, most)), most
    widths = [max(least, _prior_width(moved, count, parameters)) for count in counts]
    # A wide prior only frees the weights, but wide anchors move them. So both counts must agree.
    target = _clip(1, min(widths), max(widths))
    anchor_width = old.anchor_width * (target / old.anchor_width) ** (_ANCHOR_RATE * rate)
    means, grown = (leverage, squared_error, variance), _mix(old.grown, 1, _ANCHOR_RATE * rate)
    prior_width = widths[0] * _EARLY_SLACK ** (1 - grown)
    return Estimates(seen, *means, noise_std or old.noise_std, prior_width, anchor_width, grown)


def _noise_std(squared_error: float, leverage: float) -> float:
    """Estimates the noise's deviation σ from a target's mean squared error and leverage.

    σ² = Σ (y − f)² / (n − γ), since each fitted parameter has absorbed one row's noise.
    """
    return math.sqrt(max(squared_error, _LEAST_VARIANCE) / (1 - _clip(leverage, 0, _MOST_LEVERAGE)))


def _prior_width(moved: float, fitted: float, parameters: int) -> float:
    """Estimates the prior's deviation σ₀, as a multiple of the initial one, for γ = `fitted`.

    σ₀² = |θ − θ₀|² / 2γ: along a fitted parameter, the truth and the anchor are two draws.

    `moved` leaves out a change in the anchors' scale, which takes γ² / parameters of the 2γ with
    it.
    """
    return math.sqrt(max(moved, 0) / fitted / (2 - fitted / parameters))


def _rate(size: int, seen: float, rows: int) -> float:
    """Returns a batch's weight in a running mean.

    It counts rows, so splitting a batch is harmless. The window grows, so that it forgets the
    untrained members quickly and later holds rare targets.
    """
    window = max(_SHORTEST_WINDOW, min(_WINDOW_SHARE * seen, max(rows, 100)))
    return max(size / seen, -math.expm1(-size / window))


def _mix(old: float, new: float, rate: float) -> float:
    return old + rate * (new - old)


def _clip(value: float, least: float, most: float) -> float:
    return min(max(value, least), most)
