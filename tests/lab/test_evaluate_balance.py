"""Columns that describe the action, and loggers that did not choose at random."""

import numpy as np
import pandas as pd
import pytest

import ensemble_torch as et
from ensemble_torch.lab import evaluate
from ensemble_torch.lab.logs import Estimate, balance
from ensemble_torch.lab.logs.reading import read_log
from ensemble_torch.tables.options import ReadOptions

ROWS, NAMES, RATES = 3000, np.array(["none", "small", "big"]), np.array([0.1, 0.2, 0.4])
EVEN = np.full((ROWS, 3), 1 / 3)


def logged(random, chances, **context):
    arms = (random.random((len(chances), 1)) > chances.cumsum(1)).sum(1)
    log = pd.DataFrame(context | {"offer": NAMES[arms], "p": chances[range(len(arms)), arms]})
    return log.assign(bought=1 * (random.random(len(arms)) < RATES[arms])), arms


def scored(log, is_stated=True, **settings):
    log = log if is_stated else log.drop(columns="p")
    roles = "offer", "bought", "p" if is_stated else None
    return evaluate(log, *roles, policy="none", head="linear", **settings)


def named(log, is_stated):
    roles = "offer", "bought", "p" if is_stated else None
    read = read_log(log, *roles, [] if is_stated else ["p"], ReadOptions(), {})
    return [suspect.name for suspect in balance.suspects(read)]


FIXED = {
    "a number": [0, 5, 20],
    "a page that two offers share": ["/home", "/sale", "/sale"],
    "missing for the control": [np.nan, 5, 5],
}


@pytest.mark.parametrize("values", FIXED.values(), ids=FIXED)
@pytest.mark.parametrize("is_stated", [True, False])
def test_a_column_that_the_action_fixes_is_left_out(values, is_stated):
    random = np.random.default_rng(0)
    log, arms = logged(random, EVEN, age=random.normal(size=ROWS))
    clean = scored(log, is_stated)
    result = scored(log.assign(detail=np.array(values)[arms]), is_stated)
    assert result.doubly_robust.value == clean.doubly_robust.value
    assert "'detail' has one value for each action" in result.warnings[0]
    # Without probabilities, it might as well be a segment by which the logger chose.
    ends = (clean.doubly_robust.low, clean.doubly_robust.high) if is_stated else (0, 1)
    assert (result.doubly_robust.low, result.doubly_robust.high) == ends
    assert not clean.warnings and "age" not in str(result.warnings)


def test_a_column_that_partly_describes_the_action_is_left_out_until_the_user_decides():
    random = np.random.default_rng(0)
    log, arms = logged(random, EVEN, basket=random.uniform(20, 60, ROWS))
    priced = log.assign(price=log.basket * np.array([1, 0.95, 0.8])[arms])
    result, clean = scored(priced), scored(log)
    assert "'price' says more about the action" in result.warnings[0]
    assert result.doubly_robust == Estimate(clean.doubly_robust.value, 0, 1)
    assert scored(priced, ignore="price") == clean


def favouring(score, strength):
    odds = np.exp(strength * np.outer(score, [-1, 0, 1]))
    return odds / odds.sum(1, keepdims=True)


LOGGERS = {
    "leaning": lambda score: favouring(score, 0.4),
    "strong": lambda score: favouring(score, 3),
    "a rule": lambda score: np.eye(3)[np.digitize(score, [-0.5, 0.5])],
    "one offer is not for all": lambda score: np.where(score[:, None] > 0, 1 / 3, [0.5, 0.5, 0]),
    "both tails": lambda score: favouring(abs(score) - 0.8, 1),
}


@pytest.mark.parametrize("logger", LOGGERS.values(), ids=LOGGERS)
def test_a_context_that_the_logger_used_is_named_only_without_probabilities(logger):
    random = np.random.default_rng(0)
    score, other = random.normal(size=(2, ROWS))
    log, _ = logged(random, logger(score), score=score, other=other)
    assert named(log, is_stated=True) == []
    assert named(log, is_stated=False) == ["score"]


def test_intervals_that_do_not_hold_are_the_whole_range():
    random = np.random.default_rng(0)
    log, _ = logged(random, LOGGERS["strong"](score := random.normal(size=ROWS)), score=score)
    result = scored(log, is_stated=False)
    assert "not assigned at random: they depend on column 'score'" in result.warnings[0]
    for estimate in result.ips, result.self_normalized, result.doubly_robust:
        assert (estimate.low, estimate.high) == (0, 1)
    assert result.logged.high - result.logged.low < 0.05
    assert "'score'" in result.describe().split("warning")[0], "the reward model still has it"


def test_dates_and_many_categories_are_tested_but_row_numbers_are_not():
    random = np.random.default_rng(0)
    log = logged(random, EVEN)[0].sort_values("offer").assign(row=range(ROWS))
    assert named(log, is_stated=False) == []
    times = pd.date_range("2026-01-01", periods=ROWS, freq="h")
    stores = random.permutation(100)[log.row // 30]
    log = log.assign(day=times.astype(str), at=1_700_000_000 + 60 * log.row)
    log["store"] = [f"store {store}" for store in stores]
    assert named(log, is_stated=False) == ["day", "at", "store"]


@pytest.mark.parametrize("is_stated", [True, False])
def test_a_sound_log_is_seldom_suspected(is_stated, monkeypatch):
    def alarms():
        random, count = np.random.default_rng(0), 0
        for rows in random.integers(30, 300, 200):
            score = random.standard_t(2, rows).clip(-4, 4)
            chances = favouring(score if is_stated else np.ones(rows), 1.5)
            context = {"score": score.round(1), "town": random.choice(list("abcdef"), rows)}
            log = logged(random, chances, **context)[0]
            log.loc[:1, "offer"], log.loc[:1, "bought"], log.loc[:1, "p"] = NAMES[:2], [0, 1], 0.5
            count += bool(named(log, is_stated))
        return count

    assert alarms() <= 2  # A rate of 1% would give 2 on average.
    monkeypatch.setattr(balance, "_FALSE_ALARMS", 3.0)
    assert alarms() > 10


def test_probabilities_that_are_all_too_small_are_no_columns_fault():
    random = np.random.default_rng(0)
    log, _ = logged(random, EVEN, age=random.normal(size=ROWS))
    assert named(log.assign(p=0.1), is_stated=True) == []


def test_a_chosen_candidate_is_not_taken_for_the_context(tmp_path):
    random = np.random.default_rng(0)
    arms = random.integers(3, size=600)
    for name, x in {"items": np.array([[0.0], [5], [20]]), "bare": np.empty((3, 0))}.items():
        rewards = np.random.default_rng(1).random(600) < RATES[arms]
        decisions = (et.Decision(int(arm), 1 / 3, x[arm]) for arm in arms)
        lines = [each.to_json(reward=1 * r) for each, r in zip(decisions, rewards, strict=True)]
        (tmp_path / f"{name}.jsonl").write_text("\n".join(lines))
    items, bare = (evaluate(tmp_path / f"{name}.jsonl", policy=0) for name in ("items", "bare"))
    assert items.doubly_robust == bare.doubly_robust
    assert "one value for each action" in items.warnings[0]
