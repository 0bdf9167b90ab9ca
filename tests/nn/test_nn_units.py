"""`et.nn.Ensemble` in any units, with several targets, under SGD, and as a bandit."""

import copy
import io
from functools import partial

import numpy as np
import pytest
import torch
from scipy import stats
from test_nn_defaults import CROSS_ENTROPY, normal, perceptron, plain, train, with_a_fault
from torch import nn
from torch.optim import swa_utils
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import ensemble_torch as et
from ensemble_torch import exploration
from ensemble_torch.nn import anchors, readout, tempering, units

pytestmark = pytest.mark.filterwarnings("error")
X = normal(60, 3).double()
Y = torch.stack([X[:, 0].sin(), X[:, 1].abs()], 1) + 0.2 * normal(60, 2, seed=1)
ARMS = (normal(60, seed=2) > 0).long()


class Net(nn.Module):
    """Its last layer is not the last that it registers."""

    def __init__(self, end=lambda outputs: outputs, bias=True):
        super().__init__()
        self.head, self.body, self.end = nn.Linear(8, 2, bias), nn.Linear(3, 8), end

    def forward(self, x):
        return self.end(self.head(self.body(x).tanh()))


def fit(ensemble, y, pick=lambda f, ids: f, optimizer=torch.optim.Adam, steps=12):
    """The first batch repeats one row, as a bandit's does."""
    optimizer = optimizer(ensemble.double().train().parameters(), 0.02)
    for step in range(steps):
        ids = torch.arange(16) * step % len(X)
        optimizer.zero_grad()
        ensemble.loss(pick(ensemble(X[ids]), ids), y[ids], ids, len(X)).backward()
        optimizer.step()
    return ensemble.eval()


def played(outputs, ids):
    return outputs[:, range(len(ids)), ARMS[ids]]


# The targets' units

USES = {
    "each its own": (Net, Y, lambda f, ids: f, [1e-4, 3e4], [0.002, -2e5]),
    "a perceptron": (perceptron(3, 2), Y, lambda f, ids: f, [1e-4, 3e4], [0.002, -2e5]),
    "played arms": (Net, Y[range(60), ARMS], played, [1e3], [7e3]),
    "in a dict": (partial(Net, lambda f: {"a": 1, "f": f}), Y, lambda f, ids: f["f"], [50], [-9]),
    "no bias": (partial(Net, bias=False), Y, lambda f, ids: f, [1e-4, 3e4], [0, 0]),
}


@pytest.mark.parametrize("optimizer", [torch.optim.Adam, partial(torch.optim.SGD, momentum=0.9)])
@pytest.mark.parametrize("use", USES)
def test_other_units_change_only_the_units_of_the_outputs(use, optimizer):
    factory, y, pick, *converting = USES[use]
    size, centre = (torch.tensor(part).double() for part in converting)
    one, other = (fit(et.nn.Ensemble(factory), t, pick, optimizer) for t in (y, centre + size * y))
    ids, close = torch.arange(60), partial(assert_close, rtol=0, atol=1e-8)
    close((pick(other(X), ids) - centre) / size, pick(one(X), ids))
    close(other.perturbations(ids, 2) / size, one.perturbations(ids, 2))
    close(
        other.loss(pick(other(X), ids), centre + size * y, ids, 60),
        one.loss(pick(one(X), ids), y, ids, 60),
    )


def test_a_given_noise_is_in_the_targets_units():
    one, other = (fit(et.nn.Ensemble(Net, noise_std=0.2 * k), k * Y) for k in (1, 1e-5))
    assert_close(other(X) / 1e-5, one(X), rtol=0, atol=1e-8)
    assert_close(other.perturbations(range(9), 2), 1e-5 * one.perturbations(range(9), 2))


def test_targets_whose_squares_are_lost_in_float32_are_learned():
    y = 1e-24 * (3 + Y[:, 0]).float()
    found = train(et.nn.Ensemble(perceptron(3)), X.float(), y, 150)(X.float())[..., 0].mean(0)
    assert (1e24 * (found - y)).std() < 0.5 * Y[:, 0].std()


def pretrained():
    head = plain(lambda: nn.Linear(8, 2))
    return lambda: nn.Sequential(nn.Linear(3, 8), nn.Tanh(), copy.deepcopy(head))


def sized_by_hand():
    nn.init.constant_((net := Net()).head.bias, 100.0)
    return net


OTHER_USES = {
    "exp by the user": (Net, lambda f, ids: f.exp()),
    "scaled in place": (Net, lambda f, ids: f.mul_(100)),
    "a difference": (Net, lambda f, ids: f - f.flip(2)),
    "swapped": (Net, lambda f, ids: f.flip(2)),
    "bounded": (partial(Net, torch.sigmoid), lambda f, ids: f),
    "rectified in place": (partial(Net, torch.relu_), lambda f, ids: f),
    "pretrained": (pretrained(), lambda f, ids: f),
    "sized by hand": (sized_by_hand, lambda f, ids: f),
}


@pytest.mark.parametrize("use", OTHER_USES)
def test_outputs_that_do_not_reach_the_loss_as_they_are_keep_their_units(use, monkeypatch):
    factory, pick = OTHER_USES[use]
    found = fit(et.nn.Ensemble(factory), 100 + Y, pick, steps=3)(X)
    monkeypatch.setattr(readout, "find", lambda *_: None)
    assert torch.equal(found, fit(et.nn.Ensemble(factory), 100 + Y, pick, steps=3)(X))


@pytest.mark.parametrize("inside", [False, True])
def test_a_column_with_another_use_keeps_its_units(inside):
    factory = partial(Net, lambda f: f.unbind(-1)) if inside else Net
    ensemble = et.nn.Ensemble(factory).double()

    def columns():
        return ensemble(X) if inside else ensemble(X).unbind(-1)

    ensemble.loss(columns()[0], 1e4 + 100 * Y[:, 0], range(60), 60)
    assert [round(column.mean().item(), -3) for column in columns()] == [1e4, 0]


def test_weights_that_the_user_has_set_stay_in_their_units():
    ensemble = et.nn.Ensemble(Net).double()
    ensemble.module.head.bias.data += 100
    before = ensemble(X)
    ensemble.loss(before, 100 + Y, range(60), 60)
    assert torch.equal(ensemble(X), before)


def test_several_calls_before_their_losses_are_all_in_the_new_units():
    gradients = []
    for size in 1, 1e-4:
        ensemble, parts = et.nn.Ensemble(Net).double(), torch.arange(60).split(30)
        pairs = [(ensemble(X[ids]), ids) for ids in parts]
        sum(ensemble.loss(f, size * Y[ids], ids, 60) for f, ids in pairs).backward()
        gradients.append([weight.grad for weight in ensemble.parameters()])
    assert_close(*gradients)


def test_autocast_keeps_a_small_spread_around_a_large_centre():
    ensemble = fit(et.nn.Ensemble(perceptron(3, 2)), 1000 + Y).float()
    with torch.autocast("cpu"):
        rounded = ensemble(X.float())
    assert_close(rounded, ensemble(X.float()), rtol=0, atol=0.05)


@pytest.mark.parametrize("factory", [Net, lambda: nn.Linear(3, 2), partial(Net, bias=False)])
def test_a_member_is_the_users_own_module_in_the_targets_units(factory):
    ensemble = et.nn.Ensemble(factory).double()
    early, exported = ensemble.member(3), factory().double()
    edited = fit(ensemble, 500 + 100 * Y).member(3)
    snapshot, before = copy.deepcopy(early), ensemble(X)[3]
    edited.load_state_dict(snapshot.state_dict(), assign=False)
    exported.load_state_dict(fit(ensemble, 500 + 100 * Y).member(3).state_dict())
    for member in early, exported, ensemble.member(3):
        assert [type(layer) for layer in member.modules()] == list(map(type, factory().modules()))
        assert_close(member(X), ensemble(X)[3])
    assert_close(snapshot(X), before)
    last = getattr(edited, "head", edited)
    assert torch.equal(last.weight, getattr(snapshot, "head", snapshot).weight)


def on_a_default_device(module):
    with torch.device("cpu"):
        return module(X)


TOOLS = {
    "export": lambda module: torch.export.export(module, (X,)).module()(X),
    "compile": torch.no_grad()(lambda module: torch.compile(module, backend="eager")(X)),
    "func": lambda module: torch.func.vjp(module, X)[0],
    "inference": torch.inference_mode()(lambda module: module(X)),
    "default device": on_a_default_device,
    "as a factory's module": lambda module: et.nn.Ensemble(lambda: nn.Sequential(module), 2)(X)[0],
}


@pytest.mark.parametrize("tool", TOOLS)
def test_torchs_own_tools_see_a_members_latest_weights(tool):
    member = (ensemble := et.nn.Ensemble(Net).double()).member(1)
    for _ in range(2):
        expected = fit(ensemble, 500 + 100 * Y, steps=3)(X)
        assert_close(TOOLS[tool](member), expected[1])
    assert_close(TOOLS[tool](ensemble) if "factory" not in tool else expected, expected)


@pytest.mark.parametrize("way", ["in turn", "checkpoint", "joined"])
def test_the_units_are_found_however_the_members_are_called(way):
    class Called(et.nn.Ensemble):
        def __call__(self, x):
            call = super().__call__
            if way == "checkpoint" and self.training:
                return checkpoint(call, x, use_reentrant=False)
            return torch.cat([call(part) for part in x.chunk(3)], 1) if way == "joined" else call(x)

    ensemble, y = Called(Net), 1e-3 * (5 + Y)
    if way == "in turn":
        ensemble.module.register_forward_hook(lambda *_: None)
    errors = fit(ensemble, y, optimizer=torch.optim.SGD, steps=40)(X).mean(0) - y
    assert (errors.square().mean(0) < 1.2 * y.var(0)).all()


def test_the_units_survive_a_reload_a_copy_and_weight_averaging():
    ensemble = et.nn.Ensemble(perceptron(3, 2)).double()
    averaged, fresh = swa_utils.AveragedModel(ensemble), copy.deepcopy(ensemble)
    untrained = copy.deepcopy(ensemble.state_dict())
    averaged.update_parameters(fit(ensemble, 500 + 100 * Y))
    (loaded := et.nn.Ensemble(perceptron(3, 2), seed=1).double()).load_state_dict(
        ensemble.state_dict()
    )
    torch.save(ensemble, file := io.BytesIO())
    for other in averaged, loaded, torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        assert_close(other(X), ensemble(X))
    ensemble.load_state_dict(untrained)
    assert torch.equal(ensemble(X), fresh(X))


def test_the_loss_has_a_second_derivative_and_a_gradient_for_the_targets():
    ensemble = fit(et.nn.Ensemble(lambda: nn.Linear(3, 2), 2), 3 * Y)
    weight, y = ensemble.module.weight, (3 * Y).requires_grad_()

    def loss(weight, y):  # The check changes its arguments in place.
        return ensemble.loss(ensemble(X), y, range(60), 60)

    assert torch.autograd.gradcheck(loss, (weight, y), fast_mode=True)
    assert torch.autograd.gradgradcheck(lambda own: loss(own, y), (weight,), fast_mode=True)


# Each target's noise


@with_a_fault
@pytest.mark.parametrize("end", [nn.Identity, partial(nn.LeakyReLU, 0.9)], ids=["linear", "bent"])
def test_each_target_has_its_own_noise(end, fault, monkeypatch):
    if fault:
        monkeypatch.setattr(units, "_by_column", lambda y, _: y.reshape(len(y), -1, 1))
    x, noise = normal(400, 3), torch.tensor([0.05, 3.0])
    y = end()(x[:, :2]) + noise * normal(400, 2, seed=1)
    ensemble = et.nn.Ensemble(lambda: nn.Sequential(nn.Linear(3, 2), end()), 30)
    train(ensemble, x, y, 300, batch=400, rate=0.05)
    measured = ensemble.perturbations(range(3000), 2).std((0, 1))
    assert ((measured / noise - 1).abs().max() < 4 / 800**0.5) != fault
    # A member's variance at a row is σ² p / n, with p = 4 weights.
    ratios = ensemble(x).detach().var(0).mean(0) / (noise**2 * 4 / 400)
    assert ((ratios - 1).abs().max() < 4 * (2 / 4 / 29) ** 0.5) != fault
    assert ensemble.noise_std == pytest.approx(measured.square().mean().sqrt().item(), rel=0.02)


# Any optimiser


@with_a_fault
def test_sgd_trains_the_members_at_a_rate_that_just_suits_one_network(fault, monkeypatch):
    if fault:  # The whole draw at once, as in a wide start.
        monkeypatch.setattr(anchors.host, "clip", lambda value, least, most: most)
        monkeypatch.setattr(anchors, "WIDENING_STEPS", 1)
    x = normal(600, 5)
    y = (x[:, 0].sin() + x[:, 1] * x[:, 2]) / 1.2

    def error(model):
        sgd = {"steps": 400, "batch": 32, "rate": 0.1, "optimizer": torch.optim.SGD}
        outputs = train(model, x[:300], y[:300], **sgd)(x[300:]).view(-1, 300).mean(0)
        return (outputs - y[300:]).square().mean()

    # A constant has an error of 1.
    assert error(plain(perceptron(5))) < 0.3
    assert (error(et.nn.Ensemble(perceptron(5))) < 0.3) != fault


@pytest.mark.parametrize("nll", [None, CROSS_ENTROPY])
def test_each_members_first_gradient_is_that_of_one_network(nll):
    ensemble = et.nn.Ensemble(perceptron(3, 2), perturbation_scale=0).double()
    y = ARMS if nll else (Y - Y.mean(0)) / Y.std(0, correction=0)
    (alone := copy.deepcopy(ensemble.member(4))).zero_grad()
    ensemble.module[0].requires_grad_(False)  # So that nothing changes before the backward pass.
    (nll or nn.MSELoss())(alone(X), y).mean().backward()
    ensemble.loss(ensemble(X), y, range(60), 10**9, nll).backward()
    assert_close(ensemble.module[2].weight.grad[4], alone[2].weight.grad)


def test_with_few_rows_the_anchors_do_not_make_sgd_diverge():
    x, y = normal(4, 2000) / 2000**0.5, normal(4, seed=1)
    ensemble = et.nn.Ensemble(lambda: nn.Linear(2000, 1), noise_std=1.0)
    outputs = train(ensemble, x, y, 100, rate=0.3, optimizer=torch.optim.SGD)(x)
    assert outputs.abs().max() < 5


# perturbation_scale


@pytest.mark.parametrize("scale", [0, 0.5, 2])
def test_perturbation_scale_multiplies_the_deviation_of_both_kinds(scale):
    ensemble, usual = (et.nn.Ensemble(Net, 4, 0.3, 1.0, perturbation_scale=s) for s in (scale, 1))
    assert_close(ensemble.perturbations(range(60), 2), scale * usual.perturbations(range(60), 2))
    outputs = Y.float() + ensemble.perturbations(range(60), 2)
    assert ensemble.loss(outputs, Y, range(60), 60) < 1e-9
    outputs = torch.zeros(4, 5000, requires_grad=True)
    ensemble.loss(outputs, None, range(5000), 1, lambda f, _: f).backward()
    weights = outputs.grad.flatten().double().numpy() * 5000 / 2
    assert weights.min() >= 0 and abs(weights.mean() - 1) <= 4 * stats.sem(weights) + 1e-6
    assert abs(weights.var() - scale**2) <= 4 * stats.sem((weights - 1) ** 2) + 1e-6
    usual.load_state_dict(ensemble.state_dict())
    assert usual.perturbation_scale == scale


def test_without_perturbations_linear_members_agree():
    spreads = []
    for scale in 0, 1:
        ensemble = et.nn.Ensemble(lambda: nn.Linear(3, 2), perturbation_scale=scale).double()
        spreads.append(train(ensemble, X, Y, 300, 60, 0.05)(X).std(0).mean())
    assert spreads[0] < 0.2 * spreads[1]


# As a bandit


def test_tempered_scores_follow_the_agents_rule(monkeypatch):
    ensemble, rules = fit(et.nn.Ensemble(Net), Y[range(60), ARMS], played), []
    real = exploration.temperatures
    monkeypatch.setattr(exploration, "temperatures", lambda *a: rules.append(a[3]) or real(*a))
    draws = normal(10, 1).double() - normal(10, 1).double().mean()
    scores = draws * torch.tensor([1e-3, 10.0])  # One action is well known, and one is not.
    known, neglected = (ensemble.tempered(scores) / scores).T
    usual = rules[0].temperature.item()
    assert 0 < usual <= 0.7 and known.tolist() == pytest.approx([usual] * 10)
    assert ((neglected > 1.01 * usual) == (draws[:, 0] > 0)).all()
    assert_close(ensemble.tempered(scores.expand(3, 10, 2))[1], ensemble.tempered(scores))


def test_tempered_scores_are_in_the_targets_units():
    y = Y[range(60), ARMS]
    one, other = (fit(et.nn.Ensemble(Net), t, played) for t in (y, 100 + y / 1000))
    assert_close(1000 * (other.tempered(other(X[0])) - 100), one.tempered(one(X[0])))


def test_tempered_ties_at_first_keeps_masks_and_leaves_the_papers_method_alone():
    scores = normal(10, 3).index_fill(1, torch.tensor(1), -torch.inf)
    assert (
        et.decide(fit(et.nn.Ensemble(Net), torch.ones(60, 2)).tempered(scores)).probability == 0.5
    )
    for ensemble in et.nn.Ensemble(Net), fit(et.nn.Ensemble(Net, 10, 1.0, 1.0), Y):
        assert torch.equal(ensemble.tempered(scores), scores)
    classifier = train(et.nn.Ensemble(Net).double(), X, ARMS, 5, nll=CROSS_ENTROPY)
    tempered = classifier.tempered(scores / 1e4)
    assert tempered[:, 1].isinf().all() and 0 < tempered[:, 0].std() < 0.71e-4 * scores[:, 0].std()
    with pytest.raises(ValueError, match="squeeze"):
        classifier.tempered(classifier(X[:5]))


@with_a_fault
def test_an_arm_that_seldom_pays_much_is_not_given_up(fault, monkeypatch):
    """It has paid nothing in 15 plays, while the other arm pays one time in seven."""
    if fault:
        monkeypatch.setattr(tempering, "_RULE", exploration.Rule(rare_weight=0))
    ensemble, x = et.nn.Ensemble(lambda: nn.Linear(1, 2), 100), torch.zeros(300, 1)
    optimizer, arms = torch.optim.Adam(ensemble.parameters(), 0.01), 1 * (torch.arange(300) < 15)
    rewards, random = 100.0 + (1 - arms) * (torch.arange(300) % 7 == 0), np.random.default_rng(0)
    for _ in range(300):
        ids = torch.from_numpy(random.integers(300, size=100))
        optimizer.zero_grad()
        outputs = ensemble(x[ids])[:, range(100), arms[ids]]
        ensemble.loss(outputs, rewards[ids], ids, 300).backward()
        optimizer.step()
    share = ensemble.tempered(ensemble(x[0])).argmax(1).double().mean()
    assert (share > 0.2) != fault  # At most half the members can be above their mean.
