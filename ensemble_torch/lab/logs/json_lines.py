"""Reads the lines that `decision.to_json(reward=...)` writes, as single decisions."""

import fileinput
import json
import zlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from ensemble_torch.lab.logs.estimators import Array
from ensemble_torch.lab.logs.log import check_size
from ensemble_torch.online.decision import Decision, rewards_in_shape
from ensemble_torch.tables import limits

_ONLY_SINGLE = (
    "evaluate scores one action a decision, because the reward of a place in a list depends on "
    "the other places"
)


class Entry(NamedTuple):
    line: int
    decision: Decision
    reward: float


def has_ending(path: Path) -> bool:
    """Whether the name ends in .jsonl or .ndjson, perhaps with an ending such as .gz after it."""
    return any(ending.lower() in (".jsonl", ".ndjson") for ending in path.suffixes[-2:])


def read(path: Path, key: str, encoding: str) -> Iterator[Entry]:
    """An entry for each single decision and each row of a batch. `key` is that of the reward."""
    if not path.is_file():
        raise ValueError(f"there is no file {str(path)!r}")
    # Counting is much quicker than parsing, so a file that is too long is refused at once.
    check_size(sum(1 for _ in islice(_lines(path, encoding), limits.MAX_ROWS + 1)), 1)
    for line, text in _lines(path, encoding):
        try:
            singles = list(_singles(*_parse(text, key)))
        except ValueError as error:
            raise ValueError(f"line {line}: {error}") from error
        yield from (Entry(line, *single) for single in singles)


def _lines(path: Path, encoding: str) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    line = 0
    try:
        with fileinput.hook_compressed(path, "r", encoding=str(encoding)) as file:
            for line, text in enumerate(file, 1):
                if text.strip():
                    yield line, text
    except (UnicodeError, LookupError) as error:
        raise ValueError(
            f"cannot read {str(path)!r} as text ({error}). Name its encoding, such as --encoding "
            "utf-16; if it is compressed, its name must end in .gz or .bz2"
        ) from error
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"cannot read {str(path)!r} from line {line + 1}: {error}") from error


def _parse(text: str, key: str) -> tuple[Decision, Array]:
    try:
        fields = json.loads(text, object_pairs_hook=_without_repeats)
    except (json.JSONDecodeError, RecursionError) as error:
        cause = getattr(error, "msg", "it is nested too deeply").removesuffix(" at")
        raise ValueError(
            f"it is not one whole JSON object ({cause}). Each line must hold one decision and "
            "nothing else; remove a line that was cut off"
        ) from error
    if not isinstance(fields, dict):
        raise ValueError("it is not a JSON object; write each decision on a line of its own")
    try:
        decision = Decision.from_fields(fields)
    except KeyError as error:
        raise ValueError(f"it has no {error}, so it is not a decision's JSON") from error
    if fields.get(key) is None:
        raise ValueError(
            f"it has no {key!r}; write decision.to_json(reward=...), with 0 if nothing was earned"
        )
    return decision, rewards_in_shape(fields[key], decision.x.shape[:-1], key)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = {}
    for name, value in pairs:
        if name in fields:
            raise ValueError(f"it has the key {name!r} twice")
        fields[name] = value
    return fields


def _singles(decision: Decision, reward: Array) -> Iterator[tuple[Decision, float]]:
    if (decision.top_k or 1) > 1:
        raise ValueError(f"it is a top-k decision, or a place in one; {_ONLY_SINGLE}")
    if not reward.ndim:
        yield decision, float(reward)
        return
    if reward.shape[-1] > 1 and _may_be_unmarked_list(decision):
        raise ValueError(
            f"it looks like a top-k decision, with different actions for one x; {_ONLY_SINGLE}. "
            "If it is a batch, write each decision[i] on a line of its own"
        )
    for row in range(len(reward)):
        yield from _singles(decision[row], reward[row])


def _may_be_unmarked_list(decision: Decision) -> bool:
    """Release 0.1.0 wrote neither `top_k` nor `member`, and its agents always had features."""
    x = decision.x
    if decision.member is not None or not x.size:
        return False
    return x.ndim > 2 or ((x == x[0]).all() and len(decision.action.unique()) == len(x))
