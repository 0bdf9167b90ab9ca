"""The settings of a model, which the user gives or a refit finds. They hold only data."""

from typing import NamedTuple

from torch import Tensor

from ensemble_torch.exploration import Experience
from ensemble_torch.model.tuning.priors import Prior
from ensemble_torch.model.tuning.record import Record
from ensemble_torch.model.tuning.scales import Scales, Summary


class Noise(NamedTuple):
    """The likelihood's settings."""

    std: Tensor | float
    """σ in the units of the head's output: a number, or (runs, outputs)."""
    network_std: Tensor | float
    """The σ that the networks under an exact last layer assume: a number, or (runs, 1)."""
    base: Tensor | float = 0.0
    """The log-odds or the log rate at an output of 0: a number, or (runs, 1, 1)."""
    gain: float | None = None
    """Replaces the likelihood's factor on the output, in an agent that was saved with another."""


class History(NamedTuple):
    """The statistics that the refits have gathered so far, which the next one extends."""

    rows: int
    summary: Summary
    record: Record
    noise_std: Tensor
    """(runs, 1): the noise of all the arms together, in reward units."""
    experience: Experience


class Given(NamedTuple):
    """The settings of a model in the user's units, which never change."""

    noise: Noise


class Found(NamedTuple):
    """The settings that the latest refit found, which stay fixed until the next."""

    noise: Noise
    scales: Scales
    prior: Prior
    """The prior of an exact last layer."""
    history: History


Settings = Given | Found
