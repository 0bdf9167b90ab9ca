"""Applies the agent's rule for exploring to an ensemble's scores."""

import math

import torch
from torch import Tensor

from ensemble_torch import exploration
from ensemble_torch.exploration import Experience, Exploration, Played, Rewards, Rule
from ensemble_torch.nn.evidence import Estimates
from ensemble_torch.nn.units import Targets

_RULE, _TINY = Rule(), 1e-12


def tempered(scores: Tensor, rule: Exploration | None) -> Tensor:
    """Returns mean + temperature × (member − mean) for (..., members, actions) scores.

    With no rule, all the actions tie. A score of −∞, which masks an action, stays as it is.
    """
    given = scores.detach().cpu().double()
    finite = given.nan_to_num(0, 0, 0)[None]
    result = 0 * finite if rule is None else exploration.explored(finite, rule, _RULE)
    result = result[0].where(given.isfinite(), given)
    return result.to(torch.promote_types(scores.dtype, torch.float32)).to(scores.device)


def for_rewards(found: Estimates, own: Targets, noise: float) -> Exploration | None:
    """Returns the rule for scores in the targets' units, or None until two targets have differed.

    `own` has (columns,) float64 tensors, and `noise` is a variance. The loss is not told which arm
    was played, so all the actions share their statistics, as an agent's candidates do.
    """
    least, most = own.least.min().view(1, 1), own.most.max().view(1, 1)
    if not least < most:
        return None
    (leverage, ratio), rows, one = found.shares, max(1.0, found.rows), torch.ones_like(least)
    mean, repeats = own.centre.mean().clamp(least, most), one * own.ties.mean().sqrt()
    rewards = Rewards(least, most, mean, most, repeats)
    parameters = max(1.0, rows * leverage / len(own.centre))  # For each arm.
    experience = Experience(
        one * parameters, one * max(ratio, _TINY), rows * noise / rewards.span**2
    )
    played = Played(one * rows, least, most)
    return exploration.find_exploration(experience, played, rewards, one * noise, _RULE)


def for_parameters(found: Estimates) -> Exploration:
    """Returns the rule for scores that an nll takes, such as log-odds, which have no ceiling."""
    usual = _RULE.usual_temperature(max(1.0, found.rows * found.shares[0]))
    parts = usual, max(found.shares[1], _TINY), 0, 0, 0, math.inf
    return Exploration(*torch.tensor(parts, dtype=torch.float64, device="cpu").view(-1, 1, 1))
