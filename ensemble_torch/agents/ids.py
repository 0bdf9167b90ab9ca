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
    is how much its expected reward varies with which action is best. If a mask forbids the action
    drawn, a random member chooses among the allowed ones.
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
    (runs, members, actions), group = rewards.shape, rewards.argmax(2, keepdim=True)
    if actions > members:  # Each best action is then known by the first member that has it.
        group = (group == group.mT).byte().argmax(2, keepdim=True)
    centred, groups = rewards - rewards.mean(1, keepdim=True), min(members, actions)
    sums = rewards.new_zeros(runs, groups, actions)
    sums.scatter_add_(1, group.expand_as(rewards), centred)
    votes = rewards.new_zeros(runs, groups, 1).scatter_add_(1, group, torch.ones_like(rewards))
    return (sums.square() / votes.clamp(min=1)).sum(1) / members


def best_mixture(regret: Tensor, gain: Tensor) -> Tensor:
    """(runs, actions): the law with the least information ratio.

    An action is of no use if another has less regret and more information, which leaves few.
    """
    order = regret.argsort(dim=1, stable=True)
    gains = gain.gather(1, order)
    is_useful = gains >= gains.cummax(1).values
    count = int(is_useful.sum(1).max()) if regret.is_cpu else regret.shape[1]
    kept = order.gather(1, is_useful.byte().argsort(dim=1, descending=True, stable=True)[:, :count])
    chances = _best_pair(regret.gather(1, kept), gain.gather(1, kept))
    return chances.new_zeros(regret.shape).scatter_(1, kept, chances)


def _best_pair(regret: Tensor, gain: Tensor) -> Tensor:
    """Does `best_mixture` by trying all pairs, since two actions always suffice.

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
