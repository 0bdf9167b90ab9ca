"""Without `noise_std`: the measured noise, robust scales, and the draws made afresh."""

import math

import numpy as np
import pytest
import torch

import ensemble_torch as et
from ensemble_torch.agents import ES
from ensemble_torch.environments import Environment, Round, Wheel
from ensemble_torch.model.tuning import record
from ensemble_torch.model.tuning.constants import Constants

HEADS = {
    "linear": (et.LinearHead(3, 2), None),
    "last layer": (et.MLPHead(3, 2, (16,)), None),
    "adam": (et.MLPHead(3, 2, (16,)), "adam"),
}
every_head = pytest.mark.parametrize("name", HEADS)
PROBE = np.array([[1.0, 0.0, 0.0], [-1.0, 0.0, 0.0]])


def make(name, **options):
    head, solver = HEADS[name]
    return et.EnsembleSampling(head, solver=solver, seed=0, **options)


def log(rows, noise_std=0.5, seed=0):
    """Arm 0 pays x₀ and arm 1 pays −x₀."""
    rng = np.random.default_rng(seed)
    x, arms = rng.normal(size=(rows, 3)), np.arange(rows) % 2
    return x, arms, (1 - 2 * arms) * x[:, 0] + noise_std * rng.normal(size=rows)


def has_learned(agent, probe=PROBE):
    found = agent.predict(probe).mean(1).flatten()
    return found.tolist() == pytest.approx([1, -1, -1, 1], abs=0.35)


@every_head
@pytest.mark.parametrize("noise_std", [0.5, 20.0])
def test_the_noise_is_measured(name, noise_std):
    agent, rows = make(name), 1024
    agent.observe(*log(rows, noise_std))
    # The fading sums are worth about half the rows. A network's own errors add to the noise.
    error = 4 / math.sqrt(rows)
    most = 1 + error + (0.3 if name == "adam" else 0.05)
    assert 1 - error < agent.diagnostics()["noise_std"] / noise_std < most


def test_errors_are_those_on_rows_not_yet_learned():
    """With more features than rows, a network's errors on its own rows say nothing."""
    rng = np.random.default_rng(0)
    agent = et.EnsembleSampling(et.MLPHead(200, 1), seed=0)
    x, paid = rng.normal(size=(128, 200)), rng.normal(size=128)
    agent.fit(x, np.zeros(128), paid)
    own_errors = agent.predict(x).mean(1)[:, 0].numpy() - paid
    assert agent.diagnostics()["noise_std"] > 2 * own_errors.std()


def test_the_sum_of_errors_is_that_of_one_row_at_a_time():
    agent, (x, arms, paid) = make("linear", prior_scale=0, perturbation_scale=0), log(320)
    agent.observe(x[:256], arms[:256], paid[:256])
    model, expected = agent._model, np.zeros(2)
    faded = model.loss.settings.history.record.errors * (256 / 320) ** Constants.recency
    for row, arm, reward in zip(x[256:], arms[256:], paid[256:], strict=True):
        spread = (
            model.acting.embed(torch.tensor(row)[None, None])
            @ model.solver.layers.recursion.root[:, arm]
        )
        doubt = (spread.square().sum() / model.loss.likelihood.std[0, arm] ** 2).item()
        expected[arm] += (reward - agent.predict(row)[0, arm].item()) ** 2 / (1 + doubt)
        agent.observe(row, arm, reward)  # Row 320 is the next refit.
    assert (model.loss.settings.history.record.errors - faded)[0].tolist() == pytest.approx(
        expected
    )


@every_head
@pytest.mark.parametrize("place", [0, 100, 1050])
def test_one_wild_reward_is_clipped(name, place):
    agent, (x, arms, paid) = make(name), log(1280)
    paid[place] = 1e9
    agent.observe(x, arms, paid)
    assert has_learned(agent)
    assert agent.diagnostics()["rewards_clipped"] == 1 and agent.diagnostics()["noise_std"] < 1


@every_head
@pytest.mark.parametrize("place", [0, 1050])
def test_a_sentinel_does_not_blind_a_column(name, place):
    agent, (x, arms, paid) = make(name), log(1152)
    x[place, 0] = 99_999
    agent.observe(x, arms, paid)
    assert has_learned(agent)
    assert agent.predict([50.0, 0, 0]).std(0)[0] > 2 * agent.predict([10.0, 0, 0]).std(0)[0]


def test_a_rare_category_counts_no_more_than_a_common_one():
    """Divided by its deviation, the rare column would be five times the other's size."""
    agent, rows = make("linear"), np.arange(256)
    agent.observe(np.c_[rows % 100 == 0, rows % 2, 0 * rows], rows // 2 % 2, np.sin(rows))
    change = agent._model.acting.embed(torch.eye(3).double()[None]).diff(dim=1)[0, 0]
    assert change[:2].tolist() == pytest.approx([-1, 1])


def test_it_relies_on_the_network_only_where_that_predicts_better():
    x, arms, linear = log(1024)
    shares = []
    for paid in (linear, np.abs(x[:, 1]) * 3 + linear):
        agent = make("last layer")
        agent.observe(x, arms, paid)
        shares.append(agent.diagnostics()["network_share"])
    assert shares[0] < 0.5 < shares[1]


def test_fit_on_logged_clicks_does_not_learn_their_noise():
    def errors(seed):
        rng = np.random.default_rng(seed)
        x, arms = np.c_[rng.integers(2, size=3000), rng.normal(size=(3000, 9))], np.arange(3000) % 2
        rates = np.where(x[:, :1] == [0, 1], 0.1, 0.03)
        clicks = rng.random(3000) < rates[range(3000), arms]
        agent = et.EnsembleSampling(et.MLPHead(10, 2), seed=seed).fit(x, arms, clicks)
        return np.sqrt(np.square(agent.predict(x).mean(1).numpy() - rates).mean()) / rates.std()

    ratios = np.array([errors(seed) for seed in range(6)])
    assert ratios.mean() + 4 * ratios.std(ddof=1) / 6**0.5 < 1


def test_the_members_mean_is_the_posteriors_and_they_are_drawn_afresh():
    agent, still = make("linear"), make("linear", prior_scale=0, perturbation_scale=0)
    for each in (agent, still):
        each.observe(*log(78))
    torch.testing.assert_close(
        agent.predict(PROBE).mean(1), still.predict(PROBE)[:, 0], atol=1e-5, rtol=0
    )
    before = agent.anchors
    agent.observe(*log(1))
    assert torch.equal(agent.anchors, before)
    agent.observe(*log(1))  # Row 80 is a refit.
    assert (agent.anchors[:, -2:] != before[:, -2:]).all()


def test_act_plays_the_members_at_the_temperature_and_predict_does_not():
    x, arms, paid = log(40)
    agents = {t: make("last layer", temperature=t, members=200) for t in (0, 0.3, 1, None)}
    for agent in agents.values():
        agent.observe(x, arms, paid)
    members = agents[1].predict(0.1 * x)
    for temperature, agent in agents.items():
        assert torch.equal(agent.predict(0.1 * x), members)
        reported = agent.diagnostics()["temperature"]  # Both arms have had their even share.
        assert reported == temperature or (temperature is None and 0.2 < reported < 0.7)
        scores = members.mean(1, True) + reported * (members - members.mean(1, True))
        gap = agent.probabilities(0.1 * x)[:, 1] - scores.argmax(2).double().mean(1)
        assert gap.abs().max() < (0.02 if temperature is None else 1e-9)  # A rare row gets more.
    assert not torch.equal(agents[0.3].probabilities(0.1 * x), agents[1].probabilities(0.1 * x))


def test_the_temperature_is_1_with_noise_std_and_a_first_batch_is_spread_evenly():
    known = make("linear", noise_std=0.5)
    known.observe(*log(3))
    assert known.diagnostics()["temperature"] == 1
    assert make("last layer").probabilities(PROBE).flatten().tolist() == [0.5] * 4


@pytest.mark.parametrize(
    "agent",
    [
        lambda **s: et.agents.LinearTS(**s),
        lambda **s: et.agents.NeuralLinear(head="linear", solver={"batch_size": 1}, **s),
        lambda **s: et.agents.Laplace(head="linear", solver="closed-form", diagonal=False, **s),
        lambda **s: et.agents.PHE(warm_up=0, **s),
    ],
    ids=["ts", "neural-linear", "laplace", "phe"],
)
@pytest.mark.parametrize("temperature", [1, 0.5])
def test_exact_baselines_are_as_wide_as_the_posterior_times_the_temperature(agent, temperature):
    (x, _, paid), draws = log(512), 4000
    online = et.OnlineAgent(agent(temperature=temperature), 3, 1, seed=0)
    online.observe(x, np.zeros(512), paid)
    design, probe = np.c_[x, np.ones(512)], np.array([1.0, 2.0, 0.0, 1.0])
    exact = online.diagnostics()["noise_std"] * np.sqrt(
        probe @ np.linalg.inv(design.T @ design) @ probe
    )
    scores = online._agent.score_samples(
        torch.tensor(probe[None, :3]), et.Streams(0).open("x"), draws
    )
    found = scores.std().item()
    # The prior, and rows that were scaled before the last refit, narrow it by up to 5%.
    assert found / temperature == pytest.approx(exact, rel=0.05 + 4 / math.sqrt(2 * draws))


def test_linucbs_alpha_counts_posterior_deviations():
    def score(alpha):
        online = et.OnlineAgent(et.agents.LinUCB(alpha), 0, 1)
        online.observe(np.empty((512, 0)), np.zeros(512), log(512)[2])
        scores = online._agent.scores(torch.empty(1, 0, dtype=torch.float64))
        return scores.item(), online.diagnostics()["noise_std"]

    (mean, noise), (upper, _) = score(0), score(2)
    assert upper - mean == pytest.approx(2 * noise / math.sqrt(512), rel=0.01)


def test_an_interval_is_students_and_for_clicks_lies_between_0_and_1():
    (x, arms, paid), agent, clicks = log(30), make("linear"), make("linear", likelihood="bernoulli")
    agent.observe(x, arms, paid)
    members, (low, high) = agent.predict(x[0]), agent.interval(x[0], 0.8)
    half = 1.383 * math.sqrt(1.1) * members.std(0)  # The table's quantile for 9 degrees of freedom.
    torch.testing.assert_close(
        torch.stack([low + half, high - half]), members.mean(0).expand(2, -1), rtol=0, atol=1e-3
    )
    clicks.observe(x, arms, 0 * paid)
    low, high = clicks.interval(x, 0.999)
    assert low.shape == (30, 2) and ((low > 0) & (low < high) & (high < 1)).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: make("last layer", networks=0), "networks must be a whole number"),
        (lambda: make("last layer", members=3, networks=4), "at most members"),
        (lambda: make("adam", networks=2), "only the .last-layer. solver"),
        (lambda: make("linear", temperature=-1), "temperature must be"),
        (lambda: make("linear", temperature="hot"), 'a number or "auto"'),
        (lambda: et.agents.LinUCB(temperature=0.5), "takes no temperature"),
        (lambda: make("linear").interval(PROBE, 1), "level between 0 and 1"),
        (lambda: make("linear", members=1).interval(PROBE), "two members"),
    ],
)
def test_settings_that_cannot_hold_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


class SteadyOrBetter(Environment):
    """Arm 0 always pays 0, and arm 1 pays 0.5 on average with much noise."""

    task = et.Task(features=1, actions=2)

    def next_round(self):
        means = torch.tensor([0.0, 0.5], dtype=torch.float64).expand(self.runs, -1)
        return Round(means.new_ones(self.runs, 1), means)

    def reward(self, action, mean):
        return mean + 3 * action * self.random.normal(self.runs)


def pooled_noise(found, *others, find_noise=record.find_noise):
    pooled, own = find_noise(found, *others)
    return pooled, pooled.expand_as(own)


@pytest.mark.parametrize(
    ("environment", "head", "steps", "runs", "mechanism"),
    [
        (
            Wheel(0.9),
            "linear",
            1000,
            64,
            (ES, "_constants", Constants(rare_weight=0, chance_noise=math.inf)),
        ),
        (SteadyOrBetter(), "linear", 1000, 400, (record, "find_noise", pooled_noise)),
    ],
    ids=["rare prizes", "each arm's noise"],
)
def test_each_guard_against_locking_on_lowers_regret(
    environment, head, steps, runs, mechanism, monkeypatch
):
    monkeypatch.setattr(ES, "_constants", Constants(chance_noise=math.inf))  # A guard of its own.
    held = et.simulate(environment, ES(head=head), steps, runs).regrets
    monkeypatch.setattr(*mechanism)
    gain = et.Result(et.simulate(environment, ES(head=head), steps, runs).regrets - held)
    assert gain.regret > 3 * gain.regret_se


MODES = {
    "paper": (et.LinearHead(3, 2), {"noise_std": 0.5}),
    "measured": (et.LinearHead(3, 2), {}),
    "clicks": (et.LinearHead(3, 2), {"likelihood": "bernoulli"}),
    "last layer": (et.MLPHead(3, 2, (16,)), {}),
    "adam": (et.MLPHead(3, 2, (16,)), {"solver": "adam"}),
    "adam with noise_std": (et.MLPHead(3, 2, (16,)), {"noise_std": 0.3}),
    "adam on clicks": (et.MLPHead(3, 2, (16,)), {"solver": "adam", "likelihood": "bernoulli"}),
}


@pytest.mark.parametrize("mode", MODES)
def test_the_scales_multiply_the_members_deviations(mode):
    def predictions(prior_scale, perturbation_scale):
        head, options = MODES[mode]
        scales = {"prior_scale": prior_scale, "perturbation_scale": perturbation_scale}
        agent = et.EnsembleSampling(head, seed=0, **options, **scales)
        x, arms, paid = log(200)
        agent.observe(x, arms, paid > 0)
        return agent.predict(PROBE)

    neither, both = predictions(0, 0), predictions(1, 1)
    assert neither.std(1).max() < 1e-5
    assert neither[0, 0, 0] - neither[0, 0, 1] > 0.4  # It still learns.
    assert min(predictions(1, 0).std(1).min(), predictions(0, 1).std(1).min()) > 1e-5
    if mode in ("paper", "measured"):  # A member is linear in its draws.
        torch.testing.assert_close(
            predictions(2, 2) - neither, 2 * (both - neither), atol=1e-5, rtol=0
        )


def test_a_perturbation_law_is_a_function():
    def constant(random, shape):
        return torch.arange(3.0).expand(shape)

    agent = et.EnsembleSampling(et.LinearHead(1), 3, 2.0, perturbation=constant, prior_scale=0)
    agent.observe([[2.0]], 0, 1.0)
    assert agent.perturbations.tolist() == [[0, 2, 4]]
    assert agent.weights.flatten().tolist() == pytest.approx([0.25, 0.75, 1.25])
    broken = et.EnsembleSampling(et.LinearHead(1), perturbation=lambda random, shape: torch.ones(2))
    with pytest.raises(ValueError, match="must return finite numbers of shape"):
        broken.observe([[2.0]], 0, 1.0)


@pytest.mark.parametrize("name", ["linear", "last layer"])
def test_rewards_whose_squares_underflow_do_no_harm(name):
    agent, (x, arms, paid) = make(name), log(300)
    agent.observe(x[:3], arms[:3], 1e-170 * paid[:3])
    agent.observe(x, arms, paid)
    assert has_learned(agent)


def test_a_rate_that_suits_sgd_stays_stable_as_the_measured_noise_falls():
    agent = et.EnsembleSampling(et.LinearHead(3, 2), solver=et.solvers.SGD(0.003), seed=0)
    agent.observe(*log(800, noise_std=0))
    assert has_learned(agent) and agent.diagnostics()["noise_std"] < 0.1


@pytest.mark.parametrize("head", [et.LinearHead, et.MLPHead])
@pytest.mark.parametrize("features", [10, 400])
def test_sgd_learns_at_its_default_rate(head, features):
    x = np.random.default_rng(0).normal(size=(200, features))
    paid = np.sign(x[:, 0])
    agent = et.EnsembleSampling(head(features, 1), solver="sgd", seed=0)
    agent.observe(x, np.zeros(200, int), paid)
    assert np.mean((agent.predict(x).mean(1)[:, 0].numpy() - paid) ** 2) < paid.var() / 2
