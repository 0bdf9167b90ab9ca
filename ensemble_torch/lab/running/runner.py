"""Runs an experiment from its plan to its finished run folder."""

from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from ensemble_torch import _paths
from ensemble_torch._paths import PathLike
from ensemble_torch.lab.experiments import building, folder
from ensemble_torch.lab.experiments.experiment import load
from ensemble_torch.lab.experiments.plan import Plan, make_plan
from ensemble_torch.lab.results import writing
from ensemble_torch.lab.running import workers
from ensemble_torch.lab.running.job import Job
from ensemble_torch.lab.running.progress import Progress
from ensemble_torch.lab.running.schedule import Schedule
from ensemble_torch.online.health import warn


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

    `experiment` is a TOML file or a mapping of the same shape, in which an environment, an agent
    or any setting may be a Python object. `overrides` replace its top-level keys. If an agent
    fails, RuntimeError is raised after the rest has been written.
    """
    plan = make_plan(load(experiment, overrides), workers, bool(scheduler))
    with Run(plan, _paths.local(out), scheduler, resume) as run:
        summary = run.play()
    for message in writing.warnings(summary):
        warn(message)
    if failures := writing.failures(summary):
        raise RuntimeError("\n".join(failures))
    return summary


class Run(ExitStack):
    """Claims the run folder when made, and holds the cluster's connection until it is closed."""

    def __init__(self, plan: Plan, out: Path, scheduler: str | None, resume: bool) -> None:
        super().__init__()
        self.plan, self.out = plan, out.absolute()
        with ExitStack() as stack:
            stack.callback(building.serve, "")
            self.client = stack.enter_context(workers.connect(scheduler)) if scheduler else None
            folder.begin(out, plan, resume)
            self.push(stack.pop_all())

    def play(self) -> dict[str, Any]:
        """Plays whatever is unfinished, reports each cell as it ends, and returns the summary."""
        schedule = Schedule(self.plan, self.out)
        jobs = schedule.jobs
        with closing(Progress(self.out, jobs)) as bar, closing(self._play(jobs, bar)) as outcomes:
            for index, reason in outcomes:
                bar.finish(index)
                schedule.end(jobs[index], reason)
        if self.plan.experiment.sweep:
            writing.write_sweep(self.out, self.plan.cells, schedule.paths)
        return folder.read_json(self.out / folder.SUMMARY)

    def _play(self, jobs: list[Job], progress: Progress) -> workers.Outcomes:
        if self.client:
            return workers.play_on_cluster(jobs, progress, self.client)
        if self.plan.workers > 1:
            return workers.play_in_processes(jobs, progress, self.plan.workers)
        return workers.play_here(jobs, progress)
