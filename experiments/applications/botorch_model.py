"""An agent's members as a BoTorch model, for its Monte Carlo acquisition functions."""

import torch
from botorch.models.ensemble import EnsembleModel

import ensemble_torch as et


class Members(EnsembleModel):
    _num_outputs = 1

    def __init__(self, agent: et.EnsembleSampling) -> None:
        super().__init__()
        self.members = torch.nn.ModuleList(map(agent.member, range(len(agent.weights))))

    def forward(self, X: torch.Tensor) -> torch.Tensor:
        """(batch, members, points, 1) from (batch, points, dimensions)."""
        return torch.stack([member(X) for member in self.members], -2).unsqueeze(-1)
