"""Agents that use a linear head's exact posterior."""

from typing import Any

import torch
from torch import Tensor

from ensemble_torch import _checks
from ensemble_torch.agents.base import Sampler, only_sample
from ensemble_torch.agents.model_agent import PointEstimateAgent
from ensemble_torch.solvers import ClosedForm
from ensemble_torch.streams import Stream


class _ExactPosterior(PointEstimateAgent):
    def setup(self) -> None:
        super().setup()
        if not isinstance(self.model.solver, ClosedForm):
            raise ValueError(
                "an exact posterior needs a linear head and the closed-form solver; for a "
                'network, choose from: "es", "neural-linear", "laplace", "langevin"'
            )

    def covariance_root(self) -> Tensor:
        """(runs, outputs, width, width)"""
        assert isinstance(self.model.solver, ClosedForm)
        return self.model.solver.covariance_root()


class LinearTS(Sampler, _ExactPosterior):
    """Thompson sampling: play the best action of a fresh draw from the posterior."""

    def _draw(self, x: Tensor, random: Stream, count: int) -> Tensor:
        root = self.covariance_root()
        unit = random.normal(*root.shape[:2], count, root.shape[2]).to(root.dtype)
        theta = self.model.solver.weights["weight"] + (unit @ root.mT).transpose(1, 2)
        rows = self.model.embed(self.as_rows(x))
        return self.model.head.forward({"weight": theta}, rows).flatten(2)


class LinUCB(_ExactPosterior):
    """LinUCB (Li, Chu, Langford and Schapire, 2010): the mean plus `alpha` posterior deviations."""

    def __init__(self, alpha: float = 1.0, **settings: Any) -> None:
        super().__init__(**settings)
        self.alpha = _checks.number("alpha", alpha, 0)

    def scores(self, x: Tensor) -> Tensor:
        rows = self.model.embed(self.as_rows(x)).unsqueeze(1)
        deviation = torch.linalg.vector_norm(rows @ self.covariance_root(), dim=3).flatten(1)
        return self.outputs(x).squeeze(1) + self.alpha * deviation

    score_samples = only_sample
