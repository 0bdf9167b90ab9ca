"""The heads' names in experiment files and saved agents."""

from typing import Any

from ensemble_torch import _kinds, heads

KINDS: dict[str, type[heads.Head]] = {
    "linear": heads.LinearHead,
    "mlp": heads.MLPHead,
    "random-features": heads.RandomFeaturesHead,
    "module": heads.ModuleHead,
    "backbone": heads.BackboneHead,
    "prior-network": heads.PriorNetworkHead,
}


def build_head(spec: _kinds.Spec, context: int = 0, **shape: Any) -> heads.Head:
    """Builds a head from its name or its table of settings. `shape` has `features` and `arms`."""
    kind, settings = _kinds.split(spec)
    shape |= {"context": context} if context else {}  # Not every head has that setting.
    return _kinds.create("head", _kinds.find("head", kind, KINDS), shape | settings)
