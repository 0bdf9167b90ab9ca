"""Bounds for linear Gaussian bandits, with K actions in d dimensions, T steps and M members.

All are from Qin, Wen, Lu and Van Roy, An Analysis of Ensemble Sampling (2022), and bound Bayesian
regret. `actions` is (K, d), or (sets, K, d) for a sample of random action sets. Constants are then
root mean squares over the sets, which keeps every bound valid by the Cauchy–Schwarz inequality.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ensemble_torch import _checks
from ensemble_torch.gaussian import Gaussian
from ensemble_torch.streams import Stream, Streams
from ensemble_torch.theory.posterior import RewardLaw

DRAWS = 100_000


@dataclass(frozen=True)
class Constants:
    """What the bounds need of a problem. η and H(A*) are Monte Carlo estimates, with errors."""

    actions: int
    features: int
    iota: float
    kappa: float
    eta: float
    eta_error: float
    entropy: float
    entropy_error: float


@dataclass(frozen=True)
class RegretBound(Constants):
    """Thompson sampling's bound, plus a term for the mismatch."""

    thompson_term: float
    mismatch_term: float

    @property
    def total(self) -> float:
        return self.thompson_term + self.mismatch_term


def ensemble_bound(
    actions: Any, prior_mean: Any, prior_cov: Any, noise_std: float, members: int, steps: int
) -> RegretBound:
    """Theorem 1: ensemble sampling's regret is at most ι √(d T H) + κ T √(K log(6TM) / M).

    With each maximum over the actions a, ι = √(2 (max aᵀΣ₀a + σ²)) and
    κ = 2 √((4 log K + 5) max aᵀΣ₀a + max (aᵀμ₀)² + σ²). H is the prior entropy of the best action.
    """
    members, steps = _checks.whole("members", members), _checks.whole("steps", steps)
    problem = constants(actions, prior_mean, prior_cov, noise_std)
    terms = thompson_term(problem, steps), ensemble_term(problem, members, steps)
    return RegretBound(**vars(problem), thompson_term=terms[0], mismatch_term=terms[1])


def mismatch_bound(
    actions: Any, prior_mean: Any, prior_cov: Any, noise_std: float, mismatch: Any
) -> RegretBound:
    """Theorem 2: any agent's regret is at most ι √(d T H) + η Σ √mismatch[t].

    Here η = 2 √(E[max (aᵀθ)²] + σ²), which is at most κ. `mismatch` is (T,): the expected
    `hellinger` before each step. With the expected `min_kl` instead, this is Corollary 3.
    """
    mismatch = _checks.array("mismatch", mismatch)
    if mismatch.ndim != 1 or (mismatch < 0).any():
        raise ValueError("mismatch must be a list with one number, at least 0, for each step")
    problem = constants(actions, prior_mean, prior_cov, noise_std)
    terms = thompson_term(problem, len(mismatch)), problem.eta * float(np.sqrt(mismatch).sum())
    return RegretBound(**vars(problem), thompson_term=terms[0], mismatch_term=terms[1])


def kl_bound(actions: int, members: int, steps: int) -> float:
    """Lemma 4: after t steps, the votes' expected KL is at most K log(6(t + 1)M) / M."""
    actions, members, steps = _counts(actions, members, steps)
    return actions * math.log(6 * (steps + 1) * members) / members


def sanov_bound(actions: int, members: int, steps: int, epsilon: float) -> float:
    """Lemma 4's Sanov step: P(KL > ε) ≤ (t + 1)^K (M + 1)^K exp(−Mε), here capped at 1."""
    actions, members, steps = _counts(actions, members, steps)
    tail = members * _checks.number("epsilon", epsilon, 0)
    return math.exp(min(0, actions * math.log((steps + 1) * (members + 1)) - tail))


def thompson_term(problem: Constants, steps: int) -> float:
    """ι √(d T H(A*)), the first term of Theorems 1 and 2."""
    return problem.iota * math.sqrt(problem.features * steps * problem.entropy)


def ensemble_term(problem: Constants, members: int, steps: int) -> float:
    """κ T √(K log(6TM) / M), the second term of Theorem 1."""
    if steps == 0:
        return 0.0
    return problem.kappa * steps * math.sqrt(kl_bound(problem.actions, members, steps - 1))


def matching_members(problem: Constants, steps: int) -> int | None:
    """The smallest M whose term in Theorem 1 is no more than Thompson sampling's, if any."""
    allowed, members = thompson_term(problem, steps), 1
    if allowed == 0:
        return None
    # The term is √(slowly growing / M), so this climbs to the answer from below.
    while (excess := ensemble_term(problem, members, steps) / allowed) > 1:
        members = max(members + 1, int(members * excess**2))
    return members


def constants(actions: Any, prior_mean: Any, prior_cov: Any, noise_std: float) -> Constants:
    """The same problem always gives the same estimates."""
    sets = torch.from_numpy(_checks.array("actions", actions))
    if sets.ndim not in (2, 3) or not sets.numel():
        raise ValueError(f"actions must be (actions, features), not {tuple(sets.shape)}")
    count, features = sets.shape[-2:]
    sets = sets.reshape(-1, count, features)
    prior = RewardLaw.of_prior(sets, Gaussian.parse(prior_mean, prior_cov, features))
    noise_std = _checks.positive("noise_std", noise_std)
    random = Streams(0).open("bounds")
    draws = max(DRAWS // len(sets), 1000)
    return Constants(
        count,
        features,
        iota(prior, noise_std),
        kappa(prior, noise_std),
        *eta(prior, noise_std, draws, random),
        *entropy(prior, draws, random),
    )


def iota(prior: RewardLaw, noise_std: float) -> float:
    """ι = √(2 (max aᵀΣ₀a + σ²)), of Theorems 1 and 2."""
    return math.sqrt(2 * (_largest_variance(prior) + noise_std**2))


def kappa(prior: RewardLaw, noise_std: float) -> float:
    """κ = 2 √((4 log K + 5) max aᵀΣ₀a + max (aᵀμ₀)² + σ²), of Theorem 1."""
    spread = (4 * math.log(prior.mean.shape[1]) + 5) * _largest_variance(prior)
    return 2 * math.sqrt(spread + float(prior.mean.square().amax(1).mean()) + noise_std**2)


def eta(prior: RewardLaw, noise_std: float, draws: int, random: Stream) -> tuple[float, float]:
    """η = 2 √(E[max (aᵀθ)²] + σ²), of Theorem 2, and its standard error."""
    peaks = torch.cat([piece.square().amax(-1) for piece in prior.draw(draws, random)], 1).numpy()
    value = 2 * math.sqrt(peaks.mean() + noise_std**2)
    return value, 2 / value * _error(peaks.mean(1), peaks.var(1) / draws)


def entropy(prior: RewardLaw, draws: int, random: Stream) -> tuple[float, float]:
    """H(A*) under the prior, and its standard error plus its bias of about (K − 1) / 2 draws."""
    law = prior.best_action_law(draws, random)
    values = torch.special.entr(law).sum(1)
    surprise = -law.log().nan_to_num(neginf=0)
    variances = (law * (surprise - values[:, None]).square()).sum(1) / draws
    bias = (law.shape[1] - 1) / (2 * draws)
    return float(values.mean()), _error(values.numpy(), variances.numpy()) + bias


def _error(estimates: NDArray[np.float64], variances: NDArray[np.float64]) -> float:
    """The standard error of the mean of (sets,) estimates. Among several, their spread has it."""
    return math.sqrt(
        variances[0] if len(estimates) == 1 else estimates.var(ddof=1) / len(estimates)
    )


def _largest_variance(prior: RewardLaw) -> float:
    return float(prior.root.square().sum(-1).amax(1).mean())


def _counts(actions: int, members: int, steps: int) -> tuple[int, int, int]:
    whole = _checks.whole
    return whole("actions", actions), whole("members", members), whole("steps", steps, 0)
