"""NeuralTS: a Laplace approximation around one network."""

from typing import Any

import torch
from torch import Tensor

from ensemble_torch import _checks
from ensemble_torch.agents.choice import sampled_law
from ensemble_torch.agents.modelled import PointEstimate
from ensemble_torch.agents.rival import Rival, noise_of
from ensemble_torch.ensemble import Ensemble
from ensemble_torch.gaussian import Gaussian
from ensemble_torch.heads.base import played
from ensemble_torch.streams import Stream, Streams
from ensemble_torch.task import Task

_MOST_WEIGHTS = 5_000


class Laplace(Rival):
    """NeuralTS (Zhang, Zhou, Li and Gu, 2021): each action draws from N(f, scale² gᵀΣg).

    g is f's gradient in the weights, and Σ⁻¹ is the prior's precision plus ggᵀ/σ² for each row
    played. With `diagonal`, only the diagonal of Σ⁻¹ is kept; without, a step costs weights².
    """

    model_class = PointEstimate

    def __init__(self, scale: float = 1.0, diagonal: bool = True, **settings: Any) -> None:
        super().__init__(**settings)
        self.scale = _checks.number("scale", scale, 0)
        self.diagonal = _checks.flag("diagonal", diagonal)

    def setup(self) -> None:
        super().setup()
        self.refuse_forgetting()
        size = _size(self.model)
        if self.diagonal:
            self.precision = torch.ones(self.runs, size, dtype=self.model.dtype, device=self.device)
        elif size <= _MOST_WEIGHTS:
            identity = torch.eye(size, dtype=torch.float64, device=self.device)
            self.covariance = identity.repeat(self.runs, 1, 1)
        else:
            raise ValueError(f"diagonal=false takes up to {_MOST_WEIGHTS:,} weights, not {size:,}")

    def scores(self, x: Tensor) -> Tensor:
        mean, deviation = self._marginals(x)
        return mean + deviation * self.random.normal(*mean.shape)

    def law(self, x: Tensor, random: Stream) -> Tensor:
        mean, deviation = (part.unsqueeze(1) for part in self._marginals(x))
        actions = self.task.actions
        return sampled_law(lambda n: mean + deviation * random.normal(self.runs, n, actions))

    def learn(self, x: Tensor, action: Tensor, reward: Tensor) -> None:
        super().learn(x, action, reward)
        row, arm = self.played_row(x, action)
        gradient = _linearise(self.model, self.model.embed(row), arm)[1] / noise_of(self.model).std
        if self.diagonal:
            self.precision += gradient[:, 0].square()
        else:  # Sherman and Morrison's update.
            direction = gradient.double() @ self.covariance
            gain = direction / (1 + (direction * gradient).sum(2, keepdim=True))
            self.covariance.baddbmm_(gain.mT, direction, alpha=-1)

    def bytes_per_run(self, task: Task, steps: int) -> int:
        size = _size(self.make_model(task, 1, Streams(0)))
        covariance = 0 if self.diagonal else 8 * min(size, _MOST_WEIGHTS) ** 2
        return super().bytes_per_run(task, steps) + 24 * task.actions * size + covariance

    def _marginals(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The (runs, actions) means and deviations of the scores."""
        rows = self.model.embed(self.as_rows(x)).expand(-1, self.task.actions, -1)
        arm = torch.arange(self.model.head.outputs, device=self.device).expand(rows.shape[:2])
        mean, gradient = _linearise(self.model, rows, arm)
        if self.diagonal:
            variance = (self.precision.reciprocal().unsqueeze(1) @ gradient.square_().mT)[:, 0]
        else:
            variance = (gradient.double() @ self.covariance * gradient).sum(2).clamp(min=0)
        return mean, self.scale * variance.sqrt()


def _size(model: Ensemble) -> int:
    return sum(prior.mean.numel() for prior in model.loss.priors.values())


def _linearise(model: Ensemble, x: Tensor, arm: Tensor) -> tuple[Tensor, Tensor]:
    """The (runs, rows) outputs of embedded rows and their arms, and (runs, rows, size) gradients.

    The gradients are in the coordinates in which the prior is N(0, I).
    """
    # Each row is made a run with its own copy of the weights, so one pass gives every gradient.
    copies = {
        name: weight.repeat_interleave(x.shape[1], 0).requires_grad_()
        for name, weight in model.solver.weights.items()
    }
    with torch.enable_grad():
        output = played(model.head.forward(copies, x.flatten(0, 1)[:, None]), arm.reshape(-1, 1))
        slopes = torch.autograd.grad(output.sum(), copies, materialize_grads=True)
    parts = [_whitened(slopes[name], prior) for name, prior in model.loss.priors.items()]
    return output.detach().view(arm.shape), torch.cat(parts, 1).unflatten(0, arm.shape)


def _whitened(gradient: Tensor, prior: Gaussian) -> Tensor:
    """Lᵀg, flattened after its first axis, where L Lᵀ is the prior's covariance."""
    scaled, root = gradient.detach() * prior.std, prior.correlation_root
    return (scaled if root is None else scaled @ root).flatten(1)
