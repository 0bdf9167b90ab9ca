"""The base of heads that are built around another."""

import copy
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from ensemble_torch import _checks, _kinds
from ensemble_torch.gaussian import Gaussian
from ensemble_torch.heads.base import Arms, Head, Weights
from ensemble_torch.heads.layout import Layout
from ensemble_torch.streams import Stream


class Wrapper(Head):
    """Acts as `inner` does, in all that a subclass does not change."""

    _saved = {"inner": "inner"}

    def __init__(self, inner: Head) -> None:
        self.inner = inner
        super().__init__(inner.features, inner.arms)
        self._arm_names, self._context = inner._arm_names, inner._context
        self.input_shape, self.standardize = inner.input_shape, inner.standardize
        self.per_arm, self._has_prior = inner.per_arm, inner._has_prior
        self._layouts, self._pretrained = inner._layouts, inner._pretrained
        self._channels = inner._channels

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
        self._has_intercept = self.inner._has_intercept

    def priors(self) -> dict[str, Gaussian]:
        return self.inner.priors()

    def encode(self, x: Tensor) -> Tensor:
        return self.inner.encode(x)

    def embed(self, x: Tensor) -> Tensor:
        return self.inner.embed(x)

    def _builds(self, runs: int, networks: int, random: Stream) -> Weights:
        return self.inner._builds(runs, networks, random)

    def _training(self) -> AbstractContextManager[None]:
        return self.inner._training()

    def _real_columns(self) -> Tensor | None:
        return self.inner._real_columns()


def build_inner(spec: _kinds.Spec, features: Any, arms: Arms, context: int = 0) -> Head:
    """`spec` may be a head. With no `features`, it has its shape from its own settings."""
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
