"""Thompson sampling by Langevin Monte Carlo."""

import math
from typing import Any

import torch
from torch import Tensor

from ensemble_torch import _checks, _kinds
from ensemble_torch.agents.base import only_sample
from ensemble_torch.agents.model_agent import NetworkAgent, PointEstimateAgent
from ensemble_torch.heads import PriorNetworkHead
from ensemble_torch.solvers import GradientSolver

_MEMORY = 1000  # How many steps the preconditioner averages over.


class _Chain(GradientSolver):
    """Langevin dynamics with RMSprop's preconditioner G (Li, Chen, Carlson and Carin, 2016).

    The posterior is exp(−n ℓ / 2), where ℓ is the loss per row, so a step of rate ε is
    θ' = θ − ε G ∇ℓ + √(4 ε G temperature / n) ξ.
    """

    _saved = {"mean_square": "mean_square"}
    _normalises_steps = True

    def __init__(self, temperature: float, **settings: Any) -> None:
        super().__init__(**settings)
        self.temperature = temperature

    def setup(self) -> None:
        super().setup()
        # The chain starts at its anchors, but it is the prior's mean that pulls it.
        priors, starts = self.loss.priors, self.loss.anchors
        self.loss.anchors = {n: p.mean.expand_as(starts[n]).clone() for n, p in priors.items()}
        self.prior_slope = self.pack(
            {n: 2 * torch.ones_like(starts[n]) / p.std for n, p in priors.items()}
        )
        self.mean_square = torch.zeros_like(self.flat)
        self.restored()

    def step(self, rate: float) -> None:
        seen = self.replay.seen
        self.mean_square.lerp_(self.gradient.square(), 1 / min(self.taken, _MEMORY))
        # A weight with no gradient yet gets the G that the prior alone would give it.
        stride = self.mean_square.sqrt().add_(self.prior_slope, alpha=1 / seen).reciprocal_()
        self.flat.addcmul_(stride, self.gradient, value=-rate)
        # Any ξ of variance 1 has the same limit, and uniform draws are several times cheaper.
        kick = self.random.uniform(len(self.flat)).to(self.flat.dtype).sub_(0.5)
        size = math.sqrt(12 * 4 * rate * self.temperature / seen)
        self.flat.addcmul_(stride.sqrt_(), kick, value=size)


class Langevin(NetworkAgent, PointEstimateAgent):
    """Plays the best action of one Markov chain's present weights (Xu et al., 2022).

    At `temperature` 1 the chain's law tends to the posterior as its steps shrink; below 1 it is
    narrower. `solver` is a table of a gradient solver's settings, such as `learning_rate`.
    """

    _has_temperature = False  # Its own is the chain's.

    def __init__(self, temperature: float = 1.0, **settings: Any) -> None:
        super().__init__(**settings)
        kind, own = _kinds.split({} if self.solver is None else self.solver)
        if kind is not None:
            raise ValueError("langevin has its own solver: give its settings, but no kind")
        own["temperature"] = _checks.number("temperature", temperature, 0)
        self.solver = _kinds.create("solver", _Chain, own)

    def setup(self) -> None:
        super().setup()
        self.refuse_forgetting()
        if isinstance(self.model.head, PriorNetworkHead):
            raise ValueError("langevin moves every weight, so a prior network cannot stay frozen")

    def scores(self, x: Tensor) -> Tensor:
        return self.outputs(x).squeeze(1)

    score_samples = only_sample

    def solver_setting(self) -> _kinds.Spec:
        settings = _kinds.settings_of(self.solver)
        return {name: value for name, value in settings.items() if name != "temperature"}
