"""Each run's result, objects in experiments, and experiments that grow."""

import shutil

import numpy as np
import pytest
import run_folders
from run_folders import FIXTURES, LINEAR, hparams, results, small, written

import ensemble_torch as et
from ensemble_torch.lab import load_results, run_experiment
from ensemble_torch.lab.cli import main
from ensemble_torch.lab.experiments import folder, plan

quick, played = run_folders.quick, run_folders.played
pytestmark = pytest.mark.usefixtures("quick")
ENVIRONMENT = et.environments.Linear(3, 12, noise_std=0.5)


def uniform(random, shape):
    return (random.uniform(*shape) - 0.5) * 12**0.5


def test_every_run_is_kept_in_order(tmp_path, monkeypatch):
    monkeypatch.setitem(plan.CHUNK_RUNS, "cpu", 2)
    names = ["NA", "007", "=x"]
    summary = run_experiment(small(agents=dict.fromkeys(names, et.agents.ES(4))), tmp_path)
    found = load_results(tmp_path)
    assert found.runs.agent.unique().tolist() == found.curves.agent.unique().tolist() == names
    own = found.runs[found.runs.agent == "=x"]
    assert own.run.tolist() == list(range(5))
    assert (
        own.regret[:2].tolist() == et.simulate(ENVIRONMENT, et.agents.ES(4), 40, 2).regrets.tolist()
    )
    assert own.regret.mean() == pytest.approx(summary["agents"]["=x"]["regret"])
    assert found.curves.regret_se.iloc[-1] == pytest.approx(own.regret.sem())


def test_a_simulation_has_the_curve_of_an_experiment(tmp_path, capsys):
    result = et.simulate(ENVIRONMENT, et.agents.LinearTS(), 40, 5, progress=True)
    assert "40/40" in capsys.readouterr().err
    run_experiment(small(), tmp_path)
    expected = load_results(tmp_path).curves.query("agent == 'ts'")[result.curve.columns]
    np.testing.assert_allclose(result.curve, expected)
    long = et.simulate(ENVIRONMENT, et.agents.Uniform(), 1001)
    assert len(long.curve) <= 201 and long.curve.iloc[-1, :2].tolist() == [1001, long.regret]


@pytest.mark.parametrize("workers", [1, 2])
def test_objects_play_as_they_do_in_simulate(tmp_path, workers):
    agents = {
        "object": et.agents.ES(4, perturbation=uniform),
        "online": et.EnsembleSampling(et.LinearHead(3), 4, exploration_floor=0.1),
    }
    inside = {"kind": "es", "members": 4, "perturbation": uniform}
    experiment = small(environment=ENVIRONMENT, agents=agents | {"inside": inside})
    summary = run_experiment(experiment, tmp_path, workers=workers)["agents"]
    for name, agent in agents.items():
        assert summary[name]["regret"] == pytest.approx(
            et.simulate(ENVIRONMENT, agent, 40, 5).regret
        )
    assert summary["inside"] == summary["object"]
    assert hparams(tmp_path / "object")["agent.members"] == 4


def test_changed_objects_are_not_resumed(tmp_path):
    def experiment(members=4, noise_std=0.5, width=1):
        def law(random, shape):
            return width * random.normal(*shape)

        agents = {"es": et.agents.ES(members, perturbation=law)}
        return small(environment=et.environments.Linear(3, noise_std=noise_std), agents=agents)

    assert run_experiment(experiment(), tmp_path) == run_experiment(
        experiment(), tmp_path, resume=True
    )
    for change in ({"members": 5}, {"noise_std": 2.0}, {"width": 2}):
        with pytest.raises(ValueError, match=f"{next(iter(change))} was"):
            run_experiment(experiment(**change), tmp_path, resume=True)
    with pytest.raises(ValueError, match="by pickle"):
        run_experiment(experiment(), tmp_path / "other", workers=2)


def test_a_sweep_plays_each_setting_of_an_agent_once(tmp_path, played):
    grid = {"agents.es.members": [2, 3, 6], "environment.noise_std": [0.5, 2.0]}
    run_experiment(small(sweep=grid), tmp_path)
    assert sorted(name for name, _ in played) == ["es"] * 6 + ["ts"] * 2
    runs = load_results(tmp_path).runs
    assert len(runs) == 6 * 2 * 5
    assert runs.query("agent == 'ts'").groupby("environment.noise_std").regret.nunique().eq(5).all()
    boards = {str(path.parent.relative_to(tmp_path)) for path in tmp_path.rglob("events.*")}
    assert {b for b in boards if b.endswith("ts")} == {
        "shared/1-noise_std=0.5/ts",
        "shared/2-noise_std=2.0/ts",
    }
    tags = {tag for board in boards for tag in written(tmp_path / board) if "/cumulative, l" in tag}
    assert {tag.split()[-1] for tag in tags if tag[0] == "1"} == {"noise_std=0.5", "noise_std=2.0"}
    assert not list(tmp_path.rglob("chunk-*"))


@pytest.mark.parametrize("sweep", [{}, {"agents.es.members": [2, 3]}])
def test_an_added_agent_alone_is_played_on_the_same_problems(tmp_path, played, monkeypatch, sweep):
    monkeypatch.setitem(plan.CHUNK_RUNS, "cpu", 2)
    grown = small(sweep=sweep, agents={"greedy": {"kind": "greedy"}} | small()["agents"])
    run_experiment(grown, tmp_path / "whole")
    run_experiment(small(sweep=sweep), tmp_path / "grown")
    monkeypatch.setitem(plan.CHUNK_RUNS, "cpu", 1)  # As if the new agent needed smaller chunks.
    played.clear()
    run_experiment(grown, tmp_path / "grown", resume=True)
    assert [name for name, _ in played] == ["greedy"] * 3
    assert results(tmp_path / "grown") == results(tmp_path / "whole")


def test_a_sweep_over_environments_has_readable_folders(tmp_path):
    grid = {"environment": [{"kind": "wheel", "delta": 0.5}, LINEAR, et.environments.Wheel()]}
    cells = run_experiment(small(steps=2, agents={"es": {"kind": "es"}}, sweep=grid), tmp_path)
    assert list(cells["cells"]) == [
        "1-wheel delta=0.5",
        "2-linear features=3 actions=12 noise_std=0.5",
        "3-Wheel delta=0.95",
    ]


def test_a_released_sweep_opens_and_gains_an_agent(tmp_path, played):
    out = shutil.copytree(FIXTURES / "sweep-v1", tmp_path / "out")
    before, folders = load_results(out), {path for path in out.iterdir() if path.is_dir()}
    assert before.runs.empty and {"agent", "run", "regret"} <= set(before.runs)
    assert len(before.curves) == 2 * 2 * 6
    experiment = folder.read_json(out / "experiment.json")["experiment"]
    experiment["agents"]["uniform"] = {"kind": "uniform"}
    run_experiment(experiment, out, resume=True)
    after = load_results(out)
    assert [name for name, _ in played] == ["uniform"] * 2
    assert after.runs.agent.unique().tolist() == ["uniform"]
    assert after.curves.query("agent != 'uniform'").reset_index(drop=True).equals(before.curves)
    assert {path for path in out.iterdir() if path.is_dir()} == folders


def test_an_unfinished_or_foreign_folder_is_named(tmp_path):
    with pytest.raises(ValueError, match="is not finished"):
        load_results(FIXTURES / "run-v1")
    with pytest.raises(ValueError, match="is not a run folder"):
        load_results(tmp_path)


def test_a_table_of_rewards_is_played_from_the_command_line(tmp_path, capsys):
    x = np.random.default_rng(0).normal(size=60).round(3)
    lines = ["size,pay [a],Pay [b]", *(f"{one},{one},{-one}" for one in x)]
    (tmp_path / "t.csv").write_text("\n".join(lines))
    command = ["run", str(tmp_path / "t.csv"), "--steps", "60", "--runs", "2", "--rewards"]
    assert main([*command, "pay [*", "--out", str(tmp_path / "out")]) == 0
    assert "1 features, 2 arms" in capsys.readouterr().out
    runs = load_results(tmp_path / "out").runs
    np.testing.assert_allclose(runs.regret + 60 * runs.reward, np.abs(x).sum())
    for wrong, message in (("cost*", "no column 'cost*'"), ("size", "two or more arms")):
        assert main([*command, wrong, "--out", str(tmp_path / "no")]) == 2
        assert message in capsys.readouterr().err


class Gap(et.environments.Environment):
    task = et.Task(features=1, actions=2)

    def __init__(self, gap):
        self._gap = gap

    def next_round(self):
        ones = self.random.uniform(self.runs, 1) ** 0
        return et.environments.Round(ones, ones * ones.new_tensor([0.0, self._gap]))


def test_swept_objects_never_get_each_others_results(tmp_path):
    laws = [lambda random, shape: random.normal(*shape), lambda r, shape: 9 * r.normal(*shape)]
    grid = {"agents.es.perturbation": laws, "agents.ts.noise_std": [1.0, 2.0]}
    run_experiment(small(sweep=grid), tmp_path / "laws")
    found = load_results(tmp_path / "laws").runs.query("agent == 'es'").groupby("cell").regret
    alone = [et.simulate(ENVIRONMENT, et.agents.ES(4, perturbation=law), 40, 5) for law in laws]
    assert found.mean().tolist()[::2] == pytest.approx([result.regret for result in alone])

    agents = {"es": {"kind": "es"}, "uniform": {"kind": "uniform"}}
    grid = {"environment": [Gap(1.0), Gap(100.0)], "agents.es.members": [2, 3]}
    run_experiment(small(steps=4, agents=agents, sweep=grid), tmp_path / "gaps")
    found = load_results(tmp_path / "gaps").runs.query("agent == 'uniform'").groupby("cell").regret
    assert found.mean()["3-Gap gap=100.0,members=2"] == pytest.approx(100 * found.mean().iloc[0])
    with pytest.raises(ValueError, match="could not be told apart"):
        run_experiment(small(sweep={"environment": [Gap(1.0), Gap(1.0)]}), tmp_path / "twins")


def test_an_attribute_that_was_set_later_is_a_changed_setting(tmp_path):
    agent = et.agents.ES(2)
    run_experiment(small(agents={"es": agent}), tmp_path)
    agent.members = 50
    with pytest.raises(ValueError, match="members was unset and is now 50"):
        run_experiment(small(agents={"es": agent}), tmp_path, resume=True)


@pytest.mark.parametrize("repair", [{}, {"bad": {"kind": "ucb"}}])
def test_an_agent_that_failed_can_be_changed_or_removed(tmp_path, repair):
    with pytest.raises(RuntimeError, match="bad failed"):
        run_experiment(small(agents=small()["agents"] | {"bad": {"kind": "logistic-ts"}}), tmp_path)
    repaired = small(agents=small()["agents"] | repair)
    summary = run_experiment(repaired, tmp_path, resume=True)
    assert summary == run_experiment(repaired, tmp_path / "fresh")


def test_an_agents_figures_cannot_replace_the_results(tmp_path):
    class Charted(et.agents.ES):
        def diagnostics(self, x):
            return dict.fromkeys(["step", "regret_se", "coverage"], x[:, 0, 0] * 0 + self.members)

    summary = run_experiment(small(agents={"a": Charted(4), "b": et.agents.ES(4)}), tmp_path)
    assert summary["agents"]["a"] == summary["agents"]["b"]
    assert load_results(tmp_path).curves.own_step.max() == 4
    Charted.diagnostics = lambda self, x: {"mine": 1.0}
    with pytest.raises(RuntimeError, match=r"'mine' of diagnostics must be a \(runs,\) tensor"):
        run_experiment(small(agents={"a": Charted()}), tmp_path / "scalar")


def test_scores_that_are_not_numbers_are_not_played():
    class Broken(et.agents.ES):
        def scores(self, x):
            scores = super().scores(x)
            scores[0, -1], scores[1, :2] = np.nan, 100  # Another run's tie must not hide it.
            return scores

    with pytest.raises(ValueError, match="a score is NaN"):
        et.simulate(ENVIRONMENT, Broken(), 1, runs=3)


def test_an_only_actions_score_must_be_a_number_too():
    class Broken(et.agents.ES):
        def scores(self, x):
            return super().scores(x) * np.nan

    with pytest.raises(ValueError, match="a score is NaN"):
        et.simulate(et.environments.Linear(actions=1), Broken(), 1)
