"""From a log and a policy to estimates that can be printed."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ensemble_torch import _checks
from ensemble_torch.lab.logs import cautions, estimators
from ensemble_torch.lab.logs.crossfit import HEADS, cross_fit
from ensemble_torch.lab.logs.estimators import Estimate
from ensemble_torch.lab.logs.policy import agent_chances
from ensemble_torch.lab.logs.reading import read_log
from ensemble_torch.online.agent import OnlineAgent
from ensemble_torch.online.loading import load
from ensemble_torch.tables import limits
from ensemble_torch.tables.encoding import TableEncoding
from ensemble_torch.tables.options import ReadOptions

_NO_PROBABILITIES = (
    "assumption: with no probability column, the logger is assumed to have chosen at random "
    "without looking at the context, each action with its share of the rows (uniformly, if the "
    "shares are equal). If it did look, the estimates are biased"
)
_OWN_AGENT = (
    "policy: your agent as it stands, learning nothing from the log\n"
    "assumption: the agent was not trained on these rows; if it was, the estimates are too high"
)
_FITTED = "policy: ensemble sampling ({} head), fitted on 40% of the rows and scored on others"


@dataclass(frozen=True)
class Evaluation:
    """Three estimates of the policy's mean reward, and `logged`, what the logger earned."""

    ips: Estimate
    self_normalized: Estimate
    doubly_robust: Estimate
    logged: Estimate
    effective_sample_size: float
    rows: int
    warnings: tuple[str, ...]
    _preamble: str = field(repr=False)

    def describe(self) -> str:
        """What was understood and assumed, the estimates, and the warnings."""
        named = {
            "inverse propensity (IPS)": self.ips,
            "self-normalised (SNIPS)": self.self_normalized,
            "doubly robust (DR)": self.doubly_robust,
            "the logger's own": self.logged,
        }
        lines = [self._preamble, "", f"{'':<24}{'mean reward':>13}   95% confidence interval"]
        for name, estimate in named.items():
            interval = f"[{_show(estimate.low)}, {_show(estimate.high)}]"
            lines.append(f"{name:<24}{_show(estimate.value):>13}   {interval}")
        lines += [
            "",
            f"effective sample size: {self.effective_sample_size:.0f} of {self.rows} rows",
        ]
        return "\n".join(lines + [f"warning: {warning}" for warning in self.warnings])


def evaluate(
    log: str | Path | pd.DataFrame,
    action: str,
    reward: str,
    probability: str | None = None,
    ignore: Sequence[str] = (),
    agent: OnlineAgent | str | Path | None = None,
    *,
    head: str = "mlp",
    seed: int = 0,
    **saved_as: Any,
) -> Evaluation:
    """Estimates what a policy would have earned per decision, had it made the logged ones.

    Args:
        log: a file or a DataFrame with one decision a row. Other columns are the context.
        action, reward: the columns of what was done and what it earned.
        probability: the column of the logger's chance of that action.
        ignore: columns to leave out, such as those that were not known before the decision.
        agent: the policy, or its file. By default, an ensemble fitted on other rows of the log.
        head: "mlp" or "linear", for that ensemble and the doubly robust estimate's reward model.
        seed: of the split into folds and the fitting.
        saved_as: `separator`, `decimal`, `encoding`, `skip_rows` and `no_header`, for a file.
    """
    _checks.choice("head", head, HEADS)
    _checks.whole("seed", seed, 0)
    for key in saved_as:
        _checks.choice("reading option", key, vars(ReadOptions()))
    if isinstance(agent, str | Path):
        agent = load(agent)
    if agent is not None and not isinstance(agent, OnlineAgent):
        raise ValueError(
            f"agent must be an EnsembleSampling, an OnlineAgent or its file, not {agent!r}"
        )
    data = read_log(log, action, reward, probability, ignore, ReadOptions(**saved_as))
    # Before the slow fit, so that an agent that does not suit the log is refused at once.
    own = None if agent is None else agent_chances(agent, data)

    encoding, rewards = TableEncoding.fit(data.context), data.rewards
    rows = len(rewards)
    x = limits.encode(encoding, data.context) if encoding.features else np.zeros((rows, 1))
    fitted, expected = cross_fit(x, data, head, seed)
    chances, taken = fitted if own is None else own, (np.arange(rows), data.actions.arms)
    weights = chances[taken] / data.probabilities

    warnings = [*cautions.about_thinness(data, weights), *cautions.about_overlap(chances, weights)]
    preamble = [
        f"{rows:,} rows, {encoding.features:,} features",
        data.actions.describe("actions"),
        encoding.describe(),
        _FITTED.format(head) if agent is None else _OWN_AGENT,
    ]
    if probability is None:
        preamble.append(_NO_PROBABILITIES)
        warnings += cautions.about_unused_probabilities(data)
    return Evaluation(
        estimators.inverse_propensity(weights, rewards),
        estimators.self_normalized(weights, rewards),
        estimators.doubly_robust(weights, rewards, expected[taken], (chances * expected).sum(1)),
        estimators.inverse_propensity(np.ones(rows), rewards),
        estimators.effective_sample_size(weights),
        rows,
        tuple(warnings),
        "\n".join(filter(None, preamble)),
    )


def _show(value: float) -> str:
    if np.isnan(value):
        return "undefined"
    return f"{value:.4f}" if 0.01 <= abs(value) < 1e7 else f"{value:.3g}"
