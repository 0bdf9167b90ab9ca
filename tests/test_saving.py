"""Saved agents. `python tests/test_saving.py` writes any fixture that does not exist yet."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch

import ensemble_torch as et
from ensemble_torch.solvers import Adam

FIXTURES = Path(__file__).parent / "fixtures" / "agents" / "version-1"
PEOPLE = pd.DataFrame({"age": np.arange(40.0) % 7, "town": ["Oslo", "Rome"] * 20})

AGENTS = {
    "linear": lambda: (et.LinearHead(3, None, [1, 2, 3], np.eye(3) + 0.5), {"noise_std": 0.5}),
    "linear-arms": lambda: (et.LinearHead(3, 2), {"exploration_floor": 0.1}),
    "linear-forgetting": lambda: (et.LinearHead(3, 2), {"forgetting": 0.05}),
    "linear-newton": lambda: (et.LinearHead(3), {"solver": "newton"}),
    "encoding": lambda: (et.LinearHead(3, 2), {"encoding": et.TableEncoding.fit(PEOPLE)}),
    "random-features": lambda: (et.RandomFeaturesHead(3, 2, width=6), {}),
    "mlp": lambda: (et.MLPHead(3, 2, hidden=(5,)), {"solver": Adam(batch_size=8, capacity=20)}),
    "mlp-clicks": lambda: (et.MLPHead(3, None, (4, 3)), {"likelihood": "bernoulli"}),
    "prior-network": lambda: (et.PriorNetworkHead(3, 2), {}),
    "module": lambda: (et.ModuleHead(network, 3, 2), {}),
    "backbone": lambda: (et.BackboneHead(network, 3, 2), {}),
}


def network():
    return torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 2))


def load(name, path):
    return et.load(path, head=AGENTS[name]()[0] if name in ("module", "backbone") else None)


def play(agent, steps, seed):
    rng, actions = np.random.default_rng(seed), []
    for _ in range(steps):
        decision = agent.act(rng.normal(size=(3,) if agent.arms else (5, 3)))
        agent.update(decision, rng.random())
        actions.append(decision.action)
    return actions


def trained(name, steps=40):
    head, options = AGENTS[name]()
    agent = et.EnsembleSampling(head, members=4, seed=2, **options)
    play(agent, steps, seed=0)
    if agent.arms:
        agent.add_arm()
        agent.retire_arm(0)
    return agent


def behaviour(agent):
    before = agent.weights.flatten().tolist()
    return {
        "before": before,
        "actions": play(agent, 30, 1),
        "after": agent.weights.flatten().tolist(),
    }


@pytest.mark.parametrize("steps", [0, 40])
@pytest.mark.parametrize("name", AGENTS)
def test_a_reloaded_agent_continues_bit_for_bit(name, steps, tmp_path):
    agent = trained(name, steps)
    agent.save(tmp_path / "agent")
    load(name, tmp_path / "agent").save(tmp_path / "again")
    assert behaviour(load(name, tmp_path / "again")) == behaviour(agent)


@pytest.mark.parametrize("name", AGENTS)
def test_released_files_still_open_and_go_on(name):
    found = behaviour(load(name, FIXTURES / f"{name}.safetensors"))
    for key, expected in json.loads((FIXTURES / f"{name}.json").read_text()).items():
        assert found[key] == pytest.approx(expected, abs=1e-3)


def test_released_encodings_and_decisions_still_open():
    agent = et.load(FIXTURES / "encoding.safetensors")
    assert (
        agent.encoding.transform(PEOPLE) == et.TableEncoding.fit(PEOPLE).transform(PEOPLE)
    ).all()
    text = '{"format_version": 1, "action": 1, "probability": 0.25, "x": [0.5, 0.0, 1.0]}'
    decision = et.Decision.from_json(text)
    assert (decision.action, decision.probability, *decision.x) == (1, 0.25, 0.5, 0, 1)


def test_a_damaged_or_newer_file_gets_a_clear_error(tmp_path):
    path = tmp_path / "agent"
    trained("mlp").save(path)
    whole = path.read_bytes()
    with safetensors.safe_open(path, "pt") as file:
        newer = safetensors.torch.save({}, file.metadata() | {"format_version": "2"})
    for content, message in [
        (b"", "damaged"),
        (whole[:-10], "damaged"),
        (whole[:-10] + bytes([whole[-10] ^ 1]) + whole[-9:], "checksum"),
        (safetensors.torch.save({"a": torch.ones(1)}), "not a saved agent"),
        (newer, "upgrade"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            et.load(path)


@pytest.mark.skipif(os.name != "posix", reason="needs a limit on file size")
@pytest.mark.parametrize(("handler", "status"), [("SIG_IGN", 1), ("SIG_DFL", -signal.SIGXFSZ)])
def test_a_failed_or_killed_save_leaves_the_previous_file(handler, status, tmp_path):
    path = tmp_path / "agent"
    trained("linear").save(path)
    before = path.read_bytes()
    script = f"""
import resource, signal, ensemble_torch as et
agent = et.EnsembleSampling(et.MLPHead(3, 2))
signal.signal(signal.SIGXFSZ, signal.{handler})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
agent.save({str(path)!r})
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == status
    assert path.read_bytes() == before


def test_the_users_own_head_is_asked_for(tmp_path):
    class Own(et.MLPHead):
        pass

    agent = et.EnsembleSampling(Own(3, 2), seed=0)
    play(agent, 5, 0)
    agent.save(tmp_path / "agent")
    with pytest.raises(ValueError, match="your own head"):
        et.load(tmp_path / "agent")
    with pytest.raises(ValueError, match="another shape"):
        et.load(tmp_path / "agent", head=Own(3, 2, hidden=(5,)))
    assert behaviour(et.load(tmp_path / "agent", head=Own(3, 2))) == behaviour(agent)


def test_a_solver_is_not_silently_passed_over():
    with pytest.raises(ValueError, match="leave solver= out"):
        et.load(FIXTURES / "mlp.safetensors", solver="newton")


def test_an_encoding_travels_with_the_agent(tmp_path):
    encoding = et.TableEncoding.fit(PEOPLE)
    agent = et.EnsembleSampling(et.LinearHead(encoding.features, 2), seed=0, encoding=encoding)
    agent.fit(PEOPLE, np.arange(40) // 20, PEOPLE["age"])
    agent.save(tmp_path / "agent")
    row = {"age": 3, "town": "Lima"}
    assert torch.equal(et.load(tmp_path / "agent").predict(row), agent.predict(row))


if __name__ == "__main__":
    FIXTURES.mkdir(parents=True, exist_ok=True)
    for name in AGENTS:
        if not (FIXTURES / f"{name}.safetensors").exists():
            agent = trained(name)
            agent.save(FIXTURES / f"{name}.safetensors")
            expected = {key: np.round(v, 5).tolist() for key, v in behaviour(agent).items()}
            (FIXTURES / f"{name}.json").write_text(json.dumps(expected) + "\n")
