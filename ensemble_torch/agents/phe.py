"""Perturbed-history exploration."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from ensemble_torch import _checks
from ensemble_torch.agents.base import Sampler
from ensemble_torch.agents.linear import LinearPosterior
from ensemble_torch.data import Task
from ensemble_torch.streams import Stream


class PHE(Sampler, LinearPosterior):
    """LinPHE (Kveton, Szepesvári, Ghavamzadeh and Boutilier, 2019): refit to a perturbed history.

    At each step, every past reward gains `pseudo_rewards` fresh fair coins of ±σ, and the linear
    model of those sums chooses. With σ = ½ these are the paper's coins of 0 or 1, less their mean.
    A step's cost grows with the history.

    Coins cannot explore what was never played. So each arm is first played `warm_up` times, or
    that many candidates are chosen uniformly; by default, once for each of an arm's weights.
    """

    _saved = {"past_x": "past_x", "past_arms": "past_arms"}
    _default_temperature = 1.0

    def __init__(
        self, pseudo_rewards: int = 1, warm_up: int | None = None, **settings: Any
    ) -> None:
        super().__init__(**settings)
        self.pseudo_rewards = _checks.whole("pseudo_rewards", pseudo_rewards)
        self.warm_up = None if warm_up is None else _checks.whole("warm_up", warm_up, 0)

    def setup(self) -> None:
        if self.forgetting:
            raise ValueError('this agent cannot forget; "es" and "ts" can')
        super().setup()
        shape = self.runs, 0, self.task.features
        self.past_x = torch.zeros(shape, dtype=torch.float64, device=self.device)
        self.past_arms = torch.zeros(shape[:2], dtype=torch.long, device=self.device)

    def learn(self, x: Tensor, action: Tensor, reward: Tensor) -> None:
        super().learn(x, action, reward)
        self._remember(*self.played_row(x, action))

    def learn_batch(self, played: Tensor, action: Tensor, reward: Tensor, *_: Any) -> None:
        super().learn_batch(played, action, reward)
        self._remember(played, action * (not self.task.candidates))

    def bytes_per_run(self, task: Task, steps: int) -> int:
        return super().bytes_per_run(task, steps) + 32 * steps * (task.features + (task.arms or 1))

    def _remember(self, rows: Tensor, arms: Tensor) -> None:
        """Rows are kept as they were given, since a refit may rescale the columns."""
        self.past_x = torch.cat([self.past_x, rows[..., : self.task.features]], 1)
        self.past_arms = torch.cat([self.past_arms, arms], 1)

    def _draw(self, x: Tensor, random: Stream, count: int) -> Tensor:
        is_arm = one_hot(self.past_arms, self.model.head.outputs)
        mean, root = self._head_outputs(x), self.layers.recursion.root
        scores = self.model.acting.to_reward(mean).expand(-1, count, -1)
        if self.model.count:
            shift = self._shift(x, root, self._coins(random, count), is_arm)
            scale = math.sqrt(self.pseudo_rewards)
            scores = self._tempered_draws(mean + shift, mean, lambda: scale * self._std(x))
        warm_up = root.shape[2] if self.warm_up is None else self.warm_up
        return scores.masked_fill(is_arm.sum(1, keepdim=True) < warm_up, math.inf)

    def _coins(self, random: Stream, count: int) -> Tensor:
        """(runs, count, past rows): each row's sum of coins, in units of σ."""
        heads = random.uniform(self.pseudo_rewards, self.runs, count, self.model.count) < 0.5
        return 2 * heads.sum(0, dtype=torch.float64) - self.pseudo_rewards

    def _shift(self, x: Tensor, root: Tensor, coins: Tensor, is_arm: Tensor) -> Tensor:
        """(runs, count, actions): φᵀ Σ Σₛ φₛ coinsₛ / σ, which the coins add to the scores."""
        past, rows = (
            self.layers.features(part).double()
            for part in (
                self.model.acting.embed_played(self.past_x),
                self.model.acting.embed(self.as_rows(x)),
            )
        )
        directions = (rows.unsqueeze(1) @ (root @ root.mT).double()).flatten(1, 2).mT
        coins = coins / self.model.loss.likelihood.std_of(self.past_arms)
        if self.task.candidates:
            return coins @ past @ directions
        return coins @ (past @ directions * is_arm)
