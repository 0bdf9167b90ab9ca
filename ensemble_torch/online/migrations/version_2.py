"""Converts a saved agent of format version 2, whose members shared one network.

The conversion starts from the state of a new agent with the same settings, and puts in all that
the old one had learned. So its mean predictions stay, and it follows today's rules from its next
refit. Without `noise_std`, version 2 kept its rows and sums in scales that no longer changed, took
an origin from each reward, and built the temperature into the members.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ensemble_torch.agents import ModelAgent
from ensemble_torch.model.loss import carried
from ensemble_torch.model.model import Model
from ensemble_torch.model.settings import History
from ensemble_torch.model.tuning.posterior import inverse_root
from ensemble_torch.model.tuning.record import Record
from ensemble_torch.model.tuning.scales import Scales, Summary, fading, summarise
from ensemble_torch.online.agent import OnlineAgent
from ensemble_torch.online.migrations import version_3
from ensemble_torch.storage import state
from ensemble_torch.storage.state import OWN, Contents, Fields

_UNSCALED = 1e100  # The gain of a column that had never varied.


def sizes(old: Fields) -> dict[str, int] | None:
    """Returns the numbers of members and networks, or None for an agent without a model."""
    if not isinstance(model := old["agent"].get("model"), Fields):
        return None
    members = max(anchor.shape[1] for anchor in model["loss"]["anchors"].values())
    is_exact = not model["solver"].keys().isdisjoint(["members", "readout"])
    return {"members": members, "networks": 1 if is_exact else members}


def migrate(old: Fields, agent: OnlineAgent, former_names: dict[str, str]) -> Fields:
    """Returns the old state in today's form. `agent` is new, on the CPU, and has its settings."""
    if model := own.model if isinstance(own := agent.chooser.agent, ModelAgent) else None:
        _without_projection(model.solver)
    new = state.capture(agent)
    if model:
        _migrate_model(new["agent"]["model"], old["agent"].pop("model"), model, former_names)
    return overlay(new, old, former_names)


def overlay(new: Any, old: Any, former_names: dict[str, str]) -> Any:
    """Overwrites `new` with whatever `old` has under the same name or a former one."""
    if old is state.REBUILT:
        return new
    if isinstance(new, Fields) and isinstance(old, Fields):
        names = {key: former_names.get(key, key) for key in new if key != OWN}
        names = {key: name if name in old else key for key, name in names.items()}
        for key, name in names.items():
            new[key] = overlay(new[key], old.get(name, state.REBUILT), former_names)
        if OWN in new:
            own = old[OWN] if OWN in old else {n: old[n] for n in old.keys() - names.values()}
            own = {name: item for name, item in own.items() if item is not state.REBUILT}
            new[OWN] |= overlay(new[OWN], own, former_names)
        return new
    if type(new) is type(old) is dict:
        return {key: overlay(new.get(key, item), item, former_names) for key, item in old.items()}
    if type(new) is type(old) and type(old) in (list, tuple) and len(old) == len(new):
        return type(old)(overlay(*pair, former_names) for pair in zip(new, old, strict=True))
    return old


def _migrate_model(new: Fields, old: Fields, model: Model, former_names: dict[str, str]) -> None:
    has_network, is_found = "hidden_layers" in new["solver"], not model.user_units
    if has_network and "curvature" in old["solver"]:
        old["solver"] = _as_last_layer(old["solver"])
    solver, units = old["solver"], old["units"]
    readout = solver.pop("members" if is_found and "members" in solver else "readout", None)
    replays, has_found = _replays(solver), is_found and old["count"]
    del old["recent_rows"]
    _migrate_modules(old["head"])
    _without_buffers(new["solver"])
    if "offset" in units and "origin" not in units:
        _set_noise(new, base=units["offset"])
    if has_found:
        _migrate_scales(new, old, model, replays)
    for replay in replays:
        _migrate_replay(replay, new, old, model)
    overlay(new, old, former_names)
    if readout is not None and old["count"]:
        _migrate_members(new["solver"], readout, solver.get("projection"))
    if has_network and not model.loss.likelihood.family:
        _set_noise(new, network_std=solver["network_noise"])
    if has_found:
        summary = _migrate_rows(new, old, model, replays, readout)
        _migrate_tuning(new, old, model, readout, summary)


def _set(model: Fields, **settings: Any) -> None:
    model["settings"] = model["settings"]._replace(**settings)


def _set_noise(model: Fields, **noise: Any) -> None:
    _set(model, noise=model["settings"].noise._replace(**noise))


def _without_projection(solver: Any) -> None:
    """Removes any projection, since version 2 solved a last layer as it was, however wide."""
    if solver.is_exact and (layers := solver.layers).feature_map.projection is not None:
        others, layers.feature_map.projection = layers.width - solver.hidden_width, None
        solver.restored()
        layers.start_at_prior(solver.hidden_width + others)


def _migrate_modules(head: Any) -> None:
    """Keeps a head's saved module whole, and in the evaluation mode in which it learned."""
    if isinstance(head, Fields):
        if isinstance(head.get("module"), Contents):
            tensors = dict(head["module"])
            head["module"] = Fields(checksum=None, tensors=tensors, has_training_mode=False)
        _migrate_modules(head.get("inner"))


def _without_buffers(solver: Any) -> None:
    """Removes the members' own buffers, since all the members had the module's."""
    if isinstance(solver, Fields):
        solver |= {"buffers": {}} if "buffers" in solver else {}
        _without_buffers(solver.get("network"))


def _as_last_layer(solver: Fields) -> Fields:
    """Converts the mode and the curvature that `LogisticTS` kept to an exact last layer."""
    root = inverse_root(solver["curvature"])
    saved = torch.cat([root, solver["weights"].view(*root.shape[:3], 1)], 3)
    readout = Fields(recursion={"root_and_members": saved}, click_spread=torch.ones(root.shape[:2]))
    return Fields(network=Fields(replay=solver["replay"]), readout=readout, network_noise=1.0)


def _replays(solver: Any) -> list[Fields]:
    """Lists the replays that have rows, in a solver and in any that it holds."""
    if not isinstance(solver, Fields):
        return []
    if "rows_seen" in solver:
        return [solver] if solver["rows"] else []
    return [replay for part in solver.values() for replay in _replays(part)]


def _migrate_scales(new: Fields, old: Fields, model: Model, replays: list[Fields]) -> None:
    template, units = new["settings"].scales, old["units"]
    columns, reward = (Scales(*(p[..., s] for p in template)) for s in (slice(-1), slice(-1, None)))
    if old["columns"] is not None:
        centre, gain, limit = (old["columns"][name] for name in ("centre", "gain", "limit"))
        reach = torch.maximum(limit / gain, centre.abs().nextafter(centre.abs() + 1) - centre.abs())
        columns = Scales(centre - reach, centre + reach, centre, limit / reach)
    if "origin" in units:
        ends = (units["origin"] + units[name] for name in ("lowest", "highest", "offset"))
        reward = Scales(*(part.unsqueeze(1) for part in (*ends, 1 / units["scale"])))
    probe = torch.ones_like(columns.gain, dtype=model.dtype).cumsum(2).sin()
    if replays and not torch.equal(model.head.embed(probe)[..., : probe.shape[2]], probe):
        zeros = torch.zeros_like(replays[0]["rows"]["x"][:1], dtype=torch.float64)
        new["scaler"]["fixed_scales"] = tuple(columns)
        columns = Scales(zeros - math.inf, zeros + math.inf, zeros, zeros + 1)
    pairs = zip(columns, reward, strict=True)
    _set(new, scales=Scales(*(torch.cat(pair, 2) for pair in pairs)))


def _migrate_replay(replay: Fields, new: Fields, old: Fields, model: Model) -> None:
    x, arm, reward, noise = (replay["rows"][n] for n in ("x", "arm", "reward", "perturbations"))
    scales: Any = getattr(new["settings"], "scales", None)
    if not noise.shape[2]:  # They were drawn afresh at each refit, and not kept.
        drawn = model.loss.randomness.noise(len(x), afresh=True).transpose(0, 1).to(x.dtype)
        noise = drawn[..., :1] if scales else drawn
    if scales:
        _, _, centre, gain = (part[..., :-1] for part in scales)
        x = x[..., : gain.shape[2]] / gain + centre
        reward, arm, noise = reward + old["units"].get("origin", 0), arm.double(), noise.double()
    table = torch.cat([x, reward], 2)
    replay["rows"] = {"x_and_reward": table, "arm": arm, "perturbations": noise}


def _migrate_members(solver: Fields, readout: Fields, projection: Tensor | None) -> None:
    """Appends to the members the features that version 2 lacked, which start with no weight."""
    saved, width = readout["recursion"]["root_and_members"], solver["members"]["root_and_members"]
    added = 1 if projection is not None else width.shape[2] - saved.shape[2]
    root, members = saved.tensor_split([saved.shape[2]], 3)
    parts = torch.constant_pad_nd(root, (0, added)), members
    solver["members"]["root_and_members"] = torch.constant_pad_nd(
        torch.cat(parts, 3), (0, 0, 0, added)
    )
    if projection is not None:
        solver["features"]["directions"] = projection


def _migrate_rows(
    new: Fields, old: Fields, model: Model, replays: list[Fields], readout: Any
) -> Summary:
    """Hands the solver the rows that it did not store, and returns a summary of all the rows."""
    scales, solver, retention = new["settings"].scales, new["solver"], model.loss.retention
    early, unseen = (_table(old[name]["rows"]) for name in ("early_rows", "unreviewed_rows"))
    is_whole = sum(rows[1].shape[1] for rows in (early, unseen) if rows) == old["count"]

    def summary(table: Tensor) -> Summary:
        ones = torch.ones_like(table[..., 0])
        return summarise(Summary.empty(scales.gain), table, ones, retention, model.loss.constants)

    if replays:
        table = replays[0]["rows"]["x_and_reward"][1:].transpose(0, 1)
        return summary(table.roll(-old["count"], 1))  # Oldest first, in a ring.
    solver["unseen_rows"]["rows"] = unseen
    if "kept_rows" not in solver:
        solver["held_rows"] = Fields(rows=early) if is_whole else None
    elif is_whole:
        solver["kept_rows"] = *early[:2], fading(early[1].shape[1], retention, model.device)[None]
    else:
        folded = _folded(readout["learned"] + readout["unseen"], old["units"], model.solver)
        solver |= {"folded": folded, "folded_in": tuple(scales)}
    return summary(early[0]) if is_whole else _summary_like(scales, old)


def _table(rows: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return rows and (torch.cat([rows[0], rows[2].unsqueeze(2)], 2), rows[1], rows[3])


def _summary_like(scales: Scales, old: Fields) -> Summary:
    """Invents a summary of rows that are gone, such that it would lead to these scales."""
    empty, units = Summary.empty(scales.gain), old["units"]
    spread = torch.where(scales.gain < _UNSCALED**0.1 / scales.centre.abs(), 1 / scales.gain, 0)
    steps = torch.linspace(0, 1, empty.values.shape[1], dtype=torch.float64).unsqueeze(1)
    values, count = scales.centre + (6 * steps - 3) * spread, old["count"]
    if "seen" in units:
        low, high = units["seen"]["low"].amin(), units["seen"]["high"].amax()
        values[..., -1:] = units["origin"] + torch.lerp(low, high, steps)
        spread[..., -1], count = spread[..., -1] / 3, old["noise"]["plays"].sum()
    others = torch.cat([torch.ones_like(spread) * count, scales.centre, spread.square()], 1)
    return Summary(values, empty.weights + 1, others)


def _folded(products: Tensor, units: Fields, solver: Any) -> Tensor:
    """Converts the products of [Φ | 1 | r − origin] to those of today's features and target."""

    def moved(rows: Tensor) -> Tensor:
        target = (rows[..., -1:] - units["offset"] * rows[..., -2:-1]) / units["scale"]
        return torch.cat([rows[..., : solver.layers.width], target], 3)

    return moved(moved(products).mT)


def _migrate_tuning(new: Fields, old: Fields, model: Model, readout: Any, summary: Summary) -> None:
    noise, units, solver = old["noise"], old["units"], new["solver"]
    record, pooled = new["settings"].history.record, new["settings"].history.noise_std
    temperature = torch.ones_like(record.plays)
    if "seen" in units:
        low, high = (units["seen"][name] + units["origin"] for name in ("low", "high"))
        record = Record(noise["errors"], noise["rows"], noise["plays"], low, high, record.trials)
        variance, pooled = noise["errors"] / noise["rows"].clamp(min=1e-12), noise["pooled"]
        own = variance.sqrt().maximum(pooled)
        std = torch.where(own > 0, own / units["scale"], noise["std"])
        temperature = temperature if readout is None else noise["std"] / std
        _set_noise(new, std=std.to(model.dtype))
    else:
        record = record._replace(plays=units["plays"])
        temperature = temperature if readout is None else readout["click_spread"]
    experience = version_3.experience(record, temperature.amin(1, keepdim=True))
    solver["former_weights"] = carried(
        old["solver"].get("weights_at_refit", {}), old["loss"]["anchors"]
    )
    if readout is not None:
        saved = solver["members"]["root_and_members"]
        root, members = saved.tensor_split([saved.shape[2]], 3)
        mean, narrowing = members.mean(3, keepdim=True), temperature[..., None, None]
        members.copy_(mean + (members - mean) / narrowing)
        root /= narrowing if "seen" in units else 1
        solver["former_weights"] = {"mean": mean.permute(0, 3, 1, 2)}
        if model.solver.hidden_width and readout["choice"] is not None:
            trials = readout["choice"]["errors"].view(1, 4, -1).amin(2)
            record = record._replace(trials=trials[:, [0, 0, 1, 2, 3]])  # The nearest trials.
    rows = old["count"] - version_3.unseen_rows(solver)
    _set(new, history=History(rows, summary, record, pooled, experience))
