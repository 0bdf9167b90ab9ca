"""The features on which an exact last layer is solved."""

import torch
from torch import Tensor

from ensemble_torch._arrays import append_one, cast, library, like
from ensemble_torch.heads import Head, Weights
from ensemble_torch.heads.linear import linear_outputs
from ensemble_torch.storage.state import Stateful


class Features(Stateful):
    """Computes a last layer's inputs: a network's hidden units, any inputs, and any constant.

    Wide inputs pass through their main `directions`, (runs, inputs, fewer). Where a network has no
    last layer that can be solved as it is, its hidden units and its own outputs pass through
    `projection`, (both, fewer).
    """

    _saved = {"directions": "directions", "projection": "projection"}

    def __init__(self, head: Head, dtype: torch.dtype, needs_constant: bool) -> None:
        self.head, self.dtype, self.needs_constant = head, dtype, needs_constant
        self.sees_inputs, self.columns = False, head.real_columns()
        self.directions: Tensor | None = None
        self.projection: Tensor | None = None

    def __call__(self, weights: Weights, x: Tensor) -> Tensor:
        """Returns the features of embedded rows, as (runs × networks, rows, width)."""
        if self.head.linear:
            return append_one(x) if self.needs_constant else x
        arrays = library(x)
        if self.projection is None:
            hidden = self.head.last_hidden(weights, x)
        else:  # Arms that were added later have no place in the projection.
            hidden = self.with_outputs(weights, x)[..., : len(self.projection)] @ self.projection
        if self.sees_inputs:
            inputs = self.inputs(x)
            inputs = inputs if self.directions is None else inputs @ like(self.directions, x)
            inputs = append_one(inputs)[:, None]
            inputs = arrays.broadcast_to(inputs, (*hidden.shape[:3], inputs.shape[3]))
            hidden = arrays.concatenate([hidden, inputs], 3)
        elif self.needs_constant:
            hidden = append_one(hidden)
        return hidden.reshape(-1, *hidden.shape[2:])

    def inputs(self, x: Tensor) -> Tensor:
        """Returns the real-valued columns of x. Integers, such as ids, are not quantities."""
        return x if self.columns is None else cast(x[..., self.columns], self.dtype)

    def with_outputs(self, weights: Weights, x: Tensor) -> Tensor:
        """Returns the last hidden units and then the outputs, as (runs, networks, rows, both)."""
        hidden = self.head.last_hidden(weights, x)
        if not (own := [weights[name] for name in self.head.per_arm]):
            return hidden
        layer = torch.cat([weight.reshape(*weight.shape[:3], -1) for weight in own], 3)
        return torch.cat([hidden, hidden @ layer.mT], 3)

    def outputs(self, weights: Weights, x: Tensor) -> Tensor:
        """Evaluates one member, whose weights include "last_layer", as (runs, 1, rows, outputs)."""
        hidden = {name: weight for name, weight in weights.items() if name != "last_layer"}
        layer = weights["last_layer"]
        return linear_outputs(layer, cast(self(hidden, x), layer.dtype))
