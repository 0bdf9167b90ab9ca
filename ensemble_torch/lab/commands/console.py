"""What the command line prints around a run."""

import shlex
import shutil
import sys
from pathlib import Path
from typing import Any

from ensemble_torch import _checks
from ensemble_torch.lab.experiments.experiment import Experiment
from ensemble_torch.lab.experiments.plan import make_plan
from ensemble_torch.lab.results import report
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
    plan = make_plan(experiment, _checks.whole("workers", workers))
    for description in dict.fromkeys(plan.descriptions):
        print(description, end="\n\n")
    with Run(plan, out, workers, scheduler, resume) as running:
        print(f"Writing to {out}", flush=True)
        summary = running.play()
    print(f"\n{_table(summary)}\n", flush=True)
    failures = report.failures(summary)
    for failure in failures:
        print(f"error: {failure}", file=sys.stderr)
    if failures:
        print("Tracebacks are in the agents' error.txt; --resume tries again.", file=sys.stderr)
    return not failures


def print_hint(out: Path) -> None:
    # `make demo` does not activate the environment that holds the program.
    beside = Path(sys.executable).with_name("tensorboard")
    program = "tensorboard" if shutil.which("tensorboard") or not beside.exists() else str(beside)
    command = shlex.join([program, "--logdir", str(out), "--host", "127.0.0.1"])
    print(f"To see the charts:\n  {command}")


def _table(summary: dict[str, Any]) -> str:
    rows = [("cell" if "cells" in summary else "", "agent", "regret", "± standard error")]
    for cell, content in summary.get("cells", {"": summary}).items():
        for name, result in content["agents"].items():
            error = "(one run)" if result["regret_se"] is None else f"± {result['regret_se']:,.2f}"
            rows.append((cell, name, f"{result['regret']:,.2f}", error))
    if len(rows) == 1:
        return "No agent finished."
    shown = rows[: MAX_ROWS + 1]
    a, b, c = (max(len(row[column]) for row in shown) for column in range(3))
    lines = [f"{r[0]:<{a}}  {r[1]:<{b}}  {r[2]:>{c}} {r[3]}" for r in shown]
    if len(rows) > len(shown):
        lines.append(f"... and {len(rows) - len(shown):,} more rows in the run folder")
    return "\n".join(lines)
