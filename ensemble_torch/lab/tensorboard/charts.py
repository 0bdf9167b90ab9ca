"""What each figure is called and means in TensorBoard, which sorts charts by these numbers."""

import re

BAND_ERRORS = 1.96
"""Standard errors on each side of a 95% confidence band."""
BANDED = {"regret": "Cumulative regret", "step_regret": "Regret per step"}

_MISMATCH = (
    "The distance between the agent's action law and the posterior's. A healthy ensemble stays "
    "near its floor, and more members lower both."
)
_FLOOR = (
    "The mismatch of as many true posterior draws as there are members. A healthy ensemble's "
    "mismatch is close to it."
)
_BAND = "An edge of the 95% band that Custom Scalars draws. More runs make the band narrower."
_BOUND = "A bound from theory. A healthy agent stays below it, usually far below."
_SHARE = (
    "This arm's share of the plays since the previous point. A healthy agent tries every arm "
    "before one of them takes nearly all."
)
_OWN = "A figure from the agent's own diagnostics."

# A band's tags serve both as patterns and as plain names, so they may hold no brackets.
_CHARTS = {
    "regret": (
        "1 regret, lower is better/cumulative",
        "The expected reward lost so far by not taking the best action. A healthy curve bends "
        "and flattens. A straight line means that the agent has settled on a wrong action, or "
        "has never stopped exploring.",
    ),
    "step_regret": (
        "1 regret, lower is better/per step",
        "The expected reward lost at each step. In a healthy run it falls towards 0.",
    ),
    "reward": (
        "2 reward/per step",
        "The reward received at each step, noise included. In a healthy run it rises and then "
        "levels off. A later fall suggests drift or divergence.",
    ),
    "optimal": (
        "2 reward/share of optimal actions",
        "How often the action taken was a best one. In a healthy run it rises, though it stays "
        "well below 1 where several actions are nearly as good.",
    ),
    "disagreement": (
        "3 ensemble/disagreement",
        "The share of members outside the largest vote. In a healthy run it starts high and falls "
        "as regret does. If it reaches 0 while regret still grows, the ensemble has collapsed.",
    ),
    "spread": (
        "3 ensemble/spread",
        "The members' standard deviation over all the actions, in reward units. A healthy one "
        "starts near the rewards' own and falls slowly. Near 0 from the start, it is a collapse.",
    ),
    "predictive_coverage": (
        "3 ensemble/predictive coverage",
        "How often a new reward lay in the 90% interval of the members' spread and the noise. A "
        "healthy run is near 0.9. Far below is overconfidence, and at 1 the noise is overstated.",
    ),
    "data_loss": (
        "3 ensemble/data loss",
        "The members' squared error on recent perturbed rewards, in units of the noise. With the "
        "right noise, a healthy run settles near 2: 1 for the noise, 1 for the perturbation. "
        "Far more means that noise_std is too small or that the model does not fit.",
    ),
    "anchor_loss": (
        "3 ensemble/anchor loss",
        "The members' distance from their prior draws, for each reward seen. In a healthy run it "
        "falls after the first steps. A lasting rise means that training is diverging.",
    ),
    "noise_std": (
        "3 ensemble/measured noise",
        "The deviation of the model's errors on rewards that it had not yet learned, in reward "
        "units. In a healthy run it falls towards the rewards' true noise.",
    ),
    "temperature": (
        "3 ensemble/temperature",
        "The share of the members' spread that the agent explores well-known actions with. If the "
        "agent chooses it, a healthy one falls from 0.7 as the model fits more parameters.",
    ),
    "rewards_clipped": (
        "3 ensemble/rewards clipped",
        "How many rewards lie far outside the others, and are clipped until more of their size "
        "have come. A healthy count is 0 or a few.",
    ),
    "network_share": (
        "3 ensemble/reliance on the network",
        "The hidden units' share of the prior, against the inputs' own. Any steady level is "
        "healthy: near 0 where a linear model predicts as well, and near 1 where it does not.",
    ),
    "coverage": (
        "3 ensemble/calibration, coverage",
        "The share of true expected rewards inside the members' central 90% interval. Posterior "
        "draws give 0.9. A collapsed ensemble is far below that, and an inflated one is near 1.",
    ),
    "spread_to_error": (
        "3 ensemble/calibration, spread over error",
        "The members' spread, divided by the error of their mean. Posterior draws give 1. Below "
        "that the ensemble is overconfident, and above it the ensemble explores too much.",
    ),
    "actions": (
        "4 actions/taken",
        "How often each action was taken since the previous point. A healthy agent tries many at "
        "first, and then narrows down to those that are best in some run or context.",
    ),
    "other_arms": (
        "4 actions/share of the other arms",
        "The share of the plays that went to arms with no chart of their own. Any level is "
        "healthy, and the histogram of actions says which arms they were.",
    ),
    "speed": (
        "5 speed/steps per second",
        "The steps of all the runs that one process plays. A healthy run keeps its speed.",
    ),
    "nn/data_loss": (
        "1 loss/data loss",
        "The members' error on their perturbed targets, or their weighted nll, summed over the "
        "members. In a healthy run it falls and levels off above 0.",
    ),
    "nn/anchor_loss": (
        "1 loss/anchor loss",
        "The members' distance from their anchors, for each row of the data. It is the rest of the "
        "loss. A healthy one levels off, as a rule below the data term.",
    ),
    "nn/evaluation_loss": (
        "1 loss/evaluation loss",
        "The mean data term over the rows of one evaluation, such as held-out rows. In a "
        "healthy run it falls and levels off.",
    ),
    "nn/spread": (
        "2 uncertainty/spread",
        "The members' standard deviation on the training rows, in the outputs' units. In a "
        "regression, a healthy one settles below the noise. Near 0, it is a collapse.",
    ),
    "nn/noise_std": (
        "2 uncertainty/noise",
        "The deviation of the targets' noise, as given or as measured. In a healthy run the "
        "measured one falls towards the true noise, and it is too high until the members fit.",
    ),
    "nn/prior_std": (
        "2 uncertainty/prior width",
        "The prior's deviation, as a geometric mean over the weight tensors. A healthy one levels "
        "off, or keeps rising slowly if the members can separate the classes exactly.",
    ),
    "hellinger": ("6 mismatch/hellinger", _MISMATCH),
    "kl": ("6 mismatch/kl", _MISMATCH),
    "hellinger_floor": ("6 mismatch/hellinger floor", _FLOOR),
    "kl_floor": ("6 mismatch/kl floor", _FLOOR),
    "regret_lower": ("8 band edges/cumulative, lower", _BAND),
    "regret_upper": ("8 band edges/cumulative, upper", _BAND),
    "step_regret_lower": ("8 band edges/per step, lower", _BAND),
    "step_regret_upper": ("8 band edges/per step, upper", _BAND),
}
# HParams sorts tags as text and the charts' page by number, so "09" is first there and last here.
_RESULTS = {
    "final_regret": ("09 result/final regret", "The final mean regret, for the HParams page."),
    "final_regret_se": (
        "09 result/standard error",
        "The standard error of the final regret. Differences of less than twice this may be luck.",
    ),
}
UNCHARTED = ("member_variance", "squared_error")
"""Their ratio has a chart."""


def chart(name: str, problem: str = "") -> tuple[str, str]:
    """The tag and the description of a figure.

    Each problem has charts of its own, since regrets on different problems cannot be compared.
    """
    if name in _RESULTS:
        return _RESULTS[name]
    if name.startswith("share/"):
        return f"4 actions/share of arm {_plain(name.removeprefix('share/'))}", _SHARE
    group, description = ("7 bounds", _BOUND) if "_bound_" in name else ("3 ensemble", _OWN)
    tag, description = _CHARTS.get(name) or (f"{group}/{name.replace('_', ' ')}", description)
    return f"{tag}, {_plain(problem)}" if problem else tag, description


def band_layout(problem: str) -> dict[str, dict[str, list[object]]]:
    """The Custom Scalars page."""
    margins: dict[str, list[object]] = {
        title: ["Margin", [chart(name + edge, problem)[0] for edge in ("", "_lower", "_upper")]]
        for name, title in BANDED.items()
    }
    return {f"Regret with 95% confidence bands, {_plain(problem)}": margins}


def _plain(problem: str) -> str:
    return re.sub(r"[^\w .,=-]", "_", problem)[:100]
