"""How far the jobs are, told through files so that it works for processes and clusters alike.

Each job keeps its count of steps in a folder that belongs to one invocation. When that folder's
marker goes, because the invocation has ended or a later one has taken over, the job stops. So a job
left on a cluster by a killed client does not write beside the resumed one. A job also has
one owner, the worker that took it last, as a retiring Dask worker plays on for a while.
"""

import shutil
import sys
import uuid
from contextlib import suppress
from pathlib import Path

from tqdm import tqdm

from ensemble_torch._paths import HEX_ID
from ensemble_torch.lab.running.job import Job, Report

_MARKER = "wanted"


class Dismissed(Exception):
    """Nobody is waiting for this job any more."""


def owner_file(path: Path) -> Path:
    """Returns the file that names the worker of the job with this file, once one has started it."""
    return path.with_name(f"owner-{path.name}")


def claim(path: Path) -> Report:
    """Takes over the job with this file. The result reports its steps, while it is still ours."""
    owner, token = owner_file(path), uuid.uuid4().hex
    with suppress(FileNotFoundError):
        owner.write_text(token)

    def report(steps: int) -> None:
        try:
            path.with_name(_MARKER).stat()
            if owner.read_text() != token:
                raise Dismissed("another worker has taken over this job")
            path.write_text(str(steps))
        except FileNotFoundError as error:
            raise Dismissed(f"this worker cannot see the run folder {path.parents[1]}") from error

    return report


class Progress:
    """The bar over all jobs, counted in steps of single runs."""

    def __init__(self, out: Path, jobs: list[Job]) -> None:
        for stale in list(out.glob(f".progress-{HEX_ID}")):
            _remove(stale)
        self.folder = out.absolute() / f".progress-{uuid.uuid4().hex}"
        self.folder.mkdir()
        (self.folder / _MARKER).touch()
        self.jobs = jobs
        self.finished = 0
        total = sum(job.runs * job.experiment.steps for job in jobs)
        pause = 0.1 if sys.stderr.isatty() else 10  # A log file keeps every redrawing.
        self.bar = tqdm(
            total=total, unit="step", unit_scale=True, leave=False, miniters=1, mininterval=pause
        )

    def file(self, index: int) -> Path:
        return self.folder / str(index)

    def refresh(self) -> None:
        if not (self.folder / _MARKER).exists():
            raise ValueError(f"another process has resumed or removed {self.folder.parent}")
        played = self.finished
        for file in self.folder.glob("[0-9]*"):
            with suppress(ValueError, FileNotFoundError):  # It is empty while being written.
                played += int(file.read_text()) * self.jobs[int(file.name)].runs
        self.bar.update(max(0, played - self.bar.n))

    def finish(self, index: int) -> None:
        self.finished += self.jobs[index].runs * self.jobs[index].experiment.steps
        self.file(index).unlink(missing_ok=True)
        self.refresh()

    def say(self, message: str) -> None:
        self.bar.write(message, file=sys.stderr)

    def close(self) -> None:
        self.bar.close()
        _remove(self.folder)


def _remove(folder: Path) -> None:
    # Windows cannot move or empty a folder while a job has a file open. A later command will.
    (folder / _MARKER).unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)
