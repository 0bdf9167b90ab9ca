"""`et.nn.ExactLinear` is the paper's update."""

import copy

import numpy as np
import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

import ensemble_torch as et
from ensemble_torch.nn import draws, recursion
from ensemble_torch.theory import layers

pytestmark = pytest.mark.filterwarnings("error")
EXACT = {"rtol": 0, "atol": 1e-10}


def normal(*shape, seed=0):
    return et.Streams(seed).open("test").normal(*shape)


PHI, Y, OUTPUT, NOISE = (
    normal(30, 4),
    normal(30, seed=1),
    torch.arange(30) % 3,
    normal(5, 30, seed=2),
)


def layer(outputs=3, seed=0):
    return et.nn.ExactLinear(4, outputs, members=5, noise_std=0.6, prior_std=1.7, seed=seed)


@pytest.mark.parametrize("seed", range(5))
def test_it_equals_the_reference(seed):
    assert max(layers.exact_linear(seed)) < 1e-10


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("potter_update", lambda *given: (*given[:-1], given[-1] ** 2)),
        ("factorising_update", lambda *given: (*given[:-1], given[-1] ** 2)),
        ("update", lambda *given: (*given[:4], 0 * given[4], given[5])),
        ("update", lambda *given: (*given[:4], given[4].flip(2), given[5])),
        ("update", lambda state, a, output, *rest: (state, a, 0 * output, *rest)),
    ],
)
def test_the_check_rejects_planted_faults(name, change, monkeypatch):
    real = getattr(recursion, name)
    monkeypatch.setattr(recursion, name, lambda *given: real(*change(*given)))
    assert min(layers.exact_linear(0)) > 1e-4


@pytest.mark.parametrize("size", [1, 4, 13])
def test_its_own_draws_do_not_depend_on_the_batches(size):
    whole, pieces = layer(), layer()
    whole.update(PHI, Y, OUTPUT)
    for rows in torch.arange(30).split(size):
        pieces.update(PHI[rows], Y[rows], OUTPUT[rows])
    assert_close(pieces.weight, whole.weight, **EXACT)


def test_its_own_draws_are_those_of_an_ensemble_with_the_same_seed():
    drawn, given = layer(seed=4), layer(seed=4)
    ensemble = et.nn.Ensemble(lambda: torch.nn.Linear(1, 1), 5, 0.6, seed=4).double()
    drawn.update(PHI, Y, OUTPUT)
    given.update(PHI, Y, OUTPUT, ensemble.perturbations(range(30)))
    assert_close(drawn.weight, given.weight, **EXACT)


@pytest.mark.parametrize("outputs", [1, 3])
def test_one_row_needs_no_batch_axis_and_may_be_plain_numbers(outputs):
    single, batch = layer(outputs), layer(outputs)
    single.update(PHI[0].tolist(), float(Y[0]), outputs - 1, NOISE[:, 0].numpy())
    batch.update(PHI[:1], Y[:1, None], [outputs - 1], NOISE[:, :1])
    assert torch.equal(single.weight, batch.weight)
    assert torch.equal(single(PHI[0]), batch(PHI[:1])[:, 0])


@pytest.mark.parametrize("rows", [0, slice(2), slice(30)])
def test_targets_for_all_outputs_are_so_many_updates(rows):
    together, apart, y, noise = layer(), layer(), normal(30, 3, seed=3), normal(5, 30, 3, seed=4)
    together.update(PHI[rows], y[rows], perturbations=noise[:, rows])
    for output in range(3):
        apart.update(PHI[rows], y[rows, output], output, noise[:, rows, output])
    assert_close(together.weight, apart.weight, **EXACT)


@pytest.mark.parametrize("size", [1, 3, 15])
def test_many_runs_at_once_are_so_many_layers(size):
    runs = [layer(seed=seed) for seed in range(2)]
    state = torch.stack([run._state for run in runs])
    for rows in torch.arange(30).view(2, 15).split(size, 1):
        recursion.update(state, PHI[rows], OUTPUT[rows // 2], Y[rows], NOISE.T[rows] / 0.6, 0.6)
        for run, own in zip(runs, rows, strict=True):
            run.update(PHI[own], Y[own], OUTPUT[own // 2], NOISE[:, own])
    assert_close(state, torch.stack([run._state for run in runs]), **EXACT)


def posterior_z_score(members=4000):
    """The largest error in the whitened members' mean and covariance, in standard errors."""
    exact, y = et.nn.ExactLinear(4, 2, members, noise_std=0.6, prior_std=0.4), normal(6, 2, seed=1)
    for row in range(6):
        exact.update(PHI[row], y[row])
    precision = torch.eye(4) / 0.4**2 + PHI[:6].T @ PHI[:6] / 0.6**2
    mean = torch.linalg.solve(precision, PHI[:6].T @ y / 0.6**2).T
    white = ((exact.weight - mean) @ torch.linalg.cholesky(precision)).flatten(1)
    second = (white.T @ white / members - torch.eye(8)) / (1 + torch.eye(8)).sqrt()
    return max(white.mean(0).abs().max(), second.abs().max()) * members**0.5


def test_members_on_a_fixed_design_are_posterior_draws():
    assert posterior_z_score() < 4


@pytest.mark.parametrize(
    "fault",
    [
        lambda real, keys, ids, outputs: real(keys, 0 * ids, outputs),
        lambda real, keys, ids, outputs: real(keys, ids, 1).expand(-1, -1, outputs),
        lambda real, keys, ids, outputs: real(keys, ids, outputs) / 0.6,
    ],
)
def test_the_posterior_check_rejects_planted_draws(fault, monkeypatch):
    real = draws.normal
    monkeypatch.setattr(draws, "normal", lambda *given: fault(real, *given))
    assert posterior_z_score() > 8


def test_it_stays_exact_on_unscaled_and_nearly_collinear_features():
    phi = 1e4 * (normal(2000, 1) + 1e-6 * normal(2000, 4, seed=1))
    y, exact = phi[:, 0] + normal(2000, seed=2), layer(1)
    system = torch.cat([phi / 0.6, torch.eye(4).double() / 1.7])
    right = torch.cat([y[:, None].expand(-1, 5) / 0.6, exact.weight[:, 0].T / 1.7])
    for rows in torch.arange(2000).split(8):
        exact.update(phi[rows], y[rows], perturbations=torch.zeros(5, 8))
    expected = np.linalg.lstsq(system.numpy(), right.numpy())[0].T
    assert_close(exact.weight[:, 0].numpy(), expected, rtol=0, atol=1e-6)


def test_it_sits_on_a_float32_encoder_and_passes_gradients_back_across_an_update():
    exact, phi = layer(), PHI.float().requires_grad_()
    outputs, weight = exact(phi), exact.weight.float()
    assert_close(outputs, phi @ weight.mT)
    exact.update(phi, outputs[0, :, 0], OUTPUT)
    outputs.sum().backward()
    assert_close(phi.grad, weight.sum((0, 1)).expand(30, -1))
    assert not list(exact.parameters()) and not exact.weight.requires_grad

    outputs, weight = exact(phi := PHI.clone().requires_grad_()), exact.weight.clone()
    exact.update(PHI[0], 9.0, 1)
    assert_close(torch.autograd.grad(outputs.sum(), phi)[0], weight.sum((0, 1)).expand(30, -1))


def test_a_reload_goes_on_bit_for_bit_whatever_its_own_seed():
    exact, loaded = layer(), layer(seed=1)
    exact.update(PHI[:9], Y[:9], OUTPUT[:9])
    loaded.load_state_dict(safetensors.torch.load(safetensors.torch.save(exact.state_dict())))
    for each in (copied := copy.deepcopy(exact), loaded, exact):
        each.update(PHI[9:], Y[9:], OUTPUT[9:])
    assert torch.equal(loaded.weight, exact.weight) and torch.equal(copied.weight, exact.weight)


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")])
@pytest.mark.parametrize("rows", [1, 30])
def test_the_callers_modes_do_not_reach_the_update(mode, rows):
    plain = layer().float()
    with mode():
        inside = layer().float()
        inside.update(PHI[:rows].clone(), Y[:rows], OUTPUT[:rows])
    plain.update(PHI[:rows], Y[:rows], OUTPUT[:rows])
    assert torch.equal(inside.weight, plain.weight) and plain.weight.dtype is torch.float32


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("rows", [1, 30])
def test_a_gpu_gives_the_same_members(rows):
    pair = layer(), layer().cuda()
    for each in pair:
        each.update(PHI[:rows], Y[:rows], OUTPUT[:rows])
    assert_close(pair[1](PHI.cuda()).cpu(), pair[0](PHI), **EXACT)


def spoiled(values, wrong):
    values = values.clone()
    values.view(-1)[-1] = wrong
    return values


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"phi": PHI[:, :3]}, "phi must end in an axis of 4 features"),
        ({"phi": PHI[None]}, "phi must have the shape"),
        ({"phi": spoiled(PHI, torch.inf)}, r"phi must be finite .* inf at index \[29, 3\]"),
        ({"phi": spoiled(PHI, 1e200)}, "phi must be finite and within"),
        ({"phi": [[1, 2], [3]]}, "phi must be numbers in a regular shape"),
        ({"targets": Y[:29]}, "targets must have the shape"),
        ({"targets": 1.0}, "targets must have the shape"),
        ({"targets": spoiled(Y, torch.nan)}, "targets must be finite"),
        ({"targets": np.ma.masked_less(Y.numpy(), 0)}, "targets has masked"),
        ({"output": None}, r"targets must have the shape \(batch, outputs\).* output"),
        ({"output": spoiled(OUTPUT, 3)}, "output must be a whole number from 0 to 2, not 3"),
        ({"output": spoiled(OUTPUT, -1)}, "output must be a whole number from 0 to 2"),
        ({"output": OUTPUT.double()}, "output must be integers"),
        ({"output": OUTPUT[:5]}, "output must have the shape"),
        ({"perturbations": NOISE.T}, "perturbations must have the shape"),
        ({"perturbations": spoiled(NOISE, torch.nan)}, "perturbations must be finite"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(change, message):
    exact = layer()
    with pytest.raises(ValueError, match=message):
        exact.update(**{"phi": PHI, "targets": Y, "output": OUTPUT} | change)
    assert_close(exact.state_dict(), layer().state_dict(), rtol=0, atol=0)


def test_an_empty_batch_changes_nothing():
    exact = layer()
    exact.update(PHI[:0], Y[:0], [])
    assert_close(exact.state_dict(), layer().state_dict(), rtol=0, atol=0)
    assert exact(PHI[:0]).shape == (5, 0, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: layer()(PHI[:, :3]), "phi must end in an axis of 4 features"),
        (lambda: layer()(PHI * 1j), "phi must be real"),
        (lambda: layer().half().update(PHI, Y, OUTPUT), "needs float32 or float64"),
        (lambda: et.nn.ExactLinear(0), "features must be"),
        (lambda: et.nn.ExactLinear(4, prior_std=None), "prior_std must be"),
        (lambda: et.nn.ExactLinear(10**7), "GB of memory"),
    ],
)
def test_other_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
