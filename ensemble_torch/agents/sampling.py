"""Agents that sample from an ensemble."""

import math
from typing import Any

import torch
from torch import Tensor

from ensemble_torch import _checks
from ensemble_torch.agents.choice import vote_share
from ensemble_torch.agents.model_agent import ModelAgent, Sampler
from ensemble_torch.ensemble import Ensemble
from ensemble_torch.streams import Stream


class ES(ModelAgent):
    """Ensemble sampling (Lu and Van Roy, 2017): play the best action of one random member."""

    def __init__(self, members: int = 10, **settings: Any) -> None:
        super().__init__(**settings)
        self.members = _checks.whole("members", members)

    def scores(self, x: Tensor) -> Tensor:
        return self.outputs(x, self.random.integers(self.members, self.runs)).squeeze(1)

    def law(self, x: Tensor, random: Stream) -> Tensor:
        return vote_share(self.outputs(x))

    def diagnostics(self, x: Tensor) -> dict[str, Tensor]:
        return super().diagnostics(x) | {"disagreement": disagreement(self.outputs(x))}


class _MeanAndFactor(Ensemble):
    """Member 0 is the mean μ, and member m is μ + √M times column m of the factor F."""

    def draw_unit_anchors(self, *shape: int) -> Tensor:
        unit = super().draw_unit_anchors(*shape)
        unit[:, 0] = 0
        return unit

    def draw_noise(self, rows: int) -> Tensor:
        z = self.noise_stream.normal(self.runs, rows, self.members - 1)
        return torch.constant_pad_nd(z * z.square().mean(2, keepdim=True).rsqrt(), (1, 0))


class EnsemblePlusPlus(Sampler):
    """Ensemble++ (Li, Xu, Wang and Luo, 2024): play μ + Fζ, a random mixture of the members.

    F's update is that of ensemble sampling with perturbations on a sphere, less the mean's.
    """

    model_class = _MeanAndFactor

    def __init__(self, members: int = 10, **settings: Any) -> None:
        super().__init__(**settings)
        self.members = _checks.whole("members", members) + 1

    def setup(self) -> None:
        super().setup()
        if not self.model.head.linear:
            raise ValueError('Ensemble++ needs a linear head; its neural form is "hypermodel"')

    def _sample(self, x: Tensor, random: Stream, draws: int) -> Tensor:
        weight, columns = self.model.solver.weights["weight"], self.members - 1
        zeta = random.normal(self.runs, draws, columns).to(weight.dtype) / math.sqrt(columns)
        mixture = torch.cat([1 - zeta.sum(2, keepdim=True), zeta], 2)
        theta = (mixture @ weight.flatten(2)).unflatten(2, weight.shape[2:])
        rows = self.model.embed(self.as_rows(x))
        return self.model.head.forward({"weight": theta}, rows).flatten(2)


def disagreement(scores: Tensor) -> Tensor:
    """(runs,): the share of members, in (runs, members, actions), outside the largest vote."""
    favourite = scores.max(-1).indices
    votes = torch.zeros_like(scores[:, 0]).scatter_add_(
        1, favourite, torch.ones_like(scores[..., 0])
    )
    return 1 - votes.amax(1) / scores.shape[1]
