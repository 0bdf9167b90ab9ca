"""Times ensemble_torch beside its baselines, in one run, and prints the ratios.

    python experiments/speed.py [WORK ...]
    python experiments/speed.py --device cuda

Times are CPU time on one thread, but the sweep and the wait are in wall time. Each is the best of
several turns, taken alternately, so that a busy moment does not favour one side; the wait is their
median. The rows that compare with bayesianbandits need it installed.
"""

import os

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

import argparse
import copy
import importlib.util
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path

import numpy as np
import speed_baselines as baselines
import speed_models as models
import torch

import ensemble_torch as et
from ensemble_torch.lab import cli

Work = Callable[[], int]
"""Does some steps, and returns how many."""
Row = tuple[str, str, float, float]
"""The work, its baseline, and the seconds that each takes for a step."""

TURNS = 5
HAS_PEER = importlib.util.find_spec("bayesianbandits") is not None

LINEAR = """
steps = 1000
runs = 1000
environment = { kind = "linear", features = 10, actions = 100 }
agents.es = { kind = "es", members = 30 }
"""
SWEEP = """
steps = 4000
runs = 1000
environment = { kind = "linear", features = 10, actions = 100 }
agents.es = { kind = "es", members = 30 }
sweep = { "seed" = [0, 1, 2, 3, 4, 5, 6, 7] }
"""


def race(
    *works: Work, turns: int = TURNS, clock: Callable[[], float] = time.process_time
) -> list[float]:
    """Each work's best seconds a step."""

    def timed(work: Work) -> float:
        start = clock()
        steps = work()
        return (clock() - start) / steps

    return np.min([[timed(work) for work in works] for _ in range(turns)], axis=0).tolist()


def run_experiment(text: str, launch: Callable[[list[str]], int], *flags: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "experiment.toml")
        file.write_text(text)
        if launch(["run", str(file), "--out", f"{folder}/out", *flags]):
            raise RuntimeError("the experiment failed")


def quietly(arguments: list[str]) -> int:
    with open(os.devnull, "w") as sink, redirect_stdout(sink), redirect_stderr(sink):
        return cli.main(arguments)


def agent_loop(agent: et.EnsembleSampling, xs: np.ndarray, means: np.ndarray) -> Work:
    def work() -> int:
        for x, mean in zip(xs, means, strict=True):
            decision = agent.act(x)
            agent.update(decision, mean[decision.action])
        return len(xs)

    return work


def linear_runs() -> Iterator[Row]:
    def ours() -> int:
        run_experiment(LINEAR, quietly)
        return 1000 * 1000

    name = "1,000 linear runs, with logs and plots"
    peers = [baselines.peer_regressor] if HAS_PEER else []
    mine, loop, *peer = race(ours, baselines.numpy_loop, *peers)
    yield name, "a per-run NumPy loop", mine, loop
    if peer:
        yield name, "bayesianbandits' NormalRegressor TS", mine, peer[0]


def many_actions() -> Iterator[Row]:
    """The NumPy loop plays one run at a time, so its actions stay in the processor's cache."""
    actions = baselines.linear_problem(np.random.default_rng(0), (10_000, 50))[0]
    cases = {"fixed actions, 20 runs": (actions, 20), "fixed actions, one run": (actions, 1)}
    cases["actions that each of 20 runs draws"] = 10_000, 20

    def ours(agent: et.agents.Agent, given: np.ndarray | int, runs: int) -> Work:
        simulation = et.Simulation(et.environments.Linear(50, given), agent, runs, et.Streams(0))
        return lambda: runs * len([simulation.step() for _ in range(1000 // runs)])

    for agent in et.agents.ES(), et.agents.LinearTS():
        loop = partial(baselines.numpy_on_actions, actions, 1000, type(agent) is not et.agents.ES)
        *times, plain = race(*(ours(agent, *case) for case in cases.values()), loop)
        for case, mine in zip(cases, times, strict=True):
            yield f"`{type(agent).__name__}` with 10,000 {case}", "a NumPy loop", mine, plain


def largest_of_seven(steps: int) -> tuple[np.ndarray, np.ndarray]:
    """Contexts of nine features, and the seven arms' rewards."""
    xs = np.random.default_rng(0).normal(size=(steps, 9))
    return xs, np.eye(7)[xs[:, :7].argmax(1)]


def mlp_agent() -> Iterator[Row]:
    """Refits are most frequent at first, so each turn starts a new agent."""
    xs, means = largest_of_seven(10_000)

    def new_agent(steps: int, **settings: int) -> Work:
        return lambda: agent_loop(
            et.EnsembleSampling(et.MLPHead(9, 7), seed=0, **settings), xs[:steps], means[:steps]
        )()

    baseline = baselines.module_per_member(xs[:200], means[:200])
    works = new_agent(10_000), new_agent(2_000), new_agent(10_000, networks=1), baseline
    whole, start, one, plain = race(*works, turns=3)
    yield "One default MLP agent, 10,000 steps", "a module and an Adam per member", whole, plain
    yield "Its first 2,000 steps", "the same", start, plain
    yield "The same with one network, 10,000 steps", "the same", one, plain


def noisy_linear(features: int, arms: int, steps: int = 2000) -> tuple[np.ndarray, np.ndarray]:
    """Contexts of about unit length, and each arm's rewards."""
    rng = np.random.default_rng(0)
    xs = rng.normal(size=(steps, features)) / features**0.5
    return xs, xs @ rng.normal(size=(features, arms)) + rng.normal(0, 0.5, (steps, arms))


def many_arms() -> Iterator[Row]:
    agents = {}

    def new_agent(arms: int) -> Work:
        problem = noisy_linear(9, arms)

        def work() -> int:
            agents[arms] = et.EnsembleSampling(et.MLPHead(9, arms), seed=0)
            return agent_loop(agents[arms], *problem)()

        return work

    def add_arm() -> int:
        agents[1000].add_arm()
        return 1

    many, few = race(new_agent(1000), new_agent(10), turns=2)
    yield "A default MLP agent's first 2,000 steps, with 1,000 arms", "with 10 arms", many, few
    yield "Its `add_arm`", "20 of those steps", *race(add_arm), 20 * many


def acts(agent: et.EnsembleSampling, xs: np.ndarray) -> Work:
    return lambda: len([agent.act(x) for x in xs])


def taught(head: et.heads.Head, arms: int, rows: int) -> et.EnsembleSampling:
    """An agent with nine features that has learned rows of uniformly chosen arms."""
    (xs, rewards), played = noisy_linear(9, arms, rows), np.arange(rows) % arms
    agent = et.EnsembleSampling(head, seed=0)
    agent.observe(xs, played, rewards[range(rows), played])
    return agent


def choosing() -> Iterator[Row]:
    xs = noisy_linear(9, 1, 300)[0]
    many, few = (acts(taught(et.LinearHead(9, arms), arms, 3000), xs) for arms in (1000, 10))
    yield "A linear agent's `act`, with 1,000 arms", "with 10 arms", *race(many, few)
    for name, head in (("linear", et.LinearHead), ("MLP", et.MLPHead)):
        old, new = (taught(head(9, arms), arms, 3000) for arms in (310, 10))
        old.retire_arm(range(300))
        work = f"`act` with 10 live arms and 300 retired, {name} head"
        yield work, "with none retired", *race(acts(old, xs), acts(new, xs))


def waiting() -> Iterator[Row]:
    """One thread acts without a break, while another learns the row at which a refit is due."""
    agent, x = taught(et.MLPHead(9, 7), 7, 2**17 - 1), np.zeros(9)

    def seconds(call: Callable[..., object], *arguments: object) -> float:
        start = time.perf_counter()
        call(*arguments)
        return time.perf_counter() - start

    def longest_wait(learner: et.EnsembleSampling) -> float:
        with ThreadPoolExecutor(1) as pool:
            learning, waits = pool.submit(learner.observe, x, 0, 0.0), [0.0]
            while not learning.done():
                waits.append(seconds(learner.act, x))
        return max(waits)

    wait = np.median([longest_wait(copy.deepcopy(agent)) for _ in range(TURNS)])
    refit = min(seconds(copy.deepcopy(agent).observe, x, 0, 0.0) for _ in range(TURNS))
    yield "An MLP agent's slowest `act` in its refit at 131,072 rows", "that refit", wait, refit


def wide_inputs() -> Iterator[Row]:
    problem = noisy_linear(1536, 5)

    def ours() -> int:
        return agent_loop(et.EnsembleSampling(et.LinearHead(1536, 5), seed=0), *problem)()

    times = race(ours, lambda: baselines.numpy_linucb(*problem), turns=2)
    yield "A linear agent's first 2,000 steps, with 1,536 features", "a NumPy LinUCB loop", *times


class OwnForward(torch.nn.Module):
    """The same perceptron, which as a user's own class runs under vmap."""

    def __init__(self) -> None:
        super().__init__()
        self.hidden, _, self.output = baselines.perceptron(9, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.output(self.hidden(x).relu())


def ensemble_training(
    x: torch.Tensor, y: torch.Tensor, batches: torch.Tensor, factory: Callable[[], torch.nn.Module]
) -> Work:
    ensemble = et.nn.Ensemble(factory, members=10)
    optimiser = torch.optim.Adam(ensemble.parameters(), lr=0.01)

    def work() -> int:
        for ids in batches:
            optimiser.zero_grad()
            ensemble.loss(ensemble(x[ids]), y[ids], ids, rows=len(x)).backward()
            optimiser.step()
        return len(batches)

    return work


def nn_ensemble() -> Iterator[Row]:
    """Both sides take Adam steps on the same minibatches of 32 rows."""
    x, batches = torch.randn(1000, 512), torch.randint(1000, (200, 32))
    narrow, wide = (x[:, :9].clone(), x[:, :1].sin(), batches), (x, x[:, :1].sin(), batches[:20])
    sequential, own_class, anchored, bare = race(
        ensemble_training(*narrow, lambda: baselines.perceptron(9, 1)),
        ensemble_training(*narrow, OwnForward),
        baselines.list_of_modules(*narrow, hidden=64),
        baselines.list_of_modules(*narrow, hidden=64, anchored=False),
    )
    name, baseline = "`et.nn.Ensemble` of ten MLPs", "ten modules with an Adam each"
    yield name, baseline, sequential, anchored
    yield "The same", "the same, with no anchor term", sequential, bare
    yield "The same, as a class with its own `forward`", baseline, own_class, anchored
    ours = ensemble_training(*wide, lambda: baselines.perceptron(512, 1, hidden=512))
    yield "The same, 512 wide", baseline, *race(ours, baselines.list_of_modules(*wide, hidden=512))


def nn_models(device: torch.device) -> Iterator[Row]:
    """In wall time. On CUDA, both sides are also captured as graphs."""
    forms = {"": lambda step: step} | (
        {", as a graph": models.as_graph} if device.type == "cuda" else {}
    )
    for name, model in models.MODELS.items():
        for form, prepared in forms.items() if importlib.util.find_spec(model.needs) else ():
            steps = [prepared(models.training_step(model, device, ours)) for ours in (True, False)]
            works = [
                models.repeated(step, device, 20 if device.type == "cuda" else 1) for step in steps
            ]
            yield name + form, f"a loop over modules{form}", *race(*works, clock=time.perf_counter)


def long_run() -> Iterator[Row]:
    agent, steps, updates = et.EnsembleSampling(et.MLPHead(9, 7), seed=0), [], []
    for x, mean in zip(*largest_of_seven(100_000), strict=True):
        start, decision = time.process_time(), agent.act(x)
        chosen = time.process_time()
        agent.update(decision, mean[decision.action])
        updates.append(time.process_time() - chosen)
        steps.append(time.process_time() - start)
    late, early = float(np.mean(steps[50_000:])), float(np.mean(steps[5_000:10_000]))
    yield "Its steps 50,001 to 100,000", "steps 5,001 to 10,000", late, early
    yield "Its slowest update in 100,000", "a quarter of a second", max(updates), 0.25


def batches() -> Iterator[Row]:
    """A new agent learns 6,000 rows, in six batches or one by one."""
    xs, means = largest_of_seven(6000)
    for name, head in (("linear", et.LinearHead(9, 7)), ("MLP", et.MLPHead(9, 7))):
        agent = et.EnsembleSampling(head, seed=0)
        whole = [agent.act(part) for part in np.split(xs, 6)]
        paid = np.split(means[range(6000), torch.cat([d.action for d in whole])], 6)
        single = [(d[i], r[i]) for d, r in zip(whole, paid, strict=True) for i in range(1000)]
        times = race(updates(agent, list(zip(whole, paid, strict=True))), updates(agent, single))
        yield f"The first six batches of 1,000 rows, {name} head", "single updates", *times


def updates(agent: et.EnsembleSampling, rewarded: list[tuple[et.Decision, np.ndarray]]) -> Work:
    learners = [copy.deepcopy(agent) for _ in range(TURNS)]

    def work() -> int:
        learner = learners.pop()
        for decision, reward in rewarded:
            learner.update(decision, reward)
        return sum(reward.size for _, reward in rewarded)

    return work


def large_fit() -> Iterator[Row]:
    rng, rows = np.random.default_rng(0), 1_000_000
    x, arms = rng.normal(size=(rows, 10)), rng.integers(3, size=rows)
    rewards = x[range(rows), arms] + rng.normal(size=rows)

    def fit() -> int:
        et.EnsembleSampling(et.LinearHead(10, 3), seed=0).fit(x, arms, rewards)
        return rows

    yield "A linear fit to a million rows", "four seconds", *race(fit, turns=3), 4 / rows


def linear_agent() -> Iterator[Row]:
    if HAS_PEER:
        rng = np.random.default_rng(0)
        actions, theta = baselines.linear_problem(rng)
        means = actions @ theta + rng.normal(size=(2000, 1))
        agent = et.EnsembleSampling(et.LinearHead(10), members=30, noise_std=1.0, seed=0)
        ours = agent_loop(agent, np.broadcast_to(actions, (2000, *actions.shape)), means)
        mine, peer = race(ours, baselines.peer_agent)
        yield "One linear agent", "bayesianbandits' agent", mine, peer


def network() -> Iterator[Row]:
    runs, members, batch, features, hidden = 4, 30, 64, 100, 50
    agent = et.agents.ES(members, solver=et.solvers.Adam(batch_size=batch))
    simulation = et.Simulation(et.environments.Network(), agent, runs, et.Streams(0))
    # A forward product and a gradient for each layer, one slope between them, and the scoring.
    flops = 2 * members * batch * hidden * (2 * features + 3) + 2 * 100 * hidden * (features + 1)
    square = torch.ones(1024, 1024)

    def ours() -> int:
        for _ in range(100):
            simulation.step()
        return 100 * runs * flops

    def matmul() -> int:
        for _ in range(10):
            square @ square
        return 10 * 2 * 1024**3

    ours()  # Until there are 64 rows the batches are smaller.
    mine, peak = race(ours, matmul)
    yield (
        'The "network" environment',
        "its arithmetic at the matmul rate",
        mine * flops,
        peak * flops,
    )


def sweep() -> Iterator[Row]:
    def launch(arguments: list[str]) -> int:
        command = [sys.executable, "-m", "ensemble_torch", *arguments]
        return subprocess.run(command, capture_output=True).returncode

    def on(workers: int) -> Work:
        def work() -> int:
            run_experiment(SWEEP, launch, "--workers", str(workers))
            return 8 * 4000 * 1000

        return work

    two, one = race(on(2), on(1), turns=3, clock=time.perf_counter)
    yield "A sweep on 2 workers", "1 worker", two, one


def main() -> None:
    every = (
        linear_runs,
        many_actions,
        mlp_agent,
        many_arms,
        choosing,
        waiting,
        wide_inputs,
        nn_ensemble,
        long_run,
        batches,
        large_fit,
        linear_agent,
        network,
        sweep,
    )
    works = {work.__name__: work for work in every}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("work", nargs="*", help=f"any of: {', '.join(works)}; all by default")
    parser.add_argument("--device", type=torch.device, help="time eight kinds of et.nn model on it")
    flags = parser.parse_args()
    works = {"nn_models": partial(nn_models, flags.device)} if flags.device else works
    chosen = flags.work or list(works)
    if not set(chosen) <= set(works):
        parser.error(f"choose from: {', '.join(works)}")
    print("| Work | Baseline | Ours, µs a step | Baseline, µs | Ratio |\n|---|---|---|---|---|")
    for name in chosen:
        for work, baseline, mine, theirs in works[name]():
            figures = f"{mine * 1e6:,.2f} | {theirs * 1e6:,.2f} | {theirs / mine:.3g}×"
            print(f"| {work} | {baseline} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
