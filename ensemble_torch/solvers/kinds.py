"""The solvers' names in settings, experiment files and saved agents."""

import copy

from ensemble_torch import _kinds, solvers

KINDS: dict[str, type[solvers.Solver]] = {
    "closed-form": solvers.ClosedForm,
    "last-layer": solvers.LastLayer,
    "newton": solvers.Newton,
    "adam": solvers.Adam,
    "sgd": solvers.SGD,
}


def build_solver(spec: _kinds.Spec, default: str) -> solvers.Solver:
    """An unstarted solver from its name, its table of settings, a solver to copy, or None."""
    if isinstance(spec, solvers.Solver):
        return copy.deepcopy(spec)
    kind, settings = _kinds.split(default if spec is None else spec)
    return _kinds.create("solver", _kinds.find("solver", kind or default, KINDS), settings)
