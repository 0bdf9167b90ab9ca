"""Turns finished jobs into a run folder's results."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ensemble_torch.lab.experiments import building, folder
from ensemble_torch.lab.experiments.experiment import Experiment
from ensemble_torch.lab.experiments.sweep import Cell, as_text
from ensemble_torch.lab.results.curves import Curves
from ensemble_torch.lab.running.job import Job

Columns = dict[str, NDArray[Any]]


def write_cell(path: Path, jobs: list[Job], failed: dict[str, str]) -> None:
    """Writes the results of the agents that did not fail. The summary comes last."""
    from ensemble_torch.lab.results import (
        plots,  # Only now, so that no worker waits for matplotlib.
    )

    experiment, tables = jobs[0].experiment, {}
    for name in experiment.agents:
        if name not in failed:
            try:
                tables[name] = _finish([job for job in jobs if job.agent == name])
            except ValueError as error:
                failed[name] = str(error)
    if tables:
        folder.write_csv(path / "curves.csv", list(_curve_rows(tables)))
        plots.regret(path / "regret.png", tables, experiment.bounds)
        if experiment.mismatch:
            plots.mismatch(path / "mismatch.png", tables)
    summary: dict[str, Any] = {"agents": {name: _final(table) for name, table in tables.items()}}
    folder.write_json(path / folder.SUMMARY, summary | ({"failed": failed} if failed else {}))
    if not failed:
        for name in tables:
            for pattern in ("chunk-*", "error.txt", ".*.partial"):
                for leftover in (path / folder.safe_name(name)).glob(pattern):
                    leftover.unlink(missing_ok=True)


def write_sweep(out: Path, cells: list[Cell], paths: list[Path]) -> None:
    from ensemble_torch.lab.results import plots

    summaries, rows = {}, []
    for cell, path in zip(cells, paths, strict=True):
        summary = folder.read_json(path / folder.SUMMARY)
        del summary["format_version"]
        summaries[path.name] = {"values": cell.values, **summary}
        values = {k: v if type(v) in (int, float) else as_text(v) for k, v in cell.values.items()}
        for name in cell.experiment.agents:
            result = summary["agents"].get(name) or {"failed": summary["failed"][name]}
            rows.append({"cell": path.name, **values, "agent": name, **result})
    folder.write_csv(out / "sweep.csv", rows)
    plots.sweep(out / "regret.png", [row for row in rows if "regret" in row], list(cells[0].values))
    folder.write_json(out / folder.SUMMARY, {"cells": summaries})


def failures(summary: dict[str, Any]) -> list[str]:
    """A line for each agent that failed, in a cell's summary or a sweep's."""
    return [
        f"{name}{f' in {cell}' if cell else ''} failed: {reason}"
        for cell, content in summary.get("cells", {"": summary}).items()
        for name, reason in content.get("failed", {}).items()
    ]


def _finish(chunks: list[Job]) -> Columns:
    """One agent's columns of curves.csv. TensorBoard gets what the live chunk could not show."""
    first, curves = chunks[0], Curves.load(chunks[0].result)
    for job in chunks[1:]:
        curves.merge(Curves.load(job.result))
    bounds = _bounds(first.experiment, first.agent, curves)
    if len(chunks) > 1 or bounds:
        first.draw(curves, bounds).close()
    columns: Columns = {"step": curves.steps}
    for name, mean in curves.mean.items():
        if name != "speed":  # Without it, equal experiments give equal files.
            columns |= {name: mean, f"{name}_se": curves.error(name)}
    return columns | bounds


def _bounds(experiment: Experiment, name: str, curves: Curves) -> Columns:
    if not (experiment.bounds or experiment.mismatch):
        return {}
    from ensemble_torch.theory.applicable import bounds

    environment, agent = building.environment(experiment), building.agent(experiment, name)
    return bounds(environment, agent, curves.steps, curves.mean.get("hellinger"), experiment.delay)


def _curve_rows(tables: dict[str, Columns]) -> Iterator[dict[str, Any]]:
    for name, table in tables.items():
        for values in zip(*(np.asarray(column).tolist() for column in table.values()), strict=True):
            yield {"agent": name, **dict(zip(table, values, strict=True))}


def _final(table: Columns) -> dict[str, float | None]:
    """JSON has no NaN, so the standard error of a single run is null."""
    last = {name: float(table[name][-1]) for name in ("regret", "regret_se")}
    return {name: None if math.isnan(value) else value for name, value in last.items()}
