"""Agents that sample from an ensemble."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ensemble_torch import _checks, _kinds
from ensemble_torch._arrays import as_array, as_tensor, like
from ensemble_torch.agents import choice, levels
from ensemble_torch.agents.base import Sampler
from ensemble_torch.agents.model_agent import ModelAgent, NetworkAgent
from ensemble_torch.model import draws
from ensemble_torch.model.building import MEMBERS
from ensemble_torch.model.draws import Draws, Law
from ensemble_torch.streams import Stream

_LEVELS = torch.from_numpy(levels.DEVIATIONS)[:, None]


class ES(ModelAgent):
    """Ensemble sampling (Lu and Van Roy, 2017): play the best action of one random member.

    The settings are those of `EnsembleSampling`.
    """

    _saved = {"may_use_levels": "_may_use_levels"}
    transient = ("_member_draws", "retired_arms")
    retired_arms = 0
    """How many of the task's arms an `OnlineAgent` no longer chooses."""

    def __init__(
        self,
        members: int | None = None,
        *,
        prior_scale: float = 1.0,
        perturbation_scale: float = 1.0,
        perturbation: Law | str = "gaussian",
        anchors: Any = None,
        **settings: Any,
    ) -> None:
        super().__init__(**settings)
        usual = max(MEMBERS, _checks.whole("networks", self._networks or 1))
        self.members = usual if members is None else _checks.whole("members", members)
        self._may_use_levels = members is None and anchors is None
        if not callable(perturbation):
            perturbation = _kinds.find("perturbation", perturbation, draws.LAWS)
        assert not isinstance(perturbation, str)
        self._member_draws = Draws(
            perturbation=perturbation,
            perturbation_scale=_checks.number("perturbation_scale", perturbation_scale, 0),
            prior_scale=_checks.number("prior_scale", prior_scale, 0),
            given_anchors=None if anchors is None else _checks.array("anchors", anchors),
        )

    def uses_levels(self) -> bool:
        """Returns whether each arm draws a deviation of its own, by the rule in `levels`."""
        if self.members >= (self.task.arms or 0) - self.retired_arms or not self._may_use_levels:
            return False
        model, own = self.model, self._member_draws
        is_random = self.fixed_temperature != 0 and bool(own.prior_scale)
        return (
            is_random
            and bool(model.acting.count)
            and model.solver.is_exact
            and not model.user_units
        )

    def level_scores(self, x: Tensor) -> Tensor:
        """Returns the (runs, steps, levels, arms) scores for (runs, steps, features) contexts."""
        mean, std = (part[:, :, None] for part in self.model.acting.forecast(x))
        deviations = like(_LEVELS.to(self.device), x) * std
        return self._tempered_draws(mean + deviations, mean, lambda: std)

    def scores(self, x: Tensor) -> Tensor:
        if self.uses_levels():
            return ES.score_samples(self, x, self.random, 1).squeeze(1)
        member = self.random.integers(self.members, self.runs)
        if not self._is_tempered:
            return self.outputs(x, member).squeeze(1)  # It needs no mean.
        return self._tempered(self.outputs(x))[self.run, member]

    def score_samples(self, x: Tensor, random: Stream, count: int) -> Tensor:
        if not self.uses_levels():
            return self._tempered(self.outputs(x))
        drawn = levels.draw(random.numpy.random((self.runs, count, self.task.actions)))
        return self.level_scores(x[:, None])[:, 0].gather(1, torch.as_tensor(drawn).to(self.device))

    def law(self, x: Tensor, random: Stream) -> Tensor | None:
        if not self.uses_levels() or type(self).score_samples is not ES.score_samples:
            return super().law(x, random)
        scores = self.level_scores(x[:, None])[:, 0]
        share = torch.from_numpy(levels.law(as_array(scores))).to(self.device)
        return choice.with_exploration(share, self.total_exploration(), scores)

    def batch_samples(self, x: Tensor, count: int) -> Tensor:
        return self._tempered(self.model.acting.to_reward(self.batch_outputs(x)))

    def diagnostics(self, x: Tensor) -> dict[str, Tensor]:
        rewards = self.outputs(x)
        spread = rewards.var(1, correction=0).mean(1).sqrt()
        own = {"spread": spread, "disagreement": disagreement(self._tempered(rewards))}
        return super().diagnostics(x) | own

    def _draw_settings(self) -> Draws:
        return self._member_draws


class Bootstrap(NetworkAgent, ES):
    """Plays a random member. Each counts each row twice or not at all (Owen and Eckles, 2012).

    Members keep their random anchors, so this is ensemble sampling with resampled rows in place
    of perturbed rewards. Their spread follows the rewards' real noise, and not `noise_std`.
    """

    _default_temperature = 1.0

    def __init__(
        self, members: int = 10, *, perturbation: Law | str = "signs", **settings: Any
    ) -> None:
        super().__init__(members, perturbation=perturbation, **settings)
        self._member_draws = replace(self._member_draws, weigh_rows=True)


class EnsemblePlusPlus(Sampler, ModelAgent):
    """Ensemble++ (Li, Xu, Wang and Luo, 2024): play μ + Fζ, a random mixture of the members.

    Member 0 is the mean μ, and member m is μ + √M times column m of the factor F. F's update is
    that of ensemble sampling with perturbations on a sphere, less the mean's.
    """

    _default_temperature = 1.0

    def __init__(self, members: int = 10, **settings: Any) -> None:
        super().__init__(**settings)
        self.members = _checks.whole("members", members) + 1

    def setup(self) -> None:
        super().setup()
        if not self.model.head.linear:
            raise ValueError('Ensemble++ needs a linear head; its neural form is "hypermodel"')

    def _draw(self, x: Tensor, random: Stream, count: int) -> Tensor:
        mean, columns = self._head_outputs(x).tensor_split([1], 1)
        zeta = random.normal(self.runs, count, self.members - 1).to(mean.dtype)
        factor = (columns - mean) / math.sqrt(self.members - 1)
        return self._tempered_draws(mean + zeta @ factor, mean, lambda: factor.norm(2, 1, True))

    def _draw_settings(self) -> Draws:
        return Draws(perturbation=_sphere_after_the_mean, anchor=_gaussian_after_the_mean)


def _sphere_after_the_mean(random: Stream, shape: tuple[int, ...]) -> Tensor:
    return torch.constant_pad_nd(draws.sphere(random, (*shape[:-1], shape[-1] - 1)), (1, 0))


def _gaussian_after_the_mean(random: Stream, shape: tuple[int, ...]) -> Tensor:
    unit = random.normal(*shape)
    unit[:, 0] = 0
    return unit


def disagreement(scores: Tensor) -> Tensor:
    """(runs,): the share of members, in (runs, members, actions), outside the largest vote."""
    # On the CPU, NumPy finds the largest entries in half of torch's time.
    favourite = as_tensor((as_array(scores) if scores.is_cpu else scores).argmax(-1))
    votes = torch.zeros_like(scores[:, 0]).scatter_add_(
        1, favourite, torch.ones_like(scores[..., 0])
    )
    return 1 - votes.amax(1) / scores.shape[1]
