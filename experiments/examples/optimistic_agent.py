"""Your own agent: upper confidence bounds from an ensemble, for any head."""

from typing import Any

from torch import Tensor

from ensemble_torch.agents import ModelAgent


class Optimistic(ModelAgent):
    """Plays the best mean plus `alpha` deviations over the members: LinUCB, if they are linear."""

    def __init__(self, members: int = 10, alpha: float = 1.0, **settings: Any) -> None:
        if members < 2:
            raise ValueError("a deviation needs at least two members")
        super().__init__(**settings)
        self.members, self.alpha = members, alpha

    def scores(self, x: Tensor) -> Tensor:
        outputs = self.outputs(x)  # (runs, members, actions)
        return outputs.mean(1) + self.alpha * outputs.std(1)
