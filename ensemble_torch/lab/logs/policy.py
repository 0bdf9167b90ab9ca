"""What a user's own agent would do on each row of a log."""

from typing import Any

import numpy as np
import pandas as pd

from ensemble_torch.lab.logs import cautions
from ensemble_torch.lab.logs.estimators import Array
from ensemble_torch.lab.logs.log import Log
from ensemble_torch.lab.logs.matching import match
from ensemble_torch.online.agent import OnlineAgent
from ensemble_torch.online.arms import Arms
from ensemble_torch.tables import limits
from ensemble_torch.tables.columns import Column, find_column, listing


def agent_chances(agent: OnlineAgent, log: Log) -> tuple[Array, list[str]]:
    """(rows, the log's actions), and warnings. A row sums to less than 1 if arms are missing."""
    if (arms := agent.input_parser.arms) is None:
        return _among_candidates(agent, log), []
    if log.candidates is not None:
        raise ValueError("the log's decisions are among candidates, but this agent's head has arms")
    found, x = match(arms, log), _features(agent, log.context)
    mask = _for_arms(log.mask, found, arms, fill=True)
    if (stuck := ~np.delete(mask, arms.retired, axis=1).any(1)).any():
        raise ValueError(f"{log.place(int(stuck.argmax()))}: none of the agent's arms is on offer")
    offsets = None if log.offsets is None else _for_arms(log.offsets, found, arms, fill=0.0)
    chances = agent.probabilities(x, mask, offsets=offsets).numpy(force=True)
    warnings = list(cautions.about_arms(log, arms.labels, found, chances))
    if agent.encoding is not None and isinstance(log.context, pd.DataFrame):
        warnings += agent.encoding.unseen_categories(log.context)
    return chances[:, found] * ((found >= 0) & log.tried), warnings


def _for_arms(values: Any, found: Any, arms: Arms, fill: float) -> Any:
    """Values for each of the log's actions, in the order of the agent's arms."""
    ordered = np.full((len(values), len(arms.labels)), fill)
    ordered[:, found[found >= 0]] = values[:, found >= 0]
    return ordered


def _among_candidates(agent: OnlineAgent, log: Log) -> Array:
    if log.candidates is None:
        raise ValueError(
            "this agent chooses among candidates, which the log does not hold. Keep them with "
            "act(..., keep_candidates=True), and write decision.to_json(reward=...) to a .jsonl "
            "file; any other log needs an agent whose head has arms"
        )
    wanted, logged = agent.input_parser.context, log.context.shape[1]
    if agent.features != log.candidates.shape[2] or wanted not in (0, logged):
        raise ValueError(
            f"the agent takes candidates of {agent.features} features and a context of {wanted}, "
            f"but the log's have {log.candidates.shape[2]} and {logged}"
        )
    context = log.context if wanted else None
    chances = agent.probabilities(log.candidates, log.mask, context=context, offsets=log.offsets)
    return chances.numpy(force=True)


def _features(agent: OnlineAgent, context: pd.DataFrame | Array) -> Array:
    if not agent.features:
        return np.empty((len(context), 0))
    if not isinstance(context, pd.DataFrame):
        if context.shape[1] != agent.features:
            raise ValueError(
                f"the agent takes {agent.features} features, but the log's x has {context.shape[1]}"
            )
        return context
    if agent.encoding is not None:
        return limits.encode(agent.encoding, context)
    known = agent.input_parser.columns.get("x", [])
    names = [find_column(name, context.columns) for name in known] or list(context)
    if len(names) != agent.features:
        raise ValueError(
            f"the agent has no encoding and takes {agent.features} numbers, but the log's other "
            f"columns are {len(names)}: {listing(names)}; --ignore leaves one out"
        )
    numbers = []
    for name in names:
        column = Column.of(context, name)
        numbers.append(column.numbers("an agent without an encoding takes numbers only"))
        column.refuse(np.isnan(numbers[-1]), "cannot be given to an agent without an encoding")
    return np.stack(numbers, axis=1)
