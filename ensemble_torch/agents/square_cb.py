"""SquareCB: inverse gap weighting around one regression model."""

import math
from typing import Any

import torch
from torch import Tensor

from ensemble_torch import _checks
from ensemble_torch.agents.known_law import KnownLawAgent
from ensemble_torch.agents.model_agent import PointEstimateAgent

_CLICK_STD = 0.5  # The most that a reward between 0 and 1 can have.


class SquareCB(KnownLawAgent, PointEstimateAgent):
    """SquareCB (Foster and Rakhlin, 2020): an action's chance falls with its gap to the best.

    With K actions, after t rewards of noise σ, the paper's rate is γ = gamma_scale √(K t) / σ, so
    a larger `gamma_scale` explores less. If a mask forbids the action drawn, the best allowed one
    is played.
    """

    _has_temperature = False

    def __init__(self, gamma_scale: float = 5.0, **settings: Any) -> None:
        super().__init__(**settings)
        self.gamma_scale = _checks.positive("gamma_scale", gamma_scale)

    def _policy(self, x: Tensor) -> tuple[Tensor, Tensor]:
        estimates = self.outputs(x)
        return inverse_gap_weights(estimates[:, 0], self._gamma()), estimates

    def _gamma(self) -> Tensor | float:
        """A number or (runs, 1), in the inverse of the rewards' units."""
        rate = self.gamma_scale * math.sqrt(self.task.actions * self.model.acting.count)
        noise = _CLICK_STD if self.likelihood == "bernoulli" else self.model.acting.noise_std
        if isinstance(noise, Tensor):  # A measured level is 0 until two rewards have differed.
            return torch.where(noise > 0, rate / noise, 0)
        return rate / noise


def inverse_gap_weights(estimates: Tensor, gamma: Tensor | float) -> Tensor:
    """(runs, actions): 1 / (K + γ gap) for each of K actions. The best share what is left."""
    gaps = estimates.amax(1, keepdim=True) - estimates
    chances, best = 1 / (estimates.shape[1] + gamma * gaps), gaps == 0
    left = (1 - chances.sum(1, keepdim=True)).clamp(min=0)
    return chances + left * best / best.sum(1, keepdim=True)
