"""Measures an agent's mismatch while it plays, without changing the play."""

import torch
from torch import Tensor

from ensemble_torch.agents import ES
from ensemble_torch.environments import Environment, Linear
from ensemble_torch.simulation import Simulation
from ensemble_torch.storage.state import Stateful
from ensemble_torch.streams import Streams
from ensemble_torch.theory.mismatch import hellinger, kl, smoothed
from ensemble_torch.theory.posterior import RewardLaw

POSTERIOR_DRAWS = 2000


class MismatchMonitor(Stateful):
    """Compares an agent's action law with the exact posterior law of the best action.

    The posterior has every reward paid so far, whether or not the agent has seen it. Its law comes
    from `draws` draws, which adds about (plausible actions − 1) / (4 draws) to the Hellinger
    mismatch and twice that to the KL. The floors carry the same error.
    """

    @staticmethod
    def applies(environment: Environment) -> bool:
        """Whether θ is drawn once from a Gaussian prior. A subclass may do otherwise."""
        return type(environment) is Linear and environment.fixed_theta is None

    def __init__(self, simulation: Simulation, streams: Streams) -> None:
        environment, agent = simulation.environment, simulation.agent
        if not (isinstance(environment, Linear) and self.applies(environment)):
            raise ValueError("mismatch needs a linear environment with no drift and no fixed theta")
        self.prior = RewardLaw.of_prior(environment.x, environment.prior)
        self.pulls = torch.zeros_like(self.prior.mean)
        self.totals = torch.zeros_like(self.pulls)
        self.random = streams.open("mismatch")
        self.members = agent.members if isinstance(agent, ES) else 0
        # More draws than members, so that the estimate's error stays below the floor.
        self.draws = max(POSTERIOR_DRAWS, 4 * self.members)

    def observe(self, simulation: Simulation) -> None:
        """Takes in the step that was just played."""
        action, paid = simulation.action[:, None], simulation.paid[:, None]
        self.pulls.scatter_add_(1, action, torch.ones_like(paid))
        self.totals.scatter_add_(1, action, paid)

    def measure(self, simulation: Simulation) -> dict[str, Tensor]:
        """(runs,) mismatches for the coming step; none if the agent's law is not known.

        A floor is the mismatch of as many true posterior draws as the ensemble has members.
        """
        environment = simulation.environment
        assert isinstance(environment, Linear)
        law = simulation.agent.shortcut("law")(environment.x, self.random)
        if law is None:
            return {}
        posterior = self.prior.given(self.pulls, self.totals, environment.noise_std)
        best = posterior.best_action_law(self.draws, self.random)
        laws = {"": law}
        if self.members:
            laws["_floor"] = posterior.best_action_law(self.members, self.random)
        figures = {}
        for suffix, law in laws.items():
            figures[f"hellinger{suffix}"] = hellinger(law, best)
            figures[f"kl{suffix}"] = kl(law, smoothed(best, self.draws))
        return figures
