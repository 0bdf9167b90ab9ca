"""Saved agents. Run as a program, this writes any fixture that does not exist yet."""

import argparse
import io
import json
import os
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from peek import head_weights

import ensemble_torch as et
from ensemble_torch.online import saving
from ensemble_torch.solvers import Adam, LastLayer, ReplaySolver, Rows
from ensemble_torch.storage import files

RELEASED = Path(__file__).parents[1] / "fixtures" / "agents" / "version-1"
FIXTURES = RELEASED.with_name("version-5")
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
VERSION_1 = list(AGENTS)
AGENTS |= {
    "prior-network": lambda: (et.PriorNetworkHead(3, 2, {"kind": "mlp", "hidden": [4]}), {}),
    "last-layer": lambda: (et.MLPHead(3, 2, (4,)), {"prior_scale": 0.5, "perturbation": "signs"}),
    "last-layer-known": lambda: (et.MLPHead(3, 2, (4,)), {"solver": "last-layer", "noise_std": 1}),
    "known-forgetting": lambda: (et.LinearHead(3, 2), {"noise_std": 0.5, "forgetting": 0.05}),
}
TINY = {"kind": "mlp", "hidden": [3]}
OTHERS = {
    "conjugate": et.agents.ConjugateTS,
    "ucb1": et.agents.UCB1,
    "laplace": lambda: et.agents.Laplace(head=TINY),
    "langevin": lambda: et.agents.Langevin(head=TINY),
    "hypermodel": lambda: et.agents.Hypermodel(3, head=TINY),
    "neural-linear": lambda: et.agents.NeuralLinear(head=TINY),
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
    if name in OTHERS:
        agent = et.OnlineAgent(OTHERS[name](), 3, 2, seed=2)
        play(agent, steps, seed=0)
        return agent
    head, options = AGENTS[name]()
    agent = et.EnsembleSampling(head, members=4, seed=2, **options)
    play(agent, steps, seed=0)
    if agent.arms:
        agent.add_arm()
        agent.retire_arm(0)
    return agent


def behaviour(agent):
    def figures():
        if isinstance(agent, et.EnsembleSampling):
            return head_weights(agent).flatten().tolist()
        return agent.probabilities([0.1, 0.2, 0.3]).tolist()

    return {"before": figures(), "actions": play(agent, 30, 1), "after": figures()}


@pytest.mark.parametrize("steps", [0, 40])
@pytest.mark.parametrize("name", AGENTS)
def test_a_reloaded_agent_continues_bit_for_bit(name, steps, tmp_path):
    agent = trained(name, steps)
    agent.save(tmp_path / "agent")
    load(name, tmp_path / "agent").save(tmp_path / "again")
    assert behaviour(load(name, tmp_path / "again")) == behaviour(agent)


@pytest.mark.parametrize(
    ("version", "name"),
    [(1, name) for name in VERSION_1]
    + [(v, name) for v in (2, 3, 4, 5) for name in [*AGENTS, *OTHERS]],
)
def test_stored_files_open_with_their_mean_weights_and_go_on(version, name, tmp_path):
    path = RELEASED.with_name(f"version-{version}") / f"{name}.safetensors"
    load(name, path).save(tmp_path / "agent")
    agent = load(name, tmp_path / "agent")
    found, expected = behaviour(agent), json.loads(path.with_suffix(".json").read_text())
    if name in OTHERS:  # These are the votes of 100 draws, on two sides.
        assert found["before"] == pytest.approx(expected["before"], abs=4 * (2 * 0.25 / 100) ** 0.5)
    else:
        means = (np.reshape(each["before"], (4, -1)).mean(0) for each in (found, expected))
        assert next(means) == pytest.approx(next(means), abs=1e-4)
    if name in ("linear", "known-forgetting"):  # With noise_std, every member stays as it was.
        assert found["before"] == pytest.approx(expected["before"], abs=1e-5)
    assert np.isfinite(found["after"]).all() and agent.diagnostics()["rewards"] == 70


@pytest.mark.parametrize("version", [2, 3, 4, 5])
def test_a_baseline_keeps_the_temperature_that_it_was_saved_with(version):
    agent = et.load(RELEASED.with_name(f"version-{version}") / "neural-linear.safetensors")
    play(agent, 30, seed=1)
    assert (agent.diagnostics()["temperature"] == 1) == (version >= 4)


@pytest.mark.parametrize("name", ["linear", "mlp", "unstandardised", "own-solver"])
def test_a_version_1_agent_keeps_its_rows_and_goes_on_learning(name):
    """The release learned that arm 0 pays 50 + 10 x₀ and arm 1 pays 50 − 10 x₀, with noise 1."""
    own = {"unstandardised": {"head": et.ModuleHead(network, 3, 2, standardize=False)}}
    own["own-solver"] = {"solver": Momentum(learning_rate=0.001)}
    path = RELEASED.with_name("version-1-long") / name
    agent = et.load(path.with_suffix(".safetensors"), **own.get(name, {}))
    probe = [[1.0, 0.0, 0.0], [-1.0, 0.0, 0.0]]
    expected = json.loads(path.with_suffix(".json").read_text())
    assert agent.predict(probe).flatten().tolist() == pytest.approx(expected, abs=1e-3)

    # Only arm 1 gets new rows, so what is known of arm 0 through the refits comes from old ones.
    x = np.random.default_rng(5).normal(size=(400, 3))
    agent.observe(x, np.ones(400), 50 - 10 * x[:, 0] + np.random.default_rng(6).normal(size=400))
    assert agent.predict(probe).mean(1).flatten().tolist() == pytest.approx([60, 40, 40, 60], abs=3)


class Momentum(et.solvers.GradientSolver):
    def setup(self):
        super().setup()
        self.velocity = torch.zeros_like(self.flat)

    def step(self, rate):
        self.velocity.lerp_(self.gradient, 0.1)
        self.flat.sub_(self.velocity, alpha=rate)


def rewrite(path, change):
    header, tensors, version = files.read(path, "agent", saving.VERSION)
    text = json.dumps(header)
    assert change(text) != text
    files.write(path, "agent", version, json.loads(change(text)), tensors)


@pytest.mark.parametrize("name", ["first_moment", "anchor_stream", "retired"])
def test_loading_is_strict_about_names(name, tmp_path):
    trained("mlp").save(tmp_path / "agent")
    rewrite(tmp_path / "agent", lambda text: text.replace(f'"{name}":', '"renamed":'))
    with pytest.raises(ValueError, match=f"differ in: .*{name}"):
        et.load(tmp_path / "agent")


def test_a_renamed_attribute_of_the_users_is_refused(tmp_path):
    et.EnsembleSampling(et.MLPHead(3, 2), solver=Momentum()).save(tmp_path / "agent")
    rewrite(tmp_path / "agent", lambda text: text.replace('["velocity",', '["speed",'))
    with pytest.raises(ValueError, match=r"saved with \['speed'\], but now has \['velocity'\]"):
        et.load(tmp_path / "agent", solver=Momentum())


class Keeping(ReplaySolver):
    def setup(self):
        super().setup()
        self.kept, self.counts, self.arms = [], Counter(), set()
        self.rule, self.options = (lambda: None), argparse.Namespace(size=torch.ones(2))

    def add(self, rows):
        self.kept.append(rows)
        self.counts[int(rows.arm), "plays"] += 1
        self.arms.add(int(rows.arm))


def test_a_users_containers_come_back_whole(tmp_path):
    agent = et.EnsembleSampling(et.LinearHead(3, 2), noise_std=1.0, solver=Keeping(), seed=0)
    play(agent, 3, 0)
    agent.save(tmp_path / "agent")
    before, after = agent._model.solver, et.load(tmp_path / "agent", solver=Keeping())._model.solver
    assert [type(rows) for rows in after.kept] == [Rows] * 3
    torch.testing.assert_close(after.kept, before.kept, rtol=0, atol=0)
    assert (after.counts, after.arms) == (before.counts, before.arms) and after.counts["new"] == 0


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("options", lambda solver: solver.options.size.add_(1)),
        ("late", lambda solver: setattr(solver, "late", torch.nn.Linear(1, 1))),
        (r"kept\[0\]", lambda solver: solver.kept.append(object())),
    ],
)
def test_what_would_be_lost_is_refused_at_save(name, spoil, tmp_path):
    agent = et.EnsembleSampling(et.LinearHead(3, 2), noise_std=1.0, solver=Keeping())
    spoil(agent._model.solver)
    with pytest.raises(ValueError, match=f"attribute '{name}' of Keeping"):
        agent.save(tmp_path / "agent")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("form", [np.array, np.ndarray.tolist, torch.tensor])
def test_a_large_prior_is_not_in_the_header(form, tmp_path):
    cov = np.eye(150) + 0.5
    agent = et.EnsembleSampling(et.LinearHead(150, prior_cov=form(cov)), 2, 1.0, "sgd", seed=0)
    agent.save(tmp_path / "agent")
    assert len(json.dumps(files.read(tmp_path / "agent", "agent", saving.VERSION)[0])) < cov.size
    loaded = et.load(tmp_path / "agent")
    for each in (agent, loaded):
        each.observe(np.ones((3, 1, 150)), [0] * 3, [1.0] * 3)
    assert torch.equal(loaded.weights, agent.weights)


def test_the_users_own_perturbation_law_is_asked_for(tmp_path):
    def uniform(random, shape):
        return (random.uniform(*shape) - 0.5) * 12**0.5

    agent = et.EnsembleSampling(et.LinearHead(3, 2), seed=0, perturbation=uniform)
    play(agent, 5, 0)
    agent.save(tmp_path / "agent")
    with pytest.raises(ValueError, match="your own perturbation"):
        et.load(tmp_path / "agent")
    assert behaviour(et.load(tmp_path / "agent", perturbation=uniform)) == behaviour(agent)


def test_released_encodings_and_decisions_still_open():
    agent = et.load(RELEASED / "encoding.safetensors")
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
        newer = safetensors.torch.save({}, file.metadata() | {"format_version": "99"})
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


def test_what_a_user_adds_to_an_agent_is_kept(tmp_path):
    class Labelled(et.EnsembleSampling):
        pass

    agent = Labelled(et.LinearHead(3, 2), seed=0)
    agent.label = "spring"
    agent.save(tmp_path / "agent")
    assert et.load(tmp_path / "agent").label == "spring"


def test_a_solver_is_not_silently_passed_over():
    with pytest.raises(ValueError, match="leave solver= out"):
        et.load(RELEASED / "mlp.safetensors", solver="newton")


def test_an_encoding_travels_with_the_agent(tmp_path):
    encoding = et.TableEncoding.fit(PEOPLE)
    agent = et.EnsembleSampling(et.LinearHead(encoding.features, 2), seed=0, encoding=encoding)
    agent.fit(PEOPLE, np.arange(40) // 20, PEOPLE["age"])
    agent.save(tmp_path / "agent")
    row = {"age": 3, "town": "Lima"}
    assert torch.equal(et.load(tmp_path / "agent").predict(row), agent.predict(row))


def test_a_save_removes_old_drafts_and_nothing_else(tmp_path):
    writer = "import os, sys; from ensemble_torch.storage import files\n"
    writer += "os.fsync = lambda _: (print(flush=True), input())\n"
    writer += "files.write_atomically(sys.argv[1], bytes(100))"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    (tmp_path / ".notes.partial").write_text("the user's own")
    with subprocess.Popen([sys.executable, "-c", writer, tmp_path / "other"], **pipes) as process:
        process.stdout.readline()
        trained("linear").save(tmp_path / "agent")
        assert len(list(tmp_path.glob(".*.partial"))) == 2
        process.kill()
    for file in tmp_path.iterdir():
        os.utime(file, (0, file.stat().st_mtime - 3601))
    trained("linear").save(tmp_path / "agent")
    assert sorted(path.name for path in tmp_path.iterdir()) == [".notes.partial", "agent"]


def test_a_save_needs_no_lock_and_seldom_lists_a_large_folder(tmp_path, monkeypatch):
    for number in range(1001):
        (tmp_path / str(number)).touch()
    agent, listed = trained("linear"), []
    monkeypatch.setitem(sys.modules, "fcntl", object())  # Network drives' locks cannot be trusted.
    for name, lister in {"listdir": os.listdir, "scandir": os.scandir}.items():
        monkeypatch.setattr(os, name, lambda path, f=lister: listed.append(path) or f(path))
    for _ in range(3):
        agent.save(tmp_path / "agent")
    assert listed == [tmp_path]


@pytest.mark.parametrize("noise_std", [None, 1.0])
@pytest.mark.parametrize("method", ["fit", "observe"])
def test_a_linear_agents_file_does_not_grow_with_the_latest_batch(method, noise_std):
    random, sizes = np.random.default_rng(0), []
    for rows in 2000, 20_000:
        agent = et.EnsembleSampling(et.LinearHead(2, 3), noise_std=noise_std, seed=0)
        x, actions = random.normal(size=(rows, 2)), random.integers(3, size=rows)
        getattr(agent, method)(x, actions, random.normal(size=rows))
        agent.save(file := io.BytesIO())
        sizes.append(file.tell())
    assert sizes[1] < 1.1 * sizes[0]
    file.seek(0)
    assert torch.equal(et.load(file).perturbations, agent.perturbations[-100:])


def served():
    """An agent with weighted and thinned rows, freed arms, and more live arms than members."""
    agent = et.EnsembleSampling(et.MLPHead(3, 30, (2,)), solver=LastLayer(capacity=32), seed=2)
    x = np.random.default_rng(0).normal(size=(200, 3))
    agent.observe(x, np.arange(200) % 30, x[:, 0], weight=1 + np.arange(200) % 3)
    agent.retire_arm(range(18))
    return agent


@pytest.mark.parametrize("version", [4, 5])
def test_a_stored_agent_that_has_served_opens_with_its_probabilities(version):
    path = RELEASED.with_name(f"version-{version}") / "served.json"
    agent = et.load(path.with_suffix(".safetensors"))
    law = agent.probabilities([0.1, 0.2, 0.3]).tolist()  # It explores by today's rule.
    assert law == pytest.approx(json.loads(path.read_text()), abs=1e-3)
    replay = agent._model.solver.network.replay
    weight = replay.count * replay.mean_weight()  # The 24 arms that are held had about 320.
    assert weight == pytest.approx(320, rel=0.3) and replay.count > 3 * replay.stored
    assert min(play(agent, 70, seed=1)) >= 18


if __name__ == "__main__":
    FIXTURES.mkdir(parents=True, exist_ok=True)
    for name in [*AGENTS, *OTHERS]:
        if not (FIXTURES / f"{name}.safetensors").exists():
            agent = trained(name)
            agent.save(FIXTURES / f"{name}.safetensors")
            expected = {key: np.round(v, 5).tolist() for key, v in behaviour(agent).items()}
            (FIXTURES / f"{name}.json").write_text(json.dumps(expected) + "\n")
    if not (FIXTURES / "served.safetensors").exists():
        served().save(FIXTURES / "served.safetensors")
        law = served().probabilities([0.1, 0.2, 0.3]).round(decimals=6).tolist()
        (FIXTURES / "served.json").write_text(json.dumps(law) + "\n")


def test_it_goes_on_bit_for_bit_after_a_new_arm_has_narrowed_the_last_layer(tmp_path):
    agent, x = et.EnsembleSampling(et.MLPHead(80, 2, (4,)), seed=0), np.eye(80)[:8]
    agent.add_arm()
    agent.observe(x, np.arange(8) % 3, np.arange(8.0))
    agent.save(tmp_path / "agent")
    twin = et.load(tmp_path / "agent")
    for each in (agent, twin):
        each.observe(x[0], 0, 1.0)
    assert torch.equal(agent.predict(x[1]), twin.predict(x[1]))
