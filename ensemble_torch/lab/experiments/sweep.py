"""The grid of experiments that a [sweep] table stands for."""

import copy
import itertools
import json
import math
from dataclasses import asdict, dataclass
from typing import Any

from ensemble_torch import _checks
from ensemble_torch.lab.experiments.experiment import Experiment, blame

MAX_CELLS = 10_000


@dataclass(frozen=True)
class Cell:
    """One combination of the swept values. Without a sweep there is one, with no values."""

    values: dict[str, Any]
    experiment: Experiment

    @property
    def label(self) -> str:
        return label(self.values)


def cells(experiment: Experiment) -> list[Cell]:
    sweep = experiment.sweep
    for key, values in sweep.items():
        if not isinstance(values, list) or not values:
            raise ValueError(f"the sweep needs a list of values for {key}, not {values!r}")
    count = math.prod(map(len, sweep.values()))
    if count > MAX_CELLS:
        raise ValueError(f"the sweep has {count:,} cells, and the limit is {MAX_CELLS:,}")
    grid = itertools.product(*sweep.values())
    return [_cell(experiment, dict(zip(sweep, point, strict=True))) for point in grid]


def label(values: dict[str, Any]) -> str:
    """Such as "members=10,noise_std=0.5". Keys are shortened if their last parts all differ."""
    short = {key.rsplit(".", 1)[-1]: value for key, value in values.items()}
    shown = short if len(short) == len(values) else values
    return ",".join(f"{key}={as_text(value)}" for key, value in shown.items())


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _cell(experiment: Experiment, values: dict[str, Any]) -> Cell:
    settings = asdict(experiment)
    del settings["sweep"]
    # A swept head goes in before the settings that are swept inside it.
    for key in sorted(values, key=len):
        with blame(f"sweep key {key!r}"):
            _assign(settings, _parts(key, settings), copy.deepcopy(values[key]))
    with blame("sweep"):
        return Cell(values, Experiment(**settings))


def _parts(key: str, settings: dict[str, Any]) -> list[str]:
    """The steps of a dotted key. An agent's name may itself hold dots."""
    first, *rest = key.split(".")
    _checks.choice("experiment key", first, settings)
    if first != "agents":
        if rest and first != "environment":
            raise ValueError(f"{first} has no settings inside it")
        return [first, *rest]
    for cut in range(len(rest), 0, -1):
        if (name := ".".join(rest[:cut])) in settings["agents"]:
            return [first, name, *rest[cut:]]
    raise ValueError(f"it names no agent; choose from: {', '.join(settings['agents'])}")


def _assign(table: dict[str, Any], parts: list[str], value: Any) -> None:
    for part in parts[:-1]:
        inner = table.get(part, {})
        table[part] = table = {"kind": inner} if isinstance(inner, str) else inner
        if not isinstance(table, dict):
            raise ValueError(f"{part} has no settings inside it")
    table[parts[-1]] = value
