"""Signs that the range of the rewards so far understates their scale."""

import torch
from torch import Tensor

from ensemble_torch.data import join
from ensemble_torch.heads import Head
from ensemble_torch.storage.state import Stateful

_REVIEW = 16  # Rows between updates of the floor.
_RARE = 30.0  # At first, a beaten arm may hide rewards this many times its shortfall.
_REPEATING = 3.0  # At first, while the input repeats, the scale is this many ranges.
_STEADY = 5.0  # While one arm is always played and always pays the same, it is this many.
_PATIENCE = 400  # Rows until the doubts that fade have halved.


class ScaleFloor(Stateful):
    """The least scale that leaves an agent enough doubt to go on exploring.

    Each floor answers one way of settling on the wrong arm for good, and is (runs, 1). `low`,
    `high` and `plays` are (runs, arms).
    """

    def __init__(self, head: Head, noise_share: float, like: Tensor) -> None:
        self.head, self.noise_share = head, noise_share
        self.waiting: list[tuple[Tensor, ...]] = []
        self.count = 0
        self.squared_gaps = self.new_inputs = torch.zeros_like(like)
        self.low = self.high = self.plays = like[:, :0]

    def review(self, x: Tensor, arm: Tensor, reward: Tensor) -> Tensor | None:
        """Takes in rows, and returns the highest floor when it is due for an update."""
        before, self.count = self.count, self.count + reward.shape[1]
        self.waiting.append((x, arm, reward))
        if before // _REVIEW == self.count // _REVIEW:
            return None
        self._tally(*join(self.waiting))
        span = self.high.amax(1, keepdim=True) - self.low.amin(1, keepdim=True)
        fading = 1 / (1 + (self.count / _PATIENCE) ** 2)
        floors = [self._noise(), fading * self._rare(), fading * self._repeating(span)]
        return torch.cat([*floors, self._steady(span)], 1).amax(1, keepdim=True)

    def _noise(self) -> Tensor:
        """When an input and arm come twice in a row, the rewards differ by noise alone.

        Other rows count as noiseless, so this is low until the agent settles on one action. A
        gap's deviation is √2 times the noise's: too much noise costs less than too little.
        """
        return (self.squared_gaps / self.count).sqrt() / self.noise_share

    def _rare(self) -> Tensor:
        """An arm whose every reward is below another's may pay far more in contexts not yet met.

        An arm that has paid only one amount beats none, so rewards of 0 and 1 raise no doubt.
        """
        leader = torch.where(self.low < self.high, self.low, -torch.inf).amax(1, keepdim=True)
        beaten = torch.where(self.plays > 0, self.high, torch.inf).amin(1, keepdim=True)
        return _RARE / self.count * self.new_inputs * (leader - beaten).clamp(min=0)

    def _repeating(self, span: Tensor) -> Tensor:
        """Where the input repeats, no context explains the range, and it may all be noise."""
        return _REPEATING * span * (1 - self.new_inputs / self.count)

    def _steady(self, span: Tensor) -> Tensor:
        """An arm that always pays the same shows none of the noise that made the others lose.

        The cube keeps this below the range until that arm has most of the plays.
        """
        plays = (self.plays * (self.low == self.high)).amax(1, keepdim=True)
        return _STEADY * span * (plays / self.count) ** 3

    def _tally(self, x: Tensor, arm: Tensor, reward: Tensor) -> None:
        """The first of these rows is the last of the previous tally, if there was one."""
        same_x = (x[:, 1:] == x[:, :-1]).all(2)
        gaps = reward.diff() * (same_x & (arm.diff() == 0))
        self.squared_gaps = self.squared_gaps + gaps.square().sum(1, keepdim=True)
        self.new_inputs = self.new_inputs + (~same_x).sum(1, keepdim=True)
        fresh = torch.ones_like(reward)
        fresh[:, 0] = not self.plays.shape[1]
        if new_arms := self.head.outputs - self.low.shape[1]:
            self.low = torch.constant_pad_nd(self.low, (0, new_arms), torch.inf)
            self.high = torch.constant_pad_nd(self.high, (0, new_arms), -torch.inf)
            self.plays = torch.constant_pad_nd(self.plays, (0, new_arms))
        self.low = self.low.scatter_reduce(1, arm, reward, "amin")
        self.high = self.high.scatter_reduce(1, arm, reward, "amax")
        self.plays = self.plays.scatter_add(1, arm, fresh)
        self.waiting = [(x[:, -1:].clone(), arm[:, -1:], reward[:, -1:])]
