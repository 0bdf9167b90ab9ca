"""What an experiment shows of the theory: the mismatch as it runs, and the bounds that apply."""

import copy
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ensemble_torch._state import Stateful
from ensemble_torch.agents import ES, UCB1, Agent, ConjugateTS
from ensemble_torch.environments import Bernoulli, Environment, Linear
from ensemble_torch.environments.arms import Arms
from ensemble_torch.heads import LinearHead
from ensemble_torch.likelihoods import KnownNoise
from ensemble_torch.simulation import Simulation
from ensemble_torch.solvers import ClosedForm, Newton
from ensemble_torch.streams import Streams
from ensemble_torch.theory import arm_bounds, linear_bounds
from ensemble_torch.theory.mismatch import hellinger, kl, smoothed
from ensemble_torch.theory.posterior import RewardLaw

Curve = NDArray[np.float64]

POSTERIOR_DRAWS = 2000
ACTION_SETS = 20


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
        law = simulation.agent.law(environment.x, self.random)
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


def bounds(
    environment: Environment,
    agent: Agent,
    steps: NDArray[np.int64],
    hellinger: Curve | None = None,
    delay: int = 0,
) -> dict[str, Curve]:
    """The bounds whose assumptions hold, at rising `steps` from 1, for an unstarted pair.

    `hellinger` is the mean measured mismatch at those steps, or NaN. `delay` is the simulation's:
    only Theorem 2 allows one, since the mismatch then includes its cost.
    """

    def along(bound: Callable[[int], float]) -> Curve:
        return np.array([bound(step) for step in steps.tolist()])

    curves = {}
    if isinstance(environment, Arms) and not delay:
        means, (least, most) = environment.means.clip(0, 1), environment.reward_range
        if type(agent) is UCB1 and least >= 0 and most <= 1:
            curves["regret_bound_ucb1"] = along(lambda t: arm_bounds.ucb1_bound(means, t))
        flat_prior = type(agent) is ConjugateTS and agent.prior in (None, [1, 1])
        if flat_prior and type(environment) is Bernoulli and len(means) == 2:
            curves["regret_bound_two_arm_ts"] = along(lambda t: arm_bounds.two_arm_bound(means, t))
    if not (isinstance(environment, Linear) and MismatchMonitor.applies(environment)):
        return curves
    members = 0 if delay else _exact_members(environment, agent, int(steps[-1]))
    if not members and hellinger is None:
        return curves
    problem = problem_constants(environment)
    thompson = along(lambda t: linear_bounds.thompson_term(problem, t))
    if members:
        extra = along(lambda t: linear_bounds.ensemble_term(problem, members, t))
        curves["regret_bound_theorem_1"] = thompson + extra
        count = problem.actions
        curves["kl_bound_lemma_4"] = along(lambda t: linear_bounds.kl_bound(count, members, t))
    if hellinger is not None:
        roots = np.sqrt(every_step(steps, hellinger))
        curves["regret_bound_theorem_2"] = thompson + problem.eta * roots.cumsum()[steps - 1]
    return curves


def every_step(steps: NDArray[np.int64], hellinger: Curve) -> Curve:
    """The mismatch after 0, ..., steps[-1] − 1 observations, from measurements on a schedule.

    Between two measurements it is taken as the larger, which assumes no peak between them. Before
    the first and after the last it is 2, the most that it can be.
    """
    measured = np.isfinite(hellinger)
    when, values = steps[measured], np.pad(hellinger[measured], 1, constant_values=2)
    times = np.arange(steps[-1])
    before, after = np.searchsorted(when, times, "right"), np.searchsorted(when, times) + 1
    return np.maximum(values[before], values[after])


def problem_constants(environment: Linear) -> linear_bounds.Constants:
    """For the environment's actions or, if each run draws its own, a fixed sample of such sets."""
    sample = copy.copy(environment)
    sample.start(ACTION_SETS if environment.fixed_actions is None else 1, Streams(0))
    root = sample.prior.root()
    return linear_bounds.constants(sample.x, sample.prior.mean, root @ root.T, sample.noise_std)


def _exact_members(environment: Linear, agent: Agent, steps: int) -> int:
    """M if the agent is the paper's ensemble sampling with the true prior and noise, else 0."""
    if type(agent) is not ES:
        return 0
    model = agent.make_model(environment.task, 1, Streams(0))
    head, solver, likelihood, truth = model.head, model.solver, model.likelihood, environment.prior
    exact = (
        (type(solver) is ClosedForm or (type(solver) is Newton and solver.capacity >= steps))
        and not agent.forgetting
        and type(likelihood) is KnownNoise
        and likelihood.std == environment.noise_std
        and type(head) is LinearHead
        and not head.bias
        and torch.allclose(head.prior.mean, truth.mean, rtol=1e-9, atol=0)
        and torch.allclose(head.prior.root(), truth.root(), rtol=1e-9, atol=0)
    )
    return agent.members if exact else 0
