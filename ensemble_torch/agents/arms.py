"""The classical agents for independent arms."""

import math
from typing import Any

import torch
from torch import Tensor

from ensemble_torch import _checks, _kinds
from ensemble_torch.agents.base import Agent
from ensemble_torch.agents.choice import vote_share
from ensemble_torch.agents.conjugate import PAIRS
from ensemble_torch.data import Task
from ensemble_torch.streams import Stream


class _ConjugateAgent(Agent):
    """Keeps each arm's exact posterior in `belief`, (runs, arms, size)."""

    def __init__(self, prior: Any = None) -> None:
        self.prior = None if prior is None else _checks.array("prior", prior).tolist()

    def setup(self) -> None:
        kind, known = _kinds.split(_family(self.task))
        self.pair = PAIRS[kind](self.prior, self.device, **known)
        self.belief = self.pair.prior.repeat(self.runs, self.task.actions, 1)

    def learn(self, x: Tensor, action: Tensor, reward: Tensor) -> None:
        evidence = self.pair.evidence(action, reward)[:, None]
        self.belief.scatter_add_(1, action[:, None, None].expand_as(evidence), evidence)


class ConjugateTS(_ConjugateAgent):
    """Thompson sampling with the conjugate prior of the arms' reward family.

    `prior` lists that prior's parameters, which all arms share. Beta and Gamma draws are made on
    the host, so on a GPU every family but the Gaussian mean waits for the device once a step.
    """

    def scores(self, x: Tensor) -> Tensor:
        return self.pair.draw(self.belief, self.random)


class FollowTheLeader(_ConjugateAgent):
    """Plays the best posterior mean. It can settle on a worse arm, so its regret is linear."""

    def scores(self, x: Tensor) -> Tensor:
        return self.pair.mean(self.belief)

    def law(self, x: Tensor, random: Stream) -> Tensor:
        return vote_share(self.scores(x)[:, None])


class UCB1(Agent):
    """Plays each arm once, then the best mean + √(2 log t / pulls) after t rewards.

    From Auer, Cesa-Bianchi and Fischer (2002). The bonus suits rewards in [0, 1].
    """

    def setup(self) -> None:
        _family(self.task)
        shape = (self.runs, self.task.actions)
        self.pulls = torch.zeros(shape, dtype=torch.float64, device=self.device)
        self.totals = torch.zeros_like(self.pulls)
        self.seen = 0

    def scores(self, x: Tensor) -> Tensor:
        bonus = (2 * math.log(max(self.seen, 1)) / self.pulls).sqrt()
        return torch.where(self.pulls > 0, self.totals / self.pulls + bonus, math.inf)

    def learn(self, x: Tensor, action: Tensor, reward: Tensor) -> None:
        self.pulls.scatter_add_(1, action[:, None], torch.ones_like(reward)[:, None])
        self.totals.scatter_add_(1, action[:, None], reward[:, None])
        self.seen += 1

    def law(self, x: Tensor, random: Stream) -> Tensor:
        return vote_share(self.scores(x)[:, None])


def _family(task: Task) -> dict[str, Any]:
    if task.conjugate is None:
        raise ValueError(f"this agent plays independent arms only: {', '.join(PAIRS)}")
    return task.conjugate
