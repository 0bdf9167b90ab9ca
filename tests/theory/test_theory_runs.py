"""The mismatch and the bounds, measured on simulated runs."""

import math

import numpy as np
import pytest
import torch
from pytest import approx

from ensemble_torch import Simulation, Streams, simulate, theory
from ensemble_torch.agents import ES, UCB1, ConjugateTS, Greedy, LinearTS, Uniform
from ensemble_torch.agents.kinds import build_agent
from ensemble_torch.environments import Bernoulli, Categorical, Drifting, Linear, Poisson
from ensemble_torch.theory.applicable import bounds
from ensemble_torch.theory.monitor import POSTERIOR_DRAWS, MismatchMonitor

SMALL = {"features": 3, "actions": 5, "prior_mean": [0.3, 0, -0.2], "noise_std": 0.7}
TWO_ACTIONS = {"actions": [[1.0], [-1.0]], "prior_mean": 0.2, "prior_cov": 1.0, "noise_std": 0.5}


def watch(environment, agent, steps, runs, when):
    """The finished simulation, and the monitor's figures after each number of steps in `when`."""
    simulation = Simulation(environment, agent, runs, Streams(0))
    monitor, figures = MismatchMonitor(simulation, Streams(0)), []
    for step in range(1, steps + 1):
        simulation.step()
        monitor.observe(simulation)
        if step in when:
            figures.append(monitor.measure(simulation))
    return simulation, figures


def mismatch(agent, steps=20, runs=200):
    return watch(Linear(**SMALL), agent, steps, runs, [steps])[1][0]


def error(values):
    return float(values.std()) / math.sqrt(len(values))


def highest(values):
    return float(values.mean()) + 4 * error(values)


def lowest(values):
    return float(values.mean()) - 4 * error(values)


def test_mismatch_falls_as_the_ensemble_grows():
    few, some, many = (mismatch(ES(members)) for members in (3, 20, 150))
    for name in ("hellinger", "kl"):
        assert lowest(few[name]) > highest(some[name])
        assert lowest(some[name]) > highest(many[name])
    assert highest(many["kl"]) < theory.kl_bound(5, 150, 20)


def test_thompson_sampling_has_only_monte_carlo_mismatch_and_greedy_has_much_more():
    # Two estimates of one law from n draws each are about (K − 1) / 2n apart.
    noise = (5 - 1) / (2 * POSTERIOR_DRAWS)
    exact = mismatch(LinearTS())
    assert lowest(exact["hellinger"]) < noise
    assert lowest(exact["kl"]) < 2 * noise
    assert lowest(mismatch(LinearTS(noise_std=1.0))["hellinger"]) > noise
    assert lowest(mismatch(Greedy())["hellinger"]) > 100 * noise


def test_the_floor_is_the_mismatch_of_true_posterior_draws():
    # The first reward says nothing, so the law is even. Two draws agree half of the time.
    environment = Linear(actions=[[1.0], [-1.0]], noise_std=1e6)
    figures = watch(environment, ES(2), 1, 1000, [1])[1][0]
    for name, if_they_agree in [("hellinger", 2 - math.sqrt(2)), ("kl", math.log(2))]:
        for values in figures[name], figures[f"{name}_floor"]:
            assert lowest(values) < if_they_agree / 2 < highest(values)


def test_an_agent_with_no_known_law_is_not_measured():
    class Opaque(Uniform):
        def law(self, x, random):
            return None

    assert mismatch(Opaque(), steps=1, runs=2) == {}


@pytest.mark.parametrize(
    "spec",
    [
        {"kind": "es"},
        {"kind": "es", "noise_std": "auto"},
        {"kind": "es", "head": "mlp", "members": 2},
        {"kind": "ts"},
        {"kind": "ucb"},
        {"kind": "epsilon-greedy", "epsilon": 0.5},
        {"kind": "ensemble++"},
    ],
    ids=str,
)
def test_measuring_never_changes_a_run(spec):
    environment = Linear(**SMALL)
    agent = build_agent(spec, environment.task)
    watched, figures = watch(environment, agent, 30, 8, [1, 5, 20])
    assert figures[-1]["kl"].isfinite().all()
    assert torch.equal(watched.regret, simulate(environment, agent, 30, 8).regrets)


def test_regret_is_under_theorems_1_and_2_where_they_beat_a_uniform_policy():
    environment, agent = Linear(**TWO_ACTIONS), ES(4000)
    steps = np.array([1, 2, 5, 10, 20, 50, 100])
    played, figures = watch(environment, agent, 100, 50, steps)
    hellinger = np.array([float(point["hellinger"].mean()) for point in figures])
    curves = bounds(environment, agent, steps, hellinger, 0)
    uniform = simulate(environment, Uniform(), 100, 2000).regrets
    for name in ("regret_bound_theorem_1", "regret_bound_theorem_2"):
        assert highest(played.regret) < curves[name][-1] < lowest(uniform)
    stated = theory.ensemble_bound(**TWO_ACTIONS, members=4000, steps=100)
    assert curves["regret_bound_theorem_1"][-1] == approx(stated.total)
    assert curves["kl_bound_lemma_4"][-1] == theory.kl_bound(2, 4000, 100)


def test_theorem_2_needs_its_mismatch_term_to_cover_a_bad_agent():
    environment, steps = Linear(**TWO_ACTIONS), np.arange(1, 61)
    played, figures = watch(environment, Uniform(), 60, 200, steps[::10])
    hellinger = np.full(60, np.nan)
    hellinger[::10] = [float(point["hellinger"].mean()) for point in figures]
    curve = bounds(environment, Uniform(), steps, hellinger, 0)["regret_bound_theorem_2"]
    stated = theory.mismatch_bound(**TWO_ACTIONS, mismatch=np.zeros(60))
    assert stated.total < lowest(played.regret) < highest(played.regret) < curve[-1]


def test_the_theorem_2_curve_sums_the_mismatch_before_each_step():
    environment, steps = Linear(**TWO_ACTIONS), np.array([1, 2, 3])
    curves = bounds(environment, Greedy(), steps, np.array([0.5, 0.2, 0.1]), 0)
    stated = theory.mismatch_bound(**TWO_ACTIONS, mismatch=[2, 0.5, 0.2])
    assert curves["regret_bound_theorem_2"][-1] == approx(stated.total)


@pytest.mark.parametrize(
    ("environment", "agent", "steps"),
    [
        (Bernoulli([0.05, 0.95]), ConjugateTS(), 1500),
        (Bernoulli([0.1, 0.9, 0.3]), UCB1(), 1000),
        (Linear(**TWO_ACTIONS), LinearTS(), 200),
    ],
    ids=["two-arm TS", "UCB1", "linear TS"],
)
def test_regret_is_under_an_agents_own_bound_where_it_beats_a_uniform_policy(
    environment, agent, steps
):
    (curve,) = bounds(environment, agent, np.array([steps]), None, 0).values()
    played, uniform = (simulate(environment, each, steps, 200) for each in (agent, Uniform()))
    assert highest(played.regrets) < curve[0] < lowest(uniform.regrets)


LINEAR = Linear(actions=[[1, 0], [0, 1], [1, 1]], prior_mean=[1, 0], prior_cov=[1, 2])
PAIR, UNIT, WIDE = Bernoulli([0.4, 0.6]), [0, 0.5, 1], [0, 1, 2]
CHANCES = [[0.2, 0.3, 0.5], [0.5, 0.3, 0.2]]
OWN = {"regret_bound_theorem_1", "kl_bound_lemma_4"}


@pytest.mark.parametrize(
    ("environment", "agent", "expected"),
    [
        (LINEAR, ES(), OWN),
        (LINEAR, ES(solver="newton"), OWN),
        (LINEAR, ES(solver={"kind": "newton", "capacity": 50}), set()),
        (LINEAR, ES(solver="adam"), set()),
        (LINEAR, ES(head="mlp"), set()),
        (LINEAR, ES(head={"bias": True}), set()),
        (LINEAR, ES(head={"prior_mean": 0}), set()),
        (LINEAR, ES(head={"prior_cov": 1}), set()),
        (LINEAR, ES(noise_std=2.0), set()),
        (LINEAR, ES(noise_std="auto"), set()),
        (LINEAR, ES(forgetting=0.01), set()),
        (LINEAR, LinearTS(), {"regret_bound_theorem_2"}),
        (LINEAR, LinearTS(noise_std=2.0), set()),
        (LINEAR, Greedy(), set()),
        (Linear(features=2, actions=3), ES(), OWN),
        (Linear(features=2, actions=3, theta=[1, 0]), ES(), set()),
        (Drifting(features=2, actions=3), ES(), set()),
        (PAIR, ConjugateTS(), {"regret_bound_two_arm_ts"}),
        (PAIR, ConjugateTS(prior=[1, 1]), {"regret_bound_two_arm_ts"}),
        (PAIR, ConjugateTS(prior=[2, 1]), set()),
        (PAIR, ES(), set()),
        (Bernoulli([0.4, 0.5, 0.6]), ConjugateTS(), set()),
        (Categorical(CHANCES, UNIT), ConjugateTS(), set()),
        (Categorical(CHANCES, UNIT), UCB1(), {"regret_bound_ucb1"}),
        (Categorical(CHANCES, WIDE), UCB1(), set()),
        (Poisson([0.4, 0.6]), UCB1(), set()),
    ],
)
def test_a_bound_is_given_only_where_its_assumptions_hold(environment, agent, expected):
    steps = np.array([1, 100])
    assert set(bounds(environment, agent, steps, None, delay=0)) == expected
    assert not bounds(environment, agent, steps, None, delay=1)


@pytest.mark.parametrize("environment", [PAIR, Drifting(), Linear(features=1, theta=[1])])
def test_the_mismatch_needs_an_exact_posterior(environment):
    with pytest.raises(ValueError, match="needs a linear environment"):
        watch(environment, Uniform(), 1, 1, [])
