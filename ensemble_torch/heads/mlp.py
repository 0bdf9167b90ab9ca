"""A stack of multilayer perceptrons."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ensemble_torch import _checks, _kinds
from ensemble_torch._arrays import append_one, like
from ensemble_torch.gaussian import Gaussian
from ensemble_torch.heads import curves
from ensemble_torch.heads.base import OUTPUT_STD, Arms, Backprop, Head, Weights, played
from ensemble_torch.heads.linear import LinearHead
from ensemble_torch.streams import Stream

# The hidden units' size under the prior. Below the usual 1, the first layer starts smooth and
# Adam's steps can reshape it quickly.
_HIDDEN_SIZE = 0.35
_NARROW = 16  # MKL is three times slower at a product with fewer columns than at its transpose.
_aten = torch.ops.aten
# Each activation in place on a tensor, and on an array.
_ACTIVATIONS: dict[str, tuple[Any, Any]] = {
    "relu": (torch.relu_, partial(np.maximum, 0)),
    "leaky-relu": (torch.nn.functional.leaky_relu_, lambda x: np.maximum(x, 0.01 * x)),
    "tanh": (torch.tanh_, np.tanh),
}
# From the gradient at an activation's output, and that output, to the gradient at its input.
_BACKWARD: dict[str, Any] = {
    "relu": partial(_aten.threshold_backward.grad_input, threshold=0),
    "leaky-relu": partial(
        _aten.leaky_relu_backward.grad_input, negative_slope=0.01, self_is_result=True
    ),
    "tanh": _aten.tanh_backward.grad_input,
}


class MLPHead(Head):
    """Makes each member a multilayer perceptron.

    By default each layer's prior is scaled to its width. `prior_mean` and `prior_cov` are instead
    in the user's units, and so need the agent's `noise_std` or the Bernoulli likelihood.

    Args:
        features: the number of inputs in a row, not counting `context`.
        arms: the number of arms or their names, or None for candidates.
        hidden: the hidden layers' widths. With none, it acts as a `LinearHead`.
        activation: "relu", "leaky-relu" or "tanh".
        prior_mean: one mean for every weight.
        prior_cov: one variance for every weight.
        bias: each layer has a bias, unless you give both `bias=False` and a prior.
        context: the number of context features that follow each candidate.
        curves: whether each numeric column passes through a learned curve before the first layer.
            By default it does, unless the prior is yours or a subclass changes the head.
    """

    transient = ("only_layer",)

    def __init__(
        self,
        features: int,
        arms: Arms = None,
        hidden: Sequence[int] = (64,),
        activation: str = "relu",
        prior_mean: Any = None,
        prior_cov: Any = None,
        bias: bool | None = None,
        context: int = 0,
        curves: bool | None = None,
    ) -> None:
        super().__init__(features, arms, context)
        self.bias = self.traits.has_intercept = True if bias is None else _checks.flag("bias", bias)
        self.traits.has_prior = prior_mean is not None or prior_cov is not None
        if isinstance(hidden, str) or not isinstance(hidden, Sequence):
            raise ValueError(f"hidden must be a list of layer widths, such as [64], not {hidden!r}")
        self.hidden = tuple(_checks.whole("a hidden width", width) for width in hidden)
        self.activation = _checks.choice("activation", activation, _ACTIVATIONS)
        self.linear = not self.hidden
        self._has_default_curves = curves is None
        is_usual = not self.traits.has_prior and _kinds.acts_as(self) is MLPHead
        self.curves = is_usual if curves is None else _checks.flag("curves", curves)
        if curves and self.linear:
            raise ValueError("curves need a hidden layer")
        self.curves &= not self.linear
        if not (self.features or self.linear):
            raise ValueError("with no features there is nothing for hidden layers: use LinearHead")
        if self.linear:
            self.only_layer = LinearHead(features, arms, prior_mean, prior_cov, self.bias, context)
            self.per_arm = self.only_layer.per_arm
        else:
            self.per_arm = (f"weight{len(hidden)}", f"bias{len(hidden)}")
            self.mean = 0.0 if prior_mean is None else _checks.number("prior_mean", prior_mean)
            self.variance = None if prior_cov is None else _checks.positive("prior_cov", prior_cov)

    def setup(
        self, runs: int, members: int, random: Stream, dtype: torch.dtype, user_units: bool
    ) -> None:
        if self.linear:
            self.only_layer.setup(runs, members, random, dtype, user_units)
        self.bias, self.output_std = (self.bias, 1.0) if user_units else (True, OUTPUT_STD)
        self.traits.has_intercept = self.bias
        self.curves &= not (user_units and self._has_default_curves)

    def priors(self) -> dict[str, Gaussian]:
        if self.linear:
            self.only_layer.arms = self.arms
            return self.only_layer.priors()

        def prior(std: float, *shape: int) -> Gaussian:
            std = std if self.variance is None else math.sqrt(self.variance)
            return Gaussian(torch.full(shape, self.mean, dtype=torch.float64), std)

        # The first layer's bias is the weight of the constant that `embed` appends.
        widths = [self.features + self.bias, *self.hidden, self.outputs]
        # Each layer's output deviation, and its input's size. A ReLU halves the mean square.
        stds = [math.sqrt(2) * _HIDDEN_SIZE] * len(self.hidden) + [self.output_std]
        sizes = [1.0] + [_HIDDEN_SIZE] * len(self.hidden)
        priors = {}
        for layer, (inputs, outputs) in enumerate(itertools.pairwise(widths)):
            gain = stds[layer] / sizes[layer]
            priors[f"weight{layer}"] = prior(gain / math.sqrt(inputs), outputs, inputs)
            if layer and self.bias:
                priors[f"bias{layer}"] = prior(stds[layer] / 2, outputs)
        return priors | ({curves.RISES: curves.prior(self.features)} if self.curves else {})

    def draw_builds(self, runs: int, networks: int, random: Stream) -> Weights:
        if not self.curves:
            return {}
        is_numeric = torch.ones(runs, networks, self.features, device=random.device).bool()
        return {curves.CURVED: curves.select(is_numeric)}

    def note_columns(self, buffers: Weights, is_numeric: Tensor) -> None:
        if self.curves:
            buffers[curves.CURVED].copy_(curves.select(is_numeric))

    def embed(self, x: Tensor) -> Tensor:
        if self.linear:
            return self.only_layer.embed(x)
        return append_one(x) if self.bias else x

    def forward(self, weights: Weights, x: Tensor) -> Tensor:
        if self.linear:
            return self.only_layer.forward(weights, x)
        output = self._layer(len(self.hidden), weights, self._hidden(weights, x)[-1])
        return output.reshape(x.shape[0], -1, self.outputs, x.shape[1]).mT

    def last_hidden(self, weights: Weights, x: Tensor) -> Tensor:
        if self.linear:
            return super().last_hidden(weights, x)
        hidden = (
            self._hidden(weights, x)[-1].reshape(x.shape[0], -1, self.hidden[-1], x.shape[1]).mT
        )
        return append_one(hidden) if self.bias else hidden

    def _hidden(self, weights: Weights, x: Tensor, places: Any = None) -> list[Tensor]:
        """Returns the inputs and each hidden layer's output, as (runs × members, units, rows).

        Without curves the members share their inputs, which are then (runs, width, rows), and their
        first layers are one product.
        """
        activate = _ACTIVATIONS[self.activation][not isinstance(x, Tensor)]
        places = places or curves.locate(weights, x)
        inputs = x.mT if places is None else curves.bend(weights, x, places)
        first = _times(like(weights["weight0"], x).reshape(len(inputs), -1, x.shape[2]), inputs)
        hidden = [inputs, activate(first.reshape(-1, self.hidden[0], x.shape[1]))]
        for layer in range(1, len(self.hidden)):
            hidden.append(activate(self._layer(layer, weights, hidden[-1])))
        return hidden

    def _layer(self, layer: int, weights: Weights, below: Tensor) -> Tensor:
        weight = like(weights[f"weight{layer}"], below)
        output = _times(weight.reshape(-1, *weight.shape[2:]), below)
        if self.bias:
            output += like(weights[f"bias{layer}"], below).reshape(output.shape[0], -1, 1)
        return output

    def default_solver(self) -> str:
        return "last-layer" if type(self).forward is MLPHead.forward else "adam"

    def backprop(self) -> Backprop | None:
        return (
            None if self.linear or type(self).forward is not MLPHead.forward else self._add_gradient
        )

    def _add_gradient(
        self,
        weights: Weights,
        gradients: Weights,
        x: Tensor,
        arm: Tensor,
        slope: Callable[..., Any],
    ) -> None:
        """Adds the gradient of the rows' mean loss to `gradients`, in a third of autograd's time.

        `slope` gives the loss's derivative at the played arms' (runs, members, rows) outputs.
        """
        (runs, rows, width), places = x.shape, curves.locate(weights, x)
        inputs, *hidden = self._hidden(weights, x, places)
        delta = self._layer(len(hidden), weights, hidden[-1])
        output, index = delta.view(runs, -1, self.outputs, rows), arm[:, None, None]
        own = slope(played(output.mT, arm)).unsqueeze(2)
        output.zero_().scatter_(2, index.expand_as(own), own)
        for layer in range(len(hidden), 0, -1):
            below, weight = hidden[layer - 1], weights[f"weight{layer}"].flatten(0, 1).mT
            gradients[f"weight{layer}"].flatten(0, 1).baddbmm_(delta, below.mT, alpha=1 / rows)
            if self.bias:
                gradients[f"bias{layer}"].flatten(0, 1).add_(delta.sum(2), alpha=1 / rows)
            backward = partial(_BACKWARD[self.activation], grad_input=below)
            is_one = weight.shape[2] == 1  # The product is then elementwise, and needs no buffer.
            delta = (
                backward(delta, below).mul_(weight)
                if is_one
                else backward(weight.bmm(delta), below)
            )
        if places:
            slopes = weights["weight0"].flatten(0, 1).mT[:, places.columns].bmm(delta).div_(rows)
            curves.add_gradient(gradients, places, slopes.unflatten(0, (runs, -1)))
        first = gradients["weight0"].view(len(inputs), -1, width)
        delta = delta.view(len(inputs), -1, rows)
        if width < _NARROW:
            first.add_(inputs.bmm(delta.mT).mT, alpha=1 / rows)
        else:
            first.baddbmm_(delta, inputs.mT, alpha=1 / rows)


def _times(left: Any, right: Any) -> Any:
    """Multiplies batches of matrices like `@`, without the work that torch does to broadcast."""
    return torch.bmm(left, right) if isinstance(left, Tensor) else left @ right
