"""What an environment tells an agent before play. It is all that the two know of each other."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Task:
    """The shape of a problem and, if it is drawn from a known model, that model.

    With `candidates`, each step shows x of shape (runs, actions, features). Otherwise it shows
    one context, (runs, features), and the actions are fixed arms. Independent arms show a
    constant context of one feature.
    """

    features: int
    actions: int
    candidates: bool = False
    head: dict[str, Any] | None = None
    """The true model class and prior, as a head's "kind" and settings."""
    noise_std: float | None = None
    """The true noise level, where the noise is Gaussian and agents may know it."""
    conjugate: dict[str, Any] | None = None
    """For independent arms: the reward family's "kind" and its prior's settings."""

    @property
    def arms(self) -> int | None:
        """The `arms` of a head for this task."""
        return None if self.candidates else self.actions
