"""The floor under the learned scale, which keeps an untuned agent exploring."""

import math

import pytest
import torch

import ensemble_torch as et
from ensemble_torch.agents import ES
from ensemble_torch.environments import Bernoulli, Wheel
from ensemble_torch.model.scale_floor import ScaleFloor


def floor(x, arms, rewards):
    rows = [torch.tensor([column]) for column in (x, arms, rewards)]
    scale = ScaleFloor(et.LinearHead(1, arms=3), 0.1, torch.zeros(1, 1, dtype=torch.float64))
    return float(scale.review(rows[0].double().unsqueeze(2), rows[1], rows[2].double()))


FADED = 1 / (1 + (16 / 400) ** 2)
CONTEXTS, TURNS = list(range(16)), [0, 1] * 8


def test_only_repeats_of_one_input_and_arm_count_as_noise():
    rewards = [0, 2] * 8
    assert floor([5] * 16, [1] * 16, rewards) == pytest.approx(math.sqrt(15 * 4 / 16) / 0.1)
    assert floor(CONTEXTS, [1] * 16, rewards) < 2  # Below the range, so it has no effect.


def test_a_repeated_input_raises_doubt_about_the_whole_range():
    assert floor([5] * 16, TURNS, [0, 2] * 8) == pytest.approx(3 * 2 * FADED)


def test_only_an_arm_that_always_loses_may_hide_rare_rewards():
    assert floor(CONTEXTS, TURNS, [7, 1, 8, 3] * 4) == pytest.approx(30 * 15 / 16 * 4 * FADED)
    assert floor(CONTEXTS, TURNS, [7, 1, 2, 3] * 4) < 6
    assert floor(CONTEXTS, TURNS, [1, 0, 0, 0] * 4) < 1


def test_an_arm_that_never_varies_raises_doubt_as_it_takes_the_plays():
    arms = [0, 0] + [1] * 14
    assert floor(CONTEXTS, arms, [-2, 1] + [0] * 14) == pytest.approx(5 * 3 * (14 / 16) ** 3)
    assert floor(CONTEXTS, arms, [-2, 1] + [0] * 13 + [0.5]) < 3


def test_the_floor_does_not_depend_on_how_rows_are_batched():
    x, reward = torch.arange(48.0).view(1, 48, 1), torch.zeros(1, 48)
    arm = torch.ones(1, 48, dtype=torch.long)
    arm[0, :2], reward[0, :2] = 0, torch.tensor([-2, 1])
    for size in (1, 16, 48):
        scale = ScaleFloor(et.LinearHead(1, arms=3), 0.1, torch.zeros(1, 1))
        for batch in zip(*(rows.split(size, 1) for rows in (x, arm, reward)), strict=True):
            last = scale.review(*batch)
        assert float(last) == pytest.approx(5 * 3 * (46 / 48) ** 3)


@pytest.mark.parametrize(
    ("environment", "head", "steps", "runs"),
    [(Bernoulli([0.3, 0.5, 0.7]), "linear", 600, 200), (Wheel(0.8), "mlp", 800, 64)],
    ids=["noise", "rare rewards"],
)
def test_the_floor_lowers_regret(environment, head, steps, runs, monkeypatch):
    held = et.simulate(environment, ES(head=head), steps, runs)
    review = ScaleFloor.review
    monkeypatch.setattr(ScaleFloor, "review", lambda *given: (review(*given), None)[1])
    bare = et.simulate(environment, ES(head=head), steps, runs)
    assert bare.regret - held.regret > 3 * math.hypot(bare.regret_se, held.regret_se)
