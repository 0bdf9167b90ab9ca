"""Named arms and labelled columns."""

import numpy as np
import pandas as pd
import pytest
import torch

import ensemble_torch as et

RANDOM = np.random.default_rng(0)
LOG = pd.DataFrame({"age": RANDOM.normal(size=80), "visits": RANDOM.normal(size=80)})
OFFER = RANDOM.integers(1, 5, 80)
PAID = (OFFER == 1) + 0.5 * LOG.age


def offers(arms=(1, 2, 3, 4)):
    return et.EnsembleSampling(et.LinearHead(2, arms=arms), seed=0)


@pytest.mark.parametrize("settings", [{}, {"noise_std": 0.5}, {"likelihood": "bernoulli"}])
def test_a_test_of_named_arms_needs_no_context(tmp_path, settings):
    agent = et.EnsembleSampling(et.LinearHead(0, arms=["red", "green"]), seed=0, **settings)
    rates, random = {"red": 0.1, "green": 0.3, "blue": 0.9}, np.random.default_rng(0)
    for step in range(200):
        if step == 50:
            assert agent.add_arm("blue") == 2
        decision = et.Decision.from_json(agent.act().to_json())
        assert decision.arm == agent.arm_names[decision.action]
        agent.update(decision, random.random() < rates[decision.arm])
    agent.save(tmp_path / "agent")
    agent = et.load(tmp_path / "agent")
    assert agent.act(exploit=True).arm == "blue"
    figures = agent.diagnostics()
    assert sum(figures[f"rewards/{name}"] for name in rates) == figures["rewards"] == 200
    assert figures["rewards/blue"] > 100
    agent.retire_arm("blue")
    agent.fit(None, ["red", "green"], [1, 0]).observe(None, "red", 1.0)
    assert agent.probabilities()[2] == 0
    assert agent.diagnostics()["rewards/red"] == figures["rewards/red"] + 2


def test_any_agent_takes_names():
    agent = et.OnlineAgent(et.agents.ConjugateTS(), 0, ["a", "b: c"], seed=0)
    agent.observe(None, ["b: c"] * 30 + ["a"] * 30, [1] * 30 + [0] * 30)
    batch = agent.act(np.empty((2, 0)), top_k=2)
    assert batch.arm == [["b: c", "a"]] * 2
    assert batch[1].arm == ["b: c", "a"] and batch[1, 1].arm == "a"


@pytest.mark.parametrize(
    "actions",
    [
        OFFER,
        pd.Series(OFFER),
        OFFER.astype(float),
        OFFER.astype(str),
        torch.tensor(OFFER),
        OFFER - 1,
    ],
)
@pytest.mark.parametrize("names_from", ["head", "encoding"])
def test_every_path_matches_actions_to_the_same_arms(actions, names_from):
    def new():
        if names_from == "head":
            return offers()
        encoding = et.TableEncoding.fit(LOG, arms=[1, 2, 3, 4])
        return et.EnsembleSampling(et.LinearHead(2, 4), seed=0, encoding=encoding)

    by_column = new().fit(LOG.assign(offer=OFFER * 1.0, paid=PAID), "offer", "paid")
    assert by_column.act(LOG.iloc[0], exploit=True).action == 0
    assert torch.equal(new().fit(LOG, actions, PAID).weights, by_column.weights)


def test_a_number_that_could_be_either_is_refused():
    agent = offers()
    for ambiguous in (lambda: agent.observe([0, 0], 2, 1.0), lambda: agent.retire_arm(2)):
        with pytest.raises(ValueError, match="name or another arm's index"):
            ambiguous()
    with pytest.raises(ValueError, match="unknown action 0; choose from: 1, 2, 3, 4"):
        agent.observe(np.zeros((2, 2)), [0, 4], [1, 1])
    agent.observe([0, 0], "2", 1.0)
    assert agent.diagnostics()["rewards/2"] == agent.diagnostics()["rewards"] == 1


def test_an_added_arm_has_a_name_in_the_encoding_too(tmp_path):
    encoding = et.TableEncoding.fit(LOG, arms=["mail", "call"])
    agent = et.EnsembleSampling(et.LinearHead(2, 2), encoding=encoding)
    agent.add_arm("visit"), agent.add_arm()
    with pytest.raises(ValueError, match="two arms would have the name 'call'"):
        agent.add_arm("call")
    agent.save(tmp_path / "agent")
    loaded = et.load(tmp_path / "agent")
    assert loaded.arm_names == loaded.encoding.arms == ("mail", "call", "visit", "arm 3")
    assert loaded.arms == 4 and encoding.arms == ("mail", "call")


def test_a_decision_of_an_agent_with_other_names_is_refused():
    with pytest.raises(ValueError, match="other names"):
        offers(["a", "b"]).update(offers(["b", "a"]).act([0, 0]), 1.0)


def test_labelled_input_is_matched_by_name(tmp_path):
    offers().fit(LOG, OFFER, PAID).save(tmp_path / "agent")
    agent, swapped = et.load(tmp_path / "agent"), LOG[["visits", "age"]]
    expected = agent.predict(LOG.to_numpy())
    rows = swapped.to_dict("records")
    for x in (swapped, swapped.assign(note="x"), rows, pd.DataFrame(LOG.to_numpy())[[1, 0]]):
        assert torch.equal(agent.predict(x), expected)
    for row in (swapped.iloc[0], rows[0]):
        assert agent.act(row).x.tolist() == LOG.iloc[0].tolist()
    with pytest.raises(ValueError, match="matched by name, and lacks 'age'"):
        agent.act(LOG.rename(columns={"age": "Age"}))


def test_bad_input_does_not_fix_the_columns():
    agent = offers()
    with pytest.raises(ValueError, match="reward"):
        agent.observe({"a": 0, "b": 0}, "1", float("nan"))
    assert agent.act({"c": 1, "d": 2}).x.tolist() == agent.act({"d": 2, "c": 1}).x.tolist()


def test_masks_and_offsets_may_be_given_by_name():
    agent = offers(["a", "b"])
    assert agent.act([0, 0], mask={"b": False, "a": True}).arm == "a"
    assert agent.act([0, 0], offsets=pd.Series({"b": 100, "a": 0})).arm == "b"


@pytest.mark.parametrize("kind", ["ES", "ConjugateTS", "PHE"])
def test_an_agent_with_no_context_is_simulated_on_independent_arms(kind):
    agent = et.OnlineAgent(getattr(et.agents, kind)(), 0, 2)
    result = et.simulate(et.environments.Bernoulli([0.1, 0.9]), agent, 60, runs=20)
    assert result.regret + 4 * result.regret_se < 60 * 0.8 / 2
