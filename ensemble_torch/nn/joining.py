"""Joins the members' values along a first axis, and takes one member's part back out."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten


class PerMember(list[Any]):
    """Values that cannot be stacked, such as distributions, with an entry for each member."""


def joined(values: Sequence[Any]) -> Any:
    """Stacks the members' values, which may be nested in lists and dicts, along a first axis.

    A value that is not a tensor, and that all the members have in common, stays as it is. Whatever
    else cannot be stacked becomes a `PerMember`.
    """
    leaves, layouts = zip(*map(tree_flatten, values), strict=True)
    if any(layout != layouts[0] for layout in layouts):
        return PerMember(values)
    return tree_unflatten([_joined_leaf(same) for same in zip(*leaves, strict=True)], layouts[0])


def own_part(nest: Any, member: int, shapes: Collection[Any] | None = None) -> Any:
    """Returns one member's part of what `joined` gave.

    With `shapes`, a tensor of any other shape is taken to be common to all the members.
    """

    def part(leaf: Any) -> Any:
        is_stacked = isinstance(leaf, Tensor) and (shapes is None or leaf.shape in shapes)
        return leaf[member] if is_stacked or isinstance(leaf, PerMember) else leaf

    return tree_map(part, nest)


def stacked_shapes(nest: Any) -> set[Any]:
    """Returns the shapes of the tensors in what `joined` gave, and None for any `PerMember`.

    The set is empty if the members do not differ.
    """
    own = (leaf for leaf in tree_leaves(nest) if isinstance(leaf, Tensor | PerMember))
    return {getattr(leaf, "shape", None) for leaf in own}


def _joined_leaf(values: Sequence[Any]) -> Any:
    first = values[0]
    if all(isinstance(value, Tensor) and value.shape == first.shape for value in values):
        return torch.stack(tuple(values))
    is_plain = all(isinstance(value, int | float | str) for value in values)
    if all(value is first or (is_plain and value == first) for value in values):
        return first
    return PerMember(values)
