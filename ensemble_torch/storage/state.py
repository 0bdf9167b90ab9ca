"""Captures and restores what an object has learned, as plain values."""

import dataclasses
import hashlib
import inspect
import io
import pickle
from collections import deque
from copy import copy
from functools import reduce
from operator import attrgetter
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor

_Part = TypeVar("_Part")
OWN = "own"
"""The field that holds the attributes which are saved automatically."""


class Stateful:
    """An object whose state is saved with an agent or a checkpoint.

    A built-in class lists its state in `_saved`, as {name in the file: attribute}. Those names are
    the file format, and the attributes may change freely. One may be a part's, as "loss.scaler" is.
    Any other class has all its attributes saved automatically.
    """

    _saved: ClassVar[dict[str, str]]
    _open_to_users: ClassVar[bool] = False  # Whether attributes that users add are saved too.
    transient: ClassVar[tuple[str, ...]] = ()
    """Attributes not to save automatically: constants, and views that `restored` makes again."""

    def restored(self) -> None:
        """Called once the attributes are back."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if not state.keys().isdisjoint(_transient(self)):
            self.restored()  # Pickling turns views into copies.


class Fields(dict[str, Any]):
    """The state of a `Stateful` object."""


class Contents(dict[str, Any]):
    """The state of a NumPy generator, a torch module or an optimiser."""


REBUILT = ...
"""Stands for a value that is not saved, because building its owner makes it again."""

Needs = dict[str, str | None]
"""What a new object must already have for a state to be restored into it, by attribute path."""


def replaced(original: _Part, **changes: Any) -> _Part:
    """Returns a shallow copy with these attributes changed, as `dataclasses.replace` does."""
    other = object.__new__(type(original))
    vars(other).update(vars(original), **changes)
    return other


def capture(root: Stateful, built: Needs | None = None) -> Fields:
    """The state, which shares memory with `root`.

    Given the `needs` that `root` had when it was built, this refuses a state that would be lost.
    """
    walk = _Walk()
    state = walk.visit(root, type(root).__name__)
    if built is None:
        return state
    for path, need in walk.needs.items():
        if need is None or built.get(path) != need:
            owner, _, name = path.rpartition(" ")[2].partition(".")
            raise ValueError(
                f"cannot save the attribute {name!r} of {owner}: keep what it learns in tensors, "
                "arrays, numbers, strings or containers of them, make modules and optimisers in "
                "setup, or list the attribute in the class's `transient` if it need not be saved"
            )
    return state


def needs(root: Stateful) -> Needs:
    walk = _Walk()
    walk.visit(root, type(root).__name__)
    return walk.needs


def restore(current: Any, saved: Any, device: torch.device) -> Any:
    """`saved`, put into `current` where that is an object built with the same settings."""
    if saved is REBUILT:
        return current
    if isinstance(saved, Fields):
        return _restore_fields(current, saved, device)
    if isinstance(saved, Contents):
        if isinstance(current, np.random.Generator):
            current.bit_generator.state = dict(saved)
        else:
            current.load_state_dict(restore(None, dict(saved), device))
        return current
    if isinstance(saved, Tensor):
        return _restore_tensor(current, saved, device)
    if isinstance(saved, dict):
        old = current if isinstance(current, dict) else {}
        new = copy(old)  # It may be a Counter or a defaultdict.
        new.clear()
        for key, item in saved.items():
            new[key] = restore(old.get(key), item, device)
        return new
    if isinstance(saved, list | tuple | deque):
        olds = dict(enumerate(current)) if isinstance(current, list | tuple | deque) else {}
        items = [restore(olds.get(index), item, device) for index, item in enumerate(saved)]
        fields = getattr(saved, "_fields", None)  # Any later ones have defaults.
        if fields and getattr(current, "_fields", ())[: len(fields)] == fields:
            return type(current)(*items)
        return _like(saved, items)
    return saved.copy() if isinstance(saved, np.ndarray) else saved


class _Walk:
    def __init__(self) -> None:
        self.needs: Needs = {}
        self.seen: set[int] = set()

    def visit(self, value: Any, path: str) -> Any:
        if isinstance(value, np.generic) and value.dtype.kind in "biufU":
            return value.item()
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, torch.dtype | torch.device):
            return REBUILT
        if isinstance(value, torch.Size):
            return tuple(value)
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            return value
        if isinstance(value, Tensor) and value.layout is torch.strided:
            if value.requires_grad and value.is_leaf:
                self.needs[path] = "parameter"
            return value.detach()
        if isinstance(value, dict) and all(map(_is_key, value)):
            if type(value) is not dict:
                self.needs[path] = type(value).__name__
            return {key: self.visit(item, f"{path}[{key}]") for key, item in value.items()}
        if type(value) is set and all(map(_is_key, value)):
            return value
        is_named_tuple = isinstance(value, tuple) and hasattr(value, "_fields")
        if type(value) in (list, tuple, deque) or is_named_tuple:
            return _like(value, [self.visit(item, f"{path}[{n}]") for n, item in enumerate(value)])
        return self._object(value, path)

    def _object(self, value: Any, path: str) -> Any:
        self.needs[path] = type(value).__name__
        if isinstance(value, np.random.Generator):
            return Contents(value.bit_generator.state)
        if isinstance(value, torch.nn.Module | torch.optim.Optimizer):
            return Contents(value.state_dict())
        if not isinstance(value, Stateful):
            self.needs[path] = _fingerprint(value)
            return REBUILT
        if id(value) in self.seen:
            return REBUILT
        self.seen.add(id(value))
        path = f"{path} {type(value).__name__}"
        listed = _listed(value).items()
        state = Fields({key: self.visit(attrgetter(n)(value), f"{path}.{n}") for key, n in listed})
        if (own := _automatic(value)) is not None:
            state[OWN] = {name: self.visit(getattr(value, name), f"{path}.{name}") for name in own}
        return state


def _restore_fields(current: Stateful, saved: Fields, device: torch.device) -> Stateful:
    listed, own, owner = _listed(current), _automatic(current), type(current).__name__
    expected = listed.keys() | (() if own is None else [OWN])
    if saved.keys() != expected:
        odd = ", ".join(sorted(saved.keys() ^ expected))
        raise ValueError(f"the saved state does not suit this {owner}; they differ in: {odd}")
    # An attribute may appear during learning, or be added to a class. Both at once is a renaming.
    gone, new = saved.get(OWN, {}).keys() - vars(current), set(own or ()) - set(saved.get(OWN, ()))
    if gone and new:
        raise ValueError(f"{owner} was saved with {sorted(gone)}, but now has {sorted(new)}")
    for path, item in ({n: saved[key] for key, n in listed.items()} | saved.get(OWN, {})).items():
        if item is not REBUILT:
            *parts, name = path.split(".")
            part = reduce(getattr, parts, current)
            setattr(part, name, restore(getattr(part, name, None), item, device))
    current.restored()
    return current


def _restore_tensor(current: Any, saved: Tensor, device: torch.device) -> Tensor:
    if not isinstance(current, Tensor) or current.shape != saved.shape:
        return saved.to(device, copy=True)
    if current.requires_grad:  # An optimiser holds this very tensor.
        current.detach().copy_(saved)
        return current
    # The same memory layout selects the same kernels, and so the same rounding.
    return torch.empty_like(current, dtype=saved.dtype).copy_(saved)


def _listed(value: Stateful) -> dict[str, str]:
    classes = reversed(type(value).__mro__)
    return {key: n for cls in classes for key, n in vars(cls).get("_saved", {}).items()}


def _transient(value: Stateful) -> set[str]:
    return {name for cls in type(value).__mro__ for name in vars(cls).get("transient", ())}


def _automatic(value: Stateful) -> list[str] | None:
    """The attributes to save under their own names; None for a class that lists its state."""
    is_built_in = type(value).__module__.startswith("ensemble_torch.")
    if is_built_in and hasattr(value, "_saved") and not value._open_to_users:
        return None
    skipped = {"_arguments", *_transient(value), *_listed(value).values()}
    return [name for name in vars(value) if name not in skipped]


def _like(sequence: Any, items: list[Any]) -> Any:
    if isinstance(sequence, deque):
        return deque(items, sequence.maxlen)
    return getattr(sequence, "_make", type(sequence))(items)


def _is_key(key: Any) -> bool:
    if type(key) is tuple:
        return all(map(_is_key, key))
    return key is None or isinstance(key, bool | int | float | str | np.number)


def _fingerprint(value: Any) -> str | None:
    """The same for as long as the value does not change; None if that cannot be told."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, part: Any) -> Any:
            if isinstance(part, Tensor):  # Its own pickle holds an address.
                return [] if part.is_meta else [part.detach().to_dense().cpu().double().numpy()]
            if isinstance(part, Stateful):
                return type(part).__name__
            if inspect.isroutine(part) or inspect.isclass(part) or inspect.ismodule(part):
                return part.__name__
            if dataclasses.is_dataclass(part):  # Without what it has cached.
                return [getattr(part, field.name) for field in dataclasses.fields(part)]
            return None

    try:
        Pickler(content := io.BytesIO()).dump(value)
    except Exception:
        return None
    return hashlib.sha256(content.getbuffer()).hexdigest()
