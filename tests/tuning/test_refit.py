"""The default's refit against its statement in NumPy, and the faults that must not pass for it."""

import math

import numpy as np
import pytest
import torch
from peek import plant
from reference_refit import Reference

import ensemble_torch as et
from ensemble_torch import exploration
from ensemble_torch.model import draws, finding
from ensemble_torch.model.solvers import closed_form
from ensemble_torch.model.solvers.exact import ExactSolver
from ensemble_torch.model.solvers.expansion import Expansion
from ensemble_torch.model.solvers.layers import Layers
from ensemble_torch.model.tuning import condensed, priors
from ensemble_torch.model.tuning.schedule import Schedule
from ensemble_torch.solvers import ClosedForm, LastLayer
from ensemble_torch.storage import state, trees

PROBE = np.random.default_rng(1).normal(size=(4, 3)) * [1, 10, 1] + [0, 100, 0]


def log(rows):
    """A drifting column, a rare category, unequal noise, and two wild values."""
    rng = np.random.default_rng(0)
    x, arm = rng.normal(size=(rows, 3)), rng.choice(3, rows, p=[0.6, 0.3, 0.1])
    reward = 5 + 3 * x[:, 0] + arm * np.abs(x[:, 0]) + (0.3 + arm) * rng.normal(size=rows)
    x[:, 1], x[:, 2] = 100 + 10 * x[:, 1] + np.arange(rows) / 10, x[:, 2] > 1.2
    x[50, 0], reward[70] = 12, 90
    return x, arm, reward


def side_by_side(head, rows, data=log, members=4, **settings):
    """The agent and the reference, after each refit."""
    networks = None if head.linear else 2
    agent = et.EnsembleSampling(
        head, members, seed=0, dtype="float64", networks=networks, **settings
    )
    reference, model = Reference(head.features, 3, settings.get("forgetting", 0)), agent._model
    x, arm, reward = data(rows)

    def hidden(weights):
        def units(z, layer, rises, is_curved):
            heights = np.c_[np.zeros(len(rises)), rises.cumsum(1)] - rises.sum(1)[:, None] / 2
            place = (8 + 8 * z / 1.73).clip(max=15.999)
            lines = np.transpose(
                [np.interp(p, range(17), h) for p, h in zip(place.T, heights, strict=True)]
            )
            return np.maximum(np.c_[z + is_curved * lines, np.ones(len(z))] @ layer.T, 0)

        parts = [weights[name][0].numpy() for name in ("weight0", "rises", "curved")]
        return lambda z: [units(z, *network) for network in zip(*parts, strict=True)]

    for stop in Schedule(model.refits, model.loss.retention).between(0, rows):
        new = [column[model.count : stop] for column in (x, arm, reward)]
        agent.observe(*new)
        reference.refit(*new, None if head.linear else hidden(model.solver.layers.snapshot))
        yield agent, reference


def largest_gap(head, rows, **settings):
    gaps = []
    for agent, reference in side_by_side(head, rows, **settings):
        if not reference.noise_std:  # Until two rewards have differed, there are no units.
            continue
        networks, figures = agent._model.networks, agent.diagnostics()
        found = agent.predict(PROBE).unflatten(1, (-1, networks)).mean(1)
        for arm in range(3):
            gaps.append(found[..., arm].T.numpy() - reference.predict(PROBE, np.full(4, arm))[0])
        gaps += [figures[name] - getattr(reference, name) for name in ("noise_std", "temperature")]
        members = agent.predict(PROBE)
        scores = agent._agent.tempered(members[None])[0].numpy()
        gaps.append(scores - [*map(reference.scores, members.numpy())])
    return max(np.abs(gap).max() for gap in gaps)


@pytest.mark.parametrize(
    "head", [et.LinearHead(3, 3), et.MLPHead(3, 3, (5,))], ids=["linear", "mlp"]
)
def test_means_noise_and_temperatures_are_the_references(head):
    assert largest_gap(head, 320) < 1e-5


def test_so_they_are_where_arms_that_never_paid_much_are_neglected(monkeypatch):
    def beaten(rows):
        x, arm, reward = log(rows)
        arm = arm * (np.arange(rows) < 20)
        return x, arm, np.tanh(reward) / 10 - arm

    assert largest_gap(et.LinearHead(3, 3), 96, data=beaten) < 1e-5
    plant(monkeypatch, exploration, "temperatures", "arrays.exp(-rare_count)", "1")
    assert largest_gap(et.LinearHead(3, 3), 96, data=beaten) > 1e-3


def test_rows_that_are_folded_into_sums_count_in_full(monkeypatch):
    monkeypatch.setattr(closed_form, "_FEWEST_KEPT", 20)
    assert largest_gap(et.LinearHead(3, 3), 320) < 1e-5
    plant(monkeypatch, closed_form, "_split", "(weight > 0)", "0")
    assert largest_gap(et.LinearHead(3, 3), 1152) > 1e-3


def test_folded_products_with_a_context_follow_the_scales(monkeypatch):
    def predictions():
        x, _, reward = log(320)
        agent = et.EnsembleSampling(et.LinearHead(2, context=1), seed=0)
        agent.observe(x[:, None, :2], np.zeros(320), reward, context=x[:, 1:2] + x[:, 2:])
        return agent.predict(PROBE[:, :2], context=[110]).mean(0)

    whole = predictions()
    monkeypatch.setattr(closed_form, "_FEWEST_KEPT", 20)
    torch.testing.assert_close(predictions(), whole)


@pytest.mark.parametrize(
    "head", [et.LinearHead(3, 3), et.MLPHead(3, 3, (5,))], ids=["linear", "mlp"]
)
def test_each_row_is_forgotten_by_its_own_age(head, monkeypatch):
    assert largest_gap(head, 224, forgetting=0.02) < 1e-5
    if head.linear:  # Once for each refit, and not for each row.
        plant(monkeypatch, ClosedForm, "refit", "retention ** new.arm.shape[1]", "retention")
        assert largest_gap(head, 224, forgetting=0.02) > 0.01


def covariance_errors(members, redraws, rows=80, data=log, probe=PROBE):
    """How far the members' second moments lie from the reference's, in standard errors."""
    *_, (agent, reference) = side_by_side(et.LinearHead(probe.shape[1], 3), rows, data, members)
    x, arm = probe[[0, 1, 0, 0]], np.array([0, 0, 1, 2])
    (mean,), (cov,) = reference.predict(x, arm)
    model, moments = agent._model, []
    rows = condensed.Condensed.of(blocks := model.solver.condensed(None), model.loss.likelihood.std)
    posterior = priors.posterior(rows, model.loss.settings.prior, priors.groups_of(rows, 0))
    for _ in range(redraws):
        model.solver.layers.redraw(posterior, model.solver.layers.unit_noise(blocks))
        deviations = agent.predict(x)[range(4), :, arm].numpy() - mean[:, None]
        white = np.linalg.solve(np.linalg.cholesky(cov), deviations)
        moments.append(white @ white.T / members - np.eye(4))
    moments = np.array(moments)
    moments = np.c_[moments.reshape(redraws, -1), moments.trace(axis1=1, axis2=2)]
    return np.abs(moments.mean(0) / moments.std(0, ddof=1)).max() * math.sqrt(redraws)


def test_ten_members_have_the_posteriors_covariance_within_and_between_arms(monkeypatch):
    assert covariance_errors(10, 200) < 4
    plant(monkeypatch, draws, "_centring", "size / (size - 1)", "(size - 1) / size")
    assert covariance_errors(10, 200) > 6


def test_so_they_have_where_the_prior_that_the_arms_share_dominates(monkeypatch):
    def wide(rows):
        x = np.random.default_rng(0).normal(size=(rows, 30))
        return x, np.arange(rows) % 3, x.sum(1)

    few = 10, 200, 32, wide, np.random.default_rng(1).normal(size=(2, 30))
    assert covariance_errors(*few) < 4
    plant(monkeypatch, Layers, "redraw", "posterior.shared.sqrt()", "0")
    assert covariance_errors(*few) > 6


def test_the_networks_assume_their_share_of_the_noises_deviation(monkeypatch):
    def share():
        *_, (agent, reference) = side_by_side(et.MLPHead(3, 3, (5,)), 128)
        loss = agent._model.solver.network.loss
        return (loss.likelihood.std * loss.scaler.size).item() / reference.noise_std

    assert share() == pytest.approx(0.75)
    plant(monkeypatch, finding, "_with_noise", "least.sqrt()", "least")
    assert share() < 0.3


@pytest.mark.parametrize("likelihood", ["gaussian", "bernoulli"])
@pytest.mark.parametrize("solver", [None, "adam"])
@pytest.mark.parametrize(
    "head", [et.LinearHead(60, 9), et.MLPHead(60, 9, (5,))], ids=["linear", "mlp"]
)
def test_finding_the_settings_changes_nothing_and_repeats_itself(head, solver, likelihood):
    agent = et.EnsembleSampling(head, solver=solver, likelihood=likelihood, seed=0)
    x = np.random.default_rng(0).normal(size=(70, 60))
    agent.observe(x, np.arange(70) % 9, x[:, 0] > 0)
    model, evidence = agent._model, agent._model.solver.evidence()
    before = agent.predict(x), trees.encode(state.capture(agent), "")
    first, second = (
        finding.measure(evidence, model.loss.settings, model.loss)[0] for _ in range(2)
    )
    tree, tensors = trees.encode(state.capture(agent), "")
    assert tree == before[1][0] and first.history.rows == 70 > model.loss.settings.history.rows
    torch.testing.assert_close(
        (agent.predict(x), tensors), (before[0], before[1][1]), rtol=0, atol=0
    )
    torch.testing.assert_close(first.history, second.history, rtol=0, atol=0)


def spread_error(agent, expected):
    """How far the first arm's members are from this deviation, in standard errors."""
    found = agent.predict([0.0])[:, 0]
    found = found.logit() if agent._model.loss.likelihood.bounds == (0, 1) else found
    return abs(found.std() / expected - 1) * math.sqrt(2 * len(found))


def test_past_the_capacity_the_spread_is_that_of_the_rows_that_are_stored(monkeypatch):
    """The mean is then a sample's, and a spread that went on shrinking would hide its error."""

    def error():
        solver = LastLayer(capacity=256)
        agent = et.EnsembleSampling(et.LinearHead(1, 1), 2000, solver=solver, seed=0)
        agent.observe(
            np.zeros((4096, 1)), np.zeros(4096), np.random.default_rng(0).normal(size=4096)
        )
        return spread_error(agent, agent.diagnostics()["noise_std"] / math.sqrt(256))

    assert error() < 4
    for wrong in ("", ".pow(0)"):
        with monkeypatch.context() as patch:
            plant(patch, ExactSolver, "_perturbations", "None].sqrt()", f"None]{wrong}")
            assert error() > 10


def test_clicks_between_refits_narrow_the_members_as_laplace_says(monkeypatch):
    """Refits come at 128 and 256 rows, so nearly half of these are learned between them."""

    def error():
        head, solver = et.LinearHead(1, 1, prior_cov=4.0), LastLayer(refreshes=1)
        agent = et.EnsembleSampling(head, 2000, None, solver, 0, likelihood="bernoulli")
        for row in range(255):
            agent.observe([0.0], 0, row % 5 == 2)
        return spread_error(agent, (1 / 4 + 255 * 0.2 * 0.8) ** -0.5)

    assert error() < 4
    plant(monkeypatch, Layers, "_update_one", "**-0.5", "**-1")
    assert error() > 8


def test_arms_with_few_rows_or_none_are_solved_in_blocks_of_their_own(monkeypatch):
    monkeypatch.setattr(condensed, "_CHEAP", 0)
    head = et.MLPHead(3, 3, (40,))
    *_, (agent, _) = side_by_side(head, 80)
    assert len(agent._model.solver.condensed(Expansion(agent._model.loss))) == 3
    assert largest_gap(head, 80) < 1e-5
