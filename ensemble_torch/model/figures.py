"""Measures a model's loss and settings, for charts."""

import torch
from torch import Tensor

from ensemble_torch.heads import played
from ensemble_torch.model.model import Model
from ensemble_torch.model.settings import Found
from ensemble_torch.model.tuning.priors import INPUTS


def figures(model: Model) -> dict[str, Tensor]:
    """Returns (runs,) figures by name, or none before there are any rows.

    They are the data term on the latest rows, the anchor term for each row seen, and the main
    settings that were found.
    """
    found, members, solver = {}, model.acting, model.solver
    if members.count and (recent := model.recent.rows):
        rows = members.scaler.rows(*recent)
        outputs = played(members.predictor.outputs(rows.x), rows.arm)
        losses = members.likelihood.loss(outputs, rows._replace(weight=None)).mean(1)
        weight = torch.ones_like(losses) if rows.weight is None else rows.weight
        anchor = solver.loss.anchor(members.predictor.weights, solver.current_anchors())
        found["data_loss"] = (weight * losses).sum(1) / weight.sum(1)
        found["anchor_loss"] = anchor.mean(1) / members.count
    if not (members.count and isinstance(settings := members.settings, Found)):
        return found
    if isinstance(settings.noise.std, Tensor):
        values, weights = (part[..., -1] for part in settings.history.summary[:2])
        is_clipped = values != values.clamp(*(limit[..., -1] for limit in settings.scales[:2]))
        found["noise_std"] = settings.history.noise_std[:, 0]
        found["rewards_clipped"] = (weights * is_clipped).sum(1)
    if getattr(solver, "hidden_width", 0):
        own = settings.prior.own[:, INPUTS:]
        found["network_share"] = own[:, -1] / own.sum(1)
    return found
