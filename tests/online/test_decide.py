"""`et.decide` applies the agent's choice rule to any members' scores."""

import numpy as np
import pytest
import torch

import ensemble_torch as et
from ensemble_torch.lab import evaluate

SCORES = torch.tensor([[3.0, 2, 1], [3, 1, 2], [1, 3, 2], [0, 5, 5]])
"""Four members, of which the last has a tie."""


def many(scores, **given):
    return et.decide(scores.expand(4000, -1, -1), generator=np.random.default_rng(0), **given)


@pytest.mark.parametrize(
    ("mask", "chances"), [(None, [0.5, 0.375, 0.125]), ([False, True, True], [0, 0.625, 0.375])]
)
def test_an_action_comes_as_often_as_its_probability_says(mask, chances):
    decision, chances = many(SCORES, mask=mask), torch.tensor(chances).double()
    assert torch.equal(decision.probability, chances[decision.action])
    shares = decision.action.bincount(minlength=3) / 4000
    assert ((shares - chances).abs() <= 4 * (chances * (1 - chances) / 4000).sqrt()).all()


def test_one_row_gives_an_ordinary_decision_that_can_be_stored():
    decision = et.decide(SCORES.clone().requires_grad_(), x=[0.5, 2.0])
    assert isinstance(decision.action, int) and isinstance(decision.probability, float)
    assert SCORES[decision.member, decision.action] == SCORES[decision.member].max()
    again = et.Decision.from_json(decision.to_json())
    assert (again.action, again.x.tolist()) == (decision.action, [0.5, 2.0])


def test_it_agrees_with_the_agent():
    agent, x = et.EnsembleSampling(et.LinearHead(2, 5), noise_std=1.0, seed=0), [1.0, -2.0]
    mask = [True, False, True, True, True]
    decision = many(agent.predict(x), mask=mask)
    expected = agent.probabilities(x, mask=mask)[decision.action]
    assert decision.probability.tolist() == pytest.approx(expected.tolist())


def test_top_k_is_one_members_ranking():
    decision = many(SCORES[:3], top_k=2)
    assert torch.equal(decision.action, SCORES.argsort(1, True)[decision.member, :2])


def test_each_row_has_its_own_mask_and_keeps_its_own_candidate():
    candidates, mask = torch.arange(12.0).view(2, 3, 2), torch.eye(3).bool()[1:]
    decision = et.decide(SCORES.expand(2, -1, -1), mask, x=candidates)
    assert decision.action.tolist() == [1, 2] and decision.probability.tolist() == [1, 1]
    assert decision.x.tolist() == [[2, 3], [10, 11]]


def test_minus_infinity_masks_an_action_and_a_masked_score_may_be_anything():
    scores = SCORES.clone()
    scores[:, 0], scores[:, 1] = -torch.inf, torch.nan
    assert et.decide(scores, mask=[True, False, True]).action == 2


@pytest.mark.parametrize("make", [np.random.default_rng, torch.Generator().manual_seed])
def test_a_generator_repeats_the_choices_and_global_state_is_left_alone(make):
    def actions(generator):
        return [et.decide(SCORES, generator=generator).action for _ in range(40)]

    before = torch.get_rng_state()
    assert actions(make(0)) == actions(make(0)) != actions(make(1))
    assert actions(None) != actions(None)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"scores": SCORES[0]}, "scores must be"),
        ({"scores": SCORES[:0]}, "scores must be"),
        ({"scores": SCORES * torch.nan}, "scores must be finite"),
        ({"mask": [True, False]}, "mask must be"),
        ({"mask": [False] * 3}, "every action is masked"),
        ({"top_k": 4}, "allow"),
        ({"top_k": 0}, "top_k"),
        ({"x": torch.zeros(2, 2)}, "x must be"),
        ({"scores": SCORES[:, None].expand(-1, 5, -1), "x": torch.zeros(5, 2)}, "batch comes"),
        ({"generator": 0}, "generator must be"),
    ],
)
def test_bad_input_is_named(given, message):
    with pytest.raises(ValueError, match=message):
        et.decide(**{"scores": SCORES} | given)


def test_evaluate_reads_its_log(tmp_path):
    """The policy takes the allowed item with the largest feature, which is also its mean reward."""
    random, best = np.random.default_rng(0), []
    with (log := tmp_path / "log.jsonl").open("w") as file:
        for _ in range(600):
            items, mask = random.normal(size=(4, 1)), random.permutation([True] * 3 + [False])
            decision = et.decide(random.normal(size=(60, 4)), mask, x=items, generator=random)
            print(decision.to_json(reward=items[decision.action, 0] + random.normal()), file=file)
            best.append(items[mask].max())
    agent = et.EnsembleSampling(et.LinearHead(1), noise_std=0.01, seed=0)
    agent.fit([[[1.0]]], [0], [1.0])
    found = evaluate(log, agent=agent, head="linear").doubly_robust
    assert abs(found.value - np.mean(best)) < found.high - found.low < 0.5


@pytest.mark.parametrize(("rows", "outputs", "axis"), [(5, 1, 2), (1, 5, 1)])
def test_an_ensembles_own_output_is_not_taken_for_a_batch(rows, outputs, axis):
    scores = et.nn.Ensemble(lambda: torch.nn.Linear(3, outputs))(torch.ones(rows, 3))
    with pytest.raises(ValueError, match=rf"pass scores.squeeze\({axis}\)"):
        et.decide(scores)
    assert et.decide(scores.squeeze(axis)).mask.shape == (5,)
