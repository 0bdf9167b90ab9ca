"""Ensemble sampling for linear and neural bandits, in PyTorch.

The public names are those in `__all__`, here and in the modules that it lists.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ensemble_torch import agents, environments, heads, lab, nn, reference, solvers, theory
    from ensemble_torch.data import Task
    from ensemble_torch.gaussian import Gaussian
    from ensemble_torch.heads import (
        BackboneHead,
        LinearHead,
        MLPHead,
        ModuleHead,
        PriorNetworkHead,
        RandomFeaturesHead,
    )
    from ensemble_torch.lab.tensorboard.watch import watch
    from ensemble_torch.model.model import Model
    from ensemble_torch.online.agent import OnlineAgent
    from ensemble_torch.online.decide import decide
    from ensemble_torch.online.decision import Decision
    from ensemble_torch.online.ensemble_sampling import EnsembleSampling
    from ensemble_torch.online.health import EnsembleWarning
    from ensemble_torch.online.loading import load
    from ensemble_torch.simulation import Result, Simulation, simulate
    from ensemble_torch.streams import Stream, Streams
    from ensemble_torch.tables.encoding import TableEncoding
    from ensemble_torch.theory.equivalence import verify

__version__ = "0.5.0"

__all__ = [
    "BackboneHead",
    "Decision",
    "EnsembleSampling",
    "EnsembleWarning",
    "Gaussian",
    "LinearHead",
    "MLPHead",
    "Model",
    "ModuleHead",
    "OnlineAgent",
    "PriorNetworkHead",
    "RandomFeaturesHead",
    "Result",
    "Simulation",
    "Stream",
    "Streams",
    "TableEncoding",
    "Task",
    "agents",
    "decide",
    "environments",
    "heads",
    "lab",
    "load",
    "nn",
    "reference",
    "simulate",
    "solvers",
    "theory",
    "verify",
    "watch",
]

# Names load on first use, so that the command line can answer --help without importing torch.
_HOMES = {
    "BackboneHead": "heads",
    "Decision": "online.decision",
    "Model": "model.model",
    "EnsembleSampling": "online.ensemble_sampling",
    "EnsembleWarning": "online.health",
    "Gaussian": "gaussian",
    "LinearHead": "heads",
    "MLPHead": "heads",
    "ModuleHead": "heads",
    "OnlineAgent": "online.agent",
    "PriorNetworkHead": "heads",
    "RandomFeaturesHead": "heads",
    "Result": "simulation",
    "Simulation": "simulation",
    "Stream": "streams",
    "Streams": "streams",
    "TableEncoding": "tables.encoding",
    "Task": "data",
    "decide": "online.decide",
    "load": "online.loading",
    "simulate": "simulation",
    "verify": "theory.equivalence",
    "watch": "lab.tensorboard.watch",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
