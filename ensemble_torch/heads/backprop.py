"""A perceptron's gradient by hand, which takes a third of autograd's time."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ensemble_torch.heads.base import Backprop, Weights

_aten = torch.ops.aten


class Activation(NamedTuple):
    """The functions on tensors work in place."""

    apply: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor, Tensor], Tensor]
    """Turns the slope after the activation into the slope before it, given its output."""
    on_array: Callable[[Any], Any]


def _relu_backward(slope: Tensor, output: Tensor) -> Tensor:
    return _aten.threshold_backward.grad_input(slope, output, 0, grad_input=slope)


def _leaky_relu_backward(slope: Tensor, output: Tensor) -> Tensor:
    return _aten.leaky_relu_backward.grad_input(slope, output, 0.01, True, grad_input=slope)


def _leaky_relu_on_array(array: Any) -> Any:
    return np.maximum(array, 0.01 * array)


def _tanh_backward(slope: Tensor, output: Tensor) -> Tensor:
    return _aten.tanh_backward.grad_input(slope, output, grad_input=slope)


ACTIVATIONS = {
    "relu": Activation(torch.relu_, _relu_backward, partial(np.maximum, 0)),
    "leaky-relu": Activation(functional.leaky_relu_, _leaky_relu_backward, _leaky_relu_on_array),
    "tanh": Activation(torch.tanh_, _tanh_backward, np.tanh),
}

# MKL is three times slower at a product with fewer columns than this than at its transpose.
_NARROW = 16


class _First:
    """Members share their rows, so all their first layers are one matrix product."""

    def __init__(self, weight: Tensor, gradient: Tensor, rows: int) -> None:
        runs, members, units, inputs = weight.shape
        self.weight, self.gradient = weight.flatten(1, 2), gradient.flatten(1, 2)
        self.output, self.slope = weight.new_empty(2, runs * members, units, rows)
        self.joined_output = self.output.view(runs, -1, rows)
        self.joined_slope = self.slope.view(runs, -1, rows)
        self.turned = weight.new_empty(runs, inputs, members * units) if inputs < _NARROW else None

    def forward(self, x: Tensor) -> None:
        self.columns = x.mT
        torch.bmm(self.weight, self.columns, out=self.joined_output)

    def backward(self, scale: float, keep: dict[str, float]) -> None:
        if self.turned is None:
            x = self.columns.mT
            self.gradient.baddbmm_(self.joined_slope, x, beta=keep["weight0"], alpha=scale)
        else:
            self.turned.baddbmm_(self.columns, self.joined_slope.mT, beta=0, alpha=scale)
            torch.add(self.turned.mT, self.gradient, alpha=keep["weight0"], out=self.gradient)


class _Later:
    """`output` and `slope` are (runs × members, units, rows), here and in the layer `below`."""

    def __init__(
        self, index: int, weights: Weights, gradient: Weights, below: "_First | _Later"
    ) -> None:
        self.below, self.weight_name, self.bias_name = below, f"weight{index}", f"bias{index}"
        self.weight = weights[self.weight_name].flatten(0, 1)
        self.gradient = gradient[self.weight_name].flatten(0, 1)
        stacked, units, rows = *self.weight.shape[:2], below.output.shape[2]
        self.output: Tensor = self.weight.new_empty(stacked, units, rows)
        self.slope: Tensor = torch.empty_like(self.output)
        self.turned_weight, self.turned_input = self.weight.mT, below.output.mT
        # With one unit, the product that carries the slope down is quicker elementwise.
        self.multiply = torch.mul if units == 1 else torch.bmm
        self.bias = None
        if self.bias_name in weights:
            self.bias = weights[self.bias_name].view(stacked, units, 1)
            self.bias_gradient = gradient[self.bias_name].view(stacked, units, 1)
            self.ones = self.weight.new_ones(stacked, rows, 1)

    def forward(self) -> None:
        torch.bmm(self.weight, self.below.output, out=self.output)
        if self.bias is not None:
            self.output.add_(self.bias)

    def backward(self, scale: float, keep: dict[str, float]) -> None:
        slope = self.slope
        self.gradient.baddbmm_(slope, self.turned_input, beta=keep[self.weight_name], alpha=scale)
        if self.bias is not None:
            self.bias_gradient.baddbmm_(slope, self.ones, beta=keep[self.bias_name], alpha=scale)
        self.multiply(self.turned_weight, slope, out=self.below.slope)


class MLPBackprop(Backprop):
    """Every buffer and view is made once: for one run, making them costs more than the sums."""

    def __init__(self, weights: Weights, gradient: Weights, rows: int, activation: str) -> None:
        self.activation = ACTIVATIONS[activation]
        self.first = _First(weights["weight0"], gradient["weight0"], rows)
        self.later: list[_Later] = []
        for index in range(1, sum(name.startswith("weight") for name in weights)):
            below = self.later[-1] if self.later else self.first
            self.later.append(_Later(index, weights, gradient, below))
        runs, members = weights["weight0"].shape[:2]
        self.outputs = self.later[-1].output.view(runs, members, -1, rows)
        self.slopes = self.later[-1].slope.view(self.outputs.shape)
        self.arm = torch.zeros(runs, rows, dtype=torch.long, device=self.outputs.device)
        self.index = self.arm[:, None, None].expand(-1, members, -1, -1)

    def forward(self, x: Tensor, arm: Tensor) -> Tensor:
        self.first.forward(x)
        for layer in self.later:
            self.activation.apply(layer.below.output)
            layer.forward()
        if self.outputs.shape[2] == 1:
            return self.outputs.squeeze(2)
        self.arm.copy_(arm)
        return self.outputs.gather(2, self.index).squeeze(2)

    def backward(self, slope: Tensor, scale: float, keep: dict[str, float]) -> None:
        if self.slopes.shape[2] == 1:
            self.slopes.copy_(slope.unsqueeze(2))
        else:
            self.slopes.zero_().scatter_(2, self.index, slope.unsqueeze(2))
        for layer in reversed(self.later):
            layer.backward(scale, keep)
            self.activation.backward(layer.below.slope, layer.below.output)
        self.first.backward(scale, keep)
