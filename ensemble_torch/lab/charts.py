"""What each figure is called and means in TensorBoard, which sorts charts by these numbers."""

ACTIONS = "actions taken"
BAND_ERRORS = 1.96
"""Standard errors on each side of a 95% confidence band."""

_CHARTS = {
    "regret": (
        "1 regret (lower is better)/cumulative",
        "Expected reward lost so far by not always taking the best action. "
        "It flattens once the agent has learned.",
    ),
    "step_regret": ("1 regret (lower is better)/per step", "Expected reward lost at each step."),
    "reward": ("2 reward (higher is better)/per step", "Reward received at each step."),
    "optimal": (
        "2 reward (higher is better)/share of optimal actions",
        "How often the action taken was a best one.",
    ),
    "disagreement": (
        "3 ensemble/disagreement",
        "The spread of the members' predictions. It is what makes the agent explore.",
    ),
    "data_loss": ("3 ensemble/data loss", "The members' misfit to their perturbed rewards."),
    "anchor_loss": ("3 ensemble/anchor loss", "The members' distance from their prior draws."),
    "speed": ("4 speed/steps per second", "Steps of all the runs that one process plays."),
    "hellinger": ("5 mismatch/hellinger", "Between the agent's action law and the posterior's."),
    "kl": ("5 mismatch/kl", "Between the agent's action law and the posterior's."),
    "hellinger_floor": ("5 mismatch/hellinger floor", "What true posterior draws would have."),
    "kl_floor": ("5 mismatch/kl floor", "What true posterior draws would have."),
    "regret_lower": ("7 confidence bands/cumulative regret, lower", "Drawn in Custom Scalars."),
    "regret_upper": ("7 confidence bands/cumulative regret, upper", "Drawn in Custom Scalars."),
    "step_regret_lower": ("7 confidence bands/regret per step, lower", "Drawn in Custom Scalars."),
    "step_regret_upper": ("7 confidence bands/regret per step, upper", "Drawn in Custom Scalars."),
}


def chart(name: str) -> tuple[str, str]:
    """The tag and the description of a figure."""
    group = "6 bounds" if "_bound_" in name else "3 ensemble"
    return _CHARTS.get(name) or (f"{group}/{name}", "")


def _margin(name: str) -> list[object]:
    # The first tag is a regular expression, and the other two are plain names.
    middle = chart(name)[0].replace("(", r"\(").replace(")", r"\)")
    return ["Margin", [middle, chart(f"{name}_lower")[0], chart(f"{name}_upper")[0]]]


BANDED = {"regret": "Cumulative regret", "step_regret": "Regret per step"}
BAND_LAYOUT = {
    "Regret with 95% confidence bands": {title: _margin(name) for name, title in BANDED.items()}
}
