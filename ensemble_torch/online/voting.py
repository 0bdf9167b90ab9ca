"""From every member's scores to a choice and its exact probability.

Scores are (batch, members, actions), with −inf where an action is not allowed. One decision is
a few dozen numbers, on which NumPy is several times quicker than torch.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def law(scores: Array, floor: float) -> Array:
    """(batch, actions): each action's chance of coming first."""
    votes = scores == scores.max(2, keepdims=True)
    shares = (votes / votes.sum(2, keepdims=True)).mean(1)
    allowed = scores[:, 0] > -np.inf
    return (1 - floor) * shares + floor * allowed / allowed.sum(1, keepdims=True)


def rank(scores: Array, draws: Array, k: int, floor: float, ties: np.random.Generator) -> Array:
    """(batch, k): a random member's best actions or, with chance `floor`, any allowed ones.

    `draws` is (batch, 2) uniform numbers, for the member and for the floor.
    """
    batch, members, _ = scores.shape
    own = scores[np.arange(batch), (draws[:, 0] * members).astype(int)]
    own = np.where((draws[:, 1:] < floor) & (own > -np.inf), 0, own)
    # Only rows with a tie draw numbers, so that a batch draws what its rows would alone.
    leaders = np.sort(own)[:, -k - 1 :]
    tied = (leaders[:, 1:] == leaders[:, :-1]).any(1)
    lots = np.zeros(own.shape)
    lots[tied] = ties.random((np.count_nonzero(tied), own.shape[1]))
    return np.lexsort((lots, -own))[:, :k]


def chance(scores: Array, ranking: Array, floor: float) -> Array:
    """(batch, k): the chance that `rank` puts each of these actions in its place."""
    allowed = (scores[:, 0] > -np.inf).sum(1, keepdims=True)
    shares = np.empty(ranking.shape)
    for place in range(ranking.shape[1]):
        own = np.take_along_axis(scores, ranking[:, None, place : place + 1], 2)
        better, tied = (scores > own).sum(2), (scores == own).sum(2)
        shares[:, place] = (((better <= place) & (place < better + tied)) / tied).mean(1)
    return (1 - floor) * shares + floor / allowed


def clear_favourites(scores: Array) -> list[int] | None:
    """Each member's best action in (members, actions) scores; None if any has a close second."""
    favourites = scores.argmax(1)
    best = scores[np.arange(len(scores)), favourites, None]
    near = scores >= best - 1e-4 * np.abs(best)
    return favourites.tolist() if np.count_nonzero(near) == len(scores) else None


def equalise_twins(scores: Array, candidates: Array) -> None:
    """Gives equal (batch, actions, features) candidates equal scores, in place.

    A matrix product may round a row differently according to where it stands.
    """
    sums = np.sort((candidates * np.sqrt(np.arange(2, candidates.shape[2] + 2))).sum(2))
    for row in np.flatnonzero((sums[:, 1:] == sums[:, :-1]).any(1)):
        _, first, twin = np.unique(candidates[row], True, True, axis=0)
        scores[row] = scores[row][:, first[twin.ravel()]]
