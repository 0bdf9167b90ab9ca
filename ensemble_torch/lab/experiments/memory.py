"""How much memory a run needs, and whether the machine has it."""

import math
import os
from contextlib import suppress
from pathlib import Path

import torch

from ensemble_torch import _kinds
from ensemble_torch.agents.base import Agent
from ensemble_torch.agents.model_agent import ModelAgent
from ensemble_torch.data import Task
from ensemble_torch.environments import Environment
from ensemble_torch.lab.experiments.experiment import Experiment


def bytes_per_run(experiment: Experiment, environment: Environment, agent: Agent) -> int:
    """A rough count. Raises ValueError if even one run would not fit."""
    needed = environment.bytes_per_run() * (1 + min(experiment.delay, experiment.steps))
    # An agent makes its own estimate by building one run, which must be safe to try.
    require("one run", needed + _least_bytes(agent, environment.task), experiment.device)
    needed += agent.bytes_per_run(environment.task, experiment.steps)
    require("one run", needed, experiment.device)
    return needed


def require(what: str, needed: int, device: str) -> None:
    if needed > (total := _total(device)):
        raise ValueError(
            f"{what} would need about {needed / 1e9:,.1f} GB of memory, "
            f"and this machine's {device} has {total / 1e9:,.1f} GB"
        )


def _least_bytes(agent: Agent, task: Task) -> int:
    """The members' scores and first weights, and the covariances of a closed-form model."""
    if not isinstance(agent, ModelAgent):
        return 0
    least = agent.members * (24 * task.actions + 32 * task.features)
    head = _kind(agent.head) or _kind(task.head) or "linear"
    if head == "linear" and _kind(agent.solver) in (None, "closed-form"):
        least += 32 * (task.arms or 1) * task.features**2 * (agent.likelihood == "gaussian")
    return least


def _kind(spec: _kinds.Spec) -> object:
    return spec.get("kind") if isinstance(spec, dict) else spec


def _total(device: str) -> float:
    if device != "cpu":
        return torch.cuda.get_device_properties(device).total_memory
    total = math.inf
    if hasattr(os, "sysconf"):
        total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with suppress(OSError, ValueError):  # A container's limit, where it has one.
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total
