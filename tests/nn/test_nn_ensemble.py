"""The loss, the prior and the state of `et.nn.Ensemble`."""

import copy
import io
import random
import warnings

import numpy as np
import pytest
import safetensors.torch
import torch
from scipy import special, stats
from torch import nn
from torch.testing import assert_close

import ensemble_torch as et
from ensemble_torch.lab.cli import main
from ensemble_torch.nn import draws
from ensemble_torch.theory import layers

pytestmark = pytest.mark.filterwarnings("error")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def normal(*shape, seed=0):
    return et.Streams(seed).open("test").normal(*shape).float()


X, Y, IDS = normal(8, 3), normal(8, seed=1), torch.arange(8) * 7 - 9


def line():
    return nn.Linear(3, 1)


def network():
    return nn.Sequential(nn.Linear(3, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 1))


def train(ensemble, steps=3, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(ensemble.parameters(), 0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        ensemble.loss(ensemble(X), Y, IDS, rows=8).backward()
        optimizer.step()
    return ensemble


def gaussian_nll(output, y):
    return (output[:, 0] - y) ** 2 / (2 * 0.5**2)


# The perturbations


def test_perturbations_are_splitmix64_of_the_seed_the_member_and_the_id():
    """In Python's own integers. A saved ensemble's targets would move if this changed."""

    def mix(z):
        z %= 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        return z ^ z >> 31

    step, ids = 0x9E3779B97F4A7C15, [0, 1, -1, 2**24 + 1, 2**63 - 1, -(2**63)]
    assert mix(1234567 + step) == 6457827717110365317  # The generator's usual test value.
    keys = np.random.SeedSequence(2**70).generate_state(3, np.uint64).tolist()
    bits = [[[mix((k ^ mix(i * step)) + n * step) for n in (1, 2)] for i in ids] for k in keys]
    expected = 0.3 * special.ndtri(((np.array(bits, np.uint64) >> 12) + 0.5) / 2**52)
    ensemble = et.nn.Ensemble(line, 3, noise_std=0.3, seed=2**70).double()
    assert_close(ensemble.perturbations(ids, 2).numpy(), expected, rtol=0, atol=1e-14)
    assert torch.equal(ensemble.perturbations(ids), ensemble.perturbations(ids, 2)[..., 0])


def test_a_rows_perturbation_does_not_depend_on_its_batch_or_on_the_other_members():
    ensemble = et.nn.Ensemble(line)
    whole, size = ensemble.perturbations(torch.arange(100)), len(pickled(ensemble))
    for ids in ([7], [99, 3, 3], np.array([5, 4], np.uint8), torch.tensor([[1], [8]]).int()):
        assert torch.equal(ensemble.perturbations(ids), whole[:, np.ravel(ids).astype(int)])
    assert torch.equal(et.nn.Ensemble(network, 4).perturbations(range(100)), whole[:4])
    assert ensemble.perturbations(range(50_000)).shape == (10, 50_000)
    assert len(pickled(ensemble)) == size


def pickled(module):
    torch.save(module, file := io.BytesIO())
    return file.getvalue()


def worst_z_score(ids):
    """Of the draws' law, and of the correlations between seeds, members, outputs and near ids."""
    ensembles = [et.nn.Ensemble(line, 3, 1.0, seed=seed) for seed in (0, 1, 2**32)]
    columns = torch.cat([each.perturbations(ids, 2) for each in ensembles]).mT.flatten(0, 1)
    columns = torch.cat([columns[:, 1:], columns[:, :-1]]).double()
    apart = [torch.corrcoef(c).fill_diagonal_(0).abs().max() for c in (columns, columns.abs())]
    fit = stats.kstest(columns[:18].flatten(), "norm").pvalue
    return max(*(float(r) * len(ids) ** 0.5 for r in apart), stats.norm.isf(fit / 2))


@pytest.mark.parametrize(("start", "stride"), [(0, 1), (2**62, 1), (-(2**40), 2**32)])
def test_perturbations_are_independent_normal_draws(start, stride):
    assert worst_z_score(start + stride * torch.arange(20_000)) < 5  # The largest of 1,260.


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("mixed", lambda bits: bits),
        ("member_keys", lambda seed, members: np.arange(members) + seed),
        ("normal", lambda *given: (draws._uniform(*given) - 0.5) * 12**0.5),
    ],
)
def test_the_check_of_independence_rejects_planted_faults(name, fault, monkeypatch):
    monkeypatch.setattr(draws, name, fault)
    assert worst_z_score(torch.arange(20_000)) > 10


# The loss


@pytest.mark.parametrize("shape", [(), (1,), (3,), (2, 2)])
def test_the_loss_is_the_manuals(shape):
    ensemble = train(et.nn.Ensemble(network, 4, noise_std=0.7, prior_std=0.2))
    outputs, y = normal(4, 8, *shape), normal(8, *shape, seed=1)
    noise = ensemble.perturbations(IDS, y[0].numel()).view_as(outputs)
    expected = 0
    for m in range(4):
        weights = ensemble.member(m).named_parameters()
        anchor = sum(((w - ensemble.anchors[name][m]) / 0.2).square().sum() for name, w in weights)
        expected += ((y + noise[m] - outputs[m]) / 0.7).square().sum() / 8 + anchor / 3
    assert_close(ensemble.loss(outputs, y, IDS, rows=3), expected)


def test_targets_may_come_in_any_usual_form():
    ensemble, y = et.nn.Ensemble(line).eval(), Y > 0
    outputs = ensemble(X)
    expected = ensemble.loss(outputs, y.float(), IDS, 8)
    for targets in (y, y.long(), y.double()[:, None], y.numpy(), y.tolist()):
        for given in (outputs, outputs[..., 0]):
            assert_close(ensemble.loss(given, targets, IDS.tolist(), np.int64(8)), expected)


@pytest.mark.parametrize("seed", range(3))
def test_linear_members_reach_the_closed_form(seed):
    assert max(layers.trained_ensemble(seed)) < 1e-10


def test_adam_on_a_data_loaders_minibatches_approaches_the_closed_form():
    x, y, ids = normal(48, 3), normal(48, seed=1), torch.arange(48) + 10**15
    ensemble = et.nn.Ensemble(line, 5, noise_std=0.8, prior_std=0.3)
    rows = torch.utils.data.TensorDataset(x, y, ids)
    loader = torch.utils.data.DataLoader(rows, 16, True, generator=torch.Generator().manual_seed(0))
    optimizer = torch.optim.Adam(ensemble.parameters(), 0.03)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 150)
    for _ in range(150):
        for inputs, targets, keys in loader:
            optimizer.zero_grad()
            ensemble.loss(ensemble(inputs), targets, keys, rows=len(rows)).backward()
            optimizer.step()
        schedule.step()
    thetas, cov = (
        torch.cat([ensemble.anchors["weight"][:, 0], ensemble.anchors["bias"]], 1),
        0.09 * np.eye(4),
    )
    for a, reward, noise in zip(x, y, ensemble.perturbations(ids).T, strict=True):
        thetas, cov = et.reference.ensemble_update(thetas, cov, [*a, 1], float(reward), noise, 0.8)
    found = torch.cat([ensemble.module.weight[:, 0], ensemble.module.bias], 1).detach()
    assert np.abs(found.numpy() - thetas).max() < 0.05 * cov.diagonal().min() ** 0.5


def plant(monkeypatch, name, change):
    real = getattr(et.nn.Ensemble, name)
    monkeypatch.setattr(et.nn.Ensemble, name, lambda self, *a, **k: change(real, self, *a, **k))


def anchored_at_zero(real, self):
    return (found := real(self))._replace(draws=[0 * draw for draw in found.draws])


def mean_over_outputs(real, self, *given):
    return real(self, *given)._replace(width=1)


FAULTS = {
    "unperturbed": (
        "loss",
        lambda real, self, f, y, ids, rows: real(
            self, f + self.perturbations(ids, y.shape[1]), y, ids, rows
        ),
    ),
    "keyed by place": (
        "loss",
        lambda real, self, f, y, ids, rows: real(self, f, y, ids.argsort(), rows),
    ),
    "anchor over the batch": (
        "loss",
        lambda real, self, f, y, ids, rows: real(self, f, y, ids, len(ids)),
    ),
    "anchored at zero": ("_trained", anchored_at_zero),
    "deviation for variance": ("_initial_stds", lambda real, self: np.sqrt(real(self)).tolist()),
    "mean over outputs": ("_squared_errors", mean_over_outputs),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_check_rejects_planted_faults_in_the_loss(fault, monkeypatch):
    plant(monkeypatch, *FAULTS[fault])
    assert min(layers.trained_ensemble(0)) > 1e-4


@pytest.mark.parametrize("check", ["exact_linear", "trained_ensemble"])
def test_the_verify_command_fails_if_a_module_does(check, monkeypatch, capsys):
    from ensemble_torch.theory import equivalence

    exact = equivalence.Differences(0.0, 0.0, 0.0, 0.0, 0)
    monkeypatch.setattr(equivalence, "verify", lambda *_, **__: exact)
    assert main(["verify"]) == 0
    assert "nn.ExactLinear" in (shown := capsys.readouterr().out) and "nn.Ensemble" in shown
    monkeypatch.setattr(layers, check, lambda seed: layers.Gaps(0.0, float("nan")))
    assert main(["verify"]) == 1
    assert capsys.readouterr().out.count("BEYOND") == 1


def row_weights(ensemble, ids):
    """(members, batch), read off the gradient of an nll that is the output itself."""
    outputs = torch.zeros(ensemble.members, len(ids), dtype=torch.float64, requires_grad=True)
    ensemble.eval().loss(outputs, None, ids, rows=1, nll=lambda output, _: output).backward()
    return outputs.grad * len(ids)


def test_an_nlls_row_weights_are_fixed_exponential_draws():
    ensemble = et.nn.Ensemble(line, 4)
    weights = row_weights(ensemble, torch.arange(5000))
    assert stats.kstest(weights.flatten(), "expon").pvalue > 1e-4
    assert torch.corrcoef(weights).fill_diagonal_(0).abs().max() < 4 / 5000**0.5
    assert_close(row_weights(ensemble, torch.tensor([77, 3])), weights[:, [77, 3]])


def minimise(ensemble, x, y, nll):
    optimizer = torch.optim.LBFGS(
        ensemble.parameters(), max_iter=200, line_search_fn="strong_wolfe"
    )

    def closure():
        optimizer.zero_grad()
        (loss := ensemble.loss(ensemble(x), y, range(len(x)), len(x), nll)).backward()
        return loss

    optimizer.step(closure)
    return ensemble.module.weight.detach()[:, 0]


def test_a_gaussian_nll_has_the_squared_errors_minimum_when_the_randomness_is_off(monkeypatch):
    monkeypatch.setattr(draws, "normal", lambda keys, ids, n: torch.zeros(len(keys), len(ids), n))
    monkeypatch.setattr(draws, "exponential", lambda keys, ids: torch.ones(len(keys), len(ids)))
    ensembles = [et.nn.Ensemble(line, 3, 0.5, 0.2).double() for _ in range(2)]
    found = [
        minimise(e, X.double(), Y, f) for e, f in zip(ensembles, (None, gaussian_nll), strict=True)
    ]
    assert_close(*found, rtol=0, atol=1e-4)


@pytest.mark.parametrize("fault", [None, "no weights", "no factor of 2"])
def test_members_under_a_poisson_nll_follow_the_posterior(fault, monkeypatch):
    """One log rate, with 400 rows and a prior that is worth half as much."""
    members, y = 400, torch.tensor(np.random.default_rng(0).poisson(1.5, 400)).double()
    if fault == "no weights":
        monkeypatch.setattr(draws, "exponential", lambda keys, ids: torch.ones(members, len(ids)))

    def nll(output, y):
        return (output[:, 0].exp() - y * output[:, 0]) / (1 + (fault == "no factor of 2"))

    ensemble = et.nn.Ensemble(lambda: nn.Linear(1, 1, False), members, prior_std=300**-0.5).double()
    found = minimise(ensemble, torch.ones(400, 1).double(), y, nll)[:, 0]
    grid = torch.linspace(-1, 1, 2001).double()
    posterior = torch.softmax(y.sum() * grid - 400 * grid.exp() - 300 * grid**2 / 2, 0)
    mean = posterior @ grid
    std = (posterior @ (grid - mean) ** 2).sqrt()
    z = max(abs(found.mean() - mean) / std, abs(found.std() / std - 1) * 2**0.5) * members**0.5
    assert z > 8 if fault else z < 4


def test_an_nll_gets_one_members_output_and_the_targets_as_they_are():
    ensemble, labels = et.nn.Ensemble(lambda: nn.Linear(3, 4), 2), torch.arange(8) % 4
    nll = nn.CrossEntropyLoss(reduction="none")
    terms = torch.stack([nll(ensemble.member(m)(X), labels) for m in range(2)])
    expected = (row_weights(ensemble, IDS).float() * terms).mean(1).sum()
    assert_close(ensemble.loss(ensemble(X), labels, IDS, 8, nll), expected)
    nested = {"logits": ensemble(X)}, (labels, "any")
    assert_close(ensemble.loss(*nested, IDS, 8, lambda f, y: nll(f["logits"], y[0])), expected)


NAN = Y.clone().index_fill_(0, torch.tensor(2), torch.nan)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"targets": Y[:7]}, r"targets must have the shape .*\(8, 1\), not \(7,\)"),
        ({"targets": Y[None]}, "targets must have the shape"),
        ({"targets": X}, "targets must have the shape"),
        ({"targets": Y[0]}, "targets must have the shape"),
        ({"targets": NAN}, r"targets must be finite .* nan at index \[2\]"),
        ({"targets": Y.double() * 1e300}, "targets must be finite"),
        ({"targets": ["a"] * 8}, "targets must be numbers"),
        ({"targets": Y * 1j}, "targets must be real"),
        ({"targets": NAN, "nll": gaussian_nll}, "targets must be finite"),
        ({"targets": NAN.numpy(), "nll": gaussian_nll}, "targets must be finite"),
        ({"targets": Y[:7], "nll": gaussian_nll}, "targets must have a row for each"),
        ({"targets": Y[:1], "nll": gaussian_nll}, "targets must have a row for each"),
        ({"targets": Y[:, None], "nll": gaussian_nll}, r"nll's result .* not \(8, 8\)"),
        ({"nll": lambda f, y: gaussian_nll(f, y).mean()}, "nll's result must have the shape"),
        ({"nll": "poisson"}, "nll must be a function"),
        ({"ids": IDS.float()}, "ids must be integers"),
        ({"ids": IDS > 0}, "ids must be integers"),
        ({"ids": list("abcdefgh")}, "ids must be"),
        ({"ids": [2**70] * 8}, "ids must be"),
        ({"ids": IDS.view(2, 4)}, "ids must have the shape"),
        ({"ids": IDS[:7]}, "number of ids"),
        ({"ids": []}, "ids must name at least one row"),
        ({"outputs": normal(8, 1)}, "outputs must begin with"),
        ({"outputs": normal(8, 1), "nll": gaussian_nll}, "outputs must begin with"),
        ({"outputs": (normal(10, 8, 1), None)}, "outputs must be one tensor"),
        ({"outputs": normal(10, 1, 1), "nll": gaussian_nll}, "a row for each of the 8 ids"),
        ({"rows": 0}, "rows must be a whole number"),
        ({"rows": 8.5}, "rows must be a whole number"),
    ],
)
def test_bad_input_to_the_loss_is_named_and_changes_nothing(change, message):
    ensemble = et.nn.Ensemble(network)
    given = {"outputs": ensemble(X), "targets": Y, "ids": IDS, "rows": 8}
    before = copy.deepcopy(ensemble.state_dict())
    with pytest.raises(ValueError, match=message):
        ensemble.loss(**given | change)
    assert_close(ensemble.state_dict(), before)


@pytest.mark.parametrize(
    "setting",
    [{"members": 0}, {"members": 2.0}, {"noise_std": 0}, {"prior_std": -1.0}, {"seed": -1}],
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        et.nn.Ensemble(line, **setting)


# The prior

HE = (2 / 3) ** 0.5  # For three inputs.


def prior_stds(ensemble):
    """Read off the anchor term's slope, one unit from the anchors."""
    weights = {name: ensemble.module.get_parameter(name) for name in ensemble.anchors}
    for name, anchor in ensemble.anchors.items():
        weights[name].detach().copy_(anchor + 1)
    factor = 2 if all(ensemble.given.values()) else 1  # Otherwise it is on the scale of an nll.
    outputs = torch.zeros(ensemble.members, 1)
    ensemble.eval().loss(outputs, None, [0], rows=1, nll=lambda output, _: output).backward()
    return {name: float((factor / weight.grad.mean()).sqrt()) for name, weight in weights.items()}


def test_the_prior_starts_as_the_modules_own_initialisation_with_torchs_default_at_hes_scale():
    def factory():
        module = network()
        nn.init.normal_(module[3].weight, 0, 2.0).detach().add_(torch.arange(16) * 9)
        return module

    ensemble = et.nn.Ensemble(factory, 200)
    assert_close(ensemble.anchors, dict(ensemble.module.named_parameters()))
    assert ensemble.anchors["0.weight"].abs().max() <= 3**-0.5
    assert (ensemble.anchors["1.weight"] == 1).all()
    expected = {"0.weight": HE, "0.bias": HE, "1.weight": 1, "1.bias": 1, "3.weight": 2.0}
    for name, std in prior_stds(ensemble).items():
        error = (2 * ensemble.anchors[name].numel()) ** -0.5
        assert std == pytest.approx(expected.get(name, 48**-0.5), rel=4 * error)


def test_one_member_has_a_prior_too():
    assert prior_stds(et.nn.Ensemble(network, 1))["0.weight"] == pytest.approx(HE, rel=4 / 768**0.5)


def test_a_number_makes_every_weights_prior_a_gaussian_around_its_usual_place():
    ensemble = et.nn.Ensemble(network, 200, prior_std=0.4)
    for name, anchor in ensemble.anchors.items():
        centre, weight = float(name == "1.weight"), ensemble.module.get_parameter(name)
        assert stats.kstest((anchor.flatten() - centre) / 0.4, "norm").pvalue > 1e-4
        assert (weight == (centre if name.startswith("1") else anchor)).all()
    assert list(prior_stds(ensemble).values()) == pytest.approx([0.4] * 6)


@pytest.mark.parametrize("prior_std", [None, 0.1])
def test_a_pretrained_weight_is_anchored_where_it_came_from(prior_std):
    pretrained = nn.Linear(3, 1)
    before = copy.deepcopy(pretrained.state_dict())
    ensemble = et.nn.Ensemble(lambda: nn.Sequential(pretrained, nn.Linear(1, 1)), 4, 1.0, prior_std)
    train(ensemble).double().eval()
    for name, weight in before.items():
        assert_close(ensemble.anchors[f"0.{name}"].float(), weight.expand(4, *weight.shape))
    assert len(ensemble.module[0].bias.unique()) == len(ensemble.anchors["1.bias"].unique()) == 4
    assert_close(pretrained.state_dict(), before)
    assert pretrained.training and pretrained.weight.grad is None
    size = prior_std or float(before["weight"].square().mean().sqrt())
    assert prior_stds(et.nn.Ensemble(lambda: pretrained, 4, 1.0, prior_std))[
        "weight"
    ] == pytest.approx(size, rel=1e-5)


def test_a_fixed_initialisation_does_not_make_its_neighbours_pretrained():
    def factory():
        module = nn.LSTMCell(3, 4)
        module.bias_ih.detach().zero_()[4:8] = 1  # The forget gate.
        return module

    anchors = et.nn.Ensemble(factory, prior_std=torch.tensor(3.0)).anchors
    assert stats.kstest(anchors["weight_ih"].flatten() / 3, "norm").pvalue > 1e-4
    assert torch.equal(anchors["bias_ih"][7], factory().bias_ih)


class Deliberate(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.norm = nn.Embedding(5, 4, padding_idx=0), nn.LayerNorm(4)
        self.identity, self.cell = nn.Linear(4, 4), nn.LSTMCell(4, 4)
        self.orthogonal, self.small = nn.Linear(4, 4), nn.Linear(4, 4)
        nn.init.eye_(self.identity.weight)
        nn.init.constant_(self.cell.bias_ih[4:8], 1.0)  # The forget gate.
        nn.init.orthogonal_(self.orthogonal.weight)
        nn.init.normal_(self.small.weight, std=0.02)


@pytest.mark.parametrize("prior_std", [None, 0.5])
def test_what_the_factory_set_on_purpose_starts_there(prior_std):
    module = et.nn.Ensemble(Deliberate, prior_std=prior_std).module
    assert not module.words.weight[:, 0].any() and module.words.weight[:, 1:].all()
    assert (module.norm.weight == 1).all() and not module.norm.bias.any()
    assert (module.identity.weight == torch.eye(4)).all()
    assert (module.cell.bias_ih[:, 4:8] == 1).all()


def test_a_random_initialisation_that_was_chosen_is_not_widened():
    module = et.nn.Ensemble(Deliberate, 100).module
    weight = module.orthogonal.weight.detach()
    assert_close(weight @ weight.mT, torch.eye(4).expand(100, 4, 4))
    assert float(module.small.weight.detach().std()) == pytest.approx(0.02, rel=4 / 3200**0.5)


def test_a_deep_networks_anchors_grow_from_its_start_to_hes_scale():
    def factory():
        return nn.Sequential(line(), nn.Linear(1, 50), *(nn.Linear(50, 50) for _ in range(10)))

    ensemble = et.nn.Ensemble(factory)
    assert_close(ensemble.anchors, dict(ensemble.module.named_parameters()))
    assert ensemble.anchors["5.weight"].std() < 0.5 * (2 / 50) ** 0.5
    for _ in range(100):  # An nll that tells nothing leaves the width as it was.
        ensemble.loss(torch.zeros(10, 50), None, range(50), 50, nll=lambda output, _: output)
    assert float(ensemble.anchors["5.weight"].std()) == pytest.approx((2 / 50) ** 0.5, rel=0.03)


def test_a_factory_that_seeds_itself_is_warned_of():
    with pytest.warns(UserWarning, match="factory seeds torch"):
        et.nn.Ensemble(lambda: (torch.manual_seed(0), line())[1])


def test_a_weight_may_be_frozen_later_but_not_thawed():
    ensemble = et.nn.Ensemble(network)
    ensemble.module[0].requires_grad_(False)
    start = ensemble.anchors["0.weight"]
    assert torch.equal(train(ensemble).module[0].weight, start)
    ensemble.requires_grad_(True)
    assert not torch.equal(train(ensemble).module[0].weight, start)
    frozen = nn.Linear(3, 3).requires_grad_(False)
    with pytest.raises(ValueError, match=r"'0.weight' was frozen .* freeze it afterwards"):
        train(et.nn.Ensemble(lambda: nn.Sequential(frozen, line())).requires_grad_(True))


def test_frozen_parameters_are_held_once_and_run_once():
    encoder, rows = nn.Linear(3, 5000).requires_grad_(False), []

    class Counted(nn.Module):
        def forward(self, x):
            rows.append(len(x))
            return x[:, :2]

    ensemble = train(et.nn.Ensemble(lambda: nn.Sequential(encoder, Counted(), nn.Linear(2, 1))), 2)
    assert set(ensemble.anchors) == {"2.weight", "2.bias"}
    assert sum(tensor.numel() for tensor in ensemble.state_dict().values()) < 20_300
    assert torch.equal(ensemble.member(4)[0].weight, encoder.weight)
    rows.clear()
    assert_close(ensemble(X)[4], ensemble.member(4)(X))
    assert rows == [8, 8]


@pytest.mark.parametrize("frozen", ["0.weight", "0.bias"])
def test_a_frozen_layer_that_is_drawn_anew_is_shared_with_a_warning(frozen):
    def factory():
        module = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1))
        module.get_parameter(frozen).requires_grad_(False)
        return module

    with pytest.warns(UserWarning, match=f"'{frozen}' anew .* make it a buffer") as caught:
        ensemble = et.nn.Ensemble(factory, 3)
    assert caught[0].filename == __file__
    assert_close(ensemble(X), torch.stack([ensemble.member(m)(X) for m in range(3)]))


# As any module


def global_states():
    return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()


@pytest.mark.parametrize("prior_std", [None, 1.0])
def test_building_and_calling_leave_global_random_state_alone(prior_std):
    def factory():
        np.random.rand(700), random.random()
        return network()

    before = global_states()
    train(et.nn.Ensemble(factory, prior_std=prior_std))
    et.nn.ExactLinear(3).update(X, Y)
    with pytest.raises(ZeroDivisionError):
        et.nn.Ensemble(lambda: (factory(), 1 / 0))
    assert global_states() == before


@pytest.mark.parametrize("prior_std", [None, 1.0])
def test_the_seed_alone_sets_the_members(prior_std):
    def anchors(seed):
        torch.rand(1)
        return et.nn.Ensemble(line, prior_std=prior_std, seed=seed).anchors["bias"]

    assert torch.equal(anchors(0), anchors(0))
    assert len(torch.cat([anchors(seed) for seed in (0, 1, 2**32)]).unique()) == 30


def test_a_reload_goes_on_bit_for_bit_whatever_its_own_seed(tmp_path):
    ensemble, loaded = train(et.nn.Ensemble(network, seed=1)), et.nn.Ensemble(network, seed=2)
    safetensors.torch.save_file(ensemble.state_dict(), tmp_path / "state")
    loaded.load_state_dict(safetensors.torch.load_file(tmp_path / "state"))
    assigned = et.nn.Ensemble(network, seed=3)
    assigned.load_state_dict(copy.deepcopy(ensemble.state_dict()), assign=True)
    whole = torch.load(io.BytesIO(pickled(ensemble)), weights_only=False)
    others = [loaded, assigned, whole, copy.deepcopy(ensemble)]
    train(ensemble)
    for other in others:
        assert_close(train(other).state_dict(), ensemble.state_dict(), rtol=0, atol=0)
        assert torch.equal(other.perturbations(IDS), ensemble.perturbations(IDS))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_cast_reaches_the_anchors_and_keeps_the_perturbations(dtype):
    ensemble = train(et.nn.Ensemble(network)).eval()
    noise, loss = ensemble.perturbations(IDS), ensemble.loss(ensemble(X), Y, IDS, 8)
    outputs = ensemble.to(dtype)(X.to(dtype))
    assert {outputs.dtype, *(anchor.dtype for anchor in ensemble.anchors.values())} == {dtype}
    assert torch.equal(ensemble.perturbations(IDS).float(), noise)
    assert_close(ensemble.loss(outputs, Y, IDS, 8).float(), loss, rtol=0.02, atol=0)


@pytest.mark.parametrize("factory", [line, network, lambda: nn.LSTM(3, 2)])
def test_every_tensor_moves_to_a_device_and_a_call_reads_none_back(factory):
    ensemble = et.nn.Ensemble(factory).to("meta")
    assert all(tensor.is_meta for tensor in ensemble.state_dict().values())
    assert ensemble(X.to("meta"))[0].is_meta


@needs_cuda
@pytest.mark.parametrize("factory", [line, network, lambda: nn.GRU(3, 1)])
def test_a_gpu_gives_the_same_perturbations_and_gradients(factory):
    # Not as a mark, which this file's own mark would overrule. pytest restores the filters.
    warnings.filterwarnings("ignore", "RNN module weights")
    found = []
    for device in ("cpu", "cuda"):
        ensemble = et.nn.Ensemble(factory).to(device, torch.float64)
        outputs = ensemble(X.to(device, torch.float64))
        outputs = outputs[0] if isinstance(outputs, tuple) else outputs
        ensemble.loss(outputs, Y, IDS.to(device), 8).backward()
        found.append([ensemble.perturbations(IDS), *(w.grad for w in ensemble.parameters())])
    assert torch.equal(found[0][0], found[1][0].cpu())
    assert_close(*found, check_device=False)


def test_parameter_groups_go_by_the_modules_own_names():
    ensemble = et.nn.Ensemble(network, prior_std=0.5)
    named = dict(ensemble.named_parameters())
    assert list(named) == [f"module.{name}" for name, _ in network().named_parameters()]
    last = [named.pop(name) for name in ("module.3.weight", "module.3.bias")]
    groups = [{"params": last}, {"params": named.values(), "lr": 0.0}]
    start = copy.deepcopy(ensemble.module.state_dict())
    train(ensemble, optimizer=torch.optim.AdamW(groups, 0.01, fused=True))
    for name, weight in ensemble.module.named_parameters():
        assert torch.equal(weight, start[name]) != name.startswith("3")


def test_a_member_is_an_ordinary_module_on_the_ensembles_memory():
    ensemble = et.nn.Ensemble(network).eval()
    member, snapshot, exported = ensemble.member(3), copy.deepcopy(ensemble.member(3)), network()
    before = ensemble(X)[3]
    train(ensemble.train()).eval()
    exported.load_state_dict(member.state_dict())
    assert type(member) is nn.Sequential
    for module in (member, exported.eval(), ensemble.member(torch.tensor(3))):
        assert_close(module(X), ensemble(X)[3])
    assert_close(snapshot(X), before)
    for index in (-1, 10, 1.0):
        with pytest.raises(ValueError, match="member must be"):
            ensemble.member(index)


def test_an_ensemble_built_in_inference_mode_can_be_trained():
    with torch.inference_mode():
        ensemble = et.nn.Ensemble(network)
        ensemble(X)
    assert not torch.equal(train(ensemble).module[0].weight, ensemble.anchors["0.weight"])
