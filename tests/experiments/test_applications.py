"""The programs in experiments/applications."""

import importlib
import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import ensemble_torch as et
from ensemble_torch.nn.global_random import seeded

FOLDER = Path(__file__).parents[2] / "experiments" / "applications"

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(FOLDER)
    deep_sea, team, factorization, low_rank = map(
        importlib.import_module, ["deep_sea", "team", "factorization", "low_rank"]
    )
    pools, duels, boxes = map(importlib.import_module, ["pools", "duels", "boxes"])
DeepSea = deep_sea.DeepSea


def errors_above(values, bar):
    """By how many standard errors the mean of `values` is above `bar`."""
    values = np.asarray(values, float)
    return (values.mean() - bar) / max(values.std(ddof=1) / math.sqrt(len(values)), 1e-12)


def clones(*arguments, **settings):
    """`deep_sea.ensemble` without its diversity: one anchor for all, and no perturbations."""
    anchors = deep_sea.ensemble(*arguments).anchors
    settings |= {"anchors": anchors[:1].expand_as(anchors), "perturbation_scale": 0}
    return deep_sea.ensemble(*arguments, **settings)


@pytest.mark.parametrize(
    ("actions", "cells", "rewards"),
    [
        ([1, 0, 1], [2, 5], [-0.01 / 3, -0.01 / 3, 1 - 0.01 / 3]),  # Right, right, right.
        ([1, 0, 0], [2, 5], [-0.01 / 3, -0.01 / 3, 0]),  # Right, right, left.
        ([1, 1, 0], [2, 3], [-0.01 / 3, 0, -0.01 / 3]),  # Right, left, right.
        ([0, 1, 1], [1, 4], [0, -0.01 / 3, -0.01 / 3]),  # Left into the wall, right, right.
    ],
)
def test_the_sea_by_hand(actions, cells, rewards):
    sea = DeepSea(3)  # Its rows hold the cells 0, then 1 and 2, then 3, 4 and 5.
    sea.right = np.array([1, 1, 0, 0, 1, 1])
    for _ in range(2):
        assert sea.reset() == (0, {})
        seen, paid, terminated, truncated, infos = zip(*map(sea.step, actions), strict=True)
        assert list(seen[:2]) == cells
        assert paid == pytest.approx(rewards)
        assert terminated == (False, False, True) and not any(truncated)
        assert infos[-1] == {"is_success": rewards[-1] > 0}


def test_each_cell_has_its_own_action_for_right():
    first, second = DeepSea(30, layout=0).right, DeepSea(30, layout=1).right
    for coins in first, first == second:
        assert abs(errors_above(coins, 0.5)) < 4


@pytest.mark.parametrize(
    ("found", "shares"),
    [
        ([0, 0, 0, 0, 1, 1, 1], [1, 1, 1, 1, 4 / 5, 4 / 6]),  # A share of 0.8 is not below 0.8.
        ([0] * 10, [1] * 8),  # After eight failures, ten episodes cannot do it.
    ],
)
def test_a_sea_is_solved_by_bsuites_rule(monkeypatch, found, shares):
    outcomes = iter(found)
    monkeypatch.setattr(deep_sea, "play_episode", lambda *_: next(outcomes))
    assert deep_sea.solve(None, None, limit=10) == shares


def test_each_member_has_its_own_target_and_keeps_its_prior_network():
    sea = DeepSea(4)
    agent = deep_sea.ensemble(sea, seed=0)
    for _ in range(3):
        deep_sea.play_episode(agent, sea)
    here, there = agent.predict(deep_sea.as_rows([2, 5]))
    expected = here - 0.9 * there.amax(1, keepdim=True)
    torch.testing.assert_close(agent.predict([2, 5, 0.9]), expected, atol=1e-5, rtol=0)
    trained, prior = (agent.weights - agent.anchors).chunk(2, 1)
    assert trained.any() and not prior.any()


def test_the_ensemble_solves_a_small_sea():
    sea = DeepSea(6)
    assert deep_sea.solve(deep_sea.ensemble(sea, seed=0), sea, limit=1000)[-1] < 0.8


def test_only_diverse_members_explore_the_sea():
    def moves_tried(build, seed):
        sea, tried = DeepSea(10, layout=seed), set()
        agent, step = build(sea, seed), sea.step

        def recorded(action):
            tried.add((sea.row, sea.column, action))
            return step(action)

        sea.step = recorded
        for _ in range(20):
            deep_sea.play_episode(agent, sea)
        return len(tried)

    seeds = range(8)
    gains = [moves_tried(deep_sea.ensemble, seed) - moves_tried(clones, seed) for seed in seeds]
    assert errors_above(gains, 0) > 3


def test_the_teams_plans():
    random = np.random.default_rng(0)
    own, one, redrawn = (plan(random, 10, 16) for plan in team.PLANS.values())
    assert (own == own[0]).all() and len(set(own[0])) == 16
    assert one.shape == own.shape and (one == one[0, 0]).all()
    assert (redrawn != redrawn[0]).any(0).all()


def test_only_a_diverse_team_is_quick(monkeypatch):
    def rounds():
        seeds = range(16)
        return np.minimum([team.search(team.own_member, 4, 16, s, limit=3) for s in seeds], 4)

    diverse = rounds()
    monkeypatch.setattr(team, "ensemble", clones)
    assert errors_above(rounds() - diverse, 0) > 3


def test_only_diverse_members_beat_greedy_factorisation():
    users, items, runs = 6, 15, 32
    visits = factorization.Visits(factorization.synthetic(runs, users, items, seed=0))
    diverse = factorization.recommender(users, items)
    same = {"anchors": diverse.anchors[:1].repeat(2, 1), "perturbation_scale": 0}
    head, solver = low_rank.LowRank(users, items), low_rank.AlternatingLeastSquares()
    alike = et.EnsembleSampling(head, 2, factorization.NOISE_STD, solver, **same)
    regrets = [et.simulate(visits, agent, 400, runs).regrets for agent in (alike, diverse)]
    assert errors_above(regrets[0] - regrets[1], 0) > 3


def test_an_update_minimises_the_loss_in_the_users_factors_and_then_the_items():
    users, items, rank, std, noise_std = 4, 3, 6, 0.7, factorization.NOISE_STD
    agent = factorization.recommender(users, items, members=3, std=std)
    random, history = np.random.default_rng(0), []

    def factors(flat):
        return flat.view(3, users + items, rank)

    def slope(point):
        """Of the loss, which is written here from its definition."""
        point = point.clone().requires_grad_()
        loss = ((point - factors(agent.anchors)) / std).square().sum()
        for user, item, targets in history:
            fitted = (point[:, user] * point[:, item]).sum(1)
            loss += ((targets - fitted) / noise_std).square().sum()
        return torch.autograd.grad(loss, point)[0]

    for _ in range(30):  # More ratings than pairs, so some pairs are rated again.
        user, item, rating = random.integers(users), random.integers(items), random.normal()
        before = factors(agent.weights)
        agent.observe([user], item, rating)
        after, item = factors(agent.weights), users + item
        history.append((user, item, rating + agent.perturbations[0]))

        halfway = before.clone()
        halfway[:, user] = after[:, user]
        # The loss is convex in each of these blocks, so no slope means a minimum.
        assert slope(before)[:, user].abs().max() > 1e-3
        assert slope(halfway)[:, user].abs().max() < 1e-9
        assert slope(after)[:, item].abs().max() < 1e-9
        assert (after != before).any(2).any(0).nonzero()[:, 0].tolist() == [user, item]


class Work(TorchDispatchMode):
    """Counts the numbers that torch's operations read and write."""

    numbers = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        name = operation.overloadpacket.__name__
        if operation.is_view:
            touched = []
        elif name in ("index", "gather"):  # These touch only the places that they are told.
            touched = [args[1:], result]
        elif name == "index_put_":
            touched = args[1:]
        else:
            touched = [args, result]
        self.numbers += sum(t.numel() for t in tree_leaves(touched) if torch.is_tensor(t))
        return result


def test_the_work_of_a_step_does_not_grow_with_the_users():
    def work(agent):
        with Work() as counter:
            for step in range(20):  # Enough to include one of the agent's health checks.
                agent.update(agent.act([step % 10]), 1.0)
        return counter.numbers

    def by_gradients(users):
        return et.EnsembleSampling(low_rank.LowRank(users, 5), noise_std=0.5, seed=0)

    assert work(factorization.recommender(1000, 5)) == work(factorization.recommender(10, 5)) > 0
    assert work(by_gradients(1000)) > 10 * work(by_gradients(10))


@pytest.mark.parametrize("settings", [{}, {"noise_std": 0.5, "forgetting": 0.01}])
def test_the_solver_refuses_a_loss_that_it_cannot_minimise(settings):
    solver = low_rank.AlternatingLeastSquares()
    with pytest.raises(ValueError, match="needs noise_std"):
        et.EnsembleSampling(low_rank.LowRank(3, 3), solver=solver, **settings)


@pytest.mark.parametrize(
    ("program", "flags", "chart", "tag"),
    [
        (deep_sea, "--sizes 2 3 --seeds 2 --episodes 12", "ensemble/3/1", "failed_share"),
        (team, "--size 3 --teams 1 2 --seeds 2 --rounds 2", "own-member/2", "found_share"),
        (factorization, "--users 4 --steps 9 --jester r.csv", "jester/greedy", "regret"),
        (pools, "--runs 2 --batch 4", "ensemble", "best_fitness"),
        (duels, "--runs 2 --rounds 2", "double-thompson", "rating_of_first_choice"),
        (boxes, "--runs 2 --evaluations 22", "ackley-20/ensemble", "regret"),
    ],
    ids=["deep_sea", "team", "factorization", "pools", "duels", "boxes"],
)
def test_a_program_runs(program, flags, chart, tag, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("r.csv").write_text("a,b,c\n1,2,3\n-4,0,2\n5,1,1\n0,9,-3\n2,2,8\n")
    program.main([*flags.split(), "--out", "out"])
    assert "±" in capsys.readouterr().out
    assert Path("out/figure.png").read_bytes().startswith(b"\x89PNG")
    assert EventAccumulator(f"out/{chart}").Reload().Scalars(tag)


def test_updates_can_be_timed(capsys):
    factorization.main(["--time", "5", "50", "--steps", "3"])
    assert capsys.readouterr().out.count("±") == 4


@pytest.mark.parametrize("text", ["a,b\n1,2\n", "a,b\n1,2\n3,\n", "a,b\n1,2\n3,x\n"])
def test_ratings_that_cannot_be_played_are_refused(text, tmp_path):
    (tmp_path / "r.csv").write_text(text)
    with pytest.raises(SystemExit):
        factorization.main(["--users", "2", "--jester", str(tmp_path / "r.csv")])


def test_the_programs_use_no_private_name():
    for file in FOLDER.glob("*.py"):
        assert not re.findall(r"(?:(?<!self)\.|import )_[a-z]\w*", file.read_text("utf-8"))


def test_a_pool_is_searched_better_than_at_random():
    def logarithms(name, runs):
        return np.log(
            [pools.search(*pools.synthetic(), name, 16, seed)[-1] for seed in range(runs)]
        )

    found, chance = logarithms("ensemble", 8), logarithms("random", 40)
    error = np.sqrt(found.var(ddof=1) / 8 + chance.var(ddof=1) / 40)
    assert found.mean() - chance.mean() > 3 * error


def test_a_variant_that_looks_like_a_missing_value_is_read(tmp_path):
    (tmp_path / "pool.csv").write_text("variant,fitness\nNA,1\nAA,0.5\n")
    pool, fitness = pools.read(tmp_path / "pool.csv")
    assert pool.tolist() == [[0, 1, 1, 0], [1, 0, 1, 0]] and fitness.tolist() == [1, 0.5]


def test_double_thompson_sampling_pairs_the_favourites_of_members_that_differ():
    values = torch.tensor([[3.0, 1, 0, 2], [3, 1, 0, 2], [3, 1, 0, 2], [0, 1, 3, 2]])
    with seeded(0):
        pairs = duels.double_thompson(values[:, None].expand(-1, 2000, -1))
        agreed = duels.double_thompson(values[:3, None])
    assert {*map(tuple, pairs.tolist())} == {(0, 2), (2, 0)} and agreed.tolist() == [[0, 3]]
    assert abs((pairs[:, 0] == 0).double().mean() - 0.75) < 4 * math.sqrt(0.75 * 0.25 / 2000)


@pytest.mark.parametrize("planted", [False, True])
def test_comparisons_teach_a_better_first_choice_than_any_one_answer(planted, monkeypatch):
    if planted:
        real = duels.bradley_terry
        monkeypatch.setattr(
            duels, "bradley_terry", lambda values, ranked: real(values, ranked.flip(1))
        )
    x, ratings = duels.people(None)
    with seeded(0):
        quality = duels.learn(x, ratings, "double-thompson", 20, seed=0)[-1]
    assert (quality > ratings.mean(0).max() + 4 * ratings.std() / 1000**0.5) != planted


def test_a_run_that_never_reaches_its_target_counts_in_full():
    runs = np.array([[1, 3, 2, 4], [1, 1, 1, 1]])
    assert (duels.comparisons_to_reach(runs, np.array([3, 2])) / duels.BATCH).tolist() == [2, 4]


def test_the_functions_have_their_known_best_points_and_ascent_finds_one():
    best = torch.tensor([[0.20169, 0.150011, 0.476874, 0.275332, 0.311652, 0.6573]])
    assert abs(boxes.hartmann(best)) < 1e-4 and abs(boxes.ackley(torch.full((1, 20), 1 / 3))) < 1e-4
    starts = torch.stack([best[0] + 0.1, torch.ones(6)])[None]
    assert boxes.hartmann(boxes.ascend(lambda x: boxes.hartmann(x[0])[None], starts)) > -0.05
    assert boxes.ascend(lambda x: x.sum(2), starts).tolist() == [[1] * 6]


def test_botorch_optimises_an_acquisition_function_of_the_members(monkeypatch):
    botorch = pytest.importorskip("botorch")
    monkeypatch.syspath_prepend(FOLDER)
    x = torch.linspace(0, 1, 200, dtype=torch.float64)[:, None]
    agent = et.EnsembleSampling(et.MLPHead(1), seed=0)
    agent.fit(x[:, None], torch.zeros(200), -(x[:, 0] - 0.3).abs())
    model = importlib.import_module("botorch_model").Members(agent)
    values = model.posterior(x[:6].view(2, 3, 1)).values
    torch.testing.assert_close(
        values[..., 0], agent.predict(x[:6].view(2, 3, 1)), rtol=0, atol=1e-5
    )
    improvement = botorch.acquisition.qLogExpectedImprovement(model, best_f=-0.2)
    with seeded(0):
        found, _ = botorch.optim.optimize_acqf(improvement, x[[0, -1]], 1, 4, 32)
    assert abs(found.item() - 0.3) < 0.05


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["ensemble", "epsilon-greedy-prior"])
def test_a_search_through_tiny_rewards_sets_off_no_warning(name):
    sea = DeepSea(12)
    agent = deep_sea.ensemble(sea, 0, **deep_sea.AGENTS[name])
    assert not any(deep_sea.play_episode(agent, sea) for _ in range(45))
