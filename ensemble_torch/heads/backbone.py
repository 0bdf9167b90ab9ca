"""One network that all members share, under a head of their own."""

import copy
import math

import torch
from torch import Tensor, nn

from ensemble_torch import _checks, _kinds
from ensemble_torch.gaussian import Gaussian
from ensemble_torch.heads import stacking
from ensemble_torch.heads.base import Backprop, Weights
from ensemble_torch.heads.module import prior_around
from ensemble_torch.heads.wrapper import Wrapper, build_inner
from ensemble_torch.nn.global_random import seeded
from ensemble_torch.streams import Stream

_PREFIX = "backbone."


class BackboneHead(Wrapper):
    """Members are `head`s, by name or table of settings, on the output of one `backbone`.

    `backbone` is a module, which is copied, or a factory. It gets inputs as they are, and runs in
    evaluation mode. A frozen one runs once for each row, and a linear head on it is solved
    exactly. A `trained` one learns from all members together, anchored to where it started.
    """

    _saved = {"module": "module"}

    def __init__(
        self,
        backbone: nn.Module | stacking.Factory,
        features: stacking.Shape,
        arms: int | None = None,
        head: _kinds.Spec = "linear",
        trained: bool = False,
    ) -> None:
        shape, self.trained = stacking.input_shape(features), _checks.flag("trained", trained)
        with seeded(0):
            if isinstance(backbone, nn.Module):
                self.module = copy.deepcopy(backbone).eval()
            else:
                self.module = stacking.build(backbone)
            trial = torch.zeros(2, *shape)
            width = stacking.try_rows(self.module, trial).shape[1]
            stacking.require_repeatable(self.module, trial)
            if trained:
                stacking.make_stackable(self.module, shape)
        super().__init__(build_inner(head, width, arms))
        self.features, self.input_shape = math.prod(shape), shape
        self.linear = self.inner.linear and not trained
        # It is a frozen backbone's output that is standardised. A trained one's keeps moving.
        self.standardize = self.inner.standardize and not trained

    def setup(
        self, runs: int, members: int, random: Stream, dtype: torch.dtype, user_units: bool
    ) -> None:
        super().setup(runs, members, random, dtype, user_units)
        self.module.to(random.device, dtype if self.trained else None)
        own = tuple(self._own_priors())
        self.shared, self.centred = self.shared + own, self.centred + own

    def priors(self) -> dict[str, Gaussian]:
        return self._own_priors() | self.inner.priors()

    def encode(self, x: Tensor) -> Tensor:
        if self.trained:
            return x
        rows = stacking.like_weights(self.module, x.reshape(-1, *self.input_shape))
        with torch.no_grad():  # The clone keeps a layer that works in place off the caller's x.
            return self.inner.encode(self.module(rows.clone()).reshape(*x.shape[:2], -1).double())

    def embed(self, x: Tensor) -> Tensor:
        return x if self.trained else self.inner.embed(x)

    def forward(self, weights: Weights, x: Tensor) -> Tensor:
        return self.inner.forward(*self._for_inner(weights, x))

    def last_hidden(self, weights: Weights, x: Tensor) -> Tensor:
        return self.inner.last_hidden(*self._for_inner(weights, x))

    def backprop(self, weights: Weights, gradient: Weights, rows: int) -> Backprop | None:
        return None if self.trained else self.inner.backprop(weights, gradient, rows)

    def _default_solver(self, user_units: bool) -> str:
        return "adam" if self.trained else self.inner._default_solver(user_units)

    def _for_inner(self, weights: Weights, x: Tensor) -> tuple[Weights, Tensor]:
        """The inner head's weights, and its (runs, rows, width) embedded rows."""
        if not self.trained:
            return weights, x
        own = {name: weights[_PREFIX + name][:, :1] for name in stacking.trainable(self.module)}
        output = stacking.call_stacked(self.module, own, x, self.input_shape).squeeze(1)
        rest = {name: weight for name, weight in weights.items() if not name.startswith(_PREFIX)}
        return rest, self.inner.embed(self.inner.encode(output))

    def _own_priors(self) -> dict[str, Gaussian]:
        weights = stacking.trainable(self.module) if self.trained else {}
        return {_PREFIX + name: prior_around(weight) for name, weight in weights.items()}
