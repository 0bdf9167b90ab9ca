"""The solvers' names in settings, experiment files and saved agents."""

import copy

from ensemble_torch import _kinds
from ensemble_torch.model.solvers.base import Solver
from ensemble_torch.model.solvers.closed_form import ClosedForm
from ensemble_torch.model.solvers.gradient import SGD, Adam
from ensemble_torch.model.solvers.last_layer import LastLayer
from ensemble_torch.model.solvers.newton import Newton

KINDS: dict[str, type[Solver]] = {
    "closed-form": ClosedForm,
    "last-layer": LastLayer,
    "newton": Newton,
    "adam": Adam,
    "sgd": SGD,
}


def build_solver(spec: _kinds.Spec, default: str) -> Solver:
    """Builds an unstarted solver from a name, a table of settings or None, or copies a solver."""
    if isinstance(spec, Solver):
        return copy.deepcopy(spec)
    kind, settings = _kinds.split(default if spec is None else spec)
    return _kinds.create("solver", _kinds.find("solver", kind or default, KINDS), settings)
