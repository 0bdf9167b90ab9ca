"""A module's structure and code, on other tensors.

`torch.func.functional_call` swaps tensors into the one module for the length of a call. Whatever
`forward` then keeps would be shared by all members, and another thread, or a checkpoint's second
pass, would find the wrong weights. So each call gets a light copy of its own.
"""

from collections import OrderedDict, defaultdict, deque
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

Tensors = dict[str, Tensor]
"""Parameters and buffers, by their names in a module."""
Attributes = dict[tuple[str, str], Any]
"""Plain attributes, by their layer's name and their own."""

_DICTS = {dict, OrderedDict, defaultdict}
_MUTABLE = {*_DICTS, list, deque, set}
_PLAIN = {type(None), bool, int, float, str}
# Torch's own records. A recurrent layer rewrites its last two whenever its weights are new.
_NOT_ATTRIBUTES = {*vars(nn.Module()), "_flat_weights", "_flat_weight_refs"}


class Replica:
    """`module` is a copy of the original, with these `tensors` and `attributes` in it.

    It shares the parameters and buffers that are not given, and any object of a class that is not
    known here, such as a configuration.
    """

    def __init__(self, original: nn.Module, tensors: Tensors, attributes: Attributes) -> None:
        self.layers = dict(original.named_modules())
        self.twins: dict[int, Any] = {}
        """The copy's counterpart of each object in the original, by the latter's id."""
        for path, layer in self.layers.items():
            self.twins[id(layer)] = object.__new__(type(layer))
            for name, own in (*layer._parameters.items(), *layer._buffers.items()):
                if own is not None:
                    self.twins.setdefault(id(own), tensors.get(f"{path}.{name}".lstrip("."), own))
        for (path, name), value in attributes.items():
            if type(old := vars(self.layers[path]).get(name)) in _MUTABLE:
                self.twins[id(old)] = value  # A hook may hold the same container.
        for layer in self.layers.values():
            vars(self.twins[id(layer)]).update(
                {name: self._twin(value) for name, value in vars(layer).items()}
            )
        for (path, name), value in attributes.items():
            vars(self.twins[id(self.layers[path])])[name] = value
        self.module: nn.Module = self.twins[id(original)]

    def changes(self) -> Attributes:
        """The copy's attributes that now differ from the original's."""
        return {
            (path, name): value
            for path, layer in self.layers.items()
            for name, value in own_attributes(self.twins[id(layer)]).items()
            if name not in vars(layer) or not self._is_twin(vars(layer)[name], value)
        }

    def _twin(self, value: Any) -> Any:
        if type(value) in _PLAIN:
            return value
        if (key := id(value)) not in self.twins:
            self.twins[key] = self._copy(value)
        return self.twins[key]

    def _copy(self, value: Any) -> Any:
        if (kind := type(value)) in _MUTABLE and not value:
            return value.copy()
        if kind in _DICTS:
            twin = value.copy()
            twin.update({key: self._twin(item) for key, item in value.items()})
            return twin
        if kind is deque:
            return deque(map(self._twin, value), value.maxlen)
        if kind in (list, tuple, set):
            return kind(map(self._twin, value))
        if kind is MethodType:
            return MethodType(value.__func__, self._twin(value.__self__))
        if kind is partial:
            function, args, keywords = map(self._twin, (value.func, value.args, value.keywords))
            return partial(function, *args, **keywords)
        if kind is FunctionType and value.__closure__:
            return self._rebound(value)
        return value.detach().clone() if kind is Tensor else value

    def _rebound(self, function: FunctionType) -> FunctionType:
        """A lambda or a hook that refers to the copy's layers. All else that it holds stays."""
        cells = tuple(
            CellType(self.twins[id(cell.cell_contents)])
            if cell != CellType() and id(cell.cell_contents) in self.twins
            else cell
            for cell in function.__closure__ or ()
        )
        twin = FunctionType(
            function.__code__, function.__globals__, None, function.__defaults__, cells
        )
        twin.__kwdefaults__ = function.__kwdefaults__
        vars(twin).update(vars(function))
        return twin

    def _is_twin(self, old: Any, new: Any) -> bool:
        """Whether `new` is still as it was made from `old`."""
        if self.twins.get(id(old), old) is not new:
            return False
        if (kind := type(old)) in _DICTS:
            old, new = [*old, *old.values()], [*new, *new.values()]
        if kind in _MUTABLE or kind is tuple:
            return len(old) == len(new) and (kind is set or all(map(self._is_twin, old, new)))
        return kind is not Tensor or torch.equal(old, new)


def own_attributes(layer: nn.Module) -> dict[str, Any]:
    """What a layer holds besides its parameters, buffers, children, hooks and mode."""
    return {name: value for name, value in vars(layer).items() if name not in _NOT_ATTRIBUTES}
