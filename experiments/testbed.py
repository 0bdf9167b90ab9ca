"""Scores joint predictions on the Neural Testbed's problems (Osband et al., 2022).

A random network labels the rows. A model is scored by its KL divergence from that network, on one
test row and on ten at once. The ten are repeats of only two inputs, so a model that knows what it
does not know learns from the first labels what the others will be.
"""

import argparse
import itertools
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pandas as pd
import torch
from torch import Tensor, nn
from torch.func import functional_call, stack_module_state

import ensemble_torch as et

WIDTH, MEMBERS, STEPS, BATCH, TESTS = 50, 30, 1000, 100, 1000
GRID = {"inputs": (2, 10, 100), "rows_per_input": (1, 10, 100), "temperature": (0.01, 0.1, 0.5)}

Forecast = Callable[[Tensor], Tensor]
"""From (rows, inputs) to each member's (members, rows) chances of class 1."""


class Problem(NamedTuple):
    x: Tensor
    y: Tensor
    temperature: float
    """What the true logits are divided by. Only the Testbed's own agents are told it."""
    seed: int


def perceptron(inputs: int) -> nn.Sequential:
    """With torch's default initialisation."""
    hidden = nn.Linear(inputs, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(WIDTH, 2))


def testbed_perceptron(inputs: int, has_bias: bool) -> nn.Sequential:
    """With the Testbed's initialisation, in which only a truth or a prior network has biases."""
    network = perceptron(inputs)
    for layer in network[::2]:
        std = layer.in_features**-0.5
        nn.init.trunc_normal_(layer.weight, std=std, a=-2 * std, b=2 * std)
        nn.init.zeros_(layer.bias)
    if has_bias:
        nn.init.normal_(network[0].bias, std=inputs**-0.5)
    return network


def chance(logits: Tensor) -> Tensor:
    return logits.detach().double().softmax(-1)[..., 1]


def train(weights: list[Tensor], loss: Callable[[Tensor], Tensor], rows: int, decay: float) -> None:
    """Takes Adam steps on a loss of the rows' indices."""
    optimizer = torch.optim.Adam(weights, lr=0.001, weight_decay=decay, fused=True)
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss(torch.randperm(rows)[:BATCH]).backward()
        optimizer.step()


def own_loop(problem: Problem) -> Forecast:
    x, y, _, seed = problem
    ensemble = et.nn.Ensemble(partial(perceptron, x.shape[1]), MEMBERS, seed=seed)
    nll = nn.CrossEntropyLoss(reduction="none")

    def loss(ids: Tensor) -> Tensor:
        return ensemble.loss(ensemble(x[ids]), y[ids], ids, len(y), nll)

    train([*ensemble.parameters()], loss, len(y), decay=0)
    return lambda points: chance(ensemble.eval()(points))


def agent(problem: Problem, **settings: int) -> Forecast:
    x, y, _, seed = problem
    head = et.MLPHead(x.shape[1])
    model = et.EnsembleSampling(head, MEMBERS, likelihood="bernoulli", seed=seed, **settings)
    return model.fit(x[:, None], torch.zeros_like(y), y).predict


def deep_ensemble(problem: Problem, count: int, prior_scale: float = 0.0) -> Forecast:
    """The Testbed's agents: networks with weight decay, each added to a fixed prior network."""
    (x, y, temperature, _), inputs = problem, problem.x.shape[1]
    trained, priors = (
        stack_module_state([testbed_perceptron(inputs, has_bias) for _ in range(count)])[0]
        for has_bias in (False, True)
    )
    run = torch.vmap(partial(functional_call, perceptron(inputs)), in_dims=(0, None))

    def prior(points: Tensor) -> Tensor:
        return prior_scale / temperature**0.5 * run(priors, points).detach()

    def loss(ids: Tensor) -> Tensor:
        logits = run(trained, x[ids]) + offsets[:, ids]
        return count * nn.functional.cross_entropy(logits.mT, y[ids].expand(count, -1))

    offsets = prior(x)
    train([*trained.values()], loss, len(y), decay=2 * temperature**0.5 * inputs / len(y))
    return lambda points: chance(run(trained, points) + prior(points))


MODELS: dict[str, Callable[[Problem], Forecast]] = {
    "one-network": partial(deep_ensemble, count=1),
    "five-networks": partial(deep_ensemble, count=5),
    "ensemble+": partial(deep_ensemble, count=MEMBERS, prior_scale=3.0),
    "own-loop": own_loop,
    "agent": agent,
    "agent-one-network": partial(agent, networks=1),
}


def log_likelihood(chances: Tensor, labels: Tensor) -> Tensor:
    """Returns the (tests,) log chance of (tests, rows) labels, under a mixture of the members."""
    each = torch.where(labels, chances, 1 - chances).clamp(min=1e-12).log().sum(2)
    return each.logsumexp(0) - torch.tensor(len(chances)).log()


def divergence(truth: Forecast, forecast: Forecast, pairs: Tensor, rows: int) -> float:
    """Estimates the KL divergence for `rows` draws from each of (tests, 2, inputs) pairs."""
    picks = 2 * torch.arange(len(pairs))[:, None] + torch.randint(2, (len(pairs), rows))
    true, found = (model(pairs.flatten(0, 1))[:, picks] for model in (truth, forecast))
    labels = torch.rand(picks.shape) < true[0]
    return float((log_likelihood(true, labels) - log_likelihood(found, labels)).mean())


def score(model: str, inputs: int, rows: int, temperature: float, seed: int) -> dict[str, float]:
    """Every model gets the same rows and the same tests from one seed."""
    torch.manual_seed(seed)
    network = testbed_perceptron(inputs, has_bias=True)

    def truth(points: Tensor) -> Tensor:
        return chance(network(points) / temperature)[None]

    x, pairs = torch.randn(rows, inputs), torch.randn(TESTS, 2, inputs)
    y = truth(x)[0].bernoulli().long()
    with torch.random.fork_rng():
        forecast = MODELS[model](Problem(x, y, temperature, seed))
    sizes = {"one row": 1, "ten rows": 10}
    return {name: divergence(truth, forecast, pairs, size) for name, size in sizes.items()}


def sweep(model: str, seeds: int) -> pd.DataFrame:
    """Returns each seed's mean scores over the grid. No two problems share a true network."""
    problems = enumerate(itertools.product(range(seeds), *GRID.values()))
    scores = [
        {"seed": seed} | score(model, inputs, inputs * rows_per_input, temperature, number)
        for number, (seed, inputs, rows_per_input, temperature) in problems
    ]
    return pd.DataFrame(scores).groupby("seed").mean()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for name in arguments.models:
        means = sweep(name, arguments.seeds)
        cells = (f"{column} {own.mean():.3f} ± {own.sem():.3f}" for column, own in means.items())
        print(f"{name:18}", *cells, sep="  ", flush=True)
