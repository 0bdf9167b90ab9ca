"""Finds an ensemble's noise and its prior's width while it trains, by MacKay's evidence updates.

Both updates need γ, the number of parameters that the rows have determined. MacKay takes it from
a Hessian. Here the members supply it: a row's leverage is how far they follow their own
perturbations of that row, and γ is the sum of the leverages.

The functions take NumPy's numbers or tensors, for the reason in `host.py`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ensemble_torch.nn.buffers import Uncast
from ensemble_torch.nn.host import (
    clip,
    divided,
    dot,
    larger,
    mean,
    median_with_one,
    plus_product,
    stack,
)

_WINDOW_SHARE = 0.1  # The running means cover this share of the rows that training has used.
_SHORTEST_WINDOW = 30
# The prior starts this many times as wide as the evidence says, and falls to it at the anchors'
# rate. A narrow one could keep the members from learning, and would then seem to be confirmed.
_EARLY_SLACK = 100
_MOST_LEVERAGE = 0.97  # Nearer to 1, the noise would be a ratio of two rounding errors.
_LEAST_VARIANCE = 1e-30  # For targets that are all the same.


class Estimates(NamedTuple):
    """The running means that the updates need, and the prior that they imply."""

    shares: Any
    """(2,): a row's leverage, and the members' variance over the noise's, summed over its targets.

    Under an nll, the second is the plain variance of the outputs.
    """
    seen: Any = 0.0
    """The number of rows that training has used, with repeats."""
    rows: Any = 0.0
    """The size of the data set."""
    prior_width: Any = 1.0
    """The prior's deviation, as a multiple of the initial one."""
    anchor_width: Any = 1.0
    """The deviation towards which the anchors move, as such a multiple."""
    anchor_rate: Any = 0.0
    """The share of the way that they move at the next step."""
    early: Any = 1.0
    """The power of `_EARLY_SLACK` in the prior's width, which falls from 1 to 0."""

    @classmethod
    def of(cls, running: Any) -> "Estimates":
        return cls(running[:2], *running[2:])


class Rates(NamedTuple):
    """One batch's weights in the running means."""

    seen: Any
    """The number of rows that training has used, with this batch."""
    share: Any
    """Its weight in a mean over all of those."""
    recent: Any
    """Its weight in a mean over the latest."""
    slow: Any
    """The rate at which the anchors change: a tenth of that, so that the optimiser can follow."""


class Evidence(Uncast):
    """Holds the `Estimates` as a buffer, as BatchNorm holds its running statistics."""

    running: Tensor
    steps: Tensor
    _may_double = True

    def __init__(self, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.register_buffer("running", torch.tensor([0, 0, *Estimates(None)[1:]], dtype=dtype))
        self.register_buffer("steps", torch.tensor(0))

    @property
    def estimates(self) -> Estimates:
        """The estimates as Python numbers. Reading them waits for the device."""
        return Estimates.of(self.running.tolist())


def gaussian_shares(deviations: Any, draws: Any, scale: float) -> Any:
    """Returns a batch's `Estimates.shares`.

    The (members, rows, ...) `deviations` from the members' mean are in units of the noise, and the
    targets' perturbations were `scale` times the `draws`.
    """
    members, size = deviations.shape[:2]
    pair = stack([draws if scale == 1 else draws * (scale and 1 / scale), deviations])
    return dot(pair.reshape(2, -1), deviations.reshape(-1), 1 / (size * max(members - 1, 1)))


def weighted_shares(nlls: Any, weights: Any, scale: float, variance: Any, most: Any) -> Any:
    """Returns a batch's `Estimates.shares`, from its (members, rows) nlls and row weights.

    A member that gives a row more weight fits it better. So the row's leverage is minus the slope,
    over the members, of its nll on its weight, whose deviation is `scale`. An untrained member's
    nll can be of any size, so the leverage is limited to ±`most`.
    """
    members, size = nlls.shape
    factor = scale and -1 / (size * max(members - 1, 1) * scale**2)
    return stack([clip(factor * ((nlls - mean(nlls)) * weights).sum(), -most, most), variance])


def rates(size: int, seen: Any, rows: Any) -> Rates:
    """Returns the weights of a batch of `size` rows, which comes after `seen` others.

    They count rows, so splitting a batch is harmless. The window of the latest rows grows, so that
    it forgets the untrained members quickly and later holds rare targets.
    """
    share = divided(size, seen := seen + size)
    longest = rows.clamp(min=100) if isinstance(rows, Tensor) else max(rows, 100)
    least, most = (_WINDOW_SHARE * size / (size + n) for n in (longest, _SHORTEST_WINDOW))
    slow = clip(share, least, most)
    return Rates(seen, share, slow / _WINDOW_SHARE, slow)


def with_prior(
    old: Estimates, moved: Any, slow: Any, parameters: int, has_ratio: bool
) -> Estimates:
    """Returns the estimates with new widths of the prior and the anchors.

    Args:
        old: the estimates, with the latest batch in their `shares`.
        moved: a member's squared distance from its anchor, for each parameter, in units of the
            initial prior.
        slow: `Rates.slow`.
        parameters: the number of trained weights in one member.
        has_ratio: whether the members' variance over the noise's is known.
    """
    # γ is estimated twice. The leverages miss new rows, and under an nll those that are fitted
    # exactly. The members' variance includes what has not converged.
    shares = old.shares if has_ratio else stack([old.shares[0], old.shares[1] + parameters])
    fitted = clip(shares * (old.rows / parameters), 1 / parameters, 1)
    # The initial prior counts as one fitted parameter, so that a few rows cannot narrow it much.
    widths = larger(_prior_variance(moved, fitted), divided(1 / parameters, fitted[0])) ** 0.5
    early = plus_product(old.early, old.early, slow, -1)
    return old._replace(
        prior_width=widths[0] * _EARLY_SLACK**early,
        # A wide prior only frees the weights, but wide anchors move them. So both must agree.
        anchor_width=median_with_one(widths),
        anchor_rate=slow,
        early=early,
    )


def noise_std(squared_error: Any, leverage: Any, targets: int) -> Any:
    """Estimates each target's noise σ from its mean squared error and a row's leverage.

    σ² = Σ (y − f)² / (n − γ), since each fitted parameter has absorbed one row's noise.
    """
    left = clip(1 - (leverage if targets == 1 else leverage / targets), 1 - _MOST_LEVERAGE, 1)
    return larger(squared_error / left, _LEAST_VARIANCE) ** 0.5


def _prior_variance(moved: Any, fitted: Any) -> Any:
    """Estimates the prior's variance, as a multiple of the initial one.

    σ₀² = |θ − θ₀|² / 2γ: along a fitted parameter, the truth and the anchor are two draws. Both
    `moved` and `fitted`, which is γ, are divided by the number of parameters p. `moved` leaves out
    a change in the anchors' scale, which takes γ² / p of the 2γ with it.
    """
    return moved / (fitted * (2 - fitted))
