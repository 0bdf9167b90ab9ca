"""Captures and restores what an object has learned, so that no class writes its own saving."""

from collections import deque
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor


class Stateful:
    """An object whose attributes are saved with an agent or a checkpoint.

    Tensors, arrays, numbers, strings, NumPy generators, torch modules and optimisers, other
    `Stateful` objects and containers of these are saved. Anything else counts as a setting: the
    object is built again from its settings before its state is restored.
    """

    transient: ClassVar[tuple[str, ...]] = ()
    """Attributes to leave out: large constants, and views that `restored` makes again."""

    def restored(self) -> None:
        """Called once the attributes are back."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if not state.keys().isdisjoint(_transient(self)):
            self.restored()  # Pickling turns views into copies.


def _transient(value: Stateful) -> set[str]:
    return {name for cls in type(value).__mro__ for name in vars(cls).get("transient", ())}


_SEQUENCES = {"list": list, "tuple": tuple, "deque": deque}


def capture(root: Stateful) -> tuple[Any, dict[str, Tensor]]:
    """A tree of JSON values, and CPU copies of the tensors that the tree names."""
    tensors: dict[str, Tensor] = {}
    seen: set[int] = set()

    def visit(value: Any, path: str) -> Any:
        if isinstance(value, Tensor | np.ndarray):
            source = value.detach() if isinstance(value, Tensor) else torch.tensor(value.copy())
            tensors[path] = source.to("cpu", copy=True).contiguous()
            return {"tensor" if isinstance(value, Tensor) else "array": path}
        if value is None or isinstance(value, bool | int | float | str | np.number):
            return {"value": value.item() if isinstance(value, np.number) else value}
        if isinstance(value, np.random.Generator):
            return {"generator": visit(value.bit_generator.state, path)}
        if isinstance(value, torch.nn.Module | torch.optim.Optimizer):
            return {"torch": visit(value.state_dict(), path)}
        if isinstance(value, dict):
            return {"dict": [[key, visit(item, f"{path}.{key}")] for key, item in value.items()]}
        if type(value) in _SEQUENCES.values():
            items = [visit(item, f"{path}.{index}") for index, item in enumerate(value)]
            return {type(value).__name__: items}
        if isinstance(value, Stateful) and id(value) not in seen:
            seen.add(id(value))
            skipped = _transient(value)
            names = [name for name in vars(value) if name not in skipped]
            return {"object": {n: visit(getattr(value, n), f"{path}.{n}") for n in names}}
        return {"setting": None}

    return visit(root, "state"), tensors


def restore(root: Stateful, tree: Any, tensors: dict[str, Tensor], device: torch.device) -> None:
    """Puts a captured state into an object that was built with the same settings."""

    def visit(current: Any, node: Any) -> Any:
        ((kind, saved),) = node.items()
        if kind == "value":
            return saved
        if kind == "array":
            return tensors[saved].numpy().copy()
        if kind == "tensor":
            return _like(current, tensors[saved], device)
        if kind == "dict":
            old = current if isinstance(current, dict) else {}
            return {key: visit(old.get(key), item) for key, item in saved}
        if kind in _SEQUENCES:
            olds: dict[int, Any] = dict(
                enumerate(current if type(current) is _SEQUENCES[kind] else ())
            )
            items = [visit(olds.get(index), item) for index, item in enumerate(saved)]
            if kind == "deque":
                return deque(items, getattr(current, "maxlen", None))
            return _SEQUENCES[kind](items)
        if kind == "generator":
            current.bit_generator.state = visit(current.bit_generator.state, saved)
        elif kind == "torch":
            current.load_state_dict(visit(None, saved))
        elif kind == "object":
            for name, item in saved.items():
                setattr(current, name, visit(getattr(current, name, None), item))
            current.restored()
        return current

    visit(root, tree)


def _like(current: Any, saved: Tensor, device: torch.device) -> Tensor:
    if not isinstance(current, Tensor) or current.shape != saved.shape:
        return saved.to(device, copy=True)
    if current.requires_grad:  # An optimiser holds this very tensor.
        current.detach().copy_(saved)
        return current
    # The same memory layout selects the same kernels, and so the same rounding.
    return torch.empty_like(current, dtype=saved.dtype).copy_(saved)
