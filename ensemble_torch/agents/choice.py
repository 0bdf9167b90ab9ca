"""From scores to actions, with ties shared evenly."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor


def best_action(scores: Tensor, uniform: Tensor) -> Tensor:
    """(runs,) best actions for (runs, actions) scores; (runs,) uniform draws break the ties."""
    if scores.is_cpu:
        # NumPy's argmax is five times quicker, and ties are rare enough to check for.
        values = scores.numpy()
        first = values.argmax(-1)
        best = values[np.arange(len(values)), first, None]
        if np.count_nonzero(values >= best) == len(values):
            return torch.from_numpy(first)
    seen = (scores == scores.amax(-1, keepdim=True)).cumsum(-1)
    wanted = (uniform[:, None] * seen[:, -1:]).long()
    return (seen > wanted).byte().argmax(-1)


def vote_share(scores: Tensor) -> Tensor:
    """(..., actions) shares of the votes of (..., voters, actions) scores, with ties split."""
    votes = (scores == scores.amax(-1, keepdim=True)).double()
    return (votes / votes.sum(-1, keepdim=True)).mean(-2)


def sampled_law(sample: Callable[[int], Tensor]) -> Tensor:
    """(runs, actions): the vote of 2,000 draws. `sample(n)` gives (runs, n, actions) scores."""
    return torch.stack([vote_share(sample(50)) for _ in range(40)]).mean(0)
