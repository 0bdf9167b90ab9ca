"""Reading a log, and evaluating a policy on it from Python and from the command line."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import ensemble_torch as et
from ensemble_torch.lab import evaluate
from ensemble_torch.lab.cli import main
from ensemble_torch.lab.logs.crossfit import cross_fit, split
from ensemble_torch.lab.logs.reading import read_log
from ensemble_torch.tables.options import ReadOptions

NAMES = np.array(["mail", "call", "wait"])  # Not alphabetical, as the log's own order is.
SHARES = np.array([0.5, 0.3, 0.2])


def make_log(rows=600, seed=0):
    """Mail pays when u > 0, and a call otherwise. The logger does not look."""
    random = np.random.default_rng(seed)
    u, v = random.normal([[0], [100]], [[1], [30]], (2, rows)).round(3)
    arms = random.choice(3, rows, p=SHARES)
    rewards = (arms == (u <= 0)).astype(int)
    return pd.DataFrame(
        {"u": u, "v": v, "action": NAMES[arms], "reward": rewards, "p": SHARES[arms]}
    )


LOG = make_log()
NUMBERED = LOG.assign(action=LOG.action.map({name: arm for arm, name in enumerate(NAMES)}))


def quick(log, probability="p", **settings):
    return evaluate(log, "action", "reward", probability, head="linear", **settings)


def trained_agent(names=None, arms=3, labelled=False):
    log = make_log(200, seed=1)
    encoding = None if names is None else et.TableEncoding.fit(log[["u", "v"]], arms=names)
    agent = et.EnsembleSampling(et.LinearHead(2, arms), 5, seed=0, encoding=encoding)
    agent.exploration_floor = 0.3
    x = log[["u", "v"]] if names is not None or labelled else log[["u", "v"]].to_numpy()
    return agent.fit(x, [list(NAMES).index(a) for a in log.action], log.reward)


def changed(column, value):
    log = LOG.astype(object)
    log.loc[6, column] = value
    return log


def test_the_command_fits_the_default_ensemble_and_finds_the_better_policy(tmp_path, capsys):
    LOG.to_csv(tmp_path / "log.csv", index=False)
    flags = ["--action", "action", "--reward", "reward", "--probability", "p"]
    assert main(["evaluate", str(tmp_path / "log.csv"), *flags]) == 0
    printed = capsys.readouterr().out
    assert "mlp head" in printed and "warning" not in printed and "assumption" not in printed
    for name in ("(IPS)", "(SNIPS)", "(DR)"):
        low = float(printed.split(name)[1].split("[")[1].split(",")[0])
        assert low > LOG.reward.mean() + 0.2


def test_the_command_passes_on_every_flag(tmp_path, capsys):
    agent = trained_agent(NAMES)
    agent.save(tmp_path / "agent")
    text = LOG.assign(leak=LOG.reward).to_csv(index=False, sep=";", decimal=",")
    (tmp_path / "log.csv").write_text("\ufeffExport\n" + text, "utf-8", newline="\r\n")
    command = ["evaluate", str(tmp_path / "log.csv"), "--agent", str(tmp_path / "agent")]
    command += ["--action", "ACTION", "--reward", "Reward", "--probability", "P"]
    command += ["--ignore", "leak", "--head", "linear", "--seed", "3", "--skip-rows", "1"]
    assert main(command) == 2
    assert "--decimal ','" in capsys.readouterr().err
    assert main([*command, "--decimal", ","]) == 0
    assert capsys.readouterr().out == quick(LOG, agent=agent, seed=3).describe() + "\n"
    assert quick(LOG, agent=agent, seed=4).describe() != quick(LOG, agent=agent, seed=3).describe()


def test_the_command_is_quick_to_import():
    code = "import sys, ensemble_torch.lab.commands.evaluate; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "pandas"} & set(loaded)


@pytest.mark.parametrize(("names", "log"), [(NAMES, LOG), (None, NUMBERED)])
def test_an_agent_is_scored_by_its_own_probabilities_and_left_unchanged(names, log):
    agent, twin = trained_agent(names), trained_agent(names)
    result = quick(log, agent=agent)
    x = LOG[["u", "v"]]
    weights = twin.probabilities(x).numpy()[np.arange(len(LOG)), NUMBERED.action] / LOG.p
    assert result.ips.value == pytest.approx((weights * LOG.reward).mean())
    assert result.effective_sample_size == pytest.approx(weights.sum() ** 2 / (weights**2).sum())
    assert result.logged.value == pytest.approx(LOG.reward.mean())
    assert "was not trained on these rows" in result.describe() and not result.warnings
    assert (agent.act(x).action == twin.act(x).action).all()


def test_a_row_is_never_scored_by_a_model_that_saw_it():
    def scores(frame):
        log = read_log(frame, "action", "reward", "p", (), ReadOptions(), {})
        return np.hstack(cross_fit(log.context.to_numpy(), log, "linear", seed=0))

    log = make_log(23)
    before = scores(log)
    for row in log.index:
        after = scores(log.assign(reward=log.reward + 50 * (log.index == row)))
        np.testing.assert_allclose(after[row], before[row], rtol=0, atol=1e-12)
        assert np.abs(after - before).max() > 1e-3 or row in unused_rows(len(log))


def unused_rows(rows):
    trained, _ = split(rows, et.Streams(0).open("folds").numpy)
    return set(range(rows)) - set(trained.flat)


def test_without_probabilities_it_uses_the_actions_shares_and_says_so():
    assumed = quick(LOG, None, ignore="p")
    given = quick(LOG.assign(p=LOG.action.map(LOG.action.value_counts(normalize=True))))
    assert assumed.ips == given.ips
    assert "assumed to have chosen at random" in assumed.describe()
    assert "assum" not in given.describe()


def test_a_log_without_context_is_a_plain_bandit():
    log = LOG[["action", "p"]].assign(reward=LOG.action == "call")
    assert 0.95 < quick(log).self_normalized.value <= 1  # The policy still explores a little.


RARE = LOG.assign(reward=(LOG.index % 40 == 0))
WARNED = [
    (LOG[:60], {}, "too thin to tell: its effective sample size"),
    (RARE, {}, "too thin to tell: only 15 rewards differ from 0"),
    (LOG.assign(p=1.0), {}, "the probabilities are wrong"),
    (LOG.rename(columns={"p": "propensity"}), {"probability": None}, "name it with --probability"),
]


@pytest.mark.parametrize(("log", "settings", "warning"), WARNED, ids=[w[2] for w in WARNED])
def test_warnings(log, settings, warning):
    assert warning in quick(log, **settings).describe()


def test_choices_that_the_log_cannot_judge_are_reported():
    # The floor gives a tenth to the third arm, which the log knows by another name.
    result = quick(LOG, agent=trained_agent(["mail", "call", "visit"]))
    [warning] = result.warnings
    assert "actions that the log never took" in warning and float(warning.split("%")[0]) >= 10
    assert "never took ('visit')" in warning and "has no arm for 'wait'" in warning


def test_a_row_of_totals_is_reported(tmp_path):
    text = LOG[:20][["action", "reward"]].to_csv(index=False)
    for last, warns in [("Total", True), ("mail", False)]:
        (tmp_path / "log.csv").write_text(f"{text}{last},{LOG.reward[:20].sum()}\n", newline="")
        result = quick(tmp_path / "log.csv", None)
        assert ("row 22 looks like a total" in "".join(result.warnings)) == warns


@pytest.mark.filterwarnings("error")
def test_categories_that_the_agent_does_not_know_are_reported_every_time():
    log = LOG.assign(plan=np.where(LOG.u > 0, "pro", "free"), constant=1)
    encoding = et.TableEncoding.fit(log[["plan"]], arms=NAMES)
    agent = et.EnsembleSampling(et.LinearHead(2, 3), seed=0, encoding=encoding)
    agent.fit(log, "action", "reward")
    assert not quick(log, agent=agent).warnings
    for _ in range(2):
        [warning] = quick(log.assign(plan=log.plan.str.title()), agent=agent).warnings
        assert "column 'plan'" in warning and "'Free'" in warning and "'Pro'" in warning


def test_the_table_readers_warnings_are_among_the_results():
    result = quick(changed("action", LOG.action[6].upper())[:20])
    warning = result.warnings[0]
    assert "are read as one" in warning and result.describe().count(warning) == 1


@pytest.mark.parametrize("from_file", [False, True])
def test_the_user_can_say_what_the_columns_hold(tmp_path, from_file):
    log = LOG.assign(
        action=LOG.action.replace("wait", "NA"),
        v=LOG.v.where(LOG.index % 7 > 0, -999),
        zip=np.where(LOG.u > 0, "01234", "56789"),
        user_id=LOG.index,
    )[:30]
    log.to_csv(tmp_path / "log.csv", index=False)
    source = tmp_path / "log.csv" if from_file else log
    with pytest.raises(ValueError, match="'NA' cannot name a class or action"):
        quick(source)
    options = {"numbers": ["user_id"], "categories": ["zip"], "missing": [-999]}
    result = quick(source, policy=lambda row: "mail" if row.zip == "01234" else "call", **options)
    assert result.self_normalized.value == 1
    for line in ("(3): 'u', 'v', 'user_id'", "one-hot (1): 'zip'", "missing values (1): 'v'"):
        assert line in result.describe()


def test_an_added_arm_is_found_by_its_name():
    agent = et.EnsembleSampling(et.LinearHead(0, arms=["mail", "call"]), seed=0)
    log = LOG.assign(reward=LOG.action == "wait")
    [warning] = quick(log, agent=agent).warnings[:1]
    assert f"no arm for 'wait', so it is scored as never choosing what {log.reward.mean():.1%}" in (
        warning
    )
    agent.add_arm("wait")
    agent.fit(None, log.action, log.reward)
    result = quick(log, agent=agent)
    assert result.self_normalized.value == 1 and "arm" not in "".join(result.warnings)


@pytest.mark.parametrize(
    ("arms", "logged", "as_indices"),
    [
        ([3, 1, 2], [3, 1, 2], False),
        ([2, 0, 1], [2.0, 0.0, 1.0], False),
        (["007", "7.5", "x"], ["007", "7.5", "x"], False),
        (NAMES, ["Mail", "CALL", "wait"], False),
        (NAMES, [0, 1, 2], True),
    ],
)
def test_actions_are_matched_as_in_fit(arms, logged, as_indices):
    agent = et.EnsembleSampling(et.LinearHead(0, arms=arms), seed=0)
    agent.retire_arm(list(map(str, arms[1:])))
    log = LOG.assign(action=np.array(logged)[NUMBERED.action], reward=NUMBERED.action == 0)
    result = quick(log, agent=agent)
    assert result.self_normalized.value == 1
    assert ("read as indices of arms, so 0 is 'mail'" in result.describe()) == as_indices
    assert len(result.warnings) == as_indices


def test_an_agent_that_knows_its_columns_finds_them_by_name():
    shuffled = NUMBERED.assign(w=NUMBERED.u**2)[["w", "v", "p", "u", "reward", "action"]]
    by_position = quick(NUMBERED, agent=trained_agent())
    assert quick(shuffled, agent=trained_agent(labelled=True)).ips == by_position.ips


def test_a_rule_is_given_each_row_of_a_table_with_its_numbers(tmp_path):
    log = LOG.assign(plan=np.where(LOG.u > 0, "pro", "free"))
    log.to_csv(tmp_path / "log.csv", index=False)

    def rule(row):
        return "mail" if row.u > 0 else np.where(row["plan"] == "free", "call", "wait")

    for source in (log, tmp_path / "log.csv"):
        result = quick(source, policy=rule)
        assert result.self_normalized.value == 1
        assert result.ips.value == pytest.approx((LOG.reward / LOG.p).mean())
    mailed = LOG.reward[LOG.action == "mail"].mean()
    assert quick(LOG, policy="mail").self_normalized.value == pytest.approx(mailed)
    assert quick(NUMBERED, policy=0).self_normalized.value == pytest.approx(mailed)


def test_a_policy_that_never_agrees_with_the_log_gets_no_precision():
    agent = trained_agent(arms=4)
    agent.retire_arm([0, 1, 2])
    result = quick(NUMBERED, agent=agent)
    assert result.effective_sample_size == 0 and "undefined" in result.describe()
    for estimate in (result.ips, result.self_normalized, result.doubly_robust):
        assert (estimate.low, estimate.high) == (0, 1)


@pytest.mark.parametrize("value", ["0", "-0.1", "1.01", "50", "inf", "half", "25%", "1e-200", ""])
def test_a_bad_probability_is_named(tmp_path, value):
    changed("p", value).to_csv(tmp_path / "log.csv", index=False)
    with pytest.raises(ValueError, match=f"column 'p', row 8: {repr(value) if value else 'an em'}"):
        quick(tmp_path / "log.csv")


REFUSED = [
    (changed("reward", None), {}, "'reward', row 6: an empty or missing value is not a reward"),
    (changed("reward", "won"), {}, "'won' is not a number; a reward is"),
    (changed("reward", 1e40), {}, "too large for a reward"),
    (changed("action", None), {}, "'action', row 6: an empty or missing value"),
    (LOG.assign(reward=0), {}, "'reward' is constant"),
    (LOG.assign(action=LOG.u), {}, "'action' is continuous"),
    (LOG[:0], {}, "no rows"),
    (LOG[:4].assign(action=["a", "b"] * 2, reward=range(4)), {}, "it has 4 rows"),
    (LOG, {"probability": "Reward"}, "must be different columns"),
    (LOG, {"probability": "chance"}, "no column 'chance'"),
    (LOG, {"seed": -1}, "seed must be"),
    (LOG, {"sep": ";"}, "unknown reading option 'sep'"),
    (LOG, {"agent": 3}, "agent must be"),
    (LOG, {"policy": 0}, "row 0: the policy chooses 0, which the log never took"),
    (LOG, {"policy": lambda row: [0.5, 0.5]}, "policy must be an action or return one"),
    (LOG, {"policy": "mail", "agent": "agent"}, "not both"),
    (LOG, {"policy": et.EnsembleSampling(et.LinearHead(2, 3))}, "pass an agent as agent="),
    ("no-such-log.csv", {}, "there is no file"),
    (LOG.to_dict(), {}, "must be the name of a file"),
]


@pytest.mark.parametrize(("log", "settings", "message"), REFUSED, ids=[r[2] for r in REFUSED])
def test_refusals(log, settings, message):
    with pytest.raises(ValueError, match=message):
        quick(log, **settings)


def test_an_agent_that_does_not_suit_the_log_is_refused():
    plain = trained_agent()
    for agent, log, message in [
        (et.EnsembleSampling(et.LinearHead(2)), NUMBERED, "whose head has arms"),
        (plain, LOG, "numbered 0 to 2, but the log has 'call'"),
        (plain, NUMBERED.assign(action=NUMBERED.action + 1), "but the log has '3'"),
        (plain, NUMBERED.assign(w=1), "takes 2 numbers.*'u', 'v', 'w'"),
        (plain, NUMBERED.assign(v=None), "'v', row 0: an empty or missing value"),
        (trained_agent(labelled=True), NUMBERED.rename(columns={"v": "w"}), "no column 'v'"),
        (trained_agent(["a", "b", "c"]), LOG, "are not the agent's"),
        (trained_agent(NAMES), LOG.drop(columns="v"), "no column 'v'"),
    ]:
        with pytest.raises(ValueError, match=message):
            quick(log, agent=agent)


def test_a_number_names_its_arm_however_a_file_spells_it(tmp_path):
    lines = ["price,paid,p", *["9.99,1,0.5", "19.50,3,0.5"] * 20]
    (tmp_path / "log.csv").write_text("\n".join(lines))
    agent = et.EnsembleSampling(et.LinearHead(0, arms=[9.99, 19.5]), seed=0)
    agent.retire_arm(9.99)
    for chooser in ({"agent": agent}, {"policy": "19.5"}, {"policy": 19.5}):
        result = evaluate(tmp_path / "log.csv", "price", "paid", "p", head="linear", **chooser)
        assert result.ips.value == pytest.approx(3)
