"""An experiment's settings, and the TOML files that hold them."""

import datetime
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ensemble_torch import _checks, _paths
from ensemble_torch._paths import PathLike
from ensemble_torch.agents import Agent
from ensemble_torch.environments import Environment
from ensemble_torch.online.agent import OnlineAgent

Spec = Any
"""A table of a "kind" and its settings or, from Python, the object itself."""
MAX_NAME_LENGTH = 60
MAX_STEPS = 10**10
MAX_FILE_BYTES = 10**7
_CODE_SETTINGS: tuple[str, ...] = ("kind", "head", "solver", "perturbation", "factory", "backbone")
_CODE_SETTINGS += ("likelihood", "optimizer")
"""The settings whose value may be "file.py:name"."""


@dataclass(frozen=True)
class Experiment:
    """The keys of an experiment file. Environments and agents check their own settings."""

    steps: int = 1000
    runs: int = 10
    seed: int = 0
    delay: int = 0
    device: str = "cpu"
    mismatch: bool = False
    bounds: bool = False
    calibration: bool = False
    environment: Spec = field(default_factory=dict)
    agents: dict[str, Spec] = field(default_factory=dict)
    sweep: dict[str, list[Any]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if _checks.whole("steps", self.steps) > MAX_STEPS:
            raise ValueError(f"steps is {self.steps:,}, and the limit is {MAX_STEPS:,}")
        _checks.whole("runs", self.runs)
        _checks.whole("seed", self.seed, 0)
        _checks.whole("delay", self.delay, 0)
        if not re.fullmatch(r"cuda(:\d+)?", str(self.device)):  # It may be another machine's.
            _checks.choice("device", self.device, ["cpu", "cuda", "cuda:N"])
        _checks.flag("mismatch", self.mismatch)
        _checks.flag("bounds", self.bounds)
        _checks.flag("calibration", self.calibration)
        is_swept = not self.sweep.keys().isdisjoint(["environment", "environment.kind"])
        if not (isinstance(self.environment, Environment) or (is_swept and self.environment == {})):
            _require_table("environment", self.environment)
        _check_agents(self.agents)


def load(
    source: PathLike | Mapping[str, Any], overrides: Mapping[str, Any] | None = None
) -> Experiment:
    """From a TOML file or a mapping of the same shape, with every path made absolute."""
    if isinstance(source, Mapping):
        settings, base = source, Path()
    else:
        settings, base = _read(path := _paths.local(source)), path.parent
    settings = {**settings, **(overrides or {})}
    for key in settings:
        _checks.choice("experiment key", key, [key.name for key in fields(Experiment)])
    sweep = settings.get("sweep", {})
    if not isinstance(sweep, Mapping):
        raise ValueError('sweep must be a table, with lines such as "agents.es.members" = [3, 10]')
    settings["sweep"] = flatten(sweep)
    for key in settings["sweep"].keys() & (overrides or {}).keys():
        raise ValueError(f"the experiment sweeps {key}, so it cannot also be overridden")
    return Experiment(**_resolve(settings, base))


def flatten(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested tables as one, with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        nested = isinstance(value, Mapping)
        flat |= flatten(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value}
    return flat


@contextmanager
def blame(place: str) -> Iterator[None]:
    """Says in which part of an experiment a setting was refused."""
    try:
        yield
    except (ValueError, TypeError, RuntimeError, OverflowError, MemoryError) as error:
        reason = str(error)
        if asked := re.search(r"tried to allocate (\d+) bytes", reason):
            reason = f"this would need over {int(asked[1]) / 1e9:,.1f} GB of memory, too much here"
        raise ValueError(f"{place}: {reason}" if place else reason) from error


def _read(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"{path} is too large: the limit is {MAX_FILE_BYTES:,} bytes")
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ValueError(f"{path} is not valid TOML: {error}") from error


def _resolve(value: Any, base: Path, key: str = "") -> Any:
    """A copy made of JSON values and any objects, with the paths in it taken from `base`."""
    if isinstance(value, Mapping):
        return {str(name): _resolve(item, base, str(name)) for name, item in value.items()}
    if isinstance(value, np.ndarray | np.generic | Tensor):
        return _resolve(value.tolist(), base, key)
    if isinstance(value, list | tuple | range):
        return [_resolve(item, base, key) for item in value]
    if isinstance(value, str | os.PathLike):
        text, setting = os.fspath(value), key.rsplit(".", 1)[-1]
        names_a_class = setting in _CODE_SETTINGS and ".py:" in text
        if setting == "path" or names_a_class:
            return os.path.abspath(base / _paths.local(text))
        return text
    if isinstance(value, datetime.date | datetime.time):
        raise ValueError(f"{key} must be a number, text, true, false or a list, not {value!r}")
    return str(value) if isinstance(value, torch.device) else value


def _require_table(name: str, value: Any) -> None:
    if not isinstance(value, dict) or not value:
        raise ValueError(f'an experiment needs the table [{name}], with a line kind = "..."')


def _check_agents(agents: Any) -> None:
    _require_table("agents.NAME", agents)
    for name, spec in agents.items():
        if not isinstance(spec, dict | Agent | OnlineAgent):
            raise ValueError(f"each agent is a table, [agents.NAME]; found {name} = {spec!r}")
        if not name.strip() or not name.isprintable() or len(name) > MAX_NAME_LENGTH:
            raise ValueError(
                f"an agent's name is 1 to {MAX_NAME_LENGTH} printable characters, not {name!r}"
            )
    # Some file systems would give two such agents one folder.
    if len({name.casefold() for name in agents}) < len(agents):
        raise ValueError("agents' names must differ by more than letter case")
