"""Calls the members one at a time or together by vmap, and tests whether the two agree."""

import warnings
from collections import UserDict
from copy import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from ensemble_torch.nn.global_random import other_states, seeded, torch_states
from ensemble_torch.nn.modes import differentiable_recurrence
from ensemble_torch.nn.replica import Attributes, Replica, Tensors, is_record

Inputs = tuple[tuple[Any, ...], dict[str, Any]]
"""A call's positional and keyword arguments."""
Result = tuple[Any, Tensors]
"""The outputs of a call, and the buffers after it. Both have a first axis of members."""

_ROUNDING = 0.01  # A GPU's quick float32 products differ between kernels by about a tenth of this.


class Each:
    """Marks an argument that has a first axis of members, as when they belong to separate runs."""

    def __init__(self, stacked: Tensor) -> None:
        self.stacked = stacked


def alone(
    module: nn.Module, tensors: Tensors, attributes: Attributes, inputs: Inputs, member: int
) -> tuple[Any, Replica]:
    """Calls one member on its own tensors and attributes.

    Returns its output, and the copy of the module that computed it.
    """
    own = tree_map(lambda x: copied(x.stacked[member] if isinstance(x, Each) else x), inputs)
    replica = Replica(module, tensors, attributes)
    try:
        with differentiable_recurrence(replica.module):
            return replica.module(*own[0], **own[1]), replica
    finally:
        parametrize._cache.clear()  # Under `parametrize.cached()`, all copies have the same key.


def together(
    module: nn.Module, weights: Tensors, common: list[str], attributes: Attributes, inputs: Inputs
) -> Result:
    """Calls all the members at once by vmap, on copies of the buffers.

    `common` names the buffers that are the same for all the members, and so are passed only once.
    """
    buffers = dense_buffers(module)
    shared = {name: buffers.pop(name)[0].clone() for name in common}
    stacked = weights | {name: buffer.clone() for name, buffer in buffers.items()}
    leaves, layout = tree_flatten(inputs)
    each = {place: leaf.stacked for place, leaf in enumerate(leaves) if isinstance(leaf, Each)}
    seen: list[Any] = []

    def one_member(tensors: Tensors, own: dict[int, Tensor]) -> tuple[list[Tensor], Tensors]:
        given = tree_unflatten([own.get(place, leaf) for place, leaf in enumerate(leaves)], layout)
        output, replica = alone(module, tensors | shared, attributes, given, 0)
        if replica.changes():
            raise RuntimeError("the module keeps something, so each member needs its own call")
        seen[:] = tree_flatten(output)
        present = [leaf for leaf in seen[0] if leaf is not None]  # vmap refuses None.
        return present, dense_buffers(replica.module)

    outputs, buffers = torch.vmap(one_member, randomness="different")(stacked, each)
    filled = [None if leaf is None else outputs.pop(0) for leaf in seen[0]]
    return tree_unflatten(filled, seen[1]), buffers


def dense_buffers(module: nn.Module) -> Tensors:
    """Returns the buffers that members do not share. A sparse one, such as a graph, is shared."""
    return {name: b for name, b in module.named_buffers() if b.layout is torch.strided}


def can_stack(module: nn.Module, weights: Tensors, common: list[str], inputs: Inputs) -> bool:
    """Returns whether vmap gives the first member the same results as a call of its own does.

    Under vmap a module can go wrong without an error: for one, `requires_grad` is always false
    there. Nothing is changed, and no random number is used up.
    """
    # An enclosing checkpoint must not count the trial's tensors, which its second pass would lack.
    uncounted = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
    with seeded(0), warnings.catch_warnings():
        warnings.filterwarnings("error", "There is a performance drop")  # vmap would loop itself.
        try:
            with uncounted:
                return _trial(module, weights, common, inputs)
        except Exception:  # If the fault is the module's own, the loop will raise it.
            return False


def _trial(module: nn.Module, weights: Tensors, common: list[str], inputs: Inputs) -> bool:
    """Compares the first member's outputs, buffers and gradients with and without vmap.

    Dropout is turned off. If the module still draws from torch, only shapes and types are compared.
    """
    layers, dropout = module.named_modules(), nn.modules.dropout._DropoutNd
    no_dropout = {(path, "training"): False for path, layer in layers if isinstance(layer, dropout)}
    weights = {name: weight.detach().clone().requires_grad_() for name, weight in weights.items()}
    first = {name: tensor[0].clone() for name, tensor in (weights | dense_buffers(module)).items()}
    torch_before, others_before = torch_states(), other_states()
    found = [t[0] for t in _tensors(together(module, weights, common, no_dropout, inputs))]
    if other_states() != others_before:  # All the members would get the same draws.
        return False
    is_random = torch_states() != torch_before
    output, replica = alone(module, first, no_dropout, inputs, 0)
    expected = _tensors((output, dense_buffers(replica.module)))
    if [(t.dtype, t.shape) for t in found] != [(t.dtype, t.shape) for t in expected]:
        return False
    gradients = [_gradients(each, list(weights.values())) for each in (found, expected)]
    pairs = [*zip(found, expected, strict=True), gradients]
    return is_random or all(_are_close(*pair) for pair in pairs)


def _gradients(outputs: list[Tensor], weights: list[Tensor]) -> Tensor:
    """Returns, as one vector, the first member's gradient of a random projection of the outputs.

    The projection is fixed. A plain sum would not do, since a sum of probabilities is flat.
    """
    if not (ends := [output for output in outputs if output.requires_grad]):
        return torch.zeros(0, device="cpu")
    with seeded(0):
        direction = [torch.randn(end.shape, dtype=end.dtype, device=end.device) for end in ends]
    parts = torch.autograd.grad(ends, weights, direction, materialize_grads=True)
    return torch.cat([part.to_dense()[0].flatten() for part in parts])


def _are_close(found: Tensor, expected: Tensor) -> bool:
    dtype = torch.promote_types(found.dtype, torch.float32)
    found, expected = (tensor.detach().to(dtype) for tensor in (found, expected))
    gap, size = (t.nan_to_num(0, 0, 0).norm() for t in (found - expected, expected))
    return bool(gap <= _ROUNDING * size + _ROUNDING**3)


def _tensors(output: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(output) if leaf is not None]


def copied(value: Any) -> Any:
    """Copies an argument, so that one member may change it without the next one seeing that."""
    if isinstance(value, Tensor):
        return value.clone()
    if is_record(value) or isinstance(value, UserDict):
        twin = copy(value)
        vars(twin).update(tree_map(copied, vars(value)))
        return twin
    return copy(value) if hasattr(type(value), "__copy__") else value
