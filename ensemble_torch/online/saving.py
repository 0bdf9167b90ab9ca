"""Writes a saved agent: the settings that build it again, and the state to put back."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ensemble_torch import _kinds, agents
from ensemble_torch.heads import Head
from ensemble_torch.heads.kinds import KINDS as HEADS
from ensemble_torch.heads.wrapper import Wrapper
from ensemble_torch.model.solvers.kinds import KINDS as SOLVERS
from ensemble_torch.storage import files, state, trees

VERSION = 5
PARTS = ("head", "solver", "perturbation", "likelihood", "optimizer")
"""The settings that may be the user's own code. A file holds none, so `load` asks for them."""
_LONGEST_LIST = 100


class _UsersCode(Exception):
    pass


def write(
    path: files.Place,
    agent: agents.Agent,
    online: dict[str, Any] | None,
    encoding: Any,
    saved: state.Fields,
) -> None:
    """Writes an agent's settings and its `saved` state to a path or a binary file.

    `online` holds an `OnlineAgent`'s own arguments, and is None for `EnsembleSampling`.
    """
    tree, tensors = trees.encode(saved, "state")
    kind = next((name for name in agents.__all__ if getattr(agents, name) is type(agent)), None)
    # A user's own agent is passed whole to `load`, with its settings.
    settings: dict[str, Any] = settings_of(agent) if kind else {"seed": agent.streams.seed}
    if settings.get("optimizer") is None:  # In the file, None stands for the user's code.
        settings.pop("optimizer", None)
    for name, value in settings.items():
        try:
            settings[name] = _describe(value, f"settings.{name}", tensors)
        except _UsersCode:
            if name not in PARTS:
                raise ValueError(f"cannot save the setting {name} = {value!r}") from None
            settings[name] = None
    header = {name: settings.pop(name) for name in PARTS if name in settings} | {
        "agent": kind,
        "online": _describe(online, "online", tensors),
        "shapes": shapes(agent),
        "sizes": _sizes(agent),
        "user_units": isinstance(agent, agents.ModelAgent) and agent.model.user_units,
        "settings": settings,
        "encoding": None if encoding is None else encoding.to_dict(),
        "state": tree,
    }
    files.write(path, "agent", VERSION, header, tensors)


def settings_of(agent: agents.Agent) -> dict[str, Any]:
    """Returns a started agent's arguments, with the defaults that it took."""
    settings = _kinds.settings_of(agent) | {"seed": agent.streams.seed}
    if isinstance(agent, agents.ModelAgent):
        settings |= {"head": agent.model.head, "solver": agent.solver_setting()}
        settings["dtype"] = str(agent.model.dtype).removeprefix("torch.")
    return settings


def shapes(agent: agents.Agent) -> dict[str, Any]:
    """Returns the features, the arms and the weights' shapes, which a loaded agent must match."""
    priors = agent.model.head.priors() if isinstance(agent, agents.ModelAgent) else {}
    weights = {name: list(prior.mean.shape) for name, prior in priors.items()}
    return {"features": agent.task.features, "arms": agent.task.arms, "weights": weights}


def _sizes(agent: agents.Agent) -> dict[str, int] | None:
    """Returns the numbers of members and networks, whose defaults a later release may change."""
    if not isinstance(agent, agents.ModelAgent):
        return None
    return {"members": agent.model.members, "networks": agent.model.networks}


def names_code(setting: Any) -> bool:
    """Returns whether a setting, or one in it, has the form "file.py:name" or "module:name"."""
    if isinstance(setting, dict):
        return any(names_code(nested) for nested in setting.values())
    return isinstance(setting, str) and ":" in setting


def _describe(value: Any, key: str, tensors: dict[str, Tensor]) -> Any:
    """Converts a setting to JSON. Arrays go into `tensors`, since a header's size is limited."""
    if isinstance(value, _kinds.Described):
        value = _kind_and_settings(value)
    if isinstance(value, Mapping):
        return {name: _describe(item, f"{key}.{name}", tensors) for name, item in value.items()}
    if isinstance(value, np.ndarray | list | tuple | range):
        array = np.asarray(value)
        if array.size <= _LONGEST_LIST:
            return array.tolist()
        tensors[key] = torch.from_numpy(array.astype(np.float64, order="C"))
        return {"array": key}
    if names_code(value) or not (value is None or isinstance(value, int | float | str)):
        raise _UsersCode
    return value


def _kind_and_settings(part: _kinds.Described) -> dict[str, Any]:
    """Describes a head or a solver, with its defaults, so that a later release may change those."""
    kinds: dict[str, type] = {**HEADS, **SOLVERS}
    kind = next((name for name, cls in kinds.items() if type(part) is cls), None)
    if kind is None:
        raise _UsersCode
    inner = {"head": part.inner} if isinstance(part, Wrapper) else {}
    settings = {"kind": kind, **_kinds.settings_of(part), **inner}
    if isinstance(part, Head) and part.traits.arm_names:  # The agent's state has the names.
        settings["arms"] = len(part.traits.arm_names)
    return settings
