"""Which jobs an experiment still needs, and which cells wait for them."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ensemble_torch.lab.experiments import folder, sweep
from ensemble_torch.lab.experiments.describing import brief, described, label
from ensemble_torch.lab.experiments.experiment import Experiment
from ensemble_torch.lab.experiments.plan import Plan
from ensemble_torch.lab.results import writing
from ensemble_torch.lab.results.reading import Outcome, read_cell
from ensemble_torch.lab.running.job import Job

SHARED = "shared"
"""A sweep's folder for the agents that several cells have in common."""


@dataclass
class _Cell:
    path: Path
    experiment: Experiment
    waits_for: set[str]
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)


@dataclass
class _Entry:
    """One agent with one setting of its own, on one problem."""

    chunks: list[Job]
    cells: list[_Cell] = field(default_factory=list)
    ended: int = 0
    failure: str | None = None


class Schedule:
    """Plays each entry once, however many cells have it, and writes a cell when it is complete."""

    def __init__(self, plan: Plan, out: Path) -> None:
        self.plan, self.out, self.paths = plan, out, folder.cell_paths(out, plan)
        self._homes: dict[str, dict[str, Path]] = {}
        self._entries: dict[tuple[Path, str], _Entry] = {}
        self._needs: dict[Path, list[_Entry]] = {}
        for cell, path, size in zip(plan.cells, self.paths, plan.chunk_runs, strict=True):
            self._add(cell, path, size)
        self.jobs = [job for entry in self._entries.values() for job in entry.chunks]

    def end(self, job: Job, failure: str | None) -> None:
        entry = self._entries[job.home, job.agent]
        entry.ended, entry.failure = entry.ended + 1, entry.failure or failure
        if entry.ended < len(entry.chunks):
            return
        try:
            outcome = None if entry.failure else writing.finish(entry.chunks)
        except ValueError as error:
            outcome, entry.failure = None, str(error)
        for cell in entry.cells:
            if outcome is None:
                cell.failed[job.agent] = str(entry.failure)
            else:
                cell.outcomes[job.agent] = outcome
            cell.waits_for.remove(job.agent)
            if not cell.waits_for:
                self._write(cell)

    def _add(self, cell: sweep.Cell, path: Path, size: int) -> None:
        experiment, known = cell.experiment, folder.read_summary(path)
        waiting = _Cell(path, experiment, experiment.agents.keys() - known["agents"])
        if waiting.waits_for or "failed" in known:
            outcomes = read_cell(path)  # Damaged results are refused now, and not after the work.
            folder.write_record(path, experiment, [size], self.plan.tables)
            if not waiting.waits_for:  # The agents that failed have been removed.
                writing.write_cell(path, experiment, outcomes, {})
        for name in experiment.agents:
            home = self._home(cell, path, name)
            if name in waiting.waits_for:
                if (home, name) not in self._entries:
                    self._entries[home, name] = _Entry(self._chunks(cell, home, name, size))
                self._entries[home, name].cells.append(waiting)
                self._needs.setdefault(path, []).append(self._entries[home, name])

    def _home(self, cell: sweep.Cell, path: Path, name: str) -> Path:
        """Where an agent's folder goes, so that its path names no setting that it lacks."""
        own = sweep.own_values(cell.values, name, cell.experiment.agents)
        if len(own) == len(cell.values):
            return path
        homes, key = self._homes.setdefault(name, {}), json.dumps(described(own))
        numbered = folder.safe_name(f"{len(homes) + 1}-{label(own)}"[:60]) if own else ""
        return homes.setdefault(key, self.out / SHARED / numbered)

    def _chunks(self, cell: sweep.Cell, home: Path, name: str, size: int) -> list[Job]:
        experiment, names = cell.experiment, (_problem(cell), self.plan.command)
        return [
            Job(experiment, home, name, chunk, min(size, experiment.runs - first), *names)
            for chunk, first in enumerate(range(0, experiment.runs, size))
        ]

    def _write(self, cell: _Cell) -> None:
        outcomes, cell.outcomes = read_cell(cell.path) | cell.outcomes, {}
        writing.write_cell(cell.path, cell.experiment, outcomes, cell.failed)
        for entry in self._needs.pop(cell.path):
            if not entry.failure and not any(other.path in self._needs for other in entry.cells):
                entry.chunks[0].clean_up()


def _problem(cell: sweep.Cell) -> str:
    """The environment's kind, its table, and any swept values that make it another problem."""
    environment = described(cell.experiment.environment)
    shown: dict[str, Any] = {k: environment[k] for k in ("kind", "path") if k in environment}
    if "environment" in cell.values:
        shown = environment
    for key, value in described(cell.values).items():
        if key != "environment" and not key.startswith("agents."):
            shown[key.removeprefix("environment.")] = value
    return brief(shown)
