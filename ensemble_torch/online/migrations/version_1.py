"""Brings a saved agent of format version 1 near enough to version 2 for that one's conversion.

Version 1 held every attribute under its own name.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ensemble_torch.data import join
from ensemble_torch.model.model import Model
from ensemble_torch.storage.state import OWN, Fields

FORMER_NAMES = {
    "generator": "numpy",
    "stream": "random",
    "weights": "flat",
    "steps_taken": "taken",
    "first_moment": "momentum",
    "moment_steps": "clock",
}
_AGENTS_OWN = {"_model", "encoding", "_floor", "_inputs", "_run", "_choice", "_ties"}
_AGENTS_OWN |= {"_evaluation", "_retired", "_health", "_noise"}
_NOISE = 0.1  # Without noise_std, σ was this share of the rewards' scale.


def as_version_2(old: Fields, model: Model) -> Fields:
    """Renames and regroups an old state. `model` is new, and has the same settings."""
    count = old["_model"]["count"]
    agent = Fields(model=_model(old["_model"], model))
    agent |= {"choice_stream": _stream(old["_choice"]), "tie_stream": _stream(old["_ties"])}
    chooser = Fields(rewards=count, in_turn=(count, count))
    chooser["evaluation_stream"] = _stream(old["_evaluation"])
    return Fields(
        agent=agent,
        chooser=chooser,
        exploration_floor=old["_floor"],
        inputs=Fields(arms=Fields(retired=old["_retired"]) if model.head.arms else None),
        latest_perturbations=(np.zeros(len(old["_noise"]), int), old["_noise"]),
        health=old["_health"],
        **{OWN: {name: old[name] for name in old.keys() - _AGENTS_OWN}},
    )


def _stream(generator: Any) -> Fields:
    return Fields(generator=generator)


def _model(old: Fields, model: Model) -> Fields:
    solver, likelihood, outputs = old["solver"], old["likelihood"], model.head.outputs
    new = Fields({name: old[name] for name in ("count", "head", "loss", "solver")})
    streams = Fields(anchor_stream=old["anchor_stream"], perturbation_stream=old["noise_stream"])
    if early := join(old["early"]):
        early = (*early[:2], early[2].double() + likelihood.get("first", 0), early[3].double())
    new |= {"randomness": streams, "columns": old["standardizer"], "recent_rows": ()}
    new |= {"early_rows": {"rows": early}, "unreviewed_rows": {"rows": ()}, "noise": {}}
    is_measured = "first" in likelihood
    if is_measured:
        new["units"], new["noise"] = _units_and_noise(likelihood, old["count"], outputs)
    else:
        plays = torch.full((1, outputs), old["count"] / outputs, dtype=torch.float64)
        new["units"] = likelihood | {"plays": plays}
    if "recursion" in solver:
        saved = solver.pop("recursion")["state"]
        name = "root_and_members" if model.loss.retention == 1 else "factor_and_sums"
        solver["members"] = _readout(saved, old, model) if is_measured else Fields({name: saved})
    if "replay" in solver:
        count, capacity, table = (solver["replay"][n] for n in ("count", "capacity", "table"))
        rows = {}
        if count:
            sizes = [table.shape[2] - 2 - model.members, 1, 1, model.members]
            parts = table[: 1 + min(count, capacity)].split(sizes, 2)
            rows = dict(zip(["x", "arm", "reward", "perturbations"], parts, strict=True))
        solver["replay"] = Fields(rows_seen=count, rows=rows)
        solver["weights_at_refit"] = model.solver.unpack(solver["flat"])
    return new


def _units_and_noise(old: Fields, count: int, outputs: int) -> tuple[dict[str, Any], ...]:
    offset, scale, low, high = (old[name].double() for name in ("offset", "scale", "low", "high"))
    each_arm = torch.ones(1, outputs, dtype=torch.float64)
    units = {"origin": old["first"], "offset": offset, "scale": scale}
    units |= {"lowest": low - torch.inf, "highest": high + torch.inf}
    units["seen"] = {"low": each_arm * low, "high": each_arm * high}
    noise = {
        "pooled": _NOISE * scale,
        "std": _NOISE * each_arm,
        "plays": each_arm * count / outputs,
    }
    return units, noise | {"errors": each_arm * noise["pooled"] ** 2, "rows": each_arm}


def _readout(saved: Tensor, old: Fields, model: Model) -> Fields:
    """Recovers an exact solver's members and sums from its recursion.

    Its columns were the members with no rewards, the rewards alone, and a constant.
    """
    loss, units = model.loss, old["likelihood"]
    root, solutions = saved.double().tensor_split([saved.shape[2]], 3)
    if loss.retention < 1:
        root = root.inverse()
        solutions = root @ sum(solutions.chunk(2, 3))
    members, reward, constant = solutions.split([loss.members, 1, 1], 3)
    mean = (reward - units["offset"].double() * constant) / units["scale"].double()

    # The sums come back from σ²Σ⁻¹ = σ²Σ₀⁻¹ + ΦᵀΦ, and from σ²Σ⁻¹θ = Φᵀy for each column.
    inverse, prior = root.inverse(), loss.priors["weight"].root().double().inverse()
    precision = _NOISE**2 * inverse.mT @ inverse
    values, vectors = torch.linalg.eigh(precision - _NOISE**2 * prior.T @ prior)
    pulls, width = precision @ torch.cat([constant, reward], 3), root.shape[2]
    learned = torch.zeros(*root.shape[:2], width + 2, width + 2, dtype=torch.float64)
    learned[..., :width, :width] = vectors * values.clamp(min=0).unsqueeze(2) @ vectors.mT
    learned[..., :width, width:], learned[..., width:, :width] = pulls, pulls.mT
    remembered = min(old["count"], 1 / (1 - loss.retention) if loss.retention < 1 else np.inf)
    learned[..., width, width] = remembered / loss.head.outputs
    if loss.head.traits.has_intercept:
        learned[..., width, width] = learned[..., width - 1, width - 1]
    recursion = {"root_and_members": torch.cat([root, members + mean], 3)}
    return Fields(recursion=recursion, learned=learned, unseen=0)
