"""Whether an agent's members are spread as draws from the posterior would be."""

from torch import Tensor

from ensemble_torch.gaussian import student_interval

LEVEL = 0.9


def calibration(members: Tensor, truth: Tensor) -> dict[str, Tensor]:
    """(runs,) figures for (runs, members, actions) predictions of (runs, actions) true rewards.

    Under the posterior the truth is one more draw beside the M members. So `coverage` is `LEVEL`
    for any M, and the other two figures are equal.
    """
    low, high = student_interval(members, LEVEL)
    return {
        "coverage": ((low <= truth) & (truth <= high)).double().mean(1),
        "member_variance": members.var(1).mean(1) * (1 + 1 / members.shape[1]),
        "squared_error": (truth - members.mean(1)).square().mean(1),
    }
