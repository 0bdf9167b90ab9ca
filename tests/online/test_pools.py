"""Lists with a member for each place, and pools that are too large to copy."""

import tracemalloc
from collections import Counter

import numpy as np
import pytest
import torch

import ensemble_torch as et
from ensemble_torch.agents import choice
from ensemble_torch.online import chooser

SCORES = [[3.0, 2, 1, 0], [3, 0, 0, 1], [0, 1, 2, 3]]


def voters(**settings):
    """Its three members give the four candidates of `torch.eye(4)` these scores."""
    return et.EnsembleSampling(et.LinearHead(4), 3, 1.0, seed=0, anchors=SCORES, **settings)


def test_each_place_goes_to_its_members_best_free_candidate():
    decision = voters().act(torch.eye(4).expand(200, 4, 4), top_k=3, member="each")
    assert len({tuple(row) for row in decision.member.tolist()}) > 20
    for actions, members in zip(decision.action.tolist(), decision.member.tolist(), strict=True):
        for place, (action, member) in enumerate(zip(actions, members, strict=True)):
            free = set(range(4)) - set(actions[:place])
            assert action in free and SCORES[member][action] == max(SCORES[member][a] for a in free)


def largest_miscount(floor, mask):
    """In standard errors, of any list's count from the product of its probabilities."""
    rows, pool = 3000, torch.eye(4).expand(3000, 4, 4)
    decision = voters(exploration_floor=floor).act(pool, mask, top_k=2, member="each")
    lists = [*map(tuple, decision.action.tolist())]
    chances = dict(zip(lists, decision.probability.prod(1).tolist(), strict=True))
    assert mask is None or not any(0 in each for each in lists)
    gaps = (
        abs(n - rows * chances[each]) / (rows * chances[each]) ** 0.5
        for each, n in Counter(lists).items()
    )
    return max(gaps), sum(chances.values())


@pytest.mark.parametrize("floor", [0, 0.3])
@pytest.mark.parametrize("mask", [None, [0, 1, 1, 1]])
def test_the_product_of_the_probabilities_is_the_lists_chance(floor, mask):
    miscount, total = largest_miscount(floor, mask)
    assert miscount < 4 and total == pytest.approx(1)


def test_that_check_rejects_probabilities_that_leave_out_the_earlier_places(monkeypatch):
    def unconditional(samples, *others, real=choice.in_turns):
        actions, _ = real(samples, *others)
        return actions, choice.place_share(samples[None], actions[None], others[-1])[0]

    monkeypatch.setattr(choice, "in_turns", unconditional)
    assert largest_miscount(0.3, None)[0] > 4


def test_such_a_decision_can_be_indexed_stored_and_learned_from():
    agent = voters()
    batch = agent.act(torch.eye(4).expand(2, 4, 4), top_k=3, member="each")
    stored = et.Decision.from_json(batch.to_json())
    assert stored == batch and stored[1, 2].member == stored[1][2].member == batch.member[1, 2]
    one = agent.act(torch.eye(4), top_k=2, member="each")
    assert et.Decision.from_json(one.to_json())[1].member == one.member[1]
    agent.update(one, [1.0, 0.0])
    assert type(agent.act(torch.eye(4), member="each").member) is int
    with pytest.raises(ValueError, match="choose from: each"):
        agent.act(torch.eye(4), top_k=2, member="all")


def test_a_pool_in_slices_gives_the_same(monkeypatch):
    rng, found = np.random.default_rng(0), []
    pool, offsets, mask = rng.normal(size=(50, 3)), rng.normal(size=50), rng.random(50) < 0.7
    for size in (50, 7):
        monkeypatch.setattr(chooser, "_POOL", size)
        agent = et.EnsembleSampling(et.LinearHead(3, context=1), noise_std=1.0, seed=0)
        decision = agent.act(pool, mask, 9, context=[2.0], offsets=offsets, member="each")
        found.append((decision, agent.predict(pool, context=[2.0])))
    assert found[0][0] == found[1][0]
    torch.testing.assert_close(found[0][1], found[1][1])


def test_a_large_pool_is_not_copied():
    pool = np.random.default_rng(0).integers(2, size=(100_000, 200), dtype=np.uint8)
    agent = et.EnsembleSampling(et.LinearHead(200), noise_std=1.0, seed=0)
    tracemalloc.start()
    try:
        decision = agent.act(pool, top_k=20, member="each")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 * pool.size / 3 and len(set(decision.action.tolist())) == 20
    assert decision.x.dtype == np.float64 and (decision.x == pool[decision.action]).all()
    with pytest.raises(ValueError, match=r"finite.*index \[7, 3\]"):
        agent.act(np.where(np.arange(pool.size).reshape(pool.shape) == 1403, np.nan, pool)[:9000])
