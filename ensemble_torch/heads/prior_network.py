"""Additive frozen prior networks."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ensemble_torch import _checks, _kinds
from ensemble_torch.gaussian import Gaussian
from ensemble_torch.heads.base import Arms, Weights
from ensemble_torch.heads.wrapper import Wrapper, build_inner
from ensemble_torch.streams import Stream

_PREFIX = "frozen."


class PriorNetworkHead(Wrapper):
    """Adds a frozen random network to each member (Osband, Aslanides and Cassirer, 2018).

    A member is f(x) + scale · p(x), where p is a draw from the prior. f's output layer starts at,
    and is pulled towards, its prior's mean, so where there are no data the members differ by p
    alone. For a linear head and `scale` 1, members have the distribution of anchored ones.

    Args:
        features: the size of a row. Leave it out if `head` has its own.
        arms: the number of arms or their names, or None for candidates.
        head: the model class of both f and p: a head, its name or its table of settings.
        scale: the factor on p.
        context: the number of context features that follow each candidate.
    """

    def __init__(
        self,
        features: Any = None,
        arms: Arms = None,
        head: _kinds.Spec = "mlp",
        scale: float = 1.0,
        context: int = 0,
    ) -> None:
        super().__init__(build_inner(head, features, arms, context))
        self.scale = _checks.positive("scale", scale)
        if not self.inner.per_arm:
            raise ValueError("a prior network needs a head that ends in a linear layer")
        self.per_arm += _frozen(self.per_arm)

    def setup(
        self, runs: int, members: int, random: Stream, dtype: torch.dtype, user_units: bool
    ) -> None:
        super().setup(runs, members, random, dtype, user_units)
        self.shared += _frozen(self.shared)
        self.centred += _frozen(self.centred) + self.inner.per_arm
        self.traits.untrained = _frozen(tuple(self.inner.priors()))

    def priors(self) -> dict[str, Gaussian]:
        # p's weights are stacked and saved like any others. No gradient reaches them, and they
        # start at their anchors, so no solver moves them.
        priors = self.inner.priors()
        frozen = priors | {  # f already has the output's mean.
            name: replace(priors[name], mean=torch.zeros_like(priors[name].mean))
            for name in self.inner.per_arm
        }
        return priors | {_PREFIX + name: prior for name, prior in frozen.items()}

    def forward(self, weights: Weights, x: Tensor) -> Tensor:
        trained = {name: weight for name, weight in weights.items() if _PREFIX + name in weights}
        frozen = {name: weights[_PREFIX + name].detach() for name in trained}
        return self.inner.forward(trained, x).add(self.inner.forward(frozen, x), alpha=self.scale)

    def draw_builds(self, runs: int, networks: int, random: Stream) -> Weights:
        trained, frozen = (self.inner.draw_builds(runs, networks, random) for _ in range(2))
        return trained | {_PREFIX + name: tensor for name, tensor in frozen.items()}


def _frozen(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(_PREFIX + name for name in names)
