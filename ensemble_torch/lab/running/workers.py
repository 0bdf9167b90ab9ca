"""Plays jobs in this process, in local worker processes or on a Dask cluster."""

import hashlib
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ProcessPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ensemble_torch.environments import Environment
from ensemble_torch.lab.experiments import building
from ensemble_torch.lab.running.job import REPORT_SECONDS, Job
from ensemble_torch.lab.running.progress import Dismissed, Progress, claim, owner_file

# The index of each job as it ends, with the reason if it failed.
Outcomes = Generator[tuple[int, str | None]]

CLUSTER_QUEUE = 5000
_LOOK_SECONDS = 2.0
_MOST_UNSTARTED = 20


def play_here(jobs: list[Job], progress: Progress) -> Outcomes:
    for index, job in enumerate(jobs):
        yield index, _attempt(job, progress.file(index), progress.refresh)


def play_in_processes(jobs: list[Job], progress: Progress, workers: int) -> Outcomes:
    # A pool for each worker, because a process that dies takes its whole pool with it.
    pools: list[Executor] = []

    def new_pool() -> Executor:
        pools.append(ProcessPoolExecutor(1, _process_context(), _start_worker))
        with _holding_back_ctrl_c():
            pools[-1].submit(int)  # The process starts with its first task.
        return pools[-1]

    try:
        yield from _share_out(jobs, progress, workers, new_pool)
    finally:
        progress.close()  # This stops the jobs that are still playing.
        for pool in pools:
            pool.shutdown()


def play_on_cluster(jobs: list[Job], progress: Progress, client: Any) -> Outcomes:
    executor = client.get_executor(pure=False)
    had_workers, next_look = True, 0.0

    def look_for_workers() -> None:
        nonlocal had_workers, next_look
        if time.monotonic() >= next_look:
            has_workers = bool(client.nthreads())
            if had_workers and not has_workers:
                progress.say(
                    f"Waiting: the scheduler at {client.scheduler.address} has no workers."
                )
            had_workers, next_look = has_workers, time.monotonic() + _LOOK_SECONDS

    jobs = _with_stored_environments(jobs, progress.folder)
    yield from _share_out(jobs, progress, CLUSTER_QUEUE, lambda: executor, look_for_workers)


class _Stored(NamedTuple):
    """An environment in a file. The hash travels with the job, so only our own pickle is run."""

    path: Path
    sha256: str


def _with_stored_environments(jobs: list[Job], folder: Path) -> list[Job]:
    """Moves environment objects to files, so that a large table is not sent with every job."""
    import cloudpickle  # type: ignore[import-untyped]  # It comes with Dask.

    stored: dict[int, Any] = {}
    for job in jobs:
        if isinstance(own := job.experiment.environment, Environment) and id(own) not in stored:
            digest = hashlib.sha256(content := cloudpickle.dumps(own)).hexdigest()
            (path := folder / f"environment-{digest}").write_bytes(content)
            stored[id(own)] = {"kind": _Stored(path, digest)}
    return [_in(job, stored.get(id(own := job.experiment.environment), own)) for job in jobs]


@lru_cache(maxsize=1)
def _fetched(stored: _Stored) -> Environment:
    content = stored.path.read_bytes()
    if hashlib.sha256(content).hexdigest() != stored.sha256:
        raise ValueError(f"{stored.path} has changed")
    return pickle.loads(content)


def _in(job: Job, environment: Any) -> Job:
    return replace(job, experiment=replace(job.experiment, environment=environment))


def connect(scheduler: str) -> Any:
    try:
        from distributed import Client
    except ImportError as error:
        raise ValueError("a scheduler needs Dask: pip install 'ensemble-torch[dask]'") from error
    return Client(scheduler, set_as_default=False)


def _share_out(
    jobs: list[Job],
    progress: Progress,
    slots: int,
    new_slot: Callable[[], Executor],
    while_waiting: Callable[[], None] = lambda: None,
) -> Outcomes:
    """Keeps one job in each slot. A slot whose worker has died is replaced.

    Its job is played again for as long as it reaches a new checkpoint each time. Dask also blames
    a job that was only waiting at that worker, so one that never started is submitted again too.
    """
    waiting = deque(range(len(jobs)))
    idle: list[Executor] = []
    running: dict[Future[str | None], tuple[int, Executor, int]] = {}
    ended: list[tuple[int, str | None]] = []
    unstarted: Counter[int] = Counter()
    while waiting or running or ended:
        while waiting and len(running) < slots:
            index, slot = waiting.popleft(), idle.pop() if idle else new_slot()
            before = jobs[index].saved_at()
            owner_file(progress.file(index)).unlink(missing_ok=True)
            running[slot.submit(_attempt, jobs[index], progress.file(index))] = index, slot, before
        # Only now, so that no worker waits while the caller draws a report.
        while ended:
            yield ended.pop()
        for future in wait(running, REPORT_SECONDS, FIRST_COMPLETED).done:
            index, slot, before = running.pop(future)
            try:
                ended.append((index, future.result()))
                idle.append(slot)
            except Exception as error:
                unstarted[index] += (is_blameless := not owner_file(progress.file(index)).exists())
                # One that no worker can start, as when it cannot be unpickled, must still end.
                is_blameless &= unstarted[index] <= min(len(jobs), _MOST_UNSTARTED)
                if is_blameless or jobs[index].saved_at() != before:
                    waiting.append(index)
                    continue
                ended.append((index, f"its worker was lost ({type(error).__name__}: {error})"))
                jobs[index].fail(f"{ended[-1][1]}\nIt may have run out of memory or of time.\n")
        progress.refresh()
        while_waiting()


def _attempt(
    job: Job, progress_file: Path, refresh: Callable[[], None] = lambda: None
) -> str | None:
    """Plays a job, and returns the reason if it failed."""
    report = claim(progress_file)

    def on_progress(steps: int) -> None:
        report(steps)
        refresh()

    building.serve(job.command)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # Rounding depends on the number of threads, and results must not.
    try:
        spec = job.experiment.environment
        if isinstance(spec, dict) and isinstance(stored := spec.get("kind"), _Stored):
            report(0)  # It names the cause if this worker cannot see the folder.
            job = _in(job, _fetched(stored))
        job.play(on_progress)
    except Dismissed as error:
        return str(error)
    except Exception as error:
        job.fail(traceback.format_exc())
        return f"{type(error).__name__}: {error}"
    finally:
        torch.set_num_threads(threads)
    return None


def _process_context() -> Any:
    # Forking saves seconds of imports, but is unsafe with CUDA and outside Linux.
    can_fork = sys.platform == "linux" and not torch.cuda.device_count()
    return multiprocessing.get_context("fork" if can_fork else "spawn")


@contextmanager
def _holding_back_ctrl_c() -> Iterator[None]:
    """Blocks Ctrl-C, so that a worker started meanwhile prints no traceback if interrupted."""
    if sys.platform == "win32":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _start_worker() -> None:
    """Leaves Ctrl-C to the parent, and ends this worker if the parent is killed."""

    def follow_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=follow_parent, daemon=True).start()
