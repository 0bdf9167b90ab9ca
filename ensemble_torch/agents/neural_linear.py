"""Neural-linear Thompson sampling."""

from typing import Any

import torch
from torch import Tensor

from ensemble_torch import _checks, _kinds
from ensemble_torch.agents.base import Sampler
from ensemble_torch.agents.model_agent import NetworkAgent, PointEstimateAgent
from ensemble_torch.heads.linear import linear_outputs
from ensemble_torch.solvers import LastLayer, ReplaySolver
from ensemble_torch.solvers.kinds import build_solver
from ensemble_torch.streams import Stream, Streams


class NeuralLinear(Sampler, NetworkAgent, PointEstimateAgent):
    """Exact Thompson sampling on one network's last hidden layer (Riquelme et al., 2018).

    It is the "last-layer" solver with a fresh posterior draw in place of a member. `solver` trains
    the network, `refreshes` is that solver's setting, and `scale` multiplies the draw's deviation.
    """

    def __init__(self, scale: float = 1.0, refreshes: int = 8, **settings: Any) -> None:
        super().__init__(**settings)
        self.scale = _checks.number("scale", scale, 0)
        self.refreshes = _checks.whole("refreshes", refreshes)

    def _draw(self, x: Tensor, random: Stream, count: int) -> Tensor:
        solver = self._last_layer()
        phi = solver.features(self.model.embed(self.as_rows(x))).double()
        spread = phi.unsqueeze(1) @ solver.readout.root
        if not self.task.candidates:  # Arms are independent, so each needs only one number.
            spread = torch.linalg.vector_norm(spread, dim=3, keepdim=True)
        unit = random.normal(*spread.shape[:2], spread.shape[3], count)
        mean = linear_outputs(solver.readout.solutions, phi).flatten(2)
        return mean + self.scale * (spread @ unit).flatten(1, 2).mT

    def _make_solver(self, streams: Streams) -> LastLayer:
        network = build_solver(super()._make_solver(streams), "adam")
        if not isinstance(network, ReplaySolver):
            raise ValueError('neural-linear needs a solver that stores rows, such as "adam"')
        solver = LastLayer(refreshes=self.refreshes)
        solver.network, solver.dtype = network, network.dtype
        return solver

    def _solver_setting(self) -> _kinds.Spec:
        return self._last_layer().network

    def _last_layer(self) -> LastLayer:
        assert isinstance(self.model.solver, LastLayer)
        return self.model.solver
