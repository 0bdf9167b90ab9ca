"""What an agent is made of, in words."""

from ensemble_torch.agents import ES, Agent, ModelAgent
from ensemble_torch.heads import Head
from ensemble_torch.heads.wrapper import Wrapper
from ensemble_torch.model.solvers.kinds import KINDS


def parts(agent: Agent, arms: int | None) -> list[str]:
    """Lists an agent's settings for its `repr`, with the defaults that it took."""
    found = [] if type(agent) is ES else [type(agent).__name__]
    if not isinstance(agent, ModelAgent):
        return [*found, f"features={agent.task.features}", f"arms={arms}"]
    model, names = agent.model, {cls: name for name, cls in KINDS.items()}
    settings: dict[str, object] = {"members": model.members, "networks": model.networks}
    settings |= {"solver": names.get(type(model.solver), type(model.solver).__name__)}
    if optimizers := getattr(model.solver.stepping, "optimizers", None):
        settings["optimizer"] = ", ".join(type(p).__name__ for p in optimizers.each[0].stateful)
    family = model.loss.likelihood.family
    settings["likelihood"] = family.name if family else "gaussian"
    if not family:
        settings["noise_std"] = model.acting.noise_std if model.user_units else "measured"
    if agent.forgetting:
        settings["forgetting"] = agent.forgetting
    settings |= {"dtype": str(model.dtype).removeprefix("torch."), "device": str(model.device)}
    return [*found, _head(model.head, arms), *(f"{n}={value!r}" for n, value in settings.items())]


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
