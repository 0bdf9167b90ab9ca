"""The saved agent's file: settings that build it again, and the state to put back."""

import json
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch

from ensemble_torch import _checks, _kinds
from ensemble_torch.ensemble import Ensemble
from ensemble_torch.heads import Head
from ensemble_torch.heads import kinds as head_kinds
from ensemble_torch.solvers import kinds as solver_kinds
from ensemble_torch.storage import files, state

_VERSION = 1
_Agent = TypeVar("_Agent", bound=state.Stateful)


def write(
    path: files.PathLike,
    agent: state.Stateful,
    model: Ensemble,
    settings: dict[str, Any],
    encoding: Any,
) -> None:
    tree, tensors = state.capture(agent)
    header = {
        "head": _describe(model.head, head_kinds.KINDS),
        "solver": _describe(model.solver, solver_kinds.KINDS),
        "shapes": _shapes(model.head),
        "settings": settings,
        "encoding": None if encoding is None else encoding.to_dict(),
        "state": tree,
    }
    files.write(path, "agent", _VERSION, header, tensors)


def read(
    path: files.PathLike,
    make: Callable[..., _Agent],
    device: torch.device,
    head: Head | None,
    solver: _kinds.Spec,
) -> _Agent:
    header, tensors = files.read(path, "agent", _VERSION)
    for name, given in [("head", head), ("solver", solver)]:
        if header[name] is None and given is None:
            raise ValueError(f"{path} was saved with your own {name}: pass load a {name}= like it")
        if header[name] is not None and given is not None:
            raise ValueError(f"{path} has a built-in {name}, which load builds: leave {name}= out")
    if header["head"] is not None:
        if _names_code(header["head"]):
            raise ValueError(f"{path} names code as its head, which a saved agent never does")
        head = head_kinds.build_head(header["head"])
    if header["solver"] is not None:
        _checks.choice("solver", header["solver"]["kind"], solver_kinds.KINDS)
        solver = header["solver"]
    encoding = None
    if header["encoding"] is not None:
        from ensemble_torch.tables.encoding import TableEncoding  # It loads pandas.

        encoding = TableEncoding.from_dict(header["encoding"])
    agent: Any = make(head, solver=solver, device=device, encoding=encoding, **header["settings"])
    model = agent._model
    if model.head.per_arm and model.head.arms and header["shapes"]["arms"]:
        model.add_arms(max(0, header["shapes"]["arms"] - model.head.arms))
    if _shapes(model.head) != header["shapes"]:
        raise ValueError(f"{path} was saved with a head of another shape: {header['shapes']}")
    state.restore(agent, header["state"], tensors, device)
    return agent


def _describe(part: _kinds.Described, kinds: Mapping[str, type]) -> dict[str, Any] | None:
    """The kind and settings of a built-in head or solver; None if it takes the user's code."""
    kind = next((name for name, cls in kinds.items() if type(part) is cls), None)
    # Defaults are written out, so that a later release may change them.
    defaults = {name: setting.default for name, setting in _kinds.parameters(type(part)).items()}
    try:
        text = json.dumps(defaults | part.arguments(), default=lambda value: value.tolist())
    except AttributeError:
        return None
    settings = json.loads(text)
    return None if kind is None or _names_code(settings) else {"kind": kind, **settings}


def _names_code(setting: Any) -> bool:
    """Whether a setting, or one nested in it, has the form "file.py:name" or "module:name"."""
    if isinstance(setting, dict):
        return any(_names_code(nested) for nested in setting.values())
    return isinstance(setting, str) and ":" in setting


def _shapes(head: Head) -> dict[str, Any]:
    weights = {name: list(prior.mean.shape) for name, prior in head.priors().items()}
    return {"features": head.features, "arms": head.arms, "weights": weights}
