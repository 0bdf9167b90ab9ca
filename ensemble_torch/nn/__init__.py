"""Ensemble sampling as ordinary torch modules: the method with given settings, and no tuning."""

from ensemble_torch.nn.ensemble import Ensemble
from ensemble_torch.nn.exact_linear import ExactLinear

__all__ = ["Ensemble", "ExactLinear"]
