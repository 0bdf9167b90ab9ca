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
from ensemble_torch.heads.linear import linear_outputs
from ensemble_torch.model.draws import Draws, Randomness, sphere
from ensemble_torch.model.likelihoods import SquaredError
from ensemble_torch.model.loss import Loss
from ensemble_torch.model.settings import Settings
from ensemble_torch.model.solvers.layers import readout_names, readout_prior
from ensemble_torch.solvers import Solver
from ensemble_torch.storage.state import replaced
from ensemble_torch.streams import Stream, Streams


class _Column(Head):
    """φ(x)ᵀw, where φ is the last hidden layer of `network`, which no gradient reaches."""

    def __init__(self, network: Solver) -> None:
        loss, self.network = network.loss, network
        super().__init__(loss.head.features, loss.head.arms)
        loss.head.last_hidden(network.weights, loss.example_row())  # It says so if it has none.
        if not (names := readout_names(loss)):
            raise ValueError("a hypermodel needs a module whose output is that of an nn.Linear")
        prior = readout_prior(loss, names).to(loss.device, loss.dtype)
        # The prior's shape moves into φ, so that one learning rate suits all the weights.
        root = prior.root()
        self.mixing = root / root[0, 0]
        self.prior = Gaussian(torch.zeros_like(prior.mean), float(root[0, 0]))

    def priors(self) -> dict[str, Gaussian]:
        return {"column": self.prior}

    def forward(self, weights: Weights, x: Tensor) -> Tensor:
        return self.on_network(self.network.weights, weights, x)

    def on_network(self, network: Weights, weights: Weights, x: Tensor) -> Tensor:
        """Does `forward` on the hidden layer that these weights of the network give."""
        phi = self.network.loss.head.last_hidden(network, x)[:, 0] @ self.mixing
        return linear_outputs(weights["column"], phi)


class _PerturbationsAlone(SquaredError):
    def loss(self, output: Tensor, rows: Rows) -> Tensor:
        return super().loss(output, rows._replace(reward=torch.zeros_like(rows.reward)))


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
        sizes = loss.runs, self.columns, self.columns
        self.draws = Randomness(Draws(sphere), *sizes, groups=0, streams=self.streams)
        parts = _Column(self.network), _PerturbationsAlone(loss.likelihood.std), self.draws
        self.factor_loss = Loss(*parts, loss.scaler, loss.retention, loss.constants)
        self.factor.start(self.factor_loss, self.streams.open("replay"))

    @property
    def weights(self) -> Weights:
        return self.network.weights

    def frozen(self) -> Any:
        network, factor = self.network.frozen(), self.factor.frozen()
        return network and replaced(self, network=network, factor=factor)

    def add(self, rows: Rows) -> None:
        self.network.add(rows)
        self.factor.add(self._for_factor(rows))

    def learn(self, rows: Rows, passes: int = 1) -> None:
        self.network.learn(rows, passes)
        self.factor.learn(self._for_factor(rows), passes)

    def read_settings(self, settings: Settings) -> None:
        super().read_settings(settings)
        self.factor_loss.likelihood.apply(settings.noise.std, settings.noise)

    def refit(self, new: Rows) -> None:
        self.network.refit(new)
        self.factor.refit(self._for_factor(new))

    def clear(self) -> None:
        self.network.clear()
        self.factor.clear()

    def converge(self) -> None:
        self.network.converge()
        self.factor.converge()

    def grow(self) -> None:
        raise ValueError("a hypermodel cannot gain arms")

    def bytes_per_run(self, steps: int) -> int:
        return self.network.bytes_per_run(steps) + self.factor.bytes_per_run(steps)

    def _for_factor(self, rows: Rows) -> Rows:
        return rows._replace(noise=self.draws.noise(rows.x.shape[1]).to(rows.x.dtype))


class Hypermodel(Sampler, NetworkAgent, PointEstimateAgent):
    """Neural Ensemble++ (Li, Xu, Wang and Luo, 2024): plays f(x) + scale · φ(x)ᵀFζ, ζ ~ N(0, I).

    f is one unperturbed network and φ its last hidden layer. F has `members` columns, which start
    as prior draws and are trained by the same kind of solver as f.
    """

    _default_temperature = 1.0

    def __init__(self, members: int = 10, scale: float = 1.0, **settings: Any) -> None:
        super().__init__(**settings)
        self.columns = _checks.whole("members", members)
        self.scale = _checks.number("scale", scale, 0)

    def _draw(self, x: Tensor, random: Stream, count: int) -> Tensor:
        rows, both = self.model.acting.embed(self.as_rows(x)), self.model.acting.predictor
        mean = self.model.head.forward(both.weights, rows).flatten(2)
        columns = both.factor.loss.head.on_network(both.weights, both.factor.weights, rows).flatten(
            2
        )
        zeta = random.normal(self.runs, count, self.columns).to(mean.dtype)
        factor = self.scale / math.sqrt(self.columns) * columns
        return self._tempered_draws(mean + zeta @ factor, mean, lambda: factor.norm(2, 1, True))

    def _make_solver(self, streams: Streams) -> Solver:
        if (solver := super()._make_solver(streams)).is_exact:
            raise ValueError('a hypermodel needs a solver that takes steps, such as "adam"')
        return _NetworkAndFactor(solver, self.columns, streams.branch("factor"))

    def solver_setting(self) -> _kinds.Spec:
        return self.model.solver.network
