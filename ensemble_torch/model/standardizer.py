"""Puts input columns of any size and offset on one scale."""

import torch
from torch import Tensor

from ensemble_torch.storage.state import Stateful

# Times this, any real difference from a column's only value reaches the limit of ±1.
_UNSCALED = 1e100


class Standardizer(Stateful):
    """z = (x − centre) · gain, held within ±limit. All three are (runs, 1, features).

    A column that has not varied has no scale yet: it gives only the sign of a difference, and
    takes its scale from the first difference that is learned. Earlier rows stay right, being 0.
    """

    def __init__(self, limit: float) -> None:
        self.most = limit
        self.fitted = False
        self.has_unscaled = False
        self.centre = self.gain = self.limit = self.negative_limit = torch.empty(0)

    def __call__(self, x: Tensor) -> Tensor:
        """Standardises (runs, rows, features)."""
        if not self.fitted:
            return x.sign()
        return (x - self.centre).mul_(self.gain).clamp_(self.negative_limit, self.limit)

    def fit(self, x: Tensor) -> None:
        low, high = x.aminmax(dim=1, keepdim=True)
        self.centre = x.mean(1, keepdim=True).clamp(low, high)
        spread = (x - self.centre).square().mean(1, keepdim=True).sqrt()
        # By its deviation, a rare category's one-hot column would drown out all the others.
        two_valued = ((x == low) | (x == high)).all(1, keepdim=True)
        spread = torch.where(two_valued, high - low, spread)
        self.fitted = True
        self._set_gain(torch.where(spread > 0, 1 / spread, _UNSCALED))

    def notice(self, x: Tensor) -> None:
        """Gives a scale to the columns that vary for the first time in these rows."""
        if self.has_unscaled:
            change = (x - self.centre).abs_().amax(1, keepdim=True)
            new = (change > 0) & (self.gain == _UNSCALED)
            if not new.is_cpu or new.any():
                self._set_gain(torch.where(new, 1 / change, self.gain))

    def _set_gain(self, gain: Tensor) -> None:
        self.gain = gain
        unscaled = gain == _UNSCALED
        self.limit = torch.full_like(gain, self.most).masked_fill_(unscaled, 1)
        self.negative_limit = -self.limit
        # Asking a GPU would stall it.
        self.has_unscaled = not gain.is_cpu or bool(unscaled.any())
