"""The choice rule in which each arm takes the score of a random member of its own.

A few members then give as many combinations as many arms need. `samples` are the (batch, members,
arms) scores, with −∞ for an arm that is not allowed. Of two equal scores, the lower arm's wins.
"""

from typing import Any

import numpy as np

from ensemble_torch._arrays import Array
from ensemble_torch.model.tuning.exploration import sample_mean


def without_common_part(rewards: Any) -> Any:
    """Removes what a member adds to all the arms, which says nothing about the best of them."""
    level = rewards.sum(-1)[..., None] / rewards.shape[-1]
    return rewards - (level - sample_mean(level))


def law(samples: Array) -> Array:
    """Returns each arm's (batch, arms) chance of coming first.

    Going down through all the scores, the first that was drawn wins. One with r of its arm's own
    above it is drawn with the chance 1 / (members − r), given that those were not.
    """
    batch, members, arms = samples.shape
    scores = np.sort(-samples.swapaxes(1, 2)).reshape(batch, -1)
    order = scores.argsort(kind="stable")
    drawn = 1 / (members - order % members)
    none_above = np.cumprod(np.c_[np.ones(batch), 1 - drawn[:, :-1]], 1)
    chances = np.empty(scores.shape)
    np.put_along_axis(chances, order, none_above * drawn, 1)
    return chances.reshape(batch, arms, members).sum(2)


def place_share(samples: Array, ranking: Array) -> Array:
    """Returns the (batch, k) chance that each arm of a (batch, k) ranking comes in its place."""
    members, share = samples.shape[1], np.empty(ranking.shape)
    for place, arm in enumerate(ranking.T):
        above = _members_above(samples, arm)
        chances = _chance_of(place, above, members) if place else (1 - above / members).prod(2)
        share[:, place] = chances.mean(1)
    return share


def _members_above(samples: Array, arm: Array) -> Array:
    """Counts how many of each rival arm's scores beat each of this (batch,) arm's.

    The result is (batch, members, rivals). Arms that can never beat it may be left out.
    """
    own = samples[np.arange(len(samples)), :, arm, None]
    rivals = np.flatnonzero((samples.max(1) >= own.min(1)).any(0))
    side = (rivals - arm[:, None])[:, None]
    bar = np.where(side > 0, own, np.where(side < 0, np.nextafter(own, -np.inf), np.inf))
    return (samples[:, :, None, rivals] > bar[:, None]).sum(1)


def _chance_of(count: int, above: Array, members: int) -> Array:
    """Returns the (batch, members) chance that exactly `count` of the rivals draw a better score.

    That number has the Poisson binomial law, which is the Fourier transform of its characteristic
    function. The transform's length is odd, so that no factor of that function is 0.
    """
    size = (max(above.shape[2], count) + 1) | 1
    angles = 2j * np.pi * np.arange(size) / size
    counts = np.arange(1, members + 1)
    tally = (above[..., None] == counts).sum(2)
    logs = tally @ np.log(1 + counts[:, None] / members * np.expm1(angles))
    return np.exp(logs - count * angles).real.mean(2).clip(min=1e-300)
