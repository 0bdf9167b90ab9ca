"""All that acting reads of a model."""

from typing import Any

import torch
from torch import Tensor

from ensemble_torch._arrays import as_tensor, cast
from ensemble_torch._kinds import acts_as
from ensemble_torch.heads import LinearHead
from ensemble_torch.model import finding
from ensemble_torch.model.loss import Loss
from ensemble_torch.model.settings import Found

_CHEAP = 2**21  # Numbers in all the arms' covariances, for a pass over them at each decision.
_AT_ONCE = 4000  # Rows that pass through the members together, which bounds the memory.


class Members:
    """Evaluates a model's members under one set of scales, noise levels and temperatures.

    It holds no rows, and a refit replaces it whole. Inputs and rewards are float64, in the user's
    units.

    Args:
        loss: has the settings, which are copied.
    """

    predictor: Any
    """Has the weights and their `outputs`: exact `Layers`, or else the solver or a frozen copy."""
    count: int
    """The number of rows that they have learned."""

    def __init__(self, loss: Loss) -> None:
        loss = loss.copy()
        self.scaler, self.likelihood, self.settings = loss.scaler, loss.likelihood, loss.settings
        self.runs, self.draws, self.exploration = loss.runs, loss.randomness.draws, None
        self._is_one_product = acts_as(loss.head) is LinearHead and not loss.scaler.initial
        if isinstance(self.settings, Found):
            self.exploration = finding.exploration(self.settings, loss.constants)

    def embed(self, x: Tensor) -> Tensor:
        """Encodes, scales and embeds a query's (runs, rows, features) rows, for the head."""
        return self.scaler.embed(self.scaler.encode(x))

    def embed_played(self, x: Tensor) -> Tensor:
        """Embeds rows as they are for learning, which clips outliers that `embed` would keep."""
        return self.scaler.embed_played(self.scaler.encode(x))

    def outputs(self, x: Tensor, member: Tensor | None = None) -> Tensor:
        """Evaluates the members, in the head's own units.

        Args:
            x: (runs, rows, features).
            member: (runs,): the only one of each run's members to evaluate.

        Returns:
            (runs, members, rows, outputs), which `to_reward` turns into expected rewards.
        """
        if x.shape[1] > _AT_ONCE and not self._is_one_product:
            parts = as_tensor(x).split(_AT_ONCE, 1)
            return torch.cat([self.outputs(part, member) for part in parts], 2)
        return self.predictor.outputs(self.embed(x), member)

    def forecast(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Finds an exact last layer's mean output, and its deviation apart from the other arms'.

        The deviation is the posterior's where that is cheap, since that of a few members is rough.

        Args:
            x: (runs, rows, features).

        Returns:
            Two (runs, rows, outputs) tensors, in the head's own units.
        """
        layers, draws = self.predictor, self.draws
        outputs = layers.outputs(x := self.embed(x))
        mean, is_posterior = outputs.mean(1), draws.prior_scale == draws.perturbation_scale == 1
        if is_posterior and layers.recursion.root.shape[1:].numel() <= _CHEAP:
            return mean, layers.own_variance(x) ** 0.5
        deviations = outputs - mean[:, None]
        return mean, ((deviations - deviations.mean(3)[..., None]) ** 2).mean(1) ** 0.5

    def to_reward(self, outputs: Tensor) -> Tensor:
        """Converts the head's (runs, ...) outputs to expected rewards of the same shape."""
        if not (self.exploration or self.likelihood.family):  # They are rewards already.
            return cast(outputs, torch.float64)
        flat = cast(outputs, torch.float64).reshape(self.runs, 1, -1)
        return self.scaler.to_reward(self.likelihood.mean(flat)).reshape(outputs.shape)

    @property
    def noise_std(self) -> Any:
        """The rewards' noise as given or as measured: a number, or (runs, 1). Clicks have 1."""
        settings, std = self.settings, self.settings.noise.std
        is_measured = isinstance(settings, Found) and isinstance(std, Tensor)
        return settings.history.noise_std if is_measured else std  # type: ignore[union-attr]

    def noise_level(self, arm: Tensor) -> Tensor:
        """Returns the σ that multiplies the perturbations of (runs, rows) arms, in reward units."""
        level = torch.ones(arm.shape, dtype=torch.float64, device=arm.device).unsqueeze(1)
        return (level * self.likelihood.std_of(arm) * self.scaler.size).squeeze(1)
