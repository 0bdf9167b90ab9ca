"""The regret suite in experiments/suite: its problems, and the command that plays them."""

import math
import re

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from suite import ablations, agents, cells, problems, run, vowpal

import ensemble_torch as et
from ensemble_torch.model.tuning.constants import Constants

SYNTHETIC = [name for name, problem in problems.PROBLEMS.items() if not problem.file]


def history(name, steps, runs, arm=None, data=None):
    """(steps, runs, ...) contexts, played means and rewards. Run i plays arm i, or all `arm`."""
    environment = problems.PROBLEMS[name].environment(data)
    environment.start(runs, et.Streams(0))
    action = (
        torch.arange(runs) % environment.task.actions if arm is None else torch.full((runs,), arm)
    )
    rows = []
    for _ in range(steps):
        shown = environment.next_round()
        mean = shown.means[torch.arange(runs), action]
        rows.append((shown.x, mean, environment.reward(action, mean)))
    return [torch.stack(column) for column in zip(*rows, strict=True)]


@pytest.mark.parametrize("name", [name for name in SYNTHETIC if name != "heavy-tails"])
def test_a_problem_pays_its_means_on_average(name):
    x, means, rewards = history(name, steps=50, runs=1000)
    assert x.dtype == means.dtype == rewards.dtype == torch.float64
    # Apart, so that too much for the good actions cannot hide too little for the poor ones.
    for half in (rewards - means).flatten()[means.flatten().argsort(stable=True)].chunk(2):
        assert abs(half.mean()) <= 4 * half.std() / math.sqrt(len(half))


def test_heavy_tails_are_students_t_with_two_degrees_of_freedom():
    _, means, rewards = history("heavy-tails", steps=20, runs=1000)
    noise = (rewards - means).flatten().numpy()
    assert stats.kstest(noise, stats.t(2).cdf).pvalue > 1e-4
    assert stats.kstest(noise, stats.t(3).cdf).pvalue < 1e-4


def test_the_wild_problems_differ_only_in_their_one_wild_value():
    x, means, wild_rewards = history("wild-reward", steps=210, runs=3)
    wild_x, same_means, rewards = history("wild-input", steps=210, runs=3)
    assert torch.equal(means, same_means)
    assert (wild_x != x).nonzero().tolist() == [[100, run, 0] for run in range(3)]
    assert (wild_rewards != rewards).nonzero().tolist() == [[100, run] for run in range(3)]
    assert (wild_x[100, :, 0] == 99_999).all() and (wild_rewards[100] == 1000).all()


@pytest.mark.parametrize("name", SYNTHETIC)
def test_a_problem_keeps_its_model_secret_and_draws_the_same_whatever_is_played(name):
    task = problems.PROBLEMS[name].environment(None).task
    assert task.head is None and task.noise_std is None
    # Run 0 plays the same arm in both, so it must be paid the same whatever run 1 plays.
    (x, _, rewards), (same_x, _, others) = history(name, 200, 2), history(name, 200, 2, arm=0)
    assert torch.equal(x, same_x) and torch.equal(rewards[:, 0], others[:, 0])


def test_files_keep_their_units_and_their_rows_together(tmp_path):
    (tmp_path / "mushroom.csv").write_text("size,cap,label\n100,flat,p\n300,bell,e\n,bell,e\n")
    x, means, _ = history("risky-mushroom", steps=3, runs=1, arm=1, data=tmp_path)
    rows = sorted(torch.cat([x[:, 0], means], 1).tolist())
    assert rows == [[100, 0, 1, -15], [200, 1, 0, 5], [300, 1, 0, 5]]

    users = np.arange(20.0)
    jokes = pd.DataFrame({"joke_1": users, "reward_joke_2": -users, "reward_joke_3": 2 * users})
    jokes.to_csv(tmp_path / "jester.csv.gz", index=False)
    x, _, rewards = history("jester", steps=40, runs=2, data=tmp_path)
    assert torch.equal(rewards, x[..., 0] * torch.tensor([-1, 2]))
    assert sorted(x[:20, 0, 0]) == sorted(x[20:, 1, 0]) == list(users)
    assert not torch.equal(x[:, 0], x[:, 1])


@pytest.fixture
def command(tmp_path, capsys):
    """Runs the suite with these flags, and returns its status, output and errors."""

    def call(flags, *data):
        out = ["--out", str(tmp_path / "out")]
        return run.main(
            [*map(str, data), *out, "--runs", "3", *flags.split()]
        ), *capsys.readouterr()

    return call


def test_the_table_and_the_scores_equal_figures_computed_directly(command):
    flags = "--problems linear quadratic stars --agents default greedy linucb --steps 30 --seed 5"
    status, report, _ = command(flags)
    assert status == 0

    ratios = {}
    for name in ("linear", "quadratic", "stars"):
        environment = problems.PROBLEMS[name].environment(None)
        players = [et.agents.ES(head="mlp"), et.agents.Greedy(head="mlp")]
        players += [et.agents.LinUCB(alpha=alpha, head="linear") for alpha in (0.25, 0.5, 1.0, 3.0)]
        default, greedy, *ucbs = (et.simulate(environment, each, 30, 3, seed=5) for each in players)
        ucb = min(ucbs, key=lambda result: result.regret)
        ratios[name] = default.regret / min(greedy.regret, ucb.regret)
        figures = " | ".join(f"{r.regret:.1f} ± {r.regret_se:.1f}" for r in (default, greedy, ucb))
        assert f"| {name} | {figures} | {ratios[name]:.2f} |" in report

    del ratios["stars"]  # It is not one of the scored problems.
    score, worst = math.sqrt(math.prod(ratios.values())), max(ratios, key=ratios.get)
    assert f"| default | {score:.2f} | {ratios[worst]:.2f} ({worst}) |" in report


def test_a_trap_shows_the_share_of_runs_that_lose_much_in_their_last_quarter(command):
    _, report, _ = command("--problems new-item dear-offer --agents linear --steps 40 --runs 20")
    environment = problems.PROBLEMS["dear-offer"].environment(None)
    early, whole = (et.simulate(environment, et.agents.ES(), n, 20) for n in (30, 40))
    stuck = ((whole.regrets - early.regrets) / 10 > 0.25).double().mean()
    assert 0 < stuck < 1
    assert f"| dear-offer | {whole.regret:.1f} ± {whole.regret_se:.1f}, {stuck:.0%} |" in report


def test_a_stopped_command_continues_and_other_settings_do_not(command, tmp_path):
    flags = "--problems wheel clicks --agents linear linucb --steps 10"
    _, report, progress = command(flags)
    assert len(progress.splitlines()) == 10
    assert command(flags) == (0, report, "")

    next((tmp_path / "out").glob("clicks-linear-*")).unlink()
    _, again, progress = command(flags)
    assert again == report and progress.startswith("1/1 clicks linear")
    for change in ("--seed 1", "--steps 11", "--runs 2"):
        assert len(command(f"{flags} {change}")[2].splitlines()) == 10


def test_every_usual_agent_plays_arms_candidates_and_no_context(command):
    status, report, _ = command("--problems segments h1 abn --steps 3")
    assert status == 0 and all(report.count(f"\n| {name} | ") == 2 for name in agents.USUAL)


def test_without_a_folder_the_synthetic_problems_are_played(command):
    status, report, _ = command("--problems scored extra traps --agents linear --steps 2")
    played = [name for name in problems.PROBLEMS if f"\n| {name} | " in report]
    assert status == 0 and played == SYNTHETIC


def test_an_ablation_plays_with_its_constants_and_gets_a_score_but_no_column(command, monkeypatch):
    wild = agents.Entry(agents.USUAL["linear"].choices, constants=Constants(temperature=100))
    for table in (ablations.ABLATIONS, cells.AGENTS):
        monkeypatch.setitem(table, "wild", wild)
    _, report, _ = command("--problems linear --agents wild linear linucb --steps 100 --runs 2")
    assert "| Regret | linear | linucb |\n" in report
    scores = dict(re.findall(r"\| (wild|linear) \| ([\d.]+) \| [\d.]+ \(", report))
    assert scores["wild"] != scores["linear"]


def test_a_missing_file_is_named_before_any_work(command, tmp_path):
    for data in ([tmp_path], []):
        status, _, errors = command("--problems wheel letter", *data)
        assert status == 2 and "letter.csv.gz" in errors
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("candidates", [False, True])
def test_vowpal_wabbit_learns_in_our_loop(candidates):
    pytest.importorskip("vowpalwabbit")
    if candidates:
        environment = et.environments.Linear(features=3, actions=4, noise_std=0.1)
    else:
        environment = problems.PROBLEMS["wild-reward"].environment(None)
    agent = vowpal.VowpalWabbit(cells.AGENTS["vw"].choices[0]["options"], environment)
    ours, uniform = (et.simulate(environment, a, 200, 32) for a in (agent, et.agents.Uniform()))
    gain = et.Result(uniform.regrets - ours.regrets)
    assert gain.regret > 4 * gain.regret_se
