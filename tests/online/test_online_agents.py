"""Every kind of agent, and a user's own, in a program."""

import numpy as np
import pytest
import torch

import ensemble_torch as et
from ensemble_torch import agents
from ensemble_torch.agents.arms import ArmsAgent
from ensemble_torch.environments import Linear, Wheel

SMALL = {"kind": "mlp", "hidden": [8]}
BUILT_IN = [name for name in agents.__all__ if name not in ("Agent", "ModelAgent")]


class Averages(agents.Agent):
    """A user's agent with random scores and a model of its own. It ignores the context."""

    def setup(self):
        self.totals = torch.zeros(self.runs, self.task.actions, dtype=torch.float64)
        self.plays = torch.ones_like(self.totals)

    def scores(self, x):
        return (self.totals + self.random.normal(*self.totals.shape)) / self.plays

    def learn(self, x, action, reward):
        self.totals[range(self.runs), action] += reward
        self.plays[range(self.runs), action] += 1


class BestOfTwo(agents.ES):
    """Its scores are not a member's, so it must not inherit the members' vote."""

    def scores(self, x):
        return torch.maximum(super().scores(x), super().scores(x))


OWN = {"Averages": Averages, "BestOfTwo": lambda: BestOfTwo(4)}


def build(name):
    if name in OWN:
        return OWN[name]()
    kind = getattr(agents, name)
    return kind(head=SMALL) if getattr(kind, "_default_head", "") == "mlp" else kind()


def cases():
    for name in [*BUILT_IN, *OWN]:
        yield name, 3
        if not isinstance(build(name), ArmsAgent | Averages):
            yield name, None


def play(agent, steps, seed):
    """Arm 1 is the best, and so is a candidate whose first feature is positive."""
    rng, decisions = np.random.default_rng(seed), []
    for _ in range(steps):
        x = rng.normal(size=2 if agent.arms else (rng.integers(2, 5), 2))
        decisions.append(decision := agent.act(x))
        good = decision.action == 1 if agent.arms else decision.x[0] > 0
        agent.update(decision, rng.random() < (0.9 if good else 0.1))
    return decisions


@pytest.mark.parametrize(("name", "arms"), list(cases()))
def test_every_agent_acts_learns_takes_masks_and_is_saved(name, arms, tmp_path):
    agent = et.OnlineAgent(build(name), features=2, arms=arms, seed=0, draws=20)
    rng = np.random.default_rng(0)
    x, logged = rng.normal(size=(90, 2) if arms else (90, 3, 2)), np.arange(90) % 3
    good = logged == 1 if arms else x[range(90), logged, 0] > 0
    agent.observe(x, logged, good)
    decisions = play(agent, 20, seed=1)
    assert all(0 < decision.probability <= 1 for decision in decisions)

    probe = [0.3, -0.2] if arms else [[-1.5, 0.0], [1.5, 0.0], [-1.0, 0.2]]
    best = agent.probabilities(probe, exploit=True)
    assert best.tolist() == pytest.approx([1 / 3] * 3 if name == "Uniform" else [0, 1, 0])
    masked = agent.act([probe] * 10, mask=[True, False, True], top_k=2)
    assert set(masked.action.flatten().tolist()) == {0, 2}
    law = agent.probabilities(probe, mask=[True, False, True])
    assert law[1] == 0 and law.sum() == pytest.approx(1)

    agent.save(tmp_path / "agent")
    loaded = et.load(tmp_path / "agent", agent=build(name) if name in OWN else None)
    assert type(loaded) is et.OnlineAgent
    assert play(loaded, 12, seed=2) == play(agent, 12, seed=2)
    assert loaded.diagnostics() == agent.diagnostics()


def calibration_errors(decisions, action):
    """E[1{A = a} / p] is 1 only if p is the chance of the action taken. In standard errors."""
    weights = np.array([(d.action == action) / d.probability for d in decisions])
    return abs(weights.mean() - 1) / weights.std() * len(weights) ** 0.5


@pytest.mark.parametrize("name", ["LinearTS", "ConjugateTS", "Laplace", "Averages", "BestOfTwo"])
def test_a_vote_share_is_an_exact_propensity(name):
    built = build(name)
    built.noise_std = 1.0  # Without it, all actions tie until there are data.
    agent = et.OnlineAgent(built, 2, 2, seed=1, draws=4, exploration_floor=0.2)
    decisions = [agent.act([0.5, -1.0]) for _ in range(1200)]
    assert max(calibration_errors(decisions, action) for action in (0, 1)) < 4
    # The share in another four draws is unbiased too, but is not a propensity.
    others = [agent.probabilities([0.5, -1.0]) for _ in decisions if agent.act([0.5, -1.0])]
    wrong = [
        et.Decision(d.action, float(p[d.action]), d.x)
        for d, p in zip(decisions, others, strict=True)
    ]
    assert max(calibration_errors(wrong, action) for action in (0, 1)) > 4


@pytest.mark.parametrize("name", ["LinearTS", "Averages"])
def test_probabilities_are_those_of_the_next_act_and_change_nothing(name):
    watched, quiet = (et.OnlineAgent(build(name), 2, 3, seed=0) for _ in range(2))
    for x in np.random.default_rng(0).normal(size=(5, 2)):
        law, _ = watched.probabilities(x), watched.act(x, exploit=True)
        decision = watched.act(x)
        assert decision == quiet.act(x)
        assert decision.probability == pytest.approx(law[decision.action].item())


def test_an_agents_own_exploration_and_the_floor_add_up():
    agent = et.OnlineAgent(agents.EpsilonGreedy(0.2), 1, 4, seed=0, exploration_floor=0.5)
    agent.observe([[1.0]] * 8, [0, 1, 2, 3] * 2, [0, 1, 0, 0] * 2)
    assert agent.probabilities([1.0], [1, 1, 1, 0]).tolist() == pytest.approx([0.2, 0.6, 0.2, 0])


def test_scores_that_are_not_random_are_computed_once():
    class Counting(agents.Uniform):
        calls = 0

        def scores(self, x):
            self.calls += 1
            return torch.eye(3)[[self.calls % 3]]

    agent = et.OnlineAgent(Counting(), 1, 3)
    assert [agent.act([0]).action for _ in range(4)] == [1, 2, 0, 1]


def test_ensemble_sampling_is_the_online_agent_around_es():
    general = et.OnlineAgent(agents.ES(5, head=SMALL), 2, 3, seed=4)
    special = et.EnsembleSampling(et.MLPHead(2, 3, [8]), 5, seed=4)
    assert play(general, 40, 0) == play(special, 40, 0)


def test_a_reward_that_the_family_cannot_pay_is_refused():
    with pytest.raises(ValueError, match="between 0 and 1"):
        et.OnlineAgent(agents.ConjugateTS(), 1, 2).observe([1], 0, 2.5)
    counts = et.OnlineAgent(agents.FollowTheLeader(), 1, 2, family="poisson")
    counts.observe([[1], [1]], [0, 1], [2, 7])
    assert counts.act([1]).action == 1
    with pytest.raises(ValueError, match="needs the setting 'noise_std'"):
        et.OnlineAgent(agents.ConjugateTS(), 1, 2, family="gaussian")


def test_an_online_agent_is_simulated_as_a_fresh_copy():
    head, environment = et.LinearHead(3), Linear(features=3, actions=5)
    online = et.EnsembleSampling(head, 4, prior_scale=0.5, seed=0)
    online.observe(np.ones((1, 3)), 0, 100.0)
    same = agents.ES(4, head=head, noise_std="auto", prior_scale=0.5)
    found = [et.simulate(environment, agent, 30, 4).regrets for agent in (online, same)]
    assert torch.equal(*found)
    online.exploration_floor = 1.0
    found = [et.simulate(environment, a, 30, 4).regrets for a in (online, agents.Uniform())]
    assert torch.equal(*found)
    with pytest.raises(ValueError, match="needs features=2"):
        et.simulate(Wheel(), online, 1)
