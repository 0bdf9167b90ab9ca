"""The members' anchors, and how far their weights are from them."""

import torch
from torch import Tensor, nn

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
    """Returns Σₘ |θₘ − θ₀ₘ|², the squared distance of a (members, ...) weight from its anchors."""
    # The backward pass must not need the anchor, which DistributedDataParallel may write again.
    gap = (_real(weight) - _real(anchor)).flatten()
    return gap.dot(gap)


@torch.no_grad()
def squared_lags(pairs: list[tuple[Tensor, Tensor]], distances: list[float]) -> list[float]:
    """Returns the part of each weight's `squared_distance` that rescaled anchors would remove.

    The optimiser needs time to follow anchors that widen. If that lag counted as evidence for a
    wide prior, they would widen without end.
    """
    norms = torch._foreach_norm([_real(tensor) for pair in pairs for tensor in pair])
    sizes = torch.stack(norms).view(-1, 2).tolist()
    # By the law of cosines, this is the square of θ − θ₀ along θ₀.
    return [
        anchor and ((weight**2 - anchor**2 - distance) / (2 * anchor)) ** 2
        for (weight, anchor), distance in zip(sizes, distances, strict=True)
    ]


def _real(tensor: Tensor) -> Tensor:
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return tensor if tensor.itemsize >= 4 else tensor.float()
