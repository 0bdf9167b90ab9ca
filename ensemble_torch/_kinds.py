"""Builds a head, solver, agent or environment from its description in an experiment file."""

import importlib
import inspect
import sys
import types
from collections.abc import Callable, Mapping, MappingView
from typing import Any, Self

import numpy as np
import torch

from ensemble_torch import _checks, _paths

# A kind's name, a mapping of "kind" and settings, or the finished object.
Spec = Any


class Described:
    """Remembers the arguments that it was built with, so that a saved agent can build it again."""

    _arguments: dict[str, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        instance = super().__new__(cls)
        names = list(inspect.signature(cls.__init__).parameters)[1:]
        given = dict(zip(names, args, strict=False)) | kwargs
        instance._arguments = {name: _snapshot(value) for name, value in given.items()}
        return instance


def split(spec: str | Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The kind (None if not given) and the settings of a description."""
    if not isinstance(spec, str | Mapping):
        raise ValueError(f"expected the name of a kind or a table of settings, not {spec!r}")
    settings = {"kind": spec} if isinstance(spec, str) else dict(spec)
    return settings.pop("kind", None), settings


def find(what: str, kind: Any, kinds: Mapping[str, Any]) -> Any:
    """What a built-in name, "file.py:Name" or "module:Name" stands for."""
    if not (isinstance(kind, str) and ":" in kind):
        return kinds[_checks.choice(what, kind, kinds)]
    source, name = kind.rsplit(":", 1)
    try:
        module = _run_file(source) if source.endswith(".py") else importlib.import_module(source)
        return getattr(module, name)
    except (ImportError, OSError, AttributeError, SyntaxError) as error:
        raise ValueError(f"cannot load the {what} {kind!r}: {error}") from error


def parameters(make: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """The settings that `make` takes. A class passes its `**settings` on to its base class."""
    is_class = isinstance(make, type)
    found: dict[str, inspect.Parameter] = {}
    for layer in make.__mro__[:-1] if is_class else [make]:  # type: ignore[attr-defined]
        own = list(inspect.signature(layer.__init__ if is_class else layer).parameters.values())
        own = own[1:] if is_class else own
        found = {p.name: p for p in own if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)} | found
        if all(p.kind is not p.VAR_KEYWORD for p in own):
            break
    return found


def settings_of(part: Described) -> dict[str, Any]:
    """The arguments that `part` was built with, and the defaults of the others."""
    return {name: p.default for name, p in parameters(type(part)).items()} | part._arguments


def create(what: str, make: Callable[..., Any], settings: Mapping[str, Any]) -> Any:
    """Calls `make`, after refusing unknown and missing settings by name."""
    known = parameters(make)
    for key in settings:
        _checks.choice(f"{what} setting", key, ["kind", *sorted(known)])
    for key, parameter in known.items():
        if parameter.default is parameter.empty and key not in settings:
            raise ValueError(f"this {what} needs the setting {key!r}")
    return make(**settings)


def acts_as(part: object, *harmless: str) -> type | None:
    """Returns the built-in class that `part` behaves as, or None if a user's subclass changes it.

    A subclass may add methods, and override `__init__` and the `harmless` ones.
    """
    kinds = type(part).__mro__
    base = next(kind for kind in kinds if kind.__module__.startswith("ensemble_torch."))
    own = {
        n
        for kind in kinds[: kinds.index(base)]
        for n, v in vars(kind).items()
        if hasattr(v, "__get__")
    }
    is_changed = any(hasattr(base, n) and not n.startswith("__") for n in own - {*harmless})
    return None if is_changed else base


def _snapshot(value: Any) -> Any:
    """A copy of an argument's numbers, which the caller may go on to change."""
    if isinstance(value, torch.nn.Module):  # The head has its own copy, and a file holds no code.
        return type(value)
    if isinstance(value, Mapping):
        return {key: _snapshot(item) for key, item in value.items()}
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu").double().numpy().copy() if value.ndim else value.item()
    if hasattr(value, "__array__"):
        return np.array(value) if np.ndim(value) else value.item()
    is_list = type(value) in (list, tuple) or isinstance(value, MappingView)
    return [_snapshot(item) for item in value] if is_list else value


def _run_file(given: str) -> Any:
    """The file as a module. It is run again if it has changed since this process last ran it."""
    path = _paths.local(given)
    name, source = f"_user_file_{path.resolve()}", path.read_bytes()
    if getattr(sys.modules.get(name), "__source__", None) != source:
        # Dataclasses look their module up while it is still running.
        module = sys.modules[name] = types.ModuleType(name)
        module.__file__ = str(path)
        # Not through importlib, whose cached bytecode misses an edit within the same second.
        exec(compile(source, path, "exec"), vars(module))
        vars(module)["__source__"] = source
    return sys.modules[name]
