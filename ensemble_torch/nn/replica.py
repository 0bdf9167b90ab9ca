"""Makes light copies of a module, which run its code on other tensors.

`torch.func.functional_call` swaps tensors into the one module for the length of a call. Whatever
`forward` then keeps would be shared by all members, and another thread, or a checkpoint's second
pass, would find the wrong weights. So each call gets a light copy of its own.
"""

import operator
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from copy import copy
from dataclasses import is_dataclass
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ensemble_torch import _modes
from ensemble_torch.nn.joining import PerMember

Tensors = dict[str, Tensor]
"""Parameters and buffers, by their names in a module."""
Attributes = dict[tuple[str, str], Any]
"""Plain attributes, by their layer's name and their own."""

_DICTS = {dict, OrderedDict, defaultdict}
_MUTABLE = {*_DICTS, list, deque, set}
_PLAIN = {type(None), bool, int, float, str}
_DATA = {*_PLAIN, Tensor, np.ndarray, torch.Size, torch.dtype, torch.device}
_DEEPEST = 4  # Steps from an attribute to a layer. With no bound, a logger could lead anywhere.
# Torch's own records. A recurrent layer rewrites its last two whenever its weights are new.
_NOT_ATTRIBUTES = {*vars(nn.Module()), "_flat_weights", "_flat_weight_refs"}
_PARTS = {"_parameters", "_buffers", "_modules"}


class Survey:
    """What a module holds at present. The copies for all the members of one call share it."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.layers = module, dict(module.named_modules())
        self.tensors = [
            (f"{path}.{name}" if path else name, own)
            for path, layer in self.layers.items()
            for name, own in (*layer._parameters.items(), *layer._buffers.items())
            if own is not None
        ]
        """Each parameter and buffer, under each of its names."""
        self.hooked = list(filter(hooks, self.layers.values()))
        self.shared: set[int] = set()
        """The ids of the objects that the copies have been found to share."""
        self.sort_attributes()

    def sort_attributes(self) -> None:
        self.kinds = [_kinds_of_attributes(layer) for layer in self.layers.values()]
        self.blanks = [blank for kinds in self.kinds for blank in kinds.blanks.values()]

    def dense_buffers(self) -> Tensors:
        return _dense_buffers(self.layers.items())


class Replica:
    """Builds `module`, a copy of `original` with the given `tensors` and `attributes` in it.

    The copy shares the parameters and buffers that are not given. It also shares any object, such
    as a logger, that is not plain data and does not refer to the module's layers.
    """

    def __init__(
        self, original: nn.Module | Survey, tensors: Tensors, attributes: Attributes
    ) -> None:
        self.survey = survey = original if isinstance(original, Survey) else Survey(original)
        if any(survey.blanks):  # An earlier copy has registered a hook, which is its own.
            survey.sort_attributes()
        self.layers, self.given = survey.layers, attributes
        self.twins: dict[int, Any]
        self.twins = twins = {id(own): object.__new__(type(own)) for own in self.layers.values()}
        """The copy's counterpart of each object in the original, by the latter's id."""
        for name, own in survey.tensors:
            twins.setdefault(id(own), tensors.get(name, own))
        self.parts = set(twins)
        for layer in survey.hooked:  # The user will read what a hook has recorded.
            twins |= {id(record): record for record in _records_of_hooks(layer)}
        given: defaultdict[str, dict[str, Any]] = defaultdict(dict)
        for (path, name), value in attributes.items():
            given[path][name] = value
            if type(old := vars(self.layers[path]).get(name)) in _MUTABLE:
                twins[id(old)] = value  # A hook may hold the same container.
        for (path, layer), kinds in zip(self.layers.items(), survey.kinds, strict=True):
            self._fill(layer, kinds, given.get(path, {}))
        self.module: nn.Module = twins[id(survey.module)]

    def twins_of_layers(self) -> list[nn.Module]:
        return [self.twins[id(layer)] for layer in self.layers.values()]

    def dense_buffers(self) -> Tensors:
        """Returns the copy's buffers, as `dense_buffers(self.module)` would, but more quickly."""
        return _dense_buffers(zip(self.layers, self.twins_of_layers(), strict=True))

    def changes(self) -> list[tuple[str, str]]:
        """Returns the (layer, name) of each attribute that has changed, of those not given."""
        changed = []
        for (path, layer), kinds in zip(self.layers.items(), self.survey.kinds, strict=True):
            old, new = vars(layer), vars(self.twins[id(layer)])
            for name in new.keys() - _NOT_ATTRIBUTES:
                is_shared = name in old and new[name] is old[name] and name not in kinds.others
                if not (is_shared or (name in old and self._is_twin(old[name], new[name]))):
                    changed.append((path, name))
        return sorted(set(changed) - self.given.keys())

    def _fill(self, layer: nn.Module, kinds: "_Kinds", given: dict[str, Any]) -> None:
        """Gives a layer's twin its attributes."""
        old, new, twins = vars(layer), vars(self.twins[id(layer)]), self.twins
        new.update(old)
        new.update(kinds.blanks)
        for name in kinds.parts:
            held = old[name]
            new[name] = {key: twins.get(id(part)) for key, part in held.items()} if held else {}
        for name in kinds.others:
            new[name] = None if name in given else self._twin(old[name])
        new.update(given)

    def attributes(self, keys: Iterable[tuple[str, str]]) -> Attributes:
        """Returns the copy's values of these attributes."""
        return {key: getattr(self.twins[id(self.layers[key[0]])], key[1], None) for key in keys}

    def _twin(self, value: Any) -> Any:
        """Returns the copy's counterpart of a value, which is made when it is first asked for."""
        if type(value) in _PLAIN or id(value) in self.survey.shared:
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
        if kind in (list, PerMember, tuple, set):
            return kind(map(self._twin, value))
        if kind is Tensor and value.layout is torch.strided:
            return value.detach().clone()
        if kind is np.ndarray and value.flags.writeable:
            return value.copy()
        if kind is MethodType:
            return MethodType(self._twin(value.__func__), self._held(value.__self__))
        if kind is partial:
            keywords = {name: self._held(item) for name, item in value.keywords.items()}
            return partial(self._held(value.func), *map(self._held, value.args), **keywords)
        if kind is weakref.ref and isinstance(layer := value(), nn.Module):  # As in a load hook.
            return weakref.ref(self.twins.get(id(layer), layer))
        if kind is FunctionType:
            return self._rebound(value)
        is_helper = hasattr(value, "__dict__") and self._leads_to_part(value, _DEEPEST)
        if not (is_helper or is_record(value)):
            self.survey.shared.add(id(value))
            return value
        twin = self.twins[id(value)] = copy(value)
        vars(twin).update({name: self._twin(item) for name, item in vars(value).items()})
        return twin

    def _rebound(self, function: FunctionType) -> FunctionType:
        """Copies a lambda, hook or wrapper, so that it refers to the copy's layers."""
        self.twins[id(function)] = function  # It may refer to itself.
        cells = tuple(map(self._cell, function.__closure__ or ()))
        defaults = tuple(map(self._held, function.__defaults__ or ()))
        twin = FunctionType(function.__code__, function.__globals__, None, defaults, cells)
        twin.__kwdefaults__ = {n: self._held(v) for n, v in (function.__kwdefaults__ or {}).items()}
        vars(twin).update(vars(function))
        is_same = all(map(operator.is_, _held_by(twin), _held_by(function)))
        return function if is_same else twin  # Only the original can be pickled.

    def _cell(self, cell: CellType) -> CellType:
        if cell == CellType() or (own := self._held(cell.cell_contents)) is cell.cell_contents:
            return cell
        return CellType(own)

    def _held(self, value: Any) -> Any:
        """Returns the counterpart of a value that a function holds, such as in its closure.

        Plain data is not copied for this, since the user may be reading it, as with a hook's list.
        """
        is_ours = type(value) in (FunctionType, MethodType, partial) or (
            type(value) in (list, tuple) and self._leads_to_part(value, 1)
        )
        return self._twin(value) if is_ours else self.twins.get(id(value), value)

    def _leads_to_part(self, value: Any, depth: int) -> bool:
        """Returns whether a layer, parameter or buffer lies within `depth` steps of the value."""
        value = value() if type(value) is weakref.ref else value
        if id(value) in self.parts or not depth or isinstance(value, Tensor | ModuleType | type):
            return id(value) in self.parts
        inside = value if isinstance(value, list | tuple | dict) else getattr(value, "__dict__", ())
        items = inside.values() if isinstance(inside, dict) else inside
        return any(self._leads_to_part(item, depth - 1) for item in items)

    def _is_twin(self, old: Any, new: Any) -> bool:
        """Returns whether `new` is the counterpart of `old`, and has not changed since."""
        if self.twins.get(id(old), old) is not new:
            return False
        if old is new:
            return True
        if is_record(old):
            old, new = vars(old), vars(new)
        if (kind := type(old)) in _DICTS:
            old, new = [*old, *old.values()], [*new, *new.values()]
        if kind in _MUTABLE or kind is tuple:
            return len(old) == len(new) and (kind is set or all(map(self._is_twin, old, new)))
        if kind is np.ndarray:
            return np.array_equal(old, new)
        if kind is Tensor and (old.is_meta or _modes.is_capturing()):  # Its values cannot be read.
            return not new._version
        return kind is not Tensor or torch.equal(old, new)


def dense_buffers(module: nn.Module) -> Tensors:
    """Returns the buffers that members do not share. A sparse one, such as a graph, is shared."""
    return _dense_buffers(module.named_modules())


def _dense_buffers(layers: Iterable[tuple[str, nn.Module]]) -> Tensors:
    names: dict[Tensor, str] = {}
    for path, layer in layers:
        for name, buffer in layer._buffers.items():
            if buffer is not None and buffer.layout is torch.strided:
                names.setdefault(buffer, f"{path}.{name}" if path else name)
    return {name: buffer for buffer, name in names.items()}


class _Kinds(NamedTuple):
    """A layer's attributes that a copy cannot share with it, by how they are copied."""

    blanks: dict[str, Any]
    """New ones for torch's own records that hold nothing, such as most layers' hooks.

    The copies share them while they stay empty, since making a dozen for each layer and member
    would take longer than a small layer does.
    """
    parts: list[str]
    """Its dicts of the layer's parameters, buffers and children."""
    others: list[str]
    """Whatever else could change in place. Most layers have none."""


def _kinds_of_attributes(layer: nn.Module) -> _Kinds:
    kinds = _Kinds({}, [], [])
    for name, value in vars(layer).items():
        if (kind := type(value)) in _PLAIN:
            continue
        if name in _PARTS and isinstance(value, dict):
            kinds.parts.append(name)
        elif name in _NOT_ATTRIBUTES and kind in _MUTABLE and not value:
            kinds.blanks[name] = kind()
        elif not (kind is tuple and _PLAIN.issuperset(map(type, value))):
            kinds.others.append(name)
    return kinds


def _held_by(function: FunctionType) -> tuple[Any, ...]:
    keywords = (function.__kwdefaults__ or {}).values()
    return *(function.__closure__ or ()), *(function.__defaults__ or ()), *keywords


def is_record(value: Any) -> bool:
    """Returns whether the value is an object that only holds data, and so copies like a dict."""
    if type(value) in (*_DATA, *_MUTABLE) or not hasattr(value, "__dict__"):
        return False
    return isinstance(value, SimpleNamespace) or is_dataclass(type(value)) or holds_data(value)


def holds_data(value: Any, depth: int = 2 * _DEEPEST) -> bool:
    """Returns whether the value holds only data, and no layer, function, file, lock or the like."""
    if type(value) in _DATA or isinstance(value, np.generic):
        return True
    if type(value) in _DICTS:
        items = value.values()
    elif type(value) in (*_MUTABLE, tuple):
        items = value
    elif type(value).__new__ in (object.__new__, SimpleNamespace.__new__):  # Nothing is hidden.
        if isinstance(value, nn.Module) or not hasattr(value, "__dict__"):
            return False
        items = vars(value).values()
    else:
        return False
    return depth > 0 and all(holds_data(item, depth - 1) for item in items)


def hooks(layer: nn.Module) -> list[Any]:
    forward = *layer._forward_pre_hooks.values(), *layer._forward_hooks.values()
    return [*forward, *layer._backward_pre_hooks.values(), *layer._backward_hooks.values()]


def _records_of_hooks(layer: nn.Module) -> Iterator[Any]:
    for hook in hooks(layer):
        cells = (cell for cell in getattr(hook, "__closure__", None) or () if cell != CellType())
        held = hook, getattr(hook, "__self__", None), *(cell.cell_contents for cell in cells)
        yield from filter(is_record, held)


def own_attributes(layer: nn.Module) -> dict[str, Any]:
    """Returns what a layer holds besides its parameters, buffers, children, hooks and mode."""
    return {name: value for name, value in vars(layer).items() if name not in _NOT_ATTRIBUTES}
