"""A hypermodel: Ensemble++ on a network's last hidden layer."""

import copy
import math
from typing import Any

import torch
from torch import Tensor

from ensemble_torch import _checks, _kinds
from ensemble_torch.agents.base import Sampler
from ensemble_torch.agents.model_agent import NetworkAgent, PointEstimateAgent
from ensemble_torch.data import Rows
from ensemble_torch.gaussian import Gaussian
from ensemble_torch.heads import Head, Weights
from ensemble_torch.heads.base import Backprop, played
from ensemble_torch.model.draws import Draws, Randomness, sphere
from ensemble_torch.model.likelihoods import SquaredError
from ensemble_torch.model.loss import Loss
from ensemble_torch.model.units import Units
from ensemble_torch.solvers import Solver
from ensemble_torch.solvers.kinds import build_solver
from ensemble_torch.solvers.readout import readout_names, readout_prior
from ensemble_torch.streams import Stream, Streams


class _Column(Head):
    """φ(x)ᵀw, where φ is the last hidden layer of `network`, which no gradient reaches."""

    def __init__(self, network: Solver) -> None:
        loss, self.network = network.loss, network
        super().__init__(loss.head.features, loss.head.arms)
        row = torch.zeros(loss.runs, 1, self.features, dtype=torch.float64, device=loss.device)
        row = loss.head.embed(loss.head.encode(row).to(loss.dtype))
        loss.head.last_hidden(network.weights, row)  # A head with no such layer says so now.
        prior = readout_prior(loss, readout_names(loss)).to(loss.device, loss.dtype)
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
        return self.network.loss.head.last_hidden(self.network.weights, x)[:, 0] @ self.mixing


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


class _NetworkAndFactor(Solver):
    """Gives every row to two solvers: the network's, and that of the factor F.

    The factor's member m is √M times column m of F. It is fitted to σ √M zₘ and no reward, with z
    on the unit sphere.
    """

    _saved = {"network": "network", "draws": "draws", "anchors": "factor_loss", "factor": "factor"}

    def __init__(self, solver: Solver, columns: int, streams: Streams) -> None:
        self.network, self.factor, self.dtype = solver, copy.deepcopy(solver), solver.dtype
        self.columns, self.streams = columns, streams

    def setup(self) -> None:
        loss = self.loss
        self.network.start(loss, self.random)
        self.draws = Randomness(Draws(sphere), loss.runs, self.columns, self.streams, renews=False)
        likelihood = SquaredError(Units(), loss.noise)
        self.factor_loss = Loss(
            _Column(self.network), likelihood, self.draws, loss.dtype, loss.retention
        )
        self.factor.start(self.factor_loss, self.streams.open("replay"))

    @property
    def weights(self) -> Weights:
        return self.network.weights

    def add(self, rows: Rows) -> None:
        self.network.add(rows)
        noise = self.draws.noise(rows.x.shape[1]).to(rows.x.dtype)
        self.factor.add(rows._replace(reward=torch.zeros_like(rows.reward), noise=noise))

    def clear(self) -> None:
        self.network.clear()
        self.factor.clear()

    def train(self) -> None:
        self.network.train()
        self.factor.train()

    def converge(self) -> None:
        self.network.converge()
        self.factor.converge()

    def grow(self) -> None:
        raise ValueError("a hypermodel cannot gain arms")

    def bytes_per_run(self, steps: int) -> int:
        return self.network.bytes_per_run(steps) + self.factor.bytes_per_run(steps)

    def _rehearse(self, rows: int, share: float) -> None:
        self.network._rehearse(rows, share)


class Hypermodel(Sampler, NetworkAgent, PointEstimateAgent):
    """Neural Ensemble++ (Li, Xu, Wang and Luo, 2024): plays f(x) + scale · φ(x)ᵀFζ, ζ ~ N(0, I).

    f is one unperturbed network and φ its last hidden layer. F has `members` columns, which start
    as prior draws and are trained by the same kind of solver as f.
    """

    def __init__(self, members: int = 10, scale: float = 1.0, **settings: Any) -> None:
        super().__init__(**settings)
        self.columns = _checks.whole("members", members)
        self.scale = _checks.number("scale", scale, 0)

    def _draw(self, x: Tensor, random: Stream, count: int) -> Tensor:
        rows = self.model.embed(self.as_rows(x))
        mean = self.model.head.forward(self.model.solver.weights, rows).flatten(2)
        columns = self._solvers().factor._member_outputs(rows).flatten(2)
        zeta = random.normal(self.runs, count, self.columns).to(mean.dtype)
        return mean + self.scale / math.sqrt(self.columns) * (zeta @ columns)

    def _make_solver(self, streams: Streams) -> Solver:
        solver = build_solver(super()._make_solver(streams), "adam")
        if solver._exact_readout:
            raise ValueError('a hypermodel needs a solver that takes steps, such as "adam"')
        return _NetworkAndFactor(solver, self.columns, streams.branch("factor"))

    def _solver_setting(self) -> _kinds.Spec:
        return self._solvers().network

    def _solvers(self) -> _NetworkAndFactor:
        assert isinstance(self.model.solver, _NetworkAndFactor)
        return self.model.solver
