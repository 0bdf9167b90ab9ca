"""Input and use as people really have them: copies, declared types, and near-miss shapes."""

import copy
import io
import multiprocessing
import os
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import ensemble_torch as et
from ensemble_torch.lab import evaluate
from ensemble_torch.lab.cli import main
from ensemble_torch.lab.logs import estimators
from ensemble_torch.storage import files

forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def choices(agent):
    return tuple(agent.act().action for _ in range(30))


def in_a_fork(work):
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    child = context.Process(target=lambda: results.put(work()))
    child.start()
    child.join()
    assert child.exitcode == 0
    return results.get()


def reloaded(agent, **options):
    agent.save(file := io.BytesIO())
    return et.load(io.BytesIO(file.getvalue()), **options)


@pytest.mark.parametrize("seed", [None, 0, 2**100])
@pytest.mark.parametrize(
    "in_a_copy",
    [
        lambda agent: choices(reloaded(agent)),
        lambda agent: choices(pickle.loads(pickle.dumps(agent))),
        lambda agent: choices(copy.deepcopy(agent)),
        pytest.param(lambda agent: in_a_fork(lambda: choices(agent)), marks=forks),
    ],
)
def test_copies_choose_alike_only_if_there_is_a_seed(in_a_copy, seed):
    agent = et.EnsembleSampling(et.LinearHead(0, 5), seed=seed)
    choices(agent)
    found = {in_a_copy(agent), in_a_copy(agent), choices(agent)}
    assert len(found) == (3 if seed is None else 1)


def test_a_seed_that_is_given_to_load_holds_from_then_on():
    agent = et.EnsembleSampling(et.LinearHead(0, 5))
    assert choices(reloaded(reloaded(agent, seed=1))) == choices(reloaded(agent, seed=1))


def test_a_released_file_with_a_fresh_seed_chooses_afresh():
    path = Path(__file__).parents[1] / "fixtures/agents/version-2-modules/unseeded.safetensors"
    assert choices(et.load(path)) != choices(et.load(path))


@forks
def test_a_forked_child_leaves_its_parents_charts_alone(tmp_path):
    agent = et.EnsembleSampling(et.LinearHead(0, 2))
    with et.watch(agent, tmp_path) as watcher:
        agent.observe(None, 0, 1.0)
        (file,) = tmp_path.glob("events*")
        before = file.read_bytes()
        in_a_fork(lambda: [agent.observe(None, 0, 1.0) for _ in range(30)])
        in_a_fork(watcher.close)
        assert file.read_bytes() == before
    assert file.read_bytes() != before


def test_a_categorical_column_of_numbers_is_categories():
    frame = pd.DataFrame({"shop": pd.Categorical([10, 20, 30] * 20), "price": np.arange(60) % 7})
    agent = et.EnsembleSampling(et.LinearHead(4, 1), encoding=et.TableEncoding.fit(frame), seed=0)
    agent.fit(frame, np.zeros(60), frame.shop == 20)
    assert agent.predict({"shop": 20, "price": 1}).mean() == pytest.approx(1, abs=0.1)
    assert et.TableEncoding.fit(frame, numbers=["shop"]).features == 2
    assert et.TableEncoding.fit(pd.DataFrame({"id": pd.Categorical(range(20))})).features == 20
    with pytest.raises(ValueError, match="'shop' of x is categorical"):
        et.EnsembleSampling(et.LinearHead(2, 2)).act(frame)


def test_a_masked_entry_is_refused_wherever_it_is():
    agent, masked = et.EnsembleSampling(et.LinearHead(2, 2)), np.ma.masked_equal([1, -999], -999)
    x = np.ones((2, 2))
    for row in (
        (x, [0, 1], masked),
        (masked, 0, 1),
        ([masked] * 2, [0, 1], [1, 1]),
        (x, masked, [1, 1]),
    ):
        with pytest.raises(ValueError, match="masked entries"):
            agent.observe(*row)
    with pytest.raises(ValueError, match="masked entries"):
        et.nn.ExactLinear(2).update(x, masked)
    agent.observe(x, [0, 1], np.ma.masked_equal([1, 2], -999))


@pytest.mark.parametrize("planted", [False, True])
def test_an_interval_covers_what_a_certain_logger_never_tried(planted, monkeypatch):
    if planted:
        monkeypatch.setattr(estimators, "blind_share", lambda *_: 0.0)
    rng, rows = np.random.default_rng(0), 3000
    segment, early = rng.random(rows) < 0.02, np.arange(rows) < 300
    # The logger explored at first, and then never gave the segment the offer, which costs it 9.
    action = np.where(early, rng.integers(2, size=rows), ~segment)
    reward = action * np.where(segment, -9, 1) + 0.1 * rng.normal(size=rows)
    log = pd.DataFrame({"x": rng.normal(size=rows), "a": action, "r": reward, "p": 1 - early / 2})
    found = evaluate(log, "a", "r", "p", policy=1, head="linear")
    assert found.blind_rows == (segment & ~early).sum() and "was certain" in found.describe()
    for estimate in (found.ips, found.self_normalized, found.doubly_robust):
        assert (estimate.low < np.where(segment, -9, 1).mean() < estimate.high) != planted


def test_weights_that_fall_short_count_as_choices_that_the_logger_never_makes():
    weights = np.tile([2.0, 0, 0, 0], 2500)  # Half of the policy's choices.
    assert 0.45 < estimators.blind_share(np.zeros(10_000), weights) < 0.5
    assert estimators.blind_share(np.zeros(10_000), 2 * weights) == 0


def test_a_table_of_rewards_needs_no_context(tmp_path, capsys):
    clicks = np.random.default_rng(0).random((400, 3)) < [0.1, 0.9, 0.1]
    for x in (None, np.empty((400, 0))):
        environment = et.environments.RewardTable(x, clicks)
        agent = et.EnsembleSampling(et.LinearHead(0, 3))
        assert et.simulate(environment, agent, 100, 4).regret < 100 * 0.8 * 2 / 3 / 2
    pd.DataFrame(1 * clicks).add_prefix("Banner ").to_csv(tmp_path / "t.csv", index=False)
    flags = ["--rewards", "Banner *", "--steps", "20", "--runs", "2", "--out", str(tmp_path / "o")]
    assert main(["run", str(tmp_path / "t.csv"), *flags]) == 0
    assert "0 features, 3 arms" in "".join(capsys.readouterr())


def test_columns_and_lists_of_tensors_give_the_plain_result():
    x, actions, rewards = torch.eye(3), torch.tensor([0, 1, 1]), torch.tensor([1.0, 2, 3])
    forms = [
        (x, actions, rewards),
        (x, actions[:, None], pd.DataFrame(rewards.numpy())),
        ([*x.clone().requires_grad_()], [*actions], [*rewards.clone().requires_grad_()]),
    ]
    found = []
    for form in forms:
        agent = et.EnsembleSampling(et.LinearHead(3, 2), seed=0).fit(*form)
        agent.update(agent.act(form[0]), form[2])
        found.append(agent.weights)
    assert all(torch.equal(each, found[0]) for each in found)


@pytest.mark.parametrize(
    ("head", "x"),
    [
        (et.MLPHead(3, 2), np.empty((0, 3))),
        (et.LinearHead(3, ["a", "b"]), []),
        (et.LinearHead(3, 2), pd.DataFrame(columns=[*"pqr"])),
        (et.LinearHead(0, 2), np.empty((0, 0))),
        (et.LinearHead(3), torch.empty(0, 2, 3)),
    ],
)
@pytest.mark.filterwarnings("error")
def test_an_empty_batch_gives_empty_results_and_changes_nothing(head, x):
    agent, untouched = (et.EnsembleSampling(head, seed=0) for _ in "ab")
    assert agent.predict(x).shape == (0, 10, 2) and agent.probabilities(x).shape == (0, 2)
    assert agent.interval(x)[0].shape == (0, 2)
    for decision in (agent.act(x), agent.act(x, [1, 1], top_k=2)):
        assert not len(decision.action)
        agent.update(decision, [])
        agent.update(et.Decision.from_json(decision.to_json()), [])
    agent.observe(x, [], [])
    agent.fit(x, [], [])
    batch = np.ones((9, *np.shape(x)[1:-1], head.features))
    assert agent.act(batch) == untouched.act(batch) and agent.diagnostics()["rewards"] == 0


def test_arms_may_be_a_dicts_keys_and_a_mask_their_names():
    prices = {"a": 1, "b": 2, "c": 3}
    agent = reloaded(et.EnsembleSampling(et.LinearHead(0, prices.keys())))
    for mask in (["c", "a"], {"a", "c"}, np.array(["a", "c"]), [1, 0, 1]):
        assert agent.probabilities(mask=mask).tolist() == [0.5, 0, 0.5]
    assert agent.act(np.empty((2, 0)), [["b"], ["c", "c"]]).arm == ["b", "c"]
    assert et.EnsembleSampling(et.LinearHead(0, [10, 20, 30])).act(mask=[20]).arm == 20
    with pytest.raises(ValueError, match="unknown arm 'd'"):
        agent.act(mask=["d"])
    with pytest.raises(ValueError, match=r"sorted\(arms\)"):
        et.LinearHead(0, set(prices))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('x,a,r\n1,p,"$1,190.37"\n2,q,"$2.00"\n', "currency sign.*thousands separators"),
        ("\ufeffsep=;\nx;a;r\n1;p;2\n2;q;3\n", "Excel.*--skip-rows 1 --separator ';'"),
        ("sep=,\nx,a,r\n1,p,2\n2,q,3\n", "Excel.*--skip-rows 1 --separator ','"),
    ],
)
def test_a_file_that_is_refused_has_its_cause_named(text, cause, tmp_path):
    (tmp_path / "log.csv").write_text(text, "utf-8")
    with pytest.raises(ValueError, match=cause):
        evaluate(tmp_path / "log.csv", "a", "r")


@pytest.mark.parametrize("distinct", [20, 400])
def test_a_column_of_json_gets_a_hint(distinct):
    frame = pd.DataFrame({"extra": [f'{{"age": {row % distinct}}}' for row in range(400)]})
    with pytest.warns(UserWarning, match="JSON, whose fields need columns"):
        et.TableEncoding.fit(frame)


def test_a_folder_and_a_header_that_is_too_long_are_named(tmp_path):
    with pytest.raises(ValueError, match="is a folder"):
        et.load(tmp_path)
    with pytest.raises(ValueError, match="100 MB"):
        files.write(tmp_path / "agent", "agent", 1, "x" * 10**8, {})
    assert not list(tmp_path.iterdir())
