"""Gives a member a plain last layer, whose weights are in the targets' units."""

from typing import Any

import torch
from torch import Tensor, nn

from ensemble_torch import _modes
from ensemble_torch.nn.units import StandardisedLinear, standardise


def fold(layer: nn.Module, source: nn.Module, table: Tensor) -> None:
    """Makes a member's `layer` follow the ensemble's, `source`, with the units in `table`."""
    standardise(layer, None)
    vars(layer)["_parameters"] = _Folded(layer._parameters, source, table)


class _Folded(dict[str, Any]):
    """A linear layer's parameters, which are computed again whenever they are asked for.

    The member's other weights are views of the ensemble's, and so follow the training. These cannot
    be views. They stop following if the user converts or edits them, and a copy is a plain dict.
    """

    def __init__(self, weights: dict[str, Any], source: nn.Module, table: Tensor) -> None:
        self._views = {name: own.data for name, own in weights.items() if own is not None}
        self._own = {
            name: nn.Parameter(view.data, weights[name].requires_grad)
            for name, view in self._views.items()
        }
        super().__init__(weights | self._own)
        self._source, self._table, self._left_as = source, table, self._state()
        self._is_folded = False
        self._refresh()

    def __getitem__(self, name: str) -> Any:
        self._refresh()
        return super().__getitem__(name)

    def items(self) -> Any:
        self._refresh()
        return super().items()

    def copy(self) -> dict[str, Any]:
        return dict(self.items())

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (list(self.items()),)

    def _state(self) -> list[tuple[int, int]]:
        return [(own.data_ptr(), own._version) for own in self._own.values()]

    @torch._disable_dynamo
    def _refresh(self) -> None:
        self._is_folded |= type(self._source) is StandardisedLinear
        if not self._is_folded or torch.jit.is_tracing():
            return
        with _modes.untraced():
            if self._state() == self._left_as:
                centre, size = self._table[:2, : len(self._views["weight"])]
                for name, view in self._views.items():
                    folded = size[:, None] * view if name == "weight" else centre + size * view
                    self._own[name].data = folded.to(view.dtype)
                self._left_as = self._state()
