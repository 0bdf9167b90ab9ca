"""Keeps a change between training and evaluation mode from harming stacked members."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from ensemble_torch.nn.replica import Replica


def without_folding(module: nn.Module) -> nn.Module:
    """Returns the module, or a copy in which no layer's `train` or `eval` changes a weight.

    Some adapters fold themselves into a frozen weight for evaluation. Members share that weight,
    so such a layer stays unfolded, which gives the same outputs.
    """
    layers = dict(module.named_modules())
    for path in reversed(layers):
        if _folds(layers[path]):
            weights = layers[path].named_parameters(path)
            module = Replica(module, {name: _copy(w) for name, w in weights}, {}).module
            layer = (layers := dict(module.named_modules()))[path]
            modes = [(part, part.training) for part in layer.modules()]
            layer.train()  # The factory may have left it folded.
            vars(layer)["train"] = partial(nn.Module.train, layer)
            for part, mode in modes:
                part.training = mode
    return module


@contextmanager
def differentiable_recurrence(layers: Iterable[nn.Module]) -> Iterator[None]:
    """Runs recurrent layers that are in evaluation mode in training mode without dropout.

    The outputs are the same, but cuDNN refuses a backward pass in evaluation mode.
    """
    layers = layers if torch.is_grad_enabled() and torch.cuda.is_initialized() else ()
    idle = {layer: layer.dropout for layer in layers if _is_idle_recurrence(layer)}
    try:
        for layer in idle:
            vars(layer).update(training=True, dropout=0.0)
        yield
    finally:
        for layer, dropout in idle.items():
            vars(layer).update(training=False, dropout=dropout)


def _is_idle_recurrence(layer: nn.Module) -> bool:
    """A subclass's own `forward` may do more in training mode, so it is left alone."""
    forwards = nn.RNN.forward, nn.LSTM.forward, nn.GRU.forward
    return not layer.training and type(layer).forward in forwards


def _folds(layer: nn.Module) -> bool:
    """Tries a layer's own `train` on a copy, whose weights are ones, since a zero folds nothing."""
    is_scripted = any(isinstance(part, torch.jit.ScriptModule) for part in layer.modules())
    if is_scripted or type(layer).train is nn.Module.train or "train" in vars(layer):
        return False
    if any(map(nn.parameter.is_lazy, (weights := dict(layer.named_parameters())).values())):
        return False
    ones = {name: _copy(weight, 1) for name, weight in weights.items()}
    buffers = {name: buffer.clone() for name, buffer in layer.named_buffers()}
    twin = Replica(layer, ones | buffers, {}).module
    for mode in (True, False):
        twin.train(mode)
        if not all((weight == 1).all() for weight in twin.parameters()):
            return True
    return False


def _copy(weight: Tensor, fill: float | None = None) -> Tensor:
    values = weight.detach().clone() if fill is None else torch.full_like(weight, fill)
    return nn.Parameter(values, weight.requires_grad)
