"""Sweeps, in this process, on local workers and on a Dask cluster."""

import json

import pytest
import run_folders
from run_folders import first_steps, fused, hparams, results, rows, small

from ensemble_torch.lab import run_experiment
from ensemble_torch.lab.experiments import plan, sweep
from ensemble_torch.lab.experiments.experiment import load
from ensemble_torch.lab.running.progress import Progress

quick = run_folders.quick
SEEDS = {"seed": [0, 1, 2]}


def test_each_cell_is_the_experiment_with_its_values(tmp_path, quick):
    grid = {"agents.es.members": [2, 6], "environment.noise_std": [0.5, 2.0]}
    summary = run_experiment(small(sweep=grid), tmp_path / "sweep")
    table = rows(tmp_path / "sweep" / "sweep.csv")
    assert (len(summary["cells"]), len(table)) == (4, 8)
    for row in table[::2]:
        members, noise = int(row["agents.es.members"]), float(row["environment.noise_std"])
        alone = small(agents={"es": {"kind": "es", "members": members}})
        alone["environment"] = alone["environment"] | {"noise_std": noise}
        expected = run_experiment(alone, tmp_path / row["cell"])["agents"]["es"]
        assert {key: float(row[key]) for key in expected} == expected
        settings = hparams(tmp_path / "sweep" / row["cell"] / "es")
        assert (settings["agent.members"], settings["environment.noise_std"]) == (members, noise)


@pytest.mark.parametrize("values", [[1, 100], ["float32", "float64"]])
def test_the_sweep_is_drawn(tmp_path, values):
    key = "agents.es.members" if values[0] == 1 else "agents.es.dtype"
    run_experiment(small(steps=2, runs=1, sweep={key: values}), tmp_path)
    assert (tmp_path / "regret.png").read_bytes().startswith(b"\x89PNG")


def test_whole_environments_are_swept_without_a_table_of_their_own(tmp_path, quick):
    (file := tmp_path / "both.toml").write_text(
        'steps = 5\nruns = 2\nagents.uniform.kind = "uniform"\n'
        'sweep.environment = [{ kind = "wheel" }, { kind = "bernoulli", means = [0.5, 0.5] }]\n'
    )
    run_experiment(file, tmp_path / "out")
    wheel, coins = (float(row["regret"]) for row in rows(tmp_path / "out" / "sweep.csv"))
    assert wheel > coins == 0
    with pytest.raises(ValueError, match="environment"):
        load({"agents": {"a": {"kind": "uniform"}}, "sweep": SEEDS})


def test_keys_reach_inside_named_heads_and_dotted_names():
    grid = {"agents": {"v1.2": {"head": {"hidden": [[4], [8, 8]]}}}}
    experiment = load(small(agents={"v1.2": {"kind": "es", "head": "mlp"}}, sweep=grid))
    heads = [cell.experiment.agents["v1.2"]["head"] for cell in sweep.cells(experiment)]
    assert heads == [{"kind": "mlp", "hidden": [4]}, {"kind": "mlp", "hidden": [8, 8]}]


def test_results_do_not_depend_on_the_worker_count(tmp_path, monkeypatch, quick):
    monkeypatch.setitem(plan.CHUNK_RUNS, "cpu", 2)
    agents = small()["agents"] | {"mlp": {"kind": "es", "head": "mlp", "members": 2}}
    for workers in (1, 3):
        experiment = small(agents=agents, sweep={"seed": [0, 1]})
        run_experiment(experiment, tmp_path / str(workers), workers=workers)
    assert results(tmp_path / "1") == results(tmp_path / "3")


@pytest.mark.parametrize("workers", [1, 2])
def test_a_failing_cell_loses_no_others(tmp_path, quick, workers):
    experiment, out = fused(tmp_path, sweep=SEEDS), tmp_path / "out"
    run_experiment(experiment, tmp_path / "unbroken")
    expected = rows(tmp_path / "unbroken" / "sweep.csv")
    (tmp_path / "fuse").write_text("raise")
    with pytest.raises(RuntimeError, match="fuse blew"):
        run_experiment(experiment, out, workers=workers)
    kept = [row for row in rows(out / "sweep.csv") if not row.pop("failed")]
    assert len(kept) == 5
    assert all(row in expected for row in kept)
    assert "fuse blew" in json.dumps(json.loads((out / "summary.json").read_text()))

    (tmp_path / "first-steps").unlink()
    run_experiment(experiment, out, resume=True)
    assert first_steps(tmp_path) == [11], "only the failed job plays, from its checkpoint"
    assert results(out) == results(tmp_path / "unbroken")


def test_a_local_worker_that_is_killed_after_a_checkpoint_is_replaced(tmp_path, quick):
    experiment = fused(tmp_path, sweep=SEEDS)
    run_experiment(experiment, tmp_path / "unbroken")
    (tmp_path / "fuse").write_text("kill worker")
    run_experiment(experiment, tmp_path / "out", workers=2)
    assert (tmp_path / "blown").exists() and 11 in first_steps(tmp_path)
    assert results(tmp_path / "out") == results(tmp_path / "unbroken")


def test_a_dask_cluster_survives_a_killed_worker(tmp_path, quick):
    distributed = pytest.importorskip("distributed")
    experiment = fused(tmp_path, sweep=SEEDS)
    run_experiment(experiment, tmp_path / "here")
    (tmp_path / "fuse").write_text("kill worker")
    with distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        local_directory=str(tmp_path),
    ) as cluster:
        run_experiment(experiment, tmp_path / "there", scheduler=cluster.scheduler_address)
    assert (tmp_path / "blown").exists()
    assert 11 in first_steps(tmp_path), "the lost job went on from its checkpoint"
    assert results(tmp_path / "there") == results(tmp_path / "here")


PAYING = """
import ensemble_torch as et

class Paying(et.environments.Wheel):
    def reward(self, action, mean):
        return 0 * mean + {}
"""


@pytest.mark.parametrize("remote", [False, True])
def test_edited_code_is_run_again(tmp_path, quick, remote):
    """A worker in this process outlives the first command, as a real one would."""
    distributed = pytest.importorskip("distributed")
    settings = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": str(tmp_path)}
    with distributed.LocalCluster(
        n_workers=1, threads_per_worker=1, processes=False, protocol="tcp://", **settings
    ) as cluster:
        for reward in (1, 2):
            (tmp_path / "mine.py").write_text(PAYING.format(reward))
            experiment = small(steps=2, environment={"kind": f"{tmp_path / 'mine.py'}:Paying"})
            scheduler = cluster.scheduler_address if remote else None
            run_experiment(experiment, tmp_path / str(reward), scheduler=scheduler)
            assert float(rows(tmp_path / str(reward) / "runs.csv")[0]["reward"]) == reward


def test_a_cluster_without_workers_says_so_and_its_workers_check_the_device(
    tmp_path, quick, monkeypatch
):
    distributed = pytest.importorskip("distributed")
    settings = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": str(tmp_path)}
    with distributed.LocalCluster(
        n_workers=0, processes=False, protocol="tcp://", **settings
    ) as cluster:
        said = []
        monkeypatch.setattr(Progress, "say", lambda _, text: (said.append(text), cluster.scale(1)))
        with pytest.raises(RuntimeError, match=r"es failed.*'cuda:99' is not available"):
            run_experiment(
                small(device="cuda:99"), tmp_path / "out", scheduler=cluster.scheduler_address
            )
    assert "has no workers" in said[0]
