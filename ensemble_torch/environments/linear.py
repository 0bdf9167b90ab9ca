"""Linear Gaussian bandits, still or drifting."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ensemble_torch import _checks
from ensemble_torch.data import Task
from ensemble_torch.environments.base import Environment, Round
from ensemble_torch.gaussian import Gaussian


class GeneralisedLinear(Environment):
    """Each run has fixed actions and a θ, and an action's expected reward depends on aᵀθ alone."""

    transient = ("x", "round", "fixed_actions", "fixed_theta")

    def __init__(
        self,
        features: int | None = None,
        actions: Any = 100,
        prior_mean: Any = 0.0,
        prior_cov: Any = 1.0,
        theta: Any = None,
    ) -> None:
        self.fixed_actions = None
        if hasattr(actions, "__len__"):
            self.fixed_actions = torch.from_numpy(_checks.array("actions", actions))
            shape = tuple(self.fixed_actions.shape)
            if len(shape) != 2 or features not in (None, shape[1]):
                raise ValueError(f"actions must be a count or (actions, features), not {shape}")
            actions, features = shape
        features = _checks.whole("features", 10 if features is None else features)
        self.prior = Gaussian.parse(prior_mean, prior_cov, features)
        self.fixed_theta = None
        if theta is not None:
            self.fixed_theta = torch.from_numpy(_checks.array("theta", theta))
            if self.fixed_theta.shape != (features,):
                raise ValueError(f"theta must be a list of {features} numbers")
        self.task = Task(
            features,
            _checks.whole("actions", actions),
            candidates=True,
            head={"kind": "linear", "prior_mean": prior_mean, "prior_cov": prior_cov},
        )

    def setup(self) -> None:
        shape = (self.runs, self.task.features, self.task.actions)
        if self.fixed_actions is None:
            columns = self.random.normal(*shape)
            columns /= columns.square().sum(1, keepdim=True).sqrt()
        else:
            columns = self.fixed_actions.T.to(self.device).contiguous().expand(shape)
        # Scoring is quickest with each feature's values next to each other in memory.
        self.x = columns.mT
        self.prior = self.prior.to(self.device, torch.float64)
        if self.fixed_theta is None:
            self.theta = self._draw_theta()
        else:
            self.theta = self.fixed_theta.to(self.device).repeat(self.runs, 1)
        self.round = self._round()

    def next_round(self) -> Round:
        return self.round

    def _draw_theta(self) -> Tensor:
        return self.prior.draw(self.random.normal(self.runs, self.task.features))

    def _round(self) -> Round:
        return Round(self.x, (self.theta[:, None] @ self.x.mT)[:, 0])


class Linear(GeneralisedLinear):
    """Action a pays aᵀθ + N(0, noise_std²), with θ drawn from N(prior_mean, prior_cov).

    `actions` is a count, for actions that each run draws on the unit sphere, or an
    (actions, features) matrix. A fixed `theta` gives frequentist regret. After `setup`,
    `x` is (runs, actions, features) and `theta` is (runs, features).
    """

    def __init__(
        self,
        features: int | None = None,
        actions: Any = 100,
        noise_std: float = 1.0,
        prior_mean: Any = 0.0,
        prior_cov: Any = 1.0,
        theta: Any = None,
    ) -> None:
        super().__init__(features, actions, prior_mean, prior_cov, theta)
        self.noise_std = _checks.positive("noise_std", noise_std)
        self.task = replace(self.task, noise_std=self.noise_std)


class Drifting(Linear):
    """A linear bandit whose θ wanders, and has the prior as its law at every step.

    θ's correlation with its past falls to a half in `half_life` steps.
    """

    def __init__(self, half_life: float = 500, **settings: Any) -> None:
        super().__init__(**settings)
        self.persistence = 0.5 ** (1 / _checks.positive("half_life", half_life))

    def next_round(self) -> Round:
        current, mean = self._round(), self.prior.mean
        renewal = math.sqrt(1 - self.persistence**2) * (self._draw_theta() - mean)
        self.theta = mean + self.persistence * (self.theta - mean) + renewal
        return current
