"""How much memory a run needs, and whether the machine has it."""

from ensemble_torch._memory import require
from ensemble_torch.agents.base import Agent
from ensemble_torch.agents.model_agent import ModelAgent
from ensemble_torch.data import Task
from ensemble_torch.environments import Environment
from ensemble_torch.lab.experiments.experiment import Experiment


def bytes_per_run(
    experiment: Experiment, environment: Environment, agent: Agent, device: str
) -> int:
    """An upper bound. Raises ValueError if even one run would not fit."""
    needed = environment.bytes_per_run() * (1 + min(experiment.delay, experiment.steps))
    # An agent makes its own estimate by building one run, which must be safe to try.
    require("one run", needed + _least_bytes(agent, environment.task), device)
    needed += agent.bytes_per_run(agent.own_task or environment.task, experiment.steps)
    require("one run", needed, device)
    return needed


def _least_bytes(agent: Agent, task: Task) -> int:
    """The members' scores and first weights."""
    members = agent.members if isinstance(agent, ModelAgent) else 0
    return members * (24 * task.actions + 32 * task.features)
