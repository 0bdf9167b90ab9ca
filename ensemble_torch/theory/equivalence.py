"""Checks a head and a solver against the paper's update."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ensemble_torch import _checks, _kinds, reference
from ensemble_torch._arrays import Array
from ensemble_torch.data import Rows
from ensemble_torch.heads import BackboneHead, Head, LinearHead, Weights
from ensemble_torch.online.ensemble_sampling import EnsembleSampling
from ensemble_torch.solvers import LastLayer
from ensemble_torch.solvers.readout import readout_prior
from ensemble_torch.streams import Streams

_BATCH = 12


@dataclass(frozen=True)
class Differences:
    """How far a head and solver strayed from the reference, over all members."""

    weights: float
    """The largest difference in a weight, at any step."""
    final_weights: float
    """The same after the last step, which is the one to watch for an approximate solver."""
    predictions: float
    """The largest difference in a predicted reward, at any step."""
    gradient: float
    """The largest entry of the loss's gradient at the reference's members, at any step."""
    actions: int
    """The number of steps at which the reference gave the agent's action another probability."""

    def within(self, tolerance: float) -> bool:
        differences = [self.weights, self.predictions, self.gradient]
        return self.actions == 0 and all(difference <= tolerance for difference in differences)


def verify(
    head: Head | None = None,
    solver: _kinds.Spec = "newton",
    members: int = 7,
    noise_std: float = 0.7,
    steps: int = 100,
    actions: int = 12,
    seed: int = 0,
    device: torch.device | str | None = None,
) -> Differences:
    """Plays an `EnsembleSampling` agent and `reference` side by side, in float64.

    Both get the same anchors and perturbations, and one step is a batch. The head must have one
    weight, (outputs, width), and be linear in it. With the "last-layer" solver it may be a network:
    its readouts are then checked on the hidden layer of the moment. The default head has five
    features, a non-zero prior mean and a full prior covariance. `actions` is the number of
    candidates for a head without arms.
    """
    random = Streams(_checks.whole("seed", seed, 0)).open("environment").numpy
    head = _awkward_head(random) if head is None else head
    if isinstance(head, BackboneHead):  # A frozen one would otherwise keep its own precision.
        head = copy.deepcopy(head)
        head.module.double()
    noise_std = _checks.positive("noise_std", noise_std)
    agent = EnsembleSampling(head, members, noise_std, solver, seed, torch.float64, device)
    twin, gaps, other_actions = _Twin(agent, noise_std), [], 0
    truth = random.normal(size=twin.thetas.shape[1])
    shape = (head.features,) if head.arms else (_checks.whole("actions", actions), head.features)
    for step in range(_checks.whole("steps", steps)):
        x = random.normal(size=(_BATCH if step == steps // 2 else 1, *shape))
        candidates = np.stack([twin.actions(one) for one in x])
        expected = twin.thetas @ candidates.mT
        prediction_gap = np.abs(agent.predict(x).cpu().numpy() - expected).max()
        decision = agent.act(x if len(x) > 1 else x[0])
        action = np.atleast_1d(decision.action)
        other_actions += not np.allclose(decision.probability, _vote_share(expected, action))

        played = candidates[np.arange(len(x)), action]
        reward = played @ truth + noise_std * random.normal(size=len(x))
        agent.update(decision, reward)
        twin.update(decision.x.reshape(len(x), -1), action * bool(head.arms), reward)
        gaps.append([twin.weight_gap(), prediction_gap, twin.steepest_gradient()])
        if not np.isfinite(gaps[-1][0]):  # The solver has diverged, so the agent cannot go on.
            break
    weight_gap, prediction_gap, steepest = np.max(gaps, axis=0).tolist()
    return Differences(weight_gap, float(gaps[-1][0]), prediction_gap, steepest, other_actions)


class _Twin:
    """The reference's members, on the agent's rows and its present features.

    The reference knows only candidate actions: an arm is its context, in that arm's own block.
    """

    def __init__(self, agent: EnsembleSampling, noise_std: float) -> None:
        self.agent, self.model, self.noise_std = agent, agent._model, noise_std
        loss, solver = self.model.loss, self.model.solver
        self.names = solver.names if isinstance(solver, LastLayer) else tuple(loss.priors)
        shape = loss.priors[self.names[0]].mean.shape
        plain = len(self.names) == 1 and len(shape) == 2 and shape[0] == loss.head.outputs
        if not (plain or isinstance(solver, LastLayer)):
            raise ValueError(
                "only a head with one weight, (outputs, width), can be verified, or a network "
                'with solver="last-layer"'
            )
        root = readout_prior(loss, self.names).root().cpu().numpy()
        self.blocks = np.eye(loss.head.outputs)
        self.start = self._readouts(loss.anchors), np.kron(self.blocks, root @ root.T)
        self.thetas, self.cov = self.start
        self.history: list[tuple[Any, ...]] = []
        self.learned = np.empty((0, len(self.cov)))

    def actions(self, x: Array) -> Array:
        """(actions, size) vectors for one context or one set of candidates."""
        return np.kron(self.blocks, self._features(np.atleast_2d(x)))

    def update(self, x: Array, arm: Array, reward: Array) -> None:
        """Starts again from the anchors if the features of the earlier rows have changed."""
        self.history += zip(x, arm, reward, self.agent.perturbations.cpu().numpy(), strict=True)
        x, arm, reward, noise = map(np.array, zip(*self.history, strict=True))
        played = (self.blocks[arm, :, None] * self._features(x)[:, None]).reshape(len(x), -1)
        done = len(self.learned)
        if not np.allclose(played[:done], self.learned, rtol=0, atol=1e-13):
            (self.thetas, self.cov), done = self.start, 0
        for row in zip(played[done:], reward[done:], noise[done:], strict=True):
            self.thetas, self.cov = reference.ensemble_update(
                self.thetas, self.cov, *row, self.noise_std
            )
        self.learned = played

    def weight_gap(self) -> float:
        return np.abs(self._readouts(self._weights()) - self.thetas).max()

    def steepest_gradient(self) -> float:
        """Of the agent's own loss, by autograd, with the reference's readouts put in."""
        x, arm, reward, noise = map(self._tensor, zip(*self.history, strict=True))
        loss, weights = self.model.loss, self._weights()
        readouts = self._tensor(self.thetas).unflatten(2, (len(self.blocks), -1))
        sizes = [weights[name][0, 0, 0].numel() for name in self.names]
        for name, part in zip(self.names, readouts.split(sizes, 3), strict=True):
            weights[name] = part.reshape(weights[name].shape)
        weights = {n: w.expand(-1, loss.members, *w.shape[2:]) for n, w in weights.items()}
        rows = Rows(self.model.embed(x), arm, reward, noise / self.noise_std)
        return np.abs(self._readouts(loss.gradient(weights, rows, len(self.history)))).max()

    def _weights(self) -> Weights:
        return self.model.loss.unflatten(self.agent.weights[None])

    def _features(self, x: Array) -> Array:
        rows = self.model.embed(self._tensor(x))
        if isinstance(self.model.solver, LastLayer):
            first = {name: weight[:, :1] for name, weight in self._weights().items()}
            rows = self.model.head.last_hidden(first, rows)[:, 0]
        return rows[0].cpu().numpy()

    def _readouts(self, weights: Weights) -> Array:
        """(members, size), arm after arm."""
        shape = self.model.members, len(self.blocks), -1
        parts = [weights[name][0].reshape(shape) for name in self.names]
        return torch.cat(parts, 2).flatten(1).cpu().numpy()

    def _tensor(self, values: Any) -> torch.Tensor:
        return torch.tensor(np.array(values)[None], device=self.model.device)


def _vote_share(expected: Array, action: Array) -> Array:
    """(batch,): these actions' shares of the votes of (batch, members, actions) rewards."""
    votes = expected == expected.max(2, keepdims=True)
    return (votes / votes.sum(2, keepdims=True)).mean(1)[np.arange(len(action)), action]


def _awkward_head(random: np.random.Generator, features: int = 5) -> Head:
    """A head whose prior has no zeros or ones for a mistake to hide behind."""
    mixing = random.normal(size=(features, features))
    cov = mixing @ mixing.T / features + 0.5 * np.eye(features)
    return LinearHead(features, prior_mean=random.normal(size=features), prior_cov=cov)
