"""What a member is."""

from ensemble_torch.heads.base import Head, Weights
from ensemble_torch.heads.linear import LinearHead, RandomFeaturesHead
from ensemble_torch.heads.mlp import MLPHead

__all__ = ["Head", "LinearHead", "MLPHead", "RandomFeaturesHead", "Weights"]
