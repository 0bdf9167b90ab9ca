"""A fast path for the commonest members: one batched product for each layer, without vmap."""

import torch
from torch import Tensor, nn

_ENTRYWISE = {
    *(nn.Identity, nn.Dropout, nn.Sigmoid, nn.Tanh, nn.Softplus),
    *(nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU),
}


def suits(layer: nn.Module) -> bool:
    """Only torch's own classes do, since a subclass may compute anything."""
    if "forward" in vars(layer):
        return False
    if type(layer) is nn.Linear:  # A frozen weight has no axis of members.
        return layer.weight.ndim == 3 and (layer.bias is None or layer.bias.ndim == 2)
    return type(layer) is nn.Sequential or type(layer) in _ENTRYWISE


def outputs(layer: nn.Module, x: Tensor) -> Tensor:
    """(members, rows, outputs) from (members, rows, features), for a layer of stacked weights."""
    if isinstance(layer, nn.Sequential):
        for child in layer:
            x = outputs(child, x)
        return x
    if not isinstance(layer, nn.Linear):
        return layer.forward(x.clone() if getattr(layer, "inplace", False) else x)
    if layer.bias is None:
        return torch.bmm(x, layer.weight.mT)
    return torch.baddbmm(layer.bias.unsqueeze(1), x, layer.weight.mT)
