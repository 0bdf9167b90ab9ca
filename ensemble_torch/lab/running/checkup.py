"""Holds the first runs of a simulation to the checks that an online agent makes on itself."""

import numpy as np
import torch

from ensemble_torch._arrays import Array
from ensemble_torch.agents import Agent, ModelAgent
from ensemble_torch.heads import played
from ensemble_torch.online.health import REMEDIES, Health, remedy
from ensemble_torch.simulation import Simulation
from ensemble_torch.storage.state import Stateful

TROUBLES = tuple(REMEDIES)
_CHECKED_RUNS = 16
_NOTABLE = 0.25  # The share of the checked runs that makes a trouble the agent's, and not luck's.


class Checkup(Stateful):
    def __init__(self, agent: Agent) -> None:
        self.runs = agent.runs
        self.healths = [Health(agent) for _ in range(min(agent.runs, _CHECKED_RUNS))]

    def examine(self, simulation: Simulation) -> None:
        """Is called for one step in `Health.interval`, before the agent learns its reward."""
        agent = simulation.agent
        if not (isinstance(agent, ModelAgent) and agent.model.loss.likelihood.knows_mean):
            return
        model, (row, arm) = agent.model, agent.played_row(simulation.round.x, simulation.action)
        predictions = played(model.acting.to_reward(model.acting.outputs(row)), arm)[..., 0]
        noise = torch.as_tensor(model.acting.noise_std).reshape(-1).expand(self.runs)
        figures = (part[:_CHECKED_RUNS].tolist() for part in (predictions, simulation.paid, noise))
        for health, members, reward, std in zip(self.healths, *figures, strict=True):
            health.note(reward, Health.interval)
            health.check(members, reward, model.loss.likelihood.noise_at(np.mean(members), std))
        if self.healths[0].is_between_windows:
            self._check_weights(agent)

    def verdicts(self, simulation: Simulation) -> dict[str, Array]:
        """(runs,): 1 for a run with that trouble, 0 for one without, and NaN if not checked."""
        if isinstance(simulation.agent, ModelAgent):
            self._check_weights(simulation.agent)
        verdicts = {trouble: np.full(self.runs, np.nan) for trouble in TROUBLES}
        for run, health in enumerate(self.healths):
            health.conclude()
            for trouble in TROUBLES:
                verdicts[trouble][run] = trouble in health.warned
        return verdicts

    def _check_weights(self, agent: ModelAgent) -> None:
        each_run = agent.model.solver.stepping.has_strayed().tolist()
        for health, strayed in zip(self.healths, each_run, strict=False):
            health.check_weights(strayed)


def messages(verdicts: dict[str, Array]) -> list[str]:
    lines = []
    for trouble in TROUBLES:
        found = verdicts.get(trouble, np.empty(0))
        count, checked = int(np.nansum(found)), np.isfinite(found).sum()
        if count and count >= _NOTABLE * checked:
            where = f"in {count} of the {checked} runs that were checked"
            lines.append(f"{trouble} {where}. To mend it, {remedy(trouble, user_units=True)}.")
    return lines
