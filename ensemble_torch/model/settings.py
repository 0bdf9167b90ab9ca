"""The settings of a model, which the user gives or a refit finds."""

from typing import Any, NamedTuple

from torch import Tensor

from ensemble_torch.exploration import Experience, Exploration
from ensemble_torch.model.tuning.posterior import Posterior
from ensemble_torch.model.tuning.priors import Prior
from ensemble_torch.model.tuning.record import Record
from ensemble_torch.model.tuning.scales import Scales, Summary


class History(NamedTuple):
    """The statistics that the refits have gathered so far, which the next one extends."""

    rows: int
    summary: Summary
    record: Record
    noise_std: Tensor
    """(runs, 1): the noise of all the arms together, in reward units."""
    experience: Experience


class Solution(NamedTuple):
    """An exact last layer's posterior under new settings, from which its members are drawn."""

    draft: Any
    """The copy of the solver whose features and rows gave the posterior."""
    posterior: Posterior
    trials: dict[str, Tensor]
    """The means under the hidden units' candidate priors, which the next refit scores."""


class Settings(NamedTuple):
    """All that stays fixed between two refits.

    If the user gave the noise or the prior, only the first two fields are set.
    """

    noise_std: Tensor | float
    """σ in the units of the head's output: a number, or (runs, outputs)."""
    network_noise_std: Tensor | float
    """The σ that the networks under an exact last layer assume: a number, or (runs, 1)."""
    base: Tensor | float = 0.0
    """The log-odds or the log rate at an output of 0: a number, or (runs, 1, 1)."""
    scales: Scales | None = None
    """The scales of the rows that are learned."""
    questions: Scales | None = None
    """The scales of queries, the inputs to `predict` and `act`, which are clipped less."""
    codes: tuple[Tensor, ...] = ()
    """Sentinel values, such as 99999, that are clipped in a query as they are in a learned row."""
    prior: Prior | None = None
    """The prior of an exact last layer."""
    exploration: Exploration | None = None
    """The temperatures of `act`."""
    history: History | None = None
    solution: Solution | None = None
    """The new posterior. It is set only on the way from `find_settings` to `Solver.apply`."""
    gain: float | None = None
    """Replaces the likelihood's factor on the output, in an agent that was saved with another."""
