"""Plain values as a JSON tree and the tensors that it names, which is how a file holds them."""

from collections import deque, namedtuple
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ensemble_torch.data import Rows
from ensemble_torch.storage.state import REBUILT, Contents, Fields

_SEQUENCES = {"list": list, "tuple": tuple, "set": set}


def encode(root: Any, name: str) -> tuple[Any, dict[str, Tensor]]:
    """The tree, and CPU copies of its tensors, whose keys start with `name`."""
    tensors: dict[str, Tensor] = {}

    def visit(value: Any, path: str) -> Any:
        if isinstance(value, Tensor | np.ndarray):
            source = value if isinstance(value, Tensor) else torch.tensor(value.copy())
            while path in tensors:  # The keys 1 and "1" of one dict, say.
                path += "'"
            tensors[path] = source.detach().cpu().clone(memory_format=torch.contiguous_format)
            return {"tensor" if isinstance(value, Tensor) else "array": path}
        if isinstance(value, Fields):
            return {"object": {key: visit(item, f"{path}.{key}") for key, item in value.items()}}
        if isinstance(value, Contents):
            return {"contents": visit(dict(value), path)}
        if isinstance(value, dict):
            return {"dict": [[_key(k), visit(item, f"{path}.{k}")] for k, item in value.items()]}
        if isinstance(value, list | tuple | set | deque):
            items = [visit(item, f"{path}.{index}") for index, item in enumerate(value)]
            if isinstance(value, deque):
                return {"deque": items, "maxlen": value.maxlen}
            if hasattr(value, "_fields"):
                return {"tuple": items, "fields": value._fields}
            return {next(k for k, cls in _SEQUENCES.items() if isinstance(value, cls)): items}
        return {"setting": None} if value is REBUILT else {"value": _key(value)}

    return visit(root, name), tensors


def decode(node: Any, tensors: dict[str, Tensor]) -> Any:
    kind, content = next(iter(node.items()))
    if kind in ("tensor", "array"):
        return tensors[content] if kind == "tensor" else tensors[content].numpy()
    if kind == "object":
        return Fields({key: decode(item, tensors) for key, item in content.items()})
    if kind in ("contents", "generator", "torch"):  # Version 1 has the last two.
        return Contents(decode(content, tensors))
    if kind == "dict":
        return {_key(key): decode(item, tensors) for key, item in content}
    if kind in ("value", "setting"):
        return content if kind == "value" else REBUILT
    items = [decode(item, tensors) for item in content]
    if kind == "deque":
        return deque(items, node.get("maxlen"))
    if fields := tuple(node.get("fields", ())):
        is_rows = fields in (Rows._fields, Rows._fields[:-1])  # Before version 3, without `raw`.
        return (Rows if is_rows else namedtuple("Saved", fields))(*items)
    return _SEQUENCES[kind](items)


def _key(key: Any) -> Any:
    """A key as JSON takes it, or as a dict takes it back."""
    if isinstance(key, list | tuple):
        return tuple(map(_key, key))
    return key.item() if isinstance(key, np.generic) else key
