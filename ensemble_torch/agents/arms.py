"""The classical agents for independent arms."""

import math
from typing import Any

import torch
from torch import Tensor

from ensemble_torch import _checks, _kinds
from ensemble_torch.agents.base import Agent, Sampler, only_sample
from ensemble_torch.agents.conjugate import PAIRS
from ensemble_torch.streams import Stream


class ArmsAgent(Agent):
    """An agent for independent arms, which ignores the context."""

    def setup(self) -> None:
        if self.task.conjugate is None:
            raise ValueError(f"this agent plays independent arms only: {', '.join(PAIRS)}")


class _ConjugateAgent(ArmsAgent):
    """Keeps each arm's exact posterior in `belief`, (runs, arms, size)."""

    _saved = {"posterior": "belief"}
    transient = ("pair",)

    def __init__(self, prior: Any = None) -> None:
        self.prior = None if prior is None else _checks.array("prior", prior).tolist()

    def setup(self) -> None:
        super().setup()
        kind, known = _kinds.split(self.task.conjugate or {})
        given = {"prior": self.prior, "device": self.device}
        make = PAIRS[_checks.choice("reward family", kind, PAIRS)]
        self.pair = _kinds.create("reward family", make, known | given)
        self.belief = self.pair.prior.repeat(self.runs, self.task.actions, 1)

    def learn(self, x: Tensor, action: Tensor, reward: Tensor) -> None:
        evidence = self.pair.evidence(action, reward)[:, None]
        self.belief.scatter_add_(1, action[:, None, None].expand_as(evidence), evidence)

    def batch_estimates(self, x: Tensor, count: int) -> Tensor:
        return self.pair.mean(self.belief).unsqueeze(1).expand(-1, x.shape[1], -1)

    def reward_bounds(self) -> tuple[float, float]:
        return self.pair.bounds


class ConjugateTS(Sampler, _ConjugateAgent):
    """Thompson sampling with the conjugate prior of the arms' reward family.

    `prior` lists that prior's parameters, which all arms share. Beta and Gamma draws are made on
    the host, so on a GPU every family but the Gaussian mean waits for the device once a step.
    """

    def _draw(self, x: Tensor, random: Stream, count: int) -> Tensor:
        return self.pair.draw(self.belief.unsqueeze(1).expand(-1, count, -1, -1), random)


class FollowTheLeader(_ConjugateAgent):
    """Plays the best posterior mean. It can settle on a worse arm, so its regret is linear."""

    def scores(self, x: Tensor) -> Tensor:
        return self.pair.mean(self.belief)

    score_samples = only_sample


class UCB1(ArmsAgent):
    """Plays each arm once, then the best mean + √(2 log t / pulls) after t rewards.

    From Auer, Cesa-Bianchi and Fischer (2002). The bonus suits rewards in [0, 1].
    """

    _saved = {"pulls": "pulls", "totals": "totals", "count": "seen"}

    def setup(self) -> None:
        super().setup()
        shape = (self.runs, self.task.actions)
        self.pulls = torch.zeros(shape, dtype=torch.float64, device=self.device)
        self.totals = torch.zeros_like(self.pulls)
        self.seen = 0

    def scores(self, x: Tensor) -> Tensor:
        bonus = (2 * math.log(max(self.seen, 1)) / self.pulls).sqrt()
        return torch.where(self.pulls > 0, self.totals / self.pulls + bonus, math.inf)

    score_samples = only_sample

    def learn(self, x: Tensor, action: Tensor, reward: Tensor) -> None:
        self.pulls.scatter_add_(1, action[:, None], torch.ones_like(reward)[:, None])
        self.totals.scatter_add_(1, action[:, None], reward[:, None])
        self.seen += 1

    def batch_estimates(self, x: Tensor, count: int) -> Tensor:
        means = torch.where(self.pulls > 0, self.totals / self.pulls, -math.inf)
        return means.unsqueeze(1).expand(-1, x.shape[1], -1)
