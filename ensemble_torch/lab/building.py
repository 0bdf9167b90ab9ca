"""Builds the environment and the agents that an experiment describes."""

import json
from functools import lru_cache
from pathlib import Path

from ensemble_torch import _kinds
from ensemble_torch.agents.base import Agent
from ensemble_torch.agents.kinds import build_agent
from ensemble_torch.environments import Environment
from ensemble_torch.environments.kinds import KINDS
from ensemble_torch.lab.experiment import Experiment

# Named by module, so that pandas loads only for a table.
_TABLE_KINDS = {
    "table": "ensemble_torch.lab.tables:TableEnvironment",
    "risky-mushroom": "ensemble_torch.lab.tables:RiskyMushroomEnvironment",
}


def environment(experiment: Experiment) -> Environment:
    """Unstarted and shared, so that a process reads a table once for all its jobs."""
    table = table_path(experiment)
    return _environment(json.dumps(experiment.environment), table and table.stat().st_mtime_ns)


def agent(experiment: Experiment, name: str) -> Agent:
    return build_agent(experiment.agents[name], environment(experiment).task)


def table_path(experiment: Experiment) -> Path | None:
    path = experiment.environment.get("path")
    return Path(path) if isinstance(path, str) and Path(path).is_file() else None


def forget() -> None:
    _environment.cache_clear()


@lru_cache(maxsize=1)
def _environment(spec: str, modified: int | None) -> Environment:
    kind, settings = _kinds.split(json.loads(spec))
    make = _kinds.find("environment kind", kind, KINDS | _TABLE_KINDS)
    if isinstance(make, str):
        make = _kinds.find("environment kind", make, {})
    built = _kinds.create("environment", make, settings)
    if not isinstance(built, Environment):
        raise ValueError(f"{kind} is not an Environment")
    return built
