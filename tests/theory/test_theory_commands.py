"""Best-arm search, the `members` and `best-arm` commands, and the theory's experiment files."""

import math
import re
from pathlib import Path

import pandas as pd
import pytest
import torch
from pytest import approx
from scipy import stats
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ensemble_torch import simulate, theory
from ensemble_torch.agents import ES
from ensemble_torch.environments import Linear
from ensemble_torch.lab import run_experiment
from ensemble_torch.lab.cli import main
from ensemble_torch.lab.tensorboard.charts import chart
from ensemble_torch.simulation import Result
from ensemble_torch.theory.best_arm import search
from ensemble_torch.theory.ladder import Rung

EXPERIMENTS = Path(__file__).parents[2] / "experiments"
# Every other arm is only just too bad to return.
HARD = [0.399] * 3 + [0.6] + [0.399] * 4


def test_pulls():
    # ⌈50 log 100⌉ of each of 5 arms.
    assert theory.naive_search([0.5] * 5, 0.2, 0.1, runs=1).pulls == 5 * 231
    # ⌈1600 log 60⌉, ⌈2844.4 log 120⌉ and ⌈5056.8 log 240⌉ of each of 5, 3 and 2 arms.
    pulls = 5 * 6551 + 3 * 13618 + 2 * 27715
    assert theory.median_elimination([0.5] * 5, 0.2, 0.1, runs=1).pulls == pulls


def test_both_searches_stay_within_delta_and_a_hasty_one_does_not():
    delta, runs = 0.1, 4000
    margin = 4 * math.sqrt(delta * (1 - delta) / runs)
    for find in theory.naive_search, theory.median_elimination:
        assert find(HARD, 0.2, delta, runs).failure_rate < delta - margin
    assert search(HARD, [(20, 1)], 0.2, runs, seed=0).failure_rate > delta + margin


@pytest.mark.parametrize("means", [[0.4, 0.6], [0.6, 0.4]])
def test_the_failure_rate_is_the_chance_of_the_worse_arm_winning(means):
    worse, better, wins = stats.binom(5, 0.4), stats.binom(5, 0.6), range(6)
    chance = worse.pmf(wins) @ (better.cdf(wins) - better.pmf(wins) / 2)
    found = search(means, [(5, 1)], 0.1, runs=10_000, seed=0).failure_rate
    assert abs(found - chance) < 4 * math.sqrt(chance * (1 - chance) / 10_000)
    assert search(means, [(5, 1)], 0.2, runs=100, seed=0).failures == 0


def test_best_arm_command(capsys):
    assert main(["best-arm", *["0.5"] * 5, "--epsilon", "0.2", "--delta", "0.1"]) == 0
    header, naive, median = capsys.readouterr().out.splitlines()
    assert "allowed: 0.1" in header
    assert "1,155" in naive and "129,039" in median and "0 of 10,000" in median


def test_a_size_is_judged_problem_by_problem():
    thompson = Result(torch.tensor([10.0, 100.0, 1000.0]))

    def verdict(regrets):
        rung = Rung(1, Result(torch.tensor(regrets)), thompson, margin=0.1)
        return rung.within, rung.close

    assert verdict([10.0, 109.0, 1099.0]) == (True, False)
    assert verdict([12.0, 111.0, 1101.0]) == (False, False)
    assert verdict([20.0, 109.0, 1090.0]) == (True, True)


def test_members_command_reports_the_smallest_size_within_the_margin(capsys):
    problem = "--features 4 --actions 12 --noise-std 0.5 --steps 150 --runs 300 --seed 3"
    assert main(["members", *problem.split(), "--margin", "0.3", "--ladder", "60", "1", "30"]) == 0
    out = capsys.readouterr().out
    rows = re.findall(r"M = (\d+) +([\d.]+) ± [\d.]+ +(\w+)", out)
    verdicts = [(size, verdict) for size, _, verdict in rows]
    assert verdicts == [("1", "outside"), ("30", "within"), ("60", "within")]
    expected = simulate(Linear(4, 12, 0.5), ES(30), 150, 300, seed=3).regret
    assert float(rows[1][1]) == approx(expected, abs=0.005)
    assert "Smallest M within 30% of Thompson sampling: 30" in out
    assert "KT/d = 450" in out


def test_members_command_takes_a_files_problem(tmp_path, capsys):
    # More runs than one chunk holds.
    settings = ["--steps", "20", "--runs", "1200", "--ladder", "2"]
    assert main(["members", str(EXPERIMENTS / "two_arms.toml"), *settings]) == 0
    out = capsys.readouterr().out
    agents = {"ts": {"kind": "ts"}}
    ran = run_experiment(
        EXPERIMENTS / "two_arms.toml", tmp_path, steps=20, runs=1200, agents=agents
    )
    assert "{regret:.2f} ± {regret_se:.2f}".format(**ran["agents"]["ts"]) in out
    assert "Theorem 1 does not cover" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["members", "--runs", "1"], "runs"),
        (["members", "--ladder", "3", "0"], "--ladder"),
        (["members", "--margin", "-1"], "margin"),
        (["members", "--features", "0"], "features"),
        (["members", "missing.toml"], "missing.toml"),
        (["members", "any.toml", "--actions", "3"], "not both"),
        (["best-arm", "0.5", "1.5"], "means"),
        (["best-arm", "0.5", "0.6", "--delta", "2"], "delta"),
    ],
)
def test_bad_arguments_get_one_line(arguments, message, capsys):
    assert main(arguments) == 2
    captured = capsys.readouterr()
    (line,) = captured.err.splitlines()
    assert message in line and not captured.out


def test_diagnostics_reach_the_folder_and_tensorboard_and_change_nothing(tmp_path):
    experiment = {
        "steps": 30,
        "runs": 10,
        "environment": {"kind": "linear", "actions": [[1, 0], [0, 1], [1, 1]]},
        "agents": {"es": {"kind": "es", "members": 7}},
    }
    run_experiment(experiment, tmp_path / "off")
    run_experiment(experiment, tmp_path / "on", mismatch=True, bounds=True)
    off, on = (pd.read_csv(tmp_path / name / "curves.csv") for name in ("off", "on"))
    assert on[off.columns].equals(off)
    assert on["kl_bound_lemma_4"].iloc[-1] == approx(theory.kl_bound(3, 7, 30))
    board = EventAccumulator(str(tmp_path / "on" / "es")).Reload()
    for name in ("hellinger", "kl", "hellinger_floor", "kl_floor", "kl_bound_lemma_4"):
        assert board.Scalars(chart(name, "linear")[0])[-1].value == approx(on[name].iloc[-1])


def test_only_theorem_2_is_drawn_for_a_delayed_run(tmp_path):
    small = {"steps": 5, "runs": 2, "agents": {"es": {"kind": "es"}}}
    run_experiment(EXPERIMENTS / "regret_bounds.toml", tmp_path, delay=2, **small)
    columns = pd.read_csv(tmp_path / "curves.csv").columns
    assert [name for name in columns if "_bound_" in name] == ["regret_bound_theorem_2"]


@pytest.mark.parametrize(
    ("name", "figure", "table", "columns"),
    [
        ("mismatch", "mismatch", "curves", {"kl", "kl_floor", "kl_bound_lemma_4"}),
        ("regret_bounds", "regret", "curves", {"regret_bound_theorem_1", "regret_bound_theorem_2"}),
        ("regret_by_members", "regret", "sweep", {"agents.es.members", "regret"}),
        ("two_arms", "regret", "curves", {"regret_bound_two_arm_ts", "regret_bound_ucb1"}),
    ],
)
def test_each_experiment_gives_its_figure(name, figure, table, columns, tmp_path):
    run_experiment(EXPERIMENTS / f"{name}.toml", tmp_path, steps=3, runs=2)
    assert (tmp_path / f"{figure}.png").is_file()
    assert columns <= set(pd.read_csv(tmp_path / f"{table}.csv").columns)
