"""All that serves only saved agents of earlier format versions."""

from collections.abc import Callable
from typing import Any

from ensemble_torch.agents import ES
from ensemble_torch.online.agent import OnlineAgent
from ensemble_torch.online.migrations import version_1, version_2, version_3, version_4
from ensemble_torch.storage.state import Fields


def header(old: dict[str, Any], saved: Fields, version: int) -> dict[str, Any]:
    """Returns a file's header in today's form."""
    if version <= 4:  # With `noise_std`, nothing was ever rescaled.
        old = old | {"user_units": True}
    if version == 1:
        old = old | {"agent": "ES", "online": None, "perturbation": "gaussian", "sizes": None}
    if version == 2:
        old = old | {"sizes": version_2.sizes(saved)}
    return old | {"settings": version_3.settings(old)} if version <= 3 else old


def state(old: Fields, version: int, fresh: Callable[[], OnlineAgent], header: Any) -> Fields:
    """Returns a file's state in today's form. `fresh` builds a new agent with its settings."""
    if version >= 4:
        return old if version > 4 else version_4.add_fields(version_4.migrate(old))
    agent: Any = fresh()
    new = _from_1_or_2(old, version, agent, header) if version < 3 else old
    if isinstance(agent.chooser.agent, ES):  # It had as many members as its arms needed.
        new["agent"]["may_use_levels"] = False
    return version_4.add_fields(new if version < 3 else version_3.migrate(old, agent.chooser.agent))


def _from_1_or_2(old: Fields, version: int, agent: Any, header: Any) -> Fields:
    old = version_1.as_version_2(old, agent.chooser.agent.model) if version == 1 else old
    new = version_2.migrate(old, agent, version_1.FORMER_NAMES if version == 1 else {})
    # These files do not say whose the seed was, but a fresh one had 128 bits.
    new["chooser"]["is_seeded"] = header["settings"]["seed"] < 2**64
    return new
