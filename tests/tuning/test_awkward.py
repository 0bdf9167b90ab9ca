"""Data as services really get it: sorted, heavy-tailed, changing, batched and wide."""

import math

import numpy as np
import pytest
import torch

import ensemble_torch as et
from ensemble_torch.model.tuning.constants import Constants

HEADS = {"linear": et.LinearHead, "mlp": lambda features, arms: et.MLPHead(features, arms, (8,))}
both_heads = pytest.mark.parametrize("head", HEADS.values(), ids=HEADS)


def stream(agent, *columns, size=200):
    for start in range(0, len(columns[0]), size):
        agent.observe(*(column[start : start + size] for column in columns))
    return agent


def play(agent, values, rows, rng, noise=1.0, batch=200):
    """The actions, on arms with these values and no context."""
    actions = []
    for _ in range(rows // batch):
        decision = agent.act(np.empty((batch, 0)))
        actions.append(decision.action.numpy())
        agent.update(decision, np.asarray(values)[actions[-1]] + noise * rng.normal(size=batch))
    return np.concatenate(actions)


def errors(agent, x, truth):
    """The mean predictions' errors, over the members' deviations."""
    members = agent.predict(x).numpy()
    return (members.mean(1) - truth) / members.std(1)


@both_heads
def test_rare_large_orders_are_believed(head):
    rng, rows = np.random.default_rng(0), 8000
    x = rng.normal(size=(rows, 1))
    paid = (rng.random(rows) < 0.002) * rng.normal(500, 50, rows) + rng.random(rows)
    agent = stream(et.EnsembleSampling(head(1, 1), seed=0), x, np.zeros(rows), paid, size=2000)
    # Losing one order of the 16 that are expected would move the mean by a quarter of this error.
    assert abs(agent.predict(x).mean() - paid.mean()) < paid.std() / math.sqrt(rows) / 4
    assert agent.diagnostics()["rewards_clipped"] == 0


@both_heads
def test_fit_does_not_depend_on_the_rows_order(head):
    rng, hour = np.random.default_rng(0), np.linspace(0, 24, 3000)
    x, arm = np.c_[hour, rng.normal(size=3000)], rng.integers(2, size=3000)
    paid, order = arm * (hour - 12) / 7 + 0.5 * rng.normal(size=3000), rng.permutation(3000)
    in_order, shuffled = (
        et.EnsembleSampling(head(2, 2), seed=0).fit(x[rows], arm[rows], paid[rows])
        for rows in (slice(None), order)
    )
    assert torch.equal(in_order.predict(x[::50]), shuffled.predict(x[::50]))
    assert np.abs(errors(in_order, [[1, 0], [23, 0]], [[0, -11 / 7], [0, 11 / 7]])).max() < 5


@both_heads
@pytest.mark.parametrize("kind", ["late", "timestamp"])
def test_scales_follow_a_column_that_grows(head, kind):
    rng, rows = np.random.default_rng(0), 4000
    grown = np.r_[np.zeros(1300), rng.uniform(0, 0.01, 200), rng.random(2500)]
    grown = np.linspace(0, 1, rows) if kind == "timestamp" else grown
    x, arm = 1.7e9 + 50 * grown[:, None], rng.integers(2, size=rows)
    paid = arm * (4 * grown - 2) + 0.5 * rng.normal(size=rows)
    agent = stream(et.EnsembleSampling(head(1, 2), seed=0), x, arm, paid)
    assert np.abs(errors(agent, [[1.7e9 + 10], [1.7e9 + 45]], [[0, -1.2], [0, 1.6]])).max() < 5


@both_heads
def test_a_code_for_missing_that_repeats_does_not_blind_its_column(head, monkeypatch):
    def slope():
        rng = np.random.default_rng(0)
        x = rng.normal(size=(1500, 1))
        paid = x[:, 0] + 0.1 * rng.normal(size=1500)
        x[::100] = 99_999
        agent = stream(et.EnsembleSampling(head(1, 1), seed=0), x, np.zeros(1500), paid)
        return agent.predict([[-1.0], [1.0]]).mean(1).diff(dim=0).item() / 2

    assert slope() > 0.6
    monkeypatch.setattr(et.agents.ES, "_constants", Constants(code_distance=math.inf))
    assert slope() < 0.1


@both_heads
def test_an_effect_that_all_arms_share_is_learned_once(head):
    """The last arm has one row, and the shared effect is fifty times the noise."""
    rng, arm = np.random.default_rng(0), np.r_[np.arange(1023) % 4, 4]
    x = rng.normal(size=(1024, 3))
    agent = stream(
        et.EnsembleSampling(head(3, 5), seed=0), x, arm, 50 * x[:, 0] + rng.normal(size=1024)
    )
    assert np.abs(agent.predict(x[:50]).mean(1)[:, 4].numpy() - 50 * x[:50, 0]).mean() < 2


def test_a_batch_explores_many_arms_about_as_well_as_thompson_sampling():
    def regrets(**settings):
        for seed in range(6):
            rng = np.random.default_rng(seed)
            values = rng.normal(size=150)
            agent = et.EnsembleSampling(et.LinearHead(0, 150), seed=seed, **settings)
            plays, totals, theirs = np.ones(150), np.zeros(150), 0
            for _ in range(8):
                arm = (totals / plays + rng.normal(size=(200, 150)) / plays**0.5).argmax(1)
                np.add.at(plays, arm, 1)
                np.add.at(totals, arm, values[arm] + rng.normal(size=200))
                theirs += (values.max() - values[arm]).sum()
            yield math.log((values.max() - values[play(agent, values, 1600, rng)]).sum() / theirs)

    default, ten = (et.Result(torch.tensor([*regrets(**s)])) for s in ({}, {"members": 10}))
    assert default.regret < math.log(1.5) + 2 * default.regret_se
    assert ten.regret > default.regret + 3 * math.hypot(ten.regret_se, default.regret_se)


def test_a_new_arm_has_a_prior_as_wide_as_the_arms_differ():
    rng, agent = np.random.default_rng(0), et.EnsembleSampling(et.LinearHead(0, 3), 400, seed=0)
    play(agent, [10, 20, 30], 2000, rng)
    agent.add_arm()
    assert 5 < agent.predict()[:, 3].std() < 20
    assert (play(agent, [10, 20, 30, 40], 1000, rng)[-400:] == 3).mean() > 0.9


@pytest.mark.parametrize(
    ("before", "after", "noise"),
    [([10, 20, 30], [40, 20, 30], 1), ([10, 10.2, 10.6], [0.106, 0.102, 0.1], 0.003)],
    ids=["a forgotten arm", "cents to dollars"],
)
def test_with_forgetting_everything_is_forgotten(before, after, noise):
    rng = np.random.default_rng(0)
    agent = et.EnsembleSampling(et.LinearHead(0, 3), seed=0, forgetting=0.005)
    play(agent, before, 2000, rng, batch=50)
    assert (play(agent, after, 3000, rng, noise, batch=50)[-1000:] == 0).mean() > 0.7
    # The errors of about 100 rows count.
    assert agent.diagnostics()["noise_std"] == pytest.approx(noise, rel=4 / math.sqrt(2 * 100))


@both_heads
def test_intervals_cover_the_truth_and_narrowed_members_would_not(head):
    shares = []
    for seed in range(10):
        rng = np.random.default_rng(seed)
        x, arm = rng.normal(size=(600, 4)), rng.integers(2, size=300)
        means = x @ rng.normal(size=(4, 2)) / 2
        agent = et.EnsembleSampling(head(4, 2), seed=seed)
        agent.observe(x[:300], arm, means[range(300), arm] + 0.3 * rng.normal(size=300))
        low, high = (end.numpy() for end in agent.interval(x[300:], 0.9))
        error = np.abs(means[300:] - (low + high) / 2) / ((high - low) / 2)
        shares.append([(error < 1).mean(), (error < agent.diagnostics()["temperature"]).mean()])
    mean, error = np.mean(shares, 0), np.std(shares, 0, ddof=1) / math.sqrt(10)
    # Members that are centred on the posterior's mean make the interval a little wider: 0.93.
    # A network's is wider still, since it cannot know that the truth is linear.
    most = 0.93 if head is HEADS["linear"] else 0.96
    assert 0.9 - 4 * error[0] < mean[0] < most + 4 * error[0] and mean[1] < 0.9 - 4 * error[1]


def test_wide_inputs_reach_the_last_layer_by_their_main_directions(monkeypatch):
    def unexplained():
        rng = np.random.default_rng(0)
        topics = rng.normal(size=(800, 30))
        x = topics @ rng.normal(size=(30, 400)) + 5 * rng.normal(size=(800, 400))
        truth = topics @ rng.normal(size=30) / math.sqrt(30)
        agent = et.EnsembleSampling(et.MLPHead(400, 1, (2,)), seed=0)
        agent.observe(x[:512], np.zeros(512), truth[:512] + 0.3 * rng.normal(size=512))
        return (agent.predict(x[512:]).mean(1)[:, 0].numpy() - truth[512:]) ** 2

    main = unexplained()
    monkeypatch.setattr(et.model.solvers.last_layer, "main_directions", lambda x, start: start)
    gain = unexplained() - main
    assert gain.mean() > 4 * gain.std() / math.sqrt(len(gain))


def test_an_early_prize_that_is_later_clipped_does_not_end_the_search_for_more():
    rng, chances, arms = np.random.default_rng(0), [], np.arange(256) % 32 == 1
    for first in (1.0, 50.0):
        agent = et.EnsembleSampling(et.LinearHead(2, 2), 400, seed=0)
        rewards = 1.2 - 0.2 * arms + 0.01 * rng.normal(size=256)
        rewards[1] = first
        stream(agent, rng.normal(size=(256, 2)), arms.astype(int), rewards, size=8)
        chances.append(agent.probabilities(rng.normal(size=(50, 2)))[:, 1].mean())
    assert chances[1] > chances[0] / 2 > 0.02


def test_an_arm_that_always_pays_the_same_says_nothing_of_the_others_slopes(monkeypatch):
    """The other arm pays 5 or −35 by the first input's sign, and has been tried six times."""

    def hoped_for_effect():
        x = np.random.default_rng(0).choice([-1.0, 1.0], (512, 24))
        arm = np.isin(range(512), [3, 8, 13, 20, 25, 30]).astype(int)
        agent = et.EnsembleSampling(et.LinearHead(24, 2), 200, seed=0)
        stream(agent, x, arm, arm * (20 * x[:, 0] - 15), size=128)
        good, bad = agent.predict(np.outer([1, -1], np.eye(24)[0]))[..., 1]
        return float((good - bad).quantile(0.9))

    with_room = hoped_for_effect()
    monkeypatch.setattr(et.agents.ES, "_constants", Constants(unexplained=0.0))
    assert with_room > 5 > 2 > hoped_for_effect()


def test_rewards_that_keep_falling_leave_the_ranking_alone():
    agent, rng = et.EnsembleSampling(et.LinearHead(1, 2), seed=0), np.random.default_rng(0)
    x, arm = np.linspace(0, 3, 256)[:, None], np.arange(256) % 2
    agent.fit(x, arm, -x[:, 0] - 0.5 * arm + rng.normal(0, 0.1, 256))
    assert agent.predict([4.0]).max() < agent._model.loss.settings.history.record.low.min()
    assert agent.probabilities([4.0]).tolist() == [1, 0]


class Folded(et.environments.Environment):
    """Each arm pays an input's absolute value, of which a line fits either half exactly."""

    task, noise_std = et.Task(features=3, actions=3), 0.1

    def next_round(self):
        x = self.random.normal(self.runs, 3)
        return et.environments.Round(x, x.abs())


def test_few_runs_learn_only_the_half_of_a_fold_that_they_saw_first():
    curve = et.simulate(Folded(), et.agents.ES(head="mlp"), 512, 16).curve.set_index("step")
    late = curve.iloc[-1].regret - curve.loc[384:].iloc[0].regret
    # A run in which one arm has only one half loses about 13 in those steps.
    assert late < 13 / 4


def test_an_untried_arm_is_tried_though_the_prior_puts_it_far_behind():
    rng, agent = np.random.default_rng(0), et.EnsembleSampling(et.LinearHead(0, 40), 400, seed=0)
    values, arm = np.r_[rng.normal(size=38), 4], np.arange(2048) % 39
    agent.fit(np.empty((2048, 0)), arm, values[arm] + rng.normal(size=2048))
    members = agent.predict()
    assert (members.argmax(1) == 39).double().mean() < 0.01 < 0.03 < agent.probabilities()[39]
