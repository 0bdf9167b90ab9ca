"""Reads a finished run folder, of this release or an earlier one."""

import csv
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ensemble_torch import _paths
from ensemble_torch._paths import PathLike
from ensemble_torch.lab.experiments import folder
from ensemble_torch.lab.experiments.describing import as_text

if TYPE_CHECKING:
    import pandas as pd

Columns = dict[str, NDArray[Any]]


@dataclass
class Outcome:
    """One agent's result on one problem."""

    curves: Columns
    runs: Columns = field(default_factory=dict)
    """Empty for a release that did not keep each run's result."""
    warnings: list[str] = field(default_factory=list)
    resolved: dict[str, str] = field(default_factory=dict)
    """Its head, solver and temperature, if it has them and the release recorded them."""

    @property
    def regret(self) -> float:
        return float(self.curves["regret"][-1])

    @property
    def regret_se(self) -> float:
        return float(self.curves["regret_se"][-1])


@dataclass(frozen=True)
class Results:
    """`runs` has a row for each agent and run, and `curves` for each agent and kept step.

    For a sweep, both also have the column `cell` and a column for each swept key.
    """

    runs: "pd.DataFrame"
    curves: "pd.DataFrame"


def load_results(out: PathLike) -> Results:
    """The results in a run folder or a sweep's folder, as DataFrames."""
    import pandas as pd

    runs, curves = [], []
    for path, values in cells(_paths.local(out)):
        cell = {"cell": path.name, **as_columns(values)} if values else {}
        for name, outcome in read_cell(path).items():
            own = outcome.runs or {"run": np.empty(0, int), "regret": np.empty(0)}
            runs.append(pd.DataFrame({**cell, "agent": name, **own}))
            curves.append(pd.DataFrame({**cell, "agent": name, **outcome.curves}))
    if not curves:
        raise ValueError(f"no agent has finished in {out}")
    return Results(pd.concat(runs, ignore_index=True), pd.concat(curves, ignore_index=True))


def cells(out: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    """The folder of each cell, and its swept values."""
    if not (out / folder.SUMMARY).exists():
        is_begun = (out / folder.RECORD).exists()
        cause = "is not finished: continue it with --resume" if is_begun else "is not a run folder"
        raise ValueError(f"{out} {cause}")
    summary = folder.read_json(out / folder.SUMMARY)
    for name, cell in summary.get("cells", {"": {"values": {}}}).items():
        yield out / name, cell["values"]


def as_columns(values: dict[str, Any]) -> dict[str, Any]:
    """Swept values, each as one number or one text."""
    return {k: v if type(v) in (int, float) else as_text(v) for k, v in values.items()}


def read_cell(path: Path) -> dict[str, Outcome]:
    """The agents that have finished, by name."""
    if not (path / folder.SUMMARY).exists():
        return {}
    summary = folder.read_json(path / folder.SUMMARY)
    names = list(summary["agents"])
    curves = _by_agent(path / folder.CURVES, names) if names else {}
    runs = _by_agent(path / folder.RUNS, names) if (path / folder.RUNS).exists() else {}
    experiment = folder.read_json(path / folder.RECORD)["experiment"]
    outcomes = {}
    for name in names:
        curve, each = curves[name], runs.get(name, {})
        if not {"step", "regret_se"} <= set(curve) or curve["step"][-1] != experiment["steps"]:
            raise ValueError(f"{path / folder.CURVES} is damaged: it lacks results of {name}")
        if each and not np.array_equal(each.get("run", ()), range(experiment["runs"])):
            raise ValueError(
                f"{path / folder.RUNS} is damaged: it must have {name}'s runs in order"
            )
        warnings, resolved = (summary.get(key, {}).get(name) for key in ("warnings", "resolved"))
        outcomes[name] = Outcome(curve, each, warnings or [], resolved or {})
    return outcomes


def _by_agent(path: Path, names: list[str]) -> dict[str, Columns]:
    """Each agent's columns, without those that only other agents have."""
    rows: dict[str, list[dict[str, str]]] = {}
    try:
        with path.open(newline="", encoding="utf-8-sig") as file:
            for row in csv.DictReader(file):
                rows.setdefault(row.pop("agent"), []).append(row)
        return {name: _columns(rows.get(folder.csv_field(name), [])) for name in names}
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged, or was saved by another program: {error}") from error


def _columns(rows: list[dict[str, str]]) -> Columns:
    used = {key for row in rows for key, text in row.items() if text != ""}
    columns = {}
    for key in rows[0] if rows else ():
        if key in used or key.removesuffix("_se") in used:
            numbers = np.array([float(row[key] or "nan") for row in rows])
            columns[key] = numbers.astype(int) if key in ("step", "run") else numbers
    return columns
