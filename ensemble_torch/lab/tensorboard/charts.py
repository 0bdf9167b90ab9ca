"""What each figure is called and means in TensorBoard, which sorts charts by these numbers."""

import re

BAND_ERRORS = 1.96
"""Standard errors on each side of a 95% confidence band."""
BANDED = {"regret": "Cumulative regret", "step_regret": "Regret per step"}

_MISMATCH = "Between the agent's action law and the posterior's."
_FLOOR = "The mismatch of as many true posterior draws as there are members."
_BAND = "An edge of the 95% band that Custom Scalars draws."

# A band's tags serve both as patterns and as plain names, so they may hold no brackets.
_CHARTS = {
    "regret": (
        "1 regret, lower is better/cumulative",
        "Expected reward lost so far by not always taking the best action. "
        "It flattens once the agent has learned.",
    ),
    "step_regret": ("1 regret, lower is better/per step", "Expected reward lost at each step."),
    "reward": ("2 reward/per step", "Reward received at each step."),
    "optimal": ("2 reward/share of optimal actions", "How often the action taken was a best one."),
    "disagreement": (
        "3 ensemble/disagreement",
        "The share of members outside the largest vote. It is 0 when all would take one action.",
    ),
    "data_loss": ("3 ensemble/data loss", "The members' misfit to recent perturbed rewards."),
    "anchor_loss": ("3 ensemble/anchor loss", "The members' distance from their prior draws."),
    "noise_std": (
        "3 ensemble/measured noise",
        "The deviation of the model's errors on rewards that it had not yet learned, in reward "
        "units. It falls towards the rewards' true noise as the model learns.",
    ),
    "rewards_clipped": (
        "3 ensemble/rewards clipped",
        "How many rewards so far lay far outside the others, and were clipped.",
    ),
    "network_share": (
        "3 ensemble/reliance on the network",
        "The hidden units' share of the prior, against the inputs' own. It is near 0 where a "
        "linear model predicts as well, and near 1 where the network is needed.",
    ),
    "actions": ("4 actions/taken", "How often each action was taken since the previous point."),
    "speed": ("5 speed/steps per second", "Steps of all the runs that one process plays."),
    "hellinger": ("6 mismatch/hellinger", _MISMATCH),
    "kl": ("6 mismatch/kl", _MISMATCH),
    "hellinger_floor": ("6 mismatch/hellinger floor", _FLOOR),
    "kl_floor": ("6 mismatch/kl floor", _FLOOR),
    "regret_lower": ("8 band edges/cumulative, lower", _BAND),
    "regret_upper": ("8 band edges/cumulative, upper", _BAND),
    "step_regret_lower": ("8 band edges/per step, lower", _BAND),
    "step_regret_upper": ("8 band edges/per step, upper", _BAND),
}


def chart(name: str, problem: str = "") -> tuple[str, str]:
    """The tag and the description of a figure.

    Each kind of problem has charts of its own, since their regrets cannot be compared.
    """
    group = "7 bounds" if "_bound_" in name else "3 ensemble"
    tag, description = _CHARTS.get(name) or (f"{group}/{name.replace('_', ' ')}", "")
    return f"{tag}, {_plain(problem)}" if problem else tag, description


def band_layout(problem: str) -> dict[str, dict[str, list[object]]]:
    """The Custom Scalars page."""
    margins: dict[str, list[object]] = {
        title: ["Margin", [chart(name + edge, problem)[0] for edge in ("", "_lower", "_upper")]]
        for name, title in BANDED.items()
    }
    return {f"Regret with 95% confidence bands, {_plain(problem)}": margins}


def _plain(problem: str) -> str:
    """A built-in kind, or the class's name in "file.py:Name"."""
    return re.sub(r"[^\w-]", "_", problem.rsplit(":", 1)[-1])
