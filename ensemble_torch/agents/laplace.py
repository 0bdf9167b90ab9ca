"""NeuralTS and NeuralUCB: a Laplace approximation around one network."""

from typing import Any

import torch
from torch import Tensor

from ensemble_torch import _checks
from ensemble_torch.agents.base import Sampler, only_sample
from ensemble_torch.agents.model_agent import NetworkAgent, PointEstimateAgent
from ensemble_torch.data import Task
from ensemble_torch.gaussian import Gaussian
from ensemble_torch.heads.base import played
from ensemble_torch.model.model import Model
from ensemble_torch.streams import Stream, Streams

_MOST_WEIGHTS = 5_000


class LinearisedAgent(NetworkAgent, PointEstimateAgent):
    """One network f, with the deviation scale √(gᵀΣg) for each action's score.

    g is f's gradient in the weights, and Σ⁻¹ is the prior's precision plus ggᵀ/σ² for each row
    played. `curvature` is the diagonal of Σ⁻¹ with `diagonal`, and otherwise Σ itself, with
    which a step costs weights².
    """

    _saved = {"curvature": "curvature"}

    def __init__(self, scale: float = 1.0, diagonal: bool = True, **settings: Any) -> None:
        super().__init__(**settings)
        self.scale = _checks.number("scale", scale, 0)
        self.diagonal = _checks.flag("diagonal", diagonal)

    def setup(self) -> None:
        super().setup()
        self.refuse_forgetting()
        size = _size(self.model)
        if self.diagonal:
            self.curvature = torch.ones(self.runs, size, dtype=self.model.dtype, device=self.device)
        elif size <= _MOST_WEIGHTS:
            identity = torch.eye(size, dtype=torch.float64, device=self.device)
            self.curvature = identity.repeat(self.runs, 1, 1)
        else:
            raise ValueError(f"diagonal=false takes up to {_MOST_WEIGHTS:,} weights, not {size:,}")

    def learn(self, x: Tensor, action: Tensor, reward: Tensor) -> None:
        super().learn(x, action, reward)
        row, arm = self.played_row(x, action)
        gradient = _linearised(self.model, self.model.acting.embed_played(row), arm)[1]
        gradient = gradient / self.model.loss.likelihood.std_of(arm)
        if self.diagonal:
            self.curvature += gradient[:, 0].square()
        else:  # Sherman and Morrison's update.
            direction = gradient.double() @ self.curvature
            gain = direction / (1 + (direction * gradient).sum(2, keepdim=True))
            self.curvature.baddbmm_(gain.mT, direction, alpha=-1)

    def bytes_per_run(self, task: Task, steps: int) -> int:
        size = _size(self.make_model(task, 1, Streams(0)))
        covariance = 0 if self.diagonal else 8 * min(size, _MOST_WEIGHTS) ** 2
        return super().bytes_per_run(task, steps) + 24 * task.actions * size + covariance

    def _marginals(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The (runs, actions) means and deviations of the scores."""
        rows = self.model.acting.embed(self.as_rows(x)).expand(-1, self.task.actions, -1)
        arm = torch.arange(self.model.head.outputs, device=self.device).expand(rows.shape[:2])
        mean, gradient = _linearised(self.model, rows, arm)
        if self.diagonal:
            variance = (self.curvature.reciprocal().unsqueeze(1) @ gradient.square_().mT)[:, 0]
        else:
            variance = (gradient.double() @ self.curvature * gradient).sum(2).clamp(min=0)
        return mean, self.scale * variance.sqrt()


class Laplace(Sampler, LinearisedAgent):
    """NeuralTS (Zhang, Zhou, Li and Gu, 2021): each action draws from N(f, scale² gᵀΣg)."""

    _default_temperature = 1.0

    def _draw(self, x: Tensor, random: Stream, count: int) -> Tensor:
        mean, deviation = (part.unsqueeze(1) for part in self._marginals(x))
        unit = random.normal(self.runs, count, self.task.actions)
        return self._tempered_draws(mean + deviation * unit, mean, lambda: deviation)


class NeuralUCB(LinearisedAgent):
    """NeuralUCB (Zhou, Li and Gu, 2020): play the highest f + scale √(gᵀΣg).

    The paper's bonus has no σ. With a prior of N(0, σ²/(mλ)) on each weight, where m is the
    network's width, the paper's γ is `scale` × σ, held constant.
    """

    _has_temperature = False

    def scores(self, x: Tensor) -> Tensor:
        return self.model.acting.to_reward(torch.add(*self._marginals(x)))

    score_samples = only_sample


def _size(model: Model) -> int:
    return sum(prior.mean.numel() for prior in model.loss.priors.values())


@torch.enable_grad()
def _linearised(model: Model, x: Tensor, arm: Tensor) -> tuple[Tensor, Tensor]:
    """(runs, rows) outputs, and their (runs, rows, size) gradients where the prior is N(0, I).

    Each row is made a run, with its own copy of the weights, so that one pass gives every gradient.
    """
    weights, priors = model.solver.weights, model.loss.priors
    copies = {name: weight.repeat_interleave(arm.shape[1], 0) for name, weight in weights.items()}
    leaves = [copies[name].requires_grad_() for name in priors]
    output = played(model.head.forward(copies, x.flatten(0, 1).unsqueeze(1)), arm.reshape(-1, 1))
    slopes = torch.autograd.grad(output.sum(), leaves, materialize_grads=True)
    gradient = torch.cat([*map(_whitened, slopes, priors.values())], 1)
    return output.detach().view(arm.shape), gradient.unflatten(0, arm.shape)


def _whitened(gradient: Tensor, prior: Gaussian) -> Tensor:
    """Lᵀg, flattened after its first axis, where L Lᵀ is the prior's covariance."""
    scaled, root = gradient * prior.std, prior.correlation_root
    return (scaled if root is None else scaled @ root).flatten(1)
