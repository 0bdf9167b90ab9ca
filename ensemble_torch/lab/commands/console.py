"""What the command line prints around a run."""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from ensemble_torch.lab.experiments.experiment import Experiment
from ensemble_torch.lab.experiments.plan import make_plan
from ensemble_torch.lab.results import comparison, typesetting, writing
from ensemble_torch.lab.running.runner import Run

MAX_ROWS = 60


def run(
    experiment: Experiment,
    out: Path,
    workers: int = 1,
    scheduler: str | None = None,
    resume: bool = False,
) -> bool:
    """Runs an experiment, prints its table, and says whether every agent finished."""
    plan = make_plan(experiment, workers, bool(scheduler))
    for description in dict.fromkeys(plan.descriptions):
        print(description, end="\n\n")
    with Run(plan, out, scheduler, resume) as running:
        print(f"Writing to {out}", flush=True)
        summary = running.play()
    print(f"\n{_table(out)}\n", flush=True)
    for warning in writing.warnings(summary):
        print(f"warning: {warning}", file=sys.stderr)
    failures = writing.failures(summary)
    for failure in failures:
        print(f"error: {failure}", file=sys.stderr)
    if failures:
        print("Tracebacks are in the agents' error.txt; --resume tries again.", file=sys.stderr)
    return not failures


def print_hint(out: Path) -> None:
    # `make demo` does not activate the environment that holds the program.
    beside = Path(sys.executable).with_name("tensorboard")
    program = "tensorboard" if shutil.which("tensorboard") or not beside.exists() else str(beside)
    join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
    command = join([program, "--logdir", str(out), "--host", "127.0.0.1"])
    print(f"To see the charts:\n  {command}")


def _table(out: Path) -> str:
    """Each agent beside the best on its problem."""
    rows = []
    for problem in (each for each in comparison.problems([out]) if each.agents):
        best = min(problem.agents, key=lambda name: problem.agents[name].regret)
        rows += [
            row._replace(verdict="lowest") if row.agent == best else row
            for row in typesetting.rows(problem, best, digits=2)
        ]
    if not rows:
        return "No agent finished."
    lines = [typesetting.plain(rows[:MAX_ROWS])]
    if len(rows) > MAX_ROWS:
        lines.append(f"... and {len(rows) - MAX_ROWS:,} more rows in the run folder")
    lines.append(
        "Regrets are means ± standard errors. Differences are from the lowest, run by run."
    )
    return "\n".join(lines)
