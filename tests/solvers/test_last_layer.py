"""Readouts on a learned hidden layer are the paper's update, and the checks can fail."""

import numpy as np
import pytest
import torch
from peek import head_anchors, head_weights
from torch import nn

import ensemble_torch as et
from ensemble_torch.model.solvers import thinning
from ensemble_torch.model.solvers.layers import Layers
from ensemble_torch.model.tuning.schedule import Schedule
from ensemble_torch.solvers import LastLayer


def module():
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))


HEADS = {
    "arms": lambda: et.MLPHead(4, 3, (6,)),
    "candidates": lambda: et.MLPHead(4, None, (5, 4), "tanh", prior_mean=0.2, prior_cov=0.5),
    "no hidden layer": lambda: et.MLPHead(4, 3, (), prior_mean=0.5, prior_cov=np.eye(4) + 0.3),
    "module": lambda: et.ModuleHead(module, 4, 3),
    "frozen backbone": lambda: et.BackboneHead(module, 4, 3, {"kind": "mlp", "hidden": [4]}),
    "trained backbone": lambda: et.BackboneHead(module, 4, 3, trained=True),
}
WITH_PRIOR = et.MLPHead(4, 3, (6,), prior_cov=0.2)


def data(rows, seed=0, noise=0.1):
    """Arm 0 pays |x₀|, which no linear model can learn, and the others pay x₁ and 0."""
    rng = np.random.default_rng(seed)
    x, arms = rng.normal(size=(rows, 4)), rng.integers(3, size=rows)
    means = np.stack([np.abs(x[:, 0]), x[:, 1], 0 * x[:, 0]], 1)
    return x, arms, means[range(rows), arms] + noise * rng.normal(size=rows), means


@pytest.mark.parametrize("name", HEADS)
def test_readouts_equal_the_reference_across_refits(name):
    assert et.verify(HEADS[name](), LastLayer(interval=1), steps=24).within(1e-8)


def test_members_share_their_networks_hidden_layer_which_moves_only_at_refits():
    agent = et.EnsembleSampling(WITH_PRIOR, 7, 0.5, LastLayer(interval=1), 0, networks=3)
    x, arms, rewards, _ = data(40)
    moved = []
    for count, row in enumerate(zip(x, arms, rewards, strict=True), 1):
        before = agent.weights[:, :30]
        agent.observe(*row)
        hidden = agent.weights[:, :30]
        assert torch.equal(hidden, hidden[[0, 1, 2, 0, 1, 2, 0]]) and hidden[:3].diff(dim=0).all()
        moved += [count] * (not torch.equal(agent.weights[:, :30], before))
    assert moved == [*range(1, 9), *range(10, 17, 2), *range(20, 33, 4), 40]


def test_with_a_network_for_each_member_they_are_trained_as_adam_trains_members():
    """That is the whole method: each on its own perturbed targets, and from its own anchor."""
    settings = {"learning_rate": 0.02, "batch_size": 8, "interval": 1}
    exact, plain = (
        et.EnsembleSampling(WITH_PRIOR, 4, 0.5, solver, seed=0, networks=4)
        for solver in (LastLayer(**settings), et.solvers.Adam(**settings))
    )
    for agent in (exact, plain):
        agent.observe(*data(1)[:3])
        for row in zip(*data(31, seed=1)[:3], strict=True):
            agent.observe(*row)
    torch.testing.assert_close(exact.anchors, plain.anchors)
    torch.testing.assert_close(exact.weights[:, :30], plain.weights[:, :30])
    assert (exact.weights - exact.anchors)[:, :30].abs().mean() > 0.01


@pytest.mark.parametrize("networks", [1, 3, 7])
def test_verify_takes_any_number_of_networks(networks):
    assert et.verify(HEADS["arms"](), "last-layer", steps=20, networks=networks).within(1e-8)


class NotSolvedAgain(LastLayer):
    def refresh(self):
        self.layers.snapshot = self._new_snapshot()


class PerturbationsLost(LastLayer):
    def store(self, rows, passes=1):
        super().store(rows._replace(noise=0 * rows.noise), passes)


class AnchorsLost(LastLayer):
    def refresh(self):
        self.layers.given_anchors = lambda width: torch.zeros(width, 1).double()
        super().refresh()


class IdleBetweenRefits(LastLayer):
    def learn(self, rows, passes=1):
        self.network.learn(rows)


class LastNetworkOnTheFirstsFeatures(LastLayer):
    def setup(self):
        class Mixed(Layers):
            def features(self, x):
                return super().features(x)[[0, 1, 2, 3, 0]]

        super().setup()
        self.layers.__class__ = Mixed


@pytest.mark.parametrize(
    "fault",
    [
        NotSolvedAgain,
        PerturbationsLost,
        AnchorsLost,
        IdleBetweenRefits,
        LastNetworkOnTheFirstsFeatures,
    ],
)
def test_verify_rejects_planted_faults(fault):
    assert et.verify(HEADS["arms"](), fault(), steps=20).weights > 0.01


@pytest.mark.parametrize("forgetting", [0.0, 0.02])
def test_with_no_hidden_layer_the_agent_is_the_papers(forgetting):
    options = {"noise_std": 0.5, "seed": 0, "dtype": "float64", "forgetting": forgetting}
    solver = LastLayer(capacity=1000)
    neural = et.EnsembleSampling(et.MLPHead(4, 3, ()), solver=solver, **options)
    paper = et.EnsembleSampling(et.LinearHead(4, 3), **options)
    for agent in (neural, paper):  # Row 64 is a refit, at which forgetting has caught up.
        agent.observe(*data(64)[:3])
    torch.testing.assert_close(neural.weights, paper.weights, rtol=0, atol=1e-10)


@pytest.mark.parametrize("name", ["arms", "module", "trained backbone"])
def test_it_learns_what_is_not_linear_and_gains_arms(name):
    agent = et.EnsembleSampling(HEADS[name](), solver="last-layer", seed=0)
    agent.fit(*data(600)[:3])
    x, _, _, means = data(300, seed=1)
    before = agent.predict(x)
    # The best linear fit of |x₀| has an error of √(1 − 2/π) = 0.6.
    assert (before.mean(1).numpy() - means)[:, 0].std() < 0.3
    agent.add_arm()
    torch.testing.assert_close(agent.predict(x)[..., :3], before)
    agent.observe(x, np.full(300, 3), 2 - x[:, 1])
    assert (agent.predict(x).mean(1)[:, 3].numpy() - 2 + x[:, 1]).std() < 0.4  # Unlearned: 1.


@pytest.mark.parametrize("likelihood", ["gaussian", "bernoulli"])
def test_it_is_the_default_for_an_mlp_and_offers_no_part_of_its_weights(likelihood):
    def agent(**options):
        return et.EnsembleSampling(
            et.MLPHead(40, 3, curves=False), seed=0, likelihood=likelihood, **options
        )

    x = np.random.default_rng(0).normal(size=(30, 40))
    default, named, adam = agents = agent(), agent(solver="last-layer"), agent(solver="adam")
    for each in agents:
        each.observe(x, np.arange(30) % 3, x[:, 0] > 0)
    assert torch.equal(head_weights(default), head_weights(named))
    assert head_weights(default).shape == head_anchors(default).shape == head_weights(adam).shape
    assert torch.equal(head_anchors(agent(anchors=adam.anchors))[:, -3:], adam.anchors[:, -3:])
    for name in ("weights", "anchors"):  # They would leave out the weights on the inputs.
        with pytest.raises(ValueError, match=r"agent\.member\(m\) is all of one member"):
            getattr(default, name)


def shrunk_mean(agent):
    """With this prior and 900 rewards of 1, the posterior mean is 0.9; with 100, it is 0.5."""
    agent.observe(np.ones((900, 1)), np.zeros(900), np.ones(900))
    return float(agent._agent.model.acting.outputs(torch.ones(1, 1, 1, dtype=torch.float64)).mean())


def test_past_its_capacity_the_stored_rows_stand_for_all(monkeypatch):
    def means():
        head = et.LinearHead(1, 1, prior_cov=0.01, bias=False)
        still = {"prior_scale": 0, "perturbation_scale": 0}
        ensemble = et.EnsembleSampling(head, 2, 1.0, LastLayer(capacity=100), seed=0, **still)
        rival = et.agents.NeuralLinear(head=head, noise_std=1.0, solver={"capacity": 100})
        return [shrunk_mean(ensemble), shrunk_mean(et.OnlineAgent(rival, 1, 1))]

    # The rows that they stand for are 900 ± 90, beside a prior that is worth 100.
    assert means() == pytest.approx([0.9, 0.9], abs=4 * 0.01)
    monkeypatch.setattr(thinning, "thin", lambda *given, real=thinning.thin: (real(*given)[0], 1))
    assert max(means()) < 0.6


@pytest.mark.parametrize("head", [et.LinearHead, et.MLPHead])
def test_memory_is_bounded(head, tmp_path):
    solver = LastLayer(capacity=200) if head is et.MLPHead else None
    agent, sizes = et.EnsembleSampling(head(4, 3), solver=solver, seed=0), []
    for seed in range(2):
        agent.observe(*data(2048, seed)[:3])
        agent.save(tmp_path / "agent")
        sizes.append((tmp_path / "agent").stat().st_size)
    assert sizes[1] - sizes[0] < 1000  # The check for a change keeps two numbers for each window.


def test_refits_cost_a_constant_time_for_each_row():
    """A refit reads every row so far. Eight for each doubling read 12 rows for each new one."""
    count = read = 0
    while count < 2**17:
        count = Schedule(8).after(count)
        read += count
    assert 11 < read / count < 13
    assert Schedule(8, retention=0.999).after(10**6) - 10**6 <= 125


@pytest.mark.parametrize("head", [et.LinearHead(4, 3), et.MLPHead(4, 3, (6, 5), "leaky-relu")])
def test_arrays_and_tensors_take_the_same_steps(head):
    quick, plain = (et.EnsembleSampling(head, seed=0, dtype="float64") for _ in range(2))
    assert quick.chooser.takes_arrays
    plain.chooser.takes_arrays = False
    x, _, _, means = data(60)
    for row, mean in zip(x, means, strict=True):
        decision = quick.act(row)
        assert decision == plain.act(row)
        for agent in (quick, plain):
            agent.update(decision, mean[decision.action])
    torch.testing.assert_close(quick.predict(x), plain.predict(x), rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("head", "options"), [(et.PriorNetworkHead(4, 3), {}), (HEADS["arms"](), {"refreshes": 0})]
)
def test_what_it_cannot_serve_is_refused(head, options):
    with pytest.raises(ValueError, match=r"last hidden layer|refreshes"):
        et.EnsembleSampling(head, solver={"kind": "last-layer", **options})


def test_clicks_reach_the_mode_that_newtons_method_finds():
    x, arms, rewards, _ = data(300)
    head, still = et.LinearHead(4, 3, prior_cov=2.0), {"prior_scale": 0, "perturbation_scale": 0}
    found = [
        et.EnsembleSampling(head, 1, None, solver, likelihood="bernoulli", dtype="float64", **still)
        .fit(x, arms, rewards + x[:, 3] > 0.5)
        .weights
        for solver in ("last-layer", "newton")
    ]
    torch.testing.assert_close(*found, rtol=0, atol=0.01)


def test_huge_collinear_columns_are_solved():
    x, arms, rewards, _ = data(130)
    x = 1e6 * x[:, [0, 1, 1, 2]]
    found = [
        et.EnsembleSampling(et.LinearHead(4, 3), 5, 0.01, solver, seed=0, dtype="float64")
        .fit(x, arms, rewards)
        .predict(x)
        for solver in ("last-layer", "closed-form")
    ]
    torch.testing.assert_close(*found, rtol=0, atol=1e-3)
