"""Calls the members of a stacked module, one at a time or together by vmap."""

from collections import UserDict
from contextlib import nullcontext
from copy import copy
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import parametrize
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from ensemble_torch.nn.adapting import Adapter, Needs
from ensemble_torch.nn.modes import differentiable_recurrence
from ensemble_torch.nn.replica import Attributes, Replica, Survey, Tensors, is_record

Inputs = tuple[tuple[Any, ...], dict[str, Any]]
"""A call's positional and keyword arguments."""
Result = tuple[Any, Tensors]
"""The outputs of a call, and the buffers after it. Both have a first axis of members."""


class Each:
    """Marks an argument that has a first axis of members, as when they belong to separate runs."""

    def __init__(self, stacked: Tensor) -> None:
        self.stacked = stacked


def alone(
    survey: Survey,
    tensors: Tensors,
    attributes: Attributes,
    inputs: Inputs,
    member: int,
    mode: Any = None,
) -> tuple[Any, Replica]:
    """Calls one member of the surveyed module, on its own tensors and attributes.

    Returns its output, and the copy of the module that computed it.
    """
    own = tree_map(lambda x: copied(x.stacked[member] if isinstance(x, Each) else x), inputs)
    replica = Replica(survey, tensors, attributes)
    return _run(replica, own, mode), replica


def _run(replica: Replica, inputs: Inputs, mode: Any) -> Any:
    try:
        with differentiable_recurrence(replica.twins_of_layers()), mode or nullcontext():
            return replica.module(*inputs[0], **inputs[1])
    finally:
        parametrize._cache.clear()  # Under `parametrize.cached()`, all copies have the same key.


def together(
    survey: Survey,
    weights: Tensors,
    common: list[str],
    attributes: Attributes,
    inputs: Inputs,
    needs: Needs,
) -> Result:
    """Calls all the members at once by vmap, on copies of the buffers.

    `common` names the buffers that are the same for all the members, and so are passed only once.
    """
    buffers = survey.dense_buffers()
    shared = {name: buffers.pop(name)[0].clone() for name in common}
    stacked = weights | {name: buffer.clone() for name, buffer in buffers.items()}
    leaves, layout = tree_flatten(inputs)
    each = {place: leaf.stacked for place, leaf in enumerate(leaves) if isinstance(leaf, Each)}
    seen: list[Any] = []

    def one_member(tensors: Tensors, own: dict[int, Tensor]) -> tuple[list[Tensor], Tensors]:
        given = [copied(own.get(place, leaf)) for place, leaf in enumerate(leaves)]
        replica = Replica(survey, tensors | shared, attributes)
        mode = Adapter(needs) if needs.any() else None
        output = _run(replica, tree_unflatten(given, layout), mode)
        if replica.changes():
            raise RuntimeError("the module keeps something, so each member needs its own call")
        seen[:] = tree_flatten(output)
        present = [leaf for leaf in seen[0] if leaf is not None]  # vmap refuses None.
        return present, replica.dense_buffers()

    outputs, buffers = torch.vmap(one_member, randomness="different")(stacked, each)
    filled = [None if leaf is None else outputs.pop(0) for leaf in seen[0]]
    return tree_unflatten(filled, seen[1]), buffers


def copied(value: Any) -> Any:
    """Copies an argument, so that one member may change it without the next one seeing that."""
    if isinstance(value, Tensor):
        return value.clone()
    if is_record(value) or isinstance(value, UserDict):
        twin = copy(value)
        vars(twin).update(tree_map(copied, vars(value)))
        return twin
    return copy(value) if hasattr(type(value), "__copy__") else value
