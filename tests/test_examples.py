"""The examples of extending the library, and the script behind the manual's comparison."""

import importlib
import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch

import ensemble_torch as et
from ensemble_torch.environments import Linear
from ensemble_torch.lab.cli import main

EXPERIMENTS = Path(__file__).parents[1] / "experiments"


@pytest.fixture
def load(monkeypatch):
    """Imports a script by name, as if from its own folder."""
    monkeypatch.syspath_prepend(EXPERIMENTS)
    monkeypatch.syspath_prepend(EXPERIMENTS / "examples")
    return importlib.import_module


def normal(*shape, seed=0):
    return et.Streams(seed).open("test").normal(*shape)


def test_pricing_pays_its_means_on_average(load):
    pricing, runs = load("pricing_environment").Pricing(), 4000
    pricing.start(runs, et.Streams(0))
    action = torch.arange(runs) % pricing.task.actions
    mean = pricing.next_round().means[torch.arange(runs), action]
    error = pricing.reward(action, mean) - mean
    assert abs(error.mean()) < 4 * error.std() / math.sqrt(runs)


def test_the_demand_head_finds_the_best_price_and_is_saved(load, tmp_path):
    head, solver = load("demand_head").DemandHead(), load("kalman_solver").Kalman()
    agent = et.EnsembleSampling(head, noise_std=0.1, solver=solver, seed=0)
    prices = torch.linspace(1, 10, 10)[:, None]
    revenues = (prices * torch.sigmoid(7 - prices))[:, 0]
    for _ in range(50):
        decision = agent.act(prices)
        agent.update(decision, revenues[decision.action])
    assert agent.probabilities(prices).argmax() == revenues.argmax()

    agent.save(tmp_path / "agent")
    loaded = et.load(tmp_path / "agent", head=head, solver=solver)
    for each in (agent, loaded):
        each.observe(prices, 3, 4.0)
    assert torch.equal(loaded.weights, agent.weights)
    with pytest.raises(ValueError, match="needs noise_std"):
        et.EnsembleSampling(head)


def test_the_kalman_solver_is_exact_for_a_linear_head(load):
    head = et.LinearHead(2, arms=3, prior_mean=[1, -1], prior_cov=[[2, 0.5], [0.5, 1]])
    solvers = [load("kalman_solver").Kalman(), "closed-form"]
    kalman, exact = (et.EnsembleSampling(head, 4, 0.5, solver, seed=0) for solver in solvers)
    for agent in (kalman, exact):
        agent.fit(normal(20, 2), torch.arange(20) % 3, normal(20, seed=1))
    torch.testing.assert_close(kalman.weights, exact.weights, rtol=0, atol=1e-10)
    with pytest.raises(ValueError, match="needs noise_std"):
        et.EnsembleSampling(et.LinearHead(2), solver=solvers[0])


def test_the_optimistic_agent_tends_to_linucb(load):
    task, x, members = Linear(features=3, actions=5).task, normal(1, 5, 3), 4000
    optimistic = load("optimistic_agent").Optimistic(members, alpha=2.0)
    ucb, greedy = et.agents.LinUCB(alpha=2.0), et.agents.Greedy()
    for agent in (optimistic, ucb, greedy):
        agent.start(task, 1, et.Streams(0))
        for action, reward in enumerate(normal(5, 1, seed=1)):
            agent.learn(x, torch.tensor([action]), reward)
    deviation = (ucb.scores(x) - greedy.scores(x)) / 2
    error = deviation * math.sqrt((1 + 2.0**2 / 2) / members)
    assert ((optimistic.scores(x) - ucb.scores(x)).abs() < 4 * error).all()


def test_an_experiment_file_uses_all_four_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file = str(EXPERIMENTS / "examples" / "pricing.toml")
    assert main(["run", file, "--out", "out", "--steps", "60", "--runs", "40"]) == 0
    agents = json.loads(Path("out/summary.json").read_text())["agents"]
    for name in ("demand", "optimistic"):
        error = math.hypot(agents[name]["regret_se"], agents["mlp"]["regret_se"])
        assert agents[name]["regret"] < agents["mlp"]["regret"] - 3 * error


def test_the_convolutional_ensemble_learns_digits(load):
    # Telling it from its greedy twin takes minutes, which is left to the script itself.
    steps = 400
    ensemble = load("digits").compare(steps, runs=1)["ensemble"]
    assert ensemble.regret < 0.9 * steps - 6 * math.sqrt(0.9 * 0.1 * steps)


@pytest.fixture
def tables(load, tmp_path, capsys):
    """Runs tables.py on a made-up mushroom table, and returns its status, output and errors."""
    x = normal(60, 2).numpy()
    rows = [
        f"{a},{b},{label}" for (a, b), label in zip(x, np.where(x[:, 0] > 0, "e", "p"), strict=True)
    ]
    (tmp_path / "mushroom.csv").write_text("\n".join(["a,b,label", *rows]))

    def run(flags):
        common = [
            str(tmp_path),
            "--out",
            str(tmp_path / "out"),
            "--runs",
            "2",
            "--search-runs",
            "1",
        ]
        return load("tables").main(common + flags.split()), *capsys.readouterr()

    return run


def kept(folder):
    return [json.loads(path.read_text()) for path in (folder / "out").iterdir()]


def test_tables_reports_the_best_setting_on_fresh_runs_and_continues(tables, tmp_path):
    flags = "--problems mushroom wheel --agents es-linear epsilon-greedy --steps 40"
    status, report, _ = tables(flags)
    assert status == 0
    assert tables(flags) == (0, report, "")

    cells = [cell for cell in kept(tmp_path) if cell["problem"] == "mushroom"]
    tuned = [cell for cell in cells if "anneal" in cell["agent"]]
    (final,) = [cell for cell in tuned if cell["seed"] == 0]
    trials = {c["agent"]["anneal"]: c["regrets"][0] for c in tuned if c["seed"] == 1}
    assert trials[final["agent"]["anneal"]] == min(trials.values()) < max(trials.values())

    wheel, agent = et.environments.Wheel(), et.agents.ES(head="linear")
    uniform = et.simulate(wheel, et.agents.Uniform(), 40, 2).regret
    result = et.simulate(wheel, agent, 40, 2)
    share, error = 100 * result.regret / uniform, 100 * result.regret_se / uniform
    row = next(line for line in report.splitlines() if line.startswith("| es-linear"))
    assert row.replace("*", "").endswith(f"| {share:.1f}% ± {error:.1f} |")


def test_every_setting_in_the_tables_grids_can_be_played(tables, load, tmp_path):
    cells = load("tables_cells")
    ours = [name for name in cells.AGENTS if name not in cells.PEERS]
    status, report, _ = tables(f"--problems risky-mushroom --steps 2 --agents {' '.join(ours)}")
    assert status == 0 and all(f"| {name} |" in report for name in ours)


@pytest.mark.parametrize("peer", ["vowpalwabbit", "mabwiser"])
def test_other_libraries_learn_in_our_loop(peer, load):
    pytest.importorskip(peer)
    cells, x, steps = load("tables_cells"), normal(100, 2), 200
    agent = cells.PEERS[peer](cells.AGENTS[peer].values[0], reward_range=1.0)
    result = et.simulate(et.environments.Classification(x, x[:, 0] > 0), agent, steps, runs=2)
    assert result.regrets.max() < steps / 2 - 5 * math.sqrt(steps / 4)


def test_tables_names_a_missing_file_before_any_work(tables, tmp_path):
    status, _, errors = tables("--problems wheel letter")
    assert status == 2 and "letter.csv" in errors
    assert not (tmp_path / "out").exists()
