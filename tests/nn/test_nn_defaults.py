"""With its default arguments, `et.nn.Ensemble` finds the noise and the prior in the user's loop."""

import copy
import sys

import pytest
import torch
from sklearn import datasets
from torch import distributed, nn
from torch.optim import swa_utils
from torch.testing import assert_close

import ensemble_torch as et
from ensemble_torch.nn import evidence, host, prior, readout
from ensemble_torch.nn.global_random import seeded

pytestmark = pytest.mark.filterwarnings("error")
CROSS_ENTROPY = nn.CrossEntropyLoss(reduction="none")


def normal(*shape, seed=0):
    return et.Streams(seed).open("test").normal(*shape).float()


def perceptron(inputs, outputs=1):
    return lambda: nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, outputs))


def train(model, x, y, steps, batch=64, rate=0.01, nll=None, optimizer=torch.optim.Adam):
    """Takes an ensemble, or one plain module."""
    optimizer, random = optimizer(model.parameters(), rate), torch.Generator().manual_seed(0)
    for _ in range(steps):
        ids = torch.randperm(len(x), generator=random)[:batch]
        optimizer.zero_grad()
        if isinstance(model, et.nn.Ensemble):
            model.loss(model(x[ids]), y[ids], ids, len(x), nll).backward()
        else:
            (nll or nn.MSELoss())(model(x[ids]).squeeze(1), y[ids]).mean().backward()
        optimizer.step()
    return model.eval()


def plain(factory):
    with seeded(0):
        return factory()


def find_nothing(monkeypatch):
    """The planted fault: torch's initialisation is the prior, and nothing is measured."""
    monkeypatch.setattr(prior, "HE_GAIN", 1.0)
    monkeypatch.setattr(host, "store_if_finite", lambda *_: None)
    monkeypatch.setattr(readout, "find", lambda *_: None)


def prior_stds(ensemble):
    return [ensemble._evidence.estimates.prior_width * std for std in ensemble._initial_stds()]


with_a_fault = pytest.mark.parametrize("fault", [False, True])


# What it finds


@with_a_fault
@pytest.mark.parametrize("table", ["digits", "moons"])
def test_a_classifier_is_as_accurate_as_one_plain_network(table, fault, monkeypatch):
    if fault:
        find_nothing(monkeypatch)
    if table == "digits":
        x, y = datasets.load_digits(return_X_y=True)
        x = x / 16
    else:
        x, y = datasets.make_moons(1500, noise=0.1, random_state=0)
    x, y = torch.tensor(x).float(), torch.tensor(y)
    factory, learned = perceptron(x.shape[1], int(y.max()) + 1), (x[::6], y[::6], 300)
    ours = train(et.nn.Ensemble(factory), *learned, nll=CROSS_ENTROPY)(x).softmax(2).mean(0)
    one = train(plain(factory), *learned, nll=CROSS_ENTROPY)(x)
    gains = (ours.argmax(1) == y).float() - (one.argmax(1) == y).float()
    assert (gains.mean() < -4 * gains.std() / len(y) ** 0.5) == fault


@with_a_fault
@pytest.mark.parametrize("noise_std", [None, 50.0])
def test_targets_far_from_order_one_are_learned(noise_std, fault, monkeypatch):
    if fault:
        find_nothing(monkeypatch)
    x = normal(300, 5)
    truth = 150 + 30 * x[:, 0]
    ensemble = et.nn.Ensemble(perceptron(5), noise_std=noise_std)
    y = truth + 50 * normal(300, seed=1)
    ours, one = (train(m, x, y, 400)(x)[..., 0].detach() for m in (ensemble, plain(perceptron(5))))
    errors = [((f - truth).square().mean() + 50**2).sqrt() for f in (ours.mean(0), one)]
    spread = ours.std(0).mean() / (50 * (6 / 300) ** 0.5)  # Over that of the right linear model.
    assert bool(errors[0] < 1.05 * errors[1] and 0.6 < spread < 3) != fault
    assert fault or ensemble.noise_std == pytest.approx(50, rel=4 / 600**0.5)


@with_a_fault
def test_the_intervals_cover_a_sine_and_widen_in_a_gap(fault, monkeypatch):
    if fault:
        find_nothing(monkeypatch)
    side = torch.linspace(0.5, 2, 100)
    x = torch.cat([-side, side])[:, None]
    truth = (3 * x[:, 0]).sin()
    ensemble = train(et.nn.Ensemble(perceptron(1)), x, truth + 0.1 * normal(200), 1000)
    errors, gap = ensemble(x)[..., 0].detach() - truth, ensemble(side[:, None] / 2 - 0.625).detach()
    covered = (errors.mean(0).abs() < 1.92 * errors.std(0)).float().mean()
    independent = 15  # About as many parameters as the curve needs.
    assert (covered > 0.9 - 3 * (0.09 / independent) ** 0.5) != fault
    assert fault or gap.std(0).mean() > 1.5 * errors.std(0).mean()
    assert fault or ensemble.noise_std == pytest.approx(0.1, rel=4 / 400**0.5)


@with_a_fault
def test_the_noise_is_corrected_for_the_parameters_that_were_fitted(fault, monkeypatch):
    if fault:
        monkeypatch.setattr(evidence, "_MOST_LEVERAGE", 0.0)
    x = normal(400, 200)
    y = x.sum(1) / 10 + 0.1 * normal(400, seed=1)
    ensemble = train(et.nn.Ensemble(lambda: nn.Linear(200, 1)), x, y, 400, batch=400)
    z = abs(ensemble.noise_std / 0.1 - 1) * (2 * 200) ** 0.5
    assert z > 4 if fault else z < 3


@pytest.mark.parametrize("std", [0.1, 1.0])
def test_the_priors_width_is_that_of_the_true_weights(std):
    """It starts at 0.2."""
    x = normal(300, 50)
    y = x @ (std * normal(50, seed=1)) + 0.3 * normal(300, seed=2)
    ensemble = et.nn.Ensemble(lambda: nn.Linear(50, 1, bias=False))
    train(ensemble, x, y, 600, batch=300, rate=0.03)
    found = y.square().mean().sqrt() * torch.tensor(
        [*prior_stds(ensemble), ensemble.anchors["weight"].std()]
    )
    assert found.tolist() == pytest.approx([std, std], rel=4 / 100**0.5)


@with_a_fault
def test_the_priors_width_is_mackays_optimum(fault, monkeypatch):
    """The rows determine only about a third of the weights, where the factor 2 − γ/p matters."""
    if fault:
        monkeypatch.setattr(evidence, "_prior_variance", lambda moved, fitted: moved / fitted)
    x, members = normal(150, 200), 40
    y = x @ (0.1 * normal(200, seed=1)) + normal(150, seed=2)
    ensemble = et.nn.Ensemble(lambda: nn.Linear(200, 1, bias=False), members, noise_std=1.0)
    train(ensemble, x, y, 500, batch=150, rate=0.1, optimizer=torch.optim.SGD)
    values, vectors = torch.linalg.eigh(x @ x.T)
    stds = torch.linspace(0.02, 0.3, 1000)
    variances = 1 + stds[:, None] ** 2 * values
    best = stds[((y @ vectors) ** 2 / variances + variances.log()).sum(1).argmin()]
    fitted = float((1 - 1 / (1 + best**2 * values)).sum())
    # Both γ and the distance moved are sums of about γ squared draws from each member.
    z = (
        abs(y.square().mean().sqrt() * prior_stds(ensemble)[0] / best - 1)
        * (members * fitted) ** 0.5
    )
    assert z > 8 if fault else z < 4


def test_with_both_given_nothing_is_found():
    ensemble, x = et.nn.Ensemble(perceptron(3), noise_std=0.3, prior_std=0.2), normal(20, 3)
    anchors, noise = copy.deepcopy(ensemble.anchors), ensemble.perturbations(range(20))
    train(ensemble, x, 100 * x[:, 0], 30)
    assert (ensemble.noise_std, ensemble.prior_std) == (0.3, 0.2)
    assert_close((ensemble.anchors, ensemble.perturbations(range(20))), (anchors, noise))


def test_with_only_the_prior_given_the_anchors_stay():
    ensemble, x = et.nn.Ensemble(perceptron(3), prior_std=0.2), normal(20, 3)
    anchors = copy.deepcopy(ensemble.anchors)
    assert train(ensemble, x, 100 * x[:, 0], 30).noise_std > 10
    assert_close(ensemble.anchors, anchors, rtol=0, atol=0)


class Adapted(nn.Module):
    """A frozen layer with a low-rank adapter that starts at zero."""

    def __init__(self):
        super().__init__()
        self.frozen = plain(lambda: nn.Linear(8, 3)).requires_grad_(False)
        self.down, self.up = nn.Linear(8, 4, bias=False), nn.Linear(4, 3, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.frozen(x) + self.up(self.down(x))


def test_an_adapter_that_starts_at_zero_learns_and_its_members_part_ways():
    ensemble, x = et.nn.Ensemble(Adapted), normal(600, 8)
    y = x[:, :3].argmax(1)
    assert_close(ensemble(x), Adapted()(x).expand(10, -1, -1))
    chances = train(ensemble, x[:100], y[:100], 200, nll=CROSS_ENTROPY)(x).softmax(2)
    assert (chances.mean(0).argmax(1) == y).float().mean() > 0.8
    assert len(chances.argmax(2).unique(dim=0)) == 10


@with_a_fault
def test_a_narrow_initialisation_does_not_keep_the_members_from_learning(fault, monkeypatch):
    """As on a transformer, whose new head has a deviation of 0.02 beside a zero adapter."""

    def factory():
        module = nn.Sequential(Adapted(), nn.Tanh(), nn.Linear(3, 3, bias=False))
        nn.init.normal_(module[2].weight, std=0.001)
        return module

    if fault:
        monkeypatch.setattr(evidence, "_EARLY_SLACK", 1)
    x = normal(60, 8)
    y = x[:, :3].argmax(1)
    logits = train(et.nn.Ensemble(factory), x, y, 100, batch=12, nll=CROSS_ENTROPY)(x)
    assert (CROSS_ENTROPY(logits.mean(0), y).mean() < 0.7) != fault  # A guess has 1.1.


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def test_a_deep_residual_network_starts_with_outputs_of_its_usual_size():
    def factory():
        blocks = (Residual(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16)) for _ in range(12))
        return nn.Sequential(*blocks)

    x = normal(50, 16)
    assert et.nn.Ensemble(factory)(x).std() < 2 * plain(factory)(x).std()


# In any loop

X, Y = normal(200, 3), 5 * normal(200, 3)[:, 0] + 2 * normal(200, seed=1)
NOISE = pytest.approx(2, rel=4 / 400**0.5)


def line(**settings):
    return et.nn.Ensemble(lambda: nn.Linear(3, 1), **settings)


@pytest.mark.parametrize(
    "loop",
    [
        {"steps": 1500, "batch": 1, "rate": 0.03},
        {"steps": 300, "rate": 0.03, "optimizer": torch.optim.SGD},
    ],
    ids=["one row a step", "SGD"],
)
def test_the_noise_is_found_in_other_loops(loop):
    assert train(line(), X, Y, **loop).noise_std == NOISE


def test_one_member_finds_the_noise_too():
    assert train(line(members=1), X, Y, 300, rate=0.1).noise_std == NOISE


def test_accumulating_gradients_finds_what_whole_batches_do():
    whole, parted = train(line(), X, Y, 200, batch=200, rate=0.1), line()
    optimizer = torch.optim.Adam(parted.parameters(), 0.1)
    for _ in range(200):
        optimizer.zero_grad()
        parts = torch.arange(200).split(50)
        sum(parted.loss(parted(X[ids]), Y[ids], ids, 200) / 4 for ids in parts).backward()
        optimizer.step()
    assert parted.noise_std == pytest.approx(whole.noise_std, rel=0.03)
    assert prior_stds(parted) == pytest.approx(prior_stds(whole), rel=0.1)


def test_a_bandit_whose_rows_grow_finds_the_best_arms():
    ensemble, random = et.nn.Ensemble(perceptron(3, 3)), torch.Generator().manual_seed(0)
    optimizer, arms = torch.optim.Adam(ensemble.parameters(), 0.01), torch.zeros(400, dtype=int)
    x, noise, rewards = normal(400, 3), 3 * normal(400, seed=1), torch.zeros(400)
    for step in range(400):
        arms[step] = et.decide(ensemble(x[step]), generator=random).action
        rewards[step] = 10 * x[step, arms[step]] + noise[step]
        ids = torch.randint(step + 1, (32,), generator=random)
        optimizer.zero_grad()
        played = ensemble(x[ids])[:, range(32), arms[ids]]
        ensemble.loss(played, rewards[ids], ids, rows=step + 1).backward()
        optimizer.step()
    regret = x.amax(1) - x[range(400), arms]
    assert regret[200:].mean() < 0.1 * (x.amax(1) - x.mean(1)).mean()
    assert ensemble.noise_std == pytest.approx(3, rel=4 / 400**0.5)


def test_targets_that_are_all_the_same_are_learned():
    ensemble = train(line(), X, torch.full((200,), 3.0), 300, rate=0.1)
    assert_close(ensemble(X), torch.full((10, 200, 1), 3.0), rtol=0, atol=0.05)


def test_nothing_changes_in_evaluation_mode():
    ensemble = train(line(), X, Y, 5)
    before = copy.deepcopy(ensemble.state_dict())
    losses = [ensemble.loss(ensemble(X), Y, range(200), 200) for _ in range(2)]
    assert_close((losses[0], ensemble.state_dict()), (losses[1], before), rtol=0, atol=0)


def test_a_step_that_overflows_leaves_the_estimates_alone():
    ensemble = train(line(), X, Y, 5).train()
    before = ensemble.noise_std, prior_stds(ensemble)
    assert ensemble.loss(torch.inf * ensemble(X), Y, range(200), 200).isinf()
    assert (ensemble.noise_std, prior_stds(ensemble)) == before


@pytest.mark.parametrize("saved", [{}, {"noise_std": 0.1}, {"noise_std": 0.1, "prior_std": 3.0}])
@pytest.mark.parametrize("built", [{}, {"noise_std": 7.0, "prior_std": 0.2}])
def test_a_state_dict_brings_its_own_loss(saved, built):
    ensemble, loaded = train(line(**saved), X, Y, 20), line(seed=1, **built)
    loaded.eval().load_state_dict(ensemble.state_dict())
    assert (loaded.noise_std, loaded.prior_std) == (ensemble.noise_std, ensemble.prior_std)
    losses = (each.loss(each(X), Y, range(200), 200) for each in (ensemble, loaded))
    assert torch.equal(*losses)


@pytest.mark.parametrize("average", [None, swa_utils.get_ema_multi_avg_fn(0.9)], ids=["SWA", "EMA"])
def test_weight_averaging_leaves_the_perturbations_alone(average):
    ensemble = line(noise_std=0.1)
    averaged = swa_utils.AveragedModel(ensemble, multi_avg_fn=average, use_buffers=True)
    for _ in range(10):
        averaged.update_parameters(train(ensemble.train(), X, Y, 1))
    assert torch.equal(averaged.module.perturbations(range(9)), ensemble.perturbations(range(9)))


def test_with_both_given_the_loss_runs_inside_a_function_transform():
    ensemble = line(noise_std=0.5, prior_std=1.0)
    slope = torch.func.grad(lambda f: ensemble.loss(f, Y, range(200), 200))(torch.zeros(10, 200))
    assert_close(slope, -(Y + ensemble.perturbations(range(200))) / 25)


def test_the_buffers_may_be_written_again_between_a_loss_and_its_backward_pass():
    """On torch 2.11, DistributedDataParallel does that at each call."""
    gradients = []
    for rewrites in False, True:
        (ensemble := line()).module.weight.data += 1
        loss = ensemble.loss(ensemble(X), X[:, 0], range(200), 200)
        for buffer in ensemble.buffers() if rewrites else ():
            buffer.copy_(buffer.clone())
        gradients.append(torch.autograd.grad(loss, ensemble.parameters()))
    assert_close(*gradients, rtol=0, atol=0)


def with_a_spare_weight():
    layer = nn.Linear(X.shape[1], 1)
    layer.spare = nn.Parameter(torch.randn(2))
    return layer


def replica(rank, folder):
    """The second process's targets are the noisier, and it has fewer of them in a batch."""
    store = distributed.FileStore(str(folder / "store"), 2)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
    ensemble = line()
    wrapped = wrapper = nn.parallel.DistributedDataParallel(ensemble)
    optimizer, ids = torch.optim.Adam(wrapped.parameters(), 0.1), torch.arange(200).split(150)[rank]
    y = 5 * X[:, 0] + (1 + 3 * rank) * normal(200, seed=1)
    for _ in range(150):
        optimizer.zero_grad()
        ensemble.loss(wrapped(X[ids]), y[ids], ids, 200).backward()
        optimizer.step()
    torch.save(ensemble.state_dict(), folder / f"{rank}.pt")
    spare = et.nn.Ensemble(with_a_spare_weight, 2, seed=0)
    wrapped = nn.parallel.DistributedDataParallel(spare, find_unused_parameters=True)
    for _ in range(2):
        spare.loss(wrapped(X[ids]), y[ids], ids, 200).backward()
    assert spare.module.spare.grad is not None  # It comes from the anchor term alone.
    sum(ensemble.loss(wrapper(X[ids]), y[ids], ids, 200) for _ in range(2)).backward()
    if not rank:  # One process alone may evaluate.
        ensemble.eval().loss(ensemble(X), y, range(200), 200)
    distributed.destroy_process_group()


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_data_parallel_replicas_agree_on_what_all_their_rows_show(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(replica, (tmp_path,), nprocs=2)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert_close(first, second, rtol=0, atol=0)
    (ensemble := line()).load_state_dict(first)
    assert ensemble.noise_std == pytest.approx((0.75 * 1 + 0.25 * 16) ** 0.5, rel=4 / 100**0.5)
