"""Variance-based information-directed sampling."""

from typing import Any

import torch
from torch import Tensor

from ensemble_torch import _checks
from ensemble_torch.agents.known_law import KnownLawAgent
from ensemble_torch.agents.model_agent import ModelAgent
from ensemble_torch.data import Task


class IDS(KnownLawAgent, ModelAgent):
    """Information-directed sampling (Russo and Van Roy, 2018), with members as posterior draws.

    It plays the law π with the least (πᵀΔ)² / πᵀv, where Δ is each action's expected regret and v
    is how much its expected reward varies with which action is best. A step costs actions². If a
    mask forbids the action drawn, a random member chooses among the allowed ones.
    """

    _default_temperature = 1.0

    def __init__(self, members: int = 100, **settings: Any) -> None:
        super().__init__(**settings)
        self.members = _checks.whole("members", members, 2)

    def bytes_per_run(self, task: Task, steps: int) -> int:
        return super().bytes_per_run(task, steps) + 64 * task.actions**2

    def _policy(self, x: Tensor) -> tuple[Tensor, Tensor]:
        rewards = self._tempered(self.outputs(x))
        return best_mixture(expected_regret(rewards), information(rewards)), rewards


def expected_regret(rewards: Tensor) -> Tensor:
    """(runs, actions): Δ(a) = E[max R − R(a)], over (runs, members, actions) rewards."""
    return (rewards.amax(2, keepdim=True) - rewards).mean(1)


def information(rewards: Tensor) -> Tensor:
    """(runs, actions): v(a) = Var(E[R(a) | A*]), where A* is a member's best action."""
    best = rewards.argmax(2, keepdim=True)
    centred = rewards - rewards.mean(1, keepdim=True)
    runs, members, actions = rewards.shape
    sums = rewards.new_zeros(runs, actions, actions).scatter_add_(
        1, best.expand_as(rewards), centred
    )
    votes = rewards.new_zeros(runs, actions, 1).scatter_add_(1, best, torch.ones_like(rewards))
    return (sums.square() / votes.clamp(min=1)).sum(1) / members


def best_mixture(regret: Tensor, gain: Tensor) -> Tensor:
    """(runs, actions): the law with the least information ratio. Two actions always suffice.

    For a pair (i, j), the ratio is convex in i's chance q, and stationary at
    q = Δⱼ / (Δᵢ − Δⱼ) − 2 vⱼ / (vᵢ − vⱼ). The pairs (i, i) are the single actions.
    """
    regret_j, gain_j = regret.unsqueeze(1), gain.unsqueeze(1)
    extra_regret, extra_gain = regret.unsqueeze(2) - regret_j, gain.unsqueeze(2) - gain_j
    q = (regret_j / extra_regret - 2 * gain_j / extra_gain).nan_to_num_(0).clamp_(0, 1)
    ratio = regret_j.addcmul(q, extra_regret).square_() / gain_j.addcmul(q, extra_gain)
    ratio.nan_to_num_(0)  # 0 / 0 is an action that every member finds best.
    # Tied pairs share evenly: by convexity, their mixture is as good as each.
    least = (ratio == ratio.amin((1, 2), keepdim=True)).double()
    q *= least
    chances = q.sum(2) + (least - q).sum(1)
    return chances / chances.sum(1, keepdim=True)
