"""The example of a service: real processes, kills, and an estimate from its own log."""

import importlib
import json
import os
from pathlib import Path
from unittest import mock

import pytest
import torch

import ensemble_torch as et
from ensemble_torch.lab import evaluate
from ensemble_torch.lab.logs import estimators

ROOT = Path(__file__).parents[2]


@pytest.fixture
def service(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "experiments" / "examples")
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    return importlib.import_module("service")


def errors(estimate, truth):
    """How many standard errors the estimate is from the truth."""
    return abs(estimate.value - truth) / ((estimate.high - estimate.low) / (2 * 1.96))


def as_record(message):
    return json.loads(message["decision"]) | {"reward": message["reward"], "id": message["id"]}


def test_the_service_survives_kills_and_its_log_finds_the_truth(service, tmp_path, monkeypatch):
    started = []

    class Recorded(service.Server):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            started.append(self)

    monkeypatch.setattr(service, "Server", Recorded)
    monkeypatch.setenv("http_proxy", "not a proxy://")  # A client that read it would fail.
    monkeypatch.setenv("no_proxy", "")
    sent = service.run(tmp_path)
    assert len(started) == 5 and all(server.process.returncode is not None for server in started)

    # Every reward is in the log once, and was learned once, as if nothing had been killed.
    records = list(map(json.loads, (tmp_path / service.LOG).read_text().splitlines()))
    assert records == list(map(as_record, sent)) and len(sent) == service.VISITS
    saved, unbroken = et.load(tmp_path / service.AGENT), service.new_agent()
    for message in sent:
        unbroken.update(et.Decision.from_json(message["decision"]), message["reward"])
    assert saved.diagnostics()["rewards"] == len(sent)
    assert torch.equal(saved.weights, unbroken.weights)

    # Planted: a log that claims that the arms were chosen uniformly.
    planted = tmp_path / "planted.jsonl"
    planted.write_text("\n".join(json.dumps(record | {"probability": 1 / 3}) for record in records))
    for rule, truth in service.TRUE_RATES.items():
        result = evaluate(tmp_path / service.LOG, policy=rule, head="linear")
        for estimate in (result.ips, result.self_normalized, result.doubly_robust):
            assert errors(estimate, truth) < 4
        # Two guards would notice, and each would widen the interval until it covered the truth.
        with (
            mock.patch.object(estimators, "blind_share", lambda *_: 0.0),
            mock.patch.object(estimators, "unbounded", lambda estimate, _: estimate),
        ):
            assert errors(evaluate(planted, policy=rule, head="linear").ips, truth) > 4


def test_the_learner_keeps_a_bad_message_out_of_its_log(service, tmp_path):
    learner = service.Learner(tmp_path)
    good = {"id": 0, "decision": service.new_agent().act([0.5]).to_json(), "reward": 1}
    too_wide = et.EnsembleSampling(et.LinearHead(2, 3)).act([1, 2]).to_json()
    for bad in ({"decision": too_wide}, {"reward": "1"}, {"reward": [1, 1]}, {"reward": None}):
        with pytest.raises(ValueError, match=r"2 features|reward must"):
            learner.answer(good | bad)
    learner.answer(good)
    assert json.loads(learner.log.read_text()) == as_record(good)


def test_the_learner_stops_when_it_cannot_write_its_log(service, tmp_path):
    learner = service.Learner(tmp_path)
    learner.log = tmp_path / "gone" / service.LOG
    with pytest.raises(SystemExit, match="must restart"):
        learner.answer({"id": 0, "decision": service.new_agent().act([0]).to_json(), "reward": 1})
