"""Builds the user's torch modules, and calls them on stacked weights."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ensemble_torch import _checks, _kinds
from ensemble_torch.heads.base import Weights
from ensemble_torch.nn import building
from ensemble_torch.nn.global_random import torch_states

Factory = Callable[[], nn.Module] | str
"""A function of no arguments that returns a new module, or its name as "file.py:name"."""

Shape = int | Sequence[int]
"""The number of features in a row, or the shape that a module takes them in."""


def input_shape(features: Shape) -> tuple[int, ...]:
    sizes = features if isinstance(features, list | tuple) and features else [features]
    return tuple(_checks.whole("features", size) for size in sizes)


def build(factory: Factory) -> nn.Module:
    """A new module, in evaluation mode. Call it under `seeded`."""
    if isinstance(factory, str) and ":" in factory:
        factory = _kinds.find("factory", factory, {})
    return building.build(factory, ', or its name as "file.py:name"').eval()


def trainable(module: nn.Module) -> Weights:
    return {name: p.detach() for name, p in module.named_parameters() if p.requires_grad}


def like_weights(module: nn.Module, x: Tensor) -> Tensor:
    """x in the module's precision, on its device."""
    weight = next(module.parameters(), None)
    return x.float() if weight is None else x.to(weight)


@torch.no_grad()
def try_rows(module: nn.Module, x: Tensor) -> Tensor:
    """(rows, width): the module's output for (rows, *shape) trial inputs."""
    try:
        output = module(like_weights(module, x).clone())
    except (RuntimeError, IndexError, TypeError, ValueError) as error:
        raise ValueError(
            f"the module does not take rows of shape {tuple(x.shape[1:])}: {error}"
        ) from error
    if not isinstance(output, Tensor) or output.shape[:1] != x.shape[:1]:
        raise ValueError("the module must return one tensor, with a row for each row of input")
    return output.reshape(len(x), -1)


def require_repeatable(module: nn.Module, x: Tensor) -> None:
    """Call it under `seeded`, once lazy layers have their weights."""
    before = torch_states()
    try_rows(module, x)
    if torch_states() != before:
        raise ValueError("the module must not draw random numbers in evaluation mode")


def call_stacked(module: nn.Module, weights: Weights, x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """(runs, members, rows, width) from (runs, members, ...) weights and (runs, rows, features)."""

    def one_member(own: Weights, rows: Tensor) -> Tensor:
        placed = {place: own[name] for place, name in places.items() if name in own}
        output = torch.func.functional_call(module, placed, rows, tie_weights=False)
        return output.reshape(len(rows), -1)

    places = _places(module)
    rows = x.unflatten(2, shape).clone()  # A first layer may work in place.
    return torch.vmap(torch.vmap(one_member, (0, None)))(weights, rows)


def _places(module: nn.Module) -> dict[str, str]:
    """Each place that holds a weight, and that weight's name.

    Torch's own `tie_weights` does this too, but fails to put back a layer that is used twice.
    """
    names = {weight: name for name, weight in module.named_parameters()}
    return {
        place: names[weight]
        for prefix, layer in module.named_modules()
        for place, weight in layer.named_parameters(prefix, recurse=False, remove_duplicate=False)
    }


def refuse_layers(module: nn.Module, reasons: dict[Any, str]) -> None:
    """Names the first layer whose class has a reason against it. Dropout with p = 0 is let by."""
    for name, layer in module.named_modules():
        for kind, reason in reasons.items():
            if isinstance(layer, kind) and getattr(layer, "p", 1) != 0:
                raise ValueError(
                    f"layer {name!r} ({type(layer).__name__}) cannot be stacked: {reason}"
                )


def make_stackable(module: nn.Module, shape: tuple[int, ...]) -> None:
    """Tries a stacked forward and backward pass now, rather than fail in the first update."""
    reason = "torch.vmap has no rule for recurrent layers; they can be in a frozen BackboneHead"
    refuse_layers(module, {nn.RNNBase: reason, nn.LSTMCell: reason})
    _unfuse_attention(module)
    weights = {n: w.expand(2, 2, *w.shape).clone() for n, w in trainable(module).items()}
    if not weights:
        raise ValueError("the module has no weights to train")
    leaves = [weight.requires_grad_() for weight in weights.values()]
    x = like_weights(module, torch.zeros(2, 3, math.prod(shape)))
    try:
        with torch.enable_grad():
            total = call_stacked(module, weights, x, shape).sum()
            torch.autograd.grad(total, leaves, allow_unused=True)
    except RuntimeError as error:
        raise ValueError(
            "the module cannot be stacked; under torch.vmap it must not draw random numbers, "
            f"change its buffers or branch on a tensor's value: {error}"
        ) from error


def _unfuse_attention(module: nn.Module) -> None:
    """In evaluation mode attention takes a fused path, which has no derivative."""
    for layer in module.modules():
        if isinstance(layer, nn.TransformerEncoderLayer):
            layer.training = True  # Its dropout layers have flags of their own.
        if isinstance(layer, nn.MultiheadAttention):
            layer.training, layer.dropout = True, 0.0
