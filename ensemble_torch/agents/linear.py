"""Agents that use a linear head's exact posterior."""

from typing import Any, cast

import torch
from torch import Tensor

from ensemble_torch import _checks
from ensemble_torch.agents.base import Sampler, only_sample
from ensemble_torch.agents.model_agent import PointEstimateAgent
from ensemble_torch.heads.linear import linear_outputs
from ensemble_torch.model.solvers.layers import Layers
from ensemble_torch.solvers import ClosedForm
from ensemble_torch.streams import Stream


class ExactPosterior(PointEstimateAgent):
    """An agent whose one member is the mean of an exact last layer."""

    @property
    def layers(self) -> Layers:
        return cast(Layers, self.model.acting.predictor)

    def loadings(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.layers.loadings(self.model.acting.embed(self.as_rows(x)))

    def _std(self, x: Tensor) -> Tensor:
        """(runs, 1, actions): the posterior's deviation of each action's score."""
        std: Tensor = torch.linalg.vector_norm(torch.cat(self.loadings(x), 3), dim=3)
        return std.flatten(1).unsqueeze(1)


class PosteriorSampler(Sampler, ExactPosterior):
    """Plays the best action of a fresh draw from that posterior. `scale` widens the draw."""

    scale = 1.0
    _default_temperature = 1.0

    def _draw(self, x: Tensor, random: Stream, count: int) -> Tensor:
        if self.task.candidates:  # Drawing the weights spares a product with the root for each.
            last, root = self.layers.recursion.solutions, self.layers.recursion.root
            unit = random.normal(self.runs, 1, root.shape[3], count).to(root.dtype)
            weights = last + self.scale * (root @ unit).permute(0, 3, 1, 2)
            draws = linear_outputs(weights, self.layers.features(self.model.acting.embed(x)))[
                ..., 0
            ]
            if not self._is_tempered:
                return self.model.acting.to_reward(draws)
            mean = self._head_outputs(x)
        else:
            mean, (own, common) = self._head_outputs(x), self.loadings(x)
            own = torch.linalg.vector_norm(own, dim=3)  # An arm has one row, and needs one number.
            draws = own * random.normal(*own.shape[:2], count).to(own.dtype)
            if common.numel():
                draws += common[:, :, 0] @ random.normal(self.runs, common.shape[3], count)
            draws = mean + self.scale * draws.mT
        return self._tempered_draws(draws, mean, lambda: self.scale * self._std(x))


class LinearPosterior(ExactPosterior):
    def setup(self) -> None:
        super().setup()
        if not isinstance(self.model.solver, ClosedForm):
            raise ValueError(
                "an exact posterior needs a linear head and the closed-form solver; for a "
                'network, choose from: "es", "neural-linear", "laplace", "langevin"'
            )


class LinearTS(PosteriorSampler, LinearPosterior):
    """Thompson sampling: play the best action of a fresh draw from the posterior."""


class LinUCB(LinearPosterior):
    """LinUCB (Li, Chu, Langford and Schapire, 2010): the mean plus `alpha` posterior deviations."""

    _has_temperature = False

    def __init__(self, alpha: float = 1.0, **settings: Any) -> None:
        super().__init__(**settings)
        self.alpha = _checks.number("alpha", alpha, 0)

    def scores(self, x: Tensor) -> Tensor:
        return self.model.acting.to_reward(
            self._head_outputs(x) + self.alpha * self._std(x)
        ).squeeze(1)

    score_samples = only_sample
