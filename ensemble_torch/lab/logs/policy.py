"""What a user's own agent would do on each row of a log."""

import numpy as np
import pandas as pd

from ensemble_torch.lab.logs.estimators import Array
from ensemble_torch.lab.logs.reading import Log
from ensemble_torch.online.agent import OnlineAgent
from ensemble_torch.tables import limits
from ensemble_torch.tables.columns import Column, listing, plain_name, to_number

_BLOCK = 1024  # Rows that are scored at once, which bounds the memory.


def agent_chances(agent: OnlineAgent, log: Log) -> Array:
    """(rows, logged actions). A row sums to less than 1 if the log lacks some of the arms."""
    if agent.arms is None:
        raise ValueError(
            "this agent chooses among candidates, which a log of one context a row does not "
            "hold; evaluate needs an agent whose head has arms"
        )
    arms = _arms(agent, agent.arms, log.actions.names)
    x = _features(agent, log.context)
    blocks = np.split(x, range(_BLOCK, len(x), _BLOCK))
    chances = np.vstack([agent.probabilities(block).cpu().numpy()[:, arms] for block in blocks])
    return chances * (np.array(arms) >= 0)


def _arms(agent: OnlineAgent, count: int, names: list[str]) -> list[int]:
    """The agent's arm for each logged action; −1 for a name that it does not know."""
    known = agent.encoding.arms if agent.encoding else None
    if known is None:
        if wrong := [name for name in names if to_number(name) not in range(count)]:
            raise ValueError(
                f"the agent's actions are numbered 0 to {count - 1}, but the log has "
                f"{listing(wrong, 5)}; to use names, give the agent an encoding with arms"
            )
        return [int(to_number(name)) for name in names]
    places = {plain_name(name): arm for arm, name in enumerate(known[:count])}
    arms = [places.get(plain_name(name), -1) for name in names]
    if max(arms) < 0:
        raise ValueError(
            f"the log's actions ({listing(names, 5)}) are not the agent's ({listing(known, 5)})"
        )
    return arms


def _features(agent: OnlineAgent, context: pd.DataFrame) -> Array:
    if agent.encoding is not None:
        return limits.encode(agent.encoding, context)
    if context.shape[1] != agent.features:
        raise ValueError(
            f"the agent has no encoding and takes {agent.features} numbers, but the log's other "
            f"columns are {context.shape[1]}: {listing(list(context))}; --ignore leaves one out"
        )
    numbers = []
    for name in context.columns:
        column = Column.of(context, name)
        numbers.append(column.numbers("an agent without an encoding takes numbers only"))
        column.refuse(np.isnan(numbers[-1]), "cannot be given to an agent without an encoding")
    return np.stack(numbers, axis=1)
