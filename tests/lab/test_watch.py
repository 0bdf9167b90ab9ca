"""`et.watch` charts a user's own loop, and changes nothing in it."""

import copy
import subprocess
import sys

import numpy as np
import pytest
import torch
from peek import head_weights
from run_folders import hparams, shown, written

import ensemble_torch as et
from ensemble_torch.lab.tensorboard.board import Board
from ensemble_torch.lab.tensorboard.charts import chart

REWARD = chart("reward")[0]
WEIGHED = "reward", "share/1", "predictive_coverage", "data_loss"


def make(head=et.LinearHead):
    return et.EnsembleSampling(head(3, arms=4), members=5, seed=0)


def loop(agent, steps):
    random, history = np.random.default_rng(0), []
    for x in random.normal(size=(steps, 3)):
        decision = agent.act(x)
        history.append((decision.action, x[decision.action % 3] + random.normal()))
        agent.update(decision, history[-1][1])
    return history


@pytest.mark.parametrize("head", [et.LinearHead, et.MLPHead])
def test_watching_changes_nothing(tmp_path, head):
    plain, watched = make(head), make(head)
    with et.watch(watched, tmp_path):
        assert loop(watched, 55) == loop(plain, 55)
    assert torch.equal(head_weights(watched), head_weights(plain))
    assert not watched.listeners


def test_the_charts_account_for_every_reward(tmp_path):
    agent = make()
    with et.watch(agent, tmp_path):
        actions, rewards = zip(*loop(agent, 57), strict=True)
        agent.observe(np.ones((2, 3)), [3, 3], [5.0, 6.0])
    steps, means = zip(*shown(tmp_path, REWARD), strict=True)
    assert steps[-1] == 59
    assert np.diff(steps, prepend=0) @ means == pytest.approx(sum(rewards) + 11, abs=1e-4)
    counts = np.zeros(4)
    for _, value in written(tmp_path)[chart("actions")[0]]:
        counts[: len(value.histo.bucket)] += value.histo.bucket
    assert counts.tolist() == np.bincount([*actions, 3, 3]).tolist()
    figures = agent.diagnostics()
    for name in ("disagreement", "data_loss", "anchor_loss", "noise_std", "rewards_clipped"):
        assert shown(tmp_path, chart(name)[0])[-1] == (59, pytest.approx(figures[name]))
    assert shown(tmp_path, chart("speed")[0])[-1][1] > 0
    assert hparams(tmp_path)["agent.members"] == 5


def test_any_online_agent_can_be_watched(tmp_path):
    agent = et.OnlineAgent(et.agents.NeuralLinear(), 3, 4, seed=0, draws=5)
    with et.watch(agent, tmp_path):
        loop(agent, 20)
    share = agent.diagnostics()["network_share"]
    assert shown(tmp_path, chart("network_share")[0])[-1] == (20, pytest.approx(share))
    assert hparams(tmp_path)["agent.refreshes"] == 8


def test_the_last_point_is_written_even_after_a_crash(tmp_path):
    program = (
        "import sys, ensemble_torch as et\n"
        "agent = et.EnsembleSampling(et.LinearHead(1, arms=2))\n"
        "et.watch(agent, sys.argv[1])\n"
        "for reward in (1, 2, 6): agent.update(agent.act([1]), reward)\n"
        "raise KeyError\n"
    )
    ended = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True)
    assert ended.stderr.endswith(b"KeyError\n")
    assert shown(tmp_path, REWARD)[-1][0] == 3


def test_a_reloaded_agent_goes_on_from_where_it_was_saved(tmp_path):
    agent, logs = make(), tmp_path / "logs"
    with et.watch(agent, logs):
        loop(agent, 20)
        agent.save(tmp_path / "agent")
        loop(agent, 35)
    saved = [point for point in shown(logs, REWARD) if point[0] <= 20]
    agent = et.load(tmp_path / "agent")
    with et.watch(agent, logs):
        agent.observe([1, 1, 1], 0, 7.0)
    assert saved
    assert shown(logs, REWARD) == [*saved, (21, 7.0)]


def test_a_copy_of_the_agent_is_not_watched(tmp_path):
    agent = make()
    with et.watch(agent, tmp_path):
        loop(copy.deepcopy(agent), 30)
        loop(agent, 1)
    assert [step for step, _ in written(tmp_path)[REWARD]] == [1]


def test_a_full_disk_stops_the_watching_and_not_the_agent(tmp_path, monkeypatch):
    def fail(*arguments, **fields):
        raise OSError("No space left on device")

    agent = make()
    et.watch(agent, tmp_path)
    monkeypatch.setattr(Board, "_write", fail)
    with pytest.warns(RuntimeWarning, match="No space") as caught:
        assert loop(agent, 40) == loop(make(), 40)
    assert len(caught) == 1


def test_a_huge_action_index_makes_a_small_histogram(tmp_path):
    agent = et.EnsembleSampling(et.LinearHead(2))
    with et.watch(agent, tmp_path):
        agent.update(et.Decision(10**12, 1.0, np.ones(2)), 1.0)
    ((_, value),) = written(tmp_path)[chart("actions")[0]]
    assert len(value.histo.bucket) <= 100
    assert value.histo.max >= 10**12


@pytest.mark.parametrize("warm", [False, True])
def test_a_replaced_agent_leaves_no_settings_behind(tmp_path, warm):
    for members in (3, 5):
        agent = et.EnsembleSampling(et.LinearHead(1, 2), members, seed=0)
        if warm:
            agent.observe([0.0], 0, 1.0)
        with et.watch(agent, tmp_path):
            agent.observe([1.0], 1, 0.0)
    assert len(written(tmp_path)["_hparams_/session_start_info"]) == 1
    assert hparams(tmp_path)["agent.members"] == 5


def test_each_arms_share_and_the_members_spread_are_charted(tmp_path):
    agent = et.EnsembleSampling(et.LinearHead(0, ["a/b", "a_b"]), noise_std=1.0, seed=0)
    agent.act()
    with et.watch(agent, tmp_path):
        agent.observe(None, ["a/b"] * 15 + ["a_b"] * 5, np.zeros(20))
    shares = [shown(tmp_path, f"4 actions/share of arm {arm}, a_b") for arm in (0, 1)]
    assert shares == [[(20, 0.75)], [(20, 0.25)]]
    spread = agent.predict().var(0, correction=0).mean().sqrt().item()
    assert shown(tmp_path, chart("spread")[0]) == [(20, pytest.approx(spread))]
    assert shown(tmp_path, chart("predictive_coverage")[0]) == [(20, 1.0)]


@pytest.mark.parametrize("head", [et.LinearHead, et.MLPHead])
def test_a_row_of_weight_w_is_charted_as_w_rows(tmp_path, head):
    agent = et.EnsembleSampling(head(1, 2), noise_std=0.3, seed=0)
    rows = np.zeros((5, 1)), [0, 0, 1, 1, 1], [1, 0, 1, 0, 0]
    with et.watch(agent, tmp_path):
        for _ in range(200):
            agent.observe(*rows, weight=[5, 95, 90, 405, 405])
    last = {name: shown(tmp_path, chart(name)[0])[-1][1] for name in WEIGHED}
    assert last["reward"] == pytest.approx(0.095) and last["share/1"] == pytest.approx(0.9)
    # Only the clicks lie outside the interval. Counted by rows, they would be two in five.
    assert last["predictive_coverage"] == pytest.approx(0.905, abs=3 * (0.095 * 0.905 / 60) ** 0.5)
    assert 1 < last["data_loss"] < 3
    counts = written(tmp_path)[chart("actions")[0]][0][1].histo.bucket
    assert list(counts) == [200, 1800]


def test_the_shares_follow_the_live_arms_and_add_up_to_one(tmp_path):
    agent = et.EnsembleSampling(et.LinearHead(0, 60), noise_std=1.0, seed=0)
    agent.retire_arm(range(30))
    with et.watch(agent, tmp_path):
        agent.observe(None, [29] + [30] * 2 + [48] * 3 + [59] * 4, np.zeros(10))
    shares = {tag: points[0][1].simple_value for tag, points in written(tmp_path).items()}
    shares = {tag.split("of ")[1]: share for tag, share in shares.items() if "share of" in tag}
    played = {"arm 29": 0.1, "arm 30": 0.2, "arm 48": 0.3, "the other arms": 0.4}
    assert shares == pytest.approx({f"arm {arm}": 0 for arm in range(29, 49)} | played)


def test_an_agent_that_is_replaced_by_a_loaded_one_erases_nothing(tmp_path):
    with et.watch(agent := make(), tmp_path / "logs"):
        loop(agent, 20)
    agent.save(tmp_path / "agent")
    with et.watch(make(), tmp_path / "logs"):
        agent = et.load(tmp_path / "agent")
        with et.watch(agent, tmp_path / "logs"):
            loop(agent, 10)
    assert [step for step, _ in shown(tmp_path / "logs", REWARD)] == [10, 20, 30]


def test_watching_a_folder_again_ends_the_earlier_watch(tmp_path):
    et.watch(agent := make(), tmp_path)
    loop(agent, 15)
    with et.watch(agent, tmp_path):
        loop(agent, 20)
    assert [step for step, _ in written(tmp_path)[REWARD]] == [10, 15, 25, 35]
