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
    """An activation function and its derivative. The functions on tensors work in place."""

    apply: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor, Tensor], Tensor]
    """Given the gradient at its output, overwrites that output with the gradient at its input."""
    on_array: Callable[[Any], Any]


def _relu_backward(slope: Tensor, output: Tensor) -> Tensor:
    return _aten.threshold_backward.grad_input(slope, output, 0, grad_input=output)


def _leaky_relu_backward(slope: Tensor, output: Tensor) -> Tensor:
    return _aten.leaky_relu_backward.grad_input(slope, output, 0.01, True, grad_input=output)


def _leaky_relu_on_array(array: Any) -> Any:
    return np.maximum(array, 0.01 * array)


def _tanh_backward(slope: Tensor, output: Tensor) -> Tensor:
    return _aten.tanh_backward.grad_input(slope, output, grad_input=output)


ACTIVATIONS = {
    "relu": Activation(torch.relu_, _relu_backward, partial(np.maximum, 0)),
    "leaky-relu": Activation(functional.leaky_relu_, _leaky_relu_backward, _leaky_relu_on_array),
    "tanh": Activation(torch.tanh_, _tanh_backward, np.tanh),
}

# MKL is three times slower at a product with fewer columns than this than at its transpose.
_NARROW = 16


class _First:
    """The members' first layers, which are one matrix product because they get the same rows."""

    def __init__(self, weight: Tensor, gradient: Tensor, rows: int) -> None:
        runs, members, units, inputs = weight.shape
        self.weight, self.gradient = weight.flatten(1, 2), gradient.flatten(1, 2)
        self.values = weight.new_empty(runs * members, units, rows)
        self.joined = self.values.view(runs, -1, rows)
        self.turned = weight.new_empty(runs, inputs, members * units) if inputs < _NARROW else None

    def forward(self, x: Tensor) -> None:
        self.x = x
        torch.bmm(self.weight, x.mT, out=self.joined)

    def backward(self, scale: float) -> None:
        if self.turned is None:
            self.gradient.baddbmm_(self.joined, self.x, alpha=scale)
        else:
            torch.bmm(self.x.mT, self.joined.mT, out=self.turned)
            self.gradient.add_(self.turned.mT, alpha=scale)


class _Later:
    """The members' layers at one depth after the first, each with the activation before it.

    `values` is (runs × members, units, rows). It holds the layer's outputs after the forward pass,
    and their gradients during the backward pass.
    """

    def __init__(
        self, index: int, weights: Weights, gradient: Weights, below: Tensor, activation: Activation
    ) -> None:
        self.below, self.activation = below, activation
        self.weight = weights[f"weight{index}"].flatten(0, 1)
        self.gradient = gradient[f"weight{index}"].flatten(0, 1)
        stacked, units, rows = *self.weight.shape[:2], below.shape[2]
        self.values = self.weight.new_empty(stacked, units, rows)
        self.turned_weight, self.turned_input = self.weight.mT, below.mT
        self.carried = None if units == 1 else torch.empty_like(below)
        self.bias = None
        if f"bias{index}" in weights:
            self.bias = weights[f"bias{index}"].view(stacked, units, 1)
            self.bias_gradient = gradient[f"bias{index}"].view(stacked, units, 1)
            self.ones = self.weight.new_ones(stacked, rows, 1)

    def forward(self) -> None:
        torch.bmm(self.weight, self.activation.apply(self.below), out=self.values)
        if self.bias is not None:
            self.values.add_(self.bias)

    def backward(self, scale: float) -> None:
        self.gradient.baddbmm_(self.values, self.turned_input, alpha=scale)
        if self.bias is not None:
            self.bias_gradient.baddbmm_(self.values, self.ones, alpha=scale)
        if self.carried is None:  # With one unit the product is elementwise, and needs no buffer.
            self.activation.backward(self.values, self.below).mul_(self.turned_weight)
        else:
            torch.bmm(self.turned_weight, self.values, out=self.carried)
            self.activation.backward(self.carried, self.below)


class MLPBackprop(Backprop):
    """Runs an `MLPHead` forwards and backwards, for batches of a fixed size.

    Every buffer and view is made once: for one run, making them costs more than the arithmetic.
    """

    def __init__(self, weights: Weights, gradient: Weights, rows: int, activation: str) -> None:
        self.first = _First(weights["weight0"], gradient["weight0"], rows)
        self.later, values = [], self.first.values
        for index in range(1, sum(name.startswith("weight") for name in weights)):
            self.later.append(_Later(index, weights, gradient, values, ACTIVATIONS[activation]))
            values = self.later[-1].values
        runs, members = weights["weight0"].shape[:2]
        self.values = values.view(runs, members, -1, rows)
        self.arm = torch.zeros(runs, rows, dtype=torch.long, device=values.device)
        self.index = self.arm[:, None, None].expand(-1, members, -1, -1)

    def forward(self, x: Tensor, arm: Tensor) -> Tensor:
        self.first.forward(x)
        for layer in self.later:
            layer.forward()
        if self.values.shape[2] == 1:
            return self.values.squeeze(2)
        self.arm.copy_(arm)
        return self.values.gather(2, self.index).squeeze(2)

    def backward(self, slope: Tensor, scale: float) -> None:
        if self.values.shape[2] == 1:
            self.values.copy_(slope.unsqueeze(2))
        else:
            self.values.zero_().scatter_(2, self.index, slope.unsqueeze(2))
        for layer in reversed(self.later):
            layer.backward(scale)
        self.first.backward(scale)
