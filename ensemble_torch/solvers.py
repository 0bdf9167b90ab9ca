"""How members reach the loss's minimum."""

from ensemble_torch.data import Rows
from ensemble_torch.model.likelihoods import KnownNoise
from ensemble_torch.model.solvers.base import Solver
from ensemble_torch.model.solvers.closed_form import ClosedForm
from ensemble_torch.model.solvers.gradient import SGD, Adam, GradientSolver
from ensemble_torch.model.solvers.iterative import ReplaySolver
from ensemble_torch.model.solvers.last_layer import LastLayer
from ensemble_torch.model.solvers.newton import Newton

__all__ = [
    "SGD",
    "Adam",
    "ClosedForm",
    "GradientSolver",
    "KnownNoise",
    "LastLayer",
    "Newton",
    "ReplaySolver",
    "Rows",
    "Solver",
]
