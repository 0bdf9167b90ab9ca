"""The members' anchors, and how far their weights are from them."""

import torch
from torch import Tensor, nn

from ensemble_torch.nn import checks
from ensemble_torch.nn.replica import Tensors


def holder(tensors: Tensors) -> nn.Module:
    """Returns a module whose buffers have these dotted names."""
    root = nn.Module()
    for full_name, tensor in tensors.items():
        *path, name = full_name.split(".")
        layer = root
        for step in path:
            if not hasattr(layer, step):
                layer.add_module(step, nn.Module())
            layer = layer.get_submodule(step)
        layer.register_buffer(name, tensor)
    return root


def squared_distance(weight: Tensor, anchor: Tensor) -> Tensor:
    """Σₘ |θₘ − θ₀ₘ|², for a (members, ...) weight."""
    return nn.functional.mse_loss(_real(weight), _real(anchor), reduction="sum")


def squared_lag(weight: Tensor, anchor: Tensor) -> Tensor:
    """The part of `squared_distance` that rescaling the anchors would remove.

    The optimiser needs time to follow anchors that widen. If that lag counted as evidence for a
    wide prior, they would widen without end.
    """
    weight, anchor = _real(weight.detach()).flatten(), _real(anchor).flatten()
    size = anchor.dot(anchor).clamp(min=torch.finfo(anchor.dtype).tiny)
    return size * (weight.dot(anchor) / size - 1).square()


def _real(tensor: Tensor) -> Tensor:
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).to(
        checks.precision(tensor)
    )
