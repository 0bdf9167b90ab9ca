"""The neural rivals, against the exact posterior of a linear Gaussian model on a fixed design."""

import math

import pytest
import torch
from torch import nn

import ensemble_torch as et
from ensemble_torch.agents.kinds import build_agent
from ensemble_torch.environments import Classification, Network, Wheel
from ensemble_torch.storage import state, trees

KINDS = ["neural-linear", "laplace", "langevin", "bootstrap", "hypermodel"]
every_rival = pytest.mark.parametrize("kind", KINDS)

RUNS, NOISE = 2000, 0.5
MEAN = torch.tensor([1.0, -0.5], dtype=torch.float64)
COV = torch.tensor([[0.5, 0.2], [0.2, 0.3]], dtype=torch.float64)
# Three variances fix a 2×2 covariance, even for a sampler that draws each action apart.
PROBES = torch.tensor([[1.0, 0.0], [0.0, 1.0], [1.0, -1.0]], dtype=torch.float64)


def normal(*shape, seed=0):
    return et.Streams(seed).open("test").normal(*shape)


def design(rows, noise=NOISE):
    """Correlated inputs, and their rewards."""
    x = normal(rows, 2) @ torch.tensor([[0.5, 0.4], [0.0, 0.3]], dtype=torch.float64)
    return x, x.sum(1) + noise * normal(rows, seed=1)


def posterior(x, rewards, prior_cov=COV):
    cov = torch.linalg.inv(prior_cov.inverse() + x.T @ x / NOISE**2)
    return cov @ (prior_cov.inverse() @ MEAN + x.T @ rewards / NOISE**2), cov


def shown(kind, x, rewards, prior_cov=COV, **settings):
    """An agent whose runs have all been shown the same rows."""
    head = {"kind": "linear", "prior_mean": MEAN, "prior_cov": prior_cov}
    task = et.Task(2, len(PROBES), candidates=True, head=head, noise_std=NOISE)
    agent = build_agent({"kind": kind, "dtype": "float64", **settings}, task)
    agent.start(task, RUNS, et.Streams(0))
    for row, reward in zip(x, rewards, strict=True):
        agent.learn(row.expand(RUNS, 1, 2), torch.zeros(RUNS).long(), reward.expand(RUNS))
    return agent


def draws(agent):
    return agent.scores(PROBES.expand(RUNS, -1, -1))


def errors_off(scores, mean, cov, jointly=True):
    """The scores' worst mean or covariance, in standard errors from that of θ ~ N(mean, cov)."""
    centred, wanted = scores - PROBES @ mean, PROBES @ cov @ PROBES.T
    products = centred[:, :, None] * centred[:, None] - wanted
    products = products.flatten(1) if jointly else products.diagonal(dim1=1, dim2=2)
    moments = torch.cat([centred, products], 1)
    return float((moments.mean(0) / moments.std(0)).abs().max()) * math.sqrt(len(scores))


def assert_samples(scores, mean, cov, jointly=True):
    assert errors_off(scores, mean, cov, jointly) < 4


def assert_rejected(scores, mean, cov, jointly=True):
    assert errors_off(scores, mean, cov, jointly) > 6


# 16 rows end on a refresh; with one refresh a doubling, 15 end on seven rank-one updates.
@pytest.mark.parametrize("rows", [0, 15, 16])
def test_neural_linear_is_exact(rows):
    data = design(rows)
    assert_samples(draws(shown("neural-linear", *data, refreshes=1)), *posterior(*data))
    assert_rejected(draws(shown("neural-linear", *data, scale=0.8)), *posterior(*data))


def test_neural_linear_is_linear_thompson_sampling_on_arms_in_units_that_change():
    task, laws = et.Task(3, 4), []
    for kind in ("ts", "neural-linear"):
        agent = build_agent({"kind": kind, "head": "linear", "dtype": "float64"}, task)
        agent.start(task, 2, et.Streams(0))
        for step, x in enumerate(normal(43, 2, 3)):
            agent.learn(x, x.argmax(1), 1000 + (1 + step // 10) * x[:, 0].tanh())
        laws.append(torch.cat([agent.law(x, agent.random) for x in normal(4, 2, 3, seed=1)]))
    shared = sum(laws) / 2
    assert ((shared > 0.1) & (shared < 0.9)).sum() >= 8
    # Each law is the vote of 2,000 draws.
    assert ((laws[0] - laws[1]).abs() <= 4.5 * (2 * shared * (1 - shared) / 2000).sqrt()).all()


def test_laplace_has_exact_marginals_but_draws_actions_apart():
    data, settings = design(15), {"solver": "closed-form", "diagonal": False}
    scores = draws(shown("laplace", *data, **settings))
    assert_samples(scores, *posterior(*data), jointly=False)
    assert_rejected(scores, *posterior(*data), jointly=True)
    narrow = draws(shown("laplace", *data, **settings, scale=0.8))
    assert_rejected(narrow, *posterior(*data), jointly=False)


def test_diagonal_laplace_is_exact_only_on_an_orthogonal_design():
    (correlated, rewards), cov = design(16), COV.diag().diag()
    orthogonal = correlated * torch.eye(2).repeat(8, 1)
    for x, check in [(orthogonal, assert_samples), (correlated, assert_rejected)]:
        agent = shown("laplace", x, rewards, cov, solver="closed-form")
        check(draws(agent), *posterior(x, rewards, cov), jointly=False)


@pytest.mark.parametrize("head", ["mlp", "prior-network"])  # By hand, and by autograd.
def test_laplace_uses_a_networks_own_gradient(head):
    agent, x = et.agents.Laplace(head=head, dtype="float64"), normal(2, 3)
    agent.start(et.Task(3, 2), 2, et.Streams(0))
    model, variance = agent.model, 0
    own = model.solver.weights.items()
    weights = {name: w.clone().requires_grad_(w.is_floating_point()) for name, w in own}
    output = model.head.forward(weights, model.acting.embed(x[:, None]))[1, 0, 0, 1]
    output.backward()
    for name, weight in weights.items():
        if weight.grad is not None:
            variance += (weight.grad * model.loss.priors[name].std).square().sum()
    mean, deviation = agent._marginals(x)
    torch.testing.assert_close((mean[1, 1], deviation[1, 1] ** 2), (output, variance))


def test_langevin_tends_to_the_posterior_as_its_steps_shrink():
    def scores(learning_rate=0.02, temperature=1.0, steps=1200):
        solver = {"learning_rate": learning_rate, "decay": False, "steps": steps, "interval": 8}
        return draws(shown("langevin", *data, solver=solver, temperature=temperature))

    data = design(8)
    assert_samples(scores(), *posterior(*data))
    assert_rejected(scores(temperature=0.5, steps=600), *posterior(*data))
    assert_rejected(scores(learning_rate=0.5, steps=100), *posterior(*data))


def test_the_bootstrap_nears_the_posterior_only_if_rewards_are_as_noisy_as_assumed():
    def scores(data):
        return draws(shown("bootstrap", *data, members=1, solver=solver))

    rows = 200
    solver = {"kind": "sgd", "learning_rate": 0.35, "decay": False, "batch_size": rows}
    solver |= {"steps": 40, "interval": rows}
    x, quiet = (torch.cat([half, half]) for half in design(rows // 2, noise=0))
    # Each input comes twice, with errors of exactly the assumed size that cancel.
    noisy = quiet + torch.tensor([NOISE, -NOISE]).repeat_interleave(rows // 2)
    assert_samples(scores((x, noisy)), *posterior(x, noisy))
    assert_rejected(scores((x, quiet)), *posterior(x, quiet))


def test_the_hypermodel_has_the_posteriors_mean_and_covariance():
    solver = {"kind": "sgd", "learning_rate": 0.2, "decay": False, "steps": 100, "interval": 8}
    data = design(8)
    assert_samples(draws(shown("hypermodel", *data, solver=solver)), *posterior(*data))
    assert_rejected(draws(shown("hypermodel", *data, solver=solver, scale=0.8)), *posterior(*data))


@pytest.mark.parametrize("kind", ["bootstrap", "hypermodel"])
def test_gradients_by_hand_are_autograds(kind):
    def scores(autograd):
        solver = {"autograd": autograd, "batch_size": 4}
        agent = build_agent({"kind": kind, "solver": solver, "dtype": "float64"}, task)
        agent.start(task, 2, et.Streams(0))
        for x in normal(10, 2, 3):
            agent.learn(x, x.argmax(1), x.sum(1))
        return agent.scores(x)

    task = et.Task(3, 3)
    torch.testing.assert_close(scores(False), scores(True))


@every_rival
def test_learns_what_no_linear_model_can(kind):
    x = normal(500, 2)
    environment, steps, runs = Classification(x, x.prod(1) > 0), 250, 4
    result = et.simulate(environment, build_agent({"kind": kind}, environment.task), steps, runs)
    assert result.regret < steps / 2 - 8 * math.sqrt(steps / 4 / runs)


def module():
    return nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 5))


@every_rival
@pytest.mark.parametrize(
    ("environment", "head"),
    [
        (Wheel(), None),
        (Wheel(), {"kind": "module", "factory": module}),
        (Wheel(), {"kind": "backbone", "backbone": module, "trained": True}),
        (Network(features=3, hidden=4, actions=5), None),
    ],
)
def test_goes_on_bit_for_bit_from_a_checkpoint(kind, environment, head):
    def start():
        return et.Simulation(environment, agent, 2, et.Streams(0))

    def play(simulation, steps):
        for _ in range(steps):
            simulation.step()
        return simulation.agent.scores(simulation.round.x)

    before = torch.get_rng_state()
    agent = build_agent({"kind": kind, "head": head}, environment.task)
    assert agent.bytes_per_run(environment.task, 1000) > 0
    first, second = start(), start()
    play(first, 5)
    state.restore(
        second, trees.decode(*trees.encode(state.capture(first), "state")), torch.device("cpu")
    )
    assert torch.equal(play(first, 4), play(second, 4))
    assert torch.equal(torch.get_rng_state(), before)


@every_rival
def test_runs_are_independent(kind):
    def first_run(other_arm):
        agent = build_agent({"kind": kind}, task)
        agent.start(task, 2, et.Streams(0))
        for step, x in enumerate(normal(6, 2, 3)):
            agent.learn(x, torch.tensor([step % 2, other_arm]), x[:, other_arm].where(own, x[:, 0]))
        return agent.scores(x)[0]

    task, own = et.Task(3, 3), torch.tensor([False, True])
    torch.testing.assert_close(first_run(1), first_run(2))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"kind": "bootstrap", "likelihood": "bernoulli"}, "Gaussian likelihood"),
        ({"kind": "laplace", "forgetting": 0.1}, "cannot forget"),
        ({"kind": "laplace", "diagonal": False, "head": {"hidden": [999]}}, "up to 5,000 weights"),
        ({"kind": "hypermodel", "scale": -1}, "scale must be"),
        ({"kind": "hypermodel", "head": "prior-network"}, "needs a last hidden layer"),
        ({"kind": "neural-linear", "head": "linear", "solver": "closed-form"}, "stores rows"),
        ({"kind": "langevin", "solver": "adam"}, "its own solver"),
        ({"kind": "langevin", "solver": {"rate": 1}}, "unknown solver setting 'rate'"),
        ({"kind": "langevin", "head": "prior-network"}, "frozen"),
    ],
)
def test_refuses_settings_that_it_cannot_honour(spec, message):
    with pytest.raises(ValueError, match=message):
        et.simulate(Wheel(), build_agent(spec, Wheel().task), 1)


def test_the_hypermodels_factor_has_its_networks_rows_when_the_scales_change():
    agent = et.agents.Hypermodel(3)
    agent.start(et.Task(3, 2), 1, et.Streams(0))
    for x in 100 + 10 * normal(20, 1, 3):
        agent.learn(x, x[:, :2].argmax(1), x[:, 0])
    both = agent.model.solver
    network, factor = both.network.replay.everything(), both.factor.replay.everything()
    assert torch.equal(network.x, factor.x) and torch.equal(network.arm, factor.arm)
