"""Finds each column's centre and spread, and the limits beyond which a value is an outlier.

A table is (runs, rows, columns). Its last column is the reward, and the others are the inputs.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ensemble_torch.model.tuning.constants import Constants

_ENDS = 8  # Distinct values that are kept at each end of a column: more than can be clipped.
_FARTHEST = 1e6  # Deviations. A question is held within these, so that its squares fit a float32.


class Summary(NamedTuple):
    """A summary of each column's values so far, whose size does not grow with the rows.

    It does not depend on their order, except that forgetting makes the weights decay.
    """

    values: Tensor
    """(runs, 2 _ENDS, columns): the most extreme distinct values, in rising order."""
    weights: Tensor
    """How often each of those values has come. An unused place has 0."""
    others: Tensor
    """(runs, 3, columns): the `moments` of the values in between."""

    @classmethod
    def empty(cls, row: Tensor) -> "Summary":
        """Returns a summary of no rows, for tables like this (runs, 1, columns) one."""
        zeros = torch.zeros_like(row)
        return cls(*(zeros.repeat(1, rows, 1) for rows in (2 * _ENDS, 2 * _ENDS, 3)))


class Scales(NamedTuple):
    """How each column is standardised: clipped to [low, high], then (value − centre) · gain.

    All four are (runs, 1, columns). An input that has never varied has a gain of 0.
    """

    low: Tensor
    high: Tensor
    centre: Tensor
    gain: Tensor


def fading(rows: int, retention: float, device: torch.device) -> Tensor:
    """Returns the weight that forgetting leaves to each of the latest `rows` rows, oldest first."""
    return retention ** torch.arange(rows - 1, -1, -1, dtype=torch.float64, device=device)


def horizon(retention: float, negligible: float) -> float:
    """Returns after how many rows a row's weight is `negligible`, or ∞ without forgetting."""
    return math.ceil(math.log(negligible, retention)) if retention < 1 else math.inf


def remembered(weights: Tensor, newest: Tensor, retention: float, constants: Constants) -> Tensor:
    """Marks the weights that forgetting has not made negligible beside the `newest` rows' own."""
    return weights > (retention < 1) * constants.negligible * newest.amin().clamp(max=1)


def summarise(
    summary: Summary, table: Tensor, weight: Tensor, retention: float, constants: Constants
) -> Summary:
    """Returns the summary, updated with a table of newer rows and their (runs, rows) weights."""
    kept, new = retention ** table.shape[1], fading(table.shape[1], retention, table.device)
    weights = torch.cat([kept * summary.weights, (weight * new)[..., None].expand_as(table)], 1)
    is_kept = remembered(weights, weight, retention, constants)
    values, order = torch.cat([summary.values, table], 1).where(is_kept, table[:, -1:]).sort(1)
    weights = (weights * is_kept).gather(1, order)

    rank = (values.diff(dim=1, prepend=values[:, :1]) > 0).cumsum(1)
    surplus = (rank[:, -1:] + 1 - 2 * _ENDS).clamp(min=0)
    between = (rank >= _ENDS) & (rank < _ENDS + surplus)
    place = torch.where(rank < _ENDS, rank, (rank - surplus).clamp(min=_ENDS))
    spare = values[:, -1:].expand_as(summary.values)
    count, mean, variance = summary.others.split(1, 1)
    return Summary(
        spare.scatter_reduce(1, place, values, "amax", include_self=False),
        torch.zeros_like(summary.weights).scatter_add(1, place, weights * ~between),
        moments(values, weights * between, torch.cat([kept * count, mean, variance], 1)),
    )


def moments(values: Tensor, weights: Tensor, others: Tensor) -> Tensor:
    """Returns the total weight, mean and variance of weighted values, pooled with `others`.

    `others` holds those three for further values. It and the result are (runs, 3, columns).
    """
    count, mean, variance = others.split(1, 1)
    values, weights = torch.cat([values, mean], 1), torch.cat([weights, count], 1)
    total = weights.sum(1, keepdim=True)
    shares = weights / total.clamp(min=1e-300)
    mean = (shares * values).sum(1, keepdim=True)
    variance = (shares * (values - mean).square()).sum(1, keepdim=True) + shares[:, -1:] * variance
    return torch.cat([total, mean, variance], 1)


def find_scales(summary: Summary, rows: float, constants: Constants) -> tuple[Scales, Tensor]:
    """Returns the scales for this many remembered rows, and the rewards' (runs, 1) variance."""
    values, weights, others = summary
    is_input = torch.arange(values.shape[2], device=values.device) < values.shape[2] - 1
    low, high = _limits(summary, int(math.log(rows, constants.clipping_base)), is_input, constants)
    clipped = values.clamp(low, high)
    least, most = _range(clipped, weights, 0)
    _, mean, variance = moments(clipped, weights, others).split(1, 1)
    # The moments fade for ever, but the range ends with the rows that are remembered.
    variance = torch.minimum(variance, (most - least).square() / 4)
    # By its deviation, a rare category's one-hot column would drown out all the others.
    two_valued = (weights > 0).sum(1, keepdim=True) == 2
    spread = torch.where(two_valued, most - least, variance.sqrt())
    spread = torch.where(is_input, spread, constants.deviations * variance.sqrt())
    gain = torch.where(spread > 0, 1 / spread, ~is_input)
    return Scales(low, high, mean.clamp(least, most), gain), variance[..., -1]


def for_rows(scales: Scales) -> Scales:
    """Returns the scales for learned rows, in which any change in a constant input counts as ±1.

    That holds whatever the units. The input's weight has kept its prior, so a value that has not
    been seen is uncertain.
    """
    centre, flat = scales.centre, scales.gain == 0
    step = (centre.abs() * 2**-40).clamp(min=2**-100)
    signs = centre - step, centre + step, centre, 1 / (centre + step - centre)
    return Scales(*map(torch.where, [flat] * 4, signs, scales))


def for_queries(scales: Scales, deviations: Tensor | float) -> Scales:
    """Returns the scales for queries, which are clipped only beyond this many deviations.

    So the members extrapolate, and disagree far from the data.
    """
    low, high, centre, gain = for_rows(scales)
    reach = torch.where(scales.gain == 0, 0, (deviations / gain).minimum(_FARTHEST / gain))
    return Scales(low.minimum(centre - reach), high.maximum(centre + reach), centre, gain)


def find_codes(summary: Summary, scales: Scales, constants: Constants) -> tuple[Tensor, ...]:
    """Finds sentinel values, such as 99999 for "unknown", that repeat far out in an input.

    There is a (runs, 1, inputs) tensor for the low end and one for the high end, with ∞ in the
    columns that have none. On the CPU, an end that has none at all is left out.
    """
    values, weights = (part[..., :-1] for part in summary[:2])
    low, high = scales.low[..., :-1], scales.high[..., :-1]
    others = (high - low) / (1 + 2 * constants.margin)
    least_gap = (constants.code_distance - constants.margin) * others
    ends = (gap > least_gap for gap in (low - values, values - high))
    codes = (values.where(far & (weights > 1), math.inf).amin(1, keepdim=True) for far in ends)
    return tuple(code for code in codes if not code.is_cpu or code.isfinite().any())


def share_scales(scales: Scales, channels: Sequence[Tensor]) -> Scales:
    """Gives the columns of each channel the centre and the spread of all their values together.

    A convolution has the same weights at every pixel, so a value must mean the same at each.
    """
    centre, gain = scales.centre.clone(), scales.gain.clone()
    for columns in channels:
        between, mean = torch.var_mean(centre[..., columns], 2, correction=0, keepdim=True)
        within = gain[..., columns].pow(-2).nan_to_num(posinf=0).mean(2, keepdim=True)
        centre[..., columns] = mean
        gain[..., columns] = (between + within).rsqrt().nan_to_num(posinf=0)
    return scales._replace(centre=centre, gain=gain)


def keep_masks(scales: Scales, summary: Summary, channels: Sequence[Tensor]) -> Scales:
    """Leaves as they are the inputs that have only been 0 or 1, in which 0 may mean off.

    One that has always been 0 already reads as 0. An image's channel is a mask as a whole or not.
    """
    is_binary = ((summary.values == 0) | (summary.values == 1)).all(1, keepdim=True)
    is_binary[..., -1] = False
    is_mask = is_binary & (summary.values == 1).any(1, keepdim=True)
    for columns in channels:
        is_mask[..., columns] = is_binary[..., columns].all(2, keepdim=True)
    as_they_are = zip(scales, (0, 1, 0, 1), strict=True)
    return Scales(*(part.masked_fill(is_mask, number) for part, number in as_they_are))


def _limits(
    summary: Summary, extremes: int, is_input: Tensor, constants: Constants
) -> tuple[Tensor, Tensor]:
    """Returns each column's lower and upper clipping limits.

    They lie a margin beyond its range, leaving out any sentinel codes, and as many as `extremes`
    values at each end.
    """
    values, weights, others = summary
    counts = weights.clamp(min=1) * (weights > 0)
    low, high = _range(values, counts, extremes)
    second, last_but_one = _range(values, counts.clamp(max=1), 1)

    def is_far(gap: Tensor, others_range: Tensor) -> Tensor:
        return (others_range > 0) & (gap > constants.code_distance * others_range)

    far = is_far(values - last_but_one, last_but_one - low) | is_far(second - values, high - second)
    rare = weights < constants.code_share * (weights.sum(1, keepdim=True) + others[:, :1])
    low, high = _range(values, counts * ~(is_input & far & rare), extremes)
    # Where the others are all equal, nothing says what is far from them.
    least, most = _range(values, counts, 0)
    low, high = low.where(low < high, least), high.where(low < high, most)
    return low - constants.margin * (high - low), high + constants.margin * (high - low)


def _range(values: Tensor, counts: Tensor, skipped: int) -> tuple[Tensor, Tensor]:
    """Returns the least and the greatest of sorted values, without `skipped` at each end."""
    low = values.masked_fill(counts.cumsum(1) <= skipped, math.inf)
    high = values.masked_fill(counts.flip(1).cumsum(1).flip(1) <= skipped, -math.inf)
    return low.amin(1, keepdim=True), high.amax(1, keepdim=True)
