"""What `act` returns and `update` takes back."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ensemble_torch import _checks

_VERSION = 1


@dataclass(frozen=True, eq=False)
class Decision:
    """A choice, with all that is needed to learn from its reward at any later time.

    `action` and `probability` are an int and a float for one choice. They are CPU tensors when
    there is a batch axis (first) or a top-k axis (last); `decision[i]` indexes the first axis.
    In a top-k decision, `probability` is the chance of that action in that place.
    """

    action: Any
    probability: Any
    x: NDArray[np.float64]
    """(*action's shape, features): the context, or the chosen candidate's features."""

    @classmethod
    def _of(cls, action: Any, probability: Any, x: NDArray[np.float64]) -> "Decision":
        if x.ndim == 1:
            return cls(int(action), float(probability), x)
        return cls(torch.as_tensor(action), torch.as_tensor(probability), x)

    def __getitem__(self, index: Any) -> "Decision":
        if self.x.ndim == 1:
            raise TypeError("a single decision cannot be indexed")
        action, probability = self.action.numpy()[index], self.probability.numpy()[index]
        return self._of(action, probability, self.x[index].copy())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Decision) and self.to_json() == other.to_json()

    def to_json(self) -> str:
        fields = {name: np.asarray(value).tolist() for name, value in vars(self).items()}
        return json.dumps({"format_version": _VERSION, **fields})

    @classmethod
    def from_json(cls, text: str | bytes) -> "Decision":
        try:
            fields = json.loads(text)
            if _checks.whole("format_version", fields["format_version"]) > _VERSION:
                raise ValueError("its format is newer than this release; upgrade ensemble_torch")
            action, probability, x = (
                _checks.array(name, fields[name]) for name in ("action", "probability", "x")
            )
            if not x.ndim or not action.shape == probability.shape == x.shape[:-1]:
                raise ValueError("the shapes of its fields disagree")
            if (action % 1).any():
                raise ValueError("its action is not a whole number")
        except (KeyError, TypeError, ValueError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"not a decision that can be read: {cause}") from error
        return cls._of(action.astype(np.int64), probability, x)
