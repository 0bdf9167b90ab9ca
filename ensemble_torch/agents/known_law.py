"""The base of agents that compute each action's chance, and then draw an action."""

import math
from abc import abstractmethod

import torch
from torch import Tensor

from ensemble_torch.agents.base import Sampler
from ensemble_torch.streams import Stream


class KnownLawAgent(Sampler):
    """The action drawn gets an infinite score.

    The others keep a fallback score, which decides if a mask forbids that action, and orders the
    later places of a top-k decision.
    """

    scores_are_values = False

    @abstractmethod
    def _policy(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """(runs, actions) chances, and (runs, any, actions) equally likely fallback scores."""

    def law(self, x: Tensor, random: Stream) -> Tensor:
        epsilon = self.total_exploration()
        return (1 - epsilon) * self._policy(x)[0] + epsilon / self.task.actions

    def _draw(self, x: Tensor, random: Stream, count: int) -> Tensor:
        chances, fallbacks = self._policy(x)
        action = systematic_draws(chances, random.uniform(self.runs, 1), count)
        which = random.integers(fallbacks.shape[1], self.runs, count, 1)
        return fallbacks.take_along_dim(which, 1).scatter(2, action.unsqueeze(2), math.inf)


def systematic_draws(chances: Tensor, uniform: Tensor, count: int) -> Tensor:
    """(runs, count) actions at evenly spaced quantiles, offset by (runs, 1) uniform draws.

    An action's share of them is its chance on average, and never 1 / count or more away from it.
    """
    quantiles = (torch.arange(count, device=chances.device) + uniform) / count
    action = torch.searchsorted(chances.cumsum(1), quantiles, right=True)
    # Rounding may leave the chances' sum just below a quantile.
    return torch.where(action < chances.shape[1], action, chances.argmax(1, keepdim=True))
