"""The heads: the model classes that an agent's members can have."""

from ensemble_torch.heads.backbone import BackboneHead
from ensemble_torch.heads.base import Head, Weights, played
from ensemble_torch.heads.linear import LinearHead, RandomFeaturesHead
from ensemble_torch.heads.mlp import MLPHead
from ensemble_torch.heads.module import ModuleHead
from ensemble_torch.heads.prior_network import PriorNetworkHead

__all__ = [
    "BackboneHead",
    "Head",
    "LinearHead",
    "MLPHead",
    "ModuleHead",
    "PriorNetworkHead",
    "RandomFeaturesHead",
    "Weights",
    "played",
]
