"""What an agent is made of, in words."""

from collections.abc import Mapping

from ensemble_torch.agents import ES, Agent, ModelAgent
from ensemble_torch.heads import Head, MLPHead
from ensemble_torch.heads.kinds import KINDS as HEADS
from ensemble_torch.heads.wrapper import Wrapper
from ensemble_torch.model.solvers.kinds import KINDS


def parts(agent: Agent, arms: int | None) -> list[str]:
    """Lists an agent's settings for its `repr`, with the defaults that it took."""
    found = [] if type(agent) is ES else [type(agent).__name__]
    if not isinstance(agent, ModelAgent):
        return [*found, f"features={agent.task.features}", f"arms={arms}"]
    model = agent.model
    settings: dict[str, object] = {"members": model.members, "networks": model.networks}
    settings |= {"solver": _kind(model.solver, KINDS)}
    if optimizers := getattr(model.solver.stepping, "optimizers", None):
        settings["optimizer"] = ", ".join(type(p).__name__ for p in optimizers.each[0].stateful)
    family = model.loss.likelihood.family
    settings["likelihood"] = family.name if family else "gaussian"
    if not family:
        settings["noise_std"] = model.loss.noise_std or "measured"
    if agent.forgetting:
        settings["forgetting"] = agent.forgetting
    settings |= {"dtype": str(model.dtype).removeprefix("torch."), "device": str(model.device)}
    return [*found, _head(model.head, arms), *(f"{n}={value!r}" for n, value in settings.items())]


def resolved(agent: Agent) -> dict[str, str]:
    """Names the head, the solver and the temperature that a started agent took, if it has them."""
    if not isinstance(agent, ModelAgent):
        return {}
    head, solver = agent.model.head, agent.model.solver
    widths = "×".join(map(str, head.hidden)) if isinstance(head, MLPHead) else ""
    solver = solver if solver.is_exact else getattr(solver, "network", solver)
    found = {"head": f"{_kind(head, HEADS)} {widths}".strip(), "solver": _kind(solver, KINDS)}
    if agent._has_temperature:
        fixed = 1.0 if agent.fixed_temperature is None else agent.fixed_temperature
        found["temperature"] = "auto" if agent._exploration else f"{fixed:g}"
    return found


def _kind(part: object, kinds: Mapping[str, type]) -> str:
    """Returns a built-in part's name in settings, and otherwise the name of its class."""
    names = {kind: name for name, kind in kinds.items()}
    return names.get(type(part), type(part).__name__.lstrip("_"))


def _head(head: Head, arms: int | None) -> str:
    found = [f"features={head.features - head.traits.context}", f"arms={arms}"]
    if head.traits.context:
        found.append(f"context={head.traits.context}")
    if module := getattr(getattr(head, "module", None), "module", None):
        found.insert(0, type(module).__name__)
    found += [f"{n}={getattr(head, n)}" for n in ("hidden", "width", "trained") if hasattr(head, n)]
    if isinstance(head, Wrapper):
        found.append(f"head={_head(head.inner, arms)}")
    return f"{type(head).__name__}({', '.join(found)})"
