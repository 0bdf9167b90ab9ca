"""From a log and a policy to estimates that can be printed."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ensemble_torch import _checks
from ensemble_torch.lab.logs import balance, cautions, estimators
from ensemble_torch.lab.logs.crossfit import HEADS, cross_fit
from ensemble_torch.lab.logs.estimators import Array, Estimate
from ensemble_torch.lab.logs.log import Log
from ensemble_torch.lab.logs.policy import agent_chances
from ensemble_torch.lab.logs.reading import read_log
from ensemble_torch.lab.logs.rules import Rule, rule_chances
from ensemble_torch.online.agent import OnlineAgent
from ensemble_torch.online.loading import load
from ensemble_torch.tables import limits
from ensemble_torch.tables.encoding import TableEncoding
from ensemble_torch.tables.options import ReadOptions

_WARNING = "warning: "
_NO_PROBABILITIES = (
    "assumption: with no probability column, the logger is assumed to have chosen at random "
    "without looking at the context, each action with its share of the rows (uniformly, if the "
    "shares are equal). Each column is tested against that, but what the log lacks cannot be"
)
_NO_CANDIDATES = (
    "assumption: the logger had arms, so that x is the context. If it chose among candidates, the "
    "estimates do not hold; log them with act(..., keep_candidates=True)"
)
_OFFSETS = "offsets: they are added to the values when an agent chooses, and not to the rewards"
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
    blind_rows: int
    """Those in which the logger was certain, and the policy does something else."""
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
        size = f"effective sample size: {self.effective_sample_size:.0f} of {self.rows} rows"
        return "\n".join([*lines, "", size, *(_WARNING + warning for warning in self.warnings)])


def evaluate(
    log: str | Path | pd.DataFrame,
    action: str | None = None,
    reward: str | None = None,
    probability: str | None = None,
    ignore: Sequence[str] = (),
    agent: OnlineAgent | str | Path | None = None,
    *,
    policy: Rule | None = None,
    head: str = "mlp",
    seed: int = 0,
    **saved_as: Any,
) -> Evaluation:
    """Estimates what a policy would have earned per decision, had it made the logged ones.

    Args:
        log: a table with one decision a row, as a file or a DataFrame, whose other columns are
            the context; or a .jsonl file of `decision.to_json(reward=...)`, which needs no names.
        action, reward: the columns of what was done and what it earned.
        probability: the column of the logger's chance of that action.
        ignore: columns to leave out, such as those that were not known before the decision.
        agent: the policy, or its file. By default, an ensemble fitted on other rows of the log.
        policy: in place of an agent, a fixed action or a function from x to an action.
        head: "mlp" or "linear", for the fitted ensemble, which is also the reward model.
        seed: of the split into folds and the fitting.
        saved_as: how to read a table. `numbers` and `categories` list the columns to read in that
            way, `missing` the values that mean missing, and `drop_missing` the columns in which a
            missing value drops the row. A file also takes `separator`, `decimal`, `encoding`,
            `skip_rows` and `no_header`. JSON Lines take only `encoding`.
    """
    _checks.choice("head", head, HEADS)
    _checks.whole("seed", seed, 0)
    for key in saved_as:
        _checks.choice("reading option", key, vars(ReadOptions()))
    agent = _opened(agent, policy)
    columns = {} if agent is None else agent.input_parser.columns
    data = read_log(log, action, reward, probability, ignore, ReadOptions(**saved_as), columns)
    is_stated, suspects = probability is not None or not data.is_table, balance.suspects(data)
    # Where only our own assumption has failed, the reward model can still allow for the column.
    x, preamble, warnings = _read_context(
        data, [s.name for s in suspects if is_stated or s.is_fixed]
    )
    warnings += cautions.about_suspects(suspects, is_stated)
    head = head if x.shape[1] or data.candidates is not None else "linear"

    # Before the slow fit, so that a policy that does not suit the log is refused at once.
    own: Array | None = None
    if agent is not None:
        own, about_agent = agent_chances(agent, data)
        warnings += about_agent
        preamble.append(_OWN_AGENT)
    elif policy is not None:
        own = rule_chances(policy, data)
        preamble.append("policy: your rule" if callable(policy) else f"policy: always {policy!r}")
    else:
        preamble.append(_FITTED.format(head))

    fitted, expected = cross_fit(x, data, head, seed)
    rewards, rows = data.rewards, len(x)
    chances, taken = fitted if own is None else own, (np.arange(rows), data.actions.arms)
    weights = chances[taken] / data.probabilities

    warnings += [*cautions.about_thinness(data, weights), *cautions.about_overlap(chances, weights)]
    blind = estimators.blind_chances(chances[taken], data.probabilities)
    warnings += [*cautions.about_blindness(round(blind.sum())), *cautions.about_totals(data)]
    if not is_stated and isinstance(data.context, pd.DataFrame):
        preamble.append(_NO_PROBABILITIES)
        warnings += cautions.about_unused_probabilities(data.context)
    of_logged, of_policy = expected[taken], (chances * expected).sum(1)
    ips = estimators.inverse_propensity(weights, rewards)
    snips = estimators.self_normalized(weights, rewards)
    robust = estimators.doubly_robust(weights, rewards, of_logged, of_policy)
    # What the doubly robust estimate takes the choices that the logger never makes to be worth.
    modelled = robust.value
    if blind.any():
        modelled = (of_policy - chances[taken] * of_logged)[blind > 0].sum() / blind.sum()
    share = estimators.blind_share(blind, weights)
    ips, snips, robust = (
        estimators.with_blind_share(estimate, share, assumed, rewards)
        if all(is_stated and suspect.is_fixed for suspect in suspects)
        else estimators.unbounded(estimate, rewards)
        for estimate, assumed in ((ips, 0.0), (snips, snips.value), (robust, modelled))
    )
    return Evaluation(
        ips,
        snips,
        robust,
        estimators.inverse_propensity(np.ones(rows), rewards),
        estimators.effective_sample_size(weights),
        rows,
        round(blind.sum()),
        tuple(warnings),
        "\n".join(preamble),
    )


def _opened(agent: OnlineAgent | str | Path | None, policy: Rule | None) -> OnlineAgent | None:
    if agent is not None and policy is not None:
        raise ValueError("give an agent or a policy, not both")
    if isinstance(policy, OnlineAgent):
        raise ValueError("policy= is for a function or a fixed action; pass an agent as agent=")
    if isinstance(agent, str | Path):
        return load(agent)
    if agent is not None and not isinstance(agent, OnlineAgent):
        raise ValueError(
            f"agent must be an EnsembleSampling, an OnlineAgent or its file, not {agent!r}"
        )
    return agent


def _read_context(log: Log, left_out: list[Any]) -> tuple[Array, list[str], list[str]]:
    """The (rows, features) context, lines that say how the log was understood, and warnings."""
    if isinstance(log.context, pd.DataFrame):
        encoding = TableEncoding.fit(log.context, left_out, quiet=True)
        x, notes = limits.encode(encoding, log.context), encoding.describe().splitlines()
    else:
        x = np.delete(log.context, left_out, axis=1)
        may_be_candidates = log.candidates is None and not log.has_names and log.context.size > 0
        notes = [_NO_CANDIDATES] * may_be_candidates + [_OFFSETS] * (log.offsets is not None)
    if log.candidates is None:
        actions = log.actions.describe("actions")
    else:
        actions = "candidates: up to {:,} a row, of {:,} features".format(*log.candidates.shape[1:])
    lines = [f"{len(x):,} rows, {x.shape[1]:,} features", *actions.splitlines(), *notes]
    # A program that checks `Evaluation.warnings` must see the table reader's too.
    warnings = [line.removeprefix(_WARNING) for line in lines if line.startswith(_WARNING)]
    return x, [line for line in lines if not line.startswith(_WARNING)], warnings


def _show(value: float) -> str:
    if np.isnan(value):
        return "undefined"
    return f"{value:.4f}" if 0.01 <= abs(value) < 1e7 else f"{value:.3g}"
