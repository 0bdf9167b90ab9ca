"""Converts a saved agent of format version 3, which kept a temperature for each arm."""

from typing import Any

import torch
from torch import Tensor

from ensemble_torch import agents
from ensemble_torch.exploration import Experience
from ensemble_torch.model.settings import Found, Given, History, Noise, Settings
from ensemble_torch.model.tuning.priors import Prior
from ensemble_torch.model.tuning.record import Record
from ensemble_torch.model.tuning.scales import Scales, Summary
from ensemble_torch.storage.state import Fields


def settings(header: dict[str, Any]) -> dict[str, Any]:
    """Returns the agent's settings. A baseline that was given no temperature had "auto"."""
    saved: dict[str, Any] = header["settings"]
    kind = getattr(agents, str(header["agent"]), None)
    if getattr(kind, "_has_temperature", False) and saved.get("temperature") is None:
        return saved | {"temperature": "auto"}
    return saved


def migrate(old: Fields, agent: agents.Agent) -> Fields:
    """Gathers the settings, which lay with the model's parts. `agent` is new, and like the old."""
    if old["inputs"]["arms"]:
        old["inputs"]["arms"]["freed"] = 0
    if not isinstance(agent, agents.ModelAgent):
        return old
    model = old["agent"]["model"]
    solver, tuner = model["solver"], model.pop("tuner")
    _update_solvers(solver)
    likelihood, networks = model.pop("likelihood"), solver.pop("network_likelihood", {})
    solver.pop("factor_likelihood", None)
    std, loss = likelihood.get("std", 1.0), agent.model.loss
    gain = loss.constants.log_gain if loss.likelihood.family else None
    new: Settings = Given(Noise(std, networks.get("std", std), likelihood.get("base", 0.0), gain))
    if tuner is not None:
        solver |= {"unseen_rows": tuner["unseen"], "former_weights": tuner["former"]}
        record, summary = Record(*tuner["record"]), Summary(*tuner["summary"])
        known = summary, record, tuner["noise"], experience(record, tuner["temperature"])
        history = History(model["count"] - unseen_rows(solver), *known)
        scales = Scales(*model["scaler"].pop("scales"))
        new = Found(new.noise, scales, Prior(*tuner["prior"]), history)
    model["settings"] = new
    return old


def unseen_rows(solver: Fields) -> int:
    """Counts the rows that a saved solver has learned since its last refit."""
    return rows[1].shape[1] if (rows := solver["unseen_rows"]["rows"]) else 0


def _update_solvers(solver: Any) -> None:
    """Gives a solver, and any that it holds, the fields that they lacked."""
    if isinstance(solver, Fields) and "held_rows" in solver:
        for part in solver.values():
            _update_solvers(part)
        solver |= {"unseen_rows": Fields(rows=()), "former_weights": {}}
        if solver.get("optimizers"):
            solver["optimizers"]["window"] = (0, 0, 0.0)


def experience(record: Record, temperature: Tensor) -> Experience:
    """Estimates the `Experience` from the (runs, 1) temperature, which was 0.7 / ∛parameters."""
    parameters = ((0.7 / temperature) ** 3).clamp(min=1)
    total = record.plays.minimum(parameters).sum(1, keepdim=True).clamp(min=1)
    span = record.high.amax(1, keepdim=True) - record.low.amin(1, keepdim=True)
    surprise = torch.where(span > 0, record.errors.sum(1, keepdim=True) / span**2, 0)
    return Experience(parameters, total / record.plays.sum(1, keepdim=True).clamp(min=1), surprise)
