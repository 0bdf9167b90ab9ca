"""The choice rule for more arms than members, in which each arm draws a deviation of its own.

Until rewards come, whole members could try no more arms in one context than there are members. So
each arm draws one of a few *levels* of a normal deviation, which keeps every probability exact. The
levels reach far into the upper tail, since it is there that one of many arms wins.

`scores` are (batch, levels, arms), best level first, with −∞ for an arm that is not allowed. Of two
equal scores, the lower arm's wins.
"""

from statistics import NormalDist

import numpy as np

from ensemble_torch._arrays import Array

_STEP = 0.5
DEVIATIONS = np.arange(3.5, -2, -_STEP)
"""The levels, in standard deviations. The lowest stands for the whole lower tail."""
_BELOW = np.array([1, *(NormalDist().cdf(z - _STEP / 2) for z in DEVIATIONS[:-1]), 0])
"""Entry n is the chance of drawing none of the best n levels."""
_CHANCES = -np.diff(_BELOW)


def draw(uniform: Array) -> Array:
    """Turns uniform draws into the indices of levels."""
    return np.searchsorted(1 - _BELOW[1:], uniform, "right")


def law(scores: Array) -> Array:
    """Returns each arm's (batch, arms) chance of coming first.

    Going down through all the scores, the winner is the first that its arm has drawn.
    """
    batch, levels, arms = scores.shape
    order = (-scores.swapaxes(1, 2)).reshape(batch, -1).argsort(kind="stable")
    drawn = (_CHANCES / _BELOW[:-1])[order % levels]  # Given that no better level of the arm was.
    none_above = np.cumprod(np.c_[np.ones(batch), 1 - drawn[:, :-1]], 1)
    chances = np.empty(order.shape)
    np.put_along_axis(chances, order, none_above * drawn, 1)
    return chances.reshape(batch, arms, levels).sum(2)


def place_share(scores: Array, ranking: Array) -> Array:
    """Returns the (batch, k) chance that each arm of a (batch, k) ranking comes in its place."""
    share = np.empty(ranking.shape)
    for place, arm in enumerate(ranking.T):
        above = _levels_above(scores, arm)
        share[:, place] = (_chance_of(place, above) if place else _BELOW[above].prod(2)) @ _CHANCES
    return share


def _levels_above(scores: Array, arm: Array) -> Array:
    """Counts each rival's levels that beat each level of a (batch,) arm: (batch, levels, arms)."""
    own = scores[np.arange(len(scores)), :, arm, None]
    side = (np.arange(scores.shape[2]) - arm[:, None])[:, None]
    bar = np.where(side > 0, own, np.where(side < 0, np.nextafter(own, -np.inf), np.inf))
    return (scores[:, :, None] > bar[:, None]).sum(1, np.uint8)


def _chance_of(count: int, above: Array) -> Array:
    """Returns the (batch, levels) chance that exactly `count` of the rivals draw a better score.

    That number has the Poisson binomial law, which is the Fourier transform of its characteristic
    function. The transform's length is odd, so that no factor of that function is 0.
    """
    size = above.shape[2] | 1
    angles = 2j * np.pi * np.arange(size) / size
    rivals = (above[..., None] == np.arange(len(_BELOW))).sum(2)
    logs = rivals @ np.log(1 + (1 - _BELOW[:, None]) * np.expm1(angles))
    return np.exp(logs - count * angles).real.mean(2).clip(min=1e-300)
