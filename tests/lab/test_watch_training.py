"""`et.watch` charts an `nn.Ensemble`'s calls of `loss`, and changes nothing in them."""

import copy

import numpy as np
import pytest
import torch
from run_folders import hparams, shown, written
from torch import nn
from torch.testing import assert_close

import ensemble_torch as et
from ensemble_torch.lab.tensorboard import watch_training
from ensemble_torch.lab.tensorboard.charts import chart

X = et.Streams(0).open("test").normal(20, 3).float()
Y, IDS = 3 * X[:, 0], torch.arange(20)


def make(**settings):
    return et.nn.Ensemble(lambda: nn.Linear(3, 1), 4, **settings)


def train(ensemble, steps, nll=None):
    """Returns each step's loss, spread and noise."""
    optimizer, history = torch.optim.SGD(ensemble.train().parameters(), 0.01), []
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := ensemble.loss(outputs := ensemble(X), Y, IDS, 20, nll)).backward()
        history.append([loss.item(), outputs.std(0).mean().item(), ensemble.noise_std])
        optimizer.step()
    return np.array(history)


def points(folder, name):
    """(2, points): the steps and the values."""
    return np.array(shown(folder, chart(f"nn/{name}")[0])).T


@pytest.mark.parametrize("settings", [{}, {"noise_std": 0.7, "prior_std": 2.0}])
def test_the_charts_show_each_call_and_change_nothing(tmp_path, settings):
    plain, watched = make(**settings), make(**settings)
    with et.watch(watched, tmp_path):
        losses, spreads, noises = train(watched, 12).T
    train(plain, 12)
    assert_close(watched.state_dict(), plain.state_dict(), rtol=0, atol=0)
    steps, data = points(tmp_path, "data_loss")
    assert steps.tolist() == list(range(1, 13))
    assert data + points(tmp_path, "anchor_loss")[1] == pytest.approx(losses, rel=1e-5)
    assert points(tmp_path, "spread")[1] == pytest.approx(spreads)
    assert points(tmp_path, "noise_std")[1] == pytest.approx(noises)
    prior_std = np.prod(watched._initial_stds()) ** 0.5 * watched._evidence.estimates.prior_width
    assert points(tmp_path, "prior_std")[1, -1] == pytest.approx(prior_std)
    assert hparams(tmp_path)["ensemble.noise_std"] == settings.get("noise_std", "found")
    assert not watched.listeners


def test_under_an_nll_there_is_no_noise_to_chart(tmp_path):
    with et.watch(ensemble := make(), tmp_path):
        train(ensemble, 3, nll=lambda output, y: (output[:, 0] - y).abs())
    assert chart("nn/spread")[0] in written(tmp_path)
    assert chart("nn/noise_std")[0] not in written(tmp_path)


def test_the_calls_of_one_evaluation_make_one_point_of_their_own(tmp_path):
    with et.watch(ensemble := make(), tmp_path):
        for _ in range(2):
            train(ensemble, 3)
            for ids in IDS.split(5):
                ensemble.eval().loss(ensemble(X[ids]), Y[ids], ids, 20)
    assert points(tmp_path, "evaluation_loss")[0].tolist() == [3, 6]
    assert points(tmp_path, "data_loss")[0].tolist() == [1, 2, 3, 4, 5, 6]


def test_a_long_runs_points_average_all_its_calls(tmp_path, monkeypatch):
    monkeypatch.setattr(watch_training, "_POINTS", 10)
    with et.watch(ensemble := make(), tmp_path):
        spreads = train(ensemble, 100)[:, 1]
    steps, means = points(tmp_path, "spread")
    assert len(steps) < 50 and steps[-1] == 100
    assert np.diff(steps, prepend=0) @ means == pytest.approx(spreads.sum())


def test_a_reloaded_ensemble_goes_on_from_its_own_step_and_a_copy_is_not_watched(tmp_path):
    with et.watch(ensemble := make(), tmp_path):
        train(ensemble, 4)
        train(saved := copy.deepcopy(ensemble), 1)
        train(ensemble, 4)
    (loaded := make(seed=1)).load_state_dict(saved.state_dict())
    with et.watch(loaded, tmp_path):
        train(loaded, 2)
    assert points(tmp_path, "data_loss")[0].tolist() == [1, 2, 3, 4, 5, 6, 7]


def evaluate(ensemble, size=20):
    for ids in IDS.split(size):
        loss = ensemble.eval().loss(ensemble(X[ids]), Y[ids], ids, 20)
    return loss.item()


def test_the_evaluation_loss_is_a_mean_of_rows(tmp_path):
    whole = evaluate(ensemble := make())  # The anchor term is still 0.
    with et.watch(ensemble, tmp_path):
        evaluate(ensemble, size=19)
    assert points(tmp_path, "evaluation_loss").tolist() == [[0], [pytest.approx(whole)]]


def job(folder, steps, checkpoint=None):
    """Builds, watches, checks that evaluation works, loads, trains and evaluates."""
    with et.watch(ensemble := make(), folder):
        evaluate(ensemble)
        if checkpoint:
            ensemble.load_state_dict(checkpoint)
        train(ensemble, steps)
        evaluate(ensemble)
    return ensemble.state_dict()


def test_a_checkpoint_that_is_loaded_after_watch_continues_the_charts(tmp_path):
    first = job(tmp_path, 3)
    job(tmp_path, 4, first)
    assert points(tmp_path, "data_loss")[0].tolist() == [1, 2, 3, 4, 5, 6, 7]
    assert points(tmp_path, "evaluation_loss")[0].tolist() == [0, 3, 7]
    job(tmp_path, 0, first)  # Scoring an old checkpoint is no rollback.
    assert points(tmp_path, "data_loss")[0, -1] == 7
    assert points(tmp_path, "evaluation_loss")[0].tolist() == [0, 3, 7]
    job(tmp_path, 2)
    assert points(tmp_path, "data_loss")[0].tolist() == [1, 2]
    assert points(tmp_path, "evaluation_loss")[0].tolist() == [0, 2]


@pytest.mark.parametrize("saved_at", [0, 2])
def test_a_rollback_charts_each_step_once(tmp_path, saved_at):
    with et.watch(ensemble := make(), tmp_path):
        kept = train(ensemble, saved_at).tolist()
        checkpoint = copy.deepcopy(ensemble.state_dict())
        train(ensemble, 5)
        evaluate(ensemble)
        ensemble.load_state_dict(checkpoint)
        ensemble.module.weight.data += 1
        kept += train(ensemble, 3).tolist()
        evaluate(ensemble)
    steps, spreads = points(tmp_path, "spread")
    assert steps.tolist() == list(range(1, saved_at + 4))
    assert spreads == pytest.approx(np.array(kept)[:, 1])
    assert points(tmp_path, "evaluation_loss")[0].tolist() == [saved_at + 3]


def test_anything_else_is_refused(tmp_path):
    with pytest.raises(ValueError, match="watch takes"):
        et.watch(et.nn.ExactLinear(3), tmp_path)
