"""Linear members are the paper's, and the checks that say so can fail."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import ensemble_torch as et
from ensemble_torch.model.loss import Loss
from ensemble_torch.nn import recursion
from ensemble_torch.solvers import Adam, Newton


def random_prior(rng, features):
    mixing = rng.normal(size=(features, features))
    return rng.normal(size=features), mixing @ mixing.T / features + 0.4 * np.eye(features)


class Unperturbed(Newton):
    def add(self, rows):
        super().add(rows._replace(noise=0 * rows.noise))


class Redrawn(Newton):
    def train(self):
        noise = self.replay.table[..., -self.loss.members :]
        noise.copy_(self.random.normal(*noise.shape))
        super().train()


class ZeroAnchor(Newton):
    def setup(self):
        super().setup()
        self.loss = copy.copy(self.loss)
        self.loss.anchors = {name: 0 * anchor for name, anchor in self.loss.anchors.items()}


class WrongCount(Newton):
    """Averages the data term, but does not divide the anchor term by n."""

    def setup(self):
        class Undivided(Loss):
            def __call__(self, weights, rows, seen):
                return super().__call__(weights, rows, 1)

        super().setup()
        self.loss = copy.copy(self.loss)
        self.loss.__class__ = Undivided


FAULTS = [Unperturbed, Redrawn, ZeroAnchor, WrongCount]


def test_reference_on_hand_worked_values():
    members, cov = et.reference.ensemble_update([[1.0], [3.0]], [[2.0]], [2.0], 5.0, [1, -1], 2.0)
    assert cov == pytest.approx(np.array([[2 / 3]]))
    assert members == pytest.approx(np.array([[7 / 3], [7 / 3]]))
    mean, _ = et.reference.posterior_update([1.0], [[2.0]], [2.0], 5.0, 2.0)
    assert mean == pytest.approx([2.0])


@pytest.mark.parametrize(("solver", "tolerance"), [("closed-form", 1e-10), ("newton", 1e-8)])
@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(
    features=st.integers(1, 7),
    members=st.integers(1, 6),
    arms=st.sampled_from([None, 3]),
    noise_std=st.floats(0.3, 3),
    seed=st.integers(0, 1000),
)
def test_trajectories_match(solver, tolerance, features, members, arms, noise_std, seed):
    head = et.LinearHead(features, arms, *random_prior(np.random.default_rng(seed), features))
    assert et.verify(head, solver, members, noise_std, steps=20, seed=seed).within(tolerance)


@pytest.mark.parametrize("fault", FAULTS)
def test_verify_rejects_planted_faults(fault):
    assert et.verify(solver=fault(), steps=10).weights > 0.01


class Shifted(et.heads.Head):
    """Linear in two weights, one with a correlated prior and one for all arms, plus sin(x)."""

    def priors(self):
        slopes = et.Gaussian.parse(*random_prior(np.random.default_rng(0), 3), 3)
        slopes = et.Gaussian(slopes.mean.expand(2, 3), slopes.std, slopes.correlation_root)
        return {"slopes": slopes, "level": et.Gaussian(torch.tensor([0.4]), 1.3)}

    def forward(self, weights, x):
        x, level = x[:, None], weights["level"][..., None]
        return x.square() @ weights["slopes"].mT + level + x[..., :2].sin()


class Cubed(Shifted):
    def forward(self, weights, x):
        return super().forward(weights | {"level": weights["level"] ** 3}, x)


class SharedLevel(Shifted):
    shared = ("level",)


LINEAR_IN_WEIGHTS = {
    "module with a bias": lambda: et.ModuleHead(lambda: nn.Linear(3, 2), 3, 2),
    "module for candidates": lambda: et.ModuleHead(lambda: nn.Linear(3, 1), 3),
    "prior network": lambda: et.PriorNetworkHead(3, 2, head="linear", scale=1.7),
    "own head": lambda: Shifted(3, 2),
}


@pytest.mark.parametrize("name", LINEAR_IN_WEIGHTS)
def test_verify_takes_any_head_that_is_linear_in_its_weights(name):
    head = LINEAR_IN_WEIGHTS[name]()
    assert et.verify(head, steps=8).within(1e-8)
    for fault in FAULTS:
        assert et.verify(head, fault(), steps=3).weights > 0.01


def test_verify_rejects_a_solver_that_leaves_out_the_prior_network():
    class WithoutOffsets(Newton):
        def setup(self):
            super().setup()
            self.loss = copy.copy(self.loss)
            self.loss.head = copy.copy(self.loss.head)
            self.loss.head.scale = 0.0

    assert et.verify(LINEAR_IN_WEIGHTS["prior network"](), WithoutOffsets(), steps=3).weights > 0.01


@pytest.mark.parametrize(
    "make",
    [
        lambda: et.MLPHead(3, 2, hidden=(4,)),
        lambda: et.PriorNetworkHead(3, head={"kind": "mlp", "hidden": [4]}),
        lambda: et.ModuleHead(lambda: nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 1)), 3),
        lambda: Cubed(3, 2),
        lambda: SharedLevel(3, 2),
    ],
)
def test_verify_refuses_a_head_that_is_not_linear(make):
    with pytest.raises(ValueError, match=r"not linear in weights.*last-layer"):
        et.verify(make(), "adam")


@pytest.mark.parametrize("name", ["potter_update", "factorising_update"])
def test_verify_runs_the_updates_that_an_agent_runs(name, monkeypatch):
    real = getattr(recursion, name)
    monkeypatch.setattr(recursion, name, lambda *given: real(*given[:-1], 1.01 * given[-1]))
    assert et.verify(solver="closed-form", steps=10).weights > 1e-4


def test_verify_reports_a_solver_that_diverges():
    assert not et.verify(solver=et.solvers.SGD(learning_rate=1e6, steps=20), steps=30).within(1)


@pytest.mark.parametrize("solver", ["closed-form", "newton"])
def test_public_agent_follows_the_reference_with_supplied_draws(solver):
    rng = np.random.default_rng(0)
    mean, cov = random_prior(rng, 4)
    thetas = rng.multivariate_normal(mean, cov, size=6)
    agent = et.EnsembleSampling(et.LinearHead(4, None, mean, cov), 6, 0.6, solver, anchors=thetas)
    assert np.array_equal(agent.anchors, thetas)
    for step in range(25):
        x, reward = rng.normal(size=(9, 4)), rng.normal()
        decision = agent.act(x)
        assert decision.probability == np.mean((thetas @ x.T).argmax(1) == decision.action)
        supplied = rng.normal(size=6) if step % 2 else None
        agent.update(decision, reward, supplied)
        used = agent.perturbations[0].numpy() if supplied is None else supplied
        thetas, cov = et.reference.ensemble_update(
            thetas, cov, x[decision.action], reward, used, 0.6
        )
        assert np.abs(agent.weights.numpy() - thetas).max() < 1e-10


@pytest.mark.parametrize("forgetting", [0.0, 0.1])
@pytest.mark.parametrize("arms", [None, 3])
def test_one_seed_gives_one_trajectory_under_both_solvers_and_heads(forgetting, arms):
    shared = {"members": 5, "noise_std": 0.7, "seed": 3, "forgetting": forgetting}
    agents = [
        et.EnsembleSampling(et.LinearHead(4, arms, bias=True), **shared),
        et.EnsembleSampling(et.LinearHead(4, arms, bias=True), solver="newton", **shared),
        et.EnsembleSampling(et.MLPHead(4, arms, hidden=()), solver="newton", **shared),
    ]
    rng = np.random.default_rng(1)
    for _ in range(20):
        x, reward = rng.normal(size=(4,) if arms else (6, 4)), 5 + rng.normal()
        decisions = [agent.act(x) for agent in agents]
        assert decisions[0] == decisions[1] == decisions[2]
        for agent in agents:
            agent.update(decisions[0], reward)
        for agent in agents[1:]:
            torch.testing.assert_close(agent.predict(x), agents[0].predict(x), rtol=0, atol=1e-8)


def test_adam_approaches_the_reference():
    gaps = [et.verify(solver=Adam(steps=n), steps=15).final_weights for n in (2, 20, 200)]
    assert gaps[0] > gaps[1] > gaps[2]
    assert gaps[2] < 0.02


def test_the_fused_step_is_torchs_adam():
    """We call a private kernel, so a torch release could change it."""
    model = et.Model(et.MLPHead(3, 2), 1, et.Streams(0), 4, solver="adam", dtype="float64")
    solver, random = model.solver, et.Streams(1).open("gradients")
    weights = solver.flat.clone()
    optimiser = torch.optim.Adam([weights], lr=0.03, betas=(0.9, 0.99))
    for _ in range(5):
        weights.grad = solver.gradient.copy_(random.normal(len(weights)))
        optimiser.step()
        solver.step(0.03)
    torch.testing.assert_close(solver.flat, weights, rtol=0, atol=1e-12)


def test_minibatches_past_the_replay_bound_aim_at_the_whole_loss():
    """Dividing the anchor term by the rows stored, not seen, would give 0.5 here."""
    head = et.LinearHead(1, prior_cov=0.01)
    agent = et.EnsembleSampling(head, 200, 1.0, Adam(capacity=100), seed=0)
    means = agent.fit(np.ones((900, 1, 1)), np.zeros(900), np.ones(900)).weights
    # The stored rows stand for 900 ± 900 / √100, an error that all the members share.
    shared = 0.9 * (1 - 0.9) / 100**0.5
    assert abs(means.mean() - 0.9) < 4 * (means.var() / 200 + shared**2) ** 0.5


def posterior_z_scores(solver, forgetting=0.0, members=4000):
    """The largest errors in the members' mean and covariance, in standard errors."""
    rng = np.random.default_rng(5)
    mean, cov = random_prior(rng, 3)
    x, rewards, std = rng.normal(size=(6, 3)), rng.normal(size=6), 1.7
    head = et.LinearHead(3, None, mean, cov)
    agent = et.EnsembleSampling(head, members, std, solver, seed=0, forgetting=forgetting)
    agent.observe(x[:, None], np.zeros(6), rewards)
    kept = (1 - forgetting) ** np.arange(5, -1, -1)
    precision = np.linalg.inv(cov) + (x.T * kept) @ x / std**2
    exact = np.linalg.solve(precision, np.linalg.solve(cov, mean) + (x.T * kept) @ rewards / std**2)
    white = (agent.weights.numpy() - exact) @ np.linalg.cholesky(precision)
    second = (white.T @ white / members - np.eye(3)) / np.sqrt(1 + np.eye(3))
    return max(np.abs(white.mean(0)).max(), np.abs(second).max()) * members**0.5


@pytest.mark.parametrize("solver", ["closed-form", "newton"])
@pytest.mark.parametrize("forgetting", [0.0, 0.3])
def test_members_on_a_fixed_design_are_posterior_draws(solver, forgetting):
    assert posterior_z_scores(solver, forgetting) < 4


# An exact solver with redrawn perturbations has the right law at any one step, so only the
# trajectory check above can reject that fault.
@pytest.mark.parametrize("fault", [Unperturbed, ZeroAnchor, WrongCount])
def test_posterior_check_rejects_planted_faults(fault):
    assert posterior_z_scores(fault()) > 8


def test_newton_reaches_a_stationary_point_of_a_network():
    streams, head = et.Streams(0), et.MLPHead(2, hidden=(3,), activation="tanh")
    model, random = et.Model(head, 2, streams, 3, 0.5, "newton"), streams.open("data")
    rows = random.normal(2, 15, 2), torch.zeros(2, 15).long(), random.normal(2, 15)
    model.learn(*rows, converge=True)
    gradient = model.loss.gradient(model.solver.weights, model.solver.replay.everything(), 15)
    assert model.loss.flatten(gradient).abs().max() < 1e-7


@pytest.mark.parametrize(
    ("head", "options"),
    [
        (et.MLPHead(4, 3), {}),
        (et.MLPHead(4, None, (6, 5), "tanh"), {"forgetting": 0.05}),
        (et.MLPHead(4, 3, (6,), "leaky-relu", bias=False, prior_cov=2.0), {"noise_std": 0.4}),
        (et.MLPHead(4, 3, (6,)), {"likelihood": "bernoulli", "forgetting": 0.05}),
    ],
)
def test_hand_written_backward_pass_equals_autograd(head, options):
    def train(autograd):
        streams, solver = et.Streams(1), Adam(batch_size=8, autograd=autograd)
        model = et.Model(head, 2, streams, 5, solver=solver, dtype="float64", **options)
        random = streams.open("data")
        for _ in range(40):
            arm = random.integers(head.outputs, 2, 1)
            model.learn(random.normal(2, 1, 4), arm, random.uniform(2, 1))
        return model.solver.flat, model.solver.gradient

    torch.testing.assert_close(train(False), train(True), rtol=1e-6, atol=1e-6)
