"""Opens a saved agent."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ensemble_torch import _checks, _kinds, _modes, agents
from ensemble_torch.heads import Head
from ensemble_torch.heads.curves import RISES
from ensemble_torch.heads.kinds import build_head
from ensemble_torch.heads.wrapper import without_curves
from ensemble_torch.model.building import InUserUnits
from ensemble_torch.model.draws import Law
from ensemble_torch.online import migrations, saving
from ensemble_torch.online.agent import OnlineAgent
from ensemble_torch.online.ensemble_sampling import EnsembleSampling
from ensemble_torch.storage import files, state, trees


@_modes.on_the_cpu()
def load(
    path: files.Place,
    device: torch.device | str | None = None,
    head: Head | None = None,
    solver: _kinds.Spec = None,
    *,
    agent: agents.Agent | None = None,
    perturbation: Law | None = None,
    likelihood: Any = None,
    optimizer: Any = None,
    seed: int | None = None,
) -> Any:
    """Opens the `EnsembleSampling` or `OnlineAgent` that `save` wrote, by default on the CPU.

    A file holds no code. If the agent's head, solver, perturbation law, likelihood or optimizer, or
    the agent itself, was your own or was built on your own module, pass one built as it was at
    first. An agent that was built with a seed goes on bit for bit, unless it gets another `seed`,
    as each of several workers should. One that had none makes fresh choices after every load.
    """
    place = _checks.device(device)
    header, tensors, version = files.read(path, "agent", saving.VERSION)
    saved = trees.decode(header.pop("state"), tensors)
    header = migrations.header(_with_arrays(header, tensors), saved, version)
    given = {"agent": agent, "head": head, "solver": solver, "perturbation": perturbation}
    given |= {"likelihood": likelihood, "optimizer": optimizer}
    for name, part in given.items():
        is_own = name in header and header[name] is None
        if is_own and part is None:
            raise ValueError(f"{path} was saved with your own {name}: pass load a {name}= like it")
        if part is not None and not is_own:
            raise ValueError(f"{path} does not need your own {name}: leave {name}= out")
    if saving.names_code({name: header.get(name) for name in (*given, "settings")}):
        raise ValueError(f"{path} names code in its settings, which a saved agent never does")
    parts = {name: header[name] or part for name, part in given.items() if name in header}
    loaded = _build(header, parts, place)
    if saving.shapes(loaded.chooser.agent) != header["shapes"]:
        raise ValueError(f"{path} was saved with a head of another shape: {header['shapes']}")
    fresh = partial(_build, header, parts, torch.device("cpu"))
    state.restore(loaded, migrations.state(saved, version, fresh, header), place)
    if seed is not None:
        loaded.chooser.reseed(_checks.whole("seed", seed, 0))
        loaded.chooser.is_seeded = True
    return loaded


def _build(header: dict[str, Any], parts: dict[str, Any], device: torch.device) -> OnlineAgent:
    """Builds an agent that has the saved settings, and has learned nothing."""
    settings, parts, sizes = dict(header["settings"]), dict(parts), header["sizes"] or {}
    agent, in_units = parts.pop("agent"), partial(_noise, header["user_units"])
    options: dict[str, Any] = {"seed": settings.pop("seed"), "device": device}
    if header["encoding"] is not None:
        from ensemble_torch.tables.encoding import TableEncoding  # It loads pandas.

        options["encoding"] = TableEncoding.from_dict(header["encoding"])
    if isinstance(parts.get("head"), dict):
        parts["head"] = build_head(parts["head"])
    has_curves = RISES in header["shapes"]["weights"]  # None had them before format 5.
    if isinstance(parts.get("head"), Head) and not has_curves:
        parts["head"] = without_curves(parts["head"])
    if header["online"] is not None:
        if isinstance(agent, str):
            kind = getattr(agents, _checks.choice("agent", agent, agents.__all__))
            agent = kind(**settings, **parts)
        if sizes and isinstance(agent, agents.ModelAgent):
            agent = agent.with_sizes(**sizes)
        if isinstance(agent, agents.ModelAgent):
            own = {"noise_std": in_units(agent.noise_std), "_may_curve": has_curves}
            agent = state.replaced(agent, **own)
        return OnlineAgent(agent, **header["online"], **options)
    settings["noise_std"] = in_units(settings["noise_std"])
    built = EnsembleSampling(**settings | sizes, **parts, **options)
    held = header["shapes"]["arms"] or 0
    while parts["head"].per_arm and 0 < (built.arms or 0) < held:
        built.add_arm()
    if 0 < held < (built.arms or 0) and built._model.can_free_arms():
        built._take_arms(np.arange(held))
    return built


def _noise(user_units: bool, std: Any) -> Any:
    """Returns the `noise_std` that builds a model in the units that it was saved in."""
    return InUserUnits(std) if user_units and isinstance(std, int | float) else std


def _with_arrays(setting: Any, tensors: dict[str, Tensor]) -> Any:
    if not isinstance(setting, dict):
        return setting
    if setting.keys() == {"array"}:
        return tensors[setting["array"]].numpy()
    return {name: _with_arrays(item, tensors) for name, item in setting.items()}
