"""Your own head: a demand curve of two numbers, which learns far sooner than a network."""

import torch
from torch import Tensor

import ensemble_torch as et
from ensemble_torch.heads import Head, Weights


class DemandHead(Head):
    """Revenue = price · sigmoid((worth − price) / spread). A candidate's one feature is its price.

    `typical` is a guess at the price at which half the visitors buy.
    """

    standardize = False

    def __init__(self, features: int = 1, arms: int | None = None, typical: float = 5.0) -> None:
        if features != 1 or arms is not None or not typical > 0:
            raise ValueError(
                "a demand curve takes one feature, no arms and a typical price above 0"
            )
        super().__init__(features)
        self.typical = typical

    def setup(
        self, runs: int, members: int, random: et.Stream, dtype: torch.dtype, user_units: bool
    ) -> None:
        if not user_units:
            raise ValueError("a demand curve is in units of money, so the agent needs noise_std")

    def priors(self) -> dict[str, et.Gaussian]:
        return {
            "worth": et.Gaussian(mean=torch.tensor([1.0]), std=0.4),
            "log_spread": et.Gaussian(mean=torch.tensor([-1.6]), std=0.4),
        }

    def forward(self, weights: Weights, x: Tensor) -> Tensor:
        price = x.mT  # (runs, 1, rows), against weights of (runs, members, 1).
        margin = (weights["worth"] - price / self.typical) / weights["log_spread"].exp()
        return (price * torch.sigmoid(margin)).unsqueeze(3)
