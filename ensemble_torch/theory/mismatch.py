"""How far an agent's action law is from the posterior law of the best action, and what it costs.

The results are those of Qin, Wen, Lu and Van Roy, An Analysis of Ensemble Sampling (2022).
Laws are tensors, arrays or lists with actions on the last axis.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ensemble_torch import _checks


def hellinger(p: Any, q: Any) -> Tensor:
    """The squared Hellinger distance Σ (√p − √q)², from 0 to 2, which Theorem 2 sums."""
    p, q = _laws(p, q)
    return (p.sqrt() - q.sqrt()).square().sum(-1)


def kl(p: Any, q: Any) -> Tensor:
    """KL(p‖q) = Σ p log(p/q), which Lemma 4 bounds. It is infinite if q is 0 where p is not."""
    p, q = _laws(p, q)
    return (torch.xlogy(p, p) - torch.xlogy(p, q)).sum(-1)


def min_kl(p: Any, q: Any) -> Tensor:
    """min(KL(p‖q), KL(q‖p)), which Corollary 3 puts in place of `hellinger`."""
    return torch.minimum(kl(p, q), kl(q, p))


def smoothed(shares: Tensor, draws: int) -> Tensor:
    """Adds one draw, spread over all actions, so that a count of 0 gives no infinite KL."""
    return (shares * draws + 1 / shares.shape[-1]) / (draws + 1)


@dataclass(frozen=True)
class RegretSplit:
    """A step's expected regret as g + d, with the standard error of each."""

    g: Tensor
    """The part that buys information, and all that Thompson sampling pays."""
    d: Tensor
    """The part that comes from the mismatch."""
    g_error: Tensor
    d_error: Tensor


def regret_split(law: Any, rewards: Any) -> RegretSplit:
    """G and D from the proof of Theorem 2.

    `law` is the agent's (..., actions) law. `rewards` is (..., draws, actions): posterior draws
    of every action's expected reward. The errors come from the spread of ten batches of draws.
    """
    law, _ = _laws(law, law)
    rewards = torch.from_numpy(_checks.array("rewards", rewards)).to(law.device)
    if rewards.ndim < 2 or rewards.shape[-2] < 2 or rewards[..., 0, :].shape != law.shape:
        raise ValueError("rewards must be shaped like law, with an axis of draws before the last")
    batches = rewards.tensor_split(min(10, rewards.shape[-2]), -2)
    estimates = torch.stack([_g_and_d(law, batch) for batch in batches])
    return RegretSplit(*_g_and_d(law, rewards), *estimates.std(0) / math.sqrt(len(batches)))


def _g_and_d(law: Tensor, rewards: Tensor) -> Tensor:
    votes = (rewards == rewards.amax(-1, keepdim=True)).double()
    votes /= votes.sum(-1, keepdim=True)
    best = votes.mean(-2)
    mean = rewards.mean(-2)
    mean_if_best = torch.where(best > 0, (votes * rewards).mean(-2) / best, 0)
    g = (law * best).sqrt() * (mean_if_best - mean)
    d = (best.sqrt() - law.sqrt()) * (best.sqrt() * mean_if_best + law.sqrt() * mean)
    return torch.stack([g.sum(-1), d.sum(-1)])


def _laws(first: Any, second: Any) -> tuple[Tensor, Tensor]:
    device = first.device if isinstance(first, Tensor) else "cpu"
    p, q = (torch.from_numpy(_checks.array("a law", law)) for law in (first, second))
    if p.shape != q.shape or not p.ndim:
        raise ValueError(f"laws must have one shape, not {tuple(p.shape)} and {tuple(q.shape)}")
    if any((law < 0).any() or ((law.sum(-1) - 1).abs() > 1e-4).any() for law in (p, q)):
        raise ValueError("a law's chances must be at least 0 and sum to 1 over the last axis")
    return p.to(device), q.to(device)
