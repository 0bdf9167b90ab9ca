"""Labelled input means the same in any order, and in any process."""

import copy

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch

import ensemble_torch as et
from ensemble_torch.lab import evaluate


def linear(*shape, **settings):
    return et.EnsembleSampling(et.LinearHead(*shape, **settings), seed=0, exploration_floor=0.5)


def test_a_learner_gives_its_workers_columns_one_order(tmp_path):
    learner, alone = linear(2, context=2), linear(2, context=2)
    workers = [copy.deepcopy(learner) for _ in range(2)]
    items = pd.DataFrame({"price": [1.0, 2.0], "size": [30.0, 40.0]})
    user = pd.Series({"age": 5.0, "visits": 6.0})
    for worker, order in zip(workers, (1, -1), strict=True):
        decision = worker.act(items.iloc[:, ::order], context=user.iloc[::order])
        learner.update(et.Decision.from_json(decision.to_json()), order)
        alone.observe(items, decision.action, order, context=user)
    assert torch.equal(learner.weights, alone.weights)
    learner.save(tmp_path / "agent")
    decision = et.load(tmp_path / "agent").act(items.iloc[:1, ::-1], context=user.iloc[::-1])
    assert decision.x.tolist() == [1, 30, 5, 6]
    with pytest.raises(ValueError, match="the decision's columns are"):
        learner.update(linear(2, context=2).act(items.add_prefix("x"), context=user), 1.0)


def test_a_log_is_scored_in_the_agents_order_of_columns(tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(800, 2)), columns=["p", "q"])
    agent = linear(2, 2).fit(frame, np.arange(800) % 2, frame.p * (np.arange(800) % 2))
    found = []
    for columns in (["p", "q"], ["q", "p"]):
        logger = linear(2, 2)
        logger.exploration_floor = 1.0
        decision = logger.act(frame[columns])
        (tmp_path / "log.jsonl").write_text(decision.to_json(frame.p * decision.action.numpy()))
        found.append(evaluate(tmp_path / "log.jsonl", agent=agent, head="linear").ips)
    assert found[0] == found[1] and found[0].low > 0


@pytest.mark.parametrize("kind", [dict, pd.Series])
def test_a_mask_goes_by_name_even_if_the_names_look_like_positions(kind):
    for mask in ({0: True, 1: False}, {1: False, 0: True}):
        assert linear(0, [1, 0]).probabilities(mask=kind(mask)).tolist() == [0, 1]


def test_masks_in_a_batch_and_of_candidates_go_by_label():
    mask = pd.Series({"c": True, "b": False, "a": False})
    assert linear(1, [*"abc"]).act(np.zeros((2, 1)), [mask, dict(mask)]).arm == ["c", "c"]
    items = pd.DataFrame({"size": [1.0, 2.0, 3.0]}, index=[*"abc"])
    assert linear(1).probabilities(items, mask).tolist() == [0, 0, 1]
    assert linear(1).act([items, items[1:]], [mask, mask[:2]]).action.tolist() == [2, 1]


def test_rewards_follow_their_labels_or_are_questioned():
    x = pd.DataFrame({"size": [1.0, 2.0, 3.0]}, index=[*"abc"])
    arms, rewards = pd.Series([0, 0, 1], x.index), pd.Series([5.0, 6.0, 9.0], x.index)
    expected = linear(1, 2).fit(x, arms, rewards).weights
    assert torch.equal(linear(1, 2).fit(x, arms[::-1], rewards[::-1]).weights, expected)
    with pytest.warns(UserWarning, match="reward has the same index as its rows in another order"):
        linear(1, 2).fit(x.reset_index(drop=True)[::-1], [1, 0, 0], rewards.reset_index(drop=True))

    by_name, by_place = linear(0, ["a", "b"]), linear(0, ["a", "b"])
    slate = by_name.act(top_k=2)
    by_name.update(slate, pd.Series({slate.arm[1]: 7.0, slate.arm[0]: 0.0}))
    by_place.update(by_place.act(top_k=2), [0.0, 7.0])
    assert torch.equal(by_name.weights, by_place.weights)


def test_lists_of_labelled_or_sparse_candidates_are_read():
    agent, item = linear(2), {"price": 1.0, "size": 2.0}
    agent.act([item])
    assert agent.act([[dict(reversed(item.items()))]] * 2).x.tolist() == [[1, 2]] * 2
    assert linear(2).act([scipy.sparse.csr_array([[1, 2]])] * 2).x.tolist() == [[1, 2]] * 2
    assert linear(2, 2).act(scipy.sparse.dok_matrix([[5, 0], [0, 7]])).x.shape == (2, 2)


def test_what_could_be_misread_is_refused():
    with pytest.raises(ValueError, match="for columns, pass a DataFrame"):
        linear(2, 2).act({"age": [40, 50], "income": [1, 2]})
    log = pd.DataFrame({"offer": [1, 1, 2, 3, 0], "paid": 1.0})
    with pytest.raises(ValueError, match="unknown action 0"):
        linear(0, [1, 2, 3, 4]).fit(log, "offer", "paid")


def test_fit_finds_numbered_columns_and_needs_no_others():
    log = pd.DataFrame([["note", 1, 2.0]])
    assert linear(0, 2).fit(log, "1", "2").diagnostics()["rewards/1"] == 1


def test_a_refused_decision_changes_nothing():
    agent = et.OnlineAgent(et.agents.SquareCB(), 2, 3, seed=0)
    untouched = copy.deepcopy(agent)
    with pytest.raises(ValueError, match="takes no offsets"):
        agent.act({"a": 1, "b": 2}, offsets=[0, 1, 0])
    rows = pd.DataFrame(np.eye(2).repeat(10, 0), columns=["p", "q"])
    assert agent.act(rows) == untouched.act(rows)


@pytest.mark.parametrize("columns", ["7", '{"x": ["a", "b"]}', '{"y": []}', '{"x": [1]}'])
def test_a_decision_with_impossible_columns_is_refused(columns):
    text = f'{{"format_version": 1, "action": 0, "probability": 1, "x": [1], "columns": {columns}}}'
    with pytest.raises(ValueError, match="not the labels of its features"):
        et.Decision.from_json(text)
