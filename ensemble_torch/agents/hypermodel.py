"""A hypermodel: Ensemble++ on a network's last hidden layer."""

import math
from typing import Any

import torch
from torch import Tensor

from ensemble_torch import _checks
from ensemble_torch.agents.model_agent import PointEstimate, Sampler
from ensemble_torch.agents.rival import Rival, last_hidden, noise_of, output_prior
from ensemble_torch.data import Task
from ensemble_torch.ensemble import Ensemble
from ensemble_torch.gaussian import Gaussian
from ensemble_torch.heads import Head, Weights
from ensemble_torch.heads.base import Backprop, played
from ensemble_torch.streams import Stream, Streams


class _Column(Head):
    """φ(x)ᵀw, for rows that `network` has embedded. No gradient reaches the network."""

    standardize = False
    transient = ("network",)
    network: Ensemble

    def __init__(self, features: int, arms: int | None, prior: Gaussian) -> None:
        super().__init__(features, arms)
        # The prior's shape moves into φ, because a solver is quickest with one deviation for all.
        root = prior.root()
        self.mixing = root / root[0, 0]
        self.prior = Gaussian(torch.zeros_like(prior.mean), float(root[0, 0]))

    def priors(self) -> dict[str, Gaussian]:
        return {"column": self.prior}

    def forward(self, weights: Weights, x: Tensor) -> Tensor:
        return _outputs(weights["column"], self.phi(x))

    def backprop(self, weights: Weights, gradient: Weights, rows: int) -> Backprop:
        return _ColumnBackprop(self, weights["column"], gradient["column"])

    def phi(self, x: Tensor) -> Tensor:
        return last_hidden(self.network, self.network.solver.weights, x) @ self.mixing


class _ColumnBackprop(Backprop):
    def __init__(self, head: _Column, columns: Tensor, gradient: Tensor) -> None:
        self.head, self.columns, self.gradient = head, columns, gradient.flatten(1, 2)

    def forward(self, x: Tensor, arm: Tensor) -> Tensor:
        self.phi, self.arm = self.head.phi(x), arm
        return played(_outputs(self.columns, self.phi), arm)

    def backward(self, slope: Tensor, scale: float, keep: dict[str, float]) -> None:
        slopes = slope.new_zeros(*self.columns.shape[:3], slope.shape[2])
        slopes.scatter_(2, self.arm.unsqueeze(1).expand_as(slope).unsqueeze(2), slope.unsqueeze(2))
        self.gradient.baddbmm_(slopes.flatten(1, 2), self.phi, beta=keep["column"], alpha=scale)


def _outputs(columns: Tensor, phi: Tensor) -> Tensor:
    """(runs, members, rows, outputs) from (runs, members, outputs, width) columns."""
    return torch.bmm(columns.flatten(1, 2), phi.mT).unflatten(1, columns.shape[1:3]).mT


class _Factor(Ensemble):
    """Member m is √M times column m of F, and is fitted to σ √M zₘ, with z on the unit sphere."""

    def draw_noise(self, rows: int) -> Tensor:
        z = super().draw_noise(rows)
        return z * z.square().mean(2, keepdim=True).rsqrt()


class Hypermodel(Rival, Sampler):
    """Neural Ensemble++ (Li, Xu, Wang and Luo, 2024): plays f(x) + scale · φ(x)ᵀFζ, ζ ~ N(0, I).

    f is one unperturbed network and φ its last hidden layer. F has `members` columns, which start
    as prior draws and are trained by the same kind of solver as f.
    """

    model_class = PointEstimate

    def __init__(self, members: int = 10, scale: float = 1.0, **settings: Any) -> None:
        super().__init__(**settings)
        self.columns = _checks.whole("members", members)
        self.scale = _checks.number("scale", scale, 0)

    def setup(self) -> None:
        super().setup()
        self.factor = self._make_factor(self.model, self.streams)

    def learn(self, x: Tensor, action: Tensor, reward: Tensor) -> None:
        super().learn(x, action, reward)
        row, arm, recorded, _ = self.model.recent[-1]
        self.factor.learn(row, arm, torch.zeros_like(recorded))

    def bytes_per_run(self, task: Task, steps: int) -> int:
        factor = self._make_factor(self.make_model(task, 1, Streams(0)), Streams(0))
        return super().bytes_per_run(task, steps) + factor.solver.bytes_per_run(steps)

    def _sample(self, x: Tensor, random: Stream, draws: int) -> Tensor:
        rows = self.model.embed(self.as_rows(x))
        mean = self.model.head.forward(self.model.solver.weights, rows).flatten(2)
        columns = self.factor.outputs(rows).flatten(2)
        zeta = random.normal(self.runs, draws, self.columns).to(mean.dtype)
        return mean + self.scale / math.sqrt(self.columns) * (zeta @ columns)

    def _make_factor(self, network: Ensemble, streams: Streams) -> Ensemble:
        factor = _Factor(
            _Column(network.head.features, network.head.arms, output_prior(network)),
            network.runs,
            streams.branch("factor"),
            self.columns,
            noise_of(network).std,
            self.solver,
            network.dtype,
            forgetting=self.forgetting,
        )
        assert isinstance(factor.head, _Column)
        factor.head.network = network  # Only now, because an ensemble copies its head.
        return factor
