"""Three signs that the range of the rewards so far understates their scale."""

import torch
from torch import Tensor

from ensemble_torch._state import Stateful
from ensemble_torch.heads import Head
from ensemble_torch.rows import join

_REVIEW = 16  # Rows between updates of the floor.
_RARE = 30.0  # At first, a beaten arm may hide rewards this many times its shortfall.
_UNLUCKY = 3.0  # At first, while the input repeats, the scale is this many ranges.
_PATIENCE = 400  # Rows until both doubts have halved.


class ScaleFloor(Stateful):
    """The least scale that leaves an agent enough doubt to go on exploring. State is (runs, ...).

    Noise: when an input and arm come twice in a row, the rewards differ by noise alone. Other
    rows count as noiseless, so this estimate is low until the agent settles on one action, which
    is when a low one would trap it.

    Rare rewards: an arm whose every reward is below another's would never be tried again, though
    it may pay far more in contexts that it has not met. This doubt fades with experience.

    Bad luck: where the input repeats, no context explains the range, and it may all be the noise
    of an arm that lost to a steady one on its only try. This doubt fades too.
    """

    def __init__(self, head: Head, noise_share: float, like: Tensor) -> None:
        self.head, self.noise_share = head, noise_share
        self.waiting: list[tuple[Tensor, ...]] = []
        self.count = 0
        self.squared_gaps = self.new_contexts = torch.zeros_like(like)
        self.low = self.high = like[:, :0]

    def review(self, x: Tensor, arm: Tensor, reward: Tensor) -> Tensor | None:
        """Takes in rows, and returns the (runs, 1) floor when it is due for an update."""
        before, self.count = self.count, self.count + reward.shape[1]
        self.waiting.append((x, arm, reward))
        if before // _REVIEW == self.count // _REVIEW:
            return None
        x, arm, reward = join(self.waiting)
        self.waiting = [(x[:, -1:].clone(), arm[:, -1:], reward[:, -1:])]
        same_x = (x[:, 1:] == x[:, :-1]).all(2)
        gaps = reward.diff() * (same_x & (arm.diff() == 0))
        self.squared_gaps = self.squared_gaps + gaps.square().sum(1, keepdim=True)
        self.new_contexts = self.new_contexts + (~same_x).sum(1, keepdim=True)
        self._widen_ranges(arm, reward)
        # A gap's deviation is √2 times the noise's: too much noise costs less than too little.
        noise = (self.squared_gaps / self.count).sqrt()
        varied = self.new_contexts / self.count
        span = self.high.amax(1, keepdim=True) - self.low.amin(1, keepdim=True)
        doubt = torch.maximum(_RARE * varied * self._shortfall(), _UNLUCKY * (1 - varied) * span)
        return torch.maximum(noise / self.noise_share, doubt / (1 + (self.count / _PATIENCE) ** 2))

    def _widen_ranges(self, arm: Tensor, reward: Tensor) -> None:
        new_arms = (0, self.head.outputs - self.low.shape[1])
        low = torch.constant_pad_nd(self.low, new_arms, torch.inf)
        high = torch.constant_pad_nd(self.high, new_arms, -torch.inf)
        self.low = low.scatter_reduce(1, arm, reward, "amin")
        self.high = high.scatter_reduce(1, arm, reward, "amax")

    def _shortfall(self) -> Tensor:
        """How far one arm's highest reward is below another's lowest; negative if all overlap.

        An arm that has paid only one amount beats none, so rewards of 0 and 1 raise no doubt.
        """
        leader = torch.where(self.low < self.high, self.low, -torch.inf).amax(1, keepdim=True)
        beaten = torch.where(self.low <= self.high, self.high, torch.inf).amin(1, keepdim=True)
        return (leader - beaten).clamp(min=0)
