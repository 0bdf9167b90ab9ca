"""Ensemble sampling as ordinary torch modules, for a training loop of your own."""

from ensemble_torch.nn.ensemble import Ensemble
from ensemble_torch.nn.exact_linear import ExactLinear

__all__ = ["Ensemble", "ExactLinear"]
