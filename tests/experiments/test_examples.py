"""The examples of extending the library."""

import importlib
import json
import math
from pathlib import Path

import pandas as pd
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

import ensemble_torch as et
from ensemble_torch.environments import Linear
from ensemble_torch.lab.cli import main

EXPERIMENTS = Path(__file__).parents[2] / "experiments"


@pytest.fixture
def load(monkeypatch):
    """Imports a script by name, as if from its own folder."""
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
    assert main(["run", file, "--out", "out", "--steps", "60", "--runs", "100"]) == 0
    agents = json.loads(Path("out/summary.json").read_text())["agents"]
    for name in ("demand", "optimistic"):
        error = math.hypot(agents[name]["regret_se"], agents["mlp"]["regret_se"])
        assert agents[name]["regret"] < agents["mlp"]["regret"] - 3 * error


def test_the_convolutional_ensemble_learns_digits(load):
    steps = 200
    results = load("digits").compare(steps, runs=1)
    for name in ("CNN", "shared CNN"):
        assert results[name].regret < 0.9 * steps - 6 * math.sqrt(0.9 * 0.1 * steps)


def test_a_frozen_language_model_routes_messages(load):
    pytest.importorskip("transformers")
    messages = pd.read_csv(EXPERIMENTS / "examples" / "messages.csv")
    right = load("route_text").route(messages, "sentence-transformers/all-MiniLM-L6-v2")[60:]
    assert sum(right) / 60 > 0.25 + 6 * math.sqrt(0.25 * 0.75 / 60)


def test_lora_members_are_as_accurate_as_one_adapter(load):
    assert len((EXPERIMENTS / "examples" / "lora.py").read_text("utf-8").splitlines()) < 60
    pytest.importorskip("peft")
    with torch.random.fork_rng():
        ensemble, one = load("lora").accuracies(0)
    assert ensemble > one - 3 * math.sqrt(0.1 * 0.9 / 60) > 0.7


def test_the_testbed_rewards_knowing_what_is_not_known(load, monkeypatch):
    monkeypatch.syspath_prepend(EXPERIMENTS)
    testbed, pairs = load("testbed"), normal(4000, 2, 1)

    def truth(points):
        return (points.T > 0).double()

    def coin(points):
        return torch.full((1, len(points)), 0.5)

    def unsure_of_the_sign(points):
        return torch.cat([truth(points), 1 - truth(points)])

    monkeypatch.setattr(testbed, "STEPS", 200)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        models = truth, unsure_of_the_sign, coin
        found = [testbed.divergence(truth, f, pairs, rows) for f in models for rows in (1, 10)]
        scores = [testbed.score(model, 2, 100, 0.1, 0)["one row"] for model in testbed.MODELS]
    assert found == pytest.approx([bits * math.log(2) for bits in (0, 0, 1, 1, 1, 10)], abs=1e-6)
    assert max(scores) < 0.1


def test_the_members_disagree_more_about_unseen_digits(load, tmp_path):
    with torch.random.fork_rng(), SummaryWriter(tmp_path) as board:
        figures = load("unseen_digits").compare(0, board, epochs=8)
    # By chance alone, with about 100 unseen and 400 seen rows, these would be 1/2 and 1/8.
    assert figures["AUROC/members' disagreement"] > 0.5 + 4 * math.sqrt(501 / (12 * 100 * 400))
    assert figures["accuracy/ensemble"] > 1 / 8 + 20 * math.sqrt(1 / 8 * 7 / 8 / 400)
    events = EventAccumulator(str(tmp_path)).Reload()
    for name, value in figures.items():
        assert [event.step for event in events.Scalars(name)] == list(range(8))
        assert events.Scalars(name)[-1].value == pytest.approx(value)
    assert len((EXPERIMENTS / "examples" / "unseen_digits.py").read_text("utf-8").splitlines()) < 60
