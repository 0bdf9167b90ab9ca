"""A fast path for the commonest members: one batched product for each layer, without vmap."""

from typing import Any

import torch
from torch import Tensor, nn

from ensemble_torch.nn.calls import Each
from ensemble_torch.nn.replica import hooks
from ensemble_torch.nn.units import StandardisedLinear

_ENTRYWISE = {
    *(nn.Identity, nn.Dropout, nn.Sigmoid, nn.Tanh, nn.Softplus),
    *(nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU),
}


def suits(layer: nn.Module) -> bool:
    """Returns whether the fast path can run this layer, with any layers inside it.

    Only torch's own classes qualify, since a subclass may compute anything.
    """
    if "forward" in vars(layer) or hooks(layer):
        return False
    if type(layer) is nn.Linear or type(layer) is StandardisedLinear:
        # A frozen weight has no axis of members.
        return layer.weight.ndim == 3 and ((bias := layer.bias) is None or bias.ndim == 2)
    return all(map(suits, layer)) if type(layer) is nn.Sequential else type(layer) in _ENTRYWISE


def rows(args: tuple[Any, ...], members: int) -> Tensor | None:
    """Returns the input as (members, rows, features), or None unless it is one dense table."""
    x = args[0] if len(args) == 1 else None
    if isinstance(x, Each):
        return x.stacked if x.stacked.ndim == 3 else None
    is_table = isinstance(x, Tensor) and x.layout is torch.strided and x.ndim == 2
    return args[0].expand(members, -1, -1) if is_table else None


def outputs(layer: nn.Module, x: Tensor) -> Tensor:
    """Applies a layer of stacked weights to (members, rows, features), giving the same layout."""
    if isinstance(layer, nn.Sequential):
        for child in layer:
            x = outputs(child, x)
        return x
    if not isinstance(layer, nn.Linear):
        return layer.forward(x.clone() if getattr(layer, "inplace", False) else x)
    weight, bias = layer.weight.mT, layer.bias
    x = torch.bmm(x, weight) if bias is None else torch.baddbmm(bias.unsqueeze(1), x, weight)
    return layer.in_units(x) if isinstance(layer, StandardisedLinear) else x
