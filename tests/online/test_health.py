"""The warnings of collapse and divergence."""

import warnings

import numpy as np
import pytest

import ensemble_torch as et
from ensemble_torch.solvers import SGD, Adam

HEADS = {"linear": et.LinearHead(4, 3), "mlp": et.MLPHead(4, 3, (16,))}


def warnings_of(agent, pay, steps=800):
    """The warnings of a loop in which `pay(mean, noise)` gives the reward."""
    rng = np.random.default_rng(0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for x in rng.normal(size=(steps, 4)):
            decision = agent.act(x)
            agent.update(decision, pay(x[decision.action], rng.normal()))
    return caught


def noisy(mean, noise):
    return mean + 3 * noise


@pytest.mark.parametrize("head", HEADS)
def test_far_too_little_noise_warns_of_collapse_once(head, tmp_path):
    agent = et.EnsembleSampling(HEADS[head], 5, noise_std=0.01, seed=0)
    (warning,) = warnings_of(agent, noisy)
    assert warning.category is et.EnsembleWarning and "collapsed" in str(warning.message)
    assert warning.filename == __file__
    agent.save(tmp_path / "agent")
    assert not warnings_of(et.load(tmp_path / "agent"), noisy, 300)


def test_predictions_that_dwarf_the_rewards_warn_of_divergence_once():
    solver = Adam(learning_rate=1e4, decay=False)
    (warning,) = warnings_of(et.EnsembleSampling(HEADS["mlp"], 5, solver=solver, seed=0), noisy)
    assert warning.category is et.EnsembleWarning and "diverged" in str(warning.message)


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("options", [{"noise_std": 100.0}, {"perturbation_scale": 300.0}])
def test_far_too_much_doubt_warns_that_nothing_is_learned(head, options):
    agent = et.EnsembleSampling(HEADS[head], 5, seed=0, **options)
    # Networks that are trained on such targets may be found far outside their prior, too.
    found = warnings_of(agent, lambda mean, noise: 0.3 * mean + 0.1 * noise)
    (warning,) = (each for each in found if "explores without learning" in str(each.message))
    assert warning.filename == __file__


@pytest.mark.parametrize("head", HEADS)
def test_overflow_warns_once_and_then_no_action_is_chosen(head):
    agent = et.EnsembleSampling(HEADS[head], 5, 0.5, SGD(learning_rate=1e3), seed=0)
    x = np.random.default_rng(0).normal(size=(100, 4))
    with pytest.warns(et.EnsembleWarning, match="diverged") as caught:
        agent.observe(x, np.arange(100) % 3, x[:, 0])
    assert len(caught) == 1
    with pytest.raises(ValueError, match="diverged"):
        agent.act(x[0])


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize(
    ("pay", "options"),
    [
        (noisy, {"noise_std": 3.0}),
        (noisy, {}),
        (lambda mean, noise: 1e6 + 1e-3 * np.exp(2 * noise), {}),
        (lambda mean, noise: 0.0, {}),
        (lambda mean, noise: float(noise > 2.3), {"likelihood": "bernoulli"}),
    ],
    ids=["known noise", "own units", "heavy tail", "constant", "clicks"],
)
def test_a_healthy_run_is_silent(head, pay, options):
    assert not warnings_of(et.EnsembleSampling(HEADS[head], 5, seed=0, **options), pay, 520)


@pytest.mark.parametrize("solver", ["adam", "last-layer"])
def test_a_learning_rate_that_scatters_the_weights_warns(solver):
    agent = et.EnsembleSampling(
        HEADS["mlp"], 5, solver={"kind": solver, "learning_rate": 3}, seed=0
    )
    assert any("outside their prior" in str(w.message) for w in warnings_of(agent, noisy, 260))


@pytest.mark.parametrize("noise_std", [None, 0.1])
@pytest.mark.parametrize("scale", [1.0, 0.001])
def test_members_that_lock_onto_an_arm_without_trying_the_other_warn(scale, noise_std):
    scales = {"prior_scale": scale, "perturbation_scale": scale}
    agent = et.EnsembleSampling(et.LinearHead(0, 2), noise_std=noise_std, seed=0, **scales)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for reward in np.random.default_rng(0).normal(0.5, 0.1, 120):
            agent.observe(None, 0, reward)
    assert ["hardly been tried" in str(each.message) for each in caught] == [True] * (scale < 1)
    assert all(("noise_std" in str(each.message)) == bool(noise_std) for each in caught)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("head", [et.MLPHead(384, 2), et.LinearHead(0, 300)])
def test_the_default_is_silent_on_wide_inputs_and_many_arms(head):
    rng, agent = np.random.default_rng(0), et.EnsembleSampling(head, 10, seed=0)
    for x in rng.normal(size=(12, 50, head.features)):
        decision = agent.act(x)
        agent.update(decision, (decision.action.numpy() % 2 == (x[:, :3].sum(1) > 0)) * 1.0)


@pytest.mark.filterwarnings("ignore::ensemble_torch.EnsembleWarning")
@pytest.mark.parametrize("noise_std", [None, 3.0, 1.0])
def test_the_predictive_coverage_is_nine_in_ten_unless_the_noise_is_wrong(noise_std):
    rng, found = np.random.default_rng(0), []
    for seed in range(8):
        agent = et.EnsembleSampling(HEADS["linear"], noise_std=noise_std, seed=seed)
        for x in rng.normal(size=(20, 64, 4)):
            agent.observe(x, np.zeros(64), noisy(x[:, 0], rng.normal(size=64)))
        found.append(agent.diagnostics()["predictive_coverage"])
    assert (abs(np.mean(found) - 0.9) < 4 * np.std(found, ddof=1) / 8**0.5) == (noise_std != 1)


def test_a_wide_prior_that_is_forgotten_back_to_is_no_search():
    head = et.LinearHead(4, 3, prior_cov=1e4)
    agent = et.EnsembleSampling(head, noise_std=1.0, seed=0, forgetting=0.6)
    assert any("without learning" in str(w.message) for w in warnings_of(agent, noisy))


def messages(agent, days):
    """The warnings while an agent observes each day's (arms, rewards), or those and weights."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for arms, rewards, *weight in days:
            agent.observe(None, arms, rewards, weight=weight[0] if weight else None)
    return [str(each.message) for each in caught]


DRAWS = {
    "normal": lambda rng, mean, n: mean + 0.3 * rng.normal(size=n),
    "clicks": lambda rng, mean, n: rng.random(n) < 0.05 * mean,
    "cauchy": lambda rng, mean, n: 10 * mean + rng.standard_cauchy(n),
    "orders": lambda rng, mean, n: (rng.random(n) < 0.1 * mean) * rng.lognormal(3, 0.7, n),
}


@pytest.mark.parametrize("noise_std", [None, 1.0])
@pytest.mark.parametrize("draw", DRAWS)
def test_an_arm_that_stops_paying_warns_and_a_steady_one_does_not(draw, noise_std, tmp_path):
    rng, agent = (
        np.random.default_rng(0),
        et.EnsembleSampling(et.LinearHead(0, 2), 10, noise_std, seed=0),
    )

    def changes(mean, days):
        found = messages(agent, [([0] * 100, DRAWS[draw](rng, mean, 100)) for _ in range(days)])
        return [message for message in found if "have changed" in message]

    assert not changes(1, 100)
    found = []
    for _ in range(40):  # A learner that is started again for each batch must notice too.
        found += changes(0, 1)
        agent.save(tmp_path / "agent")
        agent = et.load(tmp_path / "agent")
    (message,) = found
    assert 0.0005 < float(message.split("forgetting=")[1].split(",")[0]) < 0.002


def test_poorer_arms_and_forgetting_are_no_change_to_warn_of():
    rng, arms = np.random.default_rng(0), np.repeat([0, 1], 20)[:, None].repeat(300, 1)
    days = [(day, 1 - day + 0.3 * rng.normal(size=300)) for day in arms]
    assert not messages(et.EnsembleSampling(et.LinearHead(0, 2), seed=0), days)
    forgetful = et.EnsembleSampling(et.LinearHead(0, 2), seed=0, forgetting=0.001)
    assert not messages(forgetful, [(0 * day, rewards) for day, rewards in days])


@pytest.mark.parametrize("at_once", [True, False])
def test_daily_counts_of_rare_clicks_are_healthy(at_once):
    clicks = np.random.default_rng(0).binomial(5000, 0.005, (150, 2))
    days = [([0, 0, 1, 1], [1, 0, 1, 0], np.c_[day, 5000 - day].ravel()) for day in clicks]
    days = days if at_once else [row for day in days for row in zip(*day, strict=True)]
    assert not messages(et.EnsembleSampling(et.LinearHead(0, 2), seed=0), days)


@pytest.mark.parametrize("stated", [{}, {"likelihood": "bernoulli"}, {"noise_std": 0.17}])
def test_rows_of_means_warn_unless_their_noise_is_known(stated):
    rates = np.random.default_rng(0).binomial(1000, 0.03, (5, 2)) / 1000
    agent = et.EnsembleSampling(et.LinearHead(0, 2), seed=0, **stated)
    found = messages(agent, [([0, 1], day, 1000) for day in rates])
    assert ["look like means" in message for message in found] == [True] * (not stated)
