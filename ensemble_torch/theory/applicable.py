"""Which bounds hold for an agent in an environment, and their curves."""

import copy
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from ensemble_torch.agents import ES, UCB1, Agent, ConjugateTS, LinearTS, ModelAgent
from ensemble_torch.environments import Bernoulli, Environment, Linear
from ensemble_torch.environments.arms import Arms
from ensemble_torch.heads import LinearHead
from ensemble_torch.model.draws import Draws
from ensemble_torch.model.likelihoods import KnownNoise
from ensemble_torch.solvers import ClosedForm, Newton
from ensemble_torch.streams import Streams
from ensemble_torch.theory import arm_bounds, linear_bounds
from ensemble_torch.theory.monitor import MismatchMonitor

Curve = NDArray[np.float64]
Steps = NDArray[np.int64]

ACTION_SETS = 20


def bounds(
    environment: Environment, agent: Agent, steps: Steps, hellinger: Curve | None, delay: int
) -> dict[str, Curve]:
    """The bounds whose assumptions hold, at rising `steps` from 1, for an unstarted pair.

    `hellinger` is the mean measured mismatch at those steps, or NaN. `delay` is the simulation's:
    only Theorem 2 allows one, since the mismatch then includes its cost.
    """
    if isinstance(environment, Arms) and not delay:
        return _arm_curves(environment, agent, steps)
    if isinstance(environment, Linear) and MismatchMonitor.applies(environment):
        return _linear_curves(environment, agent, steps, hellinger, delay)
    return {}


def problem_constants(environment: Linear) -> linear_bounds.Constants:
    """For the environment's actions or, if each run draws its own, a fixed sample of such sets."""
    sample = copy.copy(environment)
    sample.start(ACTION_SETS if environment.fixed_actions is None else 1, Streams(0))
    root = sample.prior.root()
    return linear_bounds.constants(sample.x, sample.prior.mean, root @ root.T, sample.noise_std)


def every_step(steps: Steps, hellinger: Curve) -> Curve:
    """The mismatch after 0, ..., steps[-1] − 1 observations, from measurements on a schedule.

    Between two measurements it is taken as the larger, which assumes no peak between them. Before
    the first and after the last it is 2, the most that it can be.
    """
    measured = np.isfinite(hellinger)
    when, values = steps[measured], np.pad(hellinger[measured], 1, constant_values=2)
    times = np.arange(steps[-1])
    before, after = np.searchsorted(when, times, "right"), np.searchsorted(when, times) + 1
    return np.maximum(values[before], values[after])


def _arm_curves(environment: Arms, agent: Agent, steps: Steps) -> dict[str, Curve]:
    # Rounding can leave a categorical arm's mean just outside the range of its rewards.
    means, (least, most) = environment.means.clip(0, 1), environment.reward_range
    if type(agent) is UCB1 and least >= 0 and most <= 1:
        return {"regret_bound_ucb1": _along(steps, arm_bounds.ucb1_bound, means)}
    flat_prior = type(agent) is ConjugateTS and agent.prior in (None, [1, 1])
    if flat_prior and type(environment) is Bernoulli and len(means) == 2:
        return {"regret_bound_two_arm_ts": _along(steps, arm_bounds.two_arm_bound, means)}
    return {}


def _linear_curves(
    environment: Linear, agent: Agent, steps: Steps, hellinger: Curve | None, delay: int
) -> dict[str, Curve]:
    exact = not delay and _is_exact(environment, agent, int(steps[-1]))
    if not exact and hellinger is None:
        return {}
    problem, curves = problem_constants(environment), {}
    thompson = _along(steps, linear_bounds.thompson_term, problem)
    if exact and isinstance(agent, ES):
        extra = _along(steps, linear_bounds.ensemble_term, problem, agent.members)
        curves["regret_bound_theorem_1"] = thompson + extra
        lemma = _along(steps, linear_bounds.kl_bound, problem.actions, agent.members)
        curves["kl_bound_lemma_4"] = lemma
    if exact and isinstance(agent, LinearTS):
        # Its mismatch is 0. A measurement would show only Monte Carlo error.
        curves["regret_bound_theorem_2"] = thompson
    elif hellinger is not None:
        roots = np.sqrt(every_step(steps, hellinger))
        curves["regret_bound_theorem_2"] = thompson + problem.eta * roots.cumsum()[steps - 1]
    return curves


def _is_exact(environment: Linear, agent: Agent, steps: int) -> bool:
    """Whether this is the paper's ensemble or Thompson sampling, with the true prior and noise."""
    if not isinstance(agent, ModelAgent) or type(agent) not in (ES, LinearTS):
        return False
    model = agent.make_model(environment.task, 1, Streams(0))
    head, solver, likelihood, truth = (
        model.head,
        model.solver,
        model.loss.likelihood,
        environment.prior,
    )
    draws = model.loss.randomness.draws
    return (
        (type(solver) is ClosedForm or (type(solver) is Newton and solver.capacity >= steps))
        and not agent.forgetting
        and (type(agent) is LinearTS or (draws.given_anchors is None and draws == Draws()))
        and type(likelihood) is KnownNoise
        and float(likelihood.std) == environment.noise_std
        and agent.fixed_temperature in (None, 1)
        and type(head) is LinearHead
        and not head.bias
        and torch.allclose(head.prior.mean, truth.mean, rtol=1e-9, atol=0)
        and torch.allclose(head.prior.root(), truth.root(), rtol=1e-9, atol=0)
    )


def _along(steps: Steps, bound: Callable[..., float], *settings: object) -> Curve:
    return np.array([bound(*settings, step) for step in steps.tolist()])
