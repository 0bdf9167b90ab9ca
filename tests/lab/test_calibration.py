"""Whether members are spread like the posterior, and the warnings of an experiment."""

import pytest
import run_folders
import scipy.stats
from run_folders import small, written

import ensemble_torch as et
from ensemble_torch.gaussian import student_quantile
from ensemble_torch.lab import load_results, run_experiment
from ensemble_torch.theory.calibration import calibration

quick = run_folders.quick
pytestmark = pytest.mark.usefixtures("quick")


@pytest.mark.parametrize("freedom", [1, 2, 9, 200, 10**6])
def test_students_quantile(freedom):
    assert student_quantile(0.9, freedom) == pytest.approx(scipy.stats.t.ppf(0.95, freedom), 1e-6)


@pytest.mark.parametrize("members", [2, 5, 50])
def test_true_draws_show_the_nominal_level_for_any_size(members):
    draws = et.Streams(0).open("test").normal(4000, members + 1, 1)
    figures = calibration(draws[:, 1:], draws[:, 0])
    gaps = figures["coverage"] - 0.9, figures["member_variance"] - figures["squared_error"]
    for gap in gaps:
        assert abs(gap.mean()) < 4 * gap.std() / 4000**0.5


def test_exact_members_are_calibrated_and_collapsed_or_inflated_ones_are_not(tmp_path):
    def scaled(scale):
        return {"kind": "es", "prior_scale": scale, "perturbation_scale": scale}

    agents = {"exact": scaled(1), "collapsed": scaled(0.3), "inflated": scaled(3)}
    agents |= {"ts": {"kind": "ts"}, "greedy": {"kind": "greedy"}, "ids": {"kind": "ids"}}
    experiment = small(runs=400, steps=30, agents=agents)
    plain = run_experiment(experiment, tmp_path / "plain")
    assert run_experiment(experiment, tmp_path / "out", calibration=True) == plain
    last = load_results(tmp_path / "out").curves.groupby("agent").last()
    errors = (last.coverage - 0.9) / last.coverage_se
    assert abs(errors.exact) < 4 and abs(errors.ts) < 4
    assert errors.collapsed < -4 and errors.inflated > 4
    assert (
        last.spread_to_error.collapsed < last.spread_to_error.exact < last.spread_to_error.inflated
    )
    assert errors[["greedy", "ids"]].isna().all()


def test_calibration_is_in_reward_units_in_any_environment(tmp_path):
    environment = {"kind": "gaussian", "means": [1000, 1100], "noise_std": 50}
    agents = {"es": {"kind": "es", "head": "mlp", "noise_std": "auto"}}
    run_experiment(small(environment=environment, agents=agents, calibration=True), tmp_path)
    last = load_results(tmp_path).curves.iloc[-1]
    assert last.coverage > 0 and last.squared_error < 100**2


@pytest.mark.parametrize(
    ("settings", "trouble"),
    [
        ({"noise_std": 0.01}, "has collapsed"),
        ({"head": "mlp", "solver": {"kind": "adam", "learning_rate": 3}}, "diverged"),
        ({"noise_std": 100.0, "head": {"prior_cov": 1e4}}, "without learning"),
    ],
)
def test_an_experiment_reports_trouble_as_the_online_agent_does(tmp_path, settings, trouble):
    agents = {"bad": {"kind": "es"} | settings, "good": {"kind": "es"}}
    with pytest.warns(et.EnsembleWarning, match=f"bad: .*{trouble} in . of the 5 runs"):
        summary = run_experiment(small(steps=520, agents=agents), tmp_path)
    assert list(summary["warnings"]) == ["bad"]
    ((_, text),) = written(tmp_path / "bad")["health warnings/text_summary"]
    assert trouble in text.tensor.string_val[0].decode()


def test_a_variant_is_measured_by_its_scores_and_a_warm_up_is_left_out(tmp_path):
    class Variant(et.agents.ES):
        def scores(self, x):
            return super().scores(x)

    experiment = small(agents={"variant": Variant(), "phe": {"kind": "phe", "warm_up": 5}})
    plain = run_experiment(experiment, tmp_path / "plain")
    assert run_experiment(experiment, tmp_path / "out", calibration=True) == plain
    curves = load_results(tmp_path / "out").curves.dropna(subset="coverage")
    assert curves.groupby("agent").step.min().to_dict() == {"variant": 1, "phe": 5}
