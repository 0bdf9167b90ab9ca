"""Contexts with candidates, ragged batches, offsets and held members."""

import numpy as np
import pytest
import torch

import ensemble_torch as et

RANDOM = np.random.default_rng(0)
ITEMS, USERS = RANDOM.normal(size=(6, 3)), RANDOM.normal(size=(400, 2))
VALUES = USERS @ RANDOM.normal(size=(2, 3)) @ ITEMS.T
AGENTS = {
    "linear": lambda: et.EnsembleSampling(et.LinearHead(3, context=2), seed=0),
    "mlp": lambda: et.EnsembleSampling(et.MLPHead(3, context=2), seed=0),
    "features": lambda: et.EnsembleSampling(et.RandomFeaturesHead(3, width=99, context=2), seed=0),
    "ts": lambda: et.OnlineAgent(et.agents.LinearTS(), 3, seed=0, context=2),
}


def trained(kind="linear"):
    agent = AGENTS[kind]()
    for rows in np.split(np.arange(300), 30):
        decision = agent.act(ITEMS, context=USERS[rows])
        agent.update(et.Decision.from_json(decision.to_json()), VALUES[rows, decision.action])
    return agent


@pytest.mark.parametrize("kind", AGENTS)
def test_the_choice_among_candidates_follows_the_context(tmp_path, kind):
    trained(kind).save(tmp_path / "agent")
    agent, values = et.load(tmp_path / "agent"), VALUES[300:]
    chosen = agent.act(ITEMS, context=USERS[300:], exploit=True).action
    gains = values[range(100), chosen] - values[:, values.mean(0).argmax()]
    assert gains.mean() > 5 * gains.std() / 10  # No fixed item could gain anything.
    assert agent.features == 3


def test_a_linear_head_with_context_is_the_paper_s_model_on_the_products():
    crossed = np.array([[*item, *USERS[0], *np.outer(item, USERS[0]).ravel()] for item in ITEMS])
    by_hand = et.EnsembleSampling(et.LinearHead(11), noise_std=0.5, seed=0)
    agent = et.EnsembleSampling(et.LinearHead(3, context=2), noise_std=0.5, seed=0)
    by_hand.observe(crossed, 4, 1.0), agent.observe(ITEMS, 4, 1.0, context=USERS[0])
    assert torch.allclose(agent.predict(ITEMS, context=USERS[0]), by_hand.predict(crossed))


def test_a_ragged_batch_behaves_as_its_rows_do_alone():
    together, alone, users = trained(), trained(), USERS[:3]
    items, masks = [ITEMS[:2], ITEMS, ITEMS[3:].tolist()], [[1, 1], [1, 0, 1, 1, 0, 1], [0, 1, 1]]
    offsets = [RANDOM.normal(size=len(row)) for row in items]
    predictions = together.predict(items, context=users)
    assert predictions[0, :, 2:].isnan().all() and predictions[0, :, :2].isfinite().all()
    batch = together.act(items, masks, context=users, offsets=offsets, keep_candidates=True)
    batch = et.Decision.from_json(batch.to_json())
    for row in range(3):
        single = alone.act(items[row], masks[row], context=users[row], offsets=offsets[row])
        assert batch[row] == single and batch[row].member == single.member
        assert np.array_equal(batch[row].candidates[: len(items[row])], items[row])
        assert batch[row].mask.sum() == sum(masks[row])
    with pytest.raises(ValueError, match="beyond the number of candidates"):
        together.observe(items, [2, 2, 2], [0, 0, 0], context=users)


@pytest.mark.parametrize("settings", [{}, {"noise_std": 1.0}, {"likelihood": "bernoulli"}])
def test_offsets_are_in_reward_units_and_are_not_learned(settings):
    agent = et.EnsembleSampling(et.LinearHead(2, 3), members=50, seed=0, temperature=1, **settings)
    size = 1 if settings else 1000
    agent.observe(USERS[:30], np.arange(30) % 3, size * (USERS[:30, 0] > 0))
    costs, before = size * np.array([0.0, 0.1, -0.05]), agent.predict(USERS[50])
    votes = (before.numpy() - costs).argmax(1)
    law = agent.probabilities(USERS[50], offsets=-costs)
    assert np.allclose(law, np.bincount(votes, minlength=3) / 50)
    assert not torch.equal(law, agent.probabilities(USERS[50]))
    decision = agent.act(USERS[50], offsets=-costs)
    assert decision.action == votes[decision.member]
    assert decision.probability == pytest.approx(law[decision.action])
    best = agent.act(USERS[50], offsets=-costs, exploit=True)
    assert best.action == (before.mean(0).numpy() - costs).argmax() and best.member is None
    assert torch.equal(agent.predict(USERS[50]), before)


def test_a_tiny_offset_still_parts_equal_candidates():
    agent = et.EnsembleSampling(et.LinearHead(3), seed=0)
    assert agent.probabilities(ITEMS[[0, 0]], offsets=[0, 1e-9]).tolist() == [0, 1]


def test_a_held_member_chooses_by_itself():
    agent = et.EnsembleSampling(et.LinearHead(3), members=8, noise_std=1.0, seed=0)
    favourites = agent.predict(ITEMS).argmax(1).tolist()
    assert len(set(favourites)) > 1
    for member in range(8):
        decision = agent.act(ITEMS, member=member)
        assert (decision.action, decision.member) == (favourites[member], member)
        assert decision.probability == 1
    assert agent.act([ITEMS] * 8, member=range(8)).action.tolist() == favourites
    agent.exploration_floor = 0.6
    assert agent.probabilities(ITEMS, member=0)[favourites[0]] == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda agent: agent.act(ITEMS), "needs context="),
        (lambda agent: agent.act(context=USERS[0]), "needs x"),
        (lambda agent: agent.act(ITEMS, context=[1, 2, 3]), "context must have shape"),
        (lambda agent: agent.act([ITEMS] * 2, context=USERS[:3]), "context must have shape"),
        (lambda agent: agent.act(ITEMS, context=USERS[0], offsets=[1]), "offsets must be one"),
        (lambda agent: agent.act(ITEMS, context=USERS[0], member=10), "member must be"),
        (lambda agent: agent.act(ITEMS, context=USERS[0], member=1, exploit=True), "no exploit"),
        (lambda agent: agent.act([ITEMS, ITEMS[:0]], context=USERS[0]), "x must have shape"),
        (lambda agent: agent.act([ITEMS, ITEMS[:2]], [[1] * 6, [1]], context=USERS[0]), "mask"),
        (lambda _: AGENTS["ts"]().act(ITEMS, context=USERS[0], member=0), "needs an ensemble"),
        (lambda _: et.LinearHead(3, 2, context=2), "with arms, x itself is the context"),
        (lambda _: et.LinearHead(0), "features must be"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(AGENTS["linear"]())
