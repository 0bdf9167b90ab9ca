"""Finds out, at the first training step, which linear layer's outputs reach the loss as they are.

Only such a layer can work in the targets' standardised units. If the module bounds its output, or
the user applies `exp` first, the targets say nothing about the size that the layer's should have.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import starmap
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from ensemble_torch.nn import calls
from ensemble_torch.nn.global_random import seeded
from ensemble_torch.nn.prior import Prior
from ensemble_torch.nn.replica import Attributes, Replica, Tensors

_LARGEST_START = 3.0  # A layer that starts with larger outputs was sized for the targets by hand.


class Call(NamedTuple):
    """One call of an ensemble."""

    inputs: calls.Inputs
    outputs: list[Tensor]
    """The tensors in what it returned."""
    copies: list[Tensor]
    """Their values at the time, since the user may go on in place."""

    @classmethod
    def of(cls, inputs: calls.Inputs, returned: Any) -> "Call":
        outputs = _tensors_in(returned)
        return cls(inputs, outputs, [output.clone() for output in outputs])


def linear_layers(module: nn.Module, priors: dict[str, Prior]) -> dict[str, nn.Linear]:
    """Returns the plain linear layers with trained weights, by their names."""
    return {
        path: layer
        for path, layer in module.named_modules()
        if type(layer) is nn.Linear and f"{path}.weight".lstrip(".") in priors
    }


def candidates(module: nn.Module, priors: dict[str, Prior]) -> list[str]:
    """Names the linear layers whose weights are new, of ordinary size, and tied to nothing."""
    uses = Counter(weight for _, weight in module.named_parameters(remove_duplicate=False))

    def is_free(name: str, weight: nn.Parameter) -> bool:
        if name not in priors or priors[name].is_pretrained or uses[weight] > 1:
            return False
        largest = _LARGEST_START * weight.shape[:2].numel() ** 0.5  # For all members and outputs.
        return weight.is_floating_point() and bool(weight.detach().float().norm() < largest)

    return [
        path
        for path, layer in linear_layers(module, priors).items()
        if "forward" not in vars(layer) and all(starmap(is_free, layer.named_parameters(path)))
    ]


def _tensors_in(output: Any) -> list[Tensor]:
    return [leaf.detach() for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]


def find(
    module: nn.Module,
    member: tuple[Tensors, Attributes],
    layers: list[str],
    recent: Sequence[Call],
    outputs: Tensor,
    is_one_row: bool,
) -> tuple[str, slice] | None:
    """Returns the layer and the columns of its output from which `outputs` were taken, if any.

    Args:
        module: the stacked module.
        member: one member's tensors and attributes, for a trial.
        layers: the `candidates`.
        recent: the ensemble's latest calls.
        outputs: what the loss was given.
        is_one_row: whether they are for a single row, so that a slice may be the played arm.
    """
    alike = [call for call in recent if len(call.outputs) == len(recent[-1].outputs)]
    for place, wholes in enumerate(zip(*(call.outputs for call in alike), strict=True)):
        if not _is_taken_from(outputs, [call.copies[place] for call in alike]):
            continue
        returned, made = _trial(module, member, layers, alike[-1].inputs)
        for name, (output, copy) in reversed(made.items()):
            if place < len(returned) and _is_taken_from(leaf := returned[place], [copy]):
                columns = _narrowed(range(output.shape[-1]), leaf, [output], is_one_row)
                columns = columns and _narrowed(columns, outputs, wholes, is_one_row)
                return (name, slice(columns.start, columns.stop)) if columns else None
    return None


def _trial(
    module: nn.Module, member: tuple[Tensors, Attributes], layers: list[str], inputs: calls.Inputs
) -> tuple[list[Tensor], dict[str, tuple[Tensor, Tensor]]]:
    """Calls one member, and returns its output's tensors and the outputs of these layers.

    Each of the latter comes with a copy, since the next layer may work in place. A layer that is
    called twice is left out, as it is a hidden layer too.
    """
    twin, made = Replica(module, *member).module, []
    for name in layers:
        twin.get_submodule(name).register_forward_hook(
            lambda _, __, output, name=name: made.append((name, output, output.clone()))
        )
    args, kwargs = tree_map(calls.copied, inputs)
    with seeded(0):
        try:
            returned = _tensors_in(twin(*args, **kwargs))
        except RuntimeError:  # The call needed something that has ended, such as autocast.
            return [], {}
    names = [name for name, *_ in made]
    return returned, {name: (out, copy) for name, out, copy in made if names.count(name) == 1}


def _is_taken_from(part: Tensor, wholes: Sequence[Tensor]) -> bool:
    if part.is_meta or not all(each.is_floating_point() for each in (part, *wholes)):
        return False
    own, *others = (each.detach().cpu().double().flatten() for each in (part, *wholes))
    return bool(torch.isin(own, torch.cat(others)).all())


def _narrowed(columns: range, part: Tensor, wholes: Sequence[Tensor], is_one_row: bool) -> range:
    """Returns which of these `columns`, the last axis of the `wholes`, are targets in `part`.

    A slice leaves the other columns free for other uses, such as a variance. A selection by index,
    such as that of the played arms, may take any of them. If the columns have changed places, none
    is returned.
    """
    width = len(columns)
    if width == 1 or any(whole.shape[-1] != width for whole in wholes):
        return columns
    for whole in () if is_one_row else wholes:
        if (memory := whole.untyped_storage()).data_ptr() == part.untyped_storage().data_ptr():
            places = torch.zeros(memory.nbytes() // whole.itemsize, dtype=torch.long, device="cpu")
            _laid_out_as(whole, places).copy_(torch.arange(width, device="cpu"))
            used = _laid_out_as(part, places).unique().tolist()
            return columns[used[0] : used[-1] + 1] if used[-1] - used[0] < len(used) else range(0)
    is_in_place = (
        part.ndim < wholes[0].ndim
        or part.shape[-1] != width
        or all(
            _is_taken_from(part[..., n], [whole[..., n] for whole in wholes]) for n in range(width)
        )
    )
    return columns if is_in_place else range(0)


def _laid_out_as(tensor: Tensor, memory: Tensor) -> Tensor:
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
