"""No run settles on a mistake. These are short forms of the traps in experiments/suite."""

import math

import numpy as np
import pytest
import torch
from suite import cells, traps

import ensemble_torch as et
from ensemble_torch.model.tuning import scales
from ensemble_torch.model.tuning.constants import Constants

NO_PRIZES, NO_RULE = Constants(rare_weight=0), Constants(rare_weight=0, temperature_slope=0)
TRAPS = {
    # The problem, its steps, the loss in a step of a run that is stuck, and what leaves many so.
    "a dear offer": (traps.Offers([2, 30], [0.2, 0.04]), 1500, 0.4, NO_PRIZES),
    "offers as ids": (traps.OffersAsIds([2, 30], [0.2, 0.04]), 1500, 0.4, NO_PRIZES),
    "a mailing": (traps.Offers([0, 15], [0, 0.1], 0.5, features=2), 1000, 0.5, NO_PRIZES),
    "a rare segment": (traps.RareSegment(), 3000, 0.04, NO_RULE),
    "ids": (traps.Catalogue(16), 1000, 0.15, NO_RULE),
    "a new id": (traps.Catalogue(10, launch=200), 1000, 0.5, NO_RULE),
    "a fixed pool": (traps.FixedPool(12, 50), 1000, 0.15, NO_RULE),
}
RUNS = 100


@pytest.mark.parametrize("name", TRAPS)
def test_at_most_a_tenth_of_the_runs_are_stuck(name):
    environment, steps, loss, fault = TRAPS[name]

    def stuck(constants):
        agent = et.agents.ES(head="linear")
        agent._constants = constants
        return (cells.outcome_of(environment, agent, steps, RUNS, 0).late > loss).double().mean()

    most = 0.1 + 3 * math.sqrt(0.1 * 0.9 / RUNS)
    assert stuck(Constants()) < most < stuck(fault)


class AsArms(traps.Catalogue):
    def __init__(self, items):
        super().__init__(items)
        self.task = et.Task(0, items)

    def next_round(self):
        return et.environments.Round(self.values[:, :0], self.values)


def test_items_do_about_as_well_as_one_hot_candidates_as_they_do_as_arms(monkeypatch):
    def regrets(environment):
        return et.simulate(environment, et.agents.ES(members=10), 2000, RUNS).regrets

    def excess_in_errors():
        excess = et.Result(regrets(traps.Catalogue(16)) - 1.25 * as_arms)
        return excess.regret / excess.regret_se

    as_arms = regrets(AsArms(16))
    assert excess_in_errors() < 3
    for module in (scales, et.model.scaler):  # A column that has never varied is then ignored.
        monkeypatch.setattr(module, "for_rows", lambda found: found)
    assert excess_in_errors() > 3


@pytest.mark.parametrize("candidates", [False, True])
def test_a_neglected_action_keeps_gaining_in_chance(candidates):
    """It was unlucky in its first ten plays, and only the other has been played since."""
    rng, chances = np.random.default_rng(0), []
    agent = et.EnsembleSampling(et.LinearHead(*((2,) if candidates else (0, 2))), 4000, seed=0)
    x = np.eye(2) if candidates else np.empty(0)

    def observe(action, mean, rows):
        agent.observe(np.tile(x, (rows, *[1] * x.ndim)), [action] * rows, rng.normal(mean, 1, rows))

    observe(1, -1, 10)
    for rows in (54, 448, 3584):
        observe(0, 0, rows)
        chances.append(agent.probabilities(x)[1].item())
    errors = np.sqrt(np.array(chances[1:]) / 4000)
    assert (np.diff(chances) > 3 * errors).all()


def test_an_actions_score_ignores_the_other_candidates():
    rng, agent = np.random.default_rng(0), et.EnsembleSampling(et.LinearHead(3), seed=0)
    agent.observe(rng.normal(size=(200, 1, 3)) * [1, 1, 0.01], np.zeros(200), rng.random(200) < 0.2)
    pool = torch.tensor(rng.normal(size=(1, 6, 3)))
    whole, part = (agent._agent.score_samples(x, None, 0) for x in (pool, pool[:, :2]))
    torch.testing.assert_close(whole[..., :2], part)


def test_an_agent_of_your_own_gets_the_same_rule():
    rng, agent = np.random.default_rng(0), et.EnsembleSampling(et.LinearHead(2, 2), seed=0)
    arm = (np.arange(256) % 32 == 0).astype(int)
    agent.observe(rng.normal(size=(256, 2)), arm, 900 + 50 * (1 - arm) * (rng.random(256) < 0.3))
    inner, x = agent._agent, torch.ones(1, 2, dtype=torch.float64)
    scores = inner.tempered(inner.outputs(x))
    torch.testing.assert_close(scores, inner.score_samples(x, None, 0))
    assert scores[..., 1].max() > agent.predict(x[0])[:, 1].max()
    for one in (inner.outputs(x, torch.tensor([3])), inner.outputs(x)[:, 3]):
        with pytest.raises(ValueError, match="tempered needs all 10 members"):
            inner.tempered(one)


@pytest.mark.parametrize("base", [et.agents.ModelAgent, et.agents.ES])
@pytest.mark.parametrize("likelihood", ["gaussian", "poisson"])
def test_scores_are_in_reward_units_whatever_the_base_class(base, likelihood):
    class Mean(base):
        members = 10

        def scores(self, x):
            return self.outputs(x).mean(1)

    agent, arm = et.OnlineAgent(Mean(likelihood=likelihood), 1, 2, seed=0), np.arange(200) % 2
    agent.observe(np.zeros((200, 1)), arm, np.random.default_rng(0).poisson(100 + 100 * arm))
    assert [agent.act([0.0], offsets=[0, -cost]).action for cost in (90, 110)] == [1, 0]


BASELINES = [
    "ts",
    "ensemble++",
    "phe",
    "ids",
    "neural-linear",
    "laplace",
    "bootstrap",
    "hypermodel",
]


@pytest.mark.parametrize("kind", BASELINES)
def test_a_baseline_is_not_narrowed_unless_it_asks_for_the_defaults_rule(kind):
    def after_rows(**settings):
        rng, task = np.random.default_rng(0), et.Task(3, 2)
        agent = et.OnlineAgent(
            et.agents.kinds.build_agent({"kind": kind, **settings}, task), 3, 2, 0
        )
        agent.observe(rng.normal(size=(64, 3)), np.arange(64) % 2, rng.normal(size=64))
        return agent.diagnostics()["temperature"], agent.probabilities(rng.normal(size=(50, 3)))

    (default, usual), (_, full), (auto, narrowed) = (
        after_rows(**given) for given in ({}, {"temperature": 1}, {"temperature": "auto"})
    )
    assert default == 1 > auto and torch.equal(usual, full)
    assert not torch.equal(narrowed, full)


def test_the_defaults_rule_frees_thompson_sampling_too():
    environment, steps, loss, _ = TRAPS["a dear offer"]
    auto, plain = (
        (cells.outcome_of(environment, agent, steps, RUNS, 0).late > loss).double().mean()
        for agent in (et.agents.LinearTS(temperature="auto"), et.agents.LinearTS())
    )
    assert auto < 0.1 + 3 * math.sqrt(0.1 * 0.9 / RUNS) < plain
