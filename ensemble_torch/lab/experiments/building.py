"""Builds the environment and the agents that an experiment describes."""

import json
from collections.abc import Iterable
from typing import Any

from ensemble_torch import _checks, _kinds
from ensemble_torch.agents.base import Agent
from ensemble_torch.agents.kinds import KINDS as AGENT_KINDS
from ensemble_torch.agents.kinds import build_agent
from ensemble_torch.environments import Environment
from ensemble_torch.environments.kinds import KINDS
from ensemble_torch.lab.experiments.describing import described
from ensemble_torch.lab.experiments.experiment import Experiment
from ensemble_torch.online import description
from ensemble_torch.online.agent import OnlineAgent
from ensemble_torch.streams import Streams

# Named by module, so that pandas loads only for a table.
_TABLE_KINDS = {
    "table": "ensemble_torch.lab.tables:TableEnvironment",
    "reward-table": "ensemble_torch.lab.tables:RewardTableEnvironment",
    "risky-mushroom": "ensemble_torch.lab.tables:RiskyMushroomEnvironment",
}
_latest: dict[str, Environment] = {}
_command = ""


def environment(experiment: Experiment) -> Environment:
    """Unstarted and shared, so that a process reads a table once for all its jobs."""
    spec = experiment.environment
    if isinstance(spec, Environment):
        return spec
    if (key := json.dumps(described(spec))) not in _latest:
        _latest.clear()
        _latest[key] = _environment(spec)
    return _latest[key]


def agent(experiment: Experiment, name: str) -> Agent:
    spec = experiment.agents[name]
    if isinstance(spec, OnlineAgent):
        return spec._fresh_agent(environment(experiment).task)
    if isinstance(spec, Agent):
        return spec
    _require_kind(spec.get("kind"), AGENT_KINDS)
    built = build_agent(spec, environment(experiment).task)
    if not isinstance(built, Agent):
        raise ValueError(f"{spec['kind']} is not an Agent")
    return built


def settings(experiment: Experiment, name: str) -> dict[str, Any]:
    """What one agent's result depends on, with the defaults that the file left out."""
    spec = _with_defaults(described(experiment.agents[name]), agent(experiment, name))
    played = _with_defaults(described(experiment.environment), environment(experiment))
    shared = {key: getattr(experiment, key) for key in ("steps", "runs", "seed", "delay")}
    return {"agent": {"name": name} | spec, "environment": played} | shared


def resolved(experiment: Experiment, name: str) -> dict[str, str]:
    """The head, the solver and the temperature that an agent takes on this problem."""
    task = environment(experiment).task
    return description.resolved(agent(experiment, name)._started_copy(task, 1, Streams(0)))


def streams(experiment: Experiment, chunk: int) -> Streams:
    """The random streams of a chunk of runs. The first chunk has those that `simulate` uses."""
    root = Streams(experiment.seed, _checks.device(experiment.device))
    return root.branch(f"chunk {chunk}") if chunk else root


def serve(command: str) -> None:
    """Drops what was built for another command, since its table or its code may have changed."""
    global _command
    if command != _command:
        _command = command
        _latest.clear()


def _require_kind(kind: object, kinds: Iterable[str]) -> None:
    if kind is None:
        raise ValueError(f'add a line kind = "..."; choose from: {", ".join(kinds)}')


def _with_defaults(spec: dict[str, Any], built: object) -> dict[str, Any]:
    if not type(built).__module__.startswith("ensemble_torch."):
        return spec  # A user's class may set what its base class has defaults for.
    defaults = {key: p.default for key, p in _kinds.parameters(type(built)).items()}
    return {k: v for k, v in defaults.items() if isinstance(v, int | float | str)} | spec


def _environment(spec: dict[str, Any]) -> Environment:
    kind, settings = _kinds.split(spec)
    _require_kind(kind, KINDS | _TABLE_KINDS)
    make = _kinds.find("environment kind", kind, KINDS | _TABLE_KINDS)
    if isinstance(make, str):
        make = _kinds.find("environment kind", make, {})
    built = _kinds.create("environment", make, settings)
    if not isinstance(built, Environment):
        raise ValueError(f"{kind} is not an Environment")
    return built
