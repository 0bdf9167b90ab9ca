"""Runs an experiment from its plan to its finished run folder."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from ensemble_torch import _checks
from ensemble_torch.lab.experiments import building, folder
from ensemble_torch.lab.experiments.experiment import load
from ensemble_torch.lab.experiments.plan import Plan, make_plan
from ensemble_torch.lab.results import report
from ensemble_torch.lab.running import workers
from ensemble_torch.lab.running.job import Job
from ensemble_torch.lab.running.progress import Progress
from ensemble_torch.storage.files import PathLike


def run_experiment(
    experiment: PathLike | Mapping[str, Any],
    out: PathLike,
    *,
    workers: int = 1,
    scheduler: str | None = None,
    resume: bool = False,
    **overrides: Any,
) -> dict[str, Any]:
    """What `ensemble-torch run` does. Returns the content of `summary.json`.

    `experiment` is a TOML file or a mapping of the same shape, and `overrides` replace its
    top-level keys. If an agent fails, RuntimeError is raised after the rest has been written.
    """
    plan = make_plan(load(experiment, overrides), _checks.whole("workers", workers))
    with Run(plan, Path(out), workers, scheduler, resume) as run:
        summary = run.play()
    if failures := report.failures(summary):
        raise RuntimeError("\n".join(failures))
    return summary


class Run(ExitStack):
    """Claims the run folder when made, and holds the cluster's connection until it is closed."""

    def __init__(
        self, plan: Plan, out: Path, processes: int, scheduler: str | None, resume: bool
    ) -> None:
        super().__init__()
        self.plan, self.out, self.processes = plan, out.absolute(), processes
        with ExitStack() as stack:
            stack.callback(building.forget)
            self.client = stack.enter_context(workers.connect(scheduler)) if scheduler else None
            folder.begin(out, plan, resume)
            self.push(stack.pop_all())

    def play(self) -> dict[str, Any]:
        """Plays whatever is unfinished, reports each cell as it ends, and returns the summary."""
        paths = folder.cell_paths(self.out, self.plan)
        cells = {path: list(self._jobs(n, path)) for n, path in enumerate(paths)}
        jobs = [job for cell in cells.values() for job in cell]
        remaining = Counter(job.cell_path for job in jobs)
        failed: dict[Path, dict[str, str]] = {path: {} for path in paths}
        with closing(Progress(self.out, jobs)) as bar, closing(self._play(jobs, bar)) as outcomes:
            for index, reason in outcomes:
                bar.finish(index)
                path = jobs[index].cell_path
                if reason is not None:
                    failed[path].setdefault(jobs[index].agent, reason)
                remaining[path] -= 1
                if not remaining[path]:
                    report.write_cell(path, cells[path], failed[path])
        if self.plan.experiment.sweep:
            report.write_sweep(self.out, self.plan.cells, paths)
        return folder.read_json(self.out / folder.SUMMARY)

    def _jobs(self, cell: int, path: Path) -> Iterator[Job]:
        """None if the cell is finished."""
        experiment, size = self.plan.cells[cell].experiment, self.plan.chunk_runs[cell]
        summary = path / folder.SUMMARY
        if summary.exists() and not report.failures(folder.read_json(summary)):
            return
        if not (path / folder.RECORD).exists():
            folder.write_record(path, experiment, [size], self.plan.tables)
        for agent in experiment.agents:
            for chunk, first in enumerate(range(0, experiment.runs, size)):
                yield Job(experiment, path, agent, chunk, min(size, experiment.runs - first))

    def _play(self, jobs: list[Job], progress: Progress) -> workers.Outcomes:
        if self.client:
            return workers.play_on_cluster(jobs, progress, self.client)
        if self.processes > 1:
            return workers.play_in_processes(jobs, progress, self.processes)
        return workers.play_here(jobs, progress)
