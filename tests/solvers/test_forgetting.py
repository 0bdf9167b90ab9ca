"""What an agent keeps of the past: forgetting, and the bounded replay."""

import numpy as np
import pytest
import torch

import ensemble_torch as et
from ensemble_torch.agents import ES
from ensemble_torch.environments import Drifting
from ensemble_torch.simulation import Result
from ensemble_torch.solvers import Adam, Rows


def test_an_unplayed_arm_stays_at_its_prior_through_100_000_steps():
    steps, rng = 100_000, np.random.default_rng(0)
    # The last feature is always 0, so the played arms have an unexplored direction too.
    x = rng.normal(size=(steps, 4)) * [1, 1, 1, 0]
    arms = np.arange(steps) % 2
    rewards = (1 + arms) * x[:, 0] + 0.5 * rng.normal(size=steps)
    head = et.LinearHead(4, 3, prior_mean=0.7, prior_cov=2.5, bias=False)
    agent = et.EnsembleSampling(head, 5, 0.5, seed=0, forgetting=0.01).fit(x, arms, rewards)

    weights, anchors = agent.weights.view(5, 3, 4), agent.anchors.view(5, 3, 4)
    torch.testing.assert_close(weights[:, 2], anchors[:, 2], rtol=0, atol=1e-9)
    torch.testing.assert_close(weights[..., 3], anchors[..., 3], rtol=0, atol=1e-9)
    deviation = 0.5 / 50**0.5  # Each played arm remembers 50 rows.
    assert (weights[:, :2, 0] - torch.tensor([1, 2])).abs().max() < 5 * 2**0.5 * deviation


def test_a_networks_unplayed_arm_keeps_its_anchors():
    head = et.MLPHead(4, 3, (16,), prior_cov=0.3, bias=False)
    agent = et.EnsembleSampling(head, 5, 0.5, seed=0, forgetting=0.1)
    x = np.random.default_rng(0).normal(size=(1000, 4))
    agent.observe(x, np.arange(1000) % 2, x[:, 0])
    moved = (agent.weights - agent.anchors)[:, -3 * 16 :].view(5, 3, 16).abs().amax(2)
    assert moved[:, 2].max() < 1e-6 and moved[:, :2].min() > 0.01
    assert agent.predict(x).abs().max() < 100


@pytest.mark.parametrize(("forgetting", "returns"), [(0.1, True), (0.0, False)])
def test_an_abandoned_arm_returns_to_its_prior(forgetting, returns):
    head = et.LinearHead(4, 3, prior_mean=0.7, prior_cov=2.5)
    agent = et.EnsembleSampling(head, 5, 0.5, seed=0, forgetting=forgetting)
    x = np.random.default_rng(0).normal(size=(400, 4))
    prior = agent.predict(x[0])[:, 0]
    agent.observe(x[:20], np.zeros(20), np.full(20, 10.0))
    assert not torch.allclose(agent.predict(x[0])[:, 0], prior, atol=0.1)
    agent.observe(x, np.ones(400), np.zeros(400))
    assert torch.allclose(agent.predict(x[0])[:, 0], prior, atol=1e-5) == returns


@pytest.mark.parametrize(
    "settings",
    [{}, {"noise_std": "auto"}, {"head": {"kind": "mlp", "hidden": [16], "prior_cov": 0.5}}],
    ids=["linear", "own units", "mlp"],
)
def test_forgetting_lowers_regret_when_rewards_drift(settings):
    drifting = Drifting(half_life=100, features=3, actions=7, noise_std=0.5, prior_cov=2.0)
    keeping, forgetting = (
        et.simulate(drifting, ES(5, forgetting=share, **settings), 600, 32).regrets
        for share in (0.0, 0.05)
    )
    gain = Result(keeping - forgetting)
    assert gain.regret > 4 * gain.regret_se


def numbered_replay(runs, rows, chunk, **options):
    """The replay after rows whose input and reward are their own number, and their noise."""
    solver = Adam(capacity=12)
    model = et.Model(et.LinearHead(1), runs, et.Streams(0), 3, 0.5, solver, **options)
    numbers = torch.arange(rows, dtype=torch.float64).expand(runs, -1)
    noise = model.loss.randomness.noise(rows)
    for part, own in zip(numbers.split(chunk, 1), noise.split(chunk, 1), strict=True):
        model.solver.add(
            Rows(part[..., None].float(), torch.zeros_like(part).long(), part.float(), own.float())
        )
    return model.solver.replay, noise


def is_fair(kept, rows):
    """Whether each row is in its share of the (runs, capacity) reservoirs, to 4.5 errors."""
    runs, chance = len(kept), kept.shape[1] / rows
    shares = kept.flatten().long().bincount(minlength=rows) / runs
    return (shares - chance).abs().max() < 4.5 * (chance * (1 - chance) / runs) ** 0.5


@pytest.mark.parametrize("chunk", [1, 7, 40])
def test_the_replay_is_a_fair_sample_of_whole_rows(chunk):
    replay, noise = numbered_replay(4000, 40, chunk)
    rows = replay.everything()
    assert rows.reward.shape == (4000, 12) and is_fair(rows.reward, 40)
    assert (rows.reward.sort().values.diff() > 0).all()
    assert torch.equal(rows.x[..., 0], rows.reward)
    assert torch.equal(rows.noise, noise.float().take_along_dim(rows.reward.long()[..., None], 1))
    assert (replay.sample(5, newest=True).reward[:, 0] == 39).all()


def test_with_forgetting_the_replay_is_the_latest_rows_weighed_by_age():
    rows = numbered_replay(500, 40, 1, forgetting=0.1)[0].everything()
    assert (rows.reward.sort().values == torch.arange(28, 40)).all()
    torch.testing.assert_close(rows.weight, 0.9 ** (39 - rows.reward))
    assert not is_fair(rows.reward, 40)


def test_an_agent_stops_growing_at_the_replay_bound(tmp_path):
    def sizes(capacity):
        solver = Adam(capacity=capacity, interval=50)
        agent = et.EnsembleSampling(et.MLPHead(4, 3, (6,)), 5, solver=solver, seed=0)
        for x in np.random.default_rng(0).normal(size=(2, 1024, 4)):
            agent.observe(x, np.arange(1024) % 3, x[:, 0])
            agent.save(tmp_path / "agent")
            yield (tmp_path / "agent").stat().st_size

    assert np.diff(list(sizes(100))) < 500 < 20_000 < np.diff(list(sizes(100_000)))


def test_a_network_that_forgets_follows_a_late_change_as_quickly_as_an_early_one():
    """Were the learning rate to go on falling, it would take six times as long."""

    def progress(rows_before):
        head, still = et.LinearHead(1, 1, bias=False), {"prior_scale": 0, "perturbation_scale": 0}
        solver = Adam(batch_size=8)
        agent = et.EnsembleSampling(head, 1, 0.1, solver, seed=0, forgetting=0.1, **still)
        agent.observe(np.ones((50, 1)), np.zeros(50), np.zeros(50))
        agent._model.solver.taken = rows_before  # As if it had been running for that long.
        agent.observe(np.ones((40, 1)), np.zeros(40), np.full(40, 5.0))
        return agent.weights.item()

    assert progress(12_000) == pytest.approx(progress(50), rel=0.01)
