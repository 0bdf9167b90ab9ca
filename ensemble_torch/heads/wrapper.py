"""The base of heads that are built around another."""

import copy
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ensemble_torch import _checks, _kinds
from ensemble_torch.gaussian import Gaussian
from ensemble_torch.heads.base import Arms, Head, Weights
from ensemble_torch.heads.layout import Layout
from ensemble_torch.heads.mlp import MLPHead
from ensemble_torch.streams import Stream


class Wrapper(Head):
    """A head that acts as the head `inner` does, in all that a subclass does not change."""

    _saved = {"inner": "inner"}

    def __init__(self, inner: Head) -> None:
        self.inner = inner
        super().__init__(inner.features, inner.arms)
        self.traits = replace(inner.traits, is_users_network=False)
        self.input_shape, self.standardize = inner.input_shape, inner.standardize
        self.per_arm = inner.per_arm

    @property
    def arms(self) -> int | None:
        return self.inner.arms

    @arms.setter
    def arms(self, value: int | None) -> None:
        self.inner.arms = value

    def setup(
        self, runs: int, members: int, random: Stream, dtype: torch.dtype, user_units: bool
    ) -> None:
        self.inner.setup(runs, members, random, dtype, user_units)
        self.shared, self.centred = self.inner.shared, self.inner.centred
        self.traits.has_intercept = self.inner.traits.has_intercept

    def priors(self) -> dict[str, Gaussian]:
        return self.inner.priors()

    def encode(self, x: Tensor) -> Tensor:
        return self.inner.encode(x)

    def embed(self, x: Tensor) -> Tensor:
        return self.inner.embed(x)

    def draw_builds(self, runs: int, networks: int, random: Stream) -> Weights:
        return self.inner.draw_builds(runs, networks, random)

    def note_columns(self, buffers: Weights, is_numeric: Tensor) -> None:
        if self.standardize:  # A trained backbone's outputs are not the rows' columns.
            self.inner.note_columns(buffers, is_numeric)

    def training_mode(self) -> AbstractContextManager[None]:
        return self.inner.training_mode()

    def real_columns(self) -> Tensor | None:
        return self.inner.real_columns()


def build_inner(spec: _kinds.Spec, features: Any, arms: Arms, context: int = 0) -> Head:
    """Builds a wrapper's inner head from a name or a table of settings, or copies a given head.

    With no `features`, the head has its shape from its own settings.
    """
    from ensemble_torch.heads.kinds import build_head  # Its table lists the wrappers themselves.

    is_built = isinstance(spec, Head)
    head = (
        copy.deepcopy(spec) if is_built else build_head(spec, context, features=features, arms=arms)
    )
    if features is not None:
        size = Layout.of_shape("features", features).size + context
        if (head.features, head.arms) != (size, _checks.shape(size, arms, 0)[1]):
            raise ValueError(f"the inner head must have {size} features and arms={arms}")
    return head


def without_curves(head: Head) -> Head:
    """Returns a copy of a head in which any MLP has no curves."""
    innermost = head = copy.deepcopy(head)
    while isinstance(innermost, Wrapper):
        innermost = innermost.inner
    if isinstance(innermost, MLPHead):
        innermost.curves = False
    return head
