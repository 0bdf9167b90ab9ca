"""The agent in a program: choices, their probabilities, and bad input."""

import json
import random
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from peek import head_weights

import ensemble_torch as et

FEATURES, ACTIONS = 5, 4


@pytest.fixture(params=[et.LinearHead, et.MLPHead])
def head_class(request):
    return request.param


@pytest.fixture(params=[None, ACTIONS], ids=["candidates", "arms"])
def make(request, head_class):
    def build(**options):
        return et.EnsembleSampling(head_class(FEATURES, request.param), 7, seed=1, **options)

    return build


def draw_x(agent, *batch, seed=0):
    shape = (FEATURES,) if agent.arms else (ACTIONS, FEATURES)
    return np.random.default_rng(seed).normal(size=batch + shape)


def play(agent, steps, seed=1):
    actions = []
    for x in draw_x(agent, steps, seed=seed):
        decision = agent.act(x)
        agent.update(decision, x.sum() * decision.action)
        actions.append(decision.action)
    return actions


def agrees(actions, law):
    """Whether the frequencies are within four standard errors of the law."""
    law, shares = np.asarray(law), np.bincount(actions, minlength=len(law)) / len(actions)
    return (np.abs(shares - law) <= 4 * np.sqrt(law * (1 - law) / len(actions)) + 1e-12).all()


@pytest.mark.parametrize("options", [{}, {"exploration_floor": 0.3}])
@pytest.mark.parametrize("mask", [None, [True, False, True, True]])
def test_probabilities_are_the_frequencies(make, options, mask):
    agent = make(**options)
    play(agent, 6)
    x = draw_x(agent)
    law = agent.probabilities(x, mask)
    assert law.min() >= 0 and law.sum() == pytest.approx(1)
    batch = agent.act(np.stack([x] * 4000), mask)
    assert agrees(batch.action, law) and not agrees(batch.action, law.roll(1))
    torch.testing.assert_close(batch.probability, law[batch.action])
    singles = [agent.act(x, mask) for _ in range(400)]
    assert agrees([d.action for d in singles], law)
    assert all(d.probability == pytest.approx(law[d.action].item()) for d in singles)


def test_identical_actions_share_evenly(head_class):
    agent = et.EnsembleSampling(head_class(FEATURES), noise_std=0.5, seed=0)
    x = np.tile(np.arange(FEATURES) - 1.3, (4, 1))
    decisions = [agent.act(x) for _ in range(2000)]
    assert agrees([d.action for d in decisions], [0.25] * 4)
    assert {d.probability for d in decisions} == {0.25}


@pytest.mark.parametrize("members", [1, 10])
def test_equal_candidates_get_equal_scores(head_class, members):
    agent = et.EnsembleSampling(head_class(37), members, noise_std=2.0, seed=0)
    for count in range(2, 40):
        x = np.random.default_rng(count).normal(size=(count, 37))
        x[-1] = x[0]
        scores = agent.predict(x)
        assert torch.equal(scores[:, 0], scores[:, -1])


def test_top_k_probabilities_are_each_places_frequencies(head_class):
    agent = et.EnsembleSampling(head_class(FEATURES), 3, 0.5, seed=0, exploration_floor=0.2)
    x = np.random.default_rng(0).normal(size=(3, FEATURES))[[0, 1, 1, 2, 2]]
    decision = agent.act(np.stack([x] * 6000), mask=[1, 1, 1, 1, 0], top_k=3)
    assert decision.action.shape == (6000, 3) and (decision.action != 4).all()
    assert all(len(set(row)) == 3 for row in decision.action.tolist())
    for actions, chances in zip(decision.action.T, decision.probability.T, strict=True):
        assert agrees(actions, torch.zeros(5).double().scatter(0, actions, chances))


def test_large_mean_rewards_are_ranked(head_class):
    agent = et.EnsembleSampling(head_class(2, arms=3), seed=0)
    arms = np.arange(90) % 3
    agent.observe(np.ones((90, 2)), arms, np.array([1000.0, 2000.0, 1500.0])[arms])
    assert agent.act([1, 1], top_k=3, exploit=True).action.tolist() == [1, 2, 0]
    assert agent.predict([1, 1]).mean(0).tolist() == pytest.approx([1000, 2000, 1500], abs=100)


def test_looking_does_not_change_a_run(make):
    quiet, watched = make(), make()
    for seed in range(40):
        x = draw_x(watched, seed=seed)
        watched.predict(x), watched.probabilities(x), watched.diagnostics()
        watched.act(x, exploit=True)
        assert play(quiet, 1, seed) == play(watched, 1, seed)
    assert torch.equal(head_weights(quiet), head_weights(watched))


def test_global_random_state_is_left_alone(make):
    def state():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = state()
    play(make(), 40)
    assert state() == before


@pytest.mark.parametrize("size", [2, ACTIONS, 6])
def test_each_row_of_a_batch_behaves_as_it_would_alone(make, size):
    together, alone = make(), make()
    for seed in range(3):
        x, rewards = draw_x(alone, size, seed=seed), np.arange(size) * 1.5
        batch, singles = together.act(x), [alone.act(row) for row in x]
        assert batch.action.tolist() == [d.action for d in singles]
        together.update(batch, rewards)
        for decision, reward in zip(singles, rewards, strict=True):
            alone.update(decision, reward)
        torch.testing.assert_close(together.predict(x), alone.predict(x), rtol=0, atol=1e-3)


def test_bad_input_is_refused_and_changes_nothing(make):
    agent, twin = make(), make()
    play(agent, 5), play(twin, 5)
    x = draw_x(agent, 3)
    decision = agent.act(x)
    twin.act(x)
    for message, call in [
        ("finite", lambda: agent.update(decision, [1.0, 2.0, np.nan])),
        ("shape", lambda: agent.update(decision, [1.0, 2.0])),
        ("shape", lambda: agent.update(decision, 1.0)),
        ("real numbers", lambda: agent.update(decision[0], "1")),
        ("finite", lambda: agent.update(decision[0], None)),
        ("finite", lambda: agent.update(decision[0], 1e200)),
        ("Decision", lambda: agent.update(2, 1.0)),
        ("need noise_std", lambda: agent.update(decision[0], 1.0, np.zeros(7))),
        ("shape", lambda: agent.act(x[..., :-1])),
        ("finite", lambda: agent.act(x * np.inf)),
        ("real numbers", lambda: agent.act(x * 1j)),
        ("every action", lambda: agent.act(x, mask=[False] * ACTIONS)),
        ("mask must", lambda: agent.act(x, mask=[0, 2, 3, 1])),
        ("top_k", lambda: agent.act(x, top_k=ACTIONS + 1)),
        ("whole number", lambda: agent.observe(x, [0, 1, ACTIONS], [1, 2, 3])),
        ("whole number", lambda: agent.observe(x[0], -1, 1)),
        ("whole number", lambda: agent.observe(x[0], 0.5, 1)),
        ("one for each", lambda: agent.observe(x, [0, 1], [1, 2])),
        ("finite", lambda: agent.fit(x, [0, 1, 2], [1, 2, np.inf])),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert play(agent, 5) == play(twin, 5)
    assert torch.equal(head_weights(agent), head_weights(twin))


@pytest.mark.parametrize(
    ("head", "options"),
    [
        ({"prior_cov": 0}, {"noise_std": 1}),
        ({"prior_cov": [1, 0]}, {"noise_std": 1}),
        ({"prior_cov": [[1, 2], [2, 1]]}, {"noise_std": 1}),
        ({"prior_cov": [[2, 2], [2, 2]]}, {"noise_std": 1}),
        ({"prior_cov": [[2, 1], [0, 2]]}, {"noise_std": 1}),
        ({"prior_mean": [1, 2, 3, 4]}, {"noise_std": 1}),
        ({"prior_cov": 2.0}, {}),
        ({}, {"noise_std": 0}),
        ({}, {"noise_std": float("nan")}),
        ({}, {"members": 0}),
        ({}, {"solver": "lbfgs"}),
        ({}, {"dtype": torch.int64}),
        ({}, {"device": "tpu"}),
        ({}, {"forgetting": 1}),
        ({}, {"exploration_floor": 2}),
        ({}, {"anchors": np.zeros((3, 2))}),
        ({}, {"likelihood": "bernoulli", "solver": "closed-form"}),
    ],
)
def test_bad_settings_are_refused_at_once(head_class, head, options):
    with pytest.raises(ValueError):
        et.EnsembleSampling(head_class(2, **head), **options)


@pytest.mark.parametrize(
    "convert",
    [np.ndarray.tolist, lambda a: a.astype(np.int8), lambda a: torch.tensor(a).bfloat16()],
)
@pytest.mark.parametrize("batch", [(), (3,)])
def test_any_numeric_input_round_trips(make, convert, batch):
    agent, twin = make(), make()
    x, reward = (3 * draw_x(agent, *batch)).round(), np.full(batch, 2.0)
    agent.update(agent.act(convert(x)), convert(reward))
    twin.update(twin.act(x), reward)
    assert torch.equal(agent.predict(convert(x)), twin.predict(x))


@pytest.mark.parametrize(("batch", "top_k"), [((), None), ((3,), None), ((), 2), ((3,), 2)])
def test_a_decision_is_a_self_contained_value(make, batch, top_k):
    agent, elsewhere = make(), make()
    x = draw_x(agent, *batch)
    decision = agent.act(x, top_k=top_k)
    text = decision.to_json()
    x *= 0
    assert et.Decision.from_json(text) == decision
    reward = np.full(np.shape(decision.action), 2.0)
    agent.update(decision, reward)
    elsewhere.update(et.Decision.from_json(text), reward)
    assert torch.equal(head_weights(agent), head_weights(elsewhere))


@pytest.mark.parametrize("change", [{"format_version": 2}, {"action": 0.5}, {"x": 1}, {"x": "a"}])
def test_a_broken_decision_is_refused(change):
    fields = {"format_version": 1, "action": 1, "probability": 0.5, "x": [1.0, 2.0]}
    assert et.Decision.from_json(json.dumps(fields)).action == 1
    with pytest.raises(ValueError, match="not a decision"):
        et.Decision.from_json(json.dumps(fields | change))


@pytest.mark.parametrize("options", [{}, {"forgetting": 0.001}])
def test_a_new_arm_starts_at_its_prior_and_gets_explored(head_class, options):
    agent = et.EnsembleSampling(head_class(FEATURES, arms=2), seed=0, **options)
    rng = np.random.default_rng(0)

    def run(steps):
        for x in rng.normal(size=(steps, FEATURES)):
            decision = agent.act(x)
            agent.update(decision, [0.2, 0.8, 1.2][decision.action] + 0.1 * rng.normal())
            yield decision.action

    list(run(400))
    x = rng.normal(size=FEATURES)
    before = agent.predict(x)
    assert agent.add_arm() == 2
    after = agent.predict(x)
    torch.testing.assert_close(after[:, :2], before)
    assert after[:, 2].std() > 3 * after[:, 1].std()
    assert list(run(500))[-100:].count(2) > 80
    late = agent.act(x, mask=[0, 0, 1])
    agent.retire_arm(2)
    agent.update(late, 1.2)
    assert 2 not in run(30) and agent.probabilities(x)[2] == 0
    assert agent.add_arm() == 3


def test_acting_without_feedback_uses_flat_memory(make):
    agent = make()
    x = draw_x(agent)
    agent.act(x)
    tracemalloc.start()
    for _ in range(1000):
        agent.act(x)
    grown, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert grown < 30_000


def test_fit_from_a_frame_trains_to_convergence(head_class):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"age": rng.normal(40, 10, 600), "arm": rng.integers(3, size=600)})
    frame["paid"] = (frame["age"] - 40) * (frame["arm"] - 1) + 100
    agent = et.EnsembleSampling(head_class(1, arms=3), seed=0).fit(frame, "arm", "paid")
    assert agent.predict([50]).mean(0).tolist() == pytest.approx([90, 100, 110], abs=2)


def test_a_named_column_of_numbers_holds_the_arms_names():
    frame = pd.DataFrame({"age": np.arange(60.0) % 7, "arm": [1, 2] * 30})
    encoding = et.TableEncoding.fit(frame, ignore=["arm"], arms=[1, 2, 3])
    agent = et.EnsembleSampling(et.LinearHead(1, arms=3), seed=0, encoding=encoding)
    agent.fit(frame, "arm", 10.0 * frame["arm"])
    assert agent.predict({"age": 3}).mean(0)[:2].tolist() == pytest.approx([10, 20], abs=0.5)


@pytest.mark.parametrize("floor", [0.0, 0.3])
def test_one_choice_is_that_of_a_batch_of_one(make, floor):
    """The first choices are ties, and so are those between equal candidates."""
    single, batched = make(exploration_floor=floor), make(exploration_floor=floor)
    for step, x in enumerate(draw_x(single, 30)):
        x[1], mask = x[step % 2], [True, True, step % 3 > 0, True]
        one, other = single.act(x, mask), batched.act(x[None], mask)[0]
        assert (one.action, one.member, one.x.tolist()) == (other.action, other.member, [*other.x])
        assert one.probability == pytest.approx(other.probability)
        for agent in (single, batched):
            agent.update(one, x.sum())
