"""The settings of a model, which the user gives or a refit finds."""

from typing import Any, NamedTuple

from torch import Tensor

from ensemble_torch.model.tuning.exploration import Experience, Exploration
from ensemble_torch.model.tuning.posterior import Posterior
from ensemble_torch.model.tuning.priors import Prior
from ensemble_torch.model.tuning.record import Record
from ensemble_torch.model.tuning.scales import Scales, Summary


class History(NamedTuple):
    """What the refits have measured so far, and the next one extends."""

    rows: int
    summary: Summary
    record: Record
    noise_std: Tensor
    """(runs, 1): the noise of all the arms together, in reward units."""
    experience: Experience


class Solution(NamedTuple):
    """An exact last layer's posterior under new settings, from which its members are drawn."""

    draft: Any
    """The copy of the solver whose features and rows led to it."""
    posterior: Posterior
    trials: dict[str, Tensor]
    """The means under the trial priors of the hidden units, for the next refit to judge."""


class Settings(NamedTuple):
    """All that stays fixed between two refits. Given settings have only the first two."""

    noise_std: Tensor | float
    """σ in the units of the head's output: a number, or (runs, outputs)."""
    network_noise_std: Tensor | float
    """The σ that the networks under an exact last layer assume: a number, or (runs, 1)."""
    base: Tensor | float = 0.0
    """The log-odds or the log rate at an output of 0: a number, or (runs, 1, 1)."""
    scales: Scales | None = None
    """Those of the rows."""
    questions: Scales | None = None
    """Those of the inputs to `predict` and `act`, which are clipped less."""
    codes: tuple[Tensor, ...] = ()
    """The values of a question that are nevertheless clipped as a row's are."""
    prior: Prior | None = None
    """That of an exact last layer."""
    exploration: Exploration | None = None
    """The temperatures of `act`."""
    history: History | None = None
    solution: Solution | None = None
    """It is there only on the way from `find_settings` to `Solver.apply`."""
