"""Converts a saved agent of format version 3, which kept a temperature for each arm."""

from typing import Any

import torch
from torch import Tensor

from ensemble_torch import agents
from ensemble_torch.model.tuning.exploration import Experience
from ensemble_torch.model.tuning.record import Record
from ensemble_torch.storage.state import Fields


def settings(header: dict[str, Any]) -> dict[str, Any]:
    """Up to version 3, a baseline that was given no temperature chose its own."""
    saved: dict[str, Any] = header["settings"]
    kind = getattr(agents, str(header["agent"]), None)
    if getattr(kind, "_has_temperature", False) and saved.get("temperature") is None:
        return saved | {"temperature": "auto"}
    return saved


def migrate(old: Fields) -> Fields:
    """The old state in today's form."""
    model = old["agent"].get("model")
    if isinstance(model, Fields) and isinstance(tuner := model.get("tuner"), Fields):
        del tuner["arm_temperatures"]
        tuner["experience"] = experience(Record(*tuner["record"]), tuner.pop("temperature"))
    return old


def experience(record: Record, temperature: Tensor) -> Experience:
    """An estimate from the record and the (runs, 1) temperature, which was 0.7 / ∛parameters."""
    parameters = ((0.7 / temperature) ** 3).clamp(min=1)
    total = record.plays.minimum(parameters).sum(1, keepdim=True).clamp(min=1)
    span = record.high.amax(1, keepdim=True) - record.low.amin(1, keepdim=True)
    surprise = torch.where(span > 0, record.errors.sum(1, keepdim=True) / span**2, 0)
    return Experience(parameters, total / record.plays.sum(1, keepdim=True).clamp(min=1), surprise)
