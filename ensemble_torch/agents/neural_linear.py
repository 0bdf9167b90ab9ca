"""Neural-linear Thompson sampling."""

from typing import Any

from ensemble_torch import _checks, _kinds
from ensemble_torch.agents.linear import PosteriorSampler
from ensemble_torch.agents.model_agent import NetworkAgent
from ensemble_torch.solvers import LastLayer, ReplaySolver
from ensemble_torch.streams import Streams


class NeuralLinear(PosteriorSampler, NetworkAgent):
    """Exact Thompson sampling on one network's last hidden layer (Riquelme et al., 2018).

    It is the "last-layer" solver with a fresh posterior draw in place of a member. `solver` trains
    the network, `refreshes` is that solver's setting, and `scale` multiplies the draw's deviation.
    """

    def __init__(self, scale: float = 1.0, refreshes: int = 8, **settings: Any) -> None:
        super().__init__(**settings)
        self.scale = _checks.number("scale", scale, 0)
        self.refreshes = _checks.whole("refreshes", refreshes)

    def _make_solver(self, streams: Streams) -> LastLayer:
        network = super()._make_solver(streams)
        if not isinstance(network, ReplaySolver):
            raise ValueError('neural-linear needs a solver that stores rows, such as "adam"')
        solver = LastLayer(refreshes=self.refreshes)
        solver.network, solver.dtype = network, network.dtype
        return solver

    def solver_setting(self) -> _kinds.Spec:
        return self.model.solver.stepping
