"""Workers that retire or die, and limits that only a cluster or a GPU has."""

import os
import pickle
from concurrent.futures import Future
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import ensemble_torch as et
from ensemble_torch import _memory
from ensemble_torch.lab.experiments.experiment import load
from ensemble_torch.lab.running import job, progress, workers
from ensemble_torch.lab.tensorboard.board import Board, wipe


def a_job(folder, environment=None, agent=None, chunk=0):
    agents = {"a": agent or {"kind": "uniform"}}
    spec = {
        "steps": 40,
        "runs": 2,
        "environment": environment or {"kind": "wheel"},
        "agents": agents,
    }
    return job.Job(load(spec), folder, "a", chunk, 2)


def test_a_worker_whose_job_was_given_away_writes_nothing_more(tmp_path, monkeypatch):
    monkeypatch.setattr(job, "CHECKPOINT_SECONDS", 0)
    work, written = a_job(tmp_path), {}

    def files():
        return {path: path.read_bytes() for path in work.folder.iterdir()}

    with closing(progress.Progress(tmp_path, [work])) as bar:
        report = progress.claim(bar.file(0))

        def retiring(steps):
            if steps == 20:
                progress.claim(bar.file(0))
                written.update(files())
            report(steps)

        with pytest.raises(progress.Dismissed, match="taken over"):
            work.play(retiring)
    assert written and files() == written


def test_a_late_write_to_a_wiped_event_file_leaves_no_gap(tmp_path):
    with closing(Board(tmp_path)) as board:
        wipe(tmp_path)
        board.scalars(1, {"reward": 1.0})
    assert next(tmp_path.iterdir()).read_bytes()[0]


class Cluster:
    """It loses a job's worker `losses` times, and notes the size of what it is sent."""

    def __init__(self, losses=0, advances=True, starts=True):
        self.losses, self.advances, self.starts, self.sizes = losses, advances, starts, []
        self.client = SimpleNamespace(get_executor=lambda pure: self, nthreads=lambda: {"w": 1})

    def submit(self, function, *arguments):
        self.sizes.append(len(sent := pickle.dumps(arguments)))
        future, work = Future(), arguments[0]
        if len(self.sizes) > self.losses:
            future.set_result(function(*pickle.loads(sent)))
            return future
        if self.starts:
            progress.claim(arguments[1])
        if self.advances:
            work.folder.mkdir(exist_ok=True)
            work.checkpoint.touch()
            os.utime(work.checkpoint, (0, len(self.sizes)))
        future.set_exception(RuntimeError("killed"))
        return future

    def play(self, jobs):
        pytest.importorskip("cloudpickle")
        with closing(progress.Progress(jobs[0].home, jobs)) as bar:
            return dict(workers.play_on_cluster(jobs, bar, self.client))


def test_a_job_outlives_its_workers_only_while_it_advances(tmp_path):
    work = a_job(tmp_path)
    assert "worker was lost" in Cluster(losses=9, advances=False).play([work])[0]
    assert "worker was lost" in (work.folder / "error.txt").read_text()
    assert Cluster(losses=9).play([work]) == {0: None} and work.result.exists()


def test_a_job_that_only_waited_at_a_lost_worker_is_submitted_again(tmp_path):
    jobs = [a_job(tmp_path, chunk=chunk) for chunk in range(2)]
    assert "worker was lost" in Cluster(losses=1, advances=False).play(jobs)[0]
    assert Cluster(losses=2, advances=False, starts=False).play(jobs) == {0: None, 1: None}
    assert all(Cluster(losses=99, advances=False, starts=False).play(jobs).values())


def test_an_environment_is_not_sent_with_each_job(tmp_path):
    table = et.environments.Classification(np.eye(300), np.arange(300) % 2)
    jobs, cluster = [a_job(tmp_path, table, chunk=chunk) for chunk in range(2)], Cluster()
    assert cluster.play(jobs) == {0: None, 1: None} and max(cluster.sizes) < table.x.nbytes / 100


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("0::/slurm/job_7/step_0", "slurm/job_7/memory.max"),
        ("3:cpu:/\n4:memory:/slurm/job_7/step_0", "memory/slurm/job_7/memory.limit_in_bytes"),
        ("0::/", "memory.max"),
    ],
)
def test_a_memory_limit_is_found_at_any_level(line, file, tmp_path):
    texts = {"proc/self/cgroup": line, f"sys/fs/cgroup/{file}": "2000\n"}
    for name, text in (texts | {"sys/fs/cgroup/slurm/memory.max": "max\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(_memory._cgroup_limits(tmp_path)) == [2000]


class Elsewhere(torch.Tensor):
    is_cpu = False


class Diverging(et.agents.Uniform):
    steps = 0

    def scores(self, x):
        self.steps += 1
        return (super().scores(x) + (torch.nan if self.steps == 3 else 0)).as_subclass(Elsewhere)

    def act(self, x):
        return super().act(x).as_subclass(torch.Tensor)


def test_a_nan_on_a_gpu_is_raised_when_the_results_are_read(tmp_path):
    with pytest.raises(ValueError, match="a score is NaN"):
        et.simulate(et.environments.Wheel(), Diverging(), 5, 2)
    with pytest.raises(ValueError, match="a score is NaN"):
        a_job(tmp_path, agent=Diverging()).play(lambda steps: None)
