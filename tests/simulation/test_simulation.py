"""The interaction loop: regret, delay, and what runs and agents do and do not share."""

import numpy as np
import pytest
import torch

import ensemble_torch as et
from ensemble_torch.agents import ES, Agent, Uniform
from ensemble_torch.environments import (
    Classification,
    Drifting,
    Linear,
    Network,
    RiskyMushroom,
    Wheel,
)
from ensemble_torch.simulation import Result
from ensemble_torch.solvers import Adam

LINEAR = {"features": 3, "actions": 7, "noise_std": 0.5, "prior_cov": 2.0}
TABLE = np.random.default_rng(0).normal(size=(11, 4))
ENVIRONMENTS = {
    "linear": Linear(**LINEAR),
    "drifting": Drifting(half_life=10, **LINEAR),
    "wheel": Wheel(0.5),
    "network": Network(features=3, hidden=6, actions=7, noise_std=0.5),
    "table": Classification(TABLE, np.arange(11) % 3),
}


class Scripted(Agent):
    """Plays the actions in turn from `first`, and keeps what it is taught."""

    def __init__(self, first=0):
        self.next, self.lessons = first, []

    def scores(self, x):
        self.next += 1
        return torch.eye(self.task.actions)[[(self.next - 1) % self.task.actions] * self.runs]

    def learn(self, x, action, reward):
        self.lessons.append((x, action, reward))


def record(environment, agent, steps, runs=5, seed=0, delay=0):
    """The finished simulation, and its history as tensors of (steps, runs, ...)."""
    simulation, history = et.Simulation(environment, agent, runs, et.Streams(seed), delay), []
    for _ in range(steps):
        simulation.step()
        now = simulation.round
        parts = now.x, now.means, simulation.action, simulation.paid, simulation.regret
        history.append([part.clone() for part in parts])
    names = "x", "means", "action", "paid", "regret"
    history = dict(zip(names, map(torch.stack, zip(*history, strict=True)), strict=True))
    history["mean"] = history["means"].gather(2, history["action"][..., None])[..., 0]
    return simulation, history


def test_regret_is_never_negative_when_the_best_arm_changes():
    simulation, seen = record(ENVIRONMENTS["drifting"], ES(4, forgetting=0.1), 100)
    best = seen["means"].argmax(2)
    assert (best != best[0]).any(0).all()
    assert (seen["regret"][0] >= 0).all() and (seen["regret"].diff(dim=0) >= 0).all()
    torch.testing.assert_close(seen["regret"], (seen["means"].amax(2) - seen["mean"]).cumsum(0))
    torch.testing.assert_close(simulation.reward, seen["paid"].sum(0))
    assert simulation.optimal.tolist() == (seen["action"] == best).sum(0).tolist()


def test_drift_keeps_the_prior_and_has_its_half_life():
    runs, drifting = 4000, Drifting(8, actions=np.eye(2), prior_mean=3.0, prior_cov=2.5)
    unit = (record(drifting, Uniform(), 17, runs)[1]["means"] - 3) / 2.5**0.5
    for step, correlation in [(0, 1), (8, 0.5), (16, 0.25)]:
        errors = torch.cat([unit[step], unit[step] ** 2 - 1, unit[0] * unit[step] - correlation], 1)
        assert (errors.mean(0).abs() < 4 * errors.std(0) / runs**0.5).all()


@pytest.mark.parametrize("delay", [0, 1, 6])
@pytest.mark.parametrize("name", ENVIRONMENTS)
def test_a_late_reward_comes_with_its_own_input_and_action(name, delay):
    simulation, seen = record(ENVIRONMENTS[name], Scripted(), 15, delay=delay)
    taught = map(torch.stack, zip(*simulation.agent.lessons, strict=True))
    for lesson, key in zip(taught, ["x", "action", "paid"], strict=True):
        assert torch.equal(lesson, seen[key][: 15 - delay])


def test_an_ensemble_pays_for_a_delay_and_still_learns():
    prompt, late, never = (
        et.simulate(ENVIRONMENTS["linear"], ES(), 200, 100, delay=delay).regrets
        for delay in (0, 20, 200)
    )
    for gap in (Result(late - prompt), Result(never / 3 - late)):
        assert gap.regret > 4 * gap.regret_se


@pytest.mark.parametrize("name", ENVIRONMENTS)
def test_different_agents_face_the_same_problems_and_noise(name):
    def faced(agent, seed=0):
        seen = record(ENVIRONMENTS[name], agent, 25, seed=seed)[1]
        return seen["action"], torch.cat(
            [part.flatten() for part in (seen["x"], seen["means"], seen["paid"] - seen["mean"])]
        )

    (actions, problem), (other_actions, other_problem) = faced(Scripted()), faced(ES(4))
    assert not torch.equal(actions, other_actions)
    torch.testing.assert_close(problem, other_problem, rtol=0, atol=1e-12)
    assert not torch.allclose(problem, faced(Scripted(), seed=1)[1])


def test_a_gamble_does_not_depend_on_earlier_actions():
    poisonous = RiskyMushroom(TABLE, [0] + [1] * 10)
    scripted, uniform = (record(poisonous, agent, 60)[1] for agent in (Scripted(), Uniform()))
    both_eat = (scripted["action"] == 1) & (uniform["action"] == 1)
    assert set(scripted["paid"][both_eat].tolist()) == {5, -35}
    assert torch.equal(scripted["paid"][both_eat], uniform["paid"][both_eat])


@pytest.mark.parametrize(
    "agent",
    [
        # Which draw perturbs which row at a refit depends on the padding, so these have none.
        ES(4, perturbation_scale=0),
        ES(4, forgetting=0.05, perturbation_scale=0),
        ES(4, head="mlp", solver=Adam(batch_size=8, capacity=20)),
        ES(4, head="mlp", solver=Adam(batch_size=8, autograd=True)),
        ES(4, head="mlp", likelihood="bernoulli", perturbation_scale=0),
    ],
    ids=["linear", "forgetting", "mlp", "autograd", "clicks"],
)
def test_one_runs_data_never_reaches_another(agent):
    class Spoiled(Classification):
        def next_round(self):
            now = super().next_round()
            now.x[0] = 1e3 * now.x[0] + 50
            now.means[0] = 1 - now.means[0]
            return now

        def reward(self, action, mean):
            paid = mean.clone()
            paid[0] *= 1 if agent.likelihood == "bernoulli" else 1e4
            return paid

    def outputs(environment):
        simulation = record(environment(TABLE, np.arange(11) % 3), agent, 40)[0]
        return simulation.agent.outputs(torch.from_numpy(TABLE[:5]))

    plain, spoiled = outputs(Classification), outputs(Spoiled)
    assert not torch.allclose(plain[0], spoiled[0])
    # An arm's rows are padded with zeros to the longest run's, which can reorder a BLAS sum.
    torch.testing.assert_close(plain[1:], spoiled[1:], rtol=0, atol=1e-9)


def test_runs_share_no_randomness():
    """On one fixed problem, any shared draw would spread a seed's mean past its standard error."""
    fixed = Linear(actions=TABLE, theta=[1, -1, 0.5, 0], noise_std=1.5)

    def excess_variance(environment, seeds=40):
        results = [et.simulate(environment, ES(2), 10, 100, seed) for seed in range(seeds)]
        stated = np.mean([result.regret_se**2 for result in results])
        ratio = np.var([result.regret for result in results], ddof=1) / stated
        return (ratio - 1) / (2 / (seeds - 1)) ** 0.5

    class SharedNoise(Linear):
        def reward(self, action, mean):
            return mean + self.noise_std * self.random.normal(1)

    assert abs(excess_variance(fixed)) < 4
    assert excess_variance(SharedNoise(actions=TABLE, theta=fixed.fixed_theta, noise_std=1.5)) > 4


def test_a_simulation_leaves_its_agent_and_environment_to_be_used_again():
    agent = ES(4, head="mlp")
    first, again = (et.simulate(ENVIRONMENTS["drifting"], agent, 20, 5).regrets for _ in range(2))
    assert torch.equal(first, again) and len(first.unique()) == 5
