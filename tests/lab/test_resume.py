"""An interrupted run, once resumed, is the unbroken one."""

import json
import math
import shutil
import signal
import subprocess
import sys

import pytest
import run_folders
from run_folders import FIXTURES, LINEAR, first_steps, fused, results, shown, small, written
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from ensemble_torch.agents.kinds import KINDS
from ensemble_torch.lab import run_experiment
from ensemble_torch.lab.experiments import plan
from ensemble_torch.lab.experiments.experiment import flatten, load
from ensemble_torch.lab.running import job, progress
from ensemble_torch.lab.running.recorder import Recorder
from ensemble_torch.lab.tensorboard.charts import chart

quick = run_folders.quick
pytestmark = pytest.mark.usefixtures("quick")


def charts(out):
    """All that the event files hold, but for speeds and the times in HParams."""
    return {
        (folder.relative_to(out), tag): [(at, v.simple_value, str(v.histo)) for at, v in points]
        for folder in {path.parent for path in out.rglob("events.*")}
        for tag, points in written(folder).items()
        if "speed" not in tag
    }


def break_once(experiment, out, tmp_path):
    (tmp_path / "fuse").write_text("raise")
    with pytest.raises(RuntimeError, match="fuse blew"):
        run_experiment(experiment, out)
    (tmp_path / "first-steps").unlink()


def heed_ctrl_c():
    """A shell starts its background jobs, such as a test run, with SIGINT ignored."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@pytest.fixture
def table(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text("x,y\n" + "".join(f"{n / 7},{'ab'[n % 3 > 0]}\n" for n in range(15)))
    return {"kind": "table", "path": str(path), "label": "y"}


EVERY_AGENT = {kind: {"kind": kind} for kind in KINDS if kind != "logistic-ts"}
MLP = {"mlp": {"kind": "es", "head": {"kind": "mlp", "hidden": [5]}, "members": 3}}
CASES = {
    "every agent": {"agents": EVERY_AGENT},
    "clicks": {
        "environment": {"kind": "logistic", "features": 3, "actions": 4},
        "agents": {"ts": {"kind": "logistic-ts"}},
    },
    "mismatch": {"mismatch": True, "bounds": True, "agents": {"es": {"kind": "es"}}},
    "drift and delay": {"environment": LINEAR | {"kind": "drifting"}, "delay": 3},
    "arms": {"environment": {"kind": "poisson", "means": [1, 2, 3]}},
    "wheel": {"environment": {"kind": "wheel"}, "agents": MLP},
    "network": {"environment": {"kind": "network", "features": 4, "hidden": 5}, "agents": MLP},
    "table": {"agents": MLP | {"linear": {"kind": "es"}}},
}


@pytest.mark.parametrize("case", CASES)
def test_every_state_survives_a_checkpoint(tmp_path, monkeypatch, table, case):
    experiment = small(steps=18, runs=2, **CASES[case])
    if case == "table":
        experiment["environment"] = table
    run_experiment(experiment, tmp_path / "unbroken")

    step, played = Recorder.step, []

    def interrupted_step(recorder):
        played.append(recorder.simulation.steps)
        if played[-2:] == [10, 11]:
            raise KeyboardInterrupt
        return step(recorder)

    monkeypatch.setattr(Recorder, "step", interrupted_step)
    monkeypatch.setattr(job, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(job, "CHECKPOINT_SHARE", math.inf)
    for _ in experiment["agents"]:
        with pytest.raises(KeyboardInterrupt):
            run_experiment(experiment, tmp_path / "broken", resume=True)
    run_experiment(experiment, tmp_path / "broken", resume=True)
    assert len(played) == 19 * len(experiment["agents"]), "no step was played twice"
    assert results(tmp_path / "broken") == results(tmp_path / "unbroken")


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
@pytest.mark.parametrize(("order", "status"), [("ctrl-c", 130), ("kill command", -9)])
def test_a_command_resumes_after_a_signal(tmp_path, order, status):
    experiment, out = fused(tmp_path, steps=200), tmp_path / "out"
    file = tmp_path / "experiment.toml"
    file.write_text("\n".join(f"{k} = {json.dumps(v)}" for k, v in flatten(experiment).items()))
    (tmp_path / "fuse").write_text(order)
    command = [sys.executable, "-m", "ensemble_torch", "run", file, "--out", out, "--workers", "2"]
    # This returns only once the workers, which share the pipes, have ended too.
    ended = subprocess.run(
        command, capture_output=True, text=True, start_new_session=True, preexec_fn=heed_ctrl_c
    )
    assert ended.returncode == status
    assert "Traceback" not in ended.stderr
    assert ("--resume" in ended.stderr) == (order == "ctrl-c")
    assert not (out / "summary.json").exists()

    run_experiment(file, out, resume=True)
    assert 11 in first_steps(tmp_path)
    run_experiment(file, tmp_path / "unbroken")
    assert results(out) == results(tmp_path / "unbroken")
    assert charts(out) == charts(tmp_path / "unbroken")


def test_an_open_tensorboard_shows_no_step_twice(tmp_path):
    experiment, out, tag = fused(tmp_path), tmp_path / "out", chart("regret", "Fused")[0]
    break_once(experiment, out, tmp_path)
    page = EventAccumulator(str(out / "es"))
    assert [step for step, _ in shown(out / "es", tag, page)] == list(range(1, 25))
    run_experiment(experiment, out, resume=True)
    assert [step for step, _ in shown(out / "es", tag, page)] == list(range(1, 41))


@pytest.mark.parametrize("fault", ["damaged", "another release's"])
def test_an_unusable_checkpoint_is_played_again(tmp_path, monkeypatch, fault):
    experiment, out = fused(tmp_path), tmp_path / "out"
    break_once(experiment, out, tmp_path)
    if fault == "damaged":
        checkpoint = out / "es" / "chunk-0.checkpoint"
        checkpoint.write_bytes(checkpoint.read_bytes()[:-9])
    else:
        monkeypatch.setattr(job, "__version__", "99")
    run_experiment(experiment, out, resume=True)
    assert first_steps(tmp_path) == [1]
    run_experiment(experiment, tmp_path / "unbroken")
    assert results(out) == results(tmp_path / "unbroken")


def test_a_truncated_result_is_played_again(tmp_path):
    out = shutil.copytree(FIXTURES / "run-v1", tmp_path / "out")
    (out / "es" / "chunk-0.curves").write_bytes((out / "es" / "chunk-0.curves").read_bytes()[:99])
    experiment = json.loads((out / "experiment.json").read_text())["experiment"]
    expected = json.loads((FIXTURES / "run-v1-summary.json").read_text())["agents"]["es"]
    assert run_experiment(experiment, out, resume=True)["agents"]["es"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"steps": 41}, "steps was 40 and is now 41"),
        ({"environment": LINEAR | {"theta": [1, 2, 3]}}, "environment.theta was unset"),
        ({"agents": {"ts": {"kind": "ts"}}}, "agents.es.kind was es and is now unset"),
        ({"sweep": {"seed": [0]}}, "sweep.seed was unset"),
    ],
)
def test_changed_settings_are_refused(tmp_path, change, message):
    run_experiment(small(), tmp_path)
    with pytest.raises(ValueError, match=message):
        run_experiment(small(**change), tmp_path, resume=True)


def test_a_changed_table_is_refused(tmp_path, table):
    run_experiment(small(environment=table), tmp_path / "out")
    with open(table["path"], "a") as file:
        file.write("0.3,a\n")
    with pytest.raises(ValueError, match=r"table\.csv has changed"):
        run_experiment(small(environment=table), tmp_path / "out", resume=True)


def test_a_later_command_dismisses_the_jobs_of_an_earlier_one(tmp_path):
    work = job.Job(load(small()), tmp_path, "es", 0, 5)
    earlier = progress.Progress(tmp_path, [work])
    progress.Progress(tmp_path, [work]).close()
    with pytest.raises(progress.Dismissed):
        work.play(progress.claim(earlier.file(0)))
    earlier.close()


def test_a_folder_of_the_first_release_resumes(tmp_path):
    """Its chunks are all played, so the result does not depend on today's agents."""
    out = shutil.copytree(FIXTURES / "run-v1", tmp_path / "out")
    experiment = json.loads((out / "experiment.json").read_text())["experiment"]
    assert plan.make_plan(load(experiment)).chunk_runs != [2]
    expected = json.loads((FIXTURES / "run-v1-summary.json").read_text())["agents"]["es"]
    for _ in range(2):  # The second time, it is finished.
        assert run_experiment(experiment, out, resume=True)["agents"]["es"] == pytest.approx(
            expected
        )


def test_a_folder_of_a_newer_release_is_refused(tmp_path):
    (tmp_path / "experiment.json").write_text('{"format_version": 99}')
    with pytest.raises(ValueError, match="newer release"):
        run_experiment(small(), tmp_path, resume=True)
