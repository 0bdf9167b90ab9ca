"""An experiment's results, in one chunk and in several."""

import json

import numpy as np
import pytest
import run_folders
import torch
from run_folders import LINEAR, column, results, rows, small

import ensemble_torch as et
from ensemble_torch import _memory
from ensemble_torch.lab import run_experiment
from ensemble_torch.lab.experiments import plan
from ensemble_torch.lab.experiments.experiment import load
from ensemble_torch.lab.results import curves

quick = run_folders.quick
pytestmark = pytest.mark.usefixtures("quick")


def play(steps, runs, streams, delay=0):
    """The "es" agent of `small`, with no recording."""
    environment = et.environments.Linear(3, 12, noise_std=0.5)
    simulation = et.Simulation(environment, et.agents.ES(4), runs, streams, delay)
    for _ in range(steps):
        simulation.step()
    return simulation


@pytest.mark.parametrize("delay", [0, 7])
def test_results_are_those_of_an_unrecorded_simulation(tmp_path, delay):
    summary = run_experiment(small(delay=delay), tmp_path, seed=3)
    regrets = play(40, 5, et.Streams(3), delay).regret
    assert summary == json.loads((tmp_path / "summary.json").read_text())
    assert summary["agents"]["es"] == pytest.approx(
        {"regret": float(regrets.mean()), "regret_se": float(regrets.std()) / 5**0.5}, rel=1e-12
    )
    assert column(tmp_path, "es", "regret")[40] == summary["agents"]["es"]["regret"]
    assert json.loads((tmp_path / "experiment.json").read_text())["experiment"]["seed"] == 3


def test_thinned_curves_account_for_every_step(tmp_path):
    steps = 1003
    run_experiment(small(steps=steps, agents={"es": small()["agents"]["es"]}), tmp_path)
    simulation = play(steps, 5, et.Streams(0))
    totals = {"step_regret": "regret", "reward": "reward", "optimal": "optimal"}
    for name, total in totals.items():
        at, means = zip(*column(tmp_path, "es", name).items(), strict=True)
        assert len(at) < steps / 4
        expected = float(getattr(simulation, total).mean())
        assert np.diff(at, prepend=0) @ means == pytest.approx(expected)


@pytest.mark.parametrize("steps", [1, 199, 200, 201, 12_345, 10**10])
def test_curves_have_a_bounded_size(steps):
    made = curves.Curves(steps, 1, actions=100_000)
    assert (made.steps[0], made.steps[-1]) == (1, steps)
    assert made.actions.size <= 250 * 100


def test_disagreement_is_the_share_outside_the_largest_vote_over_all_actions(tmp_path):
    run_experiment(small(), tmp_path)
    simulation = play(2, 5, et.Streams(0))
    favourites = simulation.agent.outputs(simulation.round.x).argmax(2)
    assert favourites.max() >= 8
    shares = [1 - int(torch.bincount(run).max()) / 4 for run in favourites]
    assert column(tmp_path, "es", "disagreement")[2] == pytest.approx(np.mean(shares))


def test_chunks_add_up_to_the_statistics_of_all_their_runs(tmp_path, monkeypatch):
    monkeypatch.setitem(plan.CHUNK_RUNS, "cpu", 2)
    summary = run_experiment(small(), tmp_path)
    streams = et.Streams(0)
    chunks = [(2, streams), (2, streams.branch("chunk 1")), (1, streams.branch("chunk 2"))]
    regrets = torch.cat([play(40, *chunk).regret for chunk in chunks])
    assert len(set(regrets.tolist())) == 5
    assert summary["agents"]["es"] == pytest.approx(
        {"regret": float(regrets.mean()), "regret_se": float(regrets.std()) / 5**0.5}, rel=1e-12
    )
    assert not list(tmp_path.rglob("chunk-*"))


def test_large_problems_are_played_in_smaller_chunks():
    experiment = load(small(runs=1000, environment=LINEAR | {"actions": 100_000}))
    (size,) = plan.make_plan(experiment).chunk_runs
    assert 1 <= size * 100_000 * 3 * 8 <= plan.CHUNK_BYTES["cpu"]


def test_agents_face_the_same_problems_whatever_their_names_and_order(tmp_path):
    es = small()["agents"]["es"]
    summary = run_experiment(small(agents={"a": es, "ts": {"kind": "ts"}, "b": es}), tmp_path)
    assert summary["agents"]["a"] == summary["agents"]["b"] != summary["agents"]["ts"]


def test_one_run_has_no_standard_error(tmp_path):
    assert run_experiment(small(runs=1), tmp_path)["agents"]["es"]["regret_se"] is None
    assert {row["regret_se"] for row in rows(tmp_path / "curves.csv")} == {""}


def test_a_run_leaves_global_state_alone(tmp_path):
    threads, state = torch.get_num_threads(), torch.get_rng_state()
    torch.set_num_threads(2)
    try:
        run_experiment(small(), tmp_path)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(state, torch.get_rng_state())


def test_a_used_folder_is_never_overwritten(tmp_path):
    run_experiment(small(), tmp_path / "out")
    before = results(tmp_path)
    with pytest.raises(ValueError, match=r"already exists.*--resume"):
        run_experiment(small(seed=1), tmp_path / "out")
    with pytest.raises(ValueError, match="already exists"):
        run_experiment(small(), tmp_path, resume=True)
    assert results(tmp_path) == before


@pytest.mark.parametrize(
    ("environment", "agent"),
    [({"features": 10**6}, {}), ({"actions": 10**12}, {}), ({}, {"members": 10**12})],
)
def test_a_run_that_cannot_fit_is_refused_with_the_estimate(tmp_path, environment, agent):
    experiment = small(environment=LINEAR | environment, agents={"es": {"kind": "es"} | agent})
    with pytest.raises(ValueError, match=r"would need about [\d,.]+ GB"):
        run_experiment(experiment, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_every_worker_counts_towards_the_estimate(monkeypatch):
    monkeypatch.setattr(_memory, "_total", lambda device: 1e9)
    experiment = load(small(runs=1000, environment=LINEAR | {"actions": 100_000}))
    plan.make_plan(experiment, workers=1)
    with pytest.raises(ValueError, match="16 worker"):
        plan.make_plan(experiment, workers=16)


def test_diverged_training_fails_instead_of_scoring(tmp_path):
    solver = {"kind": "sgd", "learning_rate": 1e12}
    agents = {"wild": {"kind": "es", "solver": solver}, "ts": {"kind": "ts"}}
    with pytest.raises(RuntimeError, match=r"wild failed.*diverged"):
        run_experiment(small(agents=agents), tmp_path)
    assert list(json.loads((tmp_path / "summary.json").read_text())["agents"]) == ["ts"]


@pytest.mark.parametrize(
    "lines",
    [
        'head = { kind = "module", factory = "nets.py:network" }',
        'head = { kind = "backbone", backbone = "nets.py:network" }',
        'head = "module"\n[sweep]\n"agents.es.head.factory" = ["nets.py:network"]',
    ],
)
def test_a_heads_module_is_found_beside_the_experiment_file(tmp_path, monkeypatch, lines):
    home = tmp_path / "elsewhere"
    home.mkdir()
    (home / "nets.py").write_text("import torch\nnetwork = lambda: torch.nn.Linear(2, 5)\n")
    (home / "mine.toml").write_text(
        f'environment.kind = "wheel"\n[agents.es]\nkind = "es"\n{lines}'
    )
    monkeypatch.chdir(tmp_path)
    run_experiment("elsewhere/mine.toml", "out", steps=3, runs=2)
    (curves_file,) = tmp_path.rglob("curves.csv")
    assert 3 in column(curves_file.parent, "es", "regret")
