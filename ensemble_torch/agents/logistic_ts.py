"""Thompson sampling for the logistic model, by Laplace's approximation."""

from typing import Any

from torch import Tensor

from ensemble_torch import _checks, _kinds
from ensemble_torch.agents.linear import PosteriorSampler
from ensemble_torch.model.solvers.kinds import build_solver
from ensemble_torch.solvers import LastLayer, Newton
from ensemble_torch.streams import Streams


class LogisticTS(PosteriorSampler):
    """Plays a draw from N(θ̂, H⁻¹), after Chapelle and Li (2011) but with the full covariance.

    θ̂ is the posterior's mode, and H = Σ₀⁻¹ + Σ p (1 − p) x xᵀ is the curvature there, with p each
    row's fitted chance. Both are found from all the rows `refreshes` times for each doubling of
    the data, and in between each new row takes one Newton step. The head must be linear.
    """

    def __init__(self, refreshes: int = 16, likelihood: str = "bernoulli", **settings: Any) -> None:
        super().__init__(likelihood=likelihood, **settings)
        self.refreshes = _checks.whole("refreshes", refreshes)
        if likelihood != "bernoulli":
            raise ValueError('this agent needs the Bernoulli likelihood; "ts" takes the Gaussian')

    def setup(self) -> None:
        super().setup()
        if not self.model.head.linear:
            raise ValueError('logistic-ts needs a linear head; "es" takes clicks with a network')

    def learn(self, x: Tensor, action: Tensor, reward: Tensor) -> None:
        if reward.is_cpu and ((reward < 0) | (reward > 1)).any():
            raise ValueError('logistic-ts needs rewards between 0 and 1; "ts" takes any')
        super().learn(x, action, reward)

    def _make_solver(self, streams: Streams) -> LastLayer:
        solver = LastLayer(capacity=self.solver_setting().capacity, refreshes=self.refreshes)
        solver.dtype = Newton.dtype
        return solver

    def solver_setting(self) -> _kinds.Spec:
        newton = build_solver(self.solver, "newton")
        if type(newton) is not Newton:
            raise ValueError('logistic-ts takes only the "newton" solver')
        return newton
