"""Reads a table or a file of JSON Lines as a log of decisions."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from ensemble_torch import _paths
from ensemble_torch.lab.logs import json_lines
from ensemble_torch.lab.logs.log import Log, check_probabilities, check_rewards, check_size
from ensemble_torch.lab.logs.stacking import stack
from ensemble_torch.tables.classes import read_classes
from ensemble_torch.tables.columns import Column, find_column
from ensemble_torch.tables.options import ReadOptions
from ensemble_torch.tables.reading import read_table, select_columns


def read_log(
    source: str | Path | pd.DataFrame,
    action: str | None,
    reward: str | None,
    probability: str | None,
    ignore: Sequence[str],
    options: ReadOptions,
    columns: dict[str, list[str]],
) -> Log:
    """`columns` has the labels by which the agent that is to be scored orders its features."""
    if isinstance(source, str | Path) and json_lines.has_ending(path := _paths.local(source)):
        _refuse_table_settings(action, probability, ignore, options)
        return stack(json_lines.read(path, reward or "reward", options.encoding), columns)
    if action is None or reward is None:
        raise ValueError(
            "name the table's columns with --action and --reward; if the log is JSON Lines of "
            "decisions, its name must end in .jsonl or .ndjson"
        )
    roles = [action, reward] + ([] if probability is None else [probability])
    if isinstance(source, pd.DataFrame):
        return _from_table(select_columns(source, roles, ignore, options), roles, is_text=False)
    return _from_table(read_table(source, options, roles, ignore), roles, is_text=True)


def _from_table(frame: pd.DataFrame, roles: list[str], is_text: bool) -> Log:
    """`roles` are the columns of the action, the reward and perhaps the probability."""
    roles = [find_column(name, frame.columns) for name in roles]
    if len(set(roles)) < len(roles):
        raise ValueError("the action, the reward and the probability must be different columns")
    actions = read_classes(frame, roles[0])
    check_size(len(frame), len(actions.names))
    column = Column.of(frame, roles[1])
    rewards = column.numbers("a reward is a number, true or false")
    check_rewards(f"column {column.name!r}", rewards, column.refuse)
    if roles[2:]:
        column = Column.of(frame, roles[2])
        chances = column.numbers("a probability is a number in (0, 1]")
        check_probabilities(chances, column.refuse)
    else:
        chances = np.bincount(actions.arms)[actions.arms] / len(frame)
    mask = np.broadcast_to(True, (len(frame), len(actions.names)))
    return Log(frame.drop(columns=roles), actions, rewards, chances, mask, is_text=is_text)


def _refuse_table_settings(
    action: str | None, probability: str | None, ignore: Sequence[str], options: ReadOptions
) -> None:
    plain = vars(ReadOptions(encoding=options.encoding))
    given = {
        "action": action not in (None, "action", "arm"),
        "probability": probability not in (None, "probability"),
        "ignore": len(ignore) > 0,
        **{name.replace("_", "-"): value != plain[name] for name, value in vars(options).items()},
    }
    if flags := [f"--{name}" for name in given if given[name]]:
        raise ValueError(f"JSON Lines of decisions have a fixed form: leave out {', '.join(flags)}")
