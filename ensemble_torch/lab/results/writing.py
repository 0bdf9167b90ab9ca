"""Turns finished jobs into a run folder's results."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ensemble_torch.lab.experiments import building, folder
from ensemble_torch.lab.experiments.describing import described
from ensemble_torch.lab.experiments.experiment import Experiment
from ensemble_torch.lab.experiments.sweep import Cell
from ensemble_torch.lab.results.curves import Curves
from ensemble_torch.lab.results.reading import Columns, Outcome, as_columns
from ensemble_torch.lab.running import checkup
from ensemble_torch.lab.running.job import Job


def finish(chunks: list[Job]) -> Outcome:
    """One agent's result. TensorBoard gets what the live chunk could not show."""
    first, curves = chunks[0], Curves.load(chunks[0].result)
    for job in chunks[1:]:
        curves.merge(Curves.load(job.result))
    bounds = _bounds(first.experiment, first.agent, curves)
    columns: Columns = {"step": curves.steps}
    for name, mean in curves.mean.items():
        if name != "speed":  # Without it, equal experiments give equal files.
            columns |= {name: mean, f"{name}_se": curves.error(name)}
    totals = {name: each for name, each in curves.totals.items() if name not in checkup.TROUBLES}
    runs = {"run": np.arange(curves.runs), **totals} if totals else {}
    outcome = Outcome(columns | curves.ratios() | bounds, runs, checkup.messages(curves.totals))
    outcome.resolved = building.resolved(first.experiment, first.agent)
    board = first.draw(curves, bounds) if len(chunks) > 1 or bounds else first.reopen()
    board.result(first.experiment.steps, outcome.regret, outcome.regret_se, outcome.warnings)
    board.close()
    return outcome


def write_cell(
    path: Path, experiment: Experiment, outcomes: dict[str, Outcome], failed: dict[str, str]
) -> None:
    """Writes the results of the agents that did not fail. The summary comes last."""
    from ensemble_torch.lab.results import plots  # Only now, so that no worker waits for it.

    outcomes = {name: outcomes[name] for name in experiment.agents if name in outcomes}
    if outcomes:
        curves = {name: outcome.curves for name, outcome in outcomes.items()}
        folder.write_csv(path / folder.CURVES, list(_rows(curves)))
        if runs := list(_rows({name: outcome.runs for name, outcome in outcomes.items()})):
            folder.write_csv(path / folder.RUNS, runs)
        names = list(experiment.agents)
        plots.regret(path / "regret.png", curves, names, experiment.bounds)
        if experiment.mismatch:
            plots.mismatch(path / "mismatch.png", curves, names)
    warnings = {name: outcome.warnings for name, outcome in outcomes.items() if outcome.warnings}
    resolved = {name: outcome.resolved for name, outcome in outcomes.items() if outcome.resolved}
    parts = {"resolved": resolved, "failed": failed, "warnings": warnings}
    remarks = {key: part for key, part in parts.items() if part}
    finals = {name: _final(outcome) for name, outcome in outcomes.items()}
    folder.write_json(path / folder.SUMMARY, {"agents": finals, **remarks})


def write_sweep(out: Path, cells: list[Cell], paths: list[Path]) -> None:
    from ensemble_torch.lab.results import plots

    summaries, rows, points = {}, [], []
    for cell, path in zip(cells, paths, strict=True):
        summary = folder.read_json(path / folder.SUMMARY)
        del summary["format_version"]
        values = described(cell.values)
        summaries[path.name] = {"values": values, **summary}
        for name in cell.experiment.agents:
            result = summary["agents"].get(name) or {"failed": summary["failed"][name]}
            rows.append({"cell": path.name, **as_columns(values), "agent": name, **result})
            if "regret" in result:
                points.append((name, values, result["regret"], result["regret_se"] or math.nan))
    folder.write_csv(out / "sweep.csv", rows)
    if points:
        plots.sweep(out / "regret.png", points, list(cells[0].experiment.agents))
    folder.write_json(out / folder.SUMMARY, {"cells": summaries})


def failures(summary: dict[str, Any]) -> list[str]:
    """A line for each agent that failed, in a cell's summary or a sweep's."""
    return [f"{who} failed: {reason}" for who, reason in _remarks(summary, "failed")]


def warnings(summary: dict[str, Any]) -> list[str]:
    return [f"{who}: {line}" for who, lines in _remarks(summary, "warnings") for line in lines]


def _remarks(summary: dict[str, Any], key: str) -> Iterator[tuple[str, Any]]:
    for cell, content in summary.get("cells", {"": summary}).items():
        for name, remark in content.get(key, {}).items():
            yield f"{name} in {cell}" if cell else name, remark


def _bounds(experiment: Experiment, name: str, curves: Curves) -> Columns:
    if not (experiment.bounds or experiment.mismatch):
        return {}
    from ensemble_torch.theory.applicable import bounds

    environment, agent = building.environment(experiment), building.agent(experiment, name)
    return bounds(environment, agent, curves.steps, curves.mean.get("hellinger"), experiment.delay)


def _rows(tables: dict[str, Columns]) -> Iterator[dict[str, Any]]:
    for name, table in tables.items():
        for values in zip(*(np.asarray(column).tolist() for column in table.values()), strict=True):
            yield {"agent": name, **dict(zip(table, values, strict=True))}


def _final(outcome: Outcome) -> dict[str, float | None]:
    """JSON has no NaN, so the standard error of a single run is null."""
    error = None if math.isnan(outcome.regret_se) else outcome.regret_se
    return {"regret": outcome.regret, "regret_se": error}
