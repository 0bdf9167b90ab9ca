"""Evaluating policies on JSON Lines of an agent's own decisions."""

import bz2
import gzip
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import ensemble_torch as et
from ensemble_torch.lab import evaluate
from ensemble_torch.lab.cli import main
from ensemble_torch.tables import limits

NAMES = ["red", "green", "blue"]
ROWS = 600


@pytest.fixture
def score(tmp_path):
    """Evaluates a list of lines, each of them text or a dict."""

    def run(lines, head="linear", **settings):
        texts = [line if isinstance(line, str) else json.dumps(line) for line in lines]
        (tmp_path / "log.jsonl").write_text("\n".join(texts) + "\n")
        return evaluate(tmp_path / "log.jsonl", head=head, **settings)

    return run


def explorer(head, floor=0.6):
    return et.EnsembleSampling(head, seed=0, exploration_floor=floor)


def one_by_one(decision, rewards):
    return [decision[row].to_json(reward=reward) for row, reward in enumerate(rewards)]


def near(estimate, truth):
    """Within four standard errors. The longer half of the interval is one that was not cut."""
    error = max(estimate.high - estimate.value, estimate.value - estimate.low) / 1.96
    return abs(estimate.value - truth) <= 4 * error + 1e-9


def all_near(result, truth):
    return all(near(e, truth) for e in (result.ips, result.self_normalized, result.doubly_robust))


def plain_log(rows=ROWS, **settings):
    """No context, and each arm pays its index."""
    decision = explorer(et.LinearHead(0, NAMES)).act(np.empty((rows, 0)), **settings)
    return one_by_one(decision, decision.action)


def line(**changes):
    fields = {"format_version": 1, "action": 1, "probability": 0.5, "x": [0.5], "reward": 1}
    return {name: value for name, value in (fields | changes).items() if value is not ...}


GOOD = [line(action=row % 2, x=[row / 10], reward=row % 3) for row in range(10)]


def test_a_log_without_context_finds_the_best_arm(score):
    result = score(plain_log(), "mlp")
    assert all_near(result, 2) and not near(result.logged, 2) and not result.warnings
    assert "assumption" not in result.describe()


def test_the_command_scores_a_fixed_action_in_a_compressed_file(tmp_path, score, capsys):
    lines = plain_log(30)
    expected = score(lines, policy="green")
    assert expected.self_normalized.value == 1 and expected.ips == score(lines, policy=1).ips
    content = ("\ufeff" + "\r\n\r\n".join(lines)).encode()
    for name, pack in [
        ("a.NDJSON", bytes),
        ("a.jsonl.gz", gzip.compress),
        ("a.jsonl.bz2", bz2.compress),
    ]:
        (tmp_path / name).write_bytes(pack(content))
        assert main(["evaluate", str(tmp_path / name), "--policy", "green"]) == 0
        assert capsys.readouterr().out == expected.describe() + "\n"
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(content)[:-20])
    with pytest.raises(ValueError, match=r"from line \d+: Compressed file ended"):
        evaluate(tmp_path / "a.jsonl.gz")
    with pytest.raises(ValueError, match=r"--action and --reward; .* must end in \.jsonl"):
        evaluate(tmp_path / "a.json")


def test_a_batch_is_its_rows_and_so_is_a_list_of_one(score):
    x = np.random.default_rng(0).normal(size=(60, 2))
    batch = explorer(et.LinearHead(2, 3)).act(x, mask=[1, 0, 1], keep_candidates=True)
    tops = explorer(et.LinearHead(2, 3)).act(x, mask=[1, 0, 1], top_k=1, keep_candidates=True)
    rewards = x[:, 0] * batch.action.numpy()
    result = score(one_by_one(batch, rewards))
    assert result == score([batch.to_json(reward=rewards)]) and result.rows == 60
    assert result == score([tops.to_json(reward=rewards[:, None])])


@pytest.mark.parametrize("x", [[1.0], [[1.0], [2.0]]])
@pytest.mark.parametrize("exploit", [False, True])
def test_top_k_decisions_are_refused(score, x, exploit):
    decision = explorer(et.LinearHead(1, 3)).act(x, top_k=2, exploit=exploit)
    with pytest.raises(ValueError, match=r"line 11: it .* a top-k decision"):
        score([*GOOD, decision.to_json(reward=decision.probability)])


def test_a_released_decision_opens_with_a_reward_under_any_key(score):
    page = Path(__file__).parents[1] / "fixtures" / "release-0.2.0" / "reference.txt"
    released = json.loads(re.search(r"'(\{.*\})'", page.read_text("utf-8"))[1])
    result = score([released | {"paid": row % 2} for row in range(6)], reward="paid", policy=2)
    assert result.ips.value == pytest.approx(0.5 / 0.3)
    assert "If it chose among candidates" in result.describe()


def test_an_agent_is_matched_by_name_and_keeps_to_masks_and_offsets(score):
    random, order = np.random.default_rng(0), [2, 0, 1]
    x, offsets = random.normal(size=(200, 2)), random.normal(size=(200, 3))
    mask = np.arange(3) != random.integers(4, size=(200, 1))
    decision = explorer(et.LinearHead(2, NAMES)).act(x, mask, offsets=offsets, keep_candidates=True)
    actions, rewards = decision.action.numpy(), random.random(200)
    lines = one_by_one(decision, rewards)
    for arms, places in [([NAMES[arm] for arm in order], order), (3, [0, 1, 2])]:
        agent = explorer(et.LinearHead(2, arms), 0.1)
        chances = agent.probabilities(x, mask[:, places], offsets=offsets[:, places]).numpy()
        weights = chances[range(200), np.argsort(places)[actions]] / decision.probability.numpy()
        assert score(lines, agent=agent).ips.value == pytest.approx((weights * rewards).mean())


def test_the_fitted_policy_and_a_rule_keep_to_masks_and_offsets(score):
    masks = np.array([[1, 1, 1], [1, 1, 0]])[np.arange(ROWS) % 2]
    masked = plain_log(mask=masks, keep_candidates=True)
    fitted = score(masked)
    assert all_near(fitted, 1.5) and not near(fitted.doubly_robust, 2)
    assert all_near(score(masked, policy=lambda x, mask: "blue" if mask[2] else "red"), 1)
    with pytest.raises(ValueError, match="line 2: the policy chooses 'blue', which was not on off"):
        score(masked, policy="blue")
    costly = plain_log(offsets=[0, 0, -5], keep_candidates=True)
    assert score(costly).self_normalized.value == pytest.approx(1)
    assert score(costly, policy=lambda x, offsets: offsets.argmin()).self_normalized.value == 2


def test_an_arm_that_was_added_on_the_way_is_not_offered_before(score):
    logger, lines = explorer(et.LinearHead(0, 2), 1.0), []
    for arms in (2, 3):
        decision = logger.act(np.empty((300, 0)), [True] * arms, keep_candidates=True)
        lines += one_by_one(decision, decision.action)
        logger.add_arm(NAMES[arms - 1]) if arms == 2 else None
    logger.exploration_floor = 0.0
    logger.fit(None, decision.action, decision.action)
    result = score(lines, agent=logger)
    assert all_near(result, 1.5) and not near(result.doubly_robust, 2) and not result.warnings


def test_an_arm_that_was_always_masked_is_not_missed(score):
    lines = plain_log(mask=[0, 1, 1], keep_candidates=True)
    assert not score(lines, agent=explorer(et.LinearHead(0, NAMES))).warnings
    unmasked = score(plain_log(mask=[0, 1, 1]), agent=explorer(et.LinearHead(0, NAMES)))
    assert "never took ('red')" in unmasked.warnings[0]


@pytest.mark.parametrize("context", [0, 1])
def test_ragged_candidates(score, context):
    """A candidate pays its first feature less 3, times the user's sign if there is a context."""
    random = np.random.default_rng(0)
    items = [random.normal(size=(count, 2)) for count in random.integers(2, 6, ROWS)]
    signs = random.choice([-1.0, 1.0], (ROWS, 1)) if context else np.ones((ROWS, 1))
    given = {"context": signs} if context else {}
    decision = explorer(et.LinearHead(2, context=context), 0.8).act(
        items, keep_candidates=True, **given
    )
    rewards = decision.x[:, 0] * signs[:, 0] - 3
    best = np.mean([(x[:, 0] * sign).max() - 3 for x, sign in zip(items, signs, strict=True)])
    lines = [decision.to_json(reward=rewards)]

    def rule(x, context):
        return (x[:, 0] * (context[0] if len(context) else 1)).argmax()

    agent = explorer(et.LinearHead(2, context=context), 0.0)
    agent.update(decision, rewards)
    for settings in ({}, {"agent": agent}, {"policy": rule}):
        result = score(lines, **settings)
        assert all_near(result, best) and not result.warnings
    assert not near(score(lines, policy=0).doubly_robust, best)
    assert score(lines, policy=lambda x: len(x) - 1).rows == ROWS  # The padding is not shown.

    unpadded = [json.loads(text) for text in one_by_one(decision, rewards)]
    for fields in unpadded:
        del fields["candidates"][sum(fields.pop("mask")) :]
    assert score(unpadded, policy=rule) == result
    if context:
        with torch.inference_mode():
            result = score(lines, "mlp")
        assert result.doubly_robust.low > result.logged.high


KEPT = [fields | {"candidates": [fields["x"]] * 2} for fields in GOOD]
BAD_LINES = [
    (json.dumps(line())[:-9], "it is not one whole JSON object"),
    (json.dumps(line()) * 2, "it is not one whole JSON object"),
    ("[" * 100_000, "it is not one whole JSON object"),
    ([line()], "it is not a JSON object"),
    (json.dumps(line())[:-1] + ', "reward": 0}', "it has the key 'reward' twice"),
    (line(reward=...), "it has no 'reward'"),
    (line(reward=None), "it has no 'reward'"),
    (line(reward="1"), "reward must be real numbers"),
    (line(reward=float("nan")), "reward must be finite"),
    (line(reward=[1, 0]), "reward must have the action's shape"),
    (line(reward=1e40), "1e+40 is too large for a reward"),
    (line(probability=...), "it has no 'probability'"),
    (line(probability=0), "0.0 is not a probability"),
    (line(format_version=2), "its format is newer"),
    (line(action=-1), "its action, -1, was not on offer"),
    (line(action=10**9), "too many arms"),
    (line(mask=[True, False]), "its action, 1, was not on offer"),
    (line(mask=[True, True], offsets=[0]), "its candidates, mask and offsets differ"),
    (line(x=[1, 2]), "x has 2 features, but 1 on line 1"),
    (KEPT[0], "its kept candidates have 1 features, but 0 on line 1"),
]


@pytest.mark.parametrize(("bad", "message"), BAD_LINES, ids=[bad[1] for bad in BAD_LINES])
def test_a_bad_line_is_named(score, bad, message):
    with pytest.raises(ValueError, match=re.escape(f"line 12: {message}")):
        score([*GOOD, "", bad, *GOOD])


def agent_of(*shape, **settings):
    return {"agent": explorer(et.LinearHead(*shape, **settings))}


REFUSED = [
    ([], {}, "the log has no decisions"),
    ([line()] * 9, {}, "every reward is 1"),
    ([line(arm="a"), line(arm="b"), *GOOD], {}, "line 2: action 1 is 'b', which disagrees"),
    ([*KEPT, line(candidates=[[1], [2]])], {}, "line 11: x does not begin with the chosen"),
    (GOOD, {"ignore": ["x"], "skip_rows": 1}, "leave out --ignore, --skip-rows"),
    (GOOD, {"encoding": "utf-16"}, "as text"),
    (GOOD, {"policy": "red"}, "line 1: the policy chooses 'red', which the log never took"),
    (GOOD, agent_of(1), "keep_candidates=True"),
    (GOOD, agent_of(2, 2), "takes 2 features, but the log's x has 1"),
    (GOOD, agent_of(1, 1), "numbered 0 to 0, but the log has '1'"),
    (KEPT, agent_of(1, 2), "among candidates, but this agent's head has arms"),
    (KEPT, agent_of(1, context=2), "a context of 2, but the log's have 1 and 0"),
]


@pytest.mark.parametrize(("lines", "settings", "message"), REFUSED, ids=[r[2] for r in REFUSED])
def test_refusals(score, lines, settings, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        score(lines, **settings)


def test_a_log_past_the_limits_is_refused_before_it_is_read(score, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROWS", 10)
    with pytest.raises(ValueError, match="too many rows"):
        score(["not JSON", *GOOD])
    monkeypatch.setattr(limits, "MAX_CELLS", 12)
    with pytest.raises(ValueError, match="line 5: too many values"):
        score([*KEPT[:9], "not JSON"])


def test_a_place_in_a_list_is_refused_and_a_batch_with_no_context_is_not(score):
    slate = explorer(et.LinearHead(0, NAMES)).act(top_k=2)
    with pytest.raises(ValueError, match="line 1: it is a top-k decision, or a place in one"):
        score(one_by_one(slate, [0, 1]))
    agent = et.OnlineAgent(et.agents.ConjugateTS(), 0, 3, seed=0)
    batches = [agent.act(np.empty((2, 0))) for _ in range(20)]
    assert score([batch.to_json(reward=[0, 1]) for batch in batches]).rows == 40


def test_a_rule_sees_masked_candidates_but_no_padding(score):
    items, seen = np.random.default_rng(0).normal(size=(4, 2)), set()
    batch = explorer(et.LinearHead(2)).act(
        [items, items[:2]] * 10, [[1, 1, 1, 0], [1, 1]] * 10, keep_candidates=True
    )
    score([batch.to_json(reward=range(20))], policy=lambda x: seen.add(len(x)) or 0)
    assert seen == {4, 2}


def test_a_kept_decision_shows_that_an_arm_was_not_yet_there(score):
    agent, lines = explorer(et.LinearHead(0, NAMES[:2])), []
    for _ in range(2):
        batch = agent.act(np.empty((20, 0)), keep_candidates=True)
        lines.append(batch.to_json(reward=range(20)))
        agent.add_arm()
    with pytest.raises(ValueError, match=r"line 1: .* was not on offer"):
        score(lines, policy="arm 2")
