"""Converts a saved agent of format version 4, whose given and found settings were one type."""

from ensemble_torch.model.settings import Found, Given, Noise
from ensemble_torch.online.change import Change
from ensemble_torch.storage.state import Fields, capture


def migrate(old: Fields) -> Fields:
    """Sorts the settings into today's types, and drops those that follow from the others."""
    if isinstance(model := old["agent"].get("model"), Fields):
        saved, gain = model["settings"], getattr(model["settings"], "gain", None)
        noise = Noise(saved.noise_std, saved.network_noise_std, saved.base, gain)
        found = Found(noise, saved.scales, saved.prior, saved.history)
        model["settings"] = found if saved.scales else Given(noise)
    return old


def add_fields(state: Fields) -> Fields:
    """Adds what no earlier version kept, to a state that is otherwise in today's form."""
    state["health"] |= {"change": capture(Change()), "heavy_rows": (0.0, [])}
    if arms := state["inputs"]["arms"]:
        arms["plays"] = list(arms["rewards"])
    if isinstance(model := state["agent"].get("model"), Fields):
        model |= {"excess_weight": 0.0, "weight_at_refit": model["count"]}
        if "folded" in (solver := model["solver"]):  # Those rows keep their arm's noise.
            solver["folded_errors"] = None if solver["folded"] is None else 0 * solver["folded"]
    return state
