"""The rule that turns scores into a choice, and the exact probability of that choice.

The highest score wins, and tied actions are equally likely. With chance ε, all the allowed actions
count as tied. An action that is not allowed has a score of −∞. Probabilities come from `samples`,
(..., samples, actions): equally likely scores, such as those of an ensemble's members.
"""

import math
from typing import Any

import numpy as np
import torch

from ensemble_torch._arrays import Array, Either, cast, library


def explore(scores: Either, exploring: Either) -> Either:
    """(..., actions) scores, in which the allowed actions tie wherever (..., 1) `exploring`."""
    return library(scores).where(exploring & (scores > -math.inf), 0, scores)


def with_exploration(share: Either, epsilon: float, samples: Either) -> Either:
    """The chance of allowed actions that have this (..., any) share of the samples' votes."""
    allowed = (samples[..., :1, :] > -math.inf).sum(-1)
    return (1 - epsilon) * share + epsilon * library(share).ones_like(share) / allowed


def vote_share(samples: Either, epsilon: float = 0.0) -> Either:
    """(..., actions): each action's chance of coming first, in float64."""
    votes = cast(samples == library(samples).amax(samples, -1)[..., None], torch.float64)
    share = (votes / votes.sum(-1)[..., None]).mean(-2)
    if not epsilon:
        return share
    return with_exploration(share, epsilon, samples) * (samples[..., 0, :] > -math.inf)


def place_share(samples: Array, ranking: Array, epsilon: float) -> Array:
    """(batch, k): the chance that each action of a (batch, k) ranking comes in its place."""
    share, rows = np.empty(ranking.shape), np.arange(len(samples))
    for place in range(ranking.shape[1]):
        own = samples[rows, :, ranking[:, place], None]
        better, tied = (samples > own).sum(2), (samples == own).sum(2)
        share[:, place] = (((better <= place) & (place < better + tied)) / tied).sum(1)
    share /= samples.shape[1]
    return with_exploration(share, epsilon, samples) if epsilon else share


def best_action(scores: Any, uniform: Any) -> Any:
    """(rows,) best actions for (rows, actions) scores; (rows,) uniform draws break the ties."""
    arrays = library(scores)
    seen = (scores == arrays.amax(scores, 1)[:, None]).cumsum(1)
    return (seen <= uniform[:, None] * seen[:, -1:]).sum(1) % scores.shape[1]  # NaN gives 0.


def ranking(scores: Array, uniform: Array) -> Array:
    """(rows, k): the best k in order, for (rows, k) uniform draws. The scores are used up."""
    rows, places = np.arange(len(scores)), np.empty(uniform.shape, int)
    for place, draws in enumerate(uniform.T):
        places[:, place] = best_action(scores, draws)
        scores[rows, places[:, place]] = -math.inf
    return places


def clear_favourites(samples: Array, margin: float = 0.0) -> Array | None:
    """Each of (samples, actions) scores' best action; None if any has a second within the margin.

    Ties are rare, and looking for them takes a fifth of the time that sharing them does.
    """
    (count, actions), favourites, flat = samples.shape, samples.argmax(1), samples.ravel()
    best = flat[favourites + np.arange(0, len(flat), actions)] - margin
    beaten = np.count_nonzero(flat < best.repeat(actions))  # A NaN beats nothing.
    return favourites if beaten == len(flat) - count else None


def in_turns(samples: Array, turns: Array, draws: Array, epsilon: float) -> tuple[Array, Array]:
    """A list in which each place goes to the best free action of the sample whose turn it is.

    `samples` is (samples, actions), `turns` is (k,), and `draws` is (k, 2) uniform draws, for
    exploring and for ties. It returns the (k,) actions, and each one's chance given those before.
    """
    k, free = len(turns), samples[0] > -math.inf
    leading = np.flatnonzero((samples >= np.partition(samples, -k, 1)[:, -k, None]).any(0))
    scores, actions, chances = samples[:, leading], np.empty(k, int), np.empty(k)
    for place, (turn, (exploring, tie)) in enumerate(zip(turns, draws[..., None], strict=True)):
        if exploring < epsilon:
            actions[place] = best_action(free[None], tie)[0]
        else:
            actions[place] = leading[best_action(scores[turn, None], tie)[0]]
        taken = leading == actions[place]
        chances[place] = (1 - epsilon) * vote_share(scores)[taken].sum() + epsilon / free.sum()
        scores[:, taken], free[actions[place]] = -math.inf, False
    return actions, chances
