"""The default with one mechanism taken out. `--agents` can name these."""

from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from agents import DEFAULT, Entry
from torch import Tensor

from ensemble_torch.model import noise, rewards, standardizer
from ensemble_torch.solvers import last_layer, prior_choice
from ensemble_torch.solvers.readout import Readout


def _without(owner: Any, **replacements: Any) -> Entry:
    return Entry([DEFAULT], patch=lambda: mock.patch.multiple(owner, **replacements))


def _mean_of_rows(seen: rewards.RewardSummary) -> Tensor:
    return seen.total.sum(1, keepdim=True) / seen.plays.sum(1, keepdim=True)


def _repeating(draw: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Every refit makes the same draws, so that a member keeps its luck for good."""

    def repeat(readout: Readout, *given: Tensor) -> Tensor:
        stream = readout.loss.randomness.anchor_stream
        position, drawn = stream.position(), draw(readout, *given)
        stream.rewind(position)
        return drawn

    return repeat


ABLATIONS = {
    "one-prior": _without(prior_choice, HIDDEN_VARIANCES=(2.0,), INPUT_VARIANCES=(0.3,)),
    "no-inputs": _without(last_layer, MOST_INPUTS=0),
    "no-redraws": _without(Readout, _draw_afresh=_repeating(Readout._draw_afresh)),
    "full-spread": _without(noise, spread=torch.ones_like),
    "no-neglect": _without(noise, NEGLECT=0.0),
    "pooled-noise": _without(noise, arm_deviation=lambda errors, rows, pooled: pooled),
    "no-prize-floor": _without(rewards, PRIZE=0.0),
    "no-clipping": _without(rewards, _FEWEST_TO_CLIP=torch.inf),
    "plain-columns": _without(standardizer, _WILD=1e100),
    "plain-offset": _without(rewards.RewardSummary, mean_of_arms=_mean_of_rows),
    "plain-intercept": _without(
        prior_choice, intercept_ridge=lambda mean: torch.diag_embed((mean == 1).double())
    ),
}
