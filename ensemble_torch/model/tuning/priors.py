"""The last layer's prior variances, which maximise the evidence."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ensemble_torch.model.tuning.condensed import Condensed
from ensemble_torch.model.tuning.constants import Constants
from ensemble_torch.model.tuning.posterior import Posterior, inverse_root

INTERCEPT, INPUTS, HIDDEN = range(3)
"""The groups of features. All the weights of one have the same variance."""


class Prior(NamedTuple):
    """The variances that each group's own and shared weights add to the output: (runs, groups)."""

    own: Tensor
    shared: Tensor

    def with_hidden(self, variance: Tensor) -> "Prior":
        return Prior(*(torch.cat([part[:, :HIDDEN], variance], 1) for part in self))

    def repeated(self, times: int) -> "Prior":
        return Prior(*(part.repeat_interleave(times, 0) for part in self))


def groups_of(data: Condensed, hidden: int) -> Tensor:
    """Returns a (width, groups) matrix with a 1 in each feature's group."""
    groups = data.mean.new_zeros(data.mean.shape[1], 3)
    # Slices are filled on the device, whereas setting one element would wait for it.
    groups[:hidden, HIDDEN] = groups[hidden:-1, INPUTS] = groups[-1:, INTERCEPT] = 1
    return groups


def posterior(data: Condensed, prior: Prior, groups: Tensor, standouts: Any = None) -> Posterior:
    """Returns the posterior under this prior. A group's variance is split among its features.

    `standouts` are extra variances for the last features, as `find_prior` gives them.
    """
    own, shared = ((part / _sizes(data, groups)) @ groups.T for part in prior)
    extra: Any = 0.0
    if standouts is not None:
        extra = standouts.repeat_interleave(len(own) // len(standouts), 0)
        extra = torch.constant_pad_nd(extra, (len(groups) - standouts.shape[2], 0))
        shared, extra = shared + extra[:, -1], extra[:, :-1]
    # With one output nothing is shared, and rows between refits must reach all the variance.
    return Posterior(data, own, shared if data.outputs > 1 else 1e-12 * own, extra)


def find_prior(
    data: Condensed, prior: Prior, groups: Tensor, noise: Tensor, constants: Constants
) -> tuple[Prior, Tensor]:
    """Estimates the prior variances of the intercept and the inputs, by MacKay's updates.

    Each variance becomes its weights' sum of squares over their effective number. `noise` is the
    (runs, 1) pooled variance. `data` must be without the hidden units, which were fitted to these
    very rows, and would take the credit for what the inputs explain.

    Returns:
        The prior, and the extra variance of each weight that stands out from its group, as (runs,
        outputs + 1, width) with the shared weights last.
    """
    sizes = _sizes(data, groups)

    def updated(weights: Tensor, learned: Tensor, guess: Tensor | float) -> Tensor:
        squares, count = weights.square().sum((1, 3)) @ groups, learned.sum(1) @ groups
        return ((sizes * squares)[:, :HIDDEN] + guess) / (count[:, :HIDDEN] + 1)

    guess = torch.cat([noise * v for v in constants.first_variances], 1) * sizes[:, :HIDDEN]
    for _ in range(constants.updates):
        found = posterior(data, prior, groups)
        (epsilon, mu), (learned, shared_learned) = found.mean(), found.learned()
        own = updated(epsilon, learned, guess)
        shared = updated(mu, shared_learned, constants.deviations**-2)
        prior = Prior(own, shared).with_hidden(prior.own[:, HIDDEN:])
    pairs = (epsilon, mu), (found.own, found.shared)
    weights, variances = (torch.cat(pair, 1)[..., 0] for pair in pairs)
    shares = torch.cat([learned, shared_learned], 1)
    count = (data.outputs + 1) * (data.spread > 1e-6).sum(1)[:, None, None]  # Of those that vary.
    odds = constants.standouts / count.clamp(min=1).to(noise.dtype)
    return prior, _standouts(weights, variances, shares, noise.unsqueeze(2), odds, constants)


def _standouts(
    weights: Tensor,
    variances: Tensor,
    learned: Tensor,
    noise: Tensor,
    odds: Tensor,
    constants: Constants,
) -> Tensor:
    """Gives the prior heavy tails, so that one winner among many equal arms is not shrunk away.

    A weight either has its group's variance or, at these prior `odds`, the one that would best
    explain it alone (Tipping and Faul, 2003). This returns the difference, times the chance of the
    second. The noise may have heavy tails too, so a few rows are no proof however far out they lie.
    """
    learned = learned.clamp(1e-12, 1 - 1e-12)
    squared_z = (weights.square() / (variances * learned)).clamp(min=1)
    rows = (noise / variances * learned / (1 - learned)).clamp(min=1)
    evidence = (rows * ((squared_z - 1) / rows).log1p() - squared_z.log()) / 2
    chance = torch.sigmoid(evidence + odds.log())
    # The limit is the rewards' whole variance, which a weight that is hardly seen would exceed.
    return chance * (variances * (squared_z - 1) / learned).clamp(max=constants.deviations**-2)


def allow_for_noisy_arms(prior: Prior, pooled: Tensor, own: Tensor, constants: Constants) -> Prior:
    """Widens the slopes' prior where some arms' (runs, outputs) noise exceeds the `pooled` noise.

    That excess may be an effect of the inputs that is not yet known. Without this, an arm that
    always pays the same would prove that no arm depends on them. The excess is squared,
    so that one which is due to chance soon counts for nothing.
    """
    excess = constants.unexplained * ((own - pooled).square() / own).mean(1, keepdim=True)
    return prior._replace(own=prior.own + torch.constant_pad_nd(excess, (INPUTS, 1)))


def main_directions(x: Tensor, start: Tensor) -> Tensor:
    """Approximates the principal directions of (runs, rows, width) inputs, by subspace iteration.

    It takes two rounds from `start`, which like the result is (runs, width, count).

    Like the columns, the directions are then put on one scale, unless they vary less than one
    column does. Otherwise the few largest would decide the prior for all.
    """
    for _ in range(2):
        start = torch.linalg.qr(x.mT @ (x @ start) + 1e-6 * start).Q
    scores = (x @ start).double()
    one_column = torch.eye(start.shape[2], dtype=scores.dtype, device=x.device)
    return start @ inverse_root(scores.mT @ scores / x.shape[1] + one_column).to(x.dtype)


def _sizes(data: Condensed, groups: Tensor) -> Tensor:
    """Returns the mean squared length of each group's features, as (runs, groups).

    It has a floor, since a group may not have varied.
    """
    return (data.spread @ groups).clamp(min=0.003)
