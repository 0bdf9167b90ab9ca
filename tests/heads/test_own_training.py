"""The user's own optimiser, likelihood and data set, and a member as a module."""

import copy
import itertools
import math
import sys

import numpy as np
import pytest
import torch
from peek import head_anchors, head_weights
from safetensors.torch import load_file, save_file
from scipy import optimize
from test_any_network import MODULES, TOKENS, Shop, Towers, shoppers
from test_module_heads import normal, play
from torch import nn, optim
from torch.nn import functional
from torch.optim import lr_scheduler
from torch.utils import data

import ensemble_torch as et

SMALL = et.MLPHead(3, 2, (4,))


def test_each_member_takes_the_steps_of_its_own_optimiser_and_scheduler():
    def make(parameters):
        optimizer = optim.Adafactor(parameters, 0.05)  # It would couple members that were stacked.
        return optimizer, lr_scheduler.StepLR(optimizer, 2, 0.5)

    head = et.ModuleHead(lambda: nn.Linear(3, 2, bias=False), 3, 2, standardize=False)
    agent = et.EnsembleSampling(head, 3, 0.5, seed=0, dtype="float64", optimizer=make)
    x, rewards, noise = normal(6, 3), normal(6, seed=1), normal(6, 3, seed=2)
    for row in range(6):
        agent.observe(x[row], row % 2, rewards[row], noise[row])
    for member, anchor in enumerate(agent.anchors.view(3, 2, 3)):
        weight = nn.Parameter(anchor.clone())
        optimizer, scheduler = make([weight])
        for seen in range(1, 7):
            outputs = (x @ weight.T)[range(seen), torch.arange(seen) % 2]
            errors = (rewards[:seen] + noise[:seen, member] - outputs) / 0.5
            penalty = ((weight - anchor) / head.priors()["weight"].std).square().sum()
            optimizer.zero_grad()
            ((errors.square().sum() + penalty) / seen).backward()
            optimizer.step()
            scheduler.step()
        torch.testing.assert_close(agent.weights[member], weight.detach().flatten())


def test_sparse_adam_moves_each_members_own_weights():
    makers = optim.SparseAdam, optim.Adam
    head = et.ModuleHead(lambda: nn.Linear(3, 1), 3)  # The bias's gradient has a single entry.
    sparse, dense = (
        et.EnsembleSampling(head, 3, 0.5, solver="adam", seed=0, optimizer=make) for make in makers
    )
    for agent in (sparse, dense):
        agent.observe(normal(6, 1, 3), [0] * 6, normal(6, seed=1))
    assert (dense.weights - dense.anchors).abs().min() > 1e-4
    torch.testing.assert_close(sparse.weights, dense.weights)


def scheduled(kind, *settings):
    def make(parameters):
        optimizer = optim.AdamW(parameters, 0.01)
        return optimizer, kind(optimizer, *settings)

    return make


def chained(optimizer):
    parts = [
        lr_scheduler.OneCycleLR(optimizer, 0.01, 4),
        lr_scheduler.ExponentialLR(optimizer, 0.9),
    ]
    return lr_scheduler.ChainedScheduler(parts)


def warmed_up(optimizer):
    parts = [lr_scheduler.ConstantLR(optimizer), lr_scheduler.OneCycleLR(optimizer, 0.01, 4)]
    return lr_scheduler.SequentialLR(optimizer, parts, [2])


OPTIMIZERS = {
    "adagrad": optim.Adagrad,
    "chained": scheduled(chained),
    "sequential": scheduled(warmed_up),
    "sgd": lambda parameters: optim.SGD(parameters, 1e-4, momentum=0.9),
    "lbfgs": lambda parameters: optim.LBFGS(parameters, max_iter=3, line_search_fn="strong_wolfe"),
    "muon": lambda parameters: optim.Muon([p for _, p in parameters if p.ndim == 2]),
    "sparse": optim.SparseAdam,
    "milestones": scheduled(lr_scheduler.MultiStepLR, [2, 5, 14]),
    "plateau": scheduled(lr_scheduler.ReduceLROnPlateau, "min", 0.5, 0),
    "one cycle": scheduled(lr_scheduler.OneCycleLR, 0.01, 4),
    "lambda": scheduled(lr_scheduler.LambdaLR, lambda step: 1 / (1 + step)),
}


@pytest.mark.parametrize("solver", ["adam", "last-layer"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_optimiser_trains_saves_and_resumes(name, solver, tmp_path):
    agent = et.EnsembleSampling(SMALL, 2, solver=solver, seed=0, optimizer=OPTIMIZERS[name])
    play(agent, 9)
    assert (head_weights(agent) != head_anchors(agent))[:, :16].any()
    agent.save(tmp_path / "agent")
    with pytest.raises(ValueError, match="pass load a optimizer="):
        et.load(tmp_path / "agent")
    copies = [agent, et.load(tmp_path / "agent", optimizer=OPTIMIZERS[name]), copy.deepcopy(agent)]
    for each in copies:
        play(each, 7, seed=1)
        each.add_arm()
        play(each, 4, seed=2)
    assert all(torch.equal(head_weights(each), head_weights(agent)) for each in copies)


def test_a_plateau_is_judged_on_the_mean_loss_of_ever_longer_windows():
    looks = []

    class Watching(lr_scheduler.ReduceLROnPlateau):
        def step(self, loss):
            looks.append(loss)
            super().step(loss)

    made, make = [], scheduled(Watching)
    settings = {
        "seed": 0,
        "optimizer": lambda parameters: made.append(make(parameters)) or made[-1],
    }
    agent = et.EnsembleSampling(et.MLPHead(3, 2, (4,), prior_cov=0.1), 1, 0.1, **settings)
    for row, reward in zip(normal(900, 3), normal(900, seed=1), strict=True):
        agent.observe(row, 0, reward)
    assert len(looks) == 7  # At 100, 200, 300, 400, 500, 625 and 782 steps.
    assert 80 < np.mean(looks) < 120 and made[-1][0].param_groups[0]["lr"] == 0.01


@pytest.mark.parametrize("solver", ["adam", "last-layer"])
def test_a_hook_before_the_step_can_clip_the_gradients(solver):
    def make(parameters):
        optimizer = optim.SGD(parameters, 1.0)
        own = optimizer.param_groups[0]["params"]
        optimizer.register_step_pre_hook(lambda *_: nn.utils.clip_grad_norm_(own, 1e-3) and None)
        optimizer.register_step_pre_hook(lambda *_: sizes.append(torch.cat([*map(flat, own)])))
        optimizer.register_step_post_hook(lambda *_: sizes.append(torch.cat([*map(flat, own)])))
        return optimizer

    sizes, flat = [], lambda weight: weight.detach().flatten()
    play(et.EnsembleSampling(SMALL, 2, solver=solver, seed=0, dtype="float64", optimizer=make), 9)
    steps = (torch.stack(sizes[1::2]) - torch.stack(sizes[::2])).norm(dim=1)
    torch.testing.assert_close(steps, torch.full_like(steps, 1e-3), rtol=1e-3, atol=0)


@pytest.mark.parametrize("kind", [optim.AdamW, optim.LBFGS])
def test_a_parameter_that_the_optimisers_function_freezes_stays(kind):
    def make(parameters):
        dict(parameters)["table.weight"].requires_grad_(False)
        return kind([parameter for _, parameter in parameters], 0.1)

    head = et.ModuleHead(Shop, arms=2, example=TOKENS)
    agent = et.EnsembleSampling(head, 2, 1.0, seed=0, optimizer=make)
    agent.observe(shoppers(4), [0, 1, 0, 1], normal(4))
    moved = agent.weights != agent.anchors
    assert not moved[:, :15].any() and moved[:, 15:].any()


@pytest.mark.parametrize("change", ["moves", "clears"])
def test_an_optimiser_that_acts_before_its_closure_gets_fresh_gradients(change):
    class Looking(optim.SGD):
        def step(self, closure):
            (weight,) = self.param_groups[0]["params"]
            before = weight.grad.clone()
            weight.data.add_(1) if change == "moves" else self.zero_grad()
            closure()
            gaps.append(float(weight.grad - before))

    gaps, head = [], et.LinearHead(1, prior_cov=1.0)
    agent = et.EnsembleSampling(head, 2, 1.0, seed=0, dtype="float64", optimizer=Looking)
    agent.observe([2.0], None, 1.0)
    # The loss (y − 2θ)² + (θ − θ₀)² has the second derivative 10.
    assert gaps == pytest.approx([10 if change == "moves" else 0] * 2)


def test_parameter_groups_go_by_the_modules_names():
    def make(parameters):
        own = dict(parameters)
        groups = [{"params": own.pop("table.weight"), "lr": 0.0}, {"params": [*own.values()]}]
        return optim.Adam(groups, 0.1)

    head = et.ModuleHead(Shop, arms=2, example=TOKENS)
    agent = et.EnsembleSampling(head, 2, 1.0, seed=0, optimizer=make)
    agent.observe(shoppers(4), [0, 1, 0, 1], normal(4))
    moved = agent.weights != agent.anchors
    assert not moved[:, :15].any() and moved[:, 15:].all()


def test_weight_decay_leaves_a_prior_network_alone():
    agent = et.EnsembleSampling(et.PriorNetworkHead(head=SMALL), 2, optimizer=optim.AdamW)
    play(agent, 3)
    trained, frozen = (agent.weights - agent.anchors).chunk(2, 1)
    assert trained.any() and not frozen.any()


def test_an_optimiser_by_name_needs_no_code_to_load(tmp_path):
    agent = et.EnsembleSampling(SMALL, 2, seed=0, optimizer={"kind": "AdamW", "betas": [0.8, 0.9]})
    play(agent, 9)
    agent.save(tmp_path / "agent")
    assert play(et.load(tmp_path / "agent"), 9) == play(agent, 9)


def test_an_experiment_file_names_them_all(tmp_path):
    (tmp_path / "own.py").write_text(
        "import torch\n"
        "nll = torch.nn.HuberLoss(reduction='none')\n"
        "def adamw(parameters): return torch.optim.AdamW(parameters, 0.01)\n"
        "def net(): return torch.nn.Sequential(torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 5))\n"
    )
    (tmp_path / "own.toml").write_text(
        'steps = 12\nruns = 2\nenvironment = { kind = "wheel" }\n[agents.own]\nkind = "es"\n'
        'head = { kind = "module", factory = "own.py:net", example = [0.0, 0.0] }\n'
        'likelihood = "own.py:nll"\noptimizer = "own.py:adamw"\n'
    )
    et.lab.run_experiment(tmp_path / "own.toml", tmp_path / "out")
    curves = et.lab.load_results(tmp_path / "out").curves
    assert curves.step.max() == 12 and np.isfinite(curves.regret).all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer": optim.SGD([nn.Parameter(torch.zeros(1))])}, "function of the parameters"),
        ({"optimizer": lambda _: optim.SGD([nn.Parameter(torch.zeros(1))])}, "that it is given"),
        ({"optimizer": lambda parameters: None}, "must return one"),
        ({"optimizer": "Adam", "solver": "newton"}, "replaces the steps"),
        ({"optimizer": "adamw"}, "choose from:.*AdamW"),
        ({"likelihood": functional.mse_loss}, 'reduction="none"'),
        ({"likelihood": "poisson", "noise_std": 1.0}, "only the Gaussian"),
        ({"likelihood": "counts"}, "choose from: gaussian, bernoulli, poisson"),
    ],
)
def test_a_wrong_setting_is_refused_with_its_remedy(settings, message):
    with pytest.raises(ValueError, match=message):
        et.EnsembleSampling(SMALL, **settings)


def poisson(output, reward):
    return -torch.distributions.Poisson(output.exp()).log_prob(reward)


@pytest.mark.parametrize("likelihood", ["poisson", poisson])
def test_members_for_counts_follow_laplaces_approximation(likelihood):
    rng, members = np.random.default_rng(0), 4000
    x = rng.normal(size=(200, 2))
    counts = rng.poisson(np.exp(x @ [1.0, -0.5]))
    head = et.LinearHead(2, prior_cov=1.0)
    agent = et.EnsembleSampling(head, members, seed=0, likelihood=likelihood)
    agent.fit(x[:, None], np.zeros(200), counts)
    mode = optimize.root(lambda w: x.T @ (np.exp(x @ w) - counts) + w, np.zeros(2)).x
    deviation = np.diag(np.linalg.inv(x.T * np.exp(x @ mode) @ x + np.eye(2))) ** 0.5
    weights = agent.weights.numpy()
    assert (np.abs(weights.mean(0) - mode) < 4 * deviation / members**0.5).all()
    assert (np.abs(weights.std(0) / deviation - 1) < 4 / (2 * members) ** 0.5).all()
    link = np.exp if likelihood == "poisson" else np.array  # A function's mean is not known.
    np.testing.assert_allclose(agent.predict(x[:3]), link(weights @ x[:3].T), rtol=1e-4)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("head", [et.LinearHead(1, 2), et.MLPHead(1, 2, (8,))])
@pytest.mark.parametrize("rate", [0.05, 3000])
def test_counts_of_any_size_are_learned_with_no_warning(head, rate):
    rng, agent = np.random.default_rng(0), et.EnsembleSampling(head, seed=0, likelihood="poisson")
    for _ in range(40):
        x, arms = rng.normal(size=(50, 1)), np.arange(50) % 2
        agent.observe(x, arms, rng.poisson(rate * (1 + 2 * arms)))
    rates = rate * np.array([1, 3])
    among_the_rows = rng.uniform(-2, 2, (200, 1))  # Beyond them, doubt inflates a mean of counts.
    found = agent.predict(among_the_rows).mean((0, 1)).numpy()
    assert (np.abs(found - rates) < 5 * (rates / 1000) ** 0.5).all()
    with pytest.raises(ValueError, match="between 0 and"):
        agent.observe([0.0], 0, -1.0)


def test_a_likelihood_with_no_curvature_gets_gradient_steps(tmp_path):
    def absolute(output, reward):
        return (output - reward).abs()

    rewards = np.random.default_rng(0).exponential(size=2000)
    agent = et.EnsembleSampling(et.LinearHead(0, 1), seed=0, likelihood=absolute)
    agent.fit(None, np.zeros(2000), rewards).save(tmp_path / "agent")
    assert "solver='adam'" in repr(agent)
    found = et.load(tmp_path / "agent", likelihood=absolute).predict().mean()
    assert abs(found - math.log(2)) < 4 / 2000**0.5  # The median, where the mean is 1.


def ending_in(last):
    return lambda: nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1), last())


BOUNDED = {
    "sigmoid": (nn.Sigmoid, nn.BCELoss(reduction="none"), 1),
    "softplus": (nn.Softplus, nn.PoissonNLLLoss(log_input=False, reduction="none"), math.inf),
}


@pytest.mark.parametrize("name", BOUNDED)
def test_a_likelihood_of_the_users_gets_the_modules_own_output(name):
    last, likelihood, highest = BOUNDED[name]
    head, x = et.ModuleHead(ending_in(last), 1, 1), normal(600, 1)
    agent = et.EnsembleSampling(head, 2, seed=0, likelihood=likelihood)
    agent.observe(x, [0] * 600, (x[:, 0] > 0).double())
    rates = agent.predict(10 * x)
    assert rates.min() >= 0 and rates.max() <= highest
    low, high = agent.predict([[-1.5], [1.5]]).mean(1)
    assert low < 0.4 < 0.6 < high


class Stream(data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


@pytest.mark.parametrize(
    "source",
    [
        lambda rows: rows,
        Stream,
        lambda rows: data.DataLoader(rows, 7, shuffle=True, drop_last=True),
        lambda rows: data.DataLoader(rows, 7, sampler=data.WeightedRandomSampler([1] * 20, 90)),
        lambda rows: data.DataLoader(rows + rows, 7, sampler=data.SubsetRandomSampler(range(20))),
        lambda rows: data.DataLoader(rows, batch_sampler=[range(12), range(8, 20)]),
        lambda rows: data.DataLoader(rows + rows, 7, sampler=data.RandomSampler(range(20))),
        lambda rows: data.DataLoader(
            rows + rows, sampler=data.WeightedRandomSampler([1] * 20 + [0] * 20, 9)
        ),
        lambda rows: data.DataLoader(rows, None, sampler=data.BatchSampler(range(20), 7, True)),
        lambda rows: data.DataLoader(Stream(rows), 7, drop_last=True),
    ],
)
def test_fit_counts_each_row_of_a_data_set_once(source):
    columns, before = (
        (normal(20, 3), torch.arange(20) % 2, normal(20, seed=1)),
        torch.get_rng_state(),
    )
    agent, plain = (et.EnsembleSampling(et.LinearHead(3, 2), noise_std=1.0, seed=0) for _ in "ab")
    agent.fit(source(data.TensorDataset(*columns)))
    assert torch.equal(agent.weights, plain.fit(*columns).weights)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_data_set_may_hold_dicts_and_a_context():
    x, arms, rewards = shoppers(20), torch.arange(20) % 2, normal(20)
    head = et.BackboneHead(Shop, arms=2, example=TOKENS)
    agent, plain = (et.EnsembleSampling(head, seed=0) for _ in "ab")
    agent.fit(data.StackDataset(data.StackDataset(**x), arms, rewards))
    assert torch.equal(agent.weights, plain.fit(x, arms, rewards).weights)

    items, users = normal(20, 2, 2), normal(20, 3, seed=1)
    agent, plain = (et.EnsembleSampling(et.LinearHead(2, context=3), seed=0) for _ in "ab")
    agent.fit(data.TensorDataset(items, users, arms, rewards))
    assert torch.equal(agent.weights, plain.fit(items, arms, rewards, context=users).weights)
    with pytest.raises(ValueError, match=r"must be a tuple \(x, context, action, reward\)"):
        agent.fit(data.TensorDataset(rewards))


AGENTS = {
    "linear": lambda: (et.LinearHead(16, 2), {}),
    "known noise": lambda: (et.LinearHead(16, 2), {"noise_std": 1.0, "forgetting": 0.1}),
    "candidates": lambda: (et.MLPHead(16), {}),
    "mlp": lambda: (et.MLPHead(16, 2), {}),
    "clicks": lambda: (et.MLPHead(16, 2), {"likelihood": "bernoulli"}),
    "adam": lambda: (et.MLPHead(16, 2), {"solver": "adam"}),
    "random features": lambda: (et.RandomFeaturesHead(16, 2, 8), {}),
    "prior network": lambda: (et.PriorNetworkHead(16, 2), {}),
    "frozen": lambda: (et.BackboneHead(MODULES["cnn"], (1, 4, 4), 2, "mlp"), {}),
    "trained": lambda: (et.BackboneHead(MODULES["cnn"], (1, 4, 4), 2, trained=True), {}),
    **{
        n: lambda n=n: (et.ModuleHead(MODULES[n], (1, 4, 4), 2), {})
        for n in ("cnn", "gru", "sigmoid")
    },
}


@pytest.mark.parametrize("name", AGENTS)
def test_a_member_is_its_predictions_with_their_gradient(name):
    head, settings = AGENTS[name]()
    agent, x = et.EnsembleSampling(head, 7, seed=0, **settings), 5 + 3 * normal(40, 16)
    actions = torch.arange(40) % (head.arms or 1)
    agent.observe(x if head.arms else x[:, None], actions, torch.sigmoid(x[:, 0] - 5))
    member, x = agent.member(6), x[:5].clone().requires_grad_()
    expected = agent.predict(x).select(1 if head.arms else 0, 6)
    torch.testing.assert_close(member(x), expected, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(member(x[0]), expected[0], rtol=1e-4, atol=1e-5)

    member(x).sum().backward()
    step = 3e-3 * normal(5, 16, seed=1)
    change = (member(x + step) - member(x - step)).view(5, -1).sum(1) / 2
    assert ((x.grad * step).sum(1) - change).norm() < 0.1 * change.norm()
    assert any(weight.grad is not None for weight in member.parameters())

    agent.observe(x if head.arms else x[:, None], actions[:5], torch.ones(5))
    torch.testing.assert_close(member.double()(x), expected, rtol=1e-4, atol=1e-5)


def test_a_member_takes_what_the_agent_takes():
    agent, x = et.EnsembleSampling(et.ModuleHead(Shop, arms=2, example=TOKENS)), shoppers(9)
    agent.observe(x, torch.arange(9) % 2, normal(9))
    for found in (agent.member(3)(x), agent.member(3)(**x)):
        torch.testing.assert_close(found, agent.predict(x)[:, 3], rtol=1e-4, atol=1e-5)

    items, users = normal(4, 2), normal(5, 3)
    for head in (et.ModuleHead(Towers, 2, context=3), et.LinearHead(2, context=3)):
        agent = et.EnsembleSampling(head, noise_std=1.0)
        expected = agent.predict(items, context=users)[:, 3]
        torch.testing.assert_close(agent.member(3)(items, context=users), expected)

    agent = et.EnsembleSampling(et.LinearHead(0, 4))
    torch.testing.assert_close(agent.member(3)(), agent.predict()[3])
    with pytest.raises(ValueError, match="from 0 to 9"):
        agent.member(10)


@pytest.mark.parametrize("name", ["mlp", "clicks", "random features", "frozen"])
def test_a_member_can_be_saved_exported_and_loaded_into_another(name, tmp_path):
    head, settings = AGENTS[name]()
    agent, x, members = et.EnsembleSampling(head, seed=0, **settings), normal(32, 16), []
    for size in (1, 5):
        agent.observe(size * x, torch.arange(32) % 2, torch.sigmoid(size * x[:, 0]))
        members.append(agent.member(1))
    members[1].load_state_dict(members[0].state_dict())
    torch.save(members[0], tmp_path / "member")
    members.append(torch.load(tmp_path / "member", weights_only=False))
    members.append(torch.export.export(members[0], (x,)).module())
    for member in members[1:]:
        torch.testing.assert_close(member(x), members[0](x), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["linear", "mlp", "clicks", "random features", "frozen", "cnn"])
def test_a_member_takes_the_scales_of_a_state_however_it_is_loaded(name, tmp_path):
    head, settings = AGENTS[name]()
    agent, x = et.EnsembleSampling(head, 2, seed=0, **settings), 100 + normal(32, 16)
    early = agent.member(1)
    agent.observe(x, torch.arange(32) % 2, torch.sigmoid(x[:, 0] - 100))
    save_file(agent.member(1).state_dict(), tmp_path / "member")
    for cast, assign in itertools.product([nn.Module.cpu, nn.Module.float], [False, True]):
        member = cast(copy.deepcopy(early))
        member.load_state_dict(load_file(tmp_path / "member"), assign=assign)
        torch.testing.assert_close(member(x), agent.predict(x)[:, 1], rtol=1e-3, atol=1e-4)
    assert member.to("meta")(x.to("meta")).is_meta


@pytest.mark.parametrize(
    "likelihood",
    [
        lambda o, y: (o - y.log()) ** 2,
        lambda o, y: -torch.distributions.Gamma(2, o.exp()).log_prob(y),
    ],
)
def test_a_reward_that_the_likelihood_cannot_take_is_refused_and_leaves_no_trace(likelihood):
    agent, clean = (
        et.EnsembleSampling(SMALL, solver="adam", seed=0, likelihood=likelihood) for _ in "ab"
    )
    with pytest.raises(ValueError, match=r"not finite for a reward of -1|within the support"):
        agent.observe([1, 2, 3], 0, -1.0)
    for each in (agent, clean):
        each.observe([1, 2, 3], 0, 1.0)
    assert torch.equal(agent.weights, clean.weights)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_fit_starts_a_loaders_workers_as_the_loader_would(monkeypatch):
    monkeypatch.setattr(torch.multiprocessing, "Process", None)  # The default way.
    rows = data.TensorDataset(torch.ones(20, 2), torch.arange(20) % 3, torch.ones(20))
    loader = data.DataLoader(rows, 5, num_workers=1, multiprocessing_context="fork")
    assert et.EnsembleSampling(et.LinearHead(2, 3)).fit(loader).diagnostics()["rewards"] == 20
